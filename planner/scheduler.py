"""Schedules models on a Design that exists, in the way that suits its objective best."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

from convloom.hw.config import EngineConfig
from convloom.model.errors import ConvloomError
from convloom.planner.design import Design, ExceedsLimits
from convloom.planner.mapping.assignment import Models, Strategy, fingerprint, name_of, stages_of
from convloom.planner.mapping.schedule import Layout, Requirements, Schedule
from convloom.planner.memory.choosing import best_plan
from convloom.planner.memory.nodes import lay_out
from convloom.planner.memory.operations import operations_for
from convloom.planner.memory.paging import stream
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.memory.requirements import requirements
from convloom.planner.strategies import plausible_strategies
from convloom.planner.stripe_tuning import tune_stripes
from convloom.planner.timing.list_scheduler import order, with_counter_starts
from convloom.planner.timing.model import predict

# In words, in the order that they are tried. Each puts more maps in rolling buffers, and 0 puts none there.
ROLLING_THRESHOLDS = (0, 2048, 1024, 512)


def follow(models: Models, design: Design, strategy: Strategy, *, tune: bool = False) -> Schedule:
    """The passes that make a schedule, by one strategy. With `tune`, the stripes are then cut anew where that pays."""
    operations = operations_for(models, design.engines, strategy)
    if design.memory:
        plan, _ = best_plan(operations, design.engines, design.memory)
        arithmetic = [Requirements.of_arithmetic(plan.kernels(engine)) for engine in range(len(design.engines))]
        design.check(name_of(models), arithmetic)
        return off_chip_schedule(models, design, plan, lay_out(plan))
    plan = MemoryPlan(operations, design.engines, strategy.rolling_threshold)
    if tune:
        return tune_stripes(plan, partial(_checked_on_chip, models, design), design.objective)
    return _checked_on_chip(models, design, plan)


def on_chip_schedule(models: Models, layout: Layout, engines: tuple[EngineConfig, ...]) -> Schedule:
    """It is not checked against any Design's limits."""
    tables = order(layout, engines, None)
    return Schedule(models, engines, layout, list(map(with_counter_starts, tables, engines)))


def off_chip_schedule(models: Models, design: Design, plan: MemoryPlan, layout: Layout) -> Schedule:
    schedule = stream(models, design.engines, plan, layout)
    _check_rows(schedule, design, schedule.memory_bytes)
    return schedule


def _checked_on_chip(models: Models, design: Design, plan: MemoryPlan) -> Schedule:
    design.check(name_of(models), [requirements(plan, engine) for engine in range(len(design.engines))])
    schedule = on_chip_schedule(models, lay_out(plan), design.engines)
    _check_rows(schedule, design)
    return schedule


def _check_rows(schedule: Schedule, design: Design, memory_bytes: int = 0) -> None:
    """Against the limits that only a whole schedule shows."""
    needs = [
        Requirements(signals=sum(row.signal for row in rows)) | schedule.layout.needs(engine)
        for engine, rows in enumerate(schedule.rows)
    ]
    needs[0] |= Requirements(memory_bytes=memory_bytes)
    design.check(name_of(schedule.models), needs)


def schedule_for(models: Models, design: Design) -> Schedule:
    """By the strategy that the Design was planned with, or else by the best that fits; or the refusal."""
    for strategy in _planned_strategies(models, design):
        with suppress(ConvloomError):  # retraining may have changed what the models need
            return follow(models, design, strategy, tune=True)

    schedules = _fitting_schedules(models, design)

    def cycles(strategy: Strategy) -> int:
        return predict(schedules[strategy], design.memory).objective_cycles(design.objective)

    best = min(schedules, key=cycles) if len(schedules) > 1 else next(iter(schedules))
    return schedules[best] if design.memory else follow(models, design, best, tune=True)


def _planned_strategies(models: Models, design: Design) -> Iterator[Strategy]:
    for strategy in design.strategies:
        # It comes from a file, and stages that are cut in the wrong place would give wrong results.
        if strategy.fingerprint == fingerprint(models) and strategy.stages == stages_of(models, strategy.stages):
            yield strategy
            if strategy.fuse_adds:
                yield replace(strategy, fuse_adds=False)


def _fitting_schedules(models: Models, design: Design) -> dict[Strategy, Schedule]:
    """Each plausible strategy with the fewest rolling buffers that fit. With none, it raises the mildest refusal."""
    thresholds = ROLLING_THRESHOLDS[:1] if design.memory else ROLLING_THRESHOLDS
    can_fuse = any(config.residual_depth for config in design.engines)
    fusing = (True, False) if can_fuse else (False,)
    schedules = {}
    refusals = []
    for plain in plausible_strategies(models, design):
        for threshold, fuse in product(thresholds, fusing):
            strategy = replace(plain, rolling_threshold=threshold, fuse_adds=fuse)
            try:
                schedules[strategy] = follow(models, design, strategy)
                break
            except ConvloomError as refusal:
                refusals.append(refusal)
    if not schedules:
        raise min(refusals, key=_limits_exceeded)
    return schedules


def _limits_exceeded(refusal: ConvloomError) -> int:
    return len(refusal.exceeded) if isinstance(refusal, ExceedsLimits) else 0
