"""The blocks between the engine's buffers and the memory port."""

import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convloom.hw.datapath.partial_sums import PartialSums
from convloom.hw.io.bursts import Bursts
from convloom.hw.io.dma import Dma
from convloom.hw.io.map_buffer import MapBuffer
from convloom.hw.lib.address_generator import Walk
from convloom.hw.loader import BLOCK_BEATS, Header, Loader, Target
from convloom.hw.memory_port import MAX_BURST
from convloom.hw.ports import Status
from convloom.hw.table import Into, buffers, table_of
from support.blocks import late, memory, pulses, run_block, sender, transfers
from support.designs import small_engine

NARROW = small_engine(1, 4, 1, 1, off_chip=True, lookup_depth=256)
WIDE = small_engine(1, 16, 2, 2, off_chip=True, lookup_depth=256, port_bytes=8)
CONFIGS = {"narrow": NARROW, "wide": WIDE}
on_every_engine = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
READ_LATENCY = 5
WRITE_PORT = ["memory.write.valid", "memory.write.payload"]


def move(config, start, run, groups=(1, 0), lines=(1, 0), **fields):
    steps = {"start": start, "group": groups[1], "line": lines[1]}
    walk = Walk({"group": groups[0], "line": lines[0]}, {"address": steps})
    return {"walk": table_of(config).runs.fields(walk), "run": run - 1, **fields}


def command_ports(name):
    return [f"{name}.valid", *(f"{name}.payload.{field}" for field in ("address", "limit", "write"))]


def commanded(record, name, write):
    """The address of each beat that the stream's bursts ask for."""
    moved = transfers(record, name)
    addresses, limits, writes = (record[port][moved] for port in command_ports(name)[1:])
    assert (writes == write).all()
    assert_array_equal(addresses // MAX_BURST, (addresses + limits) // MAX_BURST)
    return np.concatenate([address + np.arange(limit + 1) for address, limit in zip(addresses, limits, strict=True)])


def random_beats(config, shape, rng):
    return rng.integers(0, 256**config.port_bytes, shape, f"<u{config.port_bytes}")


def joined(beats):
    return int.from_bytes(beats.tobytes(), "little")


@pytest.mark.parametrize("rate", [1, 0.3])
@pytest.mark.parametrize(("start", "run"), [(0, 1), (127, 2), (128, 128), (100, 28), (2**23 + 5, 400)])
def test_bursts_cover_each_run_twice(start, run, rate, rng):
    half = 400
    job = move(WIDE, start, run, (2, 5000), (3, 513), write=run % 2)
    drive = {"job": job, "start": pulses(0, half), "o.ready": rng.random(2 * half) < rate}
    record = run_block(Bursts(WIDE), 2 * half, drive, ["done", *command_ports("o")])

    starts = start + (np.arange(2)[:, None] * 5000 + np.arange(3) * 513).ravel()
    assert_array_equal(commanded(record, "o", run % 2), np.tile((starts[:, None] + np.arange(run)).ravel(), 2))
    moved = transfers(record, "o").reshape(2, -1)
    assert moved.shape[1] == ((starts + run - 1) // MAX_BURST - starts // MAX_BURST + 1).sum()
    assert_array_equal(np.flatnonzero(record["done"]), moved[:, -1] + 2)
    if rate == run == 1:
        assert (np.diff(moved) == Bursts.period(WIDE)).all()


@on_every_engine
@pytest.mark.parametrize("stalled", [False, True])
@pytest.mark.parametrize("into", buffers(NARROW))
def test_dma_fills_a_buffer(config, into, stalled, rng):
    name = into.name.lower()
    words = 12
    address = 37
    tiling = getattr(config, name)
    beats = random_beats(config, (words, config.port_beats(tiling)), rng)
    cycles = 3 * beats.size + 60
    first = Dma.first_command(config, write=False)
    offers, pause = rng.random((2, cycles)) < ([[0.6], [0.3]] if stalled else [[1], [0]])
    drive = {"job": move(config, 120, beats.size, into=into, address=address, words=words), "start": pulses(0)}
    drive |= {"pause": pause, "memory.command.ready": 1, **sender("memory.read", beats.ravel(), late(offers, first))}
    watch = ["done", "steal", "memory.read.ready", *command_ports("memory.command"), f"{name}.address", f"{name}.data"]
    writes = [f"{buffer.name.lower()}.write" for buffer in buffers(config)]
    record = run_block(Dma(config, READ_LATENCY), cycles, drive, watch + writes)

    assert_array_equal(commanded(record, "memory.command", write=0), 120 + np.arange(beats.size))
    times = np.flatnonzero(record[f"{name}.write"])
    assert_array_equal(record[f"{name}.address"][times], address + np.arange(words))
    lead = 0 if into is Into.MAPS else tiling.lead
    assert record[f"{name}.data"][times + lead].tolist() == [joined(word) % 2**tiling.width for word in beats]
    assert sum(record[write].sum() for write in writes) == words
    assert not record["steal"].any()
    assert_array_equal(np.flatnonzero(record["done"]), times[-1:] + lead - Dma.latency + Dma.last_beat)
    assert into is not Into.MAPS or not pause[times - Dma.latency].any()
    assert stalled or (np.diff(times) == config.port_beats(tiling)).all()


@on_every_engine
@pytest.mark.parametrize("rate", [1, 0.1])
def test_dma_sends_a_map(config, rate, rng):
    words = 45
    address = 200
    size = config.port_beats(config.maps)
    contents = random_beats(config, (config.maps.depth, size), rng)
    cycles = round(1.5 * words * max(size / rate, 2)) + 60
    job = move(config, 120, words * size, into=Into.MAPS, write=1, address=address, words=words)
    drive = {"job": job, "start": pulses(0), "word": memory("address", list(map(joined, contents)), READ_LATENCY)}
    drive |= {"memory.command.ready": 1, "memory.write.ready": rng.random(cycles) < rate}
    watch = ["done", "steal", "reading", "address", "maps.write", *WRITE_PORT, *command_ports("memory.command")]
    record = run_block(Dma(config, READ_LATENCY), cycles, drive, watch)

    assert_array_equal(commanded(record, "memory.command", write=1), 120 + np.arange(words * size))
    moved = transfers(record, "memory.write")
    steals = np.flatnonzero(record["steal"])
    assert_array_equal(record["memory.write.payload"][moved], contents[address : address + words].ravel())
    assert_array_equal(np.flatnonzero(record["reading"]), steals + 1 + table_of(config).read.latency)
    assert np.argmax(record["reading"]) == Dma.first_read(config)
    assert np.diff(steals).min() == Dma.word_period and not record["maps.write"].any()
    (done,) = np.flatnonzero(record["done"])
    assert done > moved[-3]  # the port's register may still hold two beats
    assert rate < 1 or (np.diff(moved[::size]) == max(size, Dma.word_period)).all()


@on_every_engine
def test_partial_sums_replace_the_next_jobs_biases(config, rng):
    """Four jobs, of which the second and the third resume."""
    length = 200
    lanes = config.shape.q
    latency = PartialSums.latency(config)
    count = config.partial_sums.depth
    starts = length * np.arange(4)
    steps = np.array([start + np.sort(rng.choice(np.arange(1, length - 20), count, replace=False)) for start in starts])
    biases, totals = rng.integers(0, 2**32, (2, 4 * length, lanes))
    resume = rng.integers(0, 2, 4 * length)  # it counts only with a step
    resume[steps] = [[0], [1], [1], [0]]
    drive = {"start": pulses(*starts), "step": pulses(*steps.ravel()), "resume": resume, "totals": totals}
    drive["scales"] = [[{"bias": bias} for bias in row] for row in biases.tolist()]
    ports = [f"biased.{lane}.bias" for lane in range(lanes)]
    record = run_block(PartialSums(config), 4 * length, drive, ports)
    biased = np.transpose([record[port] for port in ports])[steps + latency]

    assert_array_equal(biased[[0, 3]], biases[steps[[0, 3]] + latency - 1])
    assert_array_equal(biased[1:3], totals[steps[:2] + latency + 1])


def test_map_buffer_serves_whichever_unit_asks(rng):
    cycles = 300
    latency = 1 + NARROW.maps.latency
    block = MapBuffer(NARROW, writers=3, readers=2)
    writer = rng.integers(0, 4, cycles)  # 3 is none
    reader = rng.integers(0, 3, cycles)  # 2 is the datapath's
    targets, sources = rng.integers(0, 8, (2, 3, cycles))
    values = rng.integers(-128, 128, (3, cycles, 4), np.int8)
    drive = {"read": 1, "address": sources[2]}
    for index in range(3):
        drive |= {f"writes.{index}.valid": writer == index, f"writes.{index}.payload.address": targets[index]}
        drive |= {f"writes.{index}.payload.word": values[index]}
    for index in range(2):
        drive |= {f"reads.{index}.valid": reader == index, f"reads.{index}.payload": sources[index]}
    record = run_block(block, cycles + latency, drive, ["word", "written.valid"])

    assert_array_equal(transfers(record, "written"), np.flatnonzero(writer < 3) + 1)
    words = np.zeros((8, 4), np.int8)
    for cycle, (who, source) in enumerate(zip(writer, sources[reader, np.arange(cycles)], strict=True)):
        if who == 3 or targets[who, cycle] != source:
            assert record["word"][cycle + latency] == words[source].view("<u4")[0]
        if who < 3:
            words[targets[who, cycle]] = values[who, cycle]


@on_every_engine
@pytest.mark.parametrize("rate", [1, 0.2])
def test_loader_writes_blocks_to_memory_before_it_is_ready(config, rate, rng):
    """The last header's address is off a block's edge, as if damaged. Its burst must not cross one."""
    design_id = 0xC0FFEE
    addresses = BLOCK_BEATS * np.array([5, 2, 2**17])
    blocks = random_beats(config, (len(addresses), BLOCK_BEATS), rng)
    table, block, end = (Header.const({"target": to}).as_bits() for to in (Target.TABLE, Target.MEMORY, Target.END))
    entries = np.hstack([block + addresses[:, None], blocks.view("<u4")])
    entries[-1, 0] += BLOCK_BEATS - 1
    body = np.array([design_id, *entries[0], table + 3, 77, *entries[1:].ravel(), end], "<u4")
    cycles = round(1.3 * len(body) / rate)
    drive = sender("i", [*body, zlib.crc32(body)], np.ones(cycles, bool))
    drive |= {f"memory.{name}.ready": rng.random(cycles) < rate for name in ("command", "write")}
    watch = ["i.ready", "status", "o.whole", "o.header", *WRITE_PORT, *command_ports("memory.command")]
    record = run_block(Loader(design_id, [config]), cycles, drive, watch)

    moved = transfers(record, "memory.write")
    assert_array_equal(commanded(record, "memory.command", 1), (addresses[:, None] + np.arange(BLOCK_BEATS)).ravel())
    assert_array_equal(record["memory.write.payload"][moved], blocks.ravel())
    assert record["o.header"][record["o.whole"] == 1].tolist() == [*entries[:1, 0], table + 3, *entries[1:, 0]]
    assert np.flatnonzero(record["status"] == Status.READY.value)[0] > moved[-1]
    assert record["i.ready"][1:].all() == (rate == 1)
