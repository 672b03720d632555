"""Works out candidates for one request, either on chip or off, and keeps what it learns."""

from collections.abc import Sequence
from itertools import product

from convloom.hw.config import Shape
from convloom.hw.requantizer import ScaleFormat
from convloom.model.errors import ConvloomError

from . import candidates, sizing
from .assignment import Strategy
from .candidates import Candidate
from .design import Design
from .request import Request
from .resources import SOFT_LUTS, logic, reserved
from .schedule import Schedule


class Workshop:
    def __init__(self, request: Request, *, off_chip: bool) -> None:
        self.request, self.off_chip = request, off_chip
        self.refusals: list[tuple[int, ConvloomError]] = []  # each with the memory that it would take
        self.schedules: dict[Design, list[Schedule]] = {}  # of the finished off-chip candidates

    def shapes(self, count: int) -> dict[Shape, int]:
        """Those that the chip could hold alone, with their LUTs."""
        request, budget, turns = self.request, self.request.budget, 1 if self.off_chip else count
        taken, shapes = reserved(budget, off_chip=self.off_chip), {}
        hard = budget.chip.multipliers - taken.multipliers
        sizes = [request.shape] if request.shape else product((1, 2, 3, 4, 6, 8), (4, 8, 16, 32), (2, 4, 8, 16))
        for (x, m, c), q in product(sizes, (1, 2, 4, 8, 16)):
            if max(c, q * turns) <= m:
                config = sizing.bare(Shape(x, m, c, q, turns), budget, request.scale_bits, off_chip=self.off_chip)
                soft = max(0, config.multipliers - hard)
                luts = taken.luts + logic(config) + SOFT_LUTS * soft
                if (
                    soft <= config.shape.array_multipliers * (not self.off_chip)
                    and luts <= sizing.ROUTABLE * budget.chip.luts
                ):
                    shapes[config.shape] = luts
        if request.shape and not shapes and (self.off_chip or not budget.memory):
            needed = Shape(*request.shape, q=1).array_multipliers + ScaleFormat(request.scale_bits).multipliers
            if needed > hard:
                raise ConvloomError(
                    f"The shape {','.join(map(str, request.shape))} needs {needed} multipliers, and {budget.name} has "
                    f"{hard}, with too few LUTs to spare for the rest. Give a smaller --shape, or none."
                )
        return shapes

    def work_out(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | int:
        """Ways to size engines of these shapes; or else the block RAMs that they lack, if it is those."""
        if not self.off_chip:
            found = candidates.on_chip(self.request, shapes, strategies)
            return found if isinstance(found, int) else [found]
        results = list(candidates.off_chip(self.request, shapes, strategies))
        self.refusals += [result for result in results if isinstance(result, tuple)]
        return [result for result in results if isinstance(result, Candidate)] or 0

    def finish(self, candidate: Candidate) -> Candidate:
        if self.off_chip:
            candidate, schedules = candidates.finished(self.request, candidate)
            self.schedules[candidate.design] = schedules
        return candidate
