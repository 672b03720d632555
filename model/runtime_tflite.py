"""Runs a .tflite file on tflite-micro or LiteRT."""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph import Graph, Tensor
from .host import UINT8_OFFSET
from .runtime_packages import optional
from .runtime_samples import Arrays, Port, Run, each_sample, stacked
from .tflite_file import parse
from .tflite_node import full_shape
from .tflite_reader import read_tflite
from .tflite_writer import write_tflite

ARENA_SPARE = 1 << 24  # bytes for the interpreter's own tables and scratch buffers


def input_ports(data: bytes) -> list[Port]:
    file = parse(data)
    tensors = [file.tensors[index] for index in file.inputs]
    return [Port(tensor.name, full_shape(tensor), np.dtype(tensor.type.lower())) for tensor in tensors]


def run_micro(data: bytes, samples: Arrays, indices: Sequence[int]) -> Iterator[Arrays] | None:
    """The tensors at `indices` for one sample after another, or None if tflite-micro lacks a kernel."""
    micro = optional("tflite_micro.python.tflite_micro.runtime", "runtime")
    tensors = [tensor for tensor in parse(data).tensors if not tensor.data]
    arena = ARENA_SPARE + sum(8 * prod(full_shape(tensor)) for tensor in tensors)
    rows = each_sample(input_ports(data), samples)

    def run(inputs: Arrays) -> Arrays:
        for position, x in enumerate(inputs):
            interpreter.set_input(x, position)
        interpreter.invoke()
        return [interpreter.GetTensor(index, 0)["tensor_data"].copy() for index in indices]

    try:
        config = micro.InterpreterConfig.kPreserveAllTensors
        interpreter = micro.Interpreter.from_bytes(data, arena_size=arena, intrepreter_config=config)
        return chain([run(next(rows))], map(run, rows))  # some kernels refuse a type only when they run
    except RuntimeError:
        return None


def run_litert(data: bytes, samples: Arrays, indices: Sequence[int]) -> Iterator[Arrays]:
    """As `run_micro`, from the reference kernels: the default ones round in floats."""
    litert = optional("ai_edge_litert.interpreter", "runtime")
    interpreter = litert.Interpreter(
        model_content=data,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()

    def run(inputs: Arrays) -> Arrays:
        for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in indices]

    return map(run, each_sample(input_ports(data), samples))


def run_outputs(data: bytes, samples: Arrays) -> list[NDArray[Any]]:
    return stacked(run_litert(data, samples, parse(data).outputs))


def trace_tflite(data: bytes, name: str, samples: Arrays) -> tuple[str, Graph, Iterator[Run]]:
    """The runtime's name, the graph, and the runtime's values for the graph's tensors."""
    file = parse(data)
    for index, tensor in enumerate(file.tensors):  # names are all that lead back to the file, and they may repeat
        tensor.name = f"#{index}"
    graph = read_tflite(write_tflite(file), name)
    known = {tensor.name: index for index, tensor in enumerate(file.tensors)}
    made = [layer.output for layer in graph.layers if layer.output.name in known]
    indices = [known[tensor.name] for tensor in made]
    computed = [file.tensors[op.outputs[0]].type for op in file.operators if op.kind != "QUANTIZE"]
    results = None if "UINT8" in computed else run_micro(data, samples, indices)
    runtime = "tflite-micro" if results else "LiteRT"

    def run(inputs: Arrays, outputs: Arrays) -> Run:
        return {tensor: _held(tensor, x) for tensor, x in zip((*graph.inputs, *made), (*inputs, *outputs), strict=True)}

    rows = each_sample(input_ports(data), samples)
    return runtime, graph, map(run, rows, results or run_litert(data, samples, indices))


def _held(tensor: Tensor, x: NDArray[Any]) -> NDArray[Any]:
    if x.dtype == np.uint8 and tensor.dtype == np.int8:
        x = x.astype(np.int16) - UINT8_OFFSET
    return x.astype(tensor.dtype).reshape(1, *tensor.shape)
