"""Runs a layer and the depthwise one after it a few channels at a time, so that the map between is never whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convloom.hw.config import EngineConfig
from convloom.planner.ir import FeatureMap, Kernel, Mode, Operation
from convloom.planner.lowering.fusing import merge_neighbours
from convloom.planner.mapping.ranges import chunks
from convloom.planner.mapping.sub_kernel import for_groups


def fuse_depthwise(operations: Sequence[Operation], uses: Counter[FeatureMap], config: EngineConfig) -> list[Operation]:
    """Does so wherever that map would crowd the map buffer. `uses` counts each map's readers and writers."""
    m = config.shape.m
    depth = config.maps.depth

    def merge(first: Operation, second: Operation) -> list[Operation]:
        if not (isinstance(first, Kernel) and isinstance(second, Kernel)):
            return []
        between = first.target
        is_pair = first.mode is Mode.DENSE and second.mode is not Mode.DENSE and not (first.residual or second.residual)
        is_private = second.sources == (between,) and uses[between] == 2 and second.target.channels == between.channels
        crowds = between.words(m) + second.target.words(m) > depth
        if is_pair and is_private and crowds and between.groups(m) > 1 and 2 * between.pixels <= depth:
            return list(_in_turns(first, second, m, max(1, depth // 4 // between.pixels)))
        return []

    return merge_neighbours(operations, merge)


def _in_turns(first: Kernel, second: Kernel, m: int, size: int) -> Iterator[Kernel]:
    for groups in chunks(range(first.target.groups(m)), size):
        slab = first.target.part(groups, m, shared=False)
        yield replace(for_groups(first, groups, m), target=slab)
        yield replace(for_groups(second, groups, m), sources=(slab,))
