"""Cuts a kernel into sub-kernels that fit the buffers: over rows, columns, output channels and input channels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod

from convloom.hw.config import ROWS, EngineConfig
from convloom.hw.table import table_of
from convloom.planner.ir import Box, FeatureMap, Kernel, Mode
from convloom.planner.mapping.ranges import chunks
from convloom.planner.mapping.tiles import scale_chunks, weight_words
from convloom.planner.memory.pinning import Streaming
from convloom.planner.target.sdram import MemoryTiming

ROW_CYCLES = 50  # to fill the pipeline for a sub-kernel
MOVE_CYCLES = 60  # for a MOVE's latency


@dataclass(frozen=True)
class SubKernel:
    """Some of a kernel's results, from some of the terms of their sums."""

    groups: range
    rows: range
    columns: range
    inputs: range
    tap_rows: range
    tap_columns: range

    @property
    def terms(self) -> tuple[range, range, range]:
        return self.inputs, self.tap_rows, self.tap_columns

    def source(self, kernel: Kernel) -> Box:
        """What it reads. It is never empty, even where all is padding."""
        window = kernel.window
        spans = []
        for axis, (results, taps) in enumerate(((self.rows, self.tap_rows), (self.columns, self.tap_columns))):
            first, last = (
                results[end] * window.stride[axis] + taps[end] * window.dilation[axis] - window.padding[axis]
                for end in (0, -1)
            )
            first, last = (min(max(value, 0), kernel.source_size[axis] - 1) for value in (first, last))
            spans.append(range(first, last + 1))
        groups = self.inputs if kernel.mode is Mode.DENSE else self.groups
        return Box(groups, spans[0], spans[1], kernel.source_size[1])

    def target(self, kernel: Kernel) -> Box:
        shrink = 2 if kernel.pooled else 1
        rows, columns = (range(span.start // shrink, ceil(span.stop / shrink)) for span in (self.rows, self.columns))
        return Box(self.groups, rows, columns, ceil(kernel.size[1] / shrink))

    def weights(self, kernel: Kernel) -> tuple[range, range, range, range]:
        """Its groups, inputs, rows and columns of the kernel's weights. An axis that broadcasts has just one."""
        outputs, rows, columns, _ = kernel.weights.shape
        only = range(1)
        return (
            self.groups if outputs > 1 else only,
            self.inputs,
            self.tap_rows if rows > 1 else only,
            self.tap_columns if columns > 1 else only,
        )


def whole_kernel(kernel: Kernel, m: int) -> SubKernel:
    rows, columns = kernel.area or (range(kernel.size[0]), range(kernel.size[1]))
    inputs = kernel.sources[0].groups(m) if kernel.mode is Mode.DENSE else 1
    return SubKernel(range(kernel.target.groups(m)), rows, columns, range(inputs), *map(range, kernel.window.size))


@dataclass(frozen=True)
class SplitSizes:
    """The sizes of a kernel's sub-kernels, in the order of `SubKernel`'s fields, and the order of its loops."""

    sizes: tuple[int, int, int, int, int, int]
    groups_first: bool  # else each area is finished for all groups before the next
    source_words: int  # that a sub-kernel of one source takes, at most
    target_words: int
    count: int  # of the sub-kernels
    computing: float  # cycles
    moving: float  # cycles of the memory port

    @property
    def cycles(self) -> float:
        """Computing and moving overlap, but for one sub-kernel."""
        return max(self.moving, self.computing) + min(self.moving, self.computing) / self.count

    def sub_kernels(self, whole: SubKernel) -> Iterator[SubKernel]:
        groups, rows, columns, *terms = map(chunks, vars(whole).values(), self.sizes)
        if self.groups_first:
            results = product(groups, rows, columns)
        else:
            results = ((group, row, column) for row, column, group in product(rows, columns, groups))  # type: ignore[assignment]
        return (SubKernel(*result, *term) for result in results for term in product(*terms))


@dataclass(frozen=True)
class Splitter:
    """Finds a kernel's quickest split, where `fetched` of its sources, and perhaps its target, are off chip."""

    kernel: Kernel
    config: EngineConfig
    streaming: Streaming
    memory: MemoryTiming
    cycles: int  # to compute it in one sub-kernel
    fetched: int
    spilled: bool
    scratch: int  # words of the map buffer for two sub-kernels of each of those

    def best(self) -> SplitSizes | None:
        whole = whole_kernel(self.kernel, self.config.shape.m)
        counts = tuple(map(len, vars(whole).values()))
        tiles = ROWS, 2 * self.config.shape.x  # keeps tiles full, and pooled pixels together
        return self._best(counts, tiles) or self._best(counts, (2, 2) if self.kernel.pooled else (1, 1))

    def _best(self, counts: tuple[int, ...], steps: tuple[int, int]) -> SplitSizes | None:
        """Of those whose rows and columns are multiples of `steps`."""
        found: list[SplitSizes] = []
        for attempt, terms in enumerate(self._terms(*counts[3:])):
            found += self._splits(counts, terms, *steps)
            if found and (attempt == 0 or len(found) > 64):  # partial sums only where they are needed
                break
        if self.fetched or self.spilled:
            return min(found, key=lambda split: split.cycles, default=None)
        # Constants come while the layers before run, so smaller parts would hide nothing more.
        return min(found, key=lambda split: split.moving + split.computing, default=None)

    def _terms(self, inputs: int, rows: int, columns: int) -> Iterator[tuple[int, int, int]]:
        """Ever fewer terms of a sum at once. A maximum has no partial sums, and an ADD needs none."""
        terms = [inputs, rows, columns]
        yield inputs, rows, columns
        for axis in range(3) if self.kernel.mode is not Mode.MAX and len(self.kernel.sources) == 1 else ():
            while terms[axis] > 1:
                terms[axis] = ceil(terms[axis] / 2)
                yield terms[0], terms[1], terms[2]

    def _splits(
        self, counts: tuple[int, ...], terms: tuple[int, int, int], row_step: int, step: int
    ) -> Iterator[SplitSizes]:
        groups, height, width = counts[:3]
        # The sources of an ADD share their steps, which only single groups do when some are on chip and some not.
        mixed = len(self.kernel.sources) > 1 and (self.fetched or self.spilled)
        for size in {1} if mixed else {ceil(groups / parts) for parts in range(1, groups + 1)}:
            rows = height
            columns = width
            found = 0
            while found < 4:
                if split := self._split(counts, (size, rows, columns, *terms)):
                    found += 1
                    yield split
                    if not (self.fetched or self.spilled):  # smaller areas would hide no transfer
                        break
                if rows > row_step:
                    rows = row_step * ceil((rows - row_step) * 0.7 / row_step)
                elif columns > step:
                    columns = step * ceil((columns - step) * 0.7 / step)
                else:
                    break

    def _split(self, counts: tuple[int, ...], sizes: tuple[int, int, int, int, int, int]) -> SplitSizes | None:
        kernel = self.kernel
        config = self.config
        window = self.kernel.window
        shape = config.shape
        dense = kernel.mode is Mode.DENSE
        groups, rows, columns, inputs, *taps = sizes
        parts = [ceil(count / size) for count, size in zip(counts, sizes, strict=True)]
        areas = parts[1] * parts[2]
        passes = prod(parts[3:])

        weights = weight_words(kernel, shape, map(len, SubKernel(*map(range, sizes)).weights(kernel)))
        scales = groups * scale_chunks(kernel, shape) if len(kernel.scales.m) > 1 else 1
        source = (inputs if dense else groups) * prod(
            min(kernel.source_size[axis], (results - 1) * window.stride[axis] + (taps[axis] - 1) * dilation + 1)
            for axis, (results, dilation) in enumerate(zip((rows, columns), window.dilation, strict=True))
        )
        target = groups * (ceil(rows / 2) * ceil(columns / 2) if kernel.pooled else rows * columns)
        tiles = groups * ceil(rows / ROWS) * ceil(columns / shape.x)
        if (
            2 * weights > self.streaming.weights
            or 2 * scales > self.streaming.scales
            or 2 * (self.fetched * source + self.spilled * target) > self.scratch
            or (passes > 1 and tiles * shape.pixels * scale_chunks(kernel, shape) > config.partial_sums.depth)
        ):
            return None

        # What the sub-kernel before has fetched is not fetched again; the order of the loops decides what that is.
        sub_kernels = parts[0] * areas * passes
        orders = []
        for groups_first in (True, False):
            weight_loads = parts[0] if passes == 1 and (groups_first or parts[0] == 1) else sub_kernels
            scale_loads = parts[0] if groups_first or parts[0] == 1 else parts[0] * areas
            source_loads = areas if dense and passes == 1 and (areas == 1 or not groups_first) else sub_kernels
            moves = (
                (weight_loads if len(kernel.weights) > 1 else 1, weights * config.port_beats(config.weights)),
                (scale_loads if scales > 1 else 1, scales * config.port_beats(config.scales)),
                (source_loads * self.fetched, source * config.port_beats(config.maps)),
                (parts[0] * areas * self.spilled, target * config.port_beats(config.maps)),
            )
            orders.append(
                (sum(count * beats for count, beats in moves), sum(count for count, _ in moves), groups_first)
            )
        beats, count, groups_first = min(orders)
        table = table_of(config)
        beats += sub_kernels * table.row_beats + count * table.move_beats
        moving = self.memory.busy_cycles(beats) + count * MOVE_CYCLES
        computing = self.cycles + sub_kernels * ROW_CYCLES
        return SplitSizes(sizes, groups_first, source, target, sub_kernels, computing, moving)


def flattened(kernel: Kernel) -> Kernel:
    """A pointwise kernel as one long row, whose sub-kernels then leave no tile half empty."""
    window = kernel.window
    plain = (window.size, window.stride, window.padding) == ((1, 1), (1, 1), (0, 0))
    if not plain or kernel.pooled or kernel.size != kernel.source_size or kernel.area:
        return kernel
    return replace(kernel, size=(1, prod(kernel.size)), source_size=(1, prod(kernel.size)))


def localized(kernel: Kernel, sub_kernel: SubKernel, sources: tuple[FeatureMap, ...], target: FeatureMap) -> Kernel:
    """The sub-kernel as a kernel of its own, in the coordinates of the boxes that it reads and writes."""
    window = kernel.window
    source = sources[0].box
    box = target.box
    assert source and box
    results = (sub_kernel.rows, sub_kernel.columns)
    taps = (sub_kernel.tap_rows, sub_kernel.tap_columns)
    origin = [span.start * (2 if kernel.pooled else 1) for span in (box.rows, box.columns)]
    rows, columns = (range(span.start - start, span.stop - start) for span, start in zip(results, origin, strict=True))
    above, left = (
        window.padding[axis] + first - origin[axis] * window.stride[axis] - taps[axis].start * window.dilation[axis]
        for axis, first in enumerate((source.rows.start, source.columns.start))
    )
    _, _, weight_rows, weight_columns = sub_kernel.weights(kernel)
    return replace(
        kernel,
        sources=sources,
        target=target,
        source_size=(len(source.rows), len(source.columns)),
        size=kernel.size if target.pixels == kernel.target.pixels else (len(rows), len(columns)),
        area=(rows, columns),
        window=replace(window, size=(len(taps[0]), len(taps[1])), padding=(above, left)),
        weights=kernel.weights[:, : len(weight_rows), : len(weight_columns)],  # only their shape counts from here on
    )
