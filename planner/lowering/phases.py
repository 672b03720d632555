"""Lowers the layers that enlarge a map to a kernel for each phase: each makes every n-th row and column.

A transposed convolution then multiplies none of the zeros that it would put between its input's pixels.
"""

from collections import Counter
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from convloom.model.arithmetic import Integers
from convloom.model.graph import FILL, Conv, Gather, Graph, Tensor, Window
from convloom.planner.ir import Grid, Kernel, copy
from convloom.planner.lowering.builder import Builder
from convloom.planner.lowering.conv import lower_weighted

_MOST_RESIZE_PHASES = 16  # a larger resize takes fewer rows as strided copies


class _Phase(NamedTuple):
    """Along one axis."""

    results: range
    taps: list[int]  # that meet a pixel
    padding: int
    dilation: int


class Spread(NamedTuple):
    """How a convolution can read a map without the gather that spreads its pixels out."""

    source: Tensor
    phases: list[list[_Phase]]  # down the rows, and along them


def spreads(graph: Graph) -> dict[Tensor, Spread]:
    """By the spread map, which then need not be made."""
    uses = Counter([*graph.outputs, *(tensor for layer in graph.layers for tensor in layer.inputs)])
    gathers = {layer.output: layer for layer in graph.layers if isinstance(layer, Gather)}
    found = {}
    for layer in graph.layers:
        gather = gathers.get(layer.inputs[0])
        if not (gather and isinstance(layer, Conv) and layer.spread_pixels and uses[gather.output] == 1):
            continue
        (source,) = gather.inputs
        keeps_channels = np.array_equal(gather.indices[2], np.arange(source.shape[2]))
        phases = [_phases(layer, axis, gather.indices[axis], source.shape[axis]) for axis in (0, 1)]
        if keeps_channels and gather.fill == source.zero_point and all(phases):
            found[gather.output] = Spread(source, phases)
    return found


def _phases(layer: Conv, axis: int, indices: Integers, source_size: int) -> list[_Phase]:
    """There are none if the gather does more than spread the pixels evenly."""
    window = layer.window
    results = layer.output.shape[axis]
    copied = np.flatnonzero(indices != FILL)
    if not len(copied):
        return []
    period = int(copied[1] - copied[0]) if len(copied) > 1 else 1
    # The place in the spread map under each result's each tap, and the source's pixel there if the spread is even.
    places = np.arange(results)[:, None] + np.arange(window.size[axis]) * window.dilation[axis] - window.padding[axis]
    pixels, between = np.divmod(places - copied[0] + indices[copied[0]] * period, period)
    if_even = np.where((between == 0) & (pixels >= 0) & (pixels < source_size), pixels, FILL)
    gathered = np.where((places >= 0) & (places < len(indices)), indices.take(places, mode="clip"), FILL)
    if not np.array_equal(if_even, gathered):
        return []

    phases = []
    for first in range(min(period, results)):
        taps = np.flatnonzero(between[first] == 0).tolist()
        offsets = pixels[first, taps].tolist() or [0]
        dilation = offsets[1] - offsets[0] if len(offsets) > 1 else 1
        phases.append(_Phase(range(first, results, period), taps, -offsets[0], dilation))
    return phases


def lower_transposed(layer: Conv, spread: Spread, builder: Builder) -> list[Kernel]:
    _, width, channels = layer.output.shape
    kernels = []
    for down, along in product(*spread.phases):
        weights = layer.weights[:, down.taps][:, :, along.taps]
        if not weights.size:  # these results are just the bias
            weights = np.zeros_like(layer.weights[:, :1, :1])
        window = Window(weights.shape[1:3], (1, 1), (down.padding, along.padding), (down.dilation, along.dilation))
        output = replace(layer.output, shape=(len(down.results), len(along.results), channels))
        phase = replace(layer, inputs=(spread.source,), output=output, weights=weights, window=window)
        kernel = lower_weighted(phase, builder)
        kernels.append(replace(kernel, scatter=_scatter(down.results, along.results, width), model_macs=0))
    target = builder.target(layer, channels)
    kernels[0] = replace(kernels[0], model_macs=layer.macs)
    return [replace(kernel, target=target) for kernel in kernels]


def resize_factors(layer: Gather) -> tuple[int, int] | None:
    """If it only repeats each pixel a few times, down the rows and along them."""
    shape = layer.inputs[0].shape
    if len(shape) != 3:
        return None
    down, along, _ = (len(indices) // size for indices, size in zip(layer.indices, shape, strict=True))
    repeats = [np.arange(size).repeat(factor) for size, factor in zip(shape, (down, along, 1), strict=True)]
    is_small = 1 < down * along <= _MOST_RESIZE_PHASES and prod(shape[:2]) > 1
    return (down, along) if is_small and all(map(np.array_equal, layer.indices, repeats)) else None


def lower_resize(layer: Gather, factors: tuple[int, int], builder: Builder) -> list[Kernel]:
    (source,) = layer.inputs
    height, width, channels = layer.output.shape
    size = source.shape[0], source.shape[1]
    whole = copy(layer.name, builder.map_of(source, channels), builder.target(layer, channels))
    kernels = []
    for row, column in product(*map(range, factors)):
        scatter = _scatter(range(row, height, factors[0]), range(column, width, factors[1]), width)
        kernels.append(replace(whole, source_size=size, size=size, scatter=scatter))
    return kernels


def _scatter(rows: range, columns: range, width: int) -> Grid:
    return Grid(rows.start * width + columns.start, rows.step * width, columns.step)
