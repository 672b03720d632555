"""Searches for the best Design with one engine."""

from collections import defaultdict
from heapq import heappop, heappush

from .assignment import Strategy, layers_of
from .candidates import Candidate
from .estimates import blocks_without_maps
from .layers import ROW_CYCLES, layer_cycles, least_cycles
from .residuals import is_add
from .resources import slowdown
from .workshop import Workshop

TIE = 1.02  # a smaller Design that is this close routes faster
_OFF_CHIP_TIE = 1.05  # in cycles, and then in LUTs
_SLACK = 9  # block RAMs by which the maps and tables of two shapes may differ
_OFF_CHIP_SHAPES = 8  # that are tried, of those whose maps fit the memory


def best_single(workshop: Workshop) -> Candidate | None:
    """Goes through the shapes in the order of a lower bound on their time, tightened before one is tried."""
    request, sizes, found = workshop.request, workshop.shapes(1), list[Candidate]()
    models, tie = sum(request.programs, ()), _OFF_CHIP_TIE if workshop.off_chip else TIE
    alone = [workshop.off_chip or not is_add(layer[-1]) for layer in layers_of(*models)]
    strategies = [Strategy.on_one_engine(each) for each in request.programs]
    bounds = least_cycles(models, list(sizes))[alone].sum(axis=0)
    queue = sorted(
        (cycles * slowdown(luts, request.budget), luts, index, shape, workshop.off_chip)
        for index, ((shape, luts), cycles) in enumerate(zip(sizes.items(), bounds, strict=True))
    )
    # What one shape's maps were found to take rules out others of that word width.
    fixed, maps = {} if workshop.off_chip else blocks_without_maps(request, list(sizes)), defaultdict[int, float](float)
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
        elif not isinstance(result := workshop.work_out([shape], strategies), int):
            found += result
        elif result:
            maps[shape.m] = room + result - _SLACK
    if not found:
        return None
    close = [each for each in found if each.time <= tie * min(other.time for other in found)]
    least = min(each.size for each in close)
    small = [each for each in close if each.size <= (tie if workshop.off_chip else 1) * least]
    return workshop.finish(min(small, key=lambda each: each.time))
