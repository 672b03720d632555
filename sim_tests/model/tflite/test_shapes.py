"""The TFLite reader works out every shape, as LiteRT does, where a file has only placeholders."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from convloom.model import golden
from convloom.model.errors import ConvloomError
from convloom.model.load import load_model
from convloom.model.tflite.file import FileOperator, FileTensor, parse
from convloom.model.tflite.reader import read_tflite
from convloom.model.tflite.writer import write_tflite
from convloom.planner.ir import Kernel
from convloom.planner.lowering.lower import lower
from support.checks import check_graph
from support.designs import EVERY_FEATURE
from support.networks.builder import Network
from support.networks.operator_cases import CASES
from support.networks.reference import assert_equals_runtime, samples_for
from support.onnx_models import builder as onnx_builder


def with_placeholders(data, known_rank=True):
    """As the converter writes a model in which it knows no size past the inputs."""
    file = parse(data)
    for operator in file.operators:
        for index in operator.outputs:
            rank = len(file.tensors[index].shape) if known_rank else 0
            file.tensors[index] = replace(file.tensors[index], shape=(1,) * rank, signature=(-1,) * rank)
    return write_tflite(file)


def outline(data):
    graph = read_tflite(data, "net")
    return [(type(layer), layer.name, layer.output.shape) for layer in graph.layers]


def has_dilation_in_batches(data):
    return any(operator.kind == "SPACE_TO_BATCH_ND" for operator in parse(data).operators)


def time_distributed(rng):
    """As Keras 2 saves convolutions and pools on a sequence of 3 maps: with the sequence as their batch."""
    net = Network(rng, (8, 6, 2)).conv(4).max_pool().depthwise(padding="VALID", kernel=2).average_pool()
    file = parse(with_placeholders(net.reshape((-1,)).to_bytes()))
    file.tensors[file.operators[-1].inputs[1]] = FileTensor("shape", (2,), "INT32", data=np.int32([1, -1]).tobytes())
    file.tensors.append(replace(file.tensors[0], name="sequence", shape=(1, 3, 8, 6, 2)))
    file.inputs = (len(file.tensors) - 1,)
    file.operators.insert(0, FileOperator("RESHAPE", file.inputs, (0,), "ReshapeOptions", {"NewShape": (-1, 8, 6, 2)}))
    return write_tflite(file)


@pytest.mark.parametrize("known_rank", [True, False])
def test_placeholders_change_no_layer(known_rank, rng):
    for name, make in CASES.items():
        data = make(rng)
        if not has_dilation_in_batches(data):
            assert outline(with_placeholders(data, known_rank)) == outline(data), name


def test_a_model_with_placeholders_is_compared_with_the_runtime(rng):
    net = Network(rng, (6, 5, 3)).conv(4).resize((12, 10)).reshape((-1, 4)).dense(3, keep_num_dims=True)
    assert_equals_runtime(with_placeholders(net.to_bytes()), rng)


def test_a_batch_of_maps_inside_a_model_is_exact(rng):
    graph, _ = assert_equals_runtime(time_distributed(rng), rng)
    assert graph.outputs[0].shape == (3 * 4,)
    check_graph(EVERY_FEATURE["two engines"], graph, rng)


@pytest.mark.parametrize(("shape", "block"), [((9, 3), (2,)), ((7, 6, 3), (2, 3))])
def test_a_dilation_in_batches_may_have_placeholders(shape, block, rng):
    def convolution(net):
        return net.conv_1d(4, 3, padding="VALID") if len(block) == 1 else net.conv(4, 3, padding="VALID")

    file = parse(Network(rng, shape).in_batches(block, convolution, 2).to_bytes())
    for operator in file.operators:
        tensor = file.tensors[operator.outputs[0]]
        tensor.signature = (-1, *(1 if size == 1 else -1 for size in tensor.shape[1:-1]), tensor.shape[-1])
        tensor.shape = tuple(map(abs, tensor.signature))
    graph, _ = assert_equals_runtime(write_tflite(file), rng)
    assert graph.outputs[0].shape == (*shape[:-1], 4)


def test_litert_checks_the_joins_and_slices_that_are_too_large_for_tflite_micro(rng):
    net = Network(rng, (3, 2, 2, 2)).sliced(slice(None), 1)
    assert_equals_runtime(net.join([net.last] * 11, 1).to_bytes(), rng)


@pytest.mark.parametrize("name", ["dense_on_sequence", "upsample_nearest", "gru_unrolled_any_batch"])
def test_keras_model_with_a_dynamic_batch(name, shared, rng):
    data = (shared / "cases" / f"keras_{name}.tflite").read_bytes()
    graph, _ = assert_equals_runtime(data, rng)
    check_graph(EVERY_FEATURE["two engines"], graph, rng)

    # That comparison gave the runtime our shapes. Here LiteRT works out its own, and rounds in its own way.
    x = samples_for(graph.inputs[0], rng, 1)
    interpreter = Interpreter(model_content=data)
    interpreter.allocate_tensors()
    interpreter.set_tensor(parse(data).inputs[0], x)
    interpreter.invoke()
    ours = golden.run(graph, [x])[graph.outputs[0]]
    theirs = interpreter.get_tensor(parse(data).outputs[0])
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.astype(int), theirs, atol=2)


def test_a_filled_tensor_is_a_constant(rng):
    net = Network(rng, (6,)).dense(6).with_constant("ADD", (1, 6), values=-7)
    expected = read_tflite(net.to_bytes(), "net")
    file = net.file
    constant = file.operators[-1].inputs[1]
    sizes = len(file.tensors)
    value = len(file.tensors) + 1
    file.tensors.append(FileTensor("sizes", (2,), "INT32"))
    file.tensors.append(replace(file.tensors[constant], shape=(), data=np.int8(-7).tobytes()))
    file.tensors[constant] = replace(file.tensors[constant], shape=(1, 1), signature=(-1, -1), data=b"")
    file.operators[:0] = [
        FileOperator("SHAPE", (0,), (sizes,), "ShapeOptions", {"OutType": 2}),
        FileOperator("FILL", (sizes, value), (constant,)),
    ]
    x = samples_for(expected.inputs[0], rng)
    _, (outputs,) = assert_equals_runtime(net.to_bytes(), rng, inputs=[x])
    np.testing.assert_array_equal(outputs, golden.run(expected, [x])[expected.outputs[0]])


def test_a_reshape_may_have_its_shape_in_its_options(rng):
    file = parse(with_placeholders(Network(rng, (3, 4, 5)).reshape((30, 2)).to_bytes()))
    file.operators[0] = replace(file.operators[0], inputs=(0,), options={"NewShape": (1, -1, 2)})
    assert read_tflite(write_tflite(file), "net").outputs[0].shape == (30, 2)


def test_a_lone_space_to_batch_with_a_placeholder_batch_is_not_taken_for_a_pad(rng):
    net = Network(rng, (4, 4, 3)).in_batches((2, 2), lambda inner: inner.conv(2, 1).conv(2, 1), 0)
    with pytest.raises(ConvloomError, match="SPACE_TO_BATCH_ND, layer 0: it is supported only around a convolution"):
        read_tflite(with_placeholders(net.to_bytes()), "net")


def test_an_inferred_shape_is_held_to_the_limits(rng):
    file = parse(with_placeholders(Network(rng, (4, 4, 3)).tile(1, 2, 2, 1).to_bytes()))
    file.tensors[file.operators[0].inputs[1]].data = np.int32([1, 2**20, 2**20, 1]).tobytes()
    with pytest.raises(ConvloomError, match="values, and the limit is"):
        read_tflite(write_tflite(file), "net")


@pytest.mark.parametrize(("padding", "taps"), [("SAME", 15 * 12), ("VALID", 17 * 14)])
def test_a_transposed_convolution_counts_no_macs_on_its_zeros(padding, taps, rng):
    graph = read_tflite(Network(rng, (5, 4, 3)).transposed_conv(6, padding=padding).to_bytes(), "net")
    assert graph.macs == 5 * 4 * 3 * (3 * 3 * 6)
    # The engine also multiplies the taps that lie beyond the map's edges.
    kernels = [operation for operation in lower(graph, 31).operations if isinstance(operation, Kernel)]
    assert sum(kernel.macs for kernel in kernels) == taps * 3 * 6


def test_onnx_counts_a_transposed_convolution_alike(rng, tmp_path):
    net = onnx_builder.Net(rng)
    result = net.conv(net.input(3, 5, 4), 6, kind="ConvTranspose", strides=[2, 2])
    assert load_model(net.save(tmp_path / "net.onnx", result, "default")).macs == 5 * 4 * 3 * (3 * 3 * 6)
