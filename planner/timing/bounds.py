"""A layer's work and traffic, and its cycles on engines of many shapes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import ROWS, EngineConfig, Shape
from convloom.planner.ir import Kernel, Mode
from convloom.planner.mapping.assignment import KernelGroup, Models, layers_of
from convloom.planner.mapping.ports import pack_first_layer
from convloom.planner.mapping.tiles import tile

ROW_CYCLES = 45  # to fill the pipeline


def operations_of(layer: KernelGroup) -> int:
    """MACs, or for a layer without weights the values that it takes in."""
    macs = sum(kernel.macs for kernel in layer)
    if macs:
        return macs
    return sum(prod(_result_size(kernel)) * kernel.target.channels * prod(kernel.window.size) for kernel in layer)


def traffic_of(layer: KernelGroup) -> int:
    """Bytes, if each input, weight and result moved once."""
    last = layer[-1]
    feature_maps = {*last.sources, last.target} - {last.spare}
    map_bytes = sum(feature_map.pixels * feature_map.channels for feature_map in feature_maps)
    weight_bytes = sum(kernel.weights.size for kernel in layer if kernel.macs)
    return map_bytes + weight_bytes


def buffer_bandwidth(shape: Shape) -> int:
    """Bytes a cycle: a word of the maps and one of the weights in, and Q results out."""
    return shape.m * (1 + shape.weight_lanes) + shape.q


def _result_size(kernel: Kernel) -> tuple[int, int]:
    """The rows and columns of pixels that it computes."""
    if kernel.area:
        rows, columns = kernel.area
        return len(rows), len(columns)
    return kernel.size


class _ShapeArrays(NamedTuple):
    """Many shapes, with an array for each field, so that a bound is worked out for all of them at once."""

    x: NDArray[np.int64]
    m: NDArray[np.int64]
    c: NDArray[np.int64]
    q: NDArray[np.int64]
    write_slots: NDArray[np.int64]


def least_cycles(models: Models, shapes: Sequence[Shape]) -> NDArray[np.float64]:
    """For each layer and shape, the cycles that the array, the requantizers or the reader takes at least."""
    arrays = _ShapeArrays(
        x=np.array([shape.x for shape in shapes]),
        m=np.array([shape.m for shape in shapes]),
        c=np.array([shape.c for shape in shapes]),
        q=np.array([shape.q for shape in shapes]),
        write_slots=np.array([shape.write_slots for shape in shapes]),
    )
    cycles = []
    for model in models:
        for index, layer in enumerate(layers_of(model)):
            cycles.append(sum(_lower_bound(kernel, arrays, is_first_layer=index == 0) for kernel in layer))
    return np.array(cycles, float).reshape(len(cycles), len(shapes))


def _lower_bound(kernel: Kernel, shapes: _ShapeArrays, *, is_first_layer: bool) -> Any:
    """For each shape, the cycles of the kernel's busiest part of the engine."""
    pixels = prod(_result_size(kernel))
    steps, reads = _least_steps_and_reads(kernel, shapes, is_first_layer=is_first_layer)
    array_cycles = _least_tiles(kernel, shapes) * steps
    group_cycles = np.maximum(array_cycles, reads)

    def with_drain(channels: Any) -> Any:
        chunks = np.maximum(shapes.write_slots, np.ceil(channels / shapes.q))
        return np.maximum(group_cycles, max(pixels, ROWS) * chunks)

    full_groups, last_channel = np.divmod(kernel.target.channels - 1, shapes.m)
    return full_groups * with_drain(shapes.m) + with_drain(last_channel + 1)


def _least_tiles(kernel: Kernel, shapes: _ShapeArrays) -> Any:
    """For one group of results, with whichever form and direction of tile needs the fewest."""
    rows, columns = _result_size(kernel)
    window = kernel.window
    has_one_tap = prod(window.size) == 1 or len(kernel.sources) > 1
    if has_one_tap and window.stride == (1, 1) and kernel.size == kernel.source_size:  # the map is one long row
        return np.ceil(rows * columns / ROWS / shapes.x)
    counts = []
    for down, along in ((rows, columns), (columns, rows)):
        for height in (1, ROWS):
            counts.append(np.ceil(down / height) * np.ceil(along * height / ROWS / shapes.x))
    return np.minimum.reduce(counts)


def _least_steps_and_reads(kernel: Kernel, shapes: _ShapeArrays, *, is_first_layer: bool) -> tuple[Any, Any]:
    """For one group of results: the array's steps for a tile, and the words that are read for all the tiles."""
    pixels = prod(_result_size(kernel))
    window_rows, window_columns = kernel.window.size
    row_stride, column_stride = kernel.window.stride
    taps = window_rows * window_columns
    if kernel.mode is Mode.MAX:  # the reader pools each window into one word
        return 1, pixels * taps

    # Only what a stride brings into the window is read, unless each tap has a source of its own.
    new_rows = min(window_rows, row_stride)
    new_columns = min(window_columns, column_stride)
    reads = pixels * taps if len(kernel.sources) > 1 else pixels * new_rows * new_columns
    if kernel.mode is not Mode.DENSE:
        return taps, reads

    source = kernel.sources[0]
    input_groups = np.ceil(source.channels / kernel.blocks / shapes.m)
    steps = taps * np.ceil(source.channels / kernel.blocks / shapes.c)
    if not is_first_layer:
        return steps, reads * input_groups

    # The input port may put several taps in a word.
    row_bytes = window_columns * source.channels
    is_packed = 2 * source.channels <= shapes.m
    packed_steps = window_rows * np.ceil(row_bytes / shapes.c)
    return np.where(is_packed, packed_steps, steps), np.where(is_packed, pixels * new_rows, reads * input_groups)


def layer_cycles(models: Models, shapes: Sequence[Shape]) -> NDArray[np.float64]:
    """For each layer and shape, of one word width, by the cost model. Layers of one geometry are laid out once."""
    by_geometry: dict[Hashable, list[int]] = {}
    cycles = []
    for model in models:
        packed = dict(zip(model.fused, pack_first_layer(model.fused, shapes[0]), strict=True))
        for layer in layers_of(model):
            kernels = [operation for operation in map(packed.get, layer) if isinstance(operation, Kernel)]
            geometry = tuple(map(_geometry, kernels))
            if geometry not in by_geometry:
                by_geometry[geometry] = [sum(_cycles(kernel, shape) for kernel in kernels) for shape in shapes]
            cycles.append(by_geometry[geometry])
    return np.array(cycles, float).reshape(len(cycles), len(shapes))


def _geometry(kernel: Kernel) -> Hashable:
    return (
        kernel.mode,
        kernel.source_size,
        kernel.size,
        kernel.window,
        kernel.area,
        kernel.pooled,
        kernel.weights.shape,
        kernel.target.channels,
        kernel.scatter,
    )


def _cycles(kernel: Kernel, shape: Shape) -> int:
    if kernel.pooled and shape.x % 2:  # the pool is then a row of its own, which reads every result
        pool_reads = prod(_result_size(kernel)) * kernel.target.groups(shape.m)
        return _cycles(replace(kernel, pooled=False), shape) + ROW_CYCLES + pool_reads
    return tile(kernel, shape, EngineConfig.reuse_depth).cycles + ROW_CYCLES
