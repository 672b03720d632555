"""Chooses the plan of models that use off-chip memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.model.errors import ConvloomError
from convloom.planner.ir import Kernel
from convloom.planner.mapping.assignment import AssignedOp, Models, Strategy, assign
from convloom.planner.mapping.tiles import weight_words
from convloom.planner.memory.fitted_cascades import fitted_cascades
from convloom.planner.memory.fuse_depthwise import fuse_depthwise
from convloom.planner.memory.pinning import Pins
from convloom.planner.memory.rewrites import in_steps
from convloom.planner.memory.rough_timing import rough_cycles
from convloom.planner.memory.spill import SpillingPlan, sub_kernel_words
from convloom.planner.memory.stripes import Cascade
from convloom.planner.target.sdram import MemoryTiming

# A map goes within a cascade if it would take more than this share of its buffer. Each is tried.
_ROLLING_SHARES = (float("inf"), 1 / 2, 1 / 4, 1 / 8)
# Of the weight buffer, that is left for streaming where the rest is pinned. Each is tried.
_STREAMING_SHARES = (1 / 2, 1 / 4, 1 / 8)
_WORTH_PINNING = 1 / 16  # of the weights, that their buffer must hold


class Costed(NamedTuple):
    plan: SpillingPlan
    cycles: float  # rough


def plan_off_chip(models: Models, engines: Sequence[EngineConfig], strategy: Strategy, memory: MemoryTiming) -> Costed:
    """It settles one thing after the other: the cascades, the pinned constants, and then fused depthwise layers."""
    assigned = assign(models, [config.shape for config in engines], strategy, sub_kernel_words(engines[0]))
    assigned = list(_rewritten(assigned, engines))

    def costed(cascades: Sequence[Cascade], pins: Pins) -> Costed:
        plan = SpillingPlan(cascades, engines, pins, memory)
        return Costed(plan, rough_cycles(plan))

    no_pins = Pins.none(engines)
    by_share = {}
    tried = set()
    for share in _ROLLING_SHARES:
        cascades = fitted_cascades(assigned, engines, no_pins, share)
        lengths = tuple(len(cascade.assigned) for cascade in cascades)
        if lengths not in tried:
            tried.add(lengths)
            by_share[share] = costed(cascades, no_pins)
    rolling_share = min(by_share, key=lambda share: by_share[share].cycles)
    best = by_share[rolling_share]

    for share in _STREAMING_SHARES if _may_pin(best.plan) else ():
        pins = Pins.of(assigned, engines, share)
        try:
            pinned = costed(fitted_cascades(assigned, engines, pins, rolling_share), pins)
        except ConvloomError:  # too little is left for streaming
            break
        if pinned.cycles >= best.cycles:
            break
        best = pinned

    fused = _with_fused_depthwise(best.plan.cascades, engines)
    if len(fused) != len(best.plan.cascades):
        best = min(best, costed(fused, best.plan.pins), key=lambda option: option.cycles)
    return best


def _may_pin(plan: SpillingPlan) -> bool:
    config = plan.engines[0]
    weights = sum(weight_words(kernel, config.shape) for kernel in plan.kernels(0))
    return config.weights.depth >= _WORTH_PINNING * weights


def _rewritten(assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig]) -> Iterator[AssignedOp]:
    for owner, run in groupby(assigned, lambda part: part.owner):
        config = engines[owner.engine]
        for operation in in_steps([part.operation for part in run], config.shape.m, sub_kernel_words(config)):
            # With off-chip memory any model fits, so no words are kept for a retrained one.
            if isinstance(operation, Kernel) and operation.spare:
                operation = replace(operation, spare=None)
            yield AssignedOp(operation, owner)


def _with_fused_depthwise(cascades: Sequence[Cascade], engines: Sequence[EngineConfig]) -> list[Cascade]:
    """For the layers that are in no longer cascade, mostly since their weights are too many."""
    uses = Counter(used for cascade in cascades for operation, _ in cascade.assigned for used in operation.maps)
    fused: list[Cascade] = []
    runs = groupby(cascades, lambda cascade: (cascade.assigned[0].owner, len(cascade.assigned) == 1))
    for (owner, are_alone), run in runs:
        if are_alone:
            operations = [cascade.assigned[0].operation for cascade in run]
            operations = fuse_depthwise(operations, uses, engines[owner.engine])
            fused += [Cascade([AssignedOp(operation, owner)], engines) for operation in operations]
        else:
            fused += run
    return fused
