"""A real core behind the real link, while the line, the board and the host all fail."""

import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import convloom
from convloom.boards.link.protocol import Report
from convloom.device import running
from convloom.device.flashing import flash_image
from convloom.serial_link import driver, session
from convloom.serial_link.driver import SerialLink
from convloom.serial_link.wire import encode_frame
from support.boards.flash_cases import BOARD, DESIGN, board, model, planned
from support.boards.virtual_port import OtherBitstream, in_process_port
from support.command_line import save
from support.networks.micro import run_micro


@pytest.fixture
def flash(tmp_path):
    return save(tmp_path / "flash", flash_image(planned(0).program, planned(0).design).contents(BOARD))


@pytest.mark.heavy
def test_a_thousand_inferences_are_right_or_are_refused_with_the_cause(flash, rng, monkeypatch):
    """Two models take turns, one stored and one sent, so an answer that was left from another run would be wrong."""
    monkeypatch.setattr("secrets.randbelow", lambda limit: int(rng.integers(limit)))
    sessions = []
    begin = session.Session.__init__

    def begin_and_record(self):
        sessions.append(self)
        begin(self)

    monkeypatch.setattr(session.Session, "__init__", begin_and_record)
    outcomes = Counter()
    right = 0

    for plug in range(2):
        faults = {"fault_rate": 1e-3, "outage_rate": 5e-5, "reset_after": 2_000, "reset_every": 9_000}
        with board(flash, seed=plug, unplug_after=-1 if plug else 12_000, **faults) as port:
            while right < 1000 and outcomes["unplugged"] == plug:
                assert outcomes.total() < 50
                number = outcomes.total() % 2
                x = rng.integers(-128, 128, (125, 2, 2, 2), np.int8)
                host_dies = 3 * outcomes["host died"] < outcomes["right"]
                life = count(rng.integers(100) if host_dies else -1, -1)  # reports of progress that are left

                def progress(stage, life=life):
                    if next(life) == 0:
                        raise KeyboardInterrupt

                try:
                    run = convloom.run(planned(number), port, x, progress=progress)
                except KeyboardInterrupt:
                    outcomes["host died"] += 1
                except convloom.ConvloomError as error:
                    causes = {"The board was reset": "reset", "Lost the board": "unplugged"}
                    (cause,) = (name for words, name in causes.items() if str(error).startswith(words))
                    outcomes[cause] += 1
                else:
                    np.testing.assert_array_equal(run.outputs, run_micro(model(number), x)[0])
                    assert run.from_flash == (number == 0)
                    outcomes["right"] += 1
                    right += len(x)
    losses = sum(begun.losses for begun in sessions)
    print(f"{right} right answers; runs: {dict(outcomes)}; beats were sent again {losses} times")
    assert outcomes.keys() == {"right", "host died", "reset", "unplugged"} and right == 1000 and losses > 5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, 130), pytest.param(signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.heavy)]
)
def test_a_run_that_is_stopped_writes_nothing_and_leaves_the_board_usable(ending, status, flash, rng, tmp_path):
    x = rng.integers(-128, 128, (10_000, 2, 2, 2), np.int8)
    np.save(tmp_path / "x.npy", x)
    save(tmp_path / "design.json", DESIGN.to_json().encode())
    arguments = [save(tmp_path / "m.tflite", model(1)), "--design", tmp_path, "--input", tmp_path / "x.npy"]
    before = set(tmp_path.iterdir())
    with board(flash, terminal=True) as port:
        arguments += ["--port", port, "--output", tmp_path / "y.npy"]
        with subprocess.Popen(
            [sys.executable, "-m", "convloom", "run", *arguments],
            stderr=subprocess.PIPE,
            text=True,
        ) as host:
            assert any(line.startswith("Running") for line in host.stderr)
            host.send_signal(ending)
            assert (host.wait(), host.stderr.read().strip()) == (status, "")
        np.testing.assert_array_equal(convloom.run(planned(0), port, x[:3]).outputs, run_micro(model(0), x[:3])[0])
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("reply", "symptom"),
    [
        (lambda got: b"", "does not answer"),
        (lambda got: got, "nothing that makes sense"),
        (lambda got: b"Hello, world!\r\n" * 30, "nothing that makes sense"),
        (lambda got: np.random.default_rng(len(got)).bytes(500), "nothing that makes sense"),
    ],
    ids=["silence", "echo", "text", "noise"],
)
def test_someone_elses_bitstream_is_reported(reply, symptom):
    with (
        in_process_port(OtherBitstream(reply)) as port,
        SerialLink(port) as link,
        pytest.raises(convloom.ConvloomError, match=f"{symptom}.*bitstream"),
    ):
        link.load(planned(0).model.program.beats, DESIGN.id)


def test_reports_for_an_earlier_host_with_the_same_number_are_ignored():
    host = session.Session()
    host.hear(encode_frame(Report.const({"session": host._id, "received": 90, "design_id": 1}), b"old!"))
    assert (host.design_id, host.output) == (None, b"")
    host.hear(encode_frame(Report.const({"session": host._id, "design_id": 1})))
    assert host.design_id == 1


@pytest.mark.heavy
def test_time_in_which_the_host_was_stopped_is_not_held_against_the_board(flash, monkeypatch):
    looks = count()
    with board(flash) as port, SerialLink(port) as link:
        clock = driver.time.monotonic
        monkeypatch.setattr(driver.time, "monotonic", lambda: clock() + 3600 * min(next(looks), 8))
        assert link.start_stored(flash_image(planned(0).program, planned(0).design), DESIGN.id)
        link.load(planned(1).model.program.beats, DESIGN.id)
        assert link.counters(2).shape == (2,)


def test_a_model_that_computes_for_minutes_is_waited_for(monkeypatch):
    def stop(port, baud, *, timeout, **_):
        raise StopIteration(timeout)

    monkeypatch.setattr(running, "SerialLink", stop)
    cycles = planned(0).model.predicted_cycles
    with pytest.raises(StopIteration) as stopped:
        convloom.run(planned(0).with_design(replace(DESIGN, clock_mhz=cycles / 300e6), None), "port")
    assert stopped.value.value > 300
