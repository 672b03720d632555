"""Stripes: an operation is cut into lines, and a stripe is some of those.

A kernel's line is a pixel row of its target, or one pixel if it has only one row. A port's is the fewest pixels that
take whole beats of its stream.
"""

from dataclasses import replace
from math import ceil, lcm
from typing import NamedTuple

import numpy as np

from convloom.hw.config import ROWS, EngineConfig
from convloom.model.arithmetic import Integers
from convloom.planner.ir import Box, FeatureMap, Kernel, Load, Operation, Store, cache_on_kernel
from convloom.planner.mapping.assignment import AssignedOp
from convloom.planner.mapping.ports import Packing, Unpacking, whole_line
from convloom.planner.mapping.stream_chunks import StreamChunks
from convloom.planner.mapping.sub_kernel import SubKernel
from convloom.planner.mapping.tiles import Tiled, tile

_tile = cache_on_kernel(tile)  # a search lays the same kernels on the same shapes many times


class Stripe(NamedTuple):
    assigned: AssignedOp
    lines: range

    def tiled(self, config: EngineConfig) -> Tiled:
        kernel = self.assigned.operation
        assert isinstance(kernel, Kernel)
        return _tile(kernel, config.shape, config.reuse.depth, _part(kernel, config.shape.m, self.lines))

    def port_job(self, m: int) -> Packing | Unpacking:
        port = self.assigned.operation
        assert not isinstance(port, Kernel)
        groups, rows, pixels = whole_line(port.maps[0], m)
        size = _line_pixels(port, m)
        box = Box(groups, rows, pixels[self.lines.start * size : self.lines.stop * size])
        if isinstance(port, Load):
            return Packing(port, m, box)
        return Unpacking(replace(port, more=port.more or box.columns.stop < pixels.stop), m, box)


class Reach(NamedTuple):
    """The pixels of a map that an operation's lines read or write. Each line has `extent` of them, in a row."""

    feature_map: FeatureMap
    first: int  # of the first line; it is negative in the padding
    step: int  # from one line's to the next one's
    extent: int

    def pixels(self, edges: Integers) -> tuple[Integers, Integers]:
        """The first and the last for each stripe between these edges. It has one even if all is padding."""
        firsts = self.first + edges[:-1] * self.step
        lasts = self.first + (edges[1:] - 1) * self.step + self.extent - 1
        limit = self.feature_map.pixels - 1
        return np.minimum(np.maximum(firsts, 0), limit), np.minimum(np.maximum(lasts, 0), limit)


def reaches(operation: Operation, m: int) -> list[Reach]:
    """For each of its `maps`."""
    if not isinstance(operation, Kernel):
        size = _line_pixels(operation, m)
        return [Reach(operation.maps[0], 0, size, size)]
    origin, row_step, column_step = operation.target_pixels
    written = Reach(operation.target, origin, column_step, 1)
    if _line_axis(operation) == 0:
        columns = ceil(operation.size[1] / operation.pool_size)
        written = Reach(operation.target, origin, row_step, (columns - 1) * column_step + 1)
    found = [written, *(_source_reach(operation, source) for source in operation.sources)]
    if operation.residual:
        found.append(written._replace(feature_map=operation.residual.source))
    return found


def _source_reach(kernel: Kernel, source: FeatureMap) -> Reach:
    window = kernel.window
    axis = _line_axis(kernel)
    height, width = kernel.source_size
    pool = kernel.pool_size
    stride = window.stride[axis]
    extent = (pool - 1) * stride + (window.size[axis] - 1) * window.dilation[axis] + 1
    first = -window.padding[axis]
    if axis == 0:
        return Reach(source, first * width, pool * stride * width, extent * width)
    if height > 1:  # its windows may take any row
        return Reach(source, 0, 0, source.pixels)
    return Reach(source, first, pool * stride, extent)


def line_count(operation: Operation, m: int) -> int:
    if not isinstance(operation, Kernel) and not operation.looped:
        return ceil(operation.maps[0].pixels / _line_pixels(operation, m))
    if isinstance(operation, Kernel) and not operation.area:
        return ceil(operation.size[_line_axis(operation)] / operation.pool_size)
    return 1


def whole_stripe(assigned: AssignedOp, m: int) -> Stripe:
    return Stripe(assigned, range(line_count(assigned.operation, m)))


def lines_of_full_tiles(whole: Tiled) -> int:
    """The fewest lines of a kernel that leave no tile half empty."""
    kernel = whole.kernel
    rows, columns = kernel.size
    pixels = whole.shape.pixels
    if whole.y.source == 1 and whole.height == 1:  # one long row
        return pixels if rows == 1 else lcm(columns, pixels) // columns
    cuts_along_x = whole.transposed == (rows > 1)
    results = whole.width if cuts_along_x else whole.height
    return lcm(results, ROWS) // ROWS if kernel.pooled else results


def _line_axis(kernel: Kernel) -> int:
    return 0 if kernel.size[0] > 1 else 1


def _line_pixels(port: Load | Store, m: int) -> int:
    chunks = StreamChunks([port], m)
    line_bytes, line_pixels, _ = chunks.line(port)
    return max(1, chunks.alignment // line_bytes * line_pixels)


def _part(kernel: Kernel, m: int, lines: range) -> SubKernel:
    whole = SubKernel.whole(kernel, m)
    if kernel.area:
        return whole
    results = slice(lines.start * kernel.pool_size, lines.stop * kernel.pool_size)
    if _line_axis(kernel) == 0:
        return whole._replace(rows=whole.rows[results])
    return whole._replace(columns=whole.columns[results])
