"""Lays a kernel on the array: the tile's form, how the reuse buffer is fed, and the loops that follow.

A tile is the pixels that the array computes at once, and a strip is a line of tiles along x. Three nests of loops run
side by side. The reader's fills the reuse buffer from the map, the stepper's feeds the array from the reuse buffer, and
the drain's takes each tile's sums through the requantizers to their addresses.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import NamedTuple

from convloom.hw.config import ROWS, Shape
from convloom.hw.datapath.reader import OVERSHOOT
from convloom.hw.lib.address_generator import Walk
from convloom.hw.table import TILES
from convloom.planner.ir import Kernel, Mode
from convloom.planner.mapping.sub_kernel import SubKernel, chunk_count, slice_count

Steps = dict[str, int]  # of a value in a nest of loops: its `start`, and what each loop adds


class Coordinates(NamedTuple):
    """Of the words that a nest of loops goes through. A `Region` turns them into addresses."""

    groups: Steps
    rows: Steps
    columns: Steps


@dataclass(frozen=True)
class Axis:
    """One direction of a kernel. The engine's x may go down the map's rows: only the addresses say so."""

    source: int  # the pixels that the source has
    results: range  # the pixels to compute
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def start(self) -> int:
        """The source pixel under the first result's first tap. It is negative in the padding."""
        return self.results.start * self.stride - self.padding

    def span(self, results: int) -> int:
        """The source pixels that the windows of that many consecutive results cover."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True, kw_only=True)
class Feed:
    """One way to fill the reuse buffer: the reader's loops, and where each step then finds its words."""

    counts: dict[str, int]  # of the reader's loops
    x: dict[str, int]  # what each of those adds to the coordinate in the source
    y: dict[str, int]
    positions: dict[str, int]  # what each of the stepper's loops adds to the position in the reuse buffer
    column_lag: int  # from the position of a pixel's word to that of the pixel beside it
    row_lag: int  # and of the pixel below it
    keep: int = 0  # how far a later step may reach back


class _Pace(NamedTuple):
    """Of the steps within one run of a loop, in cycles from its first."""

    longest_wait: int  # of any step for its word
    last_step: int  # when it would come, if no step waited for a word
    cycles: int  # until the next run could begin


@dataclass(frozen=True)
class Tiled:
    """Part or all of a kernel, as one COMPUTE row."""

    kernel: Kernel
    part: SubKernel
    shape: Shape
    x: Axis
    y: Axis
    height: int  # of a tile: 2, or 1 with all pixels in a line
    reuse_depth: int
    transposed: bool = False  # x goes down the map's rows

    @cached_property
    def width(self) -> int:
        """Of a tile."""
        needed = len(self.x.results)
        if self.kernel.pooled and needed % 2:  # the pool takes pairs
            needed += 1
        return min(self.shape.pixels // self.height, needed)

    @cached_property
    def counts(self) -> dict[str, int]:
        """Of the stepper's loops: groups of results, strips, tiles, groups of inputs, and the window's taps."""
        kernel = self.kernel
        is_max_pool = kernel.mode is Mode.MAX  # the reader then makes one word of the whole window
        return {
            "group": len(self.part.groups),
            "strip": ceil(len(self.y.results) / self.height),
            "tile": ceil(len(self.x.results) / self.width),
            "input": len(self.part.inputs) * kernel.passes,
            "kx": 1 if is_max_pool else self.x.taps,
            "ky": 1 if is_max_pool else self.y.taps,
        }

    @cached_property
    def slices(self) -> tuple[int, int]:
        """The steps that a tap takes: for a group of inputs, and for the last group."""
        kernel = self.kernel
        inputs = self.part.inputs
        first, last = (slice_count(kernel, self.shape, group) for group in (inputs[:1], inputs[-1:]))
        return first - kernel.passes + 1, last - kernel.passes + 1

    @cached_property
    def chunks(self) -> tuple[int, int]:
        """The cycles in which a word drains: for a group of results, and for the last group."""
        groups = self.part.groups
        return chunk_count(self.kernel, self.shape, groups[0]), chunk_count(self.kernel, self.shape, groups[-1])

    @property
    def resumes(self) -> bool:
        """Whether its sums start from those that the row before left in the partial-sum FIFO."""
        return any(terms.start for terms in self.part.terms)

    @cached_property
    def suspends(self) -> bool:
        """Whether its sums are left in that FIFO."""
        whole = SubKernel.whole(self.kernel, self.shape.m)
        return any(terms.stop < every.stop for terms, every in zip(self.part.terms, whole.terms, strict=True))

    @property
    def adds(self) -> bool:
        """Whether its results go through a fused ADD."""
        return self.kernel.residual is not None and not self.suspends

    def _as_rows_and_columns(self, groups: Steps, x: Steps, y: Steps) -> Coordinates:
        return Coordinates(groups, x, y) if self.transposed else Coordinates(groups, y, x)

    # The reader

    @cached_property
    def feed(self) -> Feed:
        """Whichever reads the fewest words, of those that fit in the reuse buffer."""
        return min(self._feeds(), key=lambda feed: prod(feed.counts.values()))

    def _feeds(self) -> Iterator[Feed]:
        yield self._feed_by_pixel()
        if self.kernel.mode is Mode.MAX or len(self.kernel.sources) > 1:
            return
        # The source pixels under one tile.
        columns = self.x.span(self.width)
        rows = self.y.span(self.height)
        most_words = (self.reuse_depth - OVERSHOOT) // 2
        if self.counts["input"] * max(columns, self.width * self.x.stride) * rows <= most_words:
            yield self._feed_by_strip(rows)
        if columns * rows <= most_words:
            yield self._feed_by_window(columns, rows)

    def _feed_by_pixel(self) -> Feed:
        """Reads each tap's word for each pixel, and reuses none. It always fits."""
        x = self.x
        y = self.y
        if self.kernel.mode is Mode.MAX:  # the taps are the inner loops, since each word is made from a whole window
            inner_counts = {"x1": self.width, "y1": self.height, "x0": x.taps, "y0": y.taps}
            x_steps = {"x1": x.stride, "x0": x.dilation}
            y_steps = {"y1": y.stride, "y0": y.dilation}
        else:
            inner_counts = {"x1": x.taps, "y1": y.taps, "x0": self.width, "y0": self.height}
            x_steps = {"x1": x.dilation, "x0": x.stride}
            y_steps = {"y1": y.dilation, "y0": y.stride}
        counts = self.counts
        tap_words = self.width * self.height
        column_words = counts["ky"] * tap_words
        window_words = counts["kx"] * column_words
        tile_words = counts["input"] * window_words
        strip_words = counts["tile"] * tile_words
        return Feed(
            counts=self._outer_counts() | inner_counts,
            x={"tile": self.width * x.stride, **x_steps},
            y={"strip": self.height * y.stride, **y_steps},
            positions=self._positions(
                strip=strip_words, tile=tile_words, input=window_words, kx=column_words, ky=tap_words
            ),
            column_lag=self.height,
            row_lag=1,
        )

    def _feed_by_strip(self, rows: int) -> Feed:
        """Reads each column under a strip once, with all its input groups. Neighbouring tiles share columns."""
        x = self.x
        y = self.y
        column_words = self.counts["input"] * rows
        strip_columns = x.span(self.counts["tile"] * self.width)
        return Feed(
            counts=self._outer_counts() | {"tile": strip_columns, "y1": rows},
            x={"tile": 1},
            y={"strip": self.height * y.stride, "y1": 1},
            positions=self._positions(
                strip=strip_columns * column_words,
                tile=self.width * x.stride * column_words,
                input=rows,
                kx=x.dilation * column_words,
                ky=y.dilation,
            ),
            column_lag=x.stride * column_words,
            row_lag=y.stride,
            keep=x.span(1) * column_words,
        )

    def _feed_by_window(self, columns: int, rows: int) -> Feed:
        """Reads the pixels under a tile, for one input group at a time. The tile's pixels share them."""
        x = self.x
        y = self.y
        window_words = columns * rows
        tile_words = self.counts["input"] * window_words
        strip_words = self.counts["tile"] * tile_words
        return Feed(
            counts=self._outer_counts() | {"x1": columns, "y1": rows},
            x={"tile": self.width * x.stride, "x1": 1},
            y={"strip": self.height * y.stride, "y1": 1},
            positions=self._positions(
                strip=strip_words, tile=tile_words, input=window_words, kx=x.dilation * rows, ky=y.dilation
            ),
            column_lag=x.stride * rows,
            row_lag=y.stride,
        )

    def _outer_counts(self) -> dict[str, int]:
        """Of the loops that the reader has in common with the stepper."""
        counts = self.counts
        return {"group": counts["group"], "strip": counts["strip"], "tile": counts["tile"], "input": counts["input"]}

    def _positions(self, *, strip: int, tile: int, input: int, kx: int, ky: int) -> dict[str, int]:
        """Each group of output channels reads all the strips again."""
        group = self.counts["strip"] * strip
        return {"group": group, "strip": strip, "tile": tile, "input": input, "kx": kx, "ky": ky}

    @cached_property
    def read(self) -> Walk:
        """The reader's loops. They give each word's coordinates, which tell whether it is padding."""
        x_steps = {"start": self.x.start, **self.feed.x}
        y_steps = {"start": self.y.start, **self.feed.y}
        return Walk(self.feed.counts, {"x": x_steps, "y": y_steps})

    @property
    def source_words(self) -> Coordinates:
        """In the reader's loops."""
        groups = {"start": self.part.groups.start, "group": 1}
        if self.kernel.mode is Mode.DENSE:
            groups = {"start": self.part.inputs.start, "input": 1}
        return self._as_rows_and_columns(groups, dict(self.read.values["x"]), dict(self.read.values["y"]))

    @cached_property
    def lags(self) -> list[int]:
        """How far each pixel's word is behind the last pixel's, in the reuse buffer."""
        feed = self.feed
        offsets = [
            column * feed.column_lag + row * feed.row_lag for column in range(self.width) for row in range(self.height)
        ]
        return [offsets[-1] - offset for offset in offsets]

    @property
    def read_ahead(self) -> int:
        """How far the reader may run ahead, without overwriting a word that is still needed."""
        return self.reuse_depth - OVERSHOOT - self.lags[0] - self.feed.keep

    # The stepper and the drain

    @cached_property
    def step(self) -> Walk:
        """The stepper's loops. They give each tap's position in the reuse buffer."""
        return Walk(self.counts, {"position": {"start": self.lags[0], **self.feed.positions}})

    @property
    def _array_columns(self) -> int:
        return ceil(self.width * self.height / ROWS)

    @cached_property
    def drain(self) -> Walk:
        """The drain's loops, which go through the words that leave the array."""
        counts = {loop: self.counts[loop] for loop in TILES}
        if self.kernel.pooled:  # each pair of the array's columns makes one pixel
            return Walk(counts | {"pair": self._array_columns // 2, "column": 2, "row": ROWS})
        return Walk(counts | {"column": self._array_columns, "row": ROWS})

    @property
    def target_words(self) -> Coordinates:
        """In the drain's loops."""
        pool = self.kernel.pool_size
        x = {"start": self.x.results.start // pool, "tile": self.width // pool}
        y = {"start": self.y.results.start // pool, "strip": self.height // pool}
        if self.kernel.pooled:
            x["pair"] = 1
        elif self.height == ROWS:
            x["column"] = 1
            y["row"] = 1
        else:  # in a tile that is one line, the array's rows hold neighbours along x
            x["column"] = ROWS
            x["row"] = 1
        return self._as_rows_and_columns({"start": self.part.groups.start, "group": 1}, x, y)

    @property
    def past(self) -> tuple[int, int]:
        """A bit for each pixel that is off the map, in a strip's last tile and in the last strip."""
        last_tile_columns = (len(self.x.results) - 1) % self.width + 1
        last_strip_rows = (len(self.y.results) - 1) % self.height + 1
        pixels = range(self.shape.pixels)
        return (
            sum(1 << pixel for pixel in pixels if pixel // self.height >= last_tile_columns),
            sum(1 << pixel for pixel in pixels if pixel % self.height >= last_strip_rows),
        )

    # Cycles

    @property
    def reads(self) -> int:
        """The words that it reads from the map buffer. A fused ADD reads one more for each that drains."""
        return len(self.read) + len(self.drain) if self.adds else len(self.read)

    @property
    def writes(self) -> int:
        """The words that it writes to the map buffer."""
        pool = self.kernel.pool_size
        return self.counts["group"] * ceil(len(self.x.results) / pool) * ceil(len(self.y.results) / pool)

    @property
    def bounds(self) -> dict[str, int]:
        """The cycles that each part of the engine is busy."""
        slices, last_slices = self.slices
        period, last_period = self.periods
        groups = self.counts["group"]
        inputs = self.counts["input"]
        return {
            "array": len(self.step) // inputs * ((inputs - 1) * slices + last_slices),
            "requantizers": self.tiles // groups * ((groups - 1) * period + last_period),
            "buffer reads": self.reads,
        }

    @property
    def tiles(self) -> int:
        return prod(self.counts[loop] for loop in TILES)

    @cached_property
    def periods(self) -> tuple[int, int]:
        """Cycles that a tile takes to drain: in a group, and in the last group."""
        pixels = ROWS * self._array_columns
        chunks, last_chunks = self.chunks
        return pixels * chunks, pixels * last_chunks

    @cached_property
    def cycles(self) -> int:
        """From the first word in the reuse buffer to the last sum out of the array.

        The end is set by the step that waits longest for its word. Both a step's place and its word's are linear in
        the loop indices, so each loop gives its share of that wait on its own.
        """
        first_wait = (self.lags[0] + 1) * self._cycles_per_word - 1
        windows = {}
        for slices in set(self.slices):
            tap = _Pace(first_wait, last_step=slices - 1, cycles=slices)
            windows[slices] = self._repeated("kx", self._repeated("ky", tap))
        tile = self._repeated("input", *(windows[slices] for slices in self.slices))
        if self.counts["input"] > 1:
            # A short last group may use up the reader's lead, and then it waits in every tile.
            lacking = self.feed.positions["input"] - windows[self.slices[-1]].cycles - (self.read_ahead - OVERSHOOT)
            tile = tile._replace(cycles=tile.cycles + max(0, lacking))

        groups = {}
        for period in set(self.periods):
            drained = tile._replace(cycles=max(tile.cycles, period))
            strip = self._repeated("tile", drained)
            refill = self._refill_cycles(tile.longest_wait, drained.cycles)
            groups[period] = self._repeated("strip", strip._replace(cycles=strip.cycles + refill))
        job = self._repeated("group", *(groups[period] for period in self.periods))
        cycles = job.longest_wait + job.last_step + self.periods[-1]
        return max(cycles, self.reads) if self.adds else cycles

    @property
    def _cycles_per_word(self) -> int:
        """That the reader gives."""
        return self.x.taps * self.y.taps if self.kernel.mode is Mode.MAX else 1

    def _repeated(self, loop: str, body: _Pace, last_body: _Pace | None = None) -> _Pace:
        """The pace of a loop, from that of its body, which may be quicker the last time."""
        last_body = last_body or body
        repeats = self.counts[loop] - 1
        if not repeats:
            return last_body
        falling_behind = self.feed.positions[loop] * self._cycles_per_word - body.cycles  # of the reader, each time
        earlier_wait = body.longest_wait + max(0, falling_behind) * (repeats - 1)
        last_wait = last_body.longest_wait + max(falling_behind * repeats, -self.read_ahead)
        before_last = body.cycles * repeats
        return _Pace(max(earlier_wait, last_wait), before_last + last_body.last_step, before_last + last_body.cycles)

    def _refill_cycles(self, first_tile_wait: int, tile_cycles: int) -> int:
        """The pause between strips, where a wide window leaves too little space to read the next one's in advance."""
        feed = self.feed
        if not feed.keep:
            return 0
        words_ahead = self.read_ahead - feed.keep * min(1, feed.positions["tile"] / tile_cycles)
        return max(0, round(first_tile_wait - words_ahead))


def tile(kernel: Kernel, shape: Shape, reuse_depth: int, part: SubKernel | None = None) -> Tiled:
    """The quickest way to compute the kernel, or a part of it."""
    whole = SubKernel.whole(kernel, shape.m)
    part = part or whole
    x, y = plain_axes(kernel, part)

    fills_whole_rows = len(part.columns) == kernel.size[1] and not (kernel.pooled or kernel.scatter)
    if fills_whole_rows and kernel.is_pointwise:  # the map is one long row
        pixels = range(y.results.start * x.source, y.results.stop * x.source)
        long_row = replace(x, source=x.source * y.source, results=pixels)
        one_row = replace(y, source=1, results=range(1))
        return Tiled(kernel, part, shape, long_row, one_row, height=1, reuse_depth=reuse_depth)

    # Partial sums come back in the order in which they left, so all their sub-kernels get one form of tile.
    if part.terms != whole.terms:
        height = ROWS if kernel.pooled else min(ROWS, len(part.rows))
        return Tiled(kernel, part, shape, x, y, height, reuse_depth)

    heights = (ROWS,) if kernel.pooled else (ROWS, 1)
    options = [Tiled(kernel, part, shape, x, y, height, reuse_depth) for height in heights]
    options += [Tiled(kernel, part, shape, y, x, height, reuse_depth, transposed=True) for height in heights]
    return min(options, key=lambda option: option.cycles)


def plain_axes(kernel: Kernel, part: SubKernel) -> tuple[Axis, Axis]:
    """The axis along the map's rows, and the one down them."""
    return _axis(kernel, 1, part.columns, part.tap_columns), _axis(kernel, 0, part.rows, part.tap_rows)


def _axis(kernel: Kernel, axis: int, results: range, taps: range) -> Axis:
    """Down the map's rows if `axis` is 0, and along them if it is 1."""
    window = kernel.window
    return Axis(
        source=kernel.source_size[axis],
        results=results,
        taps=len(taps),
        stride=window.stride[axis],
        padding=window.padding[axis] - taps.start * window.dilation[axis],
        dilation=window.dilation[axis],
    )
