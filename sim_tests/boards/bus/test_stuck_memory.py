"""A memory that stops answering is reported, and a master that stops asking is not."""

import numpy as np
import pytest

from convloom.boards.bus.wishbone import WishboneMaster
from convloom.hw.io.arbiter import Arbiter
from convloom.hw.io.watchdog import Watchdog
from convloom.hw.ports import Status
from support.blocks import late, pulses, run_block, sender
from support.boards.bus_cases import OFF_CHIP, planned

PATIENCE = 16
LONG = 4 * PATIENCE


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(Watchdog, "patience", PATIENCE)


@pytest.mark.parametrize("cycles", [PATIENCE, PATIENCE + 1, LONG])
@pytest.mark.parametrize("ending", ["served", "no longer owed"])
def test_the_watchdog_counts_one_wait_at_a_time(cycles, ending):
    waits = np.tile([1] * cycles + [0], 2)
    drive = {"owed": 1, "served": 1 - waits} if ending == "served" else {"owed": waits}
    stuck = run_block(Watchdog(), len(waits) + Watchdog.latency, drive, ["stuck"])["stuck"]
    overdue = [cycle >= PATIENCE for cycle in range(cycles)]
    assert stuck.tolist() == late(2 * [*overdue, 0], Watchdog.latency)


@pytest.mark.parametrize(
    ("port", "write", "blamed"),
    [
        ("memory.command.ready", 0, True),
        ("memory.write.ready", 1, True),
        ("memory.read.valid", 0, True),
        ("masters.0.write.valid", 1, False),
        ("masters.0.read.ready", 0, False),
    ],
)
def test_the_arbiter_blames_the_memory_for_its_own_stalls_only(port, write, blamed):
    """The burst outlasts the patience too, and `port` holds it up for the first LONG cycles."""
    drive = {"masters.0.command.valid": pulses(2), "masters.0.command.payload": {"limit": LONG, "write": write}}
    drive |= dict.fromkeys(["memory.command.ready", "memory.write.ready", "memory.read.valid"], 1)
    drive |= dict.fromkeys(["masters.0.write.valid", "masters.0.read.ready"], 1) | {port: late([1] * 2 * LONG, LONG)}
    stuck = run_block(Arbiter(1, port_bytes=4), 3 * LONG, drive, ["stuck"])["stuck"]
    assert stuck[LONG] == stuck.any() == blamed
    assert not stuck[:PATIENCE].any() and not stuck[LONG + 8 :].any()


def test_a_wishbone_master_is_stuck_until_its_reply():
    drive = {"port.bursts.command.valid": pulses(0), "port.bursts.command.payload": {"limit": LONG}}
    drive |= {"port.bursts.read.ready": 1, "bus.ack": late([1] * 2 * LONG, LONG)}
    stuck = run_block(WishboneMaster(port_bytes=4), 3 * LONG, drive, ["port.stuck"])["port.stuck"]
    assert np.flatnonzero(stuck).tolist() == [cycle + Watchdog.latency for cycle in range(2 + PATIENCE, LONG)]


def test_a_core_reports_its_memory_and_goes_on_with_it():
    plan = planned(OFF_CHIP, "conv.tflite")
    beats = plan.model.program.beats
    stall = len(beats)
    cycles = 2 * len(beats) + 40
    drive = sender("program", beats, np.ones(cycles, bool))
    drive |= {"memory.command.ready": late([1] * cycles, stall), "memory.write.ready": 1}
    status = run_block(plan.core(), cycles, drive, ["program.ready", "status"])["status"]
    changes = status[np.flatnonzero(np.diff(status)) + 1]
    assert list(map(Status, changes)) == [Status.LOADING, Status.BAD_MEMORY, Status.LOADING, Status.READY]
