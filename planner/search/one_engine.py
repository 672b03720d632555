"""Searches for the best Design with one engine."""

from collections import defaultdict
from heapq import heappop, heappush
from typing import NamedTuple

from convloom.hw.config import Shape
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.search.candidates import Candidate, DoesNotFit, nearest_miss
from convloom.planner.search.estimates import blocks_without_maps
from convloom.planner.search.evaluator import Evaluator
from convloom.planner.target.resources import slowdown
from convloom.planner.timing.bounds import least_cycles

TIE = 1.02  # a smaller Design that is this close routes faster
_OFF_CHIP_TIE = 1.01  # a faster engine gains less there, since the memory keeps its clock
_SLACK = 9  # block RAMs by which the maps and tables of two shapes may differ
_MOST_SHAPES = 8  # that are found to fit, before the search ends
_MOST_REFINED = 8  # of the quickest candidates
_WORTH_REFINING = 1.1  # times the least time


class _Waiting(NamedTuple):
    """A shape in the queue, which is ordered by these fields."""

    least_time: float
    luts: int
    number: int
    shape: Shape
    is_tight: bool  # the bound is as good as it gets without evaluating the shape


def search_one_engine(evaluator: Evaluator) -> Candidate | DoesNotFit:
    """Best first: it goes through the shapes in the order of a lower bound on their time."""
    request = evaluator.request
    budget = request.budget
    strategies = [Strategy.on_one_engine(models) for models in request.programs]
    luts = evaluator.shapes(1)
    bounds = evaluator.least_cycles(list(luts), least_cycles(request.models, list(luts)) * evaluator.takes_time)
    queue = sorted(
        _Waiting(cycles * slowdown(luts[shape], budget), luts[shape], number, shape, is_tight=False)
        for number, (shape, cycles) in enumerate(zip(luts, bounds, strict=True))
    )
    other_blocks = {} if evaluator.off_chip else blocks_without_maps(request, list(luts))
    # What one shape's maps were found to take rules out other shapes of that word width.
    map_blocks = defaultdict[int, float](float)
    candidates: list[Candidate] = []
    misses = []
    while queue:
        waiting = heappop(queue)
        shape = waiting.shape
        free_blocks = budget.chip.block_rams - other_blocks.get(shape, 0)
        if free_blocks <= map_blocks[shape.m]:
            continue
        if _is_settled(candidates, waiting.least_time):
            break
        if not waiting.is_tight:
            (cycles,) = evaluator.least_cycles([shape], evaluator.layer_cycles(shape))
            heappush(queue, waiting._replace(least_time=cycles * slowdown(waiting.luts, budget), is_tight=True))
            continue
        result = evaluator.evaluate([shape], strategies)
        if isinstance(result, DoesNotFit):
            misses.append(result)
            if result.lacking_block_rams:
                map_blocks[shape.m] = free_blocks + result.lacking_block_rams - _SLACK
        else:
            candidates += result
    if not candidates:
        return nearest_miss(misses)
    quickest = sorted(candidates, key=lambda candidate: candidate.time)[:_MOST_REFINED]
    candidates = [evaluator.refine(each) for each in quickest if each.time <= _WORTH_REFINING * quickest[0].time]
    if evaluator.off_chip:
        return evaluator.finish(_smallest_of_the_quick(candidates, _OFF_CHIP_TIE, size_tie=TIE))
    return evaluator.finish(_smallest_of_the_quick(candidates, TIE, size_tie=1))


def _is_settled(candidates: list[Candidate], least_time: float) -> bool:
    """Whether to stop at shapes that take at least that time."""
    if not candidates:
        return False
    shapes = {candidate.design.engines[0].shape for candidate in candidates}
    return len(shapes) == _MOST_SHAPES or least_time > TIE * min(candidate.time for candidate in candidates)


def _smallest_of_the_quick(candidates: list[Candidate], time_tie: float, size_tie: float) -> Candidate:
    least_time = min(candidate.time for candidate in candidates)
    quick = [candidate for candidate in candidates if candidate.time <= time_tie * least_time]
    least_size = min(candidate.size for candidate in quick)
    small = [candidate for candidate in quick if candidate.size <= size_tie * least_size]
    return min(small, key=lambda candidate: candidate.time)
