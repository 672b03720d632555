"""Runs a model through compiled simulation of the generated RTL, and compares it with the numpy model."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import ceil
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convloom.bench import CORE_BENCH, CoreRun, run_core, start_vcd
from convloom.boards.sdram import WithSdram
from convloom.checking import Mismatch, check_trace, compare, writes_by_row
from convloom.hw.ports import CounterIndex
from convloom.model import golden
from convloom.planning import CompiledModel, FilePath, Plan
from convloom.results import Results, each_models, in_turns
from convloom.simulator import compile_bench

_BATCH_WRITES = 2_000_000  # keeps a batch's trace to some tens of megabytes
_SHOWN_SAMPLES = 4


class Activity(NamedTuple):
    """The cycles of a row's first and last write, counted from the first input beat."""

    engine: int
    layer: str
    sample: int
    first: int
    last: int


@dataclass(frozen=True)
class Simulation(Results):
    cycles: int  # from the first input beat to the last output beat, with no other task in flight
    interval: int  # between results
    layers: list[dict[str, Any]]  # with the counters' cycles and reads
    mismatches: list[Mismatch]  # the first is where the hardware first went wrong
    scale_error: dict[str, float] | None  # against the exact model, if Scale_M is narrow
    timeline: list[Activity]  # of the first few samples

    def summary(self) -> dict[str, Any]:
        return super().summary() | {
            "cycles": self.cycles,
            "interval": self.interval,
            "latency_ms": self.cycles / self.plan.design.clock_mhz / 1e3,
            "mismatches": sum(mismatch.count for mismatch in self.mismatches),
            "first_mismatch": str(self.mismatches[0]) if self.mismatches else None,
            "scale_error": self.scale_error,
            "layers": self.layers,
        }


def simulate(plan: Plan, inputs: FilePath | ArrayLike | None = None, **options: Any) -> Simulation:
    """Simulates the plan's one model on `inputs`, a file or an array. The options are `simulate_interleaved`'s."""
    return simulate_interleaved(plan, [inputs], **options)[plan.model.number]


def simulate_interleaved(
    plan: Plan,
    inputs: Sequence[FilePath | ArrayLike | None] | None = None,
    *,
    vcd: FilePath | None = None,
    stall_seed: int | None = None,
    platform: Any = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> list[Simulation]:
    """Feeds the core a sample of each model in turn, and checks every layer's every value.

    With `stall_seed` all streams stall at random. `platform` supplies other multipliers and RAMs.
    """
    compiled, design, models = plan.compiled, plan.design, plan.models
    xs, labels = zip(*plan.samples(inputs), strict=True)
    waveform = None if vcd is None else start_vcd(Path(vcd))
    progress("Compiling the simulation")
    memory_mhz = design.memory_mhz
    make = (lambda: WithSdram(plan.core(), memory_mhz)) if memory_mhz else plan.core
    executable = compile_bench(make, CORE_BENCH, key=f"{plan.core_key} {memory_mhz}", platform=platform, vcd=bool(vcd))
    program, schedule, finished, total = compiled.program, compiled.schedule, count(1), sum(map(len, xs))
    counted = [2 * len(entries) for entries in schedule.entries]
    indices = [CounterIndex.const({"engine": e, "index": i}).as_bits() for e, n in enumerate(counted) for i in range(n)]
    # Where tasks overlap, a latency needs one that goes alone, and an interval needs every stage full twice.
    overlapping = schedule.stages > 1 or len(models) > 1
    timed = 1 + overlapping + schedule.stages

    def run(first: int) -> tuple[CoreRun, list[_Share]]:
        batches = [x[first : first + size] for x in xs]
        if not first:
            batches = [np.resize(x, (max(len(x), timed), *x.shape[1:])) for x in batches]
        tasks, beats = (
            in_turns(list(map(len, batches))),
            [model.encode(x) for model, x in zip(models, batches, strict=True)],
        )
        result = run_core(
            executable,
            program.beats,
            [beats[model][sample] for model, sample in tasks],
            word_bytes=design.word_bytes,
            engines=len(design.engines),
            counters=indices,
            alone=len(models) * (overlapping and not first),
            patience=4 * (max(compiled.prediction.latencies) + compiled.prediction.interval) + 10_000,
            stall_seed=stall_seed,
            engine_mhz=design.clock_mhz,
            memory_mhz=memory_mhz or design.clock_mhz,
            vcd=waveform,
            on_sample=lambda _: progress(f"Simulating: {min(next(finished), total)} of {total} samples"),
        )
        shares = [_share(model, x, result, tasks, first) for model, x in zip(models, batches, strict=True)]
        return replace(result, trace=result.trace[:0].copy()), shares

    workers, most = os.cpu_count() or 1, max(map(len, xs))
    size = most if vcd else max(timed, min(ceil(most / workers), _BATCH_WRITES // sum(compiled.prediction.latencies)))
    with ThreadPool(workers) as pool:  # unlike an executor, it does not wait for its threads after Ctrl-C
        runs = list(pool.imap(run, range(0, most, size)))

    head, results = runs[0][0], []
    counters = np.split(head.counters, np.cumsum(counted)[:-1])
    columns = {
        "cycles": [each[0::2].tolist() for each in counters],
        "reads": [each[1::2].tolist() for each in counters],
    }
    for number, (model, x) in enumerate(zip(models, xs, strict=True)):
        shares = [each[number] for _, each in runs]
        outputs = model.finish(np.concatenate([share.beats for share in shares])[: len(x)])
        ends = head.finished[: timed * len(models)][number :: len(models)]
        simulation = Simulation(
            plan,
            model,
            outputs,
            labels[number],
            cycles=int(ends[0] - head.started[number] + 1),
            interval=int(np.diff(ends[overlapping:]).max()),
            layers=model.layers(**columns),
            mismatches=[mismatch for share in shares for mismatch in share.mismatches],
            scale_error=_scale_error(model, x, outputs),
            timeline=shares[0].timeline,
        )
        results.append(simulation)
    return results


class _Share(NamedTuple):
    """One model's, of a run."""

    beats: NDArray[np.uint32]
    mismatches: list[Mismatch]
    timeline: list[Activity]


def _share(model: CompiledModel, x: NDArray[np.int8], run: CoreRun, tasks: list[tuple[int, int]], first: int) -> _Share:
    beats = each_models(run.outputs, tasks, model)
    if not len(x):
        return _Share(beats, [], [])
    tensors = golden.run(model.graph, [x], model.design.scale_bits)
    mismatches = list(check_trace(model.schedule, model.number, run.trace, tensors, first))
    mismatches += compare("output", model.decode(beats), tensors[model.lowered.result], first)
    return _Share(beats, mismatches, [] if first else list(_timeline(model, run, len(x))))


def _timeline(model: CompiledModel, run: CoreRun, samples: int) -> Iterator[Activity]:
    for row, writes in writes_by_row(model.schedule, model.number, run.trace):
        for sample, cycles in enumerate(np.array_split(writes["cycle"] - run.started[0], samples)[:_SHOWN_SAMPLES]):
            if len(cycles):
                yield Activity(row.owner.engine, row.operation.name, sample, int(cycles[0]), int(cycles[-1]))


def _scale_error(model: CompiledModel, x: NDArray[np.int8], outputs: NDArray[np.int8]) -> dict[str, float] | None:
    if model.design.scale_bits == 31:
        return None
    errors = np.abs(outputs.astype(np.int64) - golden.run(model.graph, [x])[model.graph.outputs[0]])
    return {"share": float((errors > 0).mean()), "largest": int(errors.max())}
