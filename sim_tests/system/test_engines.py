"""Cores of several engines, with tasks in flight on all of them, against tflite-micro."""

from functools import cache, partial

import numpy as np
import pytest

from convloom.model import golden
from convloom.model.tflite.reader import read_tflite
from convloom.planner.design import Design
from convloom.planning import plan
from support.blocks import run_block, sender, transfers
from support.checks import check, check_interleaved, random_inputs
from support.designs import BOARD, MULTI_ENGINE, small_engine
from support.networks.builder import Network
from support.networks.micro import run_micro
from support.networks.random_networks import random_network
from support.strategies import all_on, paths, plan_by, random_plan

on_every_design = pytest.mark.parametrize("name", MULTI_ENGINE)
SEEDS, INPUTS = (*range(15), 17, 43), 20
PATHS = {"1 stages", "2 stages", "idle engine", "group with a gap", "map across engines", "skip across engines"}
PATHS |= {"skip across stages", "input for another engine", "reshape for another engine"}
PATHS |= {"rolling buffer of one group", "rolling buffer of several groups", "rolling buffer across engines"}
PATHS |= {"map in several buffers", "fused add"}
OFF_CHIP_PATHS = {"pages on another engine", "table that opens with a MOVE"}


@cache
def case(name, seed):
    return random_plan(np.random.default_rng([list(MULTI_ENGINE).index(name), seed]), MULTI_ENGINE[name])


@on_every_design
def test_the_cases_reach_every_path(name):
    design = MULTI_ENGINE[name]
    reached = {path for seed in SEEDS for path in paths(case(name, seed)[1].compiled.schedule)}
    expected = PATHS | {f"{len(design.engines)} stages"}
    if design.memory:
        expected |= OFF_CHIP_PATHS
    if not any(config.residual_depth for config in design.engines):
        expected -= {"fused add"}
    assert reached == expected


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_a_fused_add_takes_in_the_table_before_it(activation, rng):
    net = Network(rng, (6, 5, 4)).conv(4).activation("HARD_SWISH")
    model = net.add(0, activation, zero_point=-20).to_bytes()
    planned = plan_by(MULTI_ENGINE["2 on chip"], [model], partial(all_on, 0))
    assert "fused add" in paths(planned.compiled.schedule)
    check(planned, model, random_inputs(planned, rng))


@pytest.mark.quick_cases("2 on chip", one_in=3)
@on_every_design
@pytest.mark.parametrize("seed", SEEDS)
def test_any_strategy_is_exact_and_predicted(name, seed, rng):
    (model,), planned = case(name, seed)
    check(planned, model, random_inputs(planned, rng))


@pytest.mark.quick_cases("2 on chip", one_in=3)
@on_every_design
@pytest.mark.parametrize("seed", range(4))
def test_many_inputs_may_stall(name, seed, rng):
    """On the quickest cases with several tasks in flight."""
    cases = [each for each in (case(name, seed) for seed in SEEDS) if each[1].compiled.schedule.stages > 1]
    (model,), planned = sorted(cases, key=lambda each: each[1].compiled.prediction.interval)[seed]
    check(planned, model, random_inputs(planned, rng, INPUTS), stall_seed=seed)


@pytest.mark.quick_cases("2 on chip")
@pytest.mark.parametrize("name", ["2 on chip", "3 on chip"])
def test_the_planners_strategy_keeps_every_engine_at_work(name, rng):
    model = Network(rng, (12, 11, 4)).conv(8).depthwise().conv(8, 1).conv(7).depthwise().conv(5, 2).to_bytes()
    planned = plan(read_tflite(model, "test"), design=MULTI_ENGINE[name])
    result = check(planned, model, random_inputs(planned, rng))
    assert all(planned.compiled.schedule.rows) and result.interval < result.cycles
    check(planned, model, random_inputs(planned, rng, INPUTS), stall_seed=1)


@pytest.mark.quick_cases("2-2 on chip")
@on_every_design
@pytest.mark.parametrize("count", [2, 3])
def test_interleaved_models_answer_in_order(name, count, rng):
    """Their numbers of samples differ, so the order of the models changes as they run out."""
    models, planned = random_plan(rng, MULTI_ENGINE[name], count)
    xs = [random_inputs(planned, rng, samples, number) for number, samples in enumerate([7, 5, 6][:count])]
    for stall_seed in (None, 1):
        check_interleaved(planned, models, xs, stall_seed=stall_seed)


@pytest.mark.quick_cases("2 on chip")
@pytest.mark.parametrize("name", ["3 on chip", "2 off chip"])
def test_the_planner_interleaves_models(name, rng):
    models = [random_network(rng, layers=2) for _ in range(2)]
    planned = plan(*(read_tflite(model, "test") for model in models), design=MULTI_ENGINE[name], interleave=True)
    check_interleaved(planned, models, [random_inputs(planned, rng, 3, number) for number in range(2)])


@pytest.mark.heavy
def test_a_core_overlaps_tasks_and_finishes_the_last_without_more_input(rng):
    model = Network(rng, (4, 4, 4)).conv(4).conv(3).to_bytes()
    design = Design(BOARD, (small_engine(1, 4, 2, 2), small_engine(1, 4, 2, 1)), 100.0, objective="throughput")
    planned, samples = plan(read_tflite(model, "test"), design=design), 3
    compiled, x = planned.model, random_inputs(planned, rng, samples)
    assert compiled.schedule.stages == 2

    cycles = len(compiled.program.beats) + (samples + 1) * planned.compiled.prediction.interval + 150
    drive = sender("program", compiled.program.beats, np.ones(cycles, bool)) | {"o.ready": rng.random(cycles) < 0.7}
    drive |= sender("i", compiled.encode(x).ravel(), rng.random(cycles) < 0.7)
    watch = ["program.ready", "i.ready", "busy", "o.valid", "o.payload.data", "o.payload.last"]
    record = run_block(planned.core(), cycles, drive, watch)

    taken, given = (transfers(record, port).reshape(samples, -1) for port in "io")
    (outputs,) = compiled.finish(record["o.payload.data"][given])
    np.testing.assert_array_equal(outputs, golden.run(compiled.graph, [x])[compiled.graph.outputs[0]])
    np.testing.assert_array_equal(outputs, run_micro(model, x)[0])
    np.testing.assert_array_equal(
        np.flatnonzero(record["o.payload.last"] & record["o.valid"] & record["o.ready"]), given[:, -1]
    )
    assert (taken[1:, -1] < given[:-1, 0]).all()
    assert record["busy"][given].all() and not record["busy"][-1]
