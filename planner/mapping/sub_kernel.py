"""The part of a kernel that one row of the layer table computes, and the constants that it takes."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from convloom.hw.config import Shape
from convloom.planner.ir import Box, Kernel, Mode, Scales


class Constants(NamedTuple):
    """Some of a kernel's weights, or the scales of their groups. An axis that broadcasts has just one index."""

    groups: range
    inputs: range = range(1)
    rows: range = range(1)
    columns: range = range(1)


class SubKernel(NamedTuple):
    """Some of a kernel's results, from some of the terms of their sums."""

    groups: range
    rows: range
    columns: range
    inputs: range  # groups of the source, for a dense kernel
    tap_rows: range
    tap_columns: range

    @classmethod
    def whole(cls, kernel: Kernel, m: int) -> "SubKernel":
        rows, columns = kernel.area or map(range, kernel.size)
        inputs = kernel.sources[0].groups(m) if kernel.mode is Mode.DENSE else 1
        tap_rows, tap_columns = map(range, kernel.window.size)
        return cls(range(kernel.target.groups(m)), rows, columns, range(inputs), tap_rows, tap_columns)

    @property
    def terms(self) -> tuple[range, range, range]:
        return self.inputs, self.tap_rows, self.tap_columns

    def source(self, kernel: Kernel, m: int) -> Box:
        """What it reads. That has a pixel even where all is padding."""
        groups = self.inputs if kernel.mode is Mode.DENSE else self.groups
        return Box(
            groups=groups[: max(0, kernel.sources[0].groups(m) - groups.start)],
            rows=_under_windows(kernel, 0, self.rows, self.tap_rows),
            columns=_under_windows(kernel, 1, self.columns, self.tap_columns),
        )

    def target(self, kernel: Kernel) -> Box:
        if not kernel.pooled:
            return Box(self.groups, self.rows, self.columns)
        rows, columns = (range(span.start // 2, ceil(span.stop / 2)) for span in (self.rows, self.columns))
        return Box(self.groups, rows, columns)

    def skip(self, kernel: Kernel, m: int) -> Box:
        """What its fused ADD reads."""
        assert kernel.residual
        groups = self.groups[: max(0, kernel.residual.source.groups(m) - self.groups.start)]
        return Box(groups, self.rows, self.columns)

    def weights(self, kernel: Kernel) -> Constants:
        outputs, rows, columns, _ = kernel.weights.shape
        only = range(1)
        return Constants(
            groups=self.groups if outputs > 1 else only,
            inputs=self.inputs,
            rows=self.tap_rows if rows > 1 else only,
            columns=self.tap_columns if columns > 1 else only,
        )

    def scales(self, kernel: Kernel) -> Constants:
        return Constants(self.groups if len(kernel.scales.m) > 1 else range(1))


def _under_windows(kernel: Kernel, axis: int, results: range, taps: range) -> range:
    window = kernel.window
    last_pixel = kernel.source_size[axis] - 1
    ends = []
    for end in (0, -1):
        position = results[end] * window.stride[axis] + taps[end] * window.dilation[axis] - window.padding[axis]
        ends.append(min(max(position, 0), last_pixel))
    return range(ends[0], ends[1] + 1)


def for_groups(kernel: Kernel, groups: range, m: int) -> Kernel:
    """A kernel of its own, which writes just those groups of the target."""
    channels = slice(groups.start * m, groups.stop * m)
    scales = kernel.scales
    if len(scales.m) > 1:
        scales = Scales(scales.bias[channels], scales.m[channels], scales.e[channels])
    weights = kernel.weights[channels] if len(kernel.weights) > 1 else kernel.weights
    return replace(kernel, target=kernel.target.part(groups, m), weights=weights, scales=scales)


def slice_count(kernel: Kernel, shape: Shape, inputs: range) -> int:
    """The steps of the array that one tap takes for these groups of inputs, or for the parts of a depthwise weight."""
    if kernel.mode is Mode.DENSE:
        return ceil(kernel.sources[0].channels_in(inputs, shape.m) / shape.c)
    return int(kernel.weights.shape[-1])


def chunk_count(kernel: Kernel, shape: Shape, group: int = 0) -> int:
    """The cycles in which a word of that group's results drains, Q at a time. Each has a word of scales."""
    channels = kernel.target.channels_in(range(group, group + 1), shape.m)
    return max(shape.write_slots, ceil(channels / shape.q))


def weight_words(kernel: Kernel, shape: Shape, weights: Constants | None = None) -> int:
    """The words of all its weights, or of some."""
    groups, inputs, rows, columns = weights or SubKernel.whole(kernel, shape.m).weights(kernel)
    steps = len(groups) * len(rows) * len(columns) * slice_count(kernel, shape, inputs)
    return ceil(steps / shape.weight_lanes) if kernel.packed else steps


def scale_words(kernel: Kernel, shape: Shape, groups: range | None = None) -> int:
    """The words of all its scales, or of those of some groups."""
    if len(kernel.scales.m) == 1:
        return 1  # all channels share it
    groups = groups or range(kernel.target.groups(shape.m))
    return (len(groups) - 1) * chunk_count(kernel, shape) + chunk_count(kernel, shape, groups[-1])
