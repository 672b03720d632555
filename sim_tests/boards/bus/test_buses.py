"""The exported Verilog in Icarus, against cocotbext's models of AXI and Wishbone."""

import pickle

import pytest
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

import convloom
from convloom.export.bus_files import memory_bytes
from support.boards.bus_cases import (
    AWKWARD_NAME,
    OFF_CHIP,
    ON_CHIP,
    WIDE_PORT,
    WIDEST_PORT,
    exchanges,
    needs_icarus,
    planned,
)

pytestmark = needs_icarus


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("bus", "design", "scenes", "count"),
    [
        ("axi", ON_CHIP, r"scenes\.(?!memory_)", 4),
        ("axi", OFF_CHIP, "memory_", 2),
        ("wishbone", OFF_CHIP, "memory_|registers_", 3),
        ("axi", WIDE_PORT, "memory_", 2),
        ("axi", WIDEST_PORT, "memory_", 2),
        ("wishbone", WIDE_PORT, "memory_", 2),
    ],
    ids=["axi", "axi with memory", "wishbone with memory", "axi of 8 bytes", "axi of 16", "wishbone of 8"],
)
def test_scenes(bus, design, scenes, count, tmp_path):
    plans = {"small": planned(design, "conv.tflite", AWKWARD_NAME)}
    if design.memory:
        plans = {"small": planned(design, "conv.tflite"), "wide": planned(design, "wide.tflite")}
    cases = {
        name: (plan.compiled.program.to_bytes(), memory_bytes(plan.compiled), exchanges(plan))
        for name, plan in plans.items()
    }
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    convloom.write_verilog(plans["small"], tmp_path, bus=bus)
    runner = get_runner("icarus")
    top = f"convloom_{bus}"
    runner.build(sources=[tmp_path / f"{top}.v"], hdl_toplevel=top, build_dir=tmp_path, timescale=("1ns", "1ns"))
    results = runner.test(
        "support.boards.bus_scenes", top, test_filter=scenes, extra_env={"BUS_CASES": str(tmp_path / "cases")}
    )
    assert get_results(results) == (count, 0)
