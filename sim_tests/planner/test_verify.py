"""The verifier accepts what the compiler makes, and finds each kind of fault that is planted in that."""

from dataclasses import replace

import numpy as np
import pytest

from convloom.hw.table import Into, Kind
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.verify import BadSchedule, verify
from support.checks import plan_on
from support.designs import ENGINES, MULTI_ENGINE, OFF_CHIP
from support.networks.builder import Network
from support.strategies import plan_by, random_plan


def skip_connection(rng):
    net = Network(rng, (32, 12, 8)).conv(8)
    skip = net.last
    return net.depthwise().conv(8, 1).conv(8).add(skip).to_bytes()


def on_two_engines(rng, engines=(0, 1, 0, 1, 0), stages=(0,) * 5, **options):
    strategy = Strategy(0, engines, stages, **options)
    return plan_by(MULTI_ENGINE["2 on chip"], [skip_connection(rng)], lambda _: strategy).compiled.schedule


def with_rows(schedule, change):
    """`change` gives each engine's new rows, from its old ones."""
    verify(schedule)
    return replace(schedule, rows=[change(list(rows)) for rows in schedule.rows])


def with_regions(schedule, change):
    """`change` gives the region in which the rows find a map, from the map and its right region."""

    def changed(row):
        operands = row.operands
        maps = row.operation.maps
        sources = tuple(map(change, row.operation.sources, operands.sources))
        return replace(
            row,
            operands=replace(operands, sources=sources, target=operands.target and change(maps[0], operands.target)),
        )

    return with_rows(schedule, lambda rows: list(map(changed, rows)))


@pytest.mark.quick_cases(one_in=3)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", MULTI_ENGINE)
def test_random_strategies_give_sound_schedules(name, seed):
    _, planned = random_plan(np.random.default_rng([11, seed]), MULTI_ENGINE[name], count=1 + seed % 2)
    verify(planned.compiled.schedule)


def test_two_live_maps_in_one_place(rng):
    schedule = plan_on(ENGINES["2,4,4,4"], skip_connection(rng)).compiled.schedule
    skip, _, later = (layer[-1].target for layer in schedule.models[0].layers[:3])
    words = {space.feature_map: space.words for space in schedule.layout.spaces}
    words[later] = words[skip]
    with pytest.raises(BadSchedule, match="holds something else"):
        verify(with_regions(schedule, lambda feature_map, region: region._replace(words=words[feature_map])))


def test_a_map_past_the_end_of_its_buffer(rng):
    def moved(_, region):
        return region._replace(words=range(region.words.start + 8000, region.words.stop + 8000))

    schedule = plan_on(ENGINES["2,4,4,4"], skip_connection(rng)).compiled.schedule
    with pytest.raises(BadSchedule, match="past the end"):
        verify(with_regions(schedule, moved))


def test_a_rolling_buffer_that_is_too_short(rng):
    def shortened(_, region):
        return region._replace(words=region.words[: len(region.words) // 4]) if region.rolls else region

    with pytest.raises(BadSchedule):
        verify(with_regions(on_two_engines(rng, rolling_threshold=400), shortened))


def test_a_read_before_its_write(rng):
    schedule = plan_on(ENGINES["2,4,4,4"], skip_connection(rng)).compiled.schedule
    with pytest.raises(BadSchedule, match=r"STORE output\) reads"):
        verify(with_rows(schedule, lambda rows: [*rows[:-2], replace(rows[-1], beside=frozenset()), rows[-2]]))


def test_a_row_that_does_not_wait_for_its_own_engine(rng):
    schedule = plan_on(ENGINES["2,4,4,4"], skip_connection(rng)).compiled.schedule
    with pytest.raises(BadSchedule, match="before they are written by a COMPUTE row"):
        verify(with_rows(schedule, lambda rows: [*rows[:-1], replace(rows[-1], beside=frozenset(Kind))]))


def test_a_row_that_does_not_wait_for_another_engine(rng):
    def sooner(row):
        return replace(row, after={engine: count - 1 for engine, count in row.after.items()})

    with pytest.raises(BadSchedule):
        verify(with_rows(on_two_engines(rng), lambda rows: list(map(sooner, rows))))


def test_a_signal_that_never_comes(rng):
    with pytest.raises(BadSchedule, match="never come"):
        verify(with_rows(on_two_engines(rng), lambda rows: [replace(row, signal=False) for row in rows]))


def test_a_skip_connection_across_two_cuts_between_stages(rng):
    """The next task overwrites its map before the ADD has read it."""
    verify(on_two_engines(rng, stages=(0, 1, 1, 1, 1)))
    with pytest.raises(BadSchedule, match=r"ADD\) reads"):
        verify(on_two_engines(rng, stages=(0, 1, 1, 2, 2)))


@pytest.mark.parametrize(("into", "message"), [(Into.WEIGHTS, "weights of another layer"), (Into.MAPS, "holds")])
def test_a_fetch_that_is_left_out(into, message, rng):
    def without_the_last_fetch(rows):
        fetches = [row for row in rows if row.kind is Kind.MOVE and row.job.into is into and not row.job.write]
        return [replace(row, job=replace(row.job, words=0, run=0)) if row is fetches[-1] else row for row in rows]

    model = Network(rng, (32, 12, 8)).conv(40).conv(8).add(0).to_bytes()
    schedule = plan_on(OFF_CHIP["1,4,2,4"], model).compiled.schedule
    with pytest.raises(BadSchedule, match=message):
        verify(with_rows(schedule, without_the_last_fetch))
