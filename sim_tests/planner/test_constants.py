"""ADD, SUB and MUL of a constant: from the file to the simulated engine."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from convloom.model import golden
from convloom.model.errors import ConvloomError
from convloom.model.load import load_model
from convloom.model.tflite.file import parse
from convloom.model.tflite.reader import read_tflite
from convloom.model.tflite.writer import write_tflite
from convloom.planner.ir import Kernel
from convloom.planner.lowering.lower import lower
from convloom.planner.memory.requirements import requirements
from support.checks import check, laid_out, plan_on, random_inputs
from support.designs import engine
from support.networks.builder import Network
from support.networks.micro import run_micro
from support.networks.variants import redraw

ENGINE = engine(1, 4, 1, 1, reuse_depth=64)
VALUES = np.arange(-128, 128)
FORMS = [("ADD", False), ("ADD", True), ("SUB", False), ("SUB", True), ("MUL", False), ("MUL", True)]
TIES = (0.1, 0.7, 0.2)  # of the input, the constant and the output: no single weight fits these
ROUND = [TIES, (0.5, 0.5, 1), (0.25, 1, 0.5), (0.1, 0.3, 0.2), (0.3, 0.1, 0.2), (1e-7, 0.5, 1), (1, 1e-12, 2)]


def every_pair(rng, kind, constant_first, scales):
    """One layer whose channels hold every constant."""
    source, constant, output = scales
    net = Network(rng, (256,), scale=source)
    net.with_constant(kind, constant_first=constant_first, values=VALUES, constant_scale=constant, scale=output)
    return net.to_bytes()


def lowered(model, scale_bits=31):
    return lower(read_tflite(model, "test"), scale_bits)


def kernels(model, scale_bits=31):
    return [operation for operation in lowered(model, scale_bits).operations if isinstance(operation, Kernel)]


@pytest.mark.parametrize(("kind", "constant_first"), FORMS)
def test_every_pair_equals_micro(kind, constant_first, rng):
    x = VALUES[:, None].repeat(256, axis=1).astype(np.int8)
    for scales in [*ROUND, *rng.uniform(0.01, 0.1, (3, 3))]:
        model = every_pair(rng, kind, constant_first, scales)
        (layer,) = read_tflite(model, "test").layers
        np.testing.assert_array_equal(golden.run_layer(layer, [x]), run_micro(model, x)[0], str(scales))


@pytest.mark.parametrize("scale_bits", [31, 8])
@pytest.mark.parametrize(("kind", "constant_first"), FORMS[1:5])
def test_any_scales_have_a_proven_form(kind, constant_first, scale_bits, rng):
    for scales in [*ROUND, *2 ** rng.uniform(-12, 0, (4, 3))]:
        for kernel in kernels(every_pair(rng, kind, constant_first, scales), scale_bits):
            assert not (kernel.scales.m % 2 ** (31 - scale_bits)).any()
            assert abs(kernel.scales.bias).max() < 2**30
            assert 128 * abs(kernel.weights.astype(int)).sum(axis=(1, 2, 3)).max() <= 2 ** (kernel.sum_bits - 1)


@pytest.mark.parametrize("scale_bits", [31, 8])
def test_ordinary_scales_take_one_kernel(scale_bits, rng):
    for (kind, constant_first), shape in product(FORMS, [(), (5,)]):
        model = Network(rng, (5,)).with_constant(kind, shape, constant_first=constant_first).to_bytes()
        assert len(kernels(model, scale_bits)) == 1


@pytest.mark.parametrize("kind", ["SUB", "MUL"])
def test_a_design_takes_any_constants_and_scales(kind, rng):
    models = [every_pair(rng, kind, False, scales) for scales in [*ROUND, (0.013, 0.047, 0.031)]]
    layouts = [laid_out(engine(2, 8, 4, 2), lowered(model)) for model in models]
    assert {len(layout.kernels(0)) for layout in layouts} == ({1, 2} if kind == "SUB" else {1})
    for planned, retrained in product(layouts, repeat=2):
        reserved = requirements(planned, 0, retrained=True)
        assert reserved | requirements(retrained, 0) == reserved


@pytest.mark.parametrize(("kind", "constant_first"), FORMS[1:5])
def test_engine_is_exact_on_ties(kind, constant_first, rng):
    source, constant, output = TIES
    net = Network(rng, (16, 16, 11), scale=source, zero_point=9)
    small = {"values": np.arange(-5, 6), "constant_zero_point": 0, "constant_scale": 0.5 if kind == "MUL" else constant}
    net.with_constant(kind, constant_first=constant_first, scale=output, zero_point=-3, **small)
    planned = plan_on(ENGINE, net.to_bytes())
    assert len({block.kernel for block in planned.model.schedule.layout.pinned}) == (1 if kind == "MUL" else 2)
    check(planned, net.to_bytes(), VALUES.repeat(11).reshape(1, 16, 16, 11).astype(np.int8))


@pytest.mark.quick_cases("31")
@pytest.mark.parametrize("scale_bits", [31, 8])
def test_engine_runs_every_form(scale_bits, rng):
    net = Network(rng, (6, 8, 3)).with_constant("MUL", ()).with_constant("SUB").conv(10)
    for (kind, constant_first), shape in zip(FORMS, [None, (), (1,), (1, 1, 1, 10), None, ()], strict=True):
        net.with_constant(kind, shape, constant_first=constant_first)
    net.reshape((4, -1, 5)).with_constant("SUB", ()).with_constant("ADD", activation="RELU").max_pool()
    planned = plan_on(replace(ENGINE, scale_bits=scale_bits), net.to_bytes())
    assert planned.summary()["host_ops"] == ["MUL", "SUB"]
    assert len(np.unique(check(planned, net.to_bytes(), random_inputs(planned, rng)).outputs)) > 16


def test_first_convolution_is_packed_behind_input_scaling(rng):
    model = Network(rng, (8, 8, 3)).with_constant("MUL").with_constant("ADD").conv(4).softmax().to_bytes()
    load, convolution, _ = (step.operation for step in laid_out(engine(2, 16, 4, 2), lowered(model)).assigned)
    assert load.cut and convolution.window.size == (3, 1)


@pytest.mark.parametrize(
    ("build", "host_ops"),
    [
        (lambda net: net.with_constant("MUL").with_constant("SUB"), []),
        (lambda net: net.with_constant("MUL").reshape((-1,)).softmax(), ["SOFTMAX"]),
        (lambda net: net.with_constant("MUL").add(0), []),
        (lambda net: net.add(net.with_constant("MUL").last, source=net.with_constant("SUB").last), ["MUL"]),
        (lambda net: net.with_constant("SUB").dense(3).softmax(), ["SUB", "SOFTMAX"]),
    ],
    ids=["alone", "alone with softmax", "shared input", "shared result", "dense"],
)
def test_what_counts_as_input_scaling(build, host_ops, rng):
    model = build(Network(rng, (4, 5, 3))).to_bytes()
    planned = plan_on(ENGINE, model)
    assert planned.summary()["host_ops"] == host_ops
    check(planned, model, random_inputs(planned, rng))


@pytest.mark.parametrize(
    ("tensor", "changes", "message"),
    [
        (1, {"shape": (2,), "data": bytes(2)}, "do not broadcast"),
        (1, {"shape": (1, 1, 3, 1, 3)}, "has 3 bytes for the shape"),
        (1, {"type": "INT16"}, "int16 constants"),
        (1, {"scales": [1, 2, 3], "zero_points": [0, 0, 0]}, "constants have a scale for each channel"),
        (2, {"scales": [1e-15]}, "scale is too small"),
    ],
)
@pytest.mark.parametrize("kind", ["SUB", "MUL"])
def test_bad_tensor_is_refused(kind, tensor, changes, message, rng):
    file = parse(Network(rng, (3, 3, 3)).with_constant(kind).to_bytes())
    file.tensors[tensor] = replace(file.tensors[tensor], **changes)
    with pytest.raises(ConvloomError, match=message):
        read_tflite(write_tflite(file), "net")


@pytest.mark.parametrize(
    ("tensor", "shape", "output_shape"), [(1, (1, 1, 1, 1, 3), (1, 3, 3, 3)), (2, (1, 9, 3), (3, 3, 3))]
)
@pytest.mark.parametrize("kind", ["SUB", "MUL"])
def test_the_output_takes_the_shape_of_the_operands_whatever_the_file_declares(kind, tensor, shape, output_shape, rng):
    file = parse(Network(rng, (3, 3, 3)).with_constant(kind).to_bytes())
    file.tensors[tensor] = replace(file.tensors[tensor], shape=shape)
    assert read_tflite(write_tflite(file), "net").outputs[0].shape == output_shape


def test_a_sum_is_refused_at_a_scale_that_a_product_can_still_have(rng):
    def read(kind):
        file = parse(Network(rng, (3, 3, 3), scale=0.05).with_constant(kind, constant_scale=0.05).to_bytes())
        file.tensors[2] = replace(file.tensors[2], scales=[1e-9])
        return read_tflite(write_tflite(file), "net")

    assert read("MUL").layers
    with pytest.raises(ConvloomError, match="scale is too small"):
        read("SUB")


def test_redraw_keeps_the_side_and_shape_of_a_constant(rng):
    model = Network(rng, (4, 7)).with_constant("SUB", constant_first=True).with_constant("ADD", ()).to_bytes()
    first, second = read_tflite(redraw(model, rng), "test").layers
    assert (first.signs, first.values.shape, second.values.shape) == ((-1, 1), (7,), (1,))


def test_mobilenetv2_scales_its_input_on_the_host(shared):
    result = lower(load_model(shared / "models" / "cfu_mobilenetv2_035_160_int8.tflite"), 31)
    assert [layer.name for layer in (*result.scaling, *result.host)] == ["0 MUL", "1 SUB", "67 SOFTMAX"]
    assert result.operations[1].name == "2 CONV_2D"
