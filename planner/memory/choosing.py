"""Tries plans for a Design with off-chip memory, and keeps the quickest by a rough estimate."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.hw.table import Into
from convloom.model.errors import ConvloomError
from convloom.planner.ir import Kernel, cache_on_kernel
from convloom.planner.mapping.assignment import AssignedOp
from convloom.planner.memory.flow import Uses
from convloom.planner.memory.fuse_depthwise import fuse_depthwise
from convloom.planner.memory.plan import MemoryPlan, sub_kernel_words
from convloom.planner.memory.rewrites import in_steps
from convloom.planner.memory.rough_timing import rough_cycles
from convloom.planner.target.sdram import MemoryTiming

_ROLLING_SHARES = (1 / 2, 1 / 4, 1 / 8)  # of the map buffer; a map goes within a cascade if it would take more
_STREAMING_SHARES = (1 / 2, 1 / 3, 1 / 4, 1 / 8)  # of the weight buffer; the rest is pinned
_HOPELESS = 1.25  # times the cycles to beat, which other cascades will not make up for
_WORTH_PINNING = 1 / 16  # of the weights, that their buffer must hold


class Costed(NamedTuple):
    plan: MemoryPlan
    cycles: float  # rough


def best_plan(
    assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig], memory: MemoryTiming, to_beat: float | None = None
) -> Costed:
    """It settles one thing after the other: the cascades, fused depthwise layers, and then the pinned constants.

    Pinning leaves less space for a cascade's weights, so it tries all cascades with each share. A search gives the
    cycles `to_beat`, and then it tries only what is likely to help.
    """
    thorough = to_beat is None
    assigned = list(_rewritten(assigned, engines))
    tried: dict[tuple[int, int, float], Costed] = {}

    def attempt(operations: Sequence[AssignedOp], rolling_threshold: int, streaming_share: float) -> None:
        key = len(operations), rolling_threshold, streaming_share
        if key not in tried:
            plan = MemoryPlan(operations, engines, rolling_threshold, streaming_share, memory=memory)
            tried[key] = Costed(plan, rough_cycles(plan))

    def best() -> Costed:
        return min(tried.values(), key=lambda costed: costed.cycles)

    weight_bytes = sum(config.weights.depth * config.weights.width // 8 for config in engines)
    most_pinning_saves = weight_bytes / memory.bytes_per_cycle
    thresholds = _thresholds(assigned, engines)
    for threshold in thresholds:
        with suppress(ConvloomError):  # the cascades of several stages may not fit together
            attempt(assigned, threshold, 1)
        if tried and to_beat and best().cycles - most_pinning_saves > _HOPELESS * to_beat:
            return best()
    if not tried:
        attempt(assigned, 0, 1)
    with suppress(ConvloomError):
        attempt(_with_fused_depthwise(best().plan), best().plan.rolling_threshold, 1)

    unpinned = best().plan
    for share in _STREAMING_SHARES if _is_worth_pinning(unpinned) else ():
        with suppress(ConvloomError):  # too little is left for streaming
            attempt(unpinned.assigned, unpinned.rolling_threshold, share)
            for threshold in thresholds if thorough else ():
                attempt(assigned, threshold, share)
        if not thorough and best().plan.streaming_share != share:
            break
    return best()


def _thresholds(assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig]) -> list[int]:
    """Those that differ in which maps they call large."""
    m = engines[0].shape.m
    depth = min(config.maps.depth for config in engines)
    sizes = {feature_map.home.words(m) for operation, _ in assigned for feature_map in operation.maps}
    thresholds = (int(share * depth) for share in _ROLLING_SHARES)
    return list({sum(size > threshold for size in sizes): threshold for threshold in thresholds}.values())


def _is_worth_pinning(plan: MemoryPlan) -> bool:
    for engine, config in enumerate(plan.engines):
        streamed = [plan.pins.streamed_words(kernel, engine) for kernel in plan.kernels(engine)]
        weights = sum(words.get(Into.WEIGHTS, 0) for words in streamed)
        if any(streamed) and config.weights.depth >= _WORTH_PINNING * weights:
            return True
    return False


def _rewritten(assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig]) -> Iterator[AssignedOp]:
    for owner, run in groupby(assigned, lambda part: part.owner):
        config = engines[owner.engine]
        for operation in in_steps([part.operation for part in run], config.shape.m, sub_kernel_words(config)):
            # With off-chip memory any model fits, so no words are kept for a retrained one.
            if isinstance(operation, Kernel) and operation.spare:
                operation = _without_spare(operation)
            yield AssignedOp(operation, owner)


@cache_on_kernel
def _without_spare(kernel: Kernel) -> Kernel:
    return replace(kernel, spare=None)


def _with_fused_depthwise(plan: MemoryPlan) -> list[AssignedOp]:
    """For the layers that are in no longer cascade, mostly since their weights are too many."""
    uses = Uses.of(plan.assigned).of_homes
    fused: list[AssignedOp] = []
    for (owner, are_lone), run in groupby(plan.cascades, lambda cascade: (cascade.members[0].owner, cascade.is_lone)):
        members = [member for cascade in run for member in cascade.members]
        if are_lone:
            operations = fuse_depthwise([operation for operation, _ in members], uses, plan.engines[owner.engine])
            members = [AssignedOp(operation, owner) for operation in operations]
        fused += members
    return fused
