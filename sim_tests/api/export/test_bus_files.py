"""What `verilog --bus` writes: the Verilog, its test bench, the driver and the register map."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import convloom
from convloom.boards.toolchain.tools import run
from convloom.export import building
from convloom.export.bus_files import register_files
from convloom.hw.io.watchdog import Watchdog
from convloom.sim.compiling import compile_bench
from convloom.sources import EXAMPLE
from support.boards.bus_cases import AWKWARD_NAME, OFF_CHIP, ON_CHIP, WIDE_PORT, WIDEST_PORT, needs_icarus, planned
from support.command_line import SMALL, json_of, refusal, save
from support.networks.builder import Network
from support.networks.variants import redraw
from support.paths import ROOT, TESTS

HERE = Path(__file__).parent
STRICT_C = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
needs_verilator = pytest.mark.skipif(not shutil.which("verilator"), reason="Verilator is not installed")


@pytest.fixture
def no_verilog(monkeypatch):
    monkeypatch.setattr(building, "_verilog", lambda plan, *_: plan.core_key.encode())


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.heavy
@needs_icarus
def test_cores_of_two_designs_and_twins_pass_their_benches_in_one_design(tmp_path):
    convloom.write_verilog(planned(ON_CHIP, "conv.tflite"), tmp_path, bus="axi")
    other = tmp_path / "other"
    convloom.write_verilog(planned(OFF_CHIP, AWKWARD_NAME), other, bus="axi", name="other")
    shutil.copy(other / "other_axi_tb.hex", tmp_path)
    benches = (tmp_path / "convloom_axi_tb.v").read_text() + (other / "other_axi_tb.v").read_text()
    system = "module system; convloom_axi_tb one(), twin(); other_axi_tb other(); reg [1:0] passed = 0;"
    system += "initial wait (passed == 3) $finish; endmodule"
    (tmp_path / "system.v").write_text(benches.replace("$finish;", "system.passed = system.passed + 1;") + system)
    run(["iverilog", "system.v", "convloom_axi.v", other / "other_axi.v"], tmp_path)
    assert run(["vvp", "a.out"], tmp_path).split().count("PASS") == 3


@pytest.mark.heavy
@needs_icarus
@pytest.mark.parametrize(("bus", "design"), [("axi", WIDEST_PORT), ("wishbone", WIDE_PORT)], ids=["axi", "wishbone"])
def test_a_core_with_a_wide_port_passes_its_bench(bus, design, tmp_path):
    convloom.write_verilog(planned(design, "conv.tflite"), tmp_path, bus=bus)
    run(["iverilog", f"convloom_{bus}_tb.v", f"convloom_{bus}.v"], tmp_path)
    assert "PASS" in run(["vvp", "a.out"], tmp_path).split()


@needs_icarus
def test_a_compact_core_passes_its_bench(tmp_path):
    convloom.write_verilog(convloom.plan(board="icebreaker"), tmp_path, bus="wishbone")
    run(["iverilog", "convloom_wishbone_tb.v", "convloom_wishbone.v"], tmp_path)
    assert "PASS" in run(["vvp", "a.out"], tmp_path).split()


@needs_icarus
def test_the_bench_fails_on_a_wrong_result(tmp_path):
    convloom.write_verilog(planned(OFF_CHIP, AWKWARD_NAME), tmp_path, bus="wishbone")
    run(["iverilog", "-g2012", "convloom_wishbone_tb.v", "convloom_wishbone.v"], tmp_path)
    vectors = tmp_path / "convloom_wishbone_tb.hex"
    *lines, last = vectors.read_text().split()
    vectors.write_text("\n".join([*lines, f"{int(last, 16) ^ 1:x}"]))
    bench = subprocess.run(["vvp", "a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert bench.returncode and f"FAIL: vector {len(lines)} " in bench.stdout and "PASS" not in bench.stdout


@pytest.mark.quick_cases(one_in=2)
@needs_verilator
@pytest.mark.parametrize("bus", ["axi", "wishbone"])
def test_the_verilog_is_clean(bus, tmp_path):
    convloom.write_verilog(planned(OFF_CHIP, AWKWARD_NAME), tmp_path, bus=bus)
    assert "%" not in run(["verilator", "--lint-only", f"convloom_{bus}.v"], tmp_path)
    run(["verilator", "--lint-only", "--timing", f"convloom_{bus}_tb.v", f"convloom_{bus}.v"], tmp_path)
    text = (tmp_path / f"convloom_{bus}.v").read_text()
    modules = re.findall(r"^module \\?([\w.$]+)", text, re.MULTILINE)
    assert {module.partition(".")[0] for module in modules} == {f"convloom_{bus}"}
    assert {"frame_guard", "mac_array", "reuse_buffer"} < {module.rpartition(".")[2] for module in modules}
    for path in tmp_path.iterdir():
        assert not any(os.fsencode(local) in path.read_bytes() for local in (tmp_path, ROOT, sys.prefix))


@pytest.mark.heavy
def test_the_export_is_the_same_in_every_process(tmp_path):
    script = (
        "import support.boards.bus_cases as c, convloom; "
        "convloom.write_verilog(c.planned(c.ON_CHIP, 'conv.tflite'), '.', bus='axi')"
    )
    convloom.write_verilog(planned(ON_CHIP, "conv.tflite"), tmp_path / "ours", bus="axi")
    fresh = f"import convloom.export.building as b; b.SOURCES = {os.urandom(8).hex()!r}; "  # which no cache has
    subprocess.run([sys.executable, "-c", fresh + script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(TESTS)})
    assert (tmp_path / "convloom.sha256").read_text() == (tmp_path / "ours/convloom.sha256").read_text()


def test_the_driver_runs_the_simulated_core(no_verilog, tmp_path, monkeypatch):
    monkeypatch.setattr(Watchdog, "patience", 1024)
    pair = planned(OFF_CHIP, "conv.tflite", AWKWARD_NAME)
    command = [*STRICT_C, "-shared", "-fPIC", "-I.", "-o", "firmware.so", "convloom.c", HERE / "driver_firmware.c"]
    for macro, plan in (("PAIR", pair), ("WIDE", planned(OFF_CHIP, "wide.tflite"))):
        (header,) = (
            path
            for path in convloom.write_verilog(plan, tmp_path, bus="axi", force=True).files
            if ".program.h" in path.name
        )
        (symbol,) = re.findall(r"convloom_program (\w+)_program", header.read_text())
        command += ["-include", shutil.copy(header, tmp_path / macro), f"-D{macro}(name)={symbol}_##name"]
    run(command, tmp_path)
    bench = compile_bench(lambda: pair.core("axi"), HERE / "driver_bench.cpp", key=f"{pair.core_key} hasty axi")
    name, _, counters = run([bench, "./firmware.so"], tmp_path).rpartition("\n")
    assert name == AWKWARD_NAME
    reads = [[int(count) for count in counters.split()[1::2]]]
    layers = [layer for model in pair.models for layer in model.layers(reads=reads) if layer["macs"]]
    assert [layer["reads"] for layer in layers] == [3 * 3, 1]  # each pixel once


def test_the_manual_has_todays_register_map():
    table = register_files()["registers.md"].decode().partition("| Offset")[2]
    assert table and table in (ROOT / "docs/integration.md").read_text()


def test_files_of_another_design_or_of_old_weights_go_by_force(no_verilog, tmp_path, rng):
    folder = tmp_path / "out"
    bench = {"convloom_axi.v", "convloom_axi_tb.v", "convloom_axi_tb.hex"}
    written = json_of("verilog", *SMALL, "--shape", "1,4,2", "--bus", "axi", "-o", folder)["files"]
    assert {Path(path).name for path in written} | {"convloom.sha256"} == names(folder) > bench | {"example.program.h"}
    retrained = save(tmp_path / EXAMPLE.name, redraw(EXAMPLE.read_bytes(), rng))
    assert "remove example.program.h from" in refusal("verilog", retrained, "--design", folder, "-o", folder)
    json_of("verilog", retrained, "--design", folder, "-o", folder, "--force")
    assert names(folder) > bench and "example.program.h" not in names(folder)
    save(folder / "mine.v", b"")
    json_of("verilog", *SMALL, "--shape", "1,4,4", "--name", "new", "-o", folder, "--force")
    assert {name for name in names(folder) if name.endswith((".v", ".hex"))} == {"new_core.v", "mine.v"}


def test_a_changed_driver_is_not_replaced(no_verilog, tmp_path):
    save(tmp_path / "convloom.c", b"mine")
    assert "convloom.c is in the way" in refusal("verilog", *SMALL, "--shape", "1,4,2", "--bus", "axi", "-o", tmp_path)
    assert names(tmp_path) == {"convloom.c"}


@pytest.mark.parametrize(("option", "value"), [("--bus", "apb"), ("--bus", ""), ("--name", "../up"), ("--name", "1a")])
def test_a_bad_bus_or_name_is_refused(option, value, tmp_path):
    assert option in refusal("verilog", *SMALL, "--shape", "1,4,2", option, value, "-o", tmp_path / "out")
    assert not names(tmp_path)


@pytest.mark.heavy
@needs_verilator
def test_the_bench_runs_several_programs_with_several_ports_in_verilator(tmp_path, rng):
    net = Network(rng, (5, 5, 3))
    first = net.conv(3).last
    second = net.add(net.input((5, 5, 3)).last, source=first).conv(1, 1).last
    model = save(tmp_path / "two.tflite", net.to_bytes([first, second]))
    json_of("verilog", model, EXAMPLE, "--budget", "multipliers=16,ram=100", "--bus", "axi", "-o", tmp_path)
    run(["verilator", "--binary", "--top-module", "convloom_axi_tb", "convloom_axi_tb.v", "convloom_axi.v"], tmp_path)
    assert "PASS" in run(["obj_dir/Vconvloom_axi_tb"], tmp_path)
