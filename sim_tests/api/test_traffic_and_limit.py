"""What a plan says of the bytes that cross the memory port, and of the model's limit."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import convloom
from convloom.boards.budgets import find_budget
from convloom.cli import render
from convloom.model.tflite.reader import read_tflite
from convloom.planner.design import Design
from convloom.planner.limit import limit_of, peak_macs
from convloom.report import tables
from support.checks import plan_on
from support.designs import BOARD, ENGINES, OFF_CHIP, compact
from support.networks.builder import Network

ON_CHIP = Design(BOARD, (ENGINES["2,4,4,4"],), clock_mhz=140.0)
STREAMING = OFF_CHIP["1,4,2,4"]


def dense(inputs, outputs):
    return Network(np.random.default_rng(0), (inputs,)).dense(outputs).to_bytes()


def model_summary(planned, number=0):
    return planned.summary()["models"][number]


def traffic_of_layers(model):
    counts = Counter()
    for layer in model["layers"]:
        counts.update(layer["traffic"])
    return dict(counts)


@pytest.fixture(scope="module")
def wide():
    """Its 300,000 weights are 60,384 more than half of the 85F's block RAM."""
    return read_tflite(dense(1000, 300), "wide")


@pytest.fixture(scope="module")
def spilling():
    """Its maps, of 4,096 bytes each, are twice as large as the map buffer, and its scales exceed theirs too."""
    net = Network(np.random.default_rng(0), (16, 16, 16)).conv(16, 3).activation("TANH").conv(16, 3)
    net.max_pool(16).dense(512)
    return plan_on(STREAMING, net.to_bytes())


def test_each_weight_of_a_dense_layer_crosses_once():
    model = model_summary(plan_on(STREAMING, dense(256, 32)))
    (layer,) = [layer for layer in model["layers"] if layer["macs"]]
    assert model["traffic"]["weights"] == layer["traffic"]["weights"] == 256 * 32
    assert model["traffic"]["maps_read"] == model["traffic"]["maps_written"] == 0


def test_the_layers_account_for_all_but_the_table(spilling):
    model = model_summary(spilling)
    traffic = model["traffic"]
    assert all(traffic.values())
    assert traffic["maps_read"] > traffic["maps_written"] >= 4096  # a window reads some lines again
    assert traffic_of_layers(model) == traffic | {"table": 0, "total": traffic["total"] - traffic["table"]}


def test_interleaved_models_count_their_own_weights_and_the_whole_table():
    graphs = [read_tflite(dense(256, outputs), f"dense {outputs}") for outputs in (32, 64)]
    planned = convloom.plan(*graphs, design=STREAMING, interleave=True)
    first, second = (model_summary(planned, number)["traffic"] for number in range(2))
    assert (first["weights"], second["weights"]) == (256 * 32, 256 * 64)
    assert first["table"] == second["table"] > 0


def test_a_compact_engine_counts_what_it_reads_from_the_flash(rng):
    net = Network(rng, (32,)).dense(16).dense(256).dense(8)  # the RAM ends within the second
    planned = plan_on(compact(words=1024, weight_depth=64), net.to_bytes())
    model = model_summary(planned)
    checksum_bytes = 4
    assert model["traffic"]["total"] == planned.model.program.flash.nbytes - checksum_bytes
    assert traffic_of_layers(model) == model["traffic"]
    first, _, last = (layer["traffic"] for layer in model["layers"] if layer["macs"])
    assert (first["total"], last["weights"]) == (0, 256 * 8)


@pytest.mark.parametrize(
    ("board", "macs"), [(BOARD, 512), ("ulx3s-25f", 128), ("icebreaker", 16), ("multipliers=90,ram=200", 384)]
)
def test_a_chips_peak_is_its_largest_array(board, macs):
    assert peak_macs(find_budget(board)) == macs


def test_weights_past_half_the_block_ram_come_at_the_memorys_peak_rate(wide):
    design = replace(STREAMING, clock_mhz=140.0, memory_mhz=70.0)  # 16 bits in every second cycle
    limit = limit_of(wide, design, find_budget(BOARD))
    assert (limit.set_by, limit.cycles, limit.product_cycles) == ("weights", 60_384, 586)


def test_the_limit_is_the_same_whether_or_not_the_design_uses_the_memory(wide):
    budget = find_budget(BOARD)
    off_chip = replace(STREAMING, clock_mhz=ON_CHIP.clock_mhz, memory_mhz=budget.memory.clock_mhz)
    assert limit_of(wide, ON_CHIP, budget) == limit_of(wide, off_chip, budget)


def test_a_budgets_bandwidth_is_the_rate_and_without_one_only_products_count(wide):
    with_memory = limit_of(wide, ON_CHIP, find_budget("multipliers=90,ram=200,bandwidth=280"))
    without = limit_of(wide, ON_CHIP, find_budget("multipliers=90,ram=200"))
    assert with_memory.bytes_per_cycle == 280 / ON_CHIP.clock_mhz
    assert (without.set_by, without.streamed_bytes, without.cycles) == ("products", 0, 782)


def test_a_compact_engines_weights_fill_its_ram_and_then_come_from_the_flash(wide):
    limit = limit_of(wide, compact(words=1024, weight_depth=64), find_budget("icebreaker"))
    assert limit.streamed_bytes == 300_000 - 2**17 - 30 * 512 // 2
    assert limit.cycles == 8 * limit.streamed_bytes  # a bit a cycle


def test_plan_and_the_report_show_both(spilling, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    render.plan(spilling.summary())
    convloom.write_report(spilling, tmp_path / "page.html")
    model = model_summary(spilling)
    cycles = (2 * 16 * 16 * 16 * 16 * 9 + 16 * 512) // 512
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert f"is {cycles:,} cycles" in text and "Its products set that" in text
        assert f"reaches {cycles / model['predicted_cycles']:.1%}" in text
        assert all(f"{count:,}" in text for count in model["traffic"].values())


def test_a_design_that_holds_more_weights_than_the_limit_assumes_says_so(wide):
    roomy = replace(ENGINES["2,4,4,4"], weight_depth=2**15)
    summary = convloom.plan(wide, design=replace(ON_CHIP, engines=(roomy,))).summary()
    (model,) = summary["models"]
    sentences = tables.limit(model, summary)
    assert model["traffic"]["total"] == 0
    assert "60,384 bytes" in sentences[1] and "keeps more weights on chip" in sentences[2]
    assert max(map(len, sentences)) <= 80


def test_a_model_without_weights_has_no_limit(rng):
    summary = plan_on(ON_CHIP, Network(rng, (4, 4, 4)).max_pool().to_bytes()).summary()
    assert tables.limit(summary["models"][0], summary) == ["The model has no weights, and so no limit."]
