"""The small blocks that the engine's units are made of."""

import numpy as np
import pytest
from amaranth import Fragment
from amaranth.sim import Simulator
from numpy.testing import assert_array_equal

from convloom.hw.counters import Counters
from convloom.hw.lib.address_generator import AddressGenerator, Nest, Walk
from convloom.hw.lib.buffer import Buffer, Tiling
from convloom.hw.lib.countdown import Countdown
from convloom.hw.lib.skid import Skid
from support.blocks import late, loop_indices, pulses, run_block, sender, transfers, walked


@pytest.mark.parametrize("rate", [1, 0.5])
@pytest.mark.parametrize("counts", [(1,), (7,), (1, 1, 1), (3, 1, 2), (2, 8, 1), (2, 1, 3, 2, 2)], ids=str)
def test_address_generator_walks_its_loops_twice(counts, rate, rng):
    loops = [f"loop{index}" for index in range(len(counts))]
    nest = Nest(dict.fromkeys(loops, 3), {"every": (7, tuple(loops)), "inner": (4, (loops[-1],))})
    steps = {}
    for name, (_, moving) in nest.values.items():
        steps[name] = {term: int(rng.integers(-50, 50)) for term in ("start", *moving)}
    walk = Walk(dict(zip(loops, counts, strict=True)), steps)
    half = 3 * len(walk) + 30
    advance = rng.random(2 * half) < rate
    drive = {"walk": nest.fields(walk), "start": pulses(0, half), "advance": advance}
    watch = ["o.valid", "o.payload.every", "o.payload.inner", *(f"o.payload.last.{loop}" for loop in loops)]
    record = run_block(AddressGenerator(nest), 2 * half, drive, watch)

    moved = transfers(record, "o")
    asked = [start + np.flatnonzero(advance[start:])[: len(walk)] for start in (1, half + 1)]
    assert_array_equal(moved, np.concatenate(asked) + nest.latency)
    for name, (bits, _) in nest.values.items():
        assert_array_equal(record[f"o.payload.{name}"][moved], np.tile(walked(nest, walk, name) % 2**bits, 2))
        assert_array_equal(nest.trace(walk, name, np.arange(len(walk))), walked(nest, walk, name))
    for loop, index in loop_indices(nest, walk).items():
        assert_array_equal(record[f"o.payload.last.{loop}"][moved], np.tile(index == walk.counts[loop] - 1, 2))


@pytest.mark.parametrize(("size", "first"), [(72, 0), (72, 71), (100, 61), (900, 870)])
def test_address_generator_goes_round_a_rolling_buffer(size, first):
    counts = {"group": 3, "line": 4, "tile": 2, "x": 3}
    steps = {"group": 1, "line": 18, "tile": 9, "x": 3}
    nest = Nest(dict.fromkeys(counts, 2), {"address": (10, tuple(counts))}, ("address",))
    walk = Walk(counts, {"address": steps | {"start": first - size, "beginning": 124, "end": 124 + size}})
    drive = {"walk": nest.fields(walk), "start": pulses(0), "advance": 1}
    record = run_block(AddressGenerator(nest), len(walk) + 20, drive, ["o.valid", "o.payload.address"])

    expected = 124 + (first + sum(steps[loop] * index for loop, index in loop_indices(nest, walk).items())) % size
    moved = transfers(record, "o")
    assert_array_equal(moved, 1 + nest.latency + np.arange(len(walk)))
    assert_array_equal(record["o.payload.address"][moved], expected)
    assert_array_equal(nest.trace(walk, "address", np.arange(len(walk))), expected)


@pytest.mark.parametrize(
    "tiling",
    [Tiling(5, 8, 9, 8), Tiling(20, 24, 9, 8), Tiling(8, 20, 4, 4), Tiling(7, 36, 4, 2), Tiling.of_luts(20, 9)],
    ids=repr,
)
def test_buffer_reads_see_all_earlier_writes(tiling, rng):
    cycles = 300
    write = rng.random(cycles) < 0.7
    values = rng.integers(1, 2**tiling.width, cycles)
    targets, sources = rng.integers(0, tiling.depth, (2, cycles))
    sources[1::3] = targets[::3]
    drive = {"write": write, "write_address": targets, "write_data": late(values, tiling.lead), "read_address": sources}
    drive["read"] = reading = rng.random(cycles) < 0.6
    read = run_block(Buffer(tiling), cycles + tiling.latency, drive, ["read_data"])["read_data"][tiling.latency :]

    words = np.zeros(tiling.depth, int)
    for cycle in range(cycles):
        if reading[cycle] and not (write[cycle] and targets[cycle] == sources[cycle]):
            assert read[cycle] == words[sources[cycle]]
        if write[cycle]:
            words[targets[cycle]] = values[cycle]


class WatchedRams:
    """A platform that shows the enables of the block RAMs."""

    def __init__(self):
        self.rams = []

    def get_ram(self, ram):
        self.rams.append(ram)
        return ram.elaborate(None)


def test_buffer_enables_only_the_bank_that_it_reads(rng):
    tiling = Tiling(20, 24, 9, 8)
    platform = WatchedRams()
    cycles = 200
    buffer = Buffer(tiling)
    reading = rng.random(cycles) < 0.3
    sources = rng.integers(0, tiling.depth, cycles)
    enables = []

    async def bench(context):
        for read, source in zip(reading.tolist(), sources.tolist(), strict=True):
            context.set(buffer.read, read)
            context.set(buffer.read_address, source)
            enables.append([context.get(ram.read) for ram in platform.rams])
            await context.tick()

    simulator = Simulator(Fragment.get(buffer, platform))
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()

    for index, enabled in enumerate(np.transpose(enables)):
        wanted = reading & (sources // tiling.block_depth == index % tiling.banks)
        first = np.roll(wanted, tiling.lead)
        assert_array_equal(enabled[tiling.lead + 1 :], (first | np.roll(first, 1))[tiling.lead + 1 :])


def test_tiling_takes_the_fewest_blocks():
    shapes = ((36, 512), (18, 1024), (9, 2048))
    assert Tiling.smallest(128, 1500, shapes) == Tiling(128, 1536, 36, 512)
    assert Tiling.smallest(36, 2000, shapes) == Tiling(36, 2048, 9, 2048)


@pytest.mark.parametrize(("offered", "taken"), [(1, 1), (1, 0.5), (0.5, 1), (0.6, 0.6)])
def test_skid_passes_a_stream(offered, taken, rng):
    payloads = rng.integers(0, 256, 50)
    cycles = 200
    drive = {**sender("i", payloads, rng.random(cycles) < offered), "o.ready": rng.random(cycles) < taken}
    record = run_block(Skid(8), cycles, drive, ["i.ready", "o.valid", "o.payload"])
    moved = transfers(record, "o")
    assert_array_equal(record["o.payload"][moved], payloads)
    if taken == 1:
        assert_array_equal(moved, np.flatnonzero(record["i.valid"]) + Skid.latency)
    if offered == 1:
        assert_array_equal(moved, Skid.latency + np.flatnonzero(record["o.ready"][Skid.latency :])[: len(payloads)])


@pytest.mark.parametrize("count", [1, 2, 3, 15])
def test_countdown_is_open_for_its_count(count, rng):
    drive = {"count": count, "start": pulses(0, 60), "step": rng.random(120) < 0.6}
    record = run_block(Countdown(4), 120, drive, ["open", "last"])
    assert record["open"][1]
    assert record["last"][record["open"] & record["step"] == 1].tolist() == ([0] * (count - 1) + [1]) * 2


@pytest.mark.parametrize("dropped", [None, 2])
def test_counters_count_each_row_that_is_kept(dropped, rng):
    block = Counters(Tiling(32, 8, 36, 8))
    ends = [9, 12, 50, 90]
    rows = [2, 0, 3, 1]
    cycle, read = rng.random((2, 100)) < [[0.8], [0.4]]
    # A row's reads are stored a cycle after its cycles, and none falls on the edge in a real engine.
    read[ends] = False
    drive = {"cycle": cycle, "read": read, "finish": pulses(*ends), "index": late(range(8), 110)}
    drive["row"] = np.repeat(rows, np.diff([-2, *ends]))
    drive["keep"] = drive["row"] != dropped
    values = run_block(block, 118 + block.latency, drive, ["value"])["value"][-8:].reshape(4, 2)
    expected = np.add.reduceat(np.stack([cycle, read], 1).astype(int), [0, *ends])[:-1]
    assert_array_equal(values[rows], expected * np.not_equal(rows, dropped)[:, None])
