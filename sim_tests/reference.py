"""Compares the golden model with the runtime that defines each operator."""

from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from micro import micro_indexed

from convloom.model import golden
from convloom.model.tflite_file import File, parse
from convloom.model.tflite_reader import read_indexed
from convloom.model.tflite_writer import write_tflite

# It has SPACE_TO_BATCH_ND, but pads with a stored 0 there, whatever the zero point.
NOT_IN_MICRO = {"SPACE_TO_BATCH_ND", "TILE", "GELU", "RELU_N1_TO_1", "RELU_0_TO_1"}


def samples_for(tensor, rng, count=4):
    if tensor.dtype == np.float32:
        return rng.normal(0, 2, (count, *tensor.shape)).astype(np.float32)
    limits = np.iinfo(tensor.dtype)
    return rng.integers(limits.min, limits.max + 1, (count, *tensor.shape), tensor.dtype)


def assert_equals_runtime(data, rng, count=4, inputs=None):
    """Compares every tensor that both have. Returns the graph and its outputs."""
    graph, indices = read_indexed(data, "test")
    inputs = inputs or [samples_for(tensor, rng, count) for tensor in graph.inputs]
    values = golden.run(graph, inputs)
    expected = runtime_tensors(data, inputs) | dict(zip(parse(data).inputs, inputs, strict=True))
    assert indices.keys() >= {*graph.outputs} - {*graph.inputs}
    for layer in graph.layers:
        if layer.output in indices:
            ours, theirs = values[layer.output], expected[indices[layer.output]]
            if theirs.dtype == np.uint8 and layer.output not in graph.outputs:
                theirs = (theirs.astype(int) - 128).astype(np.int8)
            np.testing.assert_array_equal(ours, theirs.reshape(ours.shape), layer.name, strict=True)
    return graph, [values[tensor] for tensor in graph.outputs]


def runtime_tensors(data, inputs):
    """Every operator's outputs, by index: from tflite-micro, but for the operators and types that it lacks."""
    file = parse(data)
    indices = [index for operator in file.operators for index in operator.outputs]
    lacking = [_lacking(file, operator) for operator in file.operators]
    if not any(lacking):
        return dict(zip(indices, micro_indexed(data, inputs, indices), strict=True))
    if all(lacking) or not any(tensor.type == "INT8" for tensor in file.tensors):
        return dict(zip(indices, litert_indexed(data, inputs, indices), strict=True))
    values = dict(zip(file.inputs, inputs, strict=True))
    for operator in file.operators:
        sources = tuple(index for index in dict.fromkeys(operator.inputs) if index in values)
        values |= _alone(file, operator, sources, [values[index] for index in sources])
    return values


def litert_indexed(data, inputs, indices):
    resolver = OpResolverType.BUILTIN_REF
    runtime = Interpreter(
        model_content=data, experimental_op_resolver_type=resolver, experimental_preserve_all_tensors=True
    )
    runtime.allocate_tensors()
    rows = []
    for samples in zip(*inputs, strict=True):
        for details, sample in zip(runtime.get_input_details(), samples, strict=True):
            runtime.set_tensor(details["index"], sample.reshape(details["shape"]))
        runtime.invoke()
        rows.append([runtime.get_tensor(index) for index in indices])
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _lacking(file, operator):
    options, ends = operator.options, [file.tensors[index].type for index in (operator.inputs[0], *operator.outputs)]
    return (
        operator.kind in NOT_IN_MICRO
        or ("UINT8" in ends and "INT8" not in ends)
        or (operator.kind == "STRIDED_SLICE" and (options["EllipsisMask"] or options["NewAxisMask"]))
        or (operator.kind == "ARG_MAX" and ends[-1] == "INT64")
    )


def _alone(file, operator, sources, inputs):
    used = [index for index in dict.fromkeys([*operator.inputs, *operator.outputs]) if index >= 0]
    new = ({-1: -1} | {index: position for position, index in enumerate(used)}).get
    single = replace(operator, inputs=tuple(map(new, operator.inputs)), outputs=tuple(map(new, operator.outputs)))
    part = File([file.tensors[index] for index in used], [single], tuple(map(new, sources)), single.outputs)
    return zip(operator.outputs, runtime_tensors(write_tflite(part), inputs).values(), strict=True)
