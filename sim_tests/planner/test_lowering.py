"""What lowering folds away, and the forms that it proves."""

from dataclasses import replace

import numpy as np
import pytest

from convloom.hw.config import Shape
from convloom.model import forms, moves
from convloom.model.errors import ConvloomError
from convloom.model.graph import FILL, Add, Graph, Label, Mean, Mul, Rounding, Tensor, Window
from convloom.model.tflite.reader import read_tflite
from convloom.planner.ir import Kernel, Load
from convloom.planner.lowering.lower import lower
from convloom.planner.lowering.pointwise import all_pairs
from convloom.planner.lowering.strided_copy import fewest_copies
from convloom.planner.mapping.ports import pack_first_layer
from support.checks import check_graph
from support.designs import EVERY_FEATURE
from support.networks.builder import Network
from support.networks.operator_cases import CASES

ALL = slice(None)
ON_CHIP = EVERY_FEATURE["two engines"]


def graph_of(net):
    return read_tflite(net.to_bytes(), "test")


def alone(layer):
    return Graph("test", tuple(dict.fromkeys(layer.inputs)), (layer.output,), (layer,))


def kernels(graph):
    return [operation for operation in lower(graph, 31).fused if isinstance(operation, Kernel)]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("tables in a row", 2),
        ("swish", 1),
        ("flatten of channels first", 2),
        ("pad of channels", 1),
        ("transposed", 8),
    ],
)
def test_kernels_that_are_left(name, count, rng):
    assert len(kernels(read_tflite(CASES[name](rng), "test"))) == count


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda net: net.activation("HARD_SWISH").max_pool(), 2),
        (lambda net: net.max_pool().activation("TANH"), 2),
        (lambda net: net.max_pool().activation("LEAKY_RELU", Alpha=-0.9), 3),
    ],
    ids=["table first", "rising table last", "falling table last"],
)
def test_pool_and_table_fuse_only_where_their_order_allows(build, count, rng):
    graph = graph_of(build(Network(rng, (6, 8, 3)).conv(4, scale=0.03, zero_point=60)).conv(2))
    assert len(kernels(graph)) == count
    check_graph(ON_CHIP, graph, rng)


@pytest.mark.parametrize("parts", [(16, 16), (8, 24), (5, 3), (17, 20)])
@pytest.mark.parametrize("design", EVERY_FEATURE)
def test_convolution_reads_joined_channels_where_they_lie(parts, design, rng):
    net = Network(rng, (5, 6, 3))
    graph = graph_of(net.join([net.conv(size, source=0).last for size in parts], 3).conv(4, 3, 2))
    *_, join, convolution, _ = lower(graph, 31).operations
    assert "CONCATENATION" in join.name and convolution.sources == (join.target,)
    check_graph(EVERY_FEATURE[design], graph, rng)


@pytest.mark.parametrize("design", EVERY_FEATURE)
def test_slice_of_an_image_moves_long_pixels_and_is_packed(design, rng):
    graph = graph_of(Network(rng, (12, 32, 1)).sliced(ALL, slice(3, 10), ALL, ALL).conv(4))
    operations = pack_first_layer(lower(graph, 31).fused, Shape(1, 8, 4, 1))
    first, second = (operation for operation in operations if isinstance(operation, Load))
    assert first.target.channels == 32 and second.cut
    check_graph(EVERY_FEATURE[design], graph, rng)


def test_patches_copy_any_order_of_pixels(rng):
    for _ in range(300):
        shape = rng.integers(1, 6, 3)
        origins = np.arange(shape.prod()).reshape(shape).transpose(rng.permutation(3))
        for axis in np.flatnonzero(rng.random(3) < 0.5):
            picks = rng.integers(FILL, origins.shape[axis], rng.integers(1, 8))
            if rng.random() < 0.5:
                picks = np.sort(picks)
            origins = origins.take(picks, axis)
            if rng.random() < 0.3:
                origins.swapaxes(0, axis)[0] = FILL
        copied = np.full(origins.size, FILL)
        for copy in fewest_copies(origins.ravel(), shape.prod()):
            rows, columns = np.indices((len(copy.rows), len(copy.columns)))
            grid = copied.reshape(-1, copy.width)
            grid[np.ix_(copy.rows, copy.columns)] = copy.start + rows * copy.row_step + columns * copy.column_step
        np.testing.assert_array_equal(copied, origins.ravel())


@pytest.mark.parametrize(("factor", "most"), [(2, 4), (8, 9)])
def test_enlarging_a_large_map_takes_few_kernels(factor, most):
    source = Tensor("x", (40, 56, 16))
    indices = {axis: np.arange(factor * source.shape[axis]) // factor for axis in (0, 1)}
    assert len(kernels(alone(moves.gather(Label("resize"), source, indices)))) <= most


def operands(rng, *scales):
    return [
        Tensor(f"t{i}", (256, 8), float(np.float32(scale)), int(rng.choice([-128, 127, 9])))
        for i, scale in enumerate(scales)
    ]


@pytest.mark.parametrize("kind", ["MUL", "Mul", "SUB without a fit", "Sub"])
def test_every_pair_on_the_hardware(kind, rng):
    *inputs, output = operands(rng, 0.3, 0.1, 0.2)
    fields = {"label": Label(kind), "inputs": tuple(inputs), "output": replace(output, zero_point=0)}
    layer = {
        "MUL": Mul(**fields, ratio=0.0031),
        "Mul": Mul(**fields, ratio=2**-8, rounding=Rounding.HALF_EVEN),
        "SUB without a fit": Add(**fields, signs=(1, -1)),
        "Sub": forms.linear(Label(kind), inputs, output, [1, -1]),
    }[kind]
    if kind == "SUB without a fit":
        assert len(kernels(alone(layer))) == 2
    check_graph(ON_CHIP, alone(layer), rng, [x.reshape(-1, 256, 8) for x in all_pairs()])


@pytest.mark.parametrize("ratio", [0.7, 30, 5000])
def test_mean_keeps_the_runtimes_short_multiplier(ratio, rng):
    source = Tensor("x", (1, 7, 64), ratio, 3)
    output = Tensor("y", (1, 1, 64), 1, -128)
    mean = Mean(label=Label("MEAN"), inputs=(source,), output=output, window=Window((1, 7)), counts=np.array([[7]]))
    check_graph(ON_CHIP, alone(mean), rng, [rng.integers(2, 6, (8, *source.shape), np.int8)])


def test_float_that_bypasses_the_hardware_is_refused():
    source = Tensor("level", (4,), dtype=np.float32)
    with pytest.raises(ConvloomError, match="takes level from its input to its output"):
        lower(Graph("test", (source,), (source,), ()), 31)
