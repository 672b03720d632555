"""The fused ADD, with any tables at all."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convloom.hw.config import RESIDUAL_FRACTION, ResidualEntry
from convloom.hw.datapath.datapath import Timing
from convloom.hw.datapath.residual import Residual
from convloom.hw.table import LOOKUP_WORDS, table_of
from support.blocks import late, memory, run_block, scheduled, transfers
from support.designs import small_engine

WORDS = 80
ENTRY_BITS = ResidualEntry["own"].width


@pytest.mark.parametrize(("m", "q", "tables", "rate"), [(4, 1, 1, 1), (8, 8, 2, 1), (16, 4, 3, 0.5)])
def test_residual_adds_each_chunks_skip(m, q, tables, rate, rng):
    """Each word is a job of its own, and with a `rate` below 1 there are gaps between its chunks."""
    config = small_engine(1, m, 1, q, residual_depth=LOOKUP_WORDS * tables)
    chunks = m // q
    timing = Timing(config)
    depth = config.maps.depth
    sizes = np.where(rng.random((2, tables, LOOKUP_WORDS)) < 0.1, ENTRY_BITS - 1, RESIDUAL_FRACTION + 6)
    own, other = rng.integers(-(2**sizes), 2**sizes)
    maps = rng.integers(0, 256, (depth, m), np.uint8)
    values = rng.integers(0, 256, (WORDS, m))
    address = rng.integers(0, depth, WORDS)
    left = rng.integers(-m, 3 * m, WORDS)  # channels of the skip connection
    padding = rng.integers(-128, 128, WORDS)
    table = rng.integers(0, tables, WORDS)
    on = rng.random(WORDS) < 0.8
    low = rng.integers(-128, -40, WORDS)
    high = rng.integers(40, 128, WORDS)

    times = own.size + timing.clamped + np.cumsum(rng.geometric(rate, WORDS * chunks))
    cycles = times[-1] + timing.clamped + Residual.latency(config) + 1

    entries = own.ravel() % 2**ENTRY_BITS | other.ravel() % 2**ENTRY_BITS << ENTRY_BITS
    drive = {"fill.write": [1] * own.size, "fill.address": np.arange(own.size)}
    drive |= {"fill.data": late(entries, config.residuals.lead), "destination.valid": scheduled(1, times, cycles)}
    drive |= {"destination.payload.chunk": scheduled(np.tile(np.arange(chunks), WORDS), times, cycles)}
    for port, by_word in {"skip.address": address, "skip.left": left, "skip.on": on}.items():
        drive[port] = scheduled(by_word.repeat(chunks), times, cycles)
    for field, by_word in {"table": table, "on": on, "low": low, "high": high, "padding": padding}.items():
        drive[f"job.{field}"] = scheduled(by_word.repeat(chunks), times + timing.clamped, cycles)
    drive["values"] = scheduled(values.reshape(-1, q), times + timing.clamped, cycles)
    drive["word"] = memory("read.payload", [int.from_bytes(word, "little") for word in maps], timing.read)
    block = Residual(config, timing.clamped, timing.read)
    record = run_block(block, cycles, drive, ["warning", "steal", "read.valid", "read.payload", "results"])

    skips = np.where(np.arange(m) < left[:, None], maps[address], padding[:, None] % 256)
    sums = own[table[:, None], values] + other[table[:, None], skips] >> RESIDUAL_FRACTION
    expected = np.where(on[:, None], sums.clip(low[:, None], high[:, None]) % 256, values)
    assert_array_equal(record["results"][times + timing.clamped + Residual.latency(config)], expected.reshape(-1, q))
    reads = transfers(record, "read")
    assert_array_equal(record["read.payload"][reads], address[on])
    assert_array_equal(np.flatnonzero(record["warning"]) + 1, np.flatnonzero(record["steal"]))
    assert_array_equal(np.flatnonzero(record["steal"]) + 1 + table_of(config).read.latency, reads)
