"""Chooses a Design: the count of engines, their shapes, and whether they use off-chip memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import product
from math import inf, prod

import numpy as np

from convloom.hw.config import Shape
from convloom.hw.ports import MAX_ENGINES
from convloom.hw.requantizer import ScaleFormat
from convloom.model.errors import ConvloomError

from . import candidates, sizing
from .assignment import Models, Strategy, layers_of
from .balance import Outcome, fewest_groups
from .candidates import Candidate
from .design import Design
from .estimates import ROW_CYCLES, blocks_without_maps, layer_cycles, least_cycles, operations_of, traffic_of
from .operations import Kernel
from .request import Request
from .residuals import is_add
from .resources import SOFT_LUTS, logic, reserved, slowdown
from .schedule import Schedule
from .several import Several
from .strategies import schedule_for

_TIE = 1.02  # a smaller Design that is this close routes faster
_OFF_CHIP_TIE = 1.05  # in cycles, and then in LUTs
_SLACK = 9  # block RAMs by which the maps and tables of two shapes may differ
_OFF_CHIP_SHAPES = 8  # that are tried, of those whose maps fit the memory


@dataclass(frozen=True)
class Choice:
    design: Design
    schedules: list[Schedule]  # of each Program
    outcomes: list[Outcome]  # the best for each count of engines above one that was tried


def choose_design(request: Request) -> Choice:
    """On chip if the models fit there, and else with off-chip memory."""
    budget, least = request.budget, max(map(least_bytes, request.programs))
    counts = _counts(request)
    if least <= budget.chip.block_rams * max(map(prod, budget.ram_shapes)) // 8:
        search = _Search(request, off_chip=False)
        if best := search.best(counts):
            design = candidates.with_room(request, best)
            return Choice(design, [schedule_for(models, design) for models in request.programs], search.outcomes)
    if budget.memory is None:
        raise request.too_large(f"more than its {budget.chip.block_rams} block RAMs")
    if least > budget.memory.bytes:
        raise request.too_large(f"at least {least:,} bytes of off-chip memory, and there are {budget.memory.bytes:,}")
    search = _Search(request, off_chip=True)
    if best := search.best(counts):
        return Choice(best.design, search.schedules[best.design], search.outcomes)
    if counts[0] > 1:
        advice = "fewer --engines" if request.engines else "a larger --ctc-interval"
        raise ConvloomError(
            f"{counts[0]} engines do not fit on {budget.name}. Give {advice}, or choose a larger board."
        )
    lack = "more LUTs or block RAMs than the chip has, even with off-chip memory"
    raise min(search.refusals, key=lambda refusal: refusal[0])[1] if search.refusals else request.too_large(lack)


def least_bytes(models: Models) -> int:
    """The weights and the results. Any other map might go round a ring."""
    kernels = [item for model in models for item in model.fused if isinstance(item, Kernel)]
    return sum(item.weights.size for item in kernels) + sum(model.result.size for model in models)


def _counts(request: Request) -> range:
    """Of engines, to try. An interval decides the count, unless that is given."""
    layers = layers_of(*sum(request.programs, ()))
    most = max(1, min(MAX_ENGINES, len(layers)))
    if request.engines and request.engines > most:
        raise ConvloomError(f"There is work for at most {most} engines, not {request.engines}. Give fewer --engines.")
    if request.interval is None:
        return range(request.engines, request.engines + 1) if request.engines else range(1, most + 1)
    ctcs = np.array([operations_of(layer) / traffic_of(layer) for layer in layers])
    needed = max(1, len(fewest_groups(ctcs, request.interval)) - 1)
    if needed > (allowed := request.engines or most):
        gaps = np.unique(np.ceil(np.abs(ctcs[:, None] - ctcs) * 10) / 10)
        enough = next(gap for gap in gaps if len(fewest_groups(ctcs, gap)) - 1 <= allowed)
        raise ConvloomError(
            f"CTCs from {ctcs.min():.1f} to {ctcs.max():.1f} make {needed} groups within {request.interval:g}, and "
            f"there can be {allowed} engines. Give a --ctc-interval of at least {enough:g}, or none."
        )
    return range(request.engines or needed, (request.engines or needed) + 1)


class _Search:
    def __init__(self, request: Request, *, off_chip: bool) -> None:
        self.request, self.off_chip = request, off_chip
        self.outcomes: list[Outcome] = []
        self.refusals: list[tuple[int, ConvloomError]] = []  # each with the memory that it would take
        self.schedules: dict[Design, list[Schedule]] = {}

    def best(self, counts: range) -> Candidate | None:
        """Adds engines for as long as that pays. One more does not help models that did not fit."""
        best = None
        for count in counts:
            limit = best.time / _TIE if best else inf
            found = self._single() if count == 1 else self._several(count, limit)
            if not found or found.time >= limit:
                break
            best = found
        return best

    def _shapes(self, count: int) -> dict[Shape, int]:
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

    def _work_out(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | int:
        if not self.off_chip:
            found = candidates.on_chip(self.request, shapes, strategies)
            return found if isinstance(found, int) else [found]
        results = list(candidates.off_chip(self.request, shapes, strategies))
        self.refusals += [result for result in results if isinstance(result, tuple)]
        return [result for result in results if isinstance(result, Candidate)] or 0

    def _finish(self, candidate: Candidate) -> Candidate:
        if self.off_chip:
            candidate, schedules = candidates.finished(self.request, candidate)
            self.schedules[candidate.design] = schedules
        return candidate

    def _single(self) -> Candidate | None:
        """Goes through the shapes in the order of a lower bound on their time, tightened before one is tried."""
        request, sizes, found = self.request, self._shapes(1), list[Candidate]()
        models, tie = sum(request.programs, ()), _OFF_CHIP_TIE if self.off_chip else _TIE
        alone = [self.off_chip or not is_add(layer[-1]) for layer in layers_of(*models)]
        strategies = [Strategy.on_one_engine(each) for each in request.programs]
        bounds = least_cycles(request.programs, list(sizes))[alone].sum(axis=0) if sizes else []
        queue = sorted(
            (cycles * slowdown(luts, request.budget), luts, index, shape, self.off_chip)
            for index, ((shape, luts), cycles) in enumerate(zip(sizes.items(), bounds, strict=True))
        )
        # What one shape's maps were found to take rules out others of that word width.
        fixed, maps = {} if self.off_chip else blocks_without_maps(request, list(sizes)), defaultdict[int, float](float)
        while queue:
            bound, luts, index, shape, tight = heappop(queue)
            if (room := request.budget.chip.block_rams - fixed.get(shape, 0)) <= maps[shape.m]:
                continue
            tried = {each.design.engines[0].shape for each in found}
            if found and (bound > tie * min(each.time for each in found) or len(tried) == _OFF_CHIP_SHAPES):
                break
            if not tight:
                cycles = layer_cycles(models, [shape])[alone].sum() - ROW_CYCLES * sum(alone)
                heappush(queue, (cycles * slowdown(luts, request.budget), luts, index, shape, True))
            elif not isinstance(result := self._work_out([shape], strategies), int):
                found += result
            elif result:
                maps[shape.m] = room + result - _SLACK
        if not found:
            return None
        close = [each for each in found if each.time <= tie * min(other.time for other in found)]
        least = min(each.size for each in close)
        small = [each for each in close if each.size <= (tie if self.off_chip else 1) * least]
        return self._finish(min(small, key=lambda each: each.time))

    def _several(self, count: int, limit: float) -> Candidate | None:
        def work_out(shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> Candidate | int:
            found = self._work_out(shapes, strategies)
            return found if isinstance(found, int) else self._finish(min(found, key=lambda each: each.time))

        several = Several(self.request, count, work_out, limit, off_chip=self.off_chip)
        if shapes := list(self._shapes(count)):
            several.search(shapes)
        self.outcomes += [several.outcome] if several.outcome else []
        return several.best
