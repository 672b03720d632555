"""How results reach a map buffer: in their engine's turn, and before anything reads them."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convloom.boards.chips import ECP5_RAM_SHAPES
from convloom.hw.config import as_one_core
from convloom.hw.controller import Controller
from convloom.hw.datapath.datapath import Timing
from convloom.hw.datapath.write_back import WriteBack
from convloom.hw.io.dma import Dma
from convloom.hw.table import Kind, table_of
from convloom.planner.design import Design
from convloom.planner.timing.list_scheduler import least_wait
from support.blocks import late, run_block, scheduled, transfers
from support.checks import plan_on
from support.designs import BOARD, small_engine
from support.networks.builder import Network


@pytest.mark.parametrize(("engines", "number"), [(2, 0), (2, 1), (3, 2), (8, 5)])
def test_a_write_waits_for_its_engines_turn(engines, number, rng):
    """Rows go to different engines. A row's first word is at least a fetch behind the last row's."""
    config = as_one_core([small_engine(1, 8, 1, 1)] * engines)[number]
    rows = 6
    count = 5  # words of a row
    gaps = engines + rng.integers(0, 3, (rows, count)) * rng.integers(0, 2, (rows, 1))
    gaps[:, 0] = Timing(config).first_step + rng.integers(0, engines, rows)
    times = gaps.cumsum()
    to = rng.integers(1, 2**engines, rows).repeat(count)
    values = rng.integers(-128, 128, len(times))
    cycles = times[-1] + WriteBack.latency + engines

    def timed(by_word):
        return scheduled(by_word, times, cycles)

    fields = {"word_last": 1, "pool.first": 1, "pool.last": 1, "address": np.arange(len(times)), "to": to}
    drive = {f"destination.payload.{name}": timed(by_word) for name, by_word in fields.items()}
    drive |= {"destination.valid": timed(1), "results": late(timed(values % 256), WriteBack.lead)}
    watch = ["o.valid", "o.payload.address", "o.payload.word", "claims", "to"]
    record = run_block(WriteBack(config), cycles, drive, watch)

    moved = transfers(record, "o")
    earliest = times + WriteBack.latency
    assert_array_equal(moved, earliest + (WriteBack.warning - number - earliest) % engines)
    assert_array_equal(record["o.payload.address"][moved], fields["address"])
    assert_array_equal(record["o.payload.word"][moved, 0], values)
    assert_array_equal(record["to"][moved], to)
    assert_array_equal(np.flatnonzero(record["claims"]), moved - WriteBack.warning)
    assert_array_equal(record["claims"][moved - WriteBack.warning], to)


def cores(*, off_chip):
    """The quickest engine beside slow ones, with the shortest rows and the longest."""
    shapes = [(1, 4, 1, 1), (1, 8, 2, 1), (2, 16, 4, 2), (8, 32, 2, 4), (1, 16, 16, 2), (1, 64, 64, 8)]
    for shape, tables, soft, deep, count in product(shapes, (0, 40), (0, 1), (1, 64), (1, 2, 8)):
        quick = small_engine(1, shape[1], 1, 1, off_chip=off_chip, ram_shapes=ECP5_RAM_SHAPES)
        slow = replace(
            quick,
            shape=small_engine(*shape).shape,
            lookup_depth=256 * tables,
            residual_depth=256 * tables,
        )
        slow = replace(
            slow,
            soft_multipliers=slow.shape.array_multipliers if soft else 0,
            map_depth=512 * deep,
            weight_depth=512 * deep,
        )
        if count * shape[3] <= shape[1]:
            yield as_one_core([*[slow] * max(1, count - 1), quick][:count])


def first_read(config):
    """From a row's start."""
    return min(table_of(config).read.latency, table_of(config).unpack.latency)


@pytest.mark.parametrize("off_chip", [False, True])
def test_results_land_before_the_row_after_next_reads(off_chip):
    """A row's `wait` guards it against the COMPUTE row before it only, and the one between may be ever so short."""
    for config in {config for core in cores(off_chip=off_chip) for config in core}:
        write = Timing(config).write
        between = Controller.handover + least_wait(config)
        assert write <= between + Controller.row_cycles(config) + first_read(config), config
        assert write < 2 ** table_of(config).row["wait"].width
        if off_chip:
            assert write <= between + Controller.row_cycles(config, move=True) + Dma.first_read(config), config


def test_only_the_longest_pipelines_wait_between_all_compute_rows(rng):
    all_cores = list(cores(off_chip=True))
    assert not any(least_wait(core[0]) for core in all_cores if not core[0].lookup_depth)
    core = max(all_cores, key=lambda core: least_wait(core[0]))
    model = Network(rng, (40, 4, 4)).conv(4, 1).conv(4, 1).to_bytes()
    rows = plan_on(
        Design(BOARD, core[:1] * len(core), 100.0, memory_mhz=100.0, memory_bytes=2**25), model
    ).compiled.schedule.rows
    assert min(row.wait for table in rows for row in table if row.kind is Kind.COMPUTE) >= least_wait(core[0]) > 0


def test_results_land_before_the_engine_that_hears_of_them_reads():
    for core in cores(off_chip=False):
        for writer, reader in product(core, repeat=2):
            heard = Controller.landing(writer) + Controller.opening + first_read(reader)
            assert len(core) == 1 or Timing(writer).write + len(core) <= heard
