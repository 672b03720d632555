"""The blocks that feed the MAC array, and those that take its results away."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convloom.hw.datapath.drain import Drain
from convloom.hw.datapath.reader import OVERSHOOT, Reader
from convloom.hw.datapath.reuse_buffer import ReuseBuffer
from convloom.hw.datapath.stepper import Stepper
from convloom.hw.datapath.write_back import WriteBack
from convloom.hw.io.packer import Packer
from convloom.hw.lib.address_generator import Walk
from convloom.hw.table import table_of
from support.blocks import late, loop_indices, memory, pulses, run_block, scheduled, transfers, walked
from support.designs import small_engine

CONFIGS = {str(shape): small_engine(*shape) for shape in [(1, 4, 1, 1), (2, 8, 8, 8), (4, 8, 2, 4)]}
pytestmark = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@pytest.mark.parametrize("stalled", [False, True])
@pytest.mark.parametrize("pool", [False, True])
def test_reader_pads_pools_and_stays_within_its_room(config, pool, stalled, rng):
    nest = table_of(config).read
    height = 3
    width = 5
    read_ahead = 6
    read_latency = 1 + config.maps.latency
    steps = {"start": 20 - width - 1, "strip": width, "tile": 2, "y0": width, "x0": 1, "input": width * height}
    xs = {"start": -1, "tile": 2, "x0": 1}
    ys = {"start": -1, "strip": 1, "y0": 1}
    walk = Walk({"strip": 4, "tile": 3, "input": 2, "x0": 3, "y0": 2}, {"address": steps, "x": xs, "y": ys})
    words = rng.integers(-128, 128, (config.maps.depth, config.shape.m))
    x, y, address = (walked(nest, walk, name) for name in ("x", "y", "address"))
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    run = 6 if pool else 1
    expected = np.where(inside[:, None], words[address], -7).reshape(-1, run, config.shape.m).max(axis=1)

    cycles = (5 if stalled else 2) * len(walk)
    position = np.maximum(0, np.arange(cycles) // 100 - 1) * len(expected) // 4 if stalled else np.arange(cycles) // run
    job = {"walk": nest.fields(walk), "width": width, "height": height, "padding": -7, "pool": pool}
    job["read_ahead"] = read_ahead
    drive = {"job": job, "start": pulses(0), "position": position, "word": memory("address", words, read_latency)}
    record = run_block(Reader(config, read_latency), cycles, drive, ["address", "did_read", "o.valid", "o.payload"])

    moved = transfers(record, "o")
    assert_array_equal(record["o.payload"][moved], expected)
    assert record["did_read"].sum() == inside.sum()
    assert (np.cumsum(record["o.valid"]) - position).max() <= read_ahead + OVERSHOOT
    if not stalled:
        assert_array_equal(moved, Reader.latency(config, read_latency) + np.arange(run - 1, len(walk), run))


def test_reuse_buffer_gives_each_pixel_its_tap(config, rng):
    shape = config.shape
    cycles = 250
    latency = ReuseBuffer.latency(config)
    words = rng.integers(-128, 128, (cycles, shape.m))
    valid = late(rng.random(cycles - 1) < 0.8, 1)
    taps = rng.integers(0, 20, shape.pixels)
    newest = np.cumsum([0, *valid[:-1]]) - 1
    # The stepper acts on `newest` a cycle late.
    position = np.roll(newest, Stepper.latency) - rng.integers(0, 2, cycles) * 9
    step = (position >= 20) & (np.arange(cycles) > 0) & (rng.random(cycles) < 0.8)
    load = (np.cumsum(step) - 1) % (shape.m // shape.c) == 0
    drive = {"start": pulses(0), "taps": tuple(taps.tolist()), "i.valid": valid, "i.payload": words}
    drive |= {"position": position, "step": step, "load": load}
    record = run_block(ReuseBuffer(config), cycles + latency, drive, ["newest", "pixels"])

    assert_array_equal(record["newest"][1:cycles], newest[1:] % 2**config.position_bits)
    for cycle in np.flatnonzero(step):
        if load[cycle]:
            held = words[np.flatnonzero(valid)[position[cycle] - taps]]
        assert_array_equal(record["pixels"][cycle + latency, :, : held.shape[1]], held)
        held = held[:, shape.c :]


def chunks_of_words(counts):
    """For words of these counts of chunks: each chunk's word, its index in that, and whether it is the last there."""
    word = np.arange(len(counts)).repeat(counts)
    index = np.concatenate([np.arange(count) for count in counts])
    return word, index, index == np.array(counts)[word] - 1


@pytest.mark.parametrize("rate", [1, 0.2])
@pytest.mark.parametrize(
    ("slices", "last_slices", "depthwise"), [(1, 1, False), (3, 1, False), (4, 2, False), (3, 3, True)]
)
def test_stepper_waits_for_words_and_for_the_drain(config, slices, last_slices, depthwise, rate, rng):
    """The last group of inputs has fewer slices, and the last group of results has one chunk."""
    shape = config.shape
    nest = table_of(config).step
    cycles = 420
    chunks = shape.m // shape.q
    position = {"start": 2, "group": 16, "tile": 4, "input": 2, "kx": 1}
    weights = {"start": 5, "kx": 3, "input": 9}
    walk = Walk({"group": 2, "tile": 4, "input": 2, "kx": 2}, {"position": position, "weights": weights})
    newest = np.minimum(np.cumsum(rng.random(cycles) < rate) - 1, 40)
    job = {"walk": nest.fields(walk), "depthwise": depthwise, "narrow": 1}
    for name, count in {"slices": slices, "last_slices": last_slices}.items():
        job[name] = {"limit": count - 1, "repeats": count > 1}
    for name, count in {"drain": chunks, "last_drain": 1}.items():
        job[name] = {"period": shape.pixels * count, "last_chunk": count - 1}
    watch = ["step.valid", "step.last", "position", "weights", "load"]
    watch += ["chunk.valid", "chunk.payload.index", "chunk.payload.word_ends"]
    record = run_block(Stepper(config), cycles, {"job": job, "start": pulses(0), "newest": newest}, watch)

    moved = transfers(record, "step")
    index = loop_indices(nest, walk)
    tap, its_slice, is_last_slice = chunks_of_words(np.where(index["input"], last_slices, slices))
    last = ((index["kx"] == 1) & (index["input"] == 1))[tap] & is_last_slice
    positions = walked(nest, walk, "position")[tap]
    lanes = 1 if depthwise else shape.weight_lanes
    assert_array_equal(record["position"][moved], positions)
    assert_array_equal(record["weights"][moved], walked(nest, walk, "weights")[tap] + lanes * its_slice)
    assert_array_equal(record["load"][moved], (its_slice == 0) | depthwise)
    assert_array_equal(np.flatnonzero(record["step.last"]), moved[last])

    tile_chunks = np.where(index["group"][tap][last], 1, chunks)
    periods = shape.pixels * tile_chunks
    draining = np.concatenate([start + np.arange(period) for start, period in zip(moved[last], periods, strict=True)])
    _, chunk, word_ends = chunks_of_words(tile_chunks.repeat(shape.pixels))
    assert_array_equal(transfers(record, "chunk"), draining)
    assert_array_equal(record["chunk.payload.index"][draining], chunk)
    assert_array_equal(np.flatnonzero(record["chunk.payload.word_ends"]), draining[word_ends])

    arrived = np.searchsorted(newest, positions) + Stepper.latency
    drained = np.zeros_like(moved)
    drained[np.flatnonzero(last)[1:]] = (moved[last] + periods)[:-1]
    assert moved[0] >= arrived[0]
    assert_array_equal(moved[1:], np.maximum(moved[:-1] + 1, np.maximum(arrived, drained)[1:]))


@pytest.mark.parametrize("pool", [False, True])
def test_drain_names_each_sum(config, pool, rng):
    shape = config.shape
    nest = table_of(config).drain
    columns = min(2, shape.x) if pool else shape.x
    counts = {"group": 2, "strip": 2, "tile": 2, "pair": shape.x // columns, "column": columns, "row": 2}
    address = {"start": 3, "group": 100, "strip": 40, "tile": 9, "pair": 4, "column": 1, "row": 20}
    walk = Walk(counts, {"address": address, "scales": {"group": 8}})
    past_tile, past_strip = rng.integers(1, 2**shape.pixels, 2).tolist()
    job = {
        "walk": nest.fields(walk),
        "pool": pool,
        "past_tile": past_tile,
        "past_strip": past_strip,
        "by_channel": pool,
    }

    word, chunk, word_ends = chunks_of_words(rng.integers(1, shape.m // shape.q + 1, len(walk)))
    times = np.cumsum(rng.geometric(0.8, len(word)))
    cycles = times[-1] + Drain.latency(config) + 2
    index = {loop: indices[word] for loop, indices in loop_indices(nest, walk).items()}
    pixel = (index["pair"] * columns + index["column"]) * 2 + index["row"]
    run = 2 * columns if pool else 1
    expected = {
        "scales": walked(nest, walk, "scales")[word] + chunk * pool,
        "o.payload.address": walked(nest, walk, "address")[word],
        "o.payload.chunk": chunk,
        "o.payload.word_last": word_ends,
        "o.payload.pool.first": pixel % run == 0,
        "o.payload.pool.last": pixel % run == run - 1,
        "o.payload.pool.skip": (past_tile * index["tile"] | past_strip * index["strip"]) >> pixel & 1,
    }
    drive = {"job": job, "start": pulses(0), "chunk.valid": scheduled(1, times, cycles)}
    drive["chunk.payload.index"] = scheduled(chunk, times, cycles)
    drive["chunk.payload.word_ends"] = scheduled(word_ends, times, cycles)
    record = run_block(Drain(config), cycles, drive, ["o.valid", "done", *expected])
    moved = transfers(record, "o")
    assert_array_equal(moved, times + Drain.latency(config))
    assert_array_equal(np.flatnonzero(record["done"]), moved[-1:])
    for port, values in expected.items():
        assert_array_equal(record[port][moved], values, port)


@pytest.mark.parametrize("rate", [1, 0.6])
@pytest.mark.parametrize("run", [1, 4])
def test_write_back_gathers_and_pools_words(config, run, rate, rng):
    shape = config.shape
    writes = 12
    chunks = shape.m // shape.q
    words = rng.integers(-128, 128, (writes, run, shape.m))
    skip = rng.random((writes, run)) < 0.3
    skip[1, 0] = True
    write, member, chunk = np.indices((writes, run, chunks)).reshape(3, -1)
    # Gaps come between words only, as they do between tiles.
    times = np.arange(len(write)) + np.cumsum((chunk == 0) * (rng.random(len(write)) > rate) * 2)
    cycles = times[-1] + WriteBack.latency + 2

    def timed(values):
        return scheduled(values, times, cycles, object)

    fields = {
        "chunk": chunk,
        "word_last": chunk == chunks - 1,
        "address": write + 7,
        "pool.skip": skip.ravel().repeat(chunks),
    }
    fields |= {"pool.first": member == 0, "pool.last": member == run - 1}
    drive = {f"destination.payload.{name}": timed(values) for name, values in fields.items()}
    results = [int.from_bytes(part.tobytes(), "little") for part in words.astype("i1").reshape(-1, shape.q)]
    drive |= {"destination.valid": timed(1), "results": late(timed(results), WriteBack.lead)}
    record = run_block(WriteBack(config), cycles, drive, ["o.valid", "o.payload.address", "o.payload.word", "claims"])

    moved = transfers(record, "o")
    kept = ~skip[:, 0]
    ends = times.reshape(writes, -1)[:, -1]
    assert_array_equal(moved, ends[kept] + WriteBack.latency)
    assert_array_equal(record["o.payload.address"][moved], np.flatnonzero(kept) + 7)
    assert_array_equal(record["o.payload.word"][moved], np.where(skip[..., None], -128, words).max(axis=1)[kept])
    claimed = moved if run == 1 else ends + WriteBack.latency  # a pool's run claims its turn even if it gives nothing
    assert_array_equal(np.flatnonzero(record["claims"]), claimed - WriteBack.warning)
    assert WriteBack.warning == Packer.latency + 1
