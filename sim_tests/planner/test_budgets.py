"""Budgets in place of boards."""

import pytest

import convloom
from convloom.export import building
from support.command_line import json_of, refusal, save
from support.networks.builder import Network

TIGHT = "multipliers=12,ram=40"
ROOMY = "multipliers=40,ram=120"


@pytest.fixture
def wide(rng, tmp_path):
    return save(tmp_path / "wide.tflite", Network(rng, (250,)).dense(200).to_bytes())


@pytest.fixture
def large(rng, tmp_path):
    return save(tmp_path / "large.tflite", Network(rng, (400,)).dense(384).to_bytes())


def test_a_budgets_design_is_portable_and_loads_again(tmp_path, monkeypatch):
    platforms = []
    monkeypatch.setattr(convloom.Plan, "core", lambda plan, bus: None)
    monkeypatch.setattr(building, "cached", lambda kind, inputs, fill: fill(tmp_path) or tmp_path)
    monkeypatch.setattr(building, "to_verilog", lambda core, top, platform, **_: platforms.append(platform) or top)
    written = json_of("verilog", "--budget", " RAM=41, multipliers=8", "-o", tmp_path / "out")
    assert platforms == [None] and written["board"] == "multipliers=8,ram=41"
    assert (written["chip"]["multipliers"], written["chip"]["block_rams"]) == (8, 20)
    assert all(used <= written["chip"][name] for name, used in written["predicted_resources"].items())
    del written["files"], written["changed_files"]
    assert json_of("plan", "--design", tmp_path / "out") == written
    assert "is a budget" in refusal("build", "--design", tmp_path / "out", "-o", tmp_path / "out")


def test_bandwidth_sets_the_pace_up_to_a_beat_a_cycle(wide):
    assert "block RAMs" in refusal("plan", wide, "--budget", TIGHT)
    slow, fast, full, more = (
        convloom.plan(wide, budget=f"{TIGHT},bandwidth={rate}", shape=(1, 4, 2), engines=1).model.predicted_cycles
        for rate in (50, 100, 400, 4000)
    )
    assert slow / fast == pytest.approx(2, 0.1) and fast > full == more


@pytest.mark.parametrize(
    ("memory", "m", "port_bytes", "megabytes_per_second"),
    [
        ("bandwidth=400", 16, 4, 400),
        ("bandwidth=500", 16, 8, 500),
        ("bandwidth=2100", 16, 16, 1600),
        ("bandwidth=2100,port=8", 16, 8, 800),
        ("bandwidth=400,port=16", 16, 16, 400),
        ("bandwidth=900", 8, 8, 800),
    ],
)
def test_the_port_follows_the_bandwidth_and_is_at_most_a_word(memory, m, port_bytes, megabytes_per_second, large):
    planned = convloom.plan(large, budget=f"{ROOMY},{memory}", shape=(1, m, 2), engines=1)
    assert planned.design.port_bytes == port_bytes
    assert 0.97 < planned.design.memory.bytes_per_cycle * 100 / megabytes_per_second < 1  # refreshes take the rest


def test_a_wide_port_is_faster(large):
    narrow, wide = (
        convloom.plan(
            large, budget=f"multipliers=80,ram=120,bandwidth={rate}", shape=(1, 16, 4), engines=1
        ).model.predicted_cycles
        for rate in (400, 2100)
    )
    assert narrow / wide > 3


@pytest.mark.heavy
@pytest.mark.parametrize(("bandwidth", "shape"), [(20, "1,4,2"), (800, "1,4,2"), (600, "1,8,2"), (2100, "1,16,2")])
def test_a_budgets_design_simulates_as_predicted(bandwidth, shape, large):
    summary = json_of("sim", large, "--budget", f"{ROOMY},bandwidth={bandwidth}", "--shape", shape, "--engines", 1)
    assert summary["mismatches"] == 0 and summary["cycles"] == pytest.approx(summary["predicted_cycles"], 0.05)


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        ("", "--budget takes"),
        ("ram=40", "--budget takes"),
        ("multipliers=8,ram=4k", "--budget takes"),
        (f"{TIGHT},ram=40", "--budget takes"),
        (f"{TIGHT},flash=1", "--budget takes"),
        (f"{TIGHT},bandwidth=0", "at least 20"),
        (f"{TIGHT},bandwidth=800,port=12", "4, 8 or 16"),
        (f"{TIGHT},port=8", "needs a bandwidth"),
        (f"{TIGHT},bandwidth=79,port=16", "at least 80"),
        (f"{TIGHT},luts=100", "too large"),
    ],
)
def test_a_bad_budget_is_refused(budget, cause):
    assert cause in refusal("plan", "--budget", budget)


@pytest.mark.parametrize(
    ("budget", "short"),
    [
        ("multipliers=20,ram=2000,luts=5000", {"LUTs"}),
        ("multipliers=20,ram=2", {"block RAMs"}),
        ("multipliers=20,ram=2,luts=5000", {"LUTs", "block RAMs"}),
        ("multipliers=20,ram=2000,luts=5000,bandwidth=100", {"LUTs"}),
    ],
)
def test_a_refusal_names_only_what_is_short(budget, short):
    message = refusal("plan", "--budget", budget)
    assert {name for name in ("LUTs", "block RAMs", "multipliers, and") if name in message} == short


def test_a_budget_excludes_a_board():
    assert "either" in refusal("plan", "--budget", TIGHT, "--board", "ulx3s-25f")
