"""Estimates the cycles of a plan with off-chip memory. That is much quicker than to schedule it."""

from collections import deque
from math import ceil
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import table_of
from convloom.planner.ir import Kernel, Load
from convloom.planner.mapping.assignment import Owner
from convloom.planner.mapping.tiles import scale_words, weight_words
from convloom.planner.memory.fitted_cascades import FittedCascade
from convloom.planner.memory.spill import SpillingPlan
from convloom.planner.memory.stripes import Cascade
from convloom.planner.memory.sub_kernels import MOVE_CYCLES


class _Work(NamedTuple):
    """Of a cascade, a sub-kernel or a port, in cycles."""

    computing: float
    maps: float = 0  # of the memory port, while it runs
    constants: float = 0  # of the memory port, before it starts
    buffer_share: float = 0  # that those take of the weight buffer


def rough_cycles(plan: SpillingPlan) -> float:
    """The memory fetches constants ahead of the array, as far as the weight buffer has space for them."""
    memory_free = 0.0
    array_free = 0.0
    held = deque[tuple[float, float]]()  # each block's share of the weight buffer, and when it is done with
    used_share = 0.0
    for cascade in plan.cascades:
        for work in _works(plan, cascade):
            used_share += work.buffer_share
            while held and used_share > 1:
                share, done = held.popleft()
                used_share -= share
                memory_free = max(memory_free, done)
            memory_free += work.constants
            start = max(array_free, memory_free) if work.constants else array_free
            memory_free += work.maps
            array_free = max(start + max(work.computing, work.maps), memory_free if work.maps else 0)
            held.append((work.buffer_share, array_free))
    return array_free


def _works(plan: SpillingPlan, cascade: Cascade) -> list[_Work]:
    owner = cascade.assigned[0].owner
    config = plan.engines[owner.engine]
    if isinstance(cascade, FittedCascade):
        return [_cascade_work(plan, cascade, config)]
    if split := plan.split(cascade):
        kernel, sizes = split
        streamed, buffer_share, saved = _constants(plan, kernel, owner)
        moving = max(0.0, sizes.moving - saved)
        count = sizes.count
        constants = moving if plan.external.isdisjoint(kernel.maps) else min(moving, streamed)
        maps = moving - constants
        work = _Work(sizes.computing / count, maps / count, constants / count, buffer_share / count)
        # The first part of a map must come, or the last one go, while the array waits.
        return [*[work] * count, _Work(min(maps, sizes.computing) / count)]
    port = cascade.assigned[0].operation
    feature_map = port.maps[0]
    words = feature_map.words(plan.m)
    ported = words if isinstance(port, Load) else ceil(feature_map.pixels * feature_map.channels / BEAT_BYTES)
    moved = words * plan.map_beats if feature_map in plan.external else 0
    return [_Work(ported, plan.memory.busy_cycles(moved))]


def _cascade_work(plan: SpillingPlan, cascade: FittedCascade, config: EngineConfig) -> _Work:
    kernels = [operation for operation, _ in cascade.assigned if isinstance(operation, Kernel)]
    source_words, target_words = cascade.part_words(plan.external)
    fetches = cascade.stripe_count(0) if source_words else 0
    spills = cascade.stripe_count(-1) if target_words else 0
    rows = sum(map(cascade.stripe_count, range(len(cascade.assigned))))
    beats = (fetches * source_words + spills * target_words) * plan.map_beats + rows * table_of(config).row_beats
    moving = plan.memory.busy_cycles(beats) + (fetches + spills) * MOVE_CYCLES
    ends = min(moving, cascade.cycles) / cascade.stripe_count(-1)
    constants = [_constants(plan, kernel, cascade.assigned[0].owner) for kernel in kernels]
    return _Work(
        computing=max(cascade.cycles, moving) + ends,
        maps=moving,
        constants=sum(its.streamed for its in constants),
        buffer_share=sum(its.buffer_share for its in constants),
    )


class _Constants(NamedTuple):
    """Of a kernel, if each is fetched once."""

    streamed: float  # cycles of the memory port
    buffer_share: float  # that the streamed weights take of their part of the buffer
    saved: float  # cycles, by those that are pinned


def _constants(plan: SpillingPlan, kernel: Kernel, owner: Owner) -> _Constants:
    config = plan.engines[owner.engine]
    words = weight_words(kernel, config.shape)
    weights = plan.memory.busy_cycles(words * config.port_beats(config.weights)) + MOVE_CYCLES
    scales = plan.memory.busy_cycles(scale_words(kernel, config.shape) * config.port_beats(config.scales)) + MOVE_CYCLES
    pinned_share = plan.pins.weight_shares.get((owner, kernel.layer), 0)
    saved = pinned_share * weights + plan.pins.scale_shares.get(owner.engine, 0) * scales
    buffer_share = (1 - pinned_share) * words / plan.pins.streaming[owner.engine].weights
    return _Constants(weights + scales - saved, buffer_share, saved)
