"""The cost model: it predicts cycles by replaying the scheduler's rounds and the controllers' rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.hw.controller import Controller
from convloom.hw.scheduler import Scheduler
from convloom.planner.mapping.schedule import Row, Schedule
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.target.sdram import MemoryTiming
from convloom.planner.timing.engine import RowTimes, SharedMemory

_REST = 1000  # cycles in which every pipeline runs empty


@dataclass(frozen=True)
class Span:
    """When a row ran. Its `cycles` last until the next one starts, less any wait for other engines."""

    start: int
    end: int
    cycles: int
    busy: Mapping[str, int] | None = None  # each part's cycles, if the row's job does not tell


Spans = dict[tuple[int, int], Span]  # by engine and row


@dataclass(frozen=True)
class Prediction:
    latencies: tuple[int, ...]  # of each model, alone
    interval: int  # for one input to each model, when they keep coming
    spans: Spans  # in such an interval

    def objective_cycles(self, objective: str) -> int:
        """What the planner makes as small as it can."""
        return sum(self.latencies) if objective == "latency" else self.interval


def predict(schedule: Schedule, memory: MemoryTiming | None = None) -> Prediction:
    timeline = Timeline(schedule.engines, memory)
    model_count = len(schedule.models)

    # One task of each model passes through the stages alone.
    latencies = []
    for model in range(model_count):
        timeline.begin += _REST
        first_beat = timeline.begin - Scheduler.admission
        for stage in range(schedule.stages):
            timeline.round(schedule.rows, {stage: model})
        latencies.append(timeline.engines[0].last_beat + 1 - first_beat)

    # Then every stage holds a task, and the models take turns.
    origin = timeline.begin
    spans = Spans()
    for turn in range(model_count):
        tasks = {stage: (turn - stage) % model_count for stage in range(schedule.stages)}
        for row, span in timeline.round(schedule.rows, tasks).items():
            spans[row] = Span(span.start - origin, span.end - origin, span.cycles)
    return Prediction(tuple(latencies), timeline.begin - origin, spans)


class _Issued(NamedTuple):
    """A row in one round."""

    start: int
    end: int
    starved: int  # cycles before its start in which the engine only waited for others
    live: bool  # its stage holds a task of its model, or else it is skipped


class Timeline:
    """When each row starts, if rows are added in the order of their starts."""

    def __init__(self, engines: Sequence[EngineConfig], memory: MemoryTiming | None) -> None:
        self.begin = _REST  # of the round
        shared = SharedMemory(memory) if memory else None
        self.engines = [RowTimes(config, shared) for config in engines]

    def earliest(self, row: Row) -> float:
        own_engine = self.engines[row.owner.engine].earliest(row)
        return max(own_engine, self._signalled(row), self.begin + Controller.opening)

    def _signalled(self, row: Row) -> float:
        """When the last signal that it awaits comes; infinity if that has not been given yet."""
        latest = 0
        for other, count in row.after.items():
            signals = self.engines[other].signals
            if count > len(signals):
                return inf
            latest = max(latest, signals[count - 1])
        return latest

    def add(self, row: Row, *, live: bool = True) -> int:
        """Returns the row's start."""
        start = int(self.earliest(row))
        engine = self.engines[row.owner.engine]
        engine.add(row, start, live=live)
        # Results that land in the first engine's map buffer hold up its input port.
        if live and isinstance(row.job, Tiled) and row.operands.target and 0 in row.operands.target.engines:
            self.engines[0].writes.append(engine.last_writes)
        return start

    def round(self, tables: Sequence[Sequence[Row]], tasks: Mapping[int, int]) -> Spans:
        """Runs each table once, and moves `begin` on to the next round's. `tasks` has the model in each full stage."""
        issued = self._issue(tables, tasks)
        ends = [max(engine.free(), self.begin + Controller.opening + 2) for engine in self.engines]
        spans = Spans()
        for number, rows in enumerate(issued):
            stops = [following.start - following.starved for following in rows[1:]] + [ends[number]]
            for index, row in enumerate(rows):
                if row.live:
                    spans[number, index] = Span(row.start, row.end, stops[index] - row.start)
        closing = Controller.closing + Scheduler.turnaround - Controller.handover
        self.begin = closing + max(end + engine.landing for end, engine in zip(ends, self.engines, strict=True))
        for engine in self.engines:
            engine.signals = []
        return spans

    def _issue(self, tables: Sequence[Sequence[Row]], tasks: Mapping[int, int]) -> list[list[_Issued]]:
        """Of the engines' next rows, always the one that starts first."""
        issued: list[list[_Issued]] = [[] for _ in tables]
        for _ in range(sum(map(len, tables))):
            heads = (rows[len(done)] for rows, done in zip(tables, issued, strict=True) if len(done) < len(rows))
            row = min(heads, key=self.earliest) if len(tables) > 1 else next(heads)
            engine = self.engines[row.owner.engine]
            live = tasks.get(row.owner.stage) == row.owner.model
            starved = max(0, int(self._signalled(row)) - max(engine.free(), self.begin)) if row.after else 0
            start = self.add(row, live=live or row.always)
            issued[row.owner.engine].append(_Issued(start, engine.end(row.kind), starved, live))
        return issued
