"""Runs samples through a compiled core in batches, side by side, and checks each batch against the numpy model."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convloom.boards.toolchain.tools import in_parallel
from convloom.model import golden
from convloom.model.files import FilePath
from convloom.planner.design import Design
from convloom.planner.target.sdram import FASTEST_MHZ
from convloom.planning import CompiledModel, Plan
from convloom.results import Task, answers_of, tasks_in_turns
from convloom.samples import Arrays
from convloom.sim.bench import CoreRun, run_core
from convloom.sim.checking import Mismatch, check_results, check_trace, writes_by_row
from convloom.sim.measuring import Stopwatch, counter_indices

_BATCH_WRITES = 2_000_000  # keeps a batch's trace to some tens of megabytes
_TIMELINE_SAMPLES = 4


class Activity(NamedTuple):
    """The cycles of a row's first and last write, counted from the first input beat."""

    engine: int
    layer: str  # its name
    sample: int
    first: int
    last: int
    is_input: bool  # the row takes in the model's input


class Share(NamedTuple):
    """One model's part of a batch."""

    beats: NDArray[np.uint32]  # its answers, as samples × beats
    mismatches: list[Mismatch]
    timeline: list[Activity]  # empty except in the first batch


class Batch(NamedTuple):
    core_run: CoreRun  # with an empty trace
    shares: list[Share]  # for each model


def simulated_memory_mhz(design: Design) -> float | None:
    """A budget's memory may be faster than any SDRAM, and is then simulated at the fastest SDRAM's clock."""
    return design.memory_mhz and min(design.memory_mhz, FASTEST_MHZ)


def _simulated_engine_mhz(design: Design) -> float:
    """Cycles follow the ratio of the two clocks, so the engine is slowed as much as the memory is."""
    slowdown = max(1, (design.memory_mhz or 0) / FASTEST_MHZ)
    return design.clock_mhz / slowdown


class BatchRunner:
    """Runs `inputs`, the samples of each of a plan's models. The first batch is the one that `stopwatch` times."""

    def __init__(
        self,
        plan: Plan,
        executable: Path,
        inputs: Sequence[Arrays],
        stopwatch: Stopwatch,
        *,
        stall_seed: int | None,
        vcd: FilePath | None,
        progress: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._executable = executable
        self._inputs = inputs
        self._stopwatch = stopwatch
        self._stall_seed = stall_seed
        self._vcd = vcd
        self._progress = progress
        self._sample_counts = [len(arrays[0]) for arrays in inputs]
        self._finished = count(1)  # shared by the batches' threads

        # Taken here, so that the batches' threads do not each work them out.
        self._program = plan.compiled.program
        self._prediction = plan.compiled.prediction
        self._counter_indices = counter_indices(plan.compiled.schedule)

    def run_all(self) -> list[Batch]:
        size = self._batch_size()
        spans = [slice(start, start + size) for start in range(0, max(self._sample_counts), size)]
        return in_parallel(self._run_batch, spans)

    def _batch_size(self) -> int:
        """In samples of each model."""
        most_samples = max(self._sample_counts)
        if self._vcd:  # there is one waveform, so there is one batch
            return most_samples
        even_share = ceil(most_samples / (os.cpu_count() or 1))
        within_memory = _BATCH_WRITES // sum(self._prediction.latencies)
        return max(self._stopwatch.samples, min(even_share, within_memory))

    def _run_batch(self, span: slice) -> Batch:
        models = self._plan.models
        is_timed = span.start == 0
        inputs = []
        for arrays in self._inputs:
            samples = [array[span] for array in arrays]
            if is_timed:
                samples = [_repeated_to(self._stopwatch.samples, array) for array in samples]
            inputs.append(samples)

        beats = [model.encode(*inputs[model.number]) for model in models]
        tasks = tasks_in_turns([len(rows) for rows in beats])
        rows = [beats[task.model][task.sample] for task in tasks]
        core_run = self._run_core(rows, alone=self._stopwatch.lone_tasks if is_timed else 0)
        shares = [_check_share(model, inputs[model.number], core_run, tasks, span.start) for model in models]
        no_trace = core_run.trace[:0].copy()  # a copy, so that the whole trace can be freed
        return Batch(replace(core_run, trace=no_trace), shares)

    def _run_core(self, rows: Sequence[NDArray[np.uint32]], alone: int) -> CoreRun:
        design = self._plan.design
        return run_core(
            self._executable,
            self._program.beats,
            rows,
            word_bytes=design.word_bytes,
            engines=len(design.engines),
            counters=self._counter_indices,
            alone=alone,
            patience=4 * (max(self._prediction.latencies) + self._prediction.interval) + 10_000,
            stall_seed=self._stall_seed,
            flash=bytes(design.flash_address) + self._program.flash.tobytes(),
            engine_mhz=_simulated_engine_mhz(design),
            memory_mhz=simulated_memory_mhz(design) or design.clock_mhz,
            vcd=self._vcd,
            on_sample=lambda _: self._show_progress(),
        )

    def _show_progress(self) -> None:
        total = sum(self._sample_counts)
        finished = min(next(self._finished), total)  # the repeated samples are not the user's
        self._progress(f"Simulating: {finished} of {total} samples")


def _repeated_to(least: int, samples: NDArray[Any]) -> NDArray[Any]:
    """Repeats the samples, if there are fewer than `least`."""
    return np.resize(samples, (max(len(samples), least), *samples.shape[1:]))


def _check_share(model: CompiledModel, inputs: Arrays, run: CoreRun, tasks: Sequence[Task], first_sample: int) -> Share:
    beats = answers_of(model, run.outputs, tasks)
    if not len(beats):  # this model's samples ran out in an earlier batch
        return Share(beats, mismatches=[], timeline=[])
    tensors = golden.run(model.graph, inputs, model.design.scale_bits)
    mismatches = list(check_trace(model.schedule, model.number, run.trace, tensors, first_sample))
    mismatches += check_results(model, beats, tensors, first_sample)
    timeline = list(_timeline(model, run, len(beats))) if first_sample == 0 else []
    return Share(beats, mismatches, timeline)


def _timeline(model: CompiledModel, run: CoreRun, sample_count: int) -> Iterator[Activity]:
    input_layer = model.lowered.operations[0].layer  # a model begins by loading its inputs
    for row, writes in writes_by_row(model.schedule, model.number, run.trace):
        cycles_by_sample = np.array_split(writes["cycle"] - run.started[0], sample_count)
        for sample, cycles in enumerate(cycles_by_sample[:_TIMELINE_SAMPLES]):
            if len(cycles):
                yield Activity(
                    engine=row.owner.engine,
                    layer=row.operation.name,
                    sample=sample,
                    first=int(cycles[0]),
                    last=int(cycles[-1]),
                    is_input=row.operation.layer == input_layer,
                )
