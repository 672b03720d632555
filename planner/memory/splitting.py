"""Cuts a lone kernel into sub-kernels that fit the buffers: over rows, columns, output channels and input channels."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from convloom.hw.config import ROWS, EngineConfig
from convloom.hw.table import Into, table_of
from convloom.model.errors import ConvloomError
from convloom.planner.ir import Kernel, Mode, cache_on_kernel
from convloom.planner.mapping.ranges import chunks
from convloom.planner.mapping.sub_kernel import SubKernel, chunk_count, scale_words, weight_words
from convloom.planner.memory.cascade import Cascade
from convloom.planner.memory.cutting import whole_job
from convloom.planner.memory.pinning import block_words
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.target.sdram import MemoryTiming

ROW_CYCLES = 50  # to fill the pipeline for a sub-kernel
MOVE_CYCLES = 60  # for a MOVE's latency
_LEAST_RUN_CYCLES = 12  # that the DMA takes from one run of a transfer to the next
_AREAS_TRIED = 4  # for each count of groups, once one fits
_ENOUGH_SPLITS = 64


class Sizes(NamedTuple):
    """The length of each of a `SubKernel`'s ranges."""

    groups: int
    rows: int
    columns: int
    inputs: int
    tap_rows: int
    tap_columns: int


@dataclass(frozen=True)
class Split:
    """How a kernel is cut."""

    sizes: Sizes
    groups_first: bool  # else each area is finished for all groups before the next
    slot_words: tuple[int, ...]  # that a sub-kernel takes of each of the kernel's `maps`; 0 for one on chip
    count: int  # of the sub-kernels
    computing: float  # cycles
    constant_cycles: float  # of the memory port
    map_cycles: float

    @property
    def cycles(self) -> float:
        """Computing and moving overlap, but for one sub-kernel. Constants come while the layers before run."""
        moving = self.constant_cycles + self.map_cycles
        if not any(self.slot_words):
            return moving + self.computing
        return max(moving, self.computing) + min(moving, self.computing) / self.count

    def slots(self, start: int) -> Iterator[tuple[int, int]]:
        """For each map, the addresses of its two slots."""
        for words in self.slot_words:
            yield start, start + words
            start += 2 * words

    def sub_kernels(self, kernel: Kernel, m: int) -> Iterator[SubKernel]:
        all_groups, all_rows, all_columns, *all_terms = map(chunks, SubKernel.whole(kernel, m), self.sizes)
        areas = list(product(all_rows, all_columns))
        if self.groups_first:
            results = list(product(all_groups, areas))
        else:
            results = [(groups, area) for area in areas for groups in all_groups]
        for groups, (rows, columns) in results:
            for terms in product(*all_terms):
                yield SubKernel(groups, rows, columns, *terms)


def split_of(plan: MemoryPlan, cascade: Cascade) -> Split | None:
    """For a kernel that is alone in its cascade. There is none if it can run as it is."""
    kernel, owner = cascade.members[0]
    assert isinstance(kernel, Kernel)
    streamed = plan.pins.streamed_words(kernel, owner.engine)
    # Each block must leave half of its buffer for the next.
    most_words = {into: plan.pins.streaming[owner.engine, into] // 2 for into in (Into.WEIGHTS, Into.SCALES)}
    config = plan.engines[owner.engine]
    external = tuple(map(plan.is_external, kernel.maps))
    if not any(external):  # more blocks then cost only their rows
        most_words[Into.WEIGHTS] = min(most_words[Into.WEIGHTS], block_words(kernel, config))
    if not any(external) and all(streamed.get(into, 0) <= most for into, most in most_words.items()):
        return None
    assert plan.memory
    limits = _Limits(
        weights=most_words[Into.WEIGHTS] if Into.WEIGHTS in streamed else None,
        scales=most_words[Into.SCALES] if Into.SCALES in streamed else None,
        scratch=len(plan.gaps[cascade]) if any(external) else 0,
    )
    cycles = whole_job(cascade.flow, 0, plan.engines).cycles
    return _best_split(kernel, config, plan.memory, cycles, external, limits)


class _Limits(NamedTuple):
    """In words. Constants that are pinned have none."""

    weights: int | None
    scales: int | None
    scratch: int  # of the map buffer, for two sub-kernels of each external map


@cache_on_kernel
def _best_split(
    kernel: Kernel, config: EngineConfig, memory: MemoryTiming, cycles: int, external: tuple[bool, ...], limits: _Limits
) -> Split:
    splitter = _Splitter(kernel, config, memory, cycles, external, limits)
    full_tiles = ROWS, ROWS * config.shape.x
    pooled_together = (2, 2) if kernel.pooled else (1, 1)
    split = splitter.best(*full_tiles) or splitter.best(*pooled_together)
    if split is None:
        raise ConvloomError(
            f"Layer {kernel.name} has a window too large for the {config.maps.depth:,} words of the map buffer. "
            "Pool in two steps, or choose a larger board."
        )
    return split


class _Splitter:
    """`cycles` is the time to compute the kernel in one piece. `external` says which of its `maps` are off chip."""

    def __init__(
        self,
        kernel: Kernel,
        config: EngineConfig,
        memory: MemoryTiming,
        cycles: int,
        external: tuple[bool, ...],
        limits: _Limits,
    ) -> None:
        self.kernel = kernel
        self.config = config
        self.memory = memory
        self.cycles = cycles
        self.external = external
        self.limits = limits
        self.whole = Sizes(*map(len, SubKernel.whole(kernel, config.shape.m)))

    def best(self, row_unit: int, column_unit: int) -> Split | None:
        """Of those whose rows and columns are multiples of the units. Sums are cut only where they must be."""
        found: list[Split] = []
        for attempt, sizes in enumerate(self._ever_fewer_terms()):
            for groups in self._group_counts(sizes):
                found += self._with_areas(sizes._replace(groups=groups), row_unit, column_unit)
            if found and (attempt == 0 or len(found) > _ENOUGH_SPLITS):
                break
        return min(found, key=lambda split: split.cycles, default=None)

    def _ever_fewer_terms(self) -> Iterator[Sizes]:
        """Of a sum at once. A maximum has no partial sums, and an ADD needs none."""
        sizes = self.whole
        yield sizes
        if self.kernel.mode is Mode.MAX or len(self.kernel.sources) > 1:
            return
        for axis in ("inputs", "tap_rows", "tap_columns"):
            while (size := getattr(sizes, axis)) > 1:
                sizes = sizes._replace(**{axis: ceil(size / 2)})
                yield sizes

    def _group_counts(self, sizes: Sizes) -> Iterator[int]:
        """The most whose constants fit. Where maps need slots, then ever fewer."""
        total = self.whole.groups
        counts = sorted({ceil(total / parts) for parts in range(1, total + 1)})
        fitting = bisect_left(counts, True, key=lambda groups: not self._constants_fit(sizes._replace(groups=groups)))
        groups = counts[fitting - 1] if fitting else 0
        while groups:
            yield groups
            groups = groups // 2 if any(self.external) else 0

    def _with_areas(self, sizes: Sizes, row_unit: int, column_unit: int) -> list[Split]:
        """The largest few that fit. With all maps on chip, smaller ones would hide no transfer."""
        splits: list[Split] = []
        while len(splits) < (_AREAS_TRIED if any(self.external) else 1):
            slot_words = self._slot_words(sizes)
            if 2 * sum(slot_words) <= self.limits.scratch and self._sums_fit(sizes) and self._shares_steps(sizes):
                splits.append(self._split(sizes, slot_words))
            if sizes.rows > row_unit:
                sizes = sizes._replace(rows=_shrunk(sizes.rows, row_unit))
            elif sizes.columns > column_unit:
                sizes = sizes._replace(columns=_shrunk(sizes.columns, column_unit))
            else:
                break
        return splits

    def _constant_words(self, sizes: Sizes) -> tuple[int, int]:
        """Of a sub-kernel's weights and scales."""
        shape = self.config.shape
        first = SubKernel(*map(range, sizes))
        return weight_words(self.kernel, shape, first.weights(self.kernel)), scale_words(
            self.kernel, shape, first.groups
        )

    def _constants_fit(self, sizes: Sizes) -> bool:
        pairs = zip(self._constant_words(sizes), (self.limits.weights, self.limits.scales), strict=True)
        return all(most is None or words <= most for words, most in pairs)

    def _sums_fit(self, sizes: Sizes) -> bool:
        """In the partial-sum FIFO, if they are cut."""
        shape = self.config.shape
        tiles = sizes.groups * ceil(sizes.rows / ROWS) * ceil(sizes.columns / shape.x)
        words = tiles * shape.pixels * chunk_count(self.kernel, shape)
        return sizes[3:] == self.whole[3:] or words <= self.config.partial_sums.depth

    def _shares_steps(self, sizes: Sizes) -> bool:
        """Several sources must. One in a slot has the steps of one on chip only if it has all groups, or one pixel."""
        sources = self.external[1 : 1 + len(self.kernel.sources)]
        return all(sources) or not any(sources) or sizes.groups == self.whole.groups or sizes.columns == 1

    def _boxes(self, sizes: Sizes) -> list[tuple[int, int]]:
        """The most groups and pixels that a sub-kernel takes of each of the kernel's `maps`."""
        kernel = self.kernel
        window = kernel.window
        results = sizes.rows * sizes.columns
        source_pixels = 1
        for axis, (count, taps) in enumerate(((sizes.rows, sizes.tap_rows), (sizes.columns, sizes.tap_columns))):
            span = (count - 1) * window.stride[axis] + (taps - 1) * window.dilation[axis] + 1
            source_pixels *= min(kernel.source_size[axis], span)
        source_groups = sizes.inputs if kernel.mode is Mode.DENSE else sizes.groups
        target_pixels = ceil(sizes.rows / 2) * ceil(sizes.columns / 2) if kernel.pooled else results
        boxes = [(sizes.groups, target_pixels)] + [(source_groups, source_pixels)] * len(kernel.sources)
        if kernel.residual:
            boxes.append((sizes.groups, results))
        return boxes

    def _slot_words(self, sizes: Sizes) -> tuple[int, ...]:
        pairs = zip(self._boxes(sizes), self.external, strict=True)
        return tuple(groups * pixels if is_external else 0 for (groups, pixels), is_external in pairs)

    def _split(self, sizes: Sizes, slot_words: tuple[int, ...]) -> Split:
        """In the order of its loops that moves less."""
        parts = Sizes(*(ceil(count / size) for count, size in zip(self.whole, sizes, strict=True)))
        count = prod(parts)
        table_cycles = self.memory.busy_cycles(count * table_of(self.config).row_beats)
        splits = []
        for groups_first in (True, False):
            constant_cycles, map_cycles = self._moving_cycles(sizes, parts, groups_first=groups_first)
            computing = self.cycles + count * ROW_CYCLES
            splits.append(
                Split(sizes, groups_first, slot_words, count, computing, constant_cycles + table_cycles, map_cycles)
            )
        return min(splits, key=lambda split: split.constant_cycles + split.map_cycles)

    def _moving_cycles(self, sizes: Sizes, parts: Sizes, *, groups_first: bool) -> tuple[float, float]:
        """For the constants and for the maps. What the sub-kernel before has fetched is not fetched again."""
        kernel = self.kernel
        config = self.config
        count = prod(parts)
        areas = parts.rows * parts.columns
        results = parts.groups * areas
        has_whole_sums = results == count

        scale_loads = parts.groups if groups_first or parts.groups == 1 else results
        weight_loads = scale_loads if has_whole_sums else count
        weights, scales = self._constant_words(sizes)
        constant_cycles = 0.0
        if self.limits.weights is not None:
            loads = weight_loads if len(kernel.weights) > 1 else 1
            constant_cycles += loads * self._transfer_cycles(weights * config.port_beats(config.weights))
        if self.limits.scales is not None:
            loads = scale_loads if len(kernel.scales.m) > 1 else 1
            constant_cycles += loads * self._transfer_cycles(scales * config.port_beats(config.scales))

        keeps_its_source = kernel.mode is Mode.DENSE and has_whole_sums and (areas == 1 or not groups_first)
        map_cycles = 0.0
        word_beats = config.port_beats(config.maps)
        for index, (groups, pixels) in enumerate(self._boxes(sizes)):
            if not self.external[index]:
                continue
            loads = results
            if 1 <= index <= len(kernel.sources):
                loads = areas if keeps_its_source else count
            if groups < kernel.maps[index].in_home(config.shape.m).step:  # each pixel is a run of its own
                map_cycles += loads * self._transfer_cycles(groups * word_beats, pixels)
            else:
                map_cycles += loads * self._transfer_cycles(groups * pixels * word_beats)
        return constant_cycles, map_cycles

    def _transfer_cycles(self, beats: int, runs: int = 1) -> float:
        return MOVE_CYCLES + max(self.memory.busy_cycles(beats, runs), runs * _LEAST_RUN_CYCLES)


def _shrunk(size: int, unit: int) -> int:
    """By about a third, to a multiple of the unit."""
    return unit * ceil((size - unit) * 0.7 / unit)
