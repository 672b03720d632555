"""Quantizes a float ONNX model with onnxruntime's quantizer."""

from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import onnx

from . import onnx_file
from .onnx_operators import OPERATORS
from .onnx_pointwise import pointwise
from .runtime_onnx import feeds, session
from .runtime_packages import optional
from .runtime_samples import Arrays

PER_CHANNEL_OPSET = 13
HOST = ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "ReduceSum", "ReduceL2", "LpNormalization")


def quantize_onnx(model: Any, samples: Arrays) -> bytes:
    """QDQ in int8, with a scale for each channel's weights. Inputs and outputs stay float."""
    quantization = optional("onnxruntime.quantization", "calibrate")
    rows = feeds(model, samples)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        # This level folds constants, batch norms and biases, and brings in no operator of onnxruntime's own.
        session(_upgraded(model), "ORT_ENABLE_BASIC", str(path))
        folded = onnx.load(path)
        _flatten_biases(folded.graph)
        for number, node in enumerate(folded.graph.node):
            node.name = f"{node.name or node.op_type}_{number}"
        quantization.quantize_static(
            folded,
            path,
            SimpleNamespace(get_next=lambda: next(rows, None)),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=sorted({node.op_type for node in folded.graph.node}),
            nodes_to_exclude=_left_in_float(folded),
            per_channel=True,
            extra_options={"ForceQuantizeNoInputCheck": True},  # or a pool after a table would stay float
        )
        return path.read_bytes()


def _upgraded(model: Any) -> Any:
    """Old files lack what the quantizer needs."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    # A weight that is also an input could be replaced at run time, and so would not fold.
    del result.graph.input[:]
    result.graph.input.extend(onnx_file.inputs(model))
    result.ir_version = max(result.ir_version, 7)
    if onnx_file.opset(model) < PER_CHANNEL_OPSET:
        return onnx.version_converter.convert_version(result, PER_CHANNEL_OPSET)
    return result


def _flatten_biases(graph: Any) -> None:
    """The quantizer fails on a Gemm's bias of shape (1, n), which broadcasts as (n,) does."""
    biases = {name for node in graph.node if node.op_type == "Gemm" for name in node.input[2:]}
    for tensor in graph.initializer:
        if tensor.name in biases and len(tensor.dims) == 2 and tensor.dims[0] == 1:
            del tensor.dims[0]
    del graph.value_info[:]


def _left_in_float(model: Any) -> list[str]:
    """The nodes that lose nothing in float: the host's at both ends, and those that together make one table."""
    sizes = {tensor.name: prod(tensor.dims) for tensor in model.graph.initializer}
    early = {entry.name for entry in onnx_file.inputs(model)}
    late: set[str] = set()
    roots: dict[str, str] = {}  # of the tensors that are a function of one other
    names = []
    for node in model.graph.node:
        operator = OPERATORS.get(node.op_type)
        by_value = operator is not None and operator.read is pointwise
        operands = {roots.get(name, name) for name in node.input if name and sizes.get(name) != 1}
        if node.op_type in HOST or late.intersection(node.input):
            late.update(node.output)
        elif by_value and early.issuperset(name for name in node.input if name and name not in sizes):
            early.update(node.output)
        # The quantizer drops a Relu or a Clip, by giving its range to the layer before.
        elif by_value and len(operands) == 1 and node.op_type not in ("Relu", "Clip"):
            roots[node.output[0]] = operands.pop()
        elif node.op_type != "Shape":
            continue
        names.append(node.name)
    return names
