"""Gives each map its place in a memory, and takes it back once the map is dead."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, TypeVar

import numpy as np

from convloom.hw.config import ROWS
from convloom.planner.ir import FeatureMap, Kernel, Operation
from convloom.planner.mapping.tiles import Tiled

Item = TypeVar("Item", bound=Hashable)  # a map, or whatever else takes words
Lifetimes = Mapping[Any, Sequence[int]]  # the times at which each item is used, in their order
_Leads = dict[tuple[Hashable, Hashable], int]  # by target and source


@dataclass(frozen=True)
class Placement(Generic[Item]):
    addresses: dict[Item, int]
    words: int


def times(operations: Sequence[Operation]) -> list[int]:
    """Operations of one layer share a time: an ADD then needs the same room, whether it is one kernel or two."""
    layers = groupby(operations, lambda operation: operation.layer)
    return [time for time, (_, its_operations) in enumerate(layers) for _ in its_operations]


def spare_maps(operation: Operation) -> tuple[FeatureMap, ...]:
    """Those that it does not use now, but might after retraining."""
    return (operation.spare,) if isinstance(operation, Kernel) and operation.spare else ()


def lifetimes(operations: Sequence[Operation]) -> dict[FeatureMap, list[int]]:
    lives: dict[FeatureMap, list[int]] = {}
    for operation, time in zip(operations, times(operations), strict=True):
        for feature_map in (*spare_maps(operation), *operation.maps):
            lives.setdefault(feature_map.home, []).append(time)
    return lives


def pack(sizes: Mapping[Item, int], lives: Lifetimes, jobs: Iterable[Tiled]) -> Placement[Item]:
    """Items share words if their lives do not meet. These `jobs` may also overwrite the rows that they have passed."""
    leads = _leads(jobs, lives)
    largest_first = sorted(sizes, key=lambda item: -sizes[item])
    placements = (_first_fit(order, sizes, lives, leads) for order in (list(sizes), largest_first))
    return min(placements, key=lambda placement: placement.words)


def _first_fit(order: list[Item], sizes: Mapping[Item, int], lives: Lifetimes, leads: _Leads) -> Placement[Item]:
    """From the top down, because a result that overwrites its source starts below it."""
    starts: dict[Item, int] = {}
    placed_at = defaultdict[int, list[Item]](list)  # by time
    for item in order:
        size = sizes[item]
        life = range(lives[item][0], lives[item][-1] + 1)
        barred = []  # it may not start strictly within any of these pairs
        for placed in {placed for time in life for placed in placed_at[time]}:
            distance = min(size, leads.get((item, placed), size))
            barred.append((starts[placed] - distance, starts[placed] + sizes[placed]))
        start = -size
        while clashes := [low for low, high in barred if low < start < high]:
            start = min(clashes)
        starts[item] = start
        for time in life:
            placed_at[time].append(item)
    bottom = min(starts.values(), default=0)
    return Placement({item: start - bottom for item, start in starts.items()}, -bottom)


def largest_gap(taken: Iterable[range], within: range) -> range:
    gaps = []
    edge = within.start
    for words in sorted(taken, key=lambda words: words.start):
        gaps.append(range(edge, words.start))
        edge = max(edge, words.stop)
    return max([*gaps, range(edge, within.stop)], key=len)


def _leads(jobs: Iterable[Tiled], lives: Lifetimes) -> _Leads:
    """For each kernel that can overwrite its source, how far below that its result must start."""
    leads: _Leads = {}
    for job in jobs:
        kernel = job.kernel
        target = kernel.target
        source = kernel.sources[0]
        one_group = target.groups(job.shape.m) == source.groups(job.shape.m) == 1
        is_simple = one_group and len(kernel.sources) == 1 and kernel.area is None and kernel.scatter is None
        if is_simple and lives[source][-1] == lives[target][0]:
            leads[target, source] = max(leads.get((target, source), 0), _lead(job))
    return leads


def _lead(job: Tiled) -> int:
    """So that a strip's writes miss all the reads from that strip on."""
    kernel = job.kernel
    if job.transposed:  # every strip spans all of the job's rows
        first_rows = np.array([job.x.results.start])
        end_rows = np.array([job.x.results.stop])
    else:
        first_rows = np.arange(kernel.size[0])
        end_rows = first_rows + ROWS
    first_source_rows = np.maximum(0, first_rows * kernel.window.stride[0] - kernel.window.padding[0])
    return int((end_rows * kernel.size[1] - first_source_rows * kernel.source_size[1]).max())
