"""Work that the planner leaves out: moves that addressing can do, and products with zeros."""

from dataclasses import replace

import pytest

from convloom.model.tflite.reader import read_tflite
from convloom.planner.ir import Kernel, Load, Mode
from support.checks import check_graph, plan_on
from support.designs import EVERY_FEATURE, OFF_CHIP
from support.networks.builder import Network

_TWO_ENGINES = EVERY_FEATURE["two engines"]
DESIGN = replace(_TWO_ENGINES, engines=_TWO_ENGINES.engines[:1])  # its words have 8 channels


def join(axis, channels=(8, 16)):
    def build(net):
        source = net.last
        first = net.conv(channels[0]).last
        alike = {"scale": net.stored.scales[0], "zero_point": net.stored.zero_points[0]}
        second = net.conv(channels[1], source=source, **alike).last
        return net.join([first, second], axis).conv(3)

    return build


def sliced(*index):
    return lambda net: net.conv(24).depthwise().sliced(*index).depthwise()


def padded_skip(net):
    source = net.conv(8).last
    result = net.conv(19).last
    return net.at(source).pad([(0, 0), (0, 0), (0, 11)]).add(result)


ALL = slice(None)
# Each with the count of its copies, and of its reshapes that go through the ports.
MOVES = {
    "join of channels": (join(3), 0),
    "join of rows": (join(1, (5, 5)), 0),
    "join of columns": (join(2, (5, 5)), 2),
    "slice of channels": (sliced(ALL, ALL, ALL, slice(8, 21)), 0),
    "slice of channels within a word": (sliced(ALL, ALL, ALL, slice(3, 21)), 1),
    "slice of rows": (sliced(ALL, slice(2, 5)), 0),
    "slice of columns": (sliced(ALL, ALL, slice(2, 5)), 1),
    "reshape of full words": (lambda net: net.conv(16).reshape((12, 10, 8)).conv(3), 0),
    "reshape of other words": (lambda net: net.conv(6).reshape((12, 10, 3)).conv(3, 1), 1),
}
PRODUCTS = {
    "transposed": ((6, 10, 8), lambda net: net.transposed_conv(8, (4, 4)), 6 * 10 * 4 * 4 * 8 * 8),
    "grouped": ((6, 10, 32), lambda net: net.conv(32, groups=4), 6 * 10 * 3 * 3 * 8 * 32),
    "grouped, two in a word": ((6, 10, 32), lambda net: net.conv(32, groups=8), 6 * 10 * 3 * 3 * 8 * 32),
}


def operations_of(model, design=DESIGN):
    (rows, *_) = plan_on(design, model).compiled.schedule.rows
    return list(dict.fromkeys(row.operation for row in rows))


@pytest.mark.parametrize("name", MOVES)
def test_data_moves_only_where_addressing_cannot_do_it(name, rng):
    build, expected = MOVES[name]
    model = build(Network(rng, (6, 10, 8))).to_bytes()
    operations = operations_of(model)
    copies = [each for each in operations if isinstance(each, Kernel) and "CONV_2D" not in each.name]
    reshapes = [each for each in operations if isinstance(each, Load) and each.looped]
    assert len(copies) + len(reshapes) == expected


def test_a_fused_add_pads_its_skips_channels_itself(rng):
    model = padded_skip(Network(rng, (40, 50, 8))).to_bytes()
    kernels = [each for each in operations_of(model, OFF_CHIP["2,16,4,2"]) if isinstance(each, Kernel)]
    assert [kernel.mode for kernel in kernels] == [Mode.DENSE] * 2
    assert kernels[1].residual.source.channels == 8


@pytest.mark.parametrize("name", PRODUCTS)
def test_zeros_are_multiplied_only_within_a_word(name, rng):
    shape, build, expected = PRODUCTS[name]
    kernels = [each for each in operations_of(build(Network(rng, shape)).to_bytes()) if isinstance(each, Kernel)]
    assert sum(kernel.size[0] * kernel.size[1] * kernel.weights.size for kernel in kernels) == expected


def test_a_row_of_taps_that_is_too_long_for_a_word_takes_two(rng):
    model = Network(rng, (12, 20, 1)).conv(4, (3, 13), 1, "VALID").to_bytes()
    (kernel,) = (each for each in operations_of(model) if isinstance(each, Kernel))
    assert kernel.weights.shape == (4, 3, 2, 8)
    check_graph(_TWO_ENGINES, read_tflite(model, "test"), rng)


@pytest.mark.quick_cases(one_in=3)
@pytest.mark.parametrize("design", EVERY_FEATURE.values(), ids=EVERY_FEATURE)
@pytest.mark.parametrize("name", [*MOVES, *PRODUCTS])
def test_the_hardware_is_exact(name, design, rng):
    shape, build, _ = PRODUCTS[name] if name in PRODUCTS else ((6, 10, 8), *MOVES[name])
    check_graph(design, read_tflite(build(Network(rng, shape)).to_bytes(), "test"), rng)
