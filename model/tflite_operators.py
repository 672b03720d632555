"""The supported TFLite operators. To add one, write its reader, and give it a row here and in docs/operators.md."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import tflite
from numpy.typing import NDArray

from .arithmetic import add_multipliers
from .graph import (
    Add,
    AddConstant,
    AveragePool,
    Conv,
    Dense,
    Depthwise,
    Host,
    Layer,
    MaxPool,
    MulConstant,
    Reshape,
    Tensor,
    Window,
)
from .host import step
from .softmax import LOGIT_FRACTION, softmax
from .tflite_file import enum_names
from .tflite_node import QUANTIZE, REPLACE, Node, check_scales, full_shape, quantization, require
from .tflite_shapes import fold_pack, fold_shape, fold_strided_slice

ACTIVATIONS = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def _clamp(node: Node, output: Tensor) -> tuple[int, int]:
    code = node.option("FusedActivationFunction")
    name = enum_names(tflite.ActivationFunctionType).get(code, f"number {code}")
    require(name in ACTIVATIONS, f"the fused activation {name} is not supported", REPLACE)
    # The runtime divides in float32, and rounds ties away from zero.
    with np.errstate(over="ignore"):
        steps = (np.array(ACTIVATIONS[name], np.float32) / np.float32(output.scale)).astype(np.float64)
    low, high = (np.trunc(steps + np.copysign(0.5, steps)) + output.zero_point).clip(-128, 127)
    return int(low), int(high)


def _slide(node: Node, size: tuple[int, int], channels: int) -> tuple[Window, Tensor]:
    """The window that the options give, and the output that it makes."""
    source, options = node.input(), node.operator.options
    shape = full_shape(node.stored(0))
    require(len(shape) == 4 and shape[0] == 1, f"the input's shape is {shape}, not (1, rows, columns, n)", REPLACE)
    stride = node.option("StrideH"), node.option("StrideW")
    dilation = options.get("DilationHFactor", 1), options.get("DilationWFactor", 1)
    require(min(*size, *stride, *dilation) > 0, "a kernel size, stride or dilation is not positive")
    require(node.option("Padding") in enum_names(tflite.Padding), "the padding is neither SAME nor VALID")
    extent, span = np.array(source.shape[:2]), (np.array(size) - 1) * dilation + 1
    require(max(*span, *stride) < 2**15, "a window or stride overflows the runtime's 16 bits")
    positions = extent if node.option("Padding") == tflite.Padding.SAME else extent - span + 1
    outputs = (positions + stride - 1) // stride
    above, left = (np.maximum((outputs - 1) * stride + span - extent, 0) // 2).tolist()
    return Window(size, stride, (above, left), dilation), node.output((1, *outputs.tolist(), channels))


def _weights(node: Node, rank: int) -> NDArray[np.int8]:
    node.input()  # a model of the wrong type is best described by its activations
    weights = node.constant(1, np.int8, "weights")
    require(weights.ndim == rank, f"the weights have {weights.ndim} axes, not {rank}")
    return weights


def _weighted(node: Node, output: Tensor, axis: int = 0) -> dict[str, Any]:
    """The fields that all layers with weights share. `axis` is the weights' axis of output channels."""
    source, stored = node.input(), node.stored(1)
    channels, scales = stored.shape[axis], stored.scales
    check_scales(stored)
    require(not stored.zero_points.any(), "the weights' zero point is not 0", QUANTIZE)
    along_outputs = len(scales) == channels and stored.axis == axis
    require(len(scales) == 1 or along_outputs, "the weights' scales are not one for each output channel", QUANTIZE)
    bias = node.constant(2, np.int32, "biases").ravel() if node.has(2) else np.zeros(channels, np.int32)
    require(len(bias) == channels, f"{len(bias)} biases for {channels} channels")
    # All in double. Older runtimes took the product in float32 for FULLY_CONNECTED with one scale.
    ratios = np.broadcast_to(scales, channels).astype(np.float64) * source.scale / output.scale
    require(ratios.max() < 2**30, "the output's scale is too small for the input's and the weights'")
    return dict(name=node.name, inputs=(source,), output=output, clamp=_clamp(node, output), bias=bias, ratios=ratios)


def _conv(node: Node) -> Conv:
    weights = _weights(node, 4)
    channels, rows, columns, depth = weights.shape
    window, output = _slide(node, (rows, columns), channels)
    require(depth == node.input().shape[-1], "the weights span only some input channels (groups)", REPLACE)
    return Conv(**_weighted(node, output), weights=weights, window=window)


def _depthwise(node: Node) -> Depthwise:
    weights = _weights(node, 4)
    one, rows, columns, channels = weights.shape
    window, output = _slide(node, (rows, columns), channels)
    multiplier, rest = divmod(channels, node.input().shape[-1])
    agrees = one == 1 and not rest and node.option("DepthMultiplier") in (0, multiplier)
    require(agrees, f"weights of shape {weights.shape} do not fit the input and the depth multiplier")
    return Depthwise(**_weighted(node, output, axis=3), weights=weights[0].transpose(2, 0, 1).copy(), window=window)


def _dense(node: Node) -> Dense:
    weights = _weights(node, 2)
    require(not node.option("WeightsFormat"), "the weights are shuffled", QUANTIZE)
    channels, depth = weights.shape
    rows, rest = divmod(node.input().size, depth)
    require(not rest, f"{node.input().size} inputs do not make rows of {depth}")
    # Older converters kept the input's axes without setting keep_num_dims, so any split of the rows will do.
    leading = node.output_shape[:-1] if prod(node.output_shape[:-1]) == rows else (rows,)
    return Dense(**_weighted(node, node.output((*leading, channels))), weights=weights)


def _pool(kind: type[MaxPool | AveragePool]) -> Callable[[Node], Layer]:
    def read(node: Node) -> Layer:
        source = node.input()
        window, output = _slide(node, (node.option("FilterHeight"), node.option("FilterWidth")), source.shape[-1])
        same = source.zero_point == output.zero_point and abs(source.scale - output.scale) <= 1e-6
        require(same, "the input and the output differ in scale or zero point", QUANTIZE)
        return kind(name=node.name, inputs=(source,), output=output, clamp=_clamp(node, output), window=window)

    return read


def _with_constant(node: Node) -> dict[str, Any]:
    """The fields that all layers with a constant operand share. It may be on either side."""
    position = 0 if node.stored(0).data else 1
    source, stored, shape = node.input(1 - position), node.stored(position), full_shape(node.stored(1 - position))
    require(stored.data, "neither operand is a constant", REPLACE)
    values = node.constant(position, np.int8, "constants")
    fits = values.ndim <= len(shape) and prod(values.shape[:-1]) == 1 and values.size in (1, shape[-1])
    require(fits, f"a constant of shape {values.shape} is not a scalar or one value a channel of {shape}", REPLACE)
    constant, output = Tensor(stored.name, (values.size,), *quantization(stored, "constants")), node.output(shape)
    common = dict(name=node.name, inputs=(source,), output=output, clamp=_clamp(node, output))
    return dict(common, constant=constant, values=values.ravel())


def _checked_sum(layer: Add | AddConstant) -> Layer:
    _, exponent = add_multipliers(layer)[-1]
    require(exponent <= 0, "the output's scale is too small for the inputs'")
    return layer


def _add(node: Node) -> Layer:
    if node.stored(0).data or node.stored(1).data:
        return _checked_sum(AddConstant(**_with_constant(node)))
    first, second = node.input(0), node.input(1)
    require(first.shape == second.shape, f"broadcasting {first.shape} with {second.shape} is not supported", REPLACE)
    output = node.output(max(full_shape(node.stored(0)), full_shape(node.stored(1)), key=len))
    return _checked_sum(Add(name=node.name, inputs=(first, second), output=output, clamp=_clamp(node, output)))


def _sub(node: Node) -> Layer:
    return _checked_sum(AddConstant(**_with_constant(node), signs=(-1, 1) if node.stored(0).data else (1, -1)))


def _mul(node: Node) -> MulConstant:
    fields = _with_constant(node)
    layer = MulConstant(**fields, ratio=fields["inputs"][0].scale * fields["constant"].scale / fields["output"].scale)
    # A product has 16 bits and a sign, and the runtime shifts it left within 32.
    require(layer.ratio < 2**14, "the output's scale is too small for the inputs'")
    return layer


def _reshape(node: Node) -> Reshape:
    source, shape = node.input(), node.output_shape
    if node.has(1):
        target = tuple(node.constant(1, np.int32, "shape").ravel().tolist())
        agrees = len(target) == len(shape) and all(n in (-1, m) for n, m in zip(target, shape, strict=True))
        require(agrees, f"the output's shape is {shape} where {target} is due")
    output = node.output(shape)
    require(source.size == output.size, f"{source.size} values do not fill the shape {shape}")
    return Reshape(name=node.name, inputs=(source,), output=output)


def _softmax(node: Node) -> Host:
    source, output, beta = node.input(), node.output(full_shape(node.stored(0))), node.option("Beta")
    file, (index,) = node.scope.file, node.operator.outputs
    last = not any(index in operator.inputs for operator in file.operators)
    require(last, "it runs on the host, so no layer may follow it", REPLACE)
    require((output.scale, output.zero_point) == (1 / 256, -128), "the output is not in 256ths from -128", QUANTIZE)
    require(beta * source.scale * 2**LOGIT_FRACTION > 1, f"a beta of {beta} is too small for the input's scale")
    return step(node.name, source, output, lambda x: np.minimum(softmax(x, beta * source.scale), 255) - 128)


@dataclass(frozen=True)
class Operator:
    read: Callable[[Node], Layer | NDArray[np.int32]]  # a layer, or the constant that the operator folds to
    options: str  # the schema's table for its options
    summary: str  # its row in docs/operators.md


OPERATORS = {
    "CONV_2D": Operator(_conv, "Conv2DOptions", "Any kernel, stride, dilation and padding; no groups"),
    "DEPTHWISE_CONV_2D": Operator(_depthwise, "DepthwiseConv2DOptions", "As CONV_2D, with any depth multiplier"),
    "FULLY_CONNECTED": Operator(_dense, "FullyConnectedOptions", "One row or several, with or without keep_num_dims"),
    "MAX_POOL_2D": Operator(_pool(MaxPool), "Pool2DOptions", "Any window, stride and padding"),
    "AVERAGE_POOL_2D": Operator(_pool(AveragePool), "Pool2DOptions", "Any window, stride and padding"),
    "ADD": Operator(_add, "AddOptions", "Two activations of one shape, or an activation and a constant"),
    "SUB": Operator(_sub, "SubOptions", "An activation and a constant, in either order"),
    "MUL": Operator(_mul, "MulOptions", "An activation and a constant"),
    "RESHAPE": Operator(_reshape, "ReshapeOptions", "To a shape that is known when the model is read"),
    "SOFTMAX": Operator(_softmax, "SoftmaxOptions", "As a last layer; runs on the host"),
    "SHAPE": Operator(fold_shape, "ShapeOptions", "Folded when the model is read"),
    "STRIDED_SLICE": Operator(fold_strided_slice, "StridedSliceOptions", "Of a shape only; folded"),
    "PACK": Operator(fold_pack, "PackOptions", "Of the sizes of axes only; folded"),
}
