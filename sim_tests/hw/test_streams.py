"""The blocks at the engine's three streams."""

import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convloom.hw.config import as_one_core
from convloom.hw.core import _SETTLE, Core
from convloom.hw.io.packer import Packer
from convloom.hw.io.unpacker import Unpacker
from convloom.hw.loader import Header, Loader, Target, loaded
from convloom.hw.ports import Status
from convloom.hw.table import table_of
from convloom.planner.ir import FeatureMap, InputPacking, Load, Store
from convloom.planner.mapping.operands import Operands, Region, read_walk, write_walk
from convloom.planner.mapping.ports import LINE, Packing, Unpacking
from support.blocks import memory, pulses, run_block, sender, transfers
from support.designs import small_engine

DESIGN_ID = 0xC0FFEE
ENGINES = as_one_core([small_engine(1, 4, 1, 1), small_engine(1, 4, 4, 2, lookup_depth=256)])
SETTINGS = 0b111


def beats_from(values):
    return np.pad(values.astype("i1").ravel(), (0, -values.size % 4)).view("<u4")


@pytest.mark.parametrize("stalled", [False, True])
@pytest.mark.parametrize(
    ("m", "cut"),
    [
        (4, InputPacking(1, 1, 4)),
        (4, InputPacking(7, 2, 4)),
        (16, InputPacking(37, 3, 16)),
        (16, InputPacking(15, 5, 3, before=3, padding=-128)),
        (8, InputPacking(9, 9, 1, before=6, padding=5)),
        (32, InputPacking(40, 4, 10, before=15, padding=127)),
    ],
    ids=str,
)
def test_packer_cuts_lines_into_words(m, cut, stalled, rng):
    config = small_engine(1, m, 1, 1)
    lines = 7
    packing = Packing(Load("input", FeatureMap("input", lines * cut.words, m), cut=cut), m)
    values = rng.integers(-128, 128, (lines, cut.length))
    padded = np.pad(values, ((0, 0), (cut.before, m)), constant_values=cut.padding)
    expected = padded[:, np.arange(cut.words)[:, None] * cut.step + np.arange(m)].reshape(-1, m)

    walk = write_walk(packing, Operands(target=Region(range(len(expected)), LINE)))
    cycles = 4 * packing.cycles + 30
    offers, pause = rng.random((2, cycles)) < ([[0.5], [0.3]] if stalled else [[1], [0]])
    job = {"walk": table_of(config).pack.fields(walk), "padding": cut.padding, "beats": packing.beats}
    drive = {"job": job, "start": pulses(0), "pause": pause, **sender("i", [*beats_from(values), 1, 2], offers)}
    watch = ["i.ready", "done", "o.valid", "o.payload.address", "o.payload.word"]
    record = run_block(Packer(config), cycles, drive, watch)

    moved = transfers(record, "o")
    assert_array_equal(record["o.payload.word"][moved], expected)
    assert_array_equal(record["o.payload.address"][moved], np.arange(len(expected)))
    assert_array_equal(np.flatnonzero(record["done"]), moved[-1:])
    assert len(transfers(record, "i")) == packing.beats
    assert not pause[moved - Packer.latency].any()
    if not stalled:
        first_word = -cut.before // 4 + m // 4 + 1
        assert moved[-1] - moved[0] == packing.cycles - first_word


@pytest.mark.parametrize("rate", [1, 0.15])
@pytest.mark.parametrize(("m", "pixels", "channels"), [(4, 1, 1), (4, 45, 4), (4, 23, 3), (16, 7, 37), (32, 9, 18)])
def test_unpacker_closes_the_gaps(m, pixels, channels, rate, rng):
    config = small_engine(1, m, 1, 1)
    source = FeatureMap("output", pixels, channels)
    unpacking = Unpacking(Store("output", source), m)
    read_latency = 1 + config.maps.latency
    words = rng.integers(-128, 128, (config.maps.depth, m), np.int8)
    expected = words[: source.words(m)].reshape(pixels, -1)[:, :channels].ravel()
    region = Region(range(source.words(m)), LINE.scaled(0, source.groups(m)))
    walk = read_walk(unpacking, Operands(sources=(region,)))

    cycles = round(1.5 * unpacking.cycles / rate) + 60
    drive = {"job": {"walk": table_of(config).unpack.fields(walk), "beats": unpacking.beats}}
    contents = [int.from_bytes(word.tobytes(), "little") for word in words]
    drive |= {
        "start": pulses(0),
        "word": memory("address", contents, read_latency),
        "o.ready": rng.random(cycles) < rate,
    }
    watch = ["address", "reading", "done", "o.valid", "o.payload.data", "o.payload.last"]
    record = run_block(Unpacker(config, read_latency), cycles, drive, watch)

    moved = transfers(record, "o")
    assert_array_equal(record["o.payload.data"][moved].astype("<u4").view("i1")[: expected.size], expected)
    assert record["o.payload.last"][moved].tolist() == [0] * (unpacking.beats - 1) + [1]
    (done,) = np.flatnonzero(record["done"])
    assert done > max(moved[-1], np.flatnonzero(record["reading"])[-1])
    if rate == 1:
        assert moved[-1] == Unpacker.latency(config, read_latency) + unpacking.cycles - 1


def program(rng):
    """Its beats, and the header and beats of each word."""
    places = []
    for engine, config in enumerate(ENGINES):
        places += [(engine, into, tiling) for into, tiling in loaded(config).items()]
    entries = []
    for index in rng.permutation(3 * len(places)):
        engine, into, tiling = places[index % len(places)]
        header = Header.const(
            {"engine": engine, "target": Target[into.name], "address": int(rng.integers(tiling.depth))}
        )
        entries.append([header.as_bits(), *rng.integers(0, 2**32, ENGINES[engine].port_beats(tiling)).tolist()])
    end = Header.const({"target": Target.END, "address": SETTINGS}).as_bits()
    body = np.array([DESIGN_ID, *np.concatenate(entries), end], "<u4")
    return np.append(body, zlib.crc32(body)), entries


def load(beats, offers):
    watch = ["i.ready", "status", "settings", "o.beat", "o.valid", "o.whole", "o.header"]
    return run_block(Loader(DESIGN_ID, ENGINES), len(offers), sender("i", beats, offers), watch)


@pytest.mark.parametrize("rate", [1, 0.5])
def test_loader_delivers_each_buffers_words(rate, rng):
    beats, entries = program(rng)
    record = load(beats, rng.random(3 * len(beats)) < rate)
    assert list(dict.fromkeys(map(Status, record["status"]))) == [Status.EMPTY, Status.LOADING, Status.READY]
    assert record["i.ready"].all()
    assert set(record["settings"][record["status"] == Status.READY.value]) == {SETTINGS}
    moved = transfers(record, "o")
    ends = np.flatnonzero(record["o.whole"])
    words = np.split(record["o.beat"][moved], np.searchsorted(moved, ends[:-1]) + 1)
    assert [[header, *word] for header, word in zip(record["o.header"][ends], words, strict=True)] == entries


@pytest.mark.parametrize(("beat", "status"), [(0, Status.FOREIGN), (2, Status.CORRUPT), (-1, Status.CORRUPT)])
def test_loader_refuses_and_ignores_what_follows(beat, status, rng):
    good, _ = program(rng)
    bad = good.copy()
    bad[beat] ^= 1 << 17
    record = load(np.concatenate([bad, good]), np.ones(2 * len(good) + 10, bool))
    assert Status(record["status"][-1]) is status
    assert Status.READY.value not in record["status"]
    assert len(transfers(record, "i")) == 2 * len(good)
    assert status is Status.CORRUPT or not record["o.whole"].any()


def test_no_damaged_header_and_no_truncated_program_is_accepted(rng):
    """A header with another target changes where the next one is looked for, and so where the Program seems to end."""
    good, _ = program(rng)
    end = len(good) - 2
    damaged = []
    for header in (1, end):
        for bit in range(Header["target"].offset, Header.size):
            beats = good.copy()
            beats[header] ^= np.uint32(1 << bit)
            damaged.append(beats)
    for beats in (*damaged, *(good[:length] for length in (2, end, end + 1))):
        assert Status.READY.value not in load(beats, np.ones(len(good) + 10, bool))["status"]


def test_a_core_lets_its_pipelines_run_empty_however_short_the_program():
    body = np.array([DESIGN_ID, Header.const({"target": Target.END}).as_bits()], "<u4")
    drive = sender("program", [*body, zlib.crc32(body)], np.ones(2 * _SETTLE, bool))
    record = run_block(Core(ENGINES[:1], DESIGN_ID), 2 * _SETTLE, drive, ["program.ready", "status", "i.ready"])
    assert Status(record["status"][_SETTLE // 2]) is Status.READY
    assert np.flatnonzero(record["i.ready"])[0] == _SETTLE + 1
