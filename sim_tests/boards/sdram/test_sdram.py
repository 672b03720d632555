import subprocess
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from amaranth.sim import Simulator

from convloom.boards.sdram.controller import SdramController
from convloom.boards.sdram.pins import Op
from convloom.model.errors import ConvloomError
from convloom.planner.target.sdram import FASTEST_MHZ, X16
from convloom.serial_link.driver import SerialLink
from convloom.sim.bench import Wiring
from support.boards.memory_core import MemoryCore, bursts, digests
from support.boards.sdram_bench import ABSENT, COLORLIGHT, KEY, compiled, run
from support.boards.virtual_board import virtual_board


def traffic(rng, count=600, sdram=X16, port_bytes=4):
    """Bursts that hit and miss rows in every bank, and that read what was just written."""
    starts = rng.integers(0, sdram.bytes // port_bytes // 128, 24) * 128
    commands = [command for start in starts for command in bursts(int(start), 128, 1)]
    while len(commands) < count:
        start = rng.choice(starts[: rng.choice([2, 24])])
        beats = int(rng.choice([1, 1, 2, 3, 5, 20, 128]))
        commands += bursts(int(start + rng.integers(129 - beats)), beats, int(rng.integers(2)))
    return np.reshape(commands, (-1, 50))


def check(samples, port_bytes=4, **options):
    outputs = run(samples, port_bytes=port_bytes, **options).outputs
    np.testing.assert_array_equal(np.ravel(outputs), digests(samples, port_bytes))


def test_the_start_up_waits_with_cke_low_and_then_with_cke_and_dqm_high():
    mhz = 10
    controller = SdramController(mhz, X16, port_bytes=4)
    pins = []

    async def watch(ctx):
        while not (control := ctx.get(controller.control)).unmasked:  # so DQM is high in all that is noted
            pins.append((control.awake, control.op))
            await ctx.tick()

    simulator = Simulator(controller)
    simulator.add_clock(1e-6 / mhz)
    simulator.add_testbench(watch)
    simulator.run()
    asleep, awake = [(levels, len(list(cycles)) / mhz) for levels, cycles in groupby(pins)][:2]
    assert asleep == ((0, Op.NOP), pytest.approx(201, abs=1))
    assert awake == ((1, Op.NOP), pytest.approx(201, abs=1))
    assert [op for _, op in pins if op != Op.NOP] == [Op.PRECHARGE, *8 * [Op.REFRESH]]


@pytest.mark.parametrize("stall_seed", [None, 1])
@pytest.mark.parametrize(
    ("engine_mhz", "memory_mhz"), [(FASTEST_MHZ, FASTEST_MHZ), (25, FASTEST_MHZ), (137, 100), (180, 25), (61, 25)]
)
def test_reads_see_all_earlier_writes(engine_mhz, memory_mhz, stall_seed, rng):
    check(traffic(rng, 5000), engine_mhz=engine_mhz, memory_mhz=memory_mhz, stall_seed=stall_seed)


@pytest.mark.parametrize("port_bytes", [4, 8])
@pytest.mark.parametrize(("engine_mhz", "delay_ns", "stall_seed"), [(100, 0, None), (25, 3.9, 1), (137, 7.8, 2)])
def test_a_wide_memory_with_two_banks(engine_mhz, delay_ns, stall_seed, port_bytes, rng):
    options = {"engine_mhz": engine_mhz, "stall_seed": stall_seed, "wiring": Wiring(delay_ns, stuck_address=ABSENT)}
    check(traffic(rng, 5000, COLORLIGHT, port_bytes), port_bytes, sdram=COLORLIGHT, **options)


@pytest.mark.parametrize(("port_bytes", "lowest_line"), [(4, 1), (8, 2)])  # a burst of two words never sets A0
@pytest.mark.parametrize(("data", "address"), [(1 << 31, 0), (0, None), (0, 1 << 7), (0, 1 << 8)])
def test_a_broken_line_of_a_wide_memory_is_reported(data, address, port_bytes, lowest_line, rng):
    wiring = Wiring(stuck_data=data, stuck_address=ABSENT | (lowest_line if address is None else address))
    with pytest.raises(ConvloomError, match="SDRAM failed its test"):
        run(traffic(rng, 50), sdram=COLORLIGHT, port_bytes=port_bytes, wiring=wiring)


@pytest.mark.parametrize("write", [0, 1])
@pytest.mark.parametrize(("sdram", "port_bytes"), [(X16, 4), (COLORLIGHT, 8)])
def test_long_runs_near_the_peak_rate(write, sdram, port_bytes):
    beats = 2**16
    result = run([list(bursts(0, beats, write))], engine_mhz=FASTEST_MHZ, sdram=sdram, port_bytes=port_bytes)
    assert 0.985 < 2 * beats / (result.finished[0] - result.started[0]) < 1


@pytest.mark.parametrize("delay_ns", [0, 0.5, 1.1, 1.6, 2.1, 2.7, 3.2, 3.9, 6.5, 14, 27])
def test_calibration_finds_the_data(delay_ns, rng):
    check(traffic(rng, 100), wiring=Wiring(delay_ns))


@pytest.mark.parametrize(
    "wiring",
    [Wiring(stuck_data=1 << 9), *(Wiring(stuck_address=1 << line) for line in (1, 3, 6, 9, 11, 12))],
    ids=str,
)
def test_a_broken_line_is_reported(wiring, rng):
    with pytest.raises(ConvloomError, match="SDRAM failed its test"):
        run(traffic(rng, 50), wiring=wiring)


def test_a_slower_clock_cures_a_slow_board(rng):
    with pytest.raises(ConvloomError, match="slower --memory-clock"):
        run(traffic(rng, 50), wiring=Wiring(delay_ns=60))
    check(traffic(rng, 50), memory_mhz=25, wiring=Wiring(delay_ns=60))


@pytest.mark.parametrize(("memory_mhz", "made_for", "rule"), [(50, 100, "tREFI"), (100, 25, "power-up")])
def test_the_wrong_clock_breaches_the_data_sheet(memory_mhz, made_for, rule, rng):
    with pytest.raises(ConvloomError, match=f"data sheet. {rule}"):
        run(traffic(rng), memory_mhz, made_for)


@pytest.mark.heavy
def test_cxxrtl_agrees(rng):
    samples = traffic(rng, 100)
    ours, theirs = (run(samples, engine_mhz=70, backend=backend) for backend in (None, "cxxrtl"))
    np.testing.assert_array_equal([np.ravel(ours.outputs), ours.finished], [np.ravel(theirs.outputs), theirs.finished])


@pytest.mark.heavy
@pytest.mark.parametrize(("engine_ps", "memory_ps"), [(7_500, 7_500), (40_000, 7_500), (5_555, 7_500)])
def test_a_reset_at_any_moment_leaves_the_memory_usable_and_intact(engine_ps, memory_ps):
    bench = compiled(FASTEST_MHZ, Path(__file__).with_name("reset_bench.cpp"))
    answers = subprocess.check_output([bench, str(engine_ps), str(memory_ps), "600"]).split()
    expected = digests([[*bursts(0, 128, 1), *bursts(0, 128, 0), *bursts(0, 128, 0)]])
    assert [int(answer) for answer in answers] == 600 * [expected[0]]


@pytest.mark.heavy
def test_the_driver_runs_a_board_and_hears_of_bad_memory(rng):
    samples = traffic(rng, 100).astype(np.uint32)
    program = np.array([samples.shape[1] - 1], np.uint32)
    with virtual_board(MemoryCore, KEY) as port, SerialLink(port) as link:
        for _ in range(2):
            link.load(program, design_id=0)
            np.testing.assert_array_equal(np.ravel(link.infer(samples, 1)), digests(samples))
    with (
        virtual_board(MemoryCore, KEY, wiring=Wiring(stuck_data=1)) as port,
        SerialLink(port) as link,
        pytest.raises(ConvloomError, match="slower --memory-clock"),
    ):
        link.load(program, design_id=0)
