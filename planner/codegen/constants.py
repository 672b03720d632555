"""A kernel's weights and scales, as words of their buffers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import EngineConfig, ResidualEntry, Shape
from convloom.hw.table import Into
from convloom.planner.ir import Kernel, Mode
from convloom.planner.mapping.sub_kernel import Constants, chunk_count, scale_words, slice_count

Bytes = NDArray[np.uint8]


class Words:
    """The constants of one kernel on one engine."""

    def __init__(self, kernel: Kernel, config: EngineConfig) -> None:
        self.kernel = kernel
        self.config = config
        self.weights = arrange_weights(kernel, config.shape)

    def of(self, into: Into, constants: Constants) -> Bytes:
        """A row a word."""
        kernel = self.kernel
        if into is Into.WEIGHTS:
            return self._weight_words(constants)
        if into is Into.SCALES:
            from_first_group = self._scales[constants.groups.start :].reshape(-1, self._scales.shape[-1])
            return from_first_group[: scale_words(kernel, self.config.shape, constants.groups)]
        # A table is addressed by a value's bits, so its entry for 0 comes first.
        if into is Into.LOOKUPS:
            assert kernel.lookup is not None
            return np.roll(kernel.lookup, 128).view("u1")[:, None]
        assert kernel.residual
        halves = np.roll(kernel.residual.tables, 128, axis=1).T
        return _in_bytes([(halves, ResidualEntry["own"].width)])

    def _weight_words(self, constants: Constants) -> Bytes:
        shape = self.config.shape
        lanes = shape.weight_lanes
        groups, inputs, rows, columns = (slice(indices.start, indices.stop) for indices in constants)
        first_slice = inputs.start * shape.m // shape.c
        slices = slice(first_slice, first_slice + slice_count(self.kernel, shape, constants.inputs))
        steps = self.weights[groups, rows, columns, slices].reshape(-1, shape.m, lanes)
        if self.kernel.packed:  # consecutive steps share a word, a lane each
            one_lane = np.pad(steps[..., 0], ((0, -len(steps) % lanes), (0, 0)))
            steps = one_lane.reshape(-1, lanes, shape.m).transpose(0, 2, 1)
        words = steps.reshape(len(steps), -1)
        return words.astype("u1") if shape.weight_bits == 8 else _in_bytes([(words, shape.weight_bits)])

    @cached_property
    def _scales(self) -> Bytes:
        """By group and chunk."""
        kernel = self.kernel
        shape = self.config.shape
        scale_format = self.config.scale_format
        parts = np.stack([kernel.scales.bias, kernel.scales.m, kernel.scales.e])
        if len(kernel.scales.m) > 1:
            parts = in_groups(parts, 1, shape.m)[..., : chunk_count(kernel, shape) * shape.q]
        else:
            parts = np.broadcast_to(parts[:, None], (3, 1, shape.q))
        bias, multiplier, exponent = parts
        if kernel.mode is Mode.DENSE and shape.c > 1:  # the array leaves w0·w1 in its sums
            pair_products = self.weights[..., 0::2].astype(np.int64) * self.weights[..., 1::2]
            bias = bias - pair_products.sum(axis=(1, 2, 3, 5))[:, : bias.shape[1]]
        values = scale_format.fields(bias, multiplier, exponent, once=kernel.even)
        return _in_bytes(
            [(values[name].reshape(len(bias), -1, shape.q), field.width) for name, field in scale_format.layout]
        )


def _in_bytes(fields: Sequence[tuple[NDArray[Any], int]]) -> Bytes:
    """Words, from each field's values and width. The last axis of the values runs over a word's lanes."""
    field_bits = [((values[..., None] >> np.arange(width, dtype="u1")) & 1).astype("u1") for values, width in fields]
    bits = np.concatenate(field_bits, -1)
    return np.packbits(bits.reshape(*bits.shape[:-2], -1), -1, bitorder="little")


def in_groups(values: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Splits an axis of channels into groups of that size, and fills the last with 0."""
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % size)
    return np.pad(values, widths).reshape(*values.shape[:axis], -1, size, *values.shape[axis + 1 :])


def arrange_weights(kernel: Kernel, shape: Shape) -> NDArray[np.int16]:
    """The kernel's words of the weight buffer: (output groups, rows, columns, slices, M, lanes)."""
    if len(kernel.weights) > 1:
        weights = in_groups(kernel.weights, 0, shape.m)
    else:
        weights = np.broadcast_to(kernel.weights, (1, shape.m, *kernel.weights.shape[1:]))
    if kernel.mode is Mode.DENSE:
        steps = in_groups(weights, 4, shape.c).transpose(0, 2, 3, 4, 1, 5)
    else:  # the slices are a weight's parts, with a lane for each half of a wide one
        wide = weights.transpose(0, 2, 3, 4, 1).astype(np.int16)
        steps = np.stack([wide, wide >> shape.weight_bits], -1)
    words = np.zeros((*steps.shape[:-1], shape.weight_lanes), np.int16)
    words[..., : steps.shape[-1]] = steps
    return words
