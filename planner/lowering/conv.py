"""Lowers convolutions, matrix products and max pools."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.model.arithmetic import quantize_multiplier
from convloom.model.forms import ungrouped
from convloom.model.graph import Conv, Dense, Depthwise, Layer, MaxPool, Rounding, Weighted, Window
from convloom.planner.ir import Kernel, Mode, Scales, unscaled, wide_weights
from convloom.planner.lowering.builder import Builder


def lower_weighted(layer: Weighted, builder: Builder) -> Kernel:
    channels = layer.inputs[0].shape[-1]
    match layer:
        case Conv():
            fields = _convolution(layer, layer.weights, layer.groups, builder)
        case Depthwise() if len(layer.weights) == channels:
            fields = dict(_sliding_window(layer, builder), mode=Mode.DEPTHWISE, weights=layer.weights[..., None])
        case Depthwise():
            # With a depth multiplier, a channel's results land in other lanes, which only a dense kernel can do.
            fields = _convolution(layer, layer.weights[..., None], channels, builder)
        case Dense():
            fields = matrix_product(layer, layer.weights, builder)
    # The array multiplies the values as they are stored, so the bias takes off what their zero point adds.
    input_zero_point = layer.inputs[0].zero_point
    weight_sums = layer.weights.reshape(len(layer.bias), -1).sum(axis=1, dtype=np.int64)
    m, e = quantize_multiplier(layer.ratios, builder.scale_bits)
    return Kernel(
        name=layer.name,
        padding=input_zero_point,
        scales=Scales.of(layer.bias - input_zero_point * weight_sums, m, e),
        zero_point=layer.output.zero_point,
        clamp=layer.clamp,
        even=layer.rounding is Rounding.HALF_EVEN,
        macs=layer.products,
        model_macs=layer.macs,
        **fields,
    )


def lower_max_pool(layer: MaxPool, builder: Builder) -> Kernel:
    return Kernel(
        name=layer.name,
        mode=Mode.MAX,
        padding=-128,
        clamp=layer.clamp,
        weights=wide_weights([[1]]),
        scales=unscaled(),
        **_sliding_window(layer, builder),
    )


def _sliding_window(layer: Conv | Depthwise | MaxPool, builder: Builder, channels: int | None = None) -> dict[str, Any]:
    """The maps and the geometry of a kernel that slides the layer's window. `channels` are those of its source."""
    source = layer.inputs[0]
    return {
        "sources": (builder.map_of(source, channels or source.shape[-1]),),
        "target": builder.target(layer, layer.output.shape[-1]),
        "source_size": source.shape[:2],
        "size": layer.output.shape[:2],
        "window": layer.window,
    }


def _convolution(layer: Conv | Depthwise, weights: NDArray[Any], blocks: int, builder: Builder) -> dict[str, Any]:
    """The maps, geometry and weights of a dense kernel. The weights are for the inputs of one of its `blocks`.

    The source may hold each pixel as several shorter ones, as it does after a join of channels. The kernel then reads
    them where they lie, with a window that is that many times as wide.
    """
    window = layer.window
    height, width, channels = layer.inputs[0].shape
    taps_are_adjacent = window.size[1] == 1 or window.dilation[1] == 1
    weights = ungrouped(weights, blocks)
    if taps_are_adjacent and blocks == 1:
        channels = builder.map_in_parts(layer.inputs[0], channels).channels
    parts = weights.shape[-1] // channels
    if parts != 1:
        window = Window(
            size=(window.size[0], window.size[1] * parts),
            stride=(window.stride[0], window.stride[1] * parts),
            padding=(window.padding[0], window.padding[1] * parts),
            dilation=(window.dilation[0], 1),
        )
    return _sliding_window(layer, builder, channels) | {
        "mode": Mode.DENSE,
        "weights": weights.reshape(len(weights), *window.size, channels),
        "source_size": (height, width * parts),
        "window": window,
        "blocks": blocks,
    }


def matrix_product(layer: Layer, weights: NDArray[Any], builder: Builder) -> dict[str, Any]:
    """The maps, geometry and weights of a kernel that multiplies each row of the input by (outputs, inputs) `weights`.

    The window covers all the pixels that make up one such row, so a flatten before it moves nothing.
    """
    (tensor,) = layer.inputs
    outputs, inputs = weights.shape
    rows = tensor.size // inputs
    source = builder.map_in_parts(tensor, inputs) if rows > 1 else builder.map_of(tensor)
    window_size = (1, inputs // source.channels)
    return {
        "mode": Mode.DENSE,
        "weights": weights.reshape(outputs, *window_size, source.channels),
        "sources": (source,),
        "target": builder.target(layer, outputs),
        "source_size": (1, source.pixels),
        "size": (1, rows),
        "window": Window(window_size, stride=window_size if rows > 1 else (1, 1)),
    }
