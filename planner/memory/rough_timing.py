"""Estimates the cycles of a plan with off-chip memory. That is much quicker than to schedule it."""

from collections import Counter, deque
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import Into, buffers, table_of
from convloom.planner.ir import Kernel, Load, Store
from convloom.planner.mapping.ports import Packing, Unpacking
from convloom.planner.memory.cascade import Cascade
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.memory.splitting import MOVE_CYCLES, Split, split_of
from convloom.planner.memory.stripes import Stripe
from convloom.planner.target.sdram import MemoryTiming

_UNHIDDEN = 0.08  # of a fetch, since rows are issued in order, and pages of the table queue behind it
_ROW_CYCLES = 40  # from one COMPUTE row's last step to the next one's first


class _Work(NamedTuple):
    """Of a cascade, a sub-kernel or a port, in cycles."""

    computing: float
    maps: float = 0  # of the memory port, while it runs
    constants: float = 0  # of the memory port, before it starts
    buffer_share: float = 0  # that those take of the weight buffer's words for streaming


def rough_cycles(plan: MemoryPlan) -> float:
    """The memory fetches constants ahead of the array, as far as the weight buffer has space for them."""
    assert plan.memory
    memory_free = 0.0
    array_free = 0.0
    held = deque[tuple[float, float]]()  # each block's share of the weight buffer, and when it is done with
    used_share = 0.0
    for cascade in plan.cascades:
        for work in _works(plan, plan.memory, cascade):
            used_share += work.buffer_share
            while held and used_share > 1:
                share, done = held.popleft()
                used_share -= share
                memory_free = max(memory_free, done)
            memory_free += work.constants
            start = max(array_free, memory_free) if work.constants else array_free
            memory_free += work.maps
            computing = work.computing + _UNHIDDEN * work.constants
            array_free = max(start + max(computing, work.maps), memory_free if work.maps else 0)
            held.append((work.buffer_share, array_free))
    return array_free


def _works(plan: MemoryPlan, memory: MemoryTiming, cascade: Cascade) -> list[_Work]:
    first, owner = cascade.members[0]
    if not cascade.is_lone:
        return [_cascade_work(plan, memory, cascade)]
    if isinstance(first, Kernel):
        split = split_of(plan, cascade)
        return _split_works(plan, first, owner.engine, split) if split else [_cascade_work(plan, memory, cascade)]
    config = plan.engines[owner.engine]
    feature_map = first.maps[0]
    ported = ceil(feature_map.pixels * feature_map.channels / BEAT_BYTES)
    if isinstance(first, Load):
        ported = feature_map.words(plan.m) if first.looped else max(ported, feature_map.words(plan.m))
    moved = feature_map.words(plan.m) * config.port_beats(config.maps) if plan.is_external(feature_map) else 0
    return [_Work(ported, memory.busy_cycles(moved))]


def _split_works(plan: MemoryPlan, kernel: Kernel, engine: int, split: Split) -> list[_Work]:
    count = split.count
    words = plan.pins.streamed_words(kernel, engine).get(Into.WEIGHTS, 0)
    streamed_share = 1 - len(plan.pins.partly.get(kernel, ())) / words if words else 1
    buffer_share = streamed_share * words / plan.pins.streaming[engine, Into.WEIGHTS] if words else 0
    constants = streamed_share * split.constant_cycles
    work = _Work(split.computing / count, split.map_cycles / count, constants / count, buffer_share / count)
    # The first part of a map must come, or the last one go, while the array waits.
    return [*[work] * count, _Work(min(split.map_cycles, split.computing) / count)]


def _cascade_work(plan: MemoryPlan, memory: MemoryTiming, cascade: Cascade) -> _Work:
    computing = 0.0
    loading = 0.0
    constants = 0.0
    buffer_share = 0.0
    table_beats = 0
    for assigned, edges in zip(cascade.members, cascade.edges, strict=True):
        operation, owner = assigned
        config = plan.engines[owner.engine]
        table_beats += (len(edges) - 1) * table_of(config).row_beats
        if isinstance(operation, Load):
            loading = Packing(operation, plan.m).least_cycles
            continue
        if isinstance(operation, Store):  # it takes the reader's place
            computing += Unpacking(operation, plan.m).cycles + (len(edges) - 1) * _ROW_CYCLES
            continue
        for lines, count in Counter(stop - start for start, stop in pairwise(edges)).items():
            computing += count * (Stripe(assigned, range(lines)).tiled(config).cycles + _ROW_CYCLES)
        for into, words in plan.pins.streamed_words(operation, owner.engine).items():
            constants += memory.busy_cycles(words * config.port_beats(buffers(config)[into])) + MOVE_CYCLES
            if into is Into.WEIGHTS:
                buffer_share += words / plan.pins.streaming[owner.engine, into]

    moving = memory.busy_cycles(table_beats) + _passage_cycles(plan, memory, cascade)
    # The first stripe must come, or the last one go, while the array waits.
    ends = min(max(moving, loading), computing) / max(len(edges) - 1 for edges in cascade.edges)
    if cascade.is_lone:
        return _Work(computing, 0, constants + moving, buffer_share)
    return _Work(max(computing, loading, moving) + ends, moving, constants, buffer_share)


def _passage_cycles(plan: MemoryPlan, memory: MemoryTiming, cascade: Cascade) -> float:
    """For the external maps that a cascade reads or writes."""
    if cascade.is_lone:
        return 0
    config = plan.engines[0]
    cycles = 0.0
    for kept, accesses in cascade.flow.by_map.items():
        if plan.is_external(kept):
            transfers = len(cascade.edges[accesses[0].member]) - 1
            cycles += memory.busy_cycles(kept.words(plan.m) * config.port_beats(config.maps)) + transfers * MOVE_CYCLES
    return cycles
