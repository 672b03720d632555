"""Public models on the Designs that the planner chooses for the boards."""

from functools import cache

import numpy as np
import pytest
from harness import BOARD, check, check_on, random_inputs
from networks import Network, redraw

from convloom.boards.catalog import find_board
from convloom.model.graph import Conv, Depthwise
from convloom.planning import plan

RESNET, MOBILENET_V2 = "mlperf_ic_resnet8", "cfu_mobilenetv2_035_160"
SMALL_BOARD = "ulx3s-25f"
# The inputs, how many of them to run, and the most cycles.
MLPERF = {
    RESNET: ("cifar10_100", 6, 58_000),
    "mlperf_kws_dscnn": ("keywords_12", 12, 21_000),
    "mlperf_vww_mobilenetv1": ("wake_words_4", 4, 66_000),
    "mlperf_ad_autoencoder": ("anomaly_198", 198, 5_200),
}
# The other public models that fit, each with the model whose Design it borrows.
GUESTS = {
    "derived_mnist_maxpool": RESNET,
    "tflm_hello_world": RESNET,
    "tflm_micro_speech": RESNET,
    "tflm_person_detect": "mlperf_vww_mobilenetv1",
    "tinymaix_mnist_resnet": RESNET,
    "tum_kws_pool_cnn": RESNET,
}


def path_of(shared, name):
    return shared / "models" / f"{name}_int8.tflite"


@cache
def planned_for(path, board=BOARD):
    return plan(path, board=board)


@pytest.mark.parametrize("name", MLPERF)
def test_mlperf_model_is_exact_and_fast(name, shared, rng):
    inputs, count, most_cycles = MLPERF[name]
    planned = planned_for(path_of(shared, name))
    x = np.concatenate([np.load(shared / "inputs" / f"{inputs}.npz")["x"][:count], random_inputs(planned, rng)])
    result = check(planned, path_of(shared, name).read_bytes(), x)
    assert result.cycles <= most_cycles

    m, reads = planned.design.word_bytes, {layer["name"]: layer["reads"] for layer in result.layers}
    for layer in planned.model.graph.layers:
        if isinstance(layer, Conv | Depthwise) and (layer.window.size, layer.window.stride) == ((3, 3), (1, 1)):
            height, width, outputs = layer.output.shape
            groups = -(-layer.inputs[0].shape[-1] // m) * (-(-outputs // m) if isinstance(layer, Conv) else 1)
            assert 0 < reads[layer.name] <= 9 * height * width * groups / 2, layer.name


@pytest.mark.parametrize("name", [*MLPERF, MOBILENET_V2])
def test_model_is_exact_on_the_smallest_board(name, shared, rng):
    planned = planned_for(path_of(shared, name), SMALL_BOARD)
    check(planned, path_of(shared, name).read_bytes(), random_inputs(planned, rng))


def test_mobilenet_v2_is_exact_and_takes_at_most_9_ms(shared, rng):
    planned = planned_for(path_of(shared, MOBILENET_V2))
    result = check(planned, path_of(shared, MOBILENET_V2).read_bytes(), random_inputs(planned, rng))
    assert result.cycles / planned.design.clock_mhz <= 9000


@pytest.mark.parametrize("board", [BOARD, SMALL_BOARD])
def test_resnets_design_runs_it_redrawn(board, shared, rng):
    path = path_of(shared, RESNET)
    design = planned_for(path, board).design
    assert design.engines[0].off_chip == (board == SMALL_BOARD)
    check_on(design, redraw(path.read_bytes(), rng), rng)


@pytest.mark.parametrize("large", ["weights", "input"])
def test_a_layer_may_exceed_all_block_ram(large, shared, rng):
    shape, channels = ((3, 3, 130), 120) if large == "weights" else ((97, 91, 15), 2)
    budget = find_board(SMALL_BOARD).budget
    size = np.prod(shape) * (channels if large == "weights" else 1)
    assert 8 * size > budget.chip.block_rams * max(width * depth for width, depth in budget.ram_shapes)
    design = planned_for(path_of(shared, MOBILENET_V2), SMALL_BOARD).design
    check_on(design, Network(rng, shape).conv(channels, 3, 2).to_bytes(), rng)


@pytest.mark.parametrize(("name", "host"), GUESTS.items())
def test_another_public_model_runs_on_an_mlperf_design(name, host, shared, rng):
    path = path_of(shared, name)
    planned = plan(path, design=planned_for(path_of(shared, host)).design)
    check(planned, path.read_bytes(), random_inputs(planned, rng))
