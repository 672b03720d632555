"""Rewrites the hardware's part of a graph into layers that lower well. No rule changes a tensor that it keeps."""

from collections import Counter
from dataclasses import replace
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.model import golden, moves
from convloom.model.forms import INT8_VALUES
from convloom.model.graph import (
    FILL,
    Add,
    Concat,
    Conv,
    Dense,
    Gather,
    Graph,
    Label,
    Layer,
    Linear,
    Lookup,
    Mul,
    Reshape,
    Tensor,
    Transpose,
)
from convloom.model.passes import Context, Rule, drop_copy, merge_moves, prune, rewrite
from convloom.planner.lowering.builder import WIDE_PIXEL
from convloom.planner.lowering.data_movement import moved_axes, origins, split_gather

_CHANNEL_AXIS = 2  # of a map
_JOINED_PIXEL = 16  # the most channels to which the parts of an uneven join are rounded up


def fold(graph: Graph, scale_bits: int) -> Graph:
    """Applies each rule once, in order."""
    rules: list[Rule] = [
        partial(tabulate_pair, scale_bits),
        broadcast_operands,
        even_out_join,
        merge_moves,
        fold_channels,
        fold_transpose,
        drop_copy,
    ]
    for rule in rules:
        graph = prune(rewrite(graph, rule))
    return _named_apart(graph)


def tabulate_pair(scale_bits: int, layer: Layer, context: Context) -> list[Layer] | None:
    """A product of two functions of one tensor, such as `x · sigmoid(x)`, is one table."""
    if not isinstance(layer, Mul):
        return None
    first_source, first_table = _as_table(layer.inputs[0], context)
    second_source, second_table = _as_table(layer.inputs[1], context)
    if first_source is not second_source:
        return None
    product = golden.run_layer(layer, [first_table, second_table], scale_bits)
    return [Lookup(label=layer.label, inputs=(first_source,), output=layer.output, table=product)]


def _as_table(tensor: Tensor, context: Context) -> tuple[Tensor, NDArray[np.int8]]:
    """The earliest tensor from which tables alone lead to this one, and one table that does the same."""
    lookups = []
    while isinstance(maker := context.makers.get(tensor), Lookup):
        lookups.append(maker)
        (tensor,) = maker.inputs
    table = INT8_VALUES.astype(np.int8)
    for lookup in reversed(lookups):
        table = golden.run_layer(lookup, [table])
    return tensor, table


def broadcast_operands(layer: Layer, context: Context) -> list[Layer] | None:
    """A kernel reads all its sources in the same steps, so a smaller one is repeated first."""
    if not isinstance(layer, Add | Mul | Linear):
        return None
    label = replace(layer.label, prefix="broadcast for")
    repeats = {
        tensor: moves.broadcast(label, tensor, layer.output.shape)
        for tensor in layer.inputs
        if tensor.size != layer.output.size
    }
    inputs = tuple(repeats[tensor].output if tensor in repeats else tensor for tensor in layer.inputs)
    return [*repeats.values(), replace(layer, inputs=inputs)]


def even_out_join(layer: Layer, context: Context) -> list[Layer] | None:
    """Pads the inputs of a join of channels, so that it can copy wide pixels, and drops that padding afterwards.

    A join copies whole pixels, so their channels must divide those of every input. Joining 17 and 20 channels would
    copy them one at a time.
    """
    if not isinstance(layer, Concat):
        return None
    axis = layer.axis
    sizes = [tensor.shape[axis] for tensor in layer.inputs]
    joins_channels = prod(layer.output.shape[axis + 1 :]) == 1
    is_even = gcd(*sizes) >= min(WIDE_PIXEL, max(sizes))
    is_one_pixel = layer.output.size == sum(sizes)
    if not joins_channels or is_even or is_one_pixel:
        return None

    unit = min(max(sizes), _JOINED_PIXEL)
    fill = layer.output.zero_point
    paddings: list[Layer] = []
    kept_channels: list[int] = []
    joined_channels = 0
    for tensor, size in zip(layer.inputs, sizes, strict=True):
        indices = list(range(size)) + [FILL] * (-size % unit)
        paddings.append(moves.gather(layer.label, tensor, {axis: indices}, fill))
        kept_channels += range(joined_channels, joined_channels + size)
        joined_channels += len(indices)
    shape = list(layer.output.shape)
    shape[axis] = joined_channels
    joined = moves.like(layer.output, layer.name, shape)
    join = replace(layer, inputs=tuple(padding.output for padding in paddings), output=joined)
    return [*paddings, join, moves.gather(layer.label, joined, {axis: kept_channels}, fill, layer.output)]


def fold_channels(layer: Layer, context: Context) -> list[Layer] | None:
    """A convolution picks its own channels, by zeros in its weights, where that takes fewer products."""
    gather = context.before(layer)
    if not (isinstance(layer, Conv) and layer.groups == 1 and isinstance(gather, Gather)):
        return None
    if _CHANNEL_AXIS not in moved_axes(gather):
        return None
    picks = gather.indices[_CHANNEL_AXIS]
    is_picked = picks != FILL
    picked = picks[is_picked]
    repeats_a_channel = len(set(picked)) < len(picked)
    fills_with_nonzero = not is_picked.all() and gather.fill != gather.output.zero_point
    if repeats_a_channel or fills_with_nonzero:
        return None

    source_channels = gather.inputs[0].shape[_CHANNEL_AXIS]
    added_products = layer.weights[..., 0].size * (source_channels - len(picks))
    saved_products = source_channels * len(picks)
    if added_products > saved_products:
        return None

    weights: NDArray[Any] = np.zeros((*layer.weights.shape[:3], source_channels), layer.weights.dtype)
    weights[..., picked] = layer.weights[..., is_picked]
    of_pixels, _ = split_gather(gather, [0, 1])
    of_pixels = replace(of_pixels, output=moves.like(gather.output, gather.name, of_pixels.output.shape))
    return [of_pixels, replace(layer, inputs=(of_pixels.output,), weights=weights)]


def fold_transpose(layer: Layer, context: Context) -> list[Layer] | None:
    """A transpose before a flatten reorders the weights that read it."""
    before = context.before(layer)
    while isinstance(before, Reshape):
        before = context.before(before)
    if not (isinstance(layer, Dense) and isinstance(before, Transpose) and layer.weights[0].size == before.output.size):
        return None
    flatten = Reshape(label=before.label, inputs=before.inputs, output=replace(layer.inputs[0]))
    weights = layer.weights[:, np.argsort(origins(before))]
    return [flatten, replace(layer, inputs=(flatten.output,), weights=weights)]


def _named_apart(graph: Graph) -> Graph:
    """Numbers the layers that one operator of the file has made, since each gets its own line in the plan's table."""
    counts = Counter[Label]()
    layers = []
    for layer in graph.layers:
        if not isinstance(layer, Reshape):  # which has no line
            counts[layer.label] += 1
        count = counts[layer.label]
        if count > 1:
            layer = replace(layer, label=replace(layer.label, part=count))
        layers.append(layer)
    return replace(graph, layers=tuple(layers))
