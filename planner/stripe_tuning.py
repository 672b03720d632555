"""Moves the edges between stripes once the Design is fixed, and keeps what the cost model finds quicker."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from math import inf
from typing import NamedTuple

from convloom.model.errors import ConvloomError
from convloom.planner.ir import Kernel, Operation
from convloom.planner.mapping.schedule import Job, Schedule
from convloom.planner.memory.cascades import Edges
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.timing.bounds import ROW_CYCLES
from convloom.planner.timing.model import Prediction, predict

_DELAY = 400  # cycles, which an engine that is not the busiest can often make up


class _Trial(NamedTuple):
    plan: MemoryPlan
    schedule: Schedule
    prediction: Prediction


def tune_stripes(plan: MemoryPlan, schedule: Callable[[MemoryPlan], Schedule], objective: str) -> Schedule:
    """`schedule` refuses a plan that exceeds the Design."""

    def trial_of(plan: MemoryPlan) -> _Trial:
        scheduled = schedule(plan)
        return _Trial(plan, scheduled, predict(scheduled))

    best = trial_of(plan)
    for propose in (_skewed, partial(_joined, delay=0), partial(_joined, delay=_DELAY)):
        if edges := propose(best):
            with suppress(ConvloomError):
                trial = trial_of(best.plan.recut(edges))
                if trial.prediction.objective_cycles(objective) < best.prediction.objective_cycles(objective):
                    best = trial
    return best.schedule


def _skewed(trial: _Trial) -> Edges:
    """Half a stripe at each end of a cascade, so that it fills and empties sooner."""
    edges = dict[Operation, list[int]]()
    for cascade in trial.plan.cascades:
        stops = cascade.edges[-1][1:]
        shift = stops[0] // 2
        if not cascade.is_lone and len(stops) > 1 and shift:
            edges[cascade.members[-1].operation] = sorted({0, *(stop - shift for stop in stops), stops[-1]})
    return edges


def _joined(trial: _Trial, delay: int) -> Edges:
    """Stripes that run back to back become one, if all can start with the first and no engine waits `delay` longer."""
    spans = {trial.schedule.rows[engine][row].job: span for (engine, row), span in trial.prediction.spans.items()}
    ready, due = _windows(trial)
    edges = dict[Operation, list[int]]()
    for cascade in trial.plan.cascades:
        kernel, owner = cascade.members[0]
        if not (cascade.is_lone and isinstance(kernel, Kernel)):
            continue
        kept = list(cascade.edges[0])
        jobs = [stripe.tiled(trial.plan.engines[owner.engine]) for stripe in cascade.stripes(0)]
        first = jobs[0]  # of the stripes that are being joined
        for edge, (before, job) in zip(kept[1:-1], pairwise(jobs), strict=True):
            span = spans[job]
            is_back_to_back = span.start < spans[before].end + ROW_CYCLES
            if is_back_to_back and ready[job] <= spans[first].start and span.end <= due[first] + delay:
                kept.remove(edge)
                edges[kernel] = kept
            else:
                first = job
    return edges


def _windows(trial: _Trial) -> tuple[dict[Job, float], dict[Job, float]]:
    """When the other engines have done what a job needs, and when one of them first needs the job."""
    tables = trial.schedule.rows
    spans = trial.prediction.spans
    signalling = [[index for index, row in enumerate(rows) if row.signal] for rows in tables]
    ready = defaultdict[Job, float](float)
    due = defaultdict[Job, float](lambda: inf)
    for (engine, index), span in spans.items():
        row = tables[engine][index]
        for other_engine, count in row.after.items():
            awaited = signalling[other_engine][count - 1]
            ready[row.job] = max(ready[row.job], spans[other_engine, awaited].end)
            awaited_job = tables[other_engine][awaited].job
            due[awaited_job] = min(due[awaited_job], span.start)
    for rows, indices in zip(tables, signalling, strict=True):
        # Signals are counted, so a row that awaits one also awaits all before it.
        for later, earlier in pairwise(rows[index].job for index in reversed(indices)):
            due[earlier] = min(due[earlier], due[later])
    return ready, due
