"""Public models on the Designs that the planner chooses for the boards."""

from functools import cache

import numpy as np
import pytest

from convloom.boards.catalog import find_board
from convloom.model.graph import Conv, Depthwise
from convloom.planner.mapping.assignment import Strategy, layers_of, stages_of
from convloom.planning import plan
from support.checks import check, check_interleaved, check_on, random_inputs
from support.designs import BOARD, off_chip, off_chip_core
from support.networks.builder import Network
from support.networks.variants import redraw
from support.strategies import plan_by, random_plan

RESNET, MOBILENET_V2 = "mlperf_ic_resnet8", "cfu_mobilenetv2_035_160"
SMALL_BOARD = "ulx3s-25f"
# The inputs, how many of them to run, and the most cycles.
MLPERF = {
    RESNET: ("cifar10_100", 6, 29_650),
    "mlperf_kws_dscnn": ("keywords_12", 12, 11_100),
    "mlperf_vww_mobilenetv1": ("wake_words_4", 4, 41_900),
    "mlperf_ad_autoencoder": ("anomaly_198", 198, 1_836),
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


@pytest.mark.heavy
@pytest.mark.parametrize("name", MLPERF)
def test_mlperf_model_is_exact_and_fast(name, shared, rng):
    inputs, count, most_cycles = MLPERF[name]
    planned = planned_for(path_of(shared, name))
    x = np.concatenate([np.load(shared / "inputs" / f"{inputs}.npz")["x"][:count], random_inputs(planned, rng)])
    result = check(planned, path_of(shared, name).read_bytes(), x)
    assert result.cycles <= most_cycles

    m = planned.design.word_bytes
    reads = {layer["name"].partition(" + ")[0]: layer["reads"] for layer in result.layers}  # an ADD may be fused
    for layer in planned.model.graph.layers:
        if isinstance(layer, Conv | Depthwise) and (layer.window.size, layer.window.stride) == ((3, 3), (1, 1)):
            height, width, outputs = layer.output.shape
            groups = -(-layer.inputs[0].shape[-1] // m) * (-(-outputs // m) if isinstance(layer, Conv) else 1)
            assert 0 < reads[layer.name] <= 9 * height * width * groups / 2, layer.name


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*MLPERF, MOBILENET_V2])
def test_model_is_exact_on_the_smallest_board(name, shared, rng):
    planned = planned_for(path_of(shared, name), SMALL_BOARD)
    check(planned, path_of(shared, name).read_bytes(), random_inputs(planned, rng))


@pytest.mark.parametrize("name", MLPERF)
def test_mlperf_model_is_predicted_to_be_fast(name, shared):
    _, _, most_cycles = MLPERF[name]
    assert planned_for(path_of(shared, name)).model.predicted_cycles <= most_cycles


@pytest.mark.parametrize(
    ("name", "board", "most_cycles"),
    [
        (RESNET, SMALL_BOARD, 207_000),
        ("mlperf_vww_mobilenetv1", SMALL_BOARD, 199_500),
        ("tinymaix_mobilenetv1_025_96", BOARD, 106_500),
        (MOBILENET_V2, BOARD, 267_400),
        ("mlperf_ic_resnet_large", BOARD, 212_400),
        ("mlperf_vww_mobilenetv1", "colorlight-5a-75b-r7", 195_700),  # with a port of 8 bytes
        (MOBILENET_V2, "colorlight-5a-75b-r7", 848_000),  # with one of 4, which leaves room for its buffers
    ],
)
def test_a_model_with_off_chip_memory_is_predicted_to_be_fast(name, board, most_cycles, shared):
    planned = planned_for(path_of(shared, name), board)
    assert planned.design.memory and planned.model.predicted_cycles <= most_cycles


def test_wake_words_can_keep_two_engines_busy(shared):
    planned = plan(path_of(shared, "mlperf_vww_mobilenetv1"), board=BOARD, objective="throughput")
    assert planned.compiled.prediction.interval <= 34_350


def test_room_for_many_retrained_adds_leaves_a_detector_on_chip(shared):
    planned = planned_for(path_of(shared, "mcunet_person_detector"))
    assert not planned.design.memory and planned.model.predicted_cycles <= 135_500


@pytest.mark.heavy
def test_mobilenet_v2_is_exact_and_fast(shared, rng):
    planned = planned_for(path_of(shared, MOBILENET_V2))
    result = check(planned, path_of(shared, MOBILENET_V2).read_bytes(), random_inputs(planned, rng))
    assert result.cycles <= 267_400


@pytest.mark.heavy
@pytest.mark.parametrize("board", [BOARD, SMALL_BOARD])
def test_resnets_design_runs_it_redrawn(board, shared, rng):
    path = path_of(shared, RESNET)
    design = planned_for(path, board).design
    assert design.engines[0].off_chip == (board == SMALL_BOARD)
    check_on(design, redraw(path.read_bytes(), rng), rng)


@pytest.mark.heavy
@pytest.mark.parametrize("large", ["weights", "input"])
def test_a_layer_may_exceed_all_block_ram(large, shared, rng):
    shape, channels = ((3, 3, 130), 120) if large == "weights" else ((97, 91, 15), 2)
    budget = find_board(SMALL_BOARD).budget
    size = np.prod(shape) * (channels if large == "weights" else 1)
    assert 8 * size > budget.chip.block_rams * max(width * depth for width, depth in budget.ram_shapes)
    design = planned_for(path_of(shared, MOBILENET_V2), SMALL_BOARD).design
    check_on(design, Network(rng, shape).conv(channels, 3, 2).to_bytes(), rng)


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "host"), GUESTS.items())
def test_another_public_model_runs_on_an_mlperf_design(name, host, shared, rng):
    path = path_of(shared, name)
    planned = plan(path, design=planned_for(path_of(shared, host)).design)
    check(planned, path.read_bytes(), random_inputs(planned, rng))


def check_resnet(planned, shared, engines):
    model, x = path_of(shared, RESNET).read_bytes(), np.load(shared / "inputs" / "cifar10_100.npz")["x"]
    assert [bool(rows) for rows in planned.compiled.schedule.rows] == [True] * engines
    assert planned.compiled.schedule.stages == engines
    check(planned, model, x[:1])
    check(planned, model, x[:20], stall_seed=engines)


@pytest.mark.heavy
@pytest.mark.parametrize("engines", [2, 3])
def test_resnet_and_other_networks_are_exact_on_several_engines(engines, shared, rng):
    planned = plan(path_of(shared, RESNET), board=BOARD, engines=engines, shape=(1, 8, 4), objective="throughput")
    assert not planned.design.memory
    check_resnet(planned, shared, engines)
    for seed in range(3):
        (model,), other = random_plan(rng, planned.design)
        check(other, model, random_inputs(other, rng, 20), stall_seed=seed)


@pytest.mark.heavy
@pytest.mark.parametrize("engines", [2, 3])
def test_resnet_is_exact_with_hand_over_off_chip(engines, shared):
    def in_turns(models):
        layers = np.arange(len(layers_of(*models)))
        return Strategy(0, tuple((layers % engines).tolist()), stages_of(models, layers * engines // len(layers)))

    one = off_chip(1, 16, 4, 4, 100.0, map_depth=2048, weight_depth=1024, table_depth=1024, reuse_depth=128)
    planned = plan_by(off_chip_core(*[one] * engines), [path_of(shared, RESNET).read_bytes()], in_turns)
    check_resnet(planned, shared, engines)


@pytest.mark.heavy
def test_keywords_and_anomaly_run_interleaved(shared, rng):
    names = ["mlperf_kws_dscnn", "mlperf_ad_autoencoder"]
    paths = [path_of(shared, name) for name in names]
    planned = plan(*paths, board=BOARD, engines=2, shape=(1, 8, 4), objective="throughput", interleave=True)
    xs = [
        np.load(shared / "inputs" / f"{MLPERF[name][0]}.npz")["x"][:count]
        for name, count in zip(names, (6, 9), strict=True)
    ]
    for stall_seed in (None, 1):
        check_interleaved(planned, [path.read_bytes() for path in paths], xs, stall_seed=stall_seed)
