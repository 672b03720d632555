"""Works out in full what the search has proposed: the buffers, the schedule and its cycles."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import ClassVar

from convloom.hw.config import Shape
from convloom.hw.scale_format import ScaleFormat
from convloom.model.errors import ConvloomError
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.mapping.schedule import Schedule
from convloom.planner.request import Request
from convloom.planner.search import buffers
from convloom.planner.search.candidates import Candidate, DoesNotFit
from convloom.planner.target.resources import SOFT_LUTS, logic, reserved
from convloom.planner.timing.model import predict

# The design space of one engine.
_X = (1, 2, 3, 4, 6, 8)
_M = (4, 8, 16, 32)
_C = (2, 4, 8, 16)
_Q = (1, 2, 4, 8, 16)


class Evaluator(ABC):
    """For one request, either on chip or off."""

    off_chip: ClassVar[bool]

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def evaluate(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | DoesNotFit:
        """One or more ways to size engines of these shapes, with a strategy for each Program."""

    def finish(self, candidate: Candidate) -> Candidate:
        """The candidate with its exact cycles."""
        return candidate

    def shapes(self, engine_count: int) -> dict[Shape, int]:
        """The shapes that the chip could hold if there were no other engine, each with the LUTs that it then uses."""
        request = self.request
        budget = request.budget
        write_slots = 1 if self.off_chip else engine_count
        taken = reserved(budget, off_chip=self.off_chip)
        hard = budget.chip.multipliers - taken.multipliers
        sizes = [request.shape] if request.shape else product(_X, _M, _C)
        shapes = {}
        for (x, m, c), q in product(sizes, _Q):
            if c > m or q * write_slots > m:
                continue
            config = buffers.bare(Shape(x, m, c, q, write_slots), budget, request.scale_bits, off_chip=self.off_chip)
            soft = max(0, config.multipliers - hard)
            luts = taken.luts + logic(config) + SOFT_LUTS * soft
            if soft <= config.shape.array_multipliers and luts <= buffers.ROUTABLE * budget.chip.luts:
                shapes[config.shape] = luts
        is_last_resort = self.off_chip or not budget.memory
        if request.shape and not shapes and is_last_resort:
            self._check_multipliers(request.shape, hard)
        return shapes

    def _check_multipliers(self, size: tuple[int, int, int], hard: int) -> None:
        needed = Shape(*size, q=1).array_multipliers + ScaleFormat(self.request.scale_bits).multipliers
        if needed > hard:
            raise ConvloomError(
                f"The shape {','.join(map(str, size))} needs {needed} multipliers, and {self.request.budget.name} has "
                f"{hard}, with too few LUTs to spare for the rest. Give a smaller --shape, or none."
            )

    def cycles(self, schedules: Sequence[Schedule]) -> int:
        memory = self.request.memory_for(schedules[0].engines[0].port_bytes) if self.off_chip else None
        return sum(predict(schedule, memory).objective_cycles(self.request.objective) for schedule in schedules)
