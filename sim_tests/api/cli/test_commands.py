import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import convloom
from convloom.cli import render
from convloom.planner import full_backend
from convloom.sim import simulation
from convloom.sources import EXAMPLE
from support.command_line import HUNG_SECONDS, SMALL, command, json_of, save, text_of
from support.networks.builder import Network
from support.networks.micro import run_micro
from support.networks.variants import redraw

KEYS = {"engines", "host_ops", "predicted_cycles", "predicted_interval", "clock_mhz"}


@pytest.fixture(scope="module")
def design(tmp_path_factory):
    folder = tmp_path_factory.mktemp("design")
    assert json_of("verilog", *SMALL, "-o", folder).keys() >= KEYS
    return folder


@pytest.mark.parametrize("argument", ["--help", "boards"])
def test_quick_commands_import_no_heavy_package(argument):
    arguments = [sys.executable, "-X", "importtime", "-m", "convloom", argument]
    imports = subprocess.run(arguments, check=True, capture_output=True, text=True).stderr
    assert "typer" in imports and "numpy" not in imports and "amaranth" not in imports


def test_version_and_boards():
    assert text_of("--version") == f"convloom {metadata.version('convloom')}\n"
    boards = {board["name"]: board for board in json_of("boards")["boards"]}
    assert boards["ulx3s-85f"]["multipliers"] == 156
    assert all(name in text_of("boards") for name in boards)


def test_options_steer_the_plan():
    steering = ["--shape", "1,8,2", "--clock", 80, "--scale-bits", 8, "--objective", "throughput", "--engines", 1]
    summary = json_of("plan", *SMALL, *steering)
    (engine,) = summary["engines"]
    assert (engine["x"], engine["m"], engine["c"], summary["clock_mhz"], summary["scale_bits"]) == (1, 8, 2, 80, 8)
    assert summary["host_ops"] == ["SOFTMAX"]


def test_plan_shows_names_as_they_are(tmp_path):
    model = save(tmp_path / "[bold]a:smile:.tflite", EXAMPLE.read_bytes())
    text = text_of("plan", model, *SMALL)
    summary = json_of("plan", model, *SMALL)
    for part in (model.name, "Block RAMs", "2 FULLY_CONNECTED", "Host steps: SOFTMAX"):
        assert part in text
    assert f"{summary['predicted_cycles']:,} cycles" in text


def test_sim_reports_and_saves_what_the_runtime_gives(tmp_path):
    summary = json_of("sim", *SMALL, "--output", tmp_path / "y.npz")
    x = np.load(EXAMPLE.with_suffix(".npz"))["x"]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["arr_0"], run_micro(EXAMPLE.read_bytes(), x)[0])
    assert summary.keys() >= KEYS | {"interval"}
    assert (summary["mismatches"], summary["accuracy"]) == (0, 1)
    assert summary["cycles"] == pytest.approx(summary["predicted_cycles"], rel=0.03)


def test_long_lists_are_cut(tmp_path):
    example = np.load(EXAMPLE.with_suffix(".npz"))
    labels = np.tile(example["y"], 2)
    labels[-1] += 1
    np.savez(tmp_path / "x.npz", x=np.concatenate([example["x"]] * 2), y=labels)
    text = text_of("sim", *SMALL, "--input", tmp_path / "x.npz")
    assert text.count("and 12 more") == 2 and "(31 of 32)" in text


@pytest.mark.heavy
def test_narrow_scales_report_their_error_and_a_waveform_is_written(tmp_path):
    text = text_of("sim", *SMALL, "--shape", "1,4,2", "--scale-bits", 8, "--vcd", tmp_path / "wave.vcd")
    assert "of the outputs differ from the exact model's" in text
    assert "$enddefinitions" in (tmp_path / "wave.vcd").read_text()


@pytest.mark.parametrize("kind", ["retrained", "smaller"])
def test_a_design_runs_other_models(kind, design, tmp_path, rng):
    data = redraw(EXAMPLE.read_bytes(), rng)
    if kind == "smaller":
        data = Network(rng, (5, 6, 2)).depthwise(2, activation="RELU").conv(3, (1, 3), stride=2).dense(4).to_bytes()
    model = save(tmp_path / "other.tflite", data)
    verilog = (design / "convloom_core.v").read_bytes()
    x = rng.integers(-128, 128, (5, *convloom.plan(model, design=design).model.graph.inputs[0].shape), dtype=np.int8)
    np.save(tmp_path / "x.npy", x)
    summary = json_of("sim", model, "--design", design, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), run_micro(data, x)[0])

    text_of("verilog", model, "--design", design, "-o", design)
    programs = [convloom.Program.load(design / name) for name in ("example.program", "other.program")]
    assert {program.design_id for program in programs} == {summary["design_id"]}
    assert (design / "convloom_core.v").read_bytes() == verilog


def test_a_planted_fault_is_traced_to_its_layer_and_element(monkeypatch, tmp_path, design):
    """One weight of the middle layer differs in the Program, and one input of one sample meets that weight."""

    def network(weight):
        negation = -np.eye(6, dtype=np.int8)  # a layer that only copied would be left out
        weights = negation.copy()
        weights[4, 2] = -weight
        plain = {"ratio": 1, "bias": False, "zero_point": 0}
        net = Network(np.random.default_rng(0), (3, 4, 6), zero_point=0)
        for layer in (negation, weights, negation):
            net.conv(6, 1, weights=layer.reshape(6, 1, 1, 6), **plain)
        return net.to_bytes()

    faulty = convloom.plan(save(tmp_path / "faulty.tflite", network(3)), design=design).model.program
    monkeypatch.setattr(full_backend, "emit_program", lambda *_: faulty)
    x = np.zeros((4, 3, 4, 6), np.int8)
    x[3, 1, 2, 2] = 7
    np.save(tmp_path / "x.npy", x)
    model = save(tmp_path / "model.tflite", network(0))
    status, out, err = command("sim", model, "--design", design, "--input", tmp_path / "x.npy")
    assert status == 1 and "Every value" not in out
    assert "layer 1 CONV_2D, element [1, 2, 4] of sample 3: the hardware gives 21, and the model gives 0" in err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, ""),
        (MemoryError(), 1, "Error: Memory ran out. Give fewer samples or a smaller model.\n"),
        (OSError(errno.ENOSPC, "No space left"), 1, "Error: [Errno 28] No space left\n"),
    ],
)
def test_an_interruption_gives_no_traceback(error, status, message, monkeypatch):
    def interrupt(*_, **__):
        raise error

    monkeypatch.setattr(simulation, "compile_bench", interrupt)
    assert command("sim", *SMALL) == (status, "", f"Compiling the simulation\n{message}")


def working_in(folder):
    """The processes whose current folder is below it."""
    processes = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(folder):
                processes.append(link)
    return processes


@pytest.mark.heavy
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda ending: ending.name)
def test_a_stopped_command_leaves_no_process_and_no_file(ending, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((20_000, 8, 8), np.int8))
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    arguments = ["sim", *SMALL, "--input", "x.npy", "--output", "y.npy", "--report", "page.html"]
    if ending == signal.SIGTERM:
        arguments += ["--vcd", "wave.vcd"]
    with subprocess.Popen(
        ["env", f"TMPDIR={temporary}", sys.executable, "-m", "convloom", *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
    ) as child:
        assert any(line.startswith(b"Simulating") for line in child.stderr)
        child.send_signal(ending)
        assert b"Traceback" not in child.stderr.read()
    deadline = time.monotonic() + HUNG_SECONDS
    while working_in(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (child.returncode, working_in(tmp_path)) == (128 + ending, [])
    assert {path.name for path in tmp_path.rglob("*")} == {"x.npy", "temporary"}


def test_a_command_under_nohup_goes_on_after_a_hangup(monkeypatch):
    monkeypatch.setattr(render, "boards", lambda _: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert command("boards")[0] == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_terminal_is_shown_that_planning_is_under_way():
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        arguments = [sys.executable, "-m", "convloom", "plan", *SMALL, "--json"]
        environment = os.environ | {"TERM": "xterm"}
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment) as child:
            terminal.close()
            shown = b""
            with suppress(OSError):  # which is how a terminal ends
                while piece := screen.read(4096):
                    shown += piece
            assert b"Planning" in shown and child.stdout.read().startswith(b"{")
