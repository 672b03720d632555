"""Cuts the byte stream of a Load, a Store or a reshape into chunks that fit the map buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, lcm
from typing import NamedTuple

from convloom.hw.ports import BEAT_BYTES
from convloom.model.errors import ConvloomError
from convloom.planner.ir import Box, Load, Store
from convloom.planner.mapping.ranges import chunks


class Line(NamedTuple):
    """The least of a stream that a port can move: mostly one pixel, or a pixel row that the input port packs."""

    bytes: int
    pixels: int  # 0 in a map of one pixel, whose lines are its groups
    groups: int


@dataclass(frozen=True)
class StreamChunks:
    """The operations share one stream: they are a Load, a Store, or both ends of a reshape.

    A chunk's size is a multiple of the `alignment`.
    """

    operations: Sequence[Load | Store]
    m: int

    def line(self, operation: Load | Store) -> Line:
        if isinstance(operation, Load) and operation.cut:
            return Line(bytes=operation.cut.length, pixels=operation.cut.words, groups=1)
        feature_map = operation.maps[0]
        if feature_map.pixels == 1:
            return Line(bytes=self.m, pixels=0, groups=1)
        return Line(bytes=feature_map.channels, pixels=1, groups=feature_map.groups(self.m))

    @cached_property
    def _stream_bytes(self) -> int:
        feature_map = self.operations[0].maps[0]
        line = self.line(self.operations[0])
        if not line.pixels:
            return feature_map.channels
        return feature_map.pixels // line.pixels * line.bytes

    @cached_property
    def alignment(self) -> int:
        """The fewest bytes that are whole beats, and whole lines of all the operations."""
        return lcm(BEAT_BYTES, *(self.line(operation).bytes for operation in self.operations))

    def alignment_words(self, operations: Sequence[Load | Store]) -> int:
        """The most words that the smallest chunk takes in the map of any of these."""
        alignment = min(self.alignment, self._stream_bytes)
        lines = map(self.line, operations)
        return max(ceil(alignment / line.bytes) * max(line.pixels, 1) * line.groups for line in lines)

    def boxes(self, moved: Sequence[Load | Store], most_words: int) -> Iterator[list[Box]]:
        """For each chunk, each operation's box of its map. Those of the `moved` ones have at most `most_words`."""
        chunk_bytes = self._stream_bytes
        if moved:
            chunk_bytes = most_words // self.alignment_words(moved) * self.alignment
        if not chunk_bytes:
            name = self.operations[0].name
            raise ConvloomError(f"The {name} has too many channels for the map buffer. Choose a larger board.")
        for chunk in chunks(range(self._stream_bytes), chunk_bytes):
            yield [self._box(operation, chunk) for operation in self.operations]

    def _box(self, operation: Load | Store, chunk: range) -> Box:
        """The words that hold these bytes, with the map taken as one long pixel row."""
        line = self.line(operation)
        lines = range(chunk.start // line.bytes, ceil(chunk.stop / line.bytes))
        if not line.pixels:
            return Box(groups=lines, rows=range(1), columns=range(1))
        pixels = range(lines.start * line.pixels, lines.stop * line.pixels)
        return Box(groups=range(line.groups), rows=range(1), columns=pixels)
