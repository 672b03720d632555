"""Checks a schedule without simulating the hardware. The tests run it before they simulate one.

It replays the rows, and keeps for each word of each memory a label that says which value lies there. So it finds a map
that is overwritten while it is live, a read that comes before its write, and two rows that could run at the same time
although one needs the other. It works from the rows alone, and shares no liveness or dependence with the passes.
What takes a few cycles, such as a row's `wait` or a kernel that overwrites its own source, is left to simulation.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from convloom.hw.table import LOOKUP_WORDS, Into, Kind
from convloom.planner.ir import DmaTransfer, FeatureMap, Grid, Kernel
from convloom.planner.mapping.operands import Region, written_words
from convloom.planner.mapping.ports import LINE, Packing, Unpacking
from convloom.planner.mapping.schedule import Row, Schedule, operation_of
from convloom.planner.mapping.sub_kernel import scale_words, weight_words
from convloom.planner.mapping.tiles import Tiled

Integers = NDArray[np.int64]
Unit = tuple[int, Kind]  # an engine's number, and the kind of row that the unit runs
Progress = dict[Unit, int]  # the serial number of each unit's latest row that is known to be over

_NOTHING = -1
_OFF_CHIP = "off-chip memory"


class BadSchedule(AssertionError):
    """A fault in the compiler, and never in the user's model."""


def verify(schedule: Schedule) -> None:
    """Runs enough rounds for each model to pass through all the stages, with other tasks around it."""
    replay = _Replay(schedule)
    for round_number in range(schedule.stages + len(schedule.models)):
        replay.round(round_number)


@dataclass(frozen=True)
class _Running:
    """A row in one round."""

    row: Row
    index: int  # in its engine's table
    serial: int  # counts all rows, in the order of the replay
    task: int
    over: Progress  # before it starts

    @property
    def unit(self) -> Unit:
        return self.row.owner.engine, self.row.kind

    def fault(self, text: str) -> BadSchedule:
        row = self.row
        return BadSchedule(
            f"Row {self.index} of engine {row.owner.engine} ({row.kind.name} {row.operation.name}) {text}"
        )


class _Words:
    """An array of integers that grows as it is addressed."""

    def __init__(self) -> None:
        self._values = np.zeros(0, np.int64)

    def _reach(self, addresses: Integers) -> None:
        missing = int(addresses.max(initial=0)) + 1 - len(self._values)
        if missing > 0:
            self._values = np.append(self._values, np.full(missing + len(self._values), _NOTHING))

    def __getitem__(self, addresses: Integers) -> Integers:
        self._reach(addresses)
        return self._values[addresses]

    def __setitem__(self, addresses: Integers, values: Integers | int) -> None:
        self._reach(addresses)
        self._values[addresses] = values


@dataclass
class _Memory:
    """What each word holds, and the last row of each unit that wrote it and that read it."""

    labels: _Words = field(default_factory=_Words)
    writers: defaultdict[Unit, _Words] = field(default_factory=lambda: defaultdict(_Words))
    readers: defaultdict[Unit, _Words] = field(default_factory=lambda: defaultdict(_Words))

    def read(self, running: _Running, addresses: Integers) -> Integers:
        _check_over(running, self.writers, addresses, "may read words before they are written")
        self.readers[running.unit][addresses] = running.serial
        return self.labels[addresses]

    def write(self, running: _Running, addresses: Integers, labels: Integers | int) -> None:
        _check_over(running, self.readers, addresses, "may overwrite words before they are read")
        _check_over(running, self.writers, addresses, "may write words before an earlier write")
        self.writers[running.unit][addresses] = running.serial
        self.labels[addresses] = labels


def _check_over(running: _Running, users: dict[Unit, _Words], addresses: Integers, text: str) -> None:
    if addresses.min(initial=0) < 0:
        raise running.fault("has a negative address")
    for unit, serials in users.items():
        # A unit runs its own rows one after the other.
        if unit != running.unit and serials[addresses].max(initial=_NOTHING) > running.over.get(unit, _NOTHING):
            raise running.fault(f"{text} by a {unit[1].name} row of engine {unit[0]}")


class _Replay:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.m = schedule.engines[0].shape.m
        self.memories = defaultdict[Hashable, _Memory](_Memory)
        self.numbers: dict[Hashable, int] = {}  # of whatever a label stands for
        self.serial = 0
        self.after_latest: dict[Unit, Progress] = {}  # what is over once each unit's latest row is
        for block, words in schedule.layout.pinned.items():
            labels = self.memories[block.owner.engine, block.into].labels
            labels[np.array(words)] = self._label(block.owner, block.kernel.layer)

    def round(self, number: int) -> None:
        """Each engine goes on until it needs a signal that has not come."""
        tables = self.schedule.rows
        over = [_merged(*self.after_latest.values()) for _ in tables]  # all the earlier rounds
        signals: list[list[Progress]] = [[] for _ in tables]
        positions = [0] * len(tables)
        while waiting := [engine for engine, rows in enumerate(tables) if positions[engine] < len(rows)]:
            heads = [tables[engine][positions[engine]] for engine in waiting]
            ready = [row for row in heads if all(count <= len(signals[other]) for other, count in row.after.items())]
            if not ready:
                raise BadSchedule(f"Engines {waiting} wait for signals that never come, at rows {positions}")
            row = ready[0]
            engine = row.owner.engine
            awaited = [self.after_latest.get((engine, kind), {}) for kind in Kind if kind not in row.beside]
            heard = [signals[other][count - 1] for other, count in row.after.items() if count]
            over[engine] = _merged(over[engine], *awaited, *heard)
            running = _Running(row, positions[engine], self.serial, number - row.owner.stage, over[engine])
            self._run(running)
            if row.signal:
                signals[engine].append(self.after_latest[running.unit])
            positions[engine] += 1

    def _run(self, running: _Running) -> None:
        job = running.row.job
        owner = running.row.owner
        if running.task >= 0 and running.task % len(self.schedule.models) == owner.model:
            match job:
                case Tiled():
                    self._compute(running, job)
                case Packing():
                    self._write(running, job)
                case Unpacking():
                    (region,) = running.row.operands.sources
                    self._read(running, job.store.source, LINE, region, *map(np.array, job.box))
                case DmaTransfer():
                    self._transfer(running, job)
        then_over = _merged(running.over, {running.unit: running.serial})
        if isinstance(job, Packing) and job.load.looped:  # it takes its bytes from the STORE before it
            then_over = _merged(then_over, self.after_latest.get((owner.engine, Kind.STORE), {}))
        self.after_latest[running.unit] = then_over
        self.serial += 1

    def _compute(self, running: _Running, job: Tiled) -> None:
        kernel = job.kernel
        part = job.part
        operands = running.row.operands
        groups = np.array(part.source(kernel, self.m).groups, np.int64)
        rows = _under_windows(kernel, 0, part.rows, part.tap_rows)
        columns = _under_windows(kernel, 1, part.columns, part.tap_columns)
        for source, region in zip(kernel.sources, operands.sources, strict=True):
            self._read(running, source, kernel.source_pixels, region, groups, rows, columns)
        if kernel.residual and operands.skip:
            box = (np.array(indices, np.int64) for indices in part.skip(kernel, self.m))
            self._read(running, kernel.residual.source, kernel.target_pixels, operands.skip, *box)
        if self.schedule.engines[0].off_chip:
            held = {into: constants for into, (_, constants) in operands.constants.items()}
            self._read_constants(running, job, Into.WEIGHTS, weight_words(kernel, job.shape, held[Into.WEIGHTS]))
            self._read_constants(running, job, Into.SCALES, scale_words(kernel, job.shape, held[Into.SCALES].groups))
            for into in held.keys() & {Into.LOOKUPS, Into.RESIDUALS}:
                self._read_constants(running, job, into, LOOKUP_WORDS)
        if not job.suspends:
            self._write(running, job)

    def _read(
        self,
        running: _Running,
        source: FeatureMap,
        pixels: Grid,
        region: Region,
        groups: Integers,
        rows: Integers,
        columns: Integers,
    ) -> None:
        root, start, step, _ = source.in_root(self.m)
        words = pixels.scaled(start, step).at(rows[:, None, None], columns[:, None]) + groups
        addresses = region.addresses(groups, rows, columns).ravel()
        found = self.memories[running.row.owner.engine, Into.MAPS].read(running, addresses)
        wrong = addresses[found != self._label(running.task, root) + words.ravel()]
        if len(wrong):
            raise running.fault(f"reads {source.name} at word {wrong[0]}, which holds something else")

    def _write(self, running: _Running, job: Tiled | Packing) -> None:
        operands = running.row.operands
        assert operands.target
        addresses, words = written_words(job, operands, self.m)
        labels = self._label(running.task, operation_of(job).maps[0].root) + words
        for engine in operands.target.engines:
            if addresses.max() >= self.schedule.engines[engine].maps.depth:
                raise running.fault(f"writes past the end of the map buffer of engine {engine}")
            self.memories[engine, Into.MAPS].write(running, addresses, labels)

    def _label(self, *meaning: Hashable) -> int:
        """It leaves the low bits free for an offset."""
        return self.numbers.setdefault(meaning, len(self.numbers)) << 32

    def _read_constants(self, running: _Running, job: Tiled, into: Into, words: int) -> None:
        """Their label tells only which layer they are of."""
        owner = running.row.owner
        addresses = running.row.operands.constants[into].start + np.arange(words)
        if (self.memories[owner.engine, into].read(running, addresses) != self._label(owner, job.kernel.layer)).any():
            raise running.fault(f"finds the {into.name.lower()} of another layer")

    def _transfer(self, running: _Running, job: DmaTransfer) -> None:
        owner = running.row.owner
        buffer = self.memories[owner.engine, job.into]
        near = job.address + np.arange(job.words)
        if job.into is not Into.MAPS:
            buffer.write(running, near, self._label(owner, job.layer))
            return
        config = self.schedule.engines[owner.engine]
        far = np.fromiter(_far_words(job, config.port_beats(config.maps)), np.int64)
        if job.write:
            self.memories[_OFF_CHIP].write(running, far, buffer.read(running, near))
        else:
            buffer.write(running, near, self.memories[_OFF_CHIP].read(running, far))


def _far_words(job: DmaTransfer, word_beats: int) -> Iterator[int]:
    """The words of off-chip memory that it moves, in their order."""
    group_count, group_step = job.groups
    line_count, line_step = job.lines
    for group in range(group_count):
        for line in range(line_count):
            start = job.start + group * group_step + line * line_step
            yield from range(start // word_beats, (start + job.run) // word_beats)


def _under_windows(kernel: Kernel, axis: int, results: range, taps: range) -> Integers:
    """The positions along an axis that any window covers, without the padding."""
    window = kernel.window
    starts = np.array(results) * window.stride[axis] - window.padding[axis]
    positions = np.unique(starts[:, None] + np.array(taps) * window.dilation[axis])
    return positions[(positions >= 0) & (positions < kernel.source_size[axis])]


def _merged(*progresses: Progress) -> Progress:
    merged: Progress = {}
    for progress in progresses:
        for unit, serial in progress.items():
            merged[unit] = max(serial, merged.get(unit, _NOTHING))
    return merged
