"""Whole engines with small buffers and an SDRAM, against tflite-micro."""

import re
from dataclasses import replace

import pytest

from convloom.model.tflite.file import parse
from convloom.model.tflite.reader import read_tflite
from convloom.model.tflite.writer import write_tflite
from support.checks import check_graph, check_on, plan_on
from support.command_line import SMALL, json_of, refusal, save
from support.designs import OFF_CHIP, WIDE_PORTS, off_chip, off_chip_core
from support.networks.builder import Network
from support.networks.off_chip_cases import NAMES, network, paths
from support.networks.random_networks import random_network

on_every_design = pytest.mark.parametrize("design", OFF_CHIP.values(), ids=OFF_CHIP)
CLOCKS = [100.0, 137.0, 40.0]
PATHS = {
    *("groups", "rows", "columns", "inputs", "tap rows", "tap columns", "groups first", "areas first"),
    *("fused pool", "padded average", "max pool in stages", "in place", "interleaved to chip", "interleaved to memory"),
    *("add from chip", "add from memory", "add from chip and memory", "add of two kernels"),
    *("packed input", "plain input", "lone input", "plain output", "lone output"),
    *(f"reshape from {source} to {target}" for source in ("chip", "memory") for target in ("chip", "memory")),
    *("one page", "odd pages", "even pages", "more layers than counters", "memory reused"),
    *("cascade from the input", "cascade from chip", "cascade from memory", "cascade to chip", "cascade to memory"),
    *("cascade to the output", "long cascade", "rolling buffer of several groups", "cascade along one row"),
    *("rolling buffer with several readers", "rolling buffer with several writers"),
    *("map that is read on its way to the memory", "cascade with a view in the memory"),
}
FUSED_ADDS = {"skip from memory", "cascade with a skip from chip", "cascade with a skip from memory"}
PINNING = {"pinned weights", "partly pinned weights", "pinned scales", "partly pinned scales"}


@pytest.mark.quick_cases("2,16,4,2")
@on_every_design
def test_the_cases_reach_every_path(design, rng):
    reached = {path for name in NAMES for path in paths(plan_on(design, network(name, rng)).model)}
    (config,) = design.engines
    if config.residual_depth:
        assert reached == PATHS | PINNING | FUSED_ADDS
    else:  # its array has one column, and its words are so short that more maps go to the memory
        assert reached == (PATHS | PINNING | {"phases to memory"}) - {"fused pool", "partly pinned scales"}


@pytest.mark.quick_cases(one_in=3)
@on_every_design
@pytest.mark.parametrize("name", NAMES)
def test_case(design, name, rng):
    check_on(design, network(name, rng), rng)


@pytest.mark.quick_cases(one_in=5)
@pytest.mark.parametrize("name", NAMES)
def test_streams_and_memory_may_stall(name, rng):
    seed = NAMES.index(name)
    design = list(OFF_CHIP.values())[seed % len(OFF_CHIP)]
    check_on(replace(design, clock_mhz=CLOCKS[seed % len(CLOCKS)]), network(name, rng), rng, stall_seed=seed)


@pytest.mark.quick_cases(one_in=5)
@on_every_design
@pytest.mark.parametrize("clock_mhz", CLOCKS)
@pytest.mark.parametrize("stall_seed", [None, 1])
def test_random_network(design, clock_mhz, stall_seed, rng):
    check_on(replace(design, clock_mhz=clock_mhz), random_network(rng, layers=5), rng, stall_seed=stall_seed)


@pytest.mark.heavy
@pytest.mark.parametrize("design", WIDE_PORTS.values(), ids=WIDE_PORTS)
@pytest.mark.parametrize("name", NAMES)
def test_case_with_a_wide_port(design, name, rng):
    check_on(design, network(name, rng), rng)


@pytest.mark.heavy
@pytest.mark.parametrize("design", WIDE_PORTS.values(), ids=WIDE_PORTS)
@pytest.mark.parametrize("clock_mhz", [100.0, 137.0, 400.0])
@pytest.mark.parametrize("stall_seed", [None, 1])
def test_random_network_with_a_wide_port(design, clock_mhz, stall_seed, rng):
    check_on(replace(design, clock_mhz=clock_mhz), random_network(rng, layers=5), rng, stall_seed=stall_seed)


@pytest.mark.heavy
def test_two_engines_share_a_wide_port(rng):
    engines = [off_chip(*shape, 100.0, lookup_depth=256, port_bytes=8) for shape in [(1, 8, 4, 2), (1, 8, 2, 4)]]
    for _ in range(6):
        check_graph(off_chip_core(*engines), read_tflite(random_network(rng, layers=5), "test"), rng)


@pytest.mark.heavy
@pytest.mark.parametrize(("shape", "port_bytes"), [("1,4,2", 4), ("1,8,2", 8)])
def test_the_colorlights_port_is_as_wide_as_the_words_allow(shape, port_bytes, rng, tmp_path):
    model = save(tmp_path / "wide.tflite", Network(rng, (500,)).dense(400).to_bytes())
    summary = json_of("sim", model, "--board", "colorlight-5a-75b-r7", "--shape", shape, "--engines", 1)
    assert summary["port_bytes"] == port_bytes and summary["mismatches"] == 0
    assert summary["cycles"] == pytest.approx(summary["predicted_cycles"], 0.05)


@pytest.mark.parametrize(("side", "channels"), [(1500, 16), (1100, 16), (3000, 1)], ids=["map", "maps", "lanes"])
def test_a_model_beyond_the_sdram_is_refused_with_both_sizes(side, channels, rng, tmp_path):
    """One map is too large; or two are; or they are once their words are filled up."""
    net = Network(rng, (2, 2, channels))
    file = parse(net.to_bytes(outputs=(net.conv(channels).last, net.conv(channels, source=0).last)))
    for index in (*file.inputs, *file.outputs):
        file.tensors[index].shape = (1, side, side, channels)
    message = refusal("plan", save(tmp_path / "large.tflite", write_tflite(file)), *SMALL)
    needed, there = (int(size.replace(",", "")) for size in re.findall(r"\d+,[\d,]+\d", message))
    assert needed > there == 2**25


def test_the_memory_clock_may_be_slowed(rng, tmp_path):
    model = save(tmp_path / "wide.tflite", Network(rng, (500,)).dense(400).to_bytes())
    fast, slow = (json_of("plan", model, *SMALL, *option) for option in ([], ["--memory-clock", 50]))
    assert (fast["memory_mhz"], slow["memory_mhz"]) == (400 / 3, 50)
    assert slow["predicted_cycles"] / fast["predicted_cycles"] == pytest.approx(8 / 3, 0.1)
    assert "memory clock" in refusal("plan", model, *SMALL, "--memory-clock", 134)
