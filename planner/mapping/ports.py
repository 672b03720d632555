"""The loops and the cycles of the input and output ports, which turn a stream of bytes into words, and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import Shape
from convloom.hw.lib.address_generator import Walk
from convloom.hw.ports import BEAT_BYTES
from convloom.model.graph import Window
from convloom.planner.ir import (
    Box,
    FeatureMap,
    Grid,
    InputPacking,
    Kernel,
    Load,
    Mode,
    Operation,
    Store,
    cache_on_kernel,
)
from convloom.planner.mapping.stream_chunks import StreamChunks
from convloom.planner.mapping.tiles import Coordinates

LINE = Grid(origin=0, row_step=0, column_step=1)  # a port takes a map's pixels as one long row


def whole_line(feature_map: FeatureMap, m: int) -> Box:
    """All of a map, as a port takes it."""
    return Box(range(feature_map.groups(m)), range(1), range(feature_map.pixels))


@dataclass(frozen=True)
class Packing:
    """A Load or a part of it, as one LOAD row."""

    load: Load
    m: int
    part: Box | None = None

    @property
    def box(self) -> Box:
        return self.part or whole_line(self.load.target, self.m)

    @cached_property
    def cut(self) -> InputPacking:
        """How lines of the stream become words. Unless the Load says otherwise, a line is a pixel."""
        if self.load.cut:
            return self.load.cut
        groups = self.box.groups
        return InputPacking(length=self.load.target.channels_in(groups, self.m), words=len(groups), step=self.m)

    @property
    def words(self) -> int:
        return self.box.words

    @property
    def target_words(self) -> Coordinates:
        """The words of a packed line are consecutive pixels. Those of a plain one are the groups of one pixel."""
        groups, _, pixels = self.box
        if self.load.cut:
            return Coordinates({}, {}, {"start": pixels.start, "line": self.cut.words, "word": 1})
        return Coordinates({"start": groups.start, "word": 1}, {}, {"start": pixels.start, "line": 1})

    @property
    def _lines(self) -> int:
        return self.words // self.cut.words

    @property
    def beats(self) -> int:
        return ceil(self._lines * self.cut.length / BEAT_BYTES)

    @cached_property
    def walk(self) -> Walk:
        """Gives each word's position in the stream, and how it lies against the two ends of its line."""
        cut = self.cut
        return Walk(
            {"line": self._lines, "word": cut.words},
            {
                "position": {"start": -cut.before, "line": cut.length, "word": cut.step},
                "before": {"start": cut.before, "word": -cut.step},
                "left": {"start": cut.length + cut.before, "word": -cut.step},
            },
        )

    @cached_property
    def _beats_needed(self) -> NDArray[np.int64]:
        """The beats that must have come before each word is written. Past the stream's end, they cost only time."""
        cut = self.cut
        starts = np.arange(self._lines)[:, None] * cut.length + np.arange(cut.words) * cut.step
        return (starts.ravel() - cut.before + self.m) // BEAT_BYTES + 1

    @cached_property
    def times(self) -> NDArray[np.int64]:
        """Cycles until each word is done. It takes one for each new beat that it needs, and at least one."""
        new_beats = np.diff(self._beats_needed, prepend=0)
        return np.maximum(1, new_beats).cumsum()

    @property
    def cycles(self) -> int:
        return int(self.times[-1])

    @property
    def least_cycles(self) -> int:
        return max(self.beats, self.words)

    @property
    def tail(self) -> int:
        """Cycles that are left after the last beat."""
        word = np.searchsorted(self._beats_needed, self.beats)  # the first that needs the last beat
        beats_past_the_end = self._beats_needed[word] - self.beats
        return int(self.cycles - self.times[word] + beats_past_the_end)


@dataclass(frozen=True)
class Unpacking:
    """A Store or a part of it, as one STORE row."""

    store: Store
    m: int
    part: Box | None = None

    @property
    def box(self) -> Box:
        return self.part or whole_line(self.store.source, self.m)

    @property
    def _channels(self) -> int:
        return self.store.source.channels_in(self.box.groups, self.m)

    @property
    def beats(self) -> int:
        return ceil(len(self.box.columns) * self._channels / BEAT_BYTES)

    @property
    def _pixel_bytes(self) -> int:
        """A lone pixel fills its last beat from its own word, which saves reading a whole second pixel."""
        return self._channels if len(self.box.columns) > 1 else self.beats * BEAT_BYTES

    @property
    def source_words(self) -> Coordinates:
        groups, _, pixels = self.box
        return Coordinates({"start": groups.start, "group": 1}, {}, {"start": pixels.start, "pixel": 1})

    @cached_property
    def walk(self) -> Walk:
        """Gives the bytes that are left of each word's pixel."""
        pixels = ceil(self.beats * BEAT_BYTES / self._pixel_bytes)  # reads past the end fill the last beat
        return Walk(
            {"pixel": pixels, "group": len(self.box.groups), "beat": ceil(min(self._channels, self.m) / BEAT_BYTES)},
            {"left": {"start": self._pixel_bytes, "group": -self.m, "beat": -BEAT_BYTES}},
        )

    @property
    def cycles(self) -> int:
        """Until the last beat is full."""
        last_byte = self.beats * BEAT_BYTES - 1
        pixels_before, offset_in_pixel = divmod(last_byte, self._pixel_bytes)
        cycles_per_pixel = len(self.walk) // self.walk.counts["pixel"]
        return pixels_before * cycles_per_pixel + offset_in_pixel // BEAT_BYTES + 1


def pack_first_layer(
    operations: tuple[Operation, ...], shape: Shape, port_words: int | None = None
) -> tuple[Operation, ...]:
    """Lets the input port put neighbouring taps of a kernel in each word, where its few channels allow that.

    That serves the only reader of an input or of a reshape. Off chip, a chunk of the stream may take `port_words`.
    """
    m = shape.m
    rewritten = list(operations)
    for index, load in enumerate(operations):
        if not isinstance(load, Load):
            continue
        readers = [operation for operation in operations if load.target in operation.sources]
        if len(readers) != 1 or not isinstance(readers[0], Kernel):
            continue
        kernel = readers[0]
        packed = _packed(kernel, load, m, shape.c)
        if packed is None:
            continue
        packed_load, packed_kernel = packed
        ports: list[Load | Store] = [packed_load]
        if load.looped and isinstance(store := operations[index - 1], Store):
            ports.insert(0, store)
        if port_words is None or len(ports) * StreamChunks(ports, m).alignment_words(ports) <= port_words:
            rewritten[index] = packed_load
            rewritten[operations.index(kernel)] = packed_kernel
    return tuple(rewritten)


@cache_on_kernel
def _packed(kernel: Kernel, load: Load, m: int, c: int) -> tuple[Load, Kernel] | None:
    """Both, on a map whose channels are a row of the window. A row that is too long for a word takes several."""
    window = kernel.window
    taps = window.size[1]
    stride = window.stride[1]
    if kernel.mode is not Mode.DENSE or kernel.blocks > 1 or window.dilation[1] != 1 or stride < 1:
        return None
    channels = load.target.channels
    fitting = m // channels
    word_taps = taps if taps <= fitting else fitting // stride * stride
    if word_taps < 2:
        return None
    saves_steps = ceil(taps / word_taps) * ceil(word_taps * channels / c) < taps * ceil(channels / c)
    if word_taps < taps and not saves_steps:
        return None
    # The last word of a row may have taps to spare. They can also go before the first.
    for spare_taps in range(-taps % word_taps + 1):
        if packed := _with_taps_in_words(kernel, load, m, word_taps, spare_taps):
            return packed
    return None


def _with_taps_in_words(
    kernel: Kernel, load: Load, m: int, word_taps: int, leading_taps: int
) -> tuple[Load, Kernel] | None:
    """If the port can make such words. The `leading_taps`, and any at the row's end, get weights of 0."""
    window = kernel.window
    channels = load.target.channels
    height, width = kernel.source_size
    rows, taps = window.size
    stride = window.stride[1]
    columns = ceil(taps / word_taps)
    dilation = word_taps // stride if columns > 1 else 1
    padding = window.padding[1] + leading_taps
    # The reader makes the words that are all padding.
    empty_words = max(0, (padding - word_taps) // stride + 1)
    before = padding - empty_words * stride
    words = min(kernel.size[1] + (columns - 1) * dilation - empty_words, ceil((width + before) / stride))
    packing = InputPacking(width * channels, words, stride * channels, before * channels, kernel.padding)

    # The port holds M bytes, and passes over none: neither between words, nor from one line to the next.
    last_word = (words - 1) * packing.step
    is_gapless = packing.step <= m and packing.length - m + packing.before <= last_word <= packing.length
    if not is_gapless or words < 1 or before < 0:
        return None

    packed_map = FeatureMap(load.target.name, pixels=height * words, channels=word_taps * channels)
    spare_taps = (leading_taps, columns * word_taps - taps - leading_taps)
    weights = np.pad(kernel.weights, ((0, 0), (0, 0), spare_taps, (0, 0)))
    packed_kernel = replace(
        kernel,
        sources=(packed_map,),
        source_size=(height, words),
        window=Window(
            size=(rows, columns),
            stride=(window.stride[0], 1),
            padding=(window.padding[0], empty_words),
            dilation=(window.dilation[0], dilation),
        ),
        weights=weights.reshape(-1, rows, columns, packed_map.channels),
    )
    return replace(load, target=packed_map, cut=packing), packed_kernel
