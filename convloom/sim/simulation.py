"""Runs a model through compiled simulation of the generated RTL, and compares it with the numpy model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from amaranth.lib import wiring

from convloom.boards.flash.reader import FULL_RATE_HZ
from convloom.boards.sdram.with_sdram import WithSdram
from convloom.boards.toolchain.eviction import holds
from convloom.boards.with_flash import WithFlash
from convloom.model import golden
from convloom.model.errors import ConvloomError
from convloom.model.files import FilePath, check_destination
from convloom.model.runtime.compare import Comparison, compare_with_runtime
from convloom.planning import CompiledModel, Plan
from convloom.results import Results
from convloom.samples import Arrays, Source
from convloom.sim.batches import Activity, BatchRunner, simulated_memory_mhz
from convloom.sim.bench import CORE_BENCH
from convloom.sim.checking import Mismatch
from convloom.sim.compiling import compile_bench
from convloom.sim.measuring import Stopwatch, counter_columns
from convloom.summary import Summary


@dataclass(frozen=True)
class Simulation(Results):
    """What the simulated core did with one model's samples."""

    plan: Plan
    model: CompiledModel
    cycles: int  # from the first input beat to the last output beat, with no other task in flight
    interval: int  # between results
    layers: list[Summary]  # with the counters' cycles and reads
    mismatches: list[Mismatch]  # the first is where the hardware first went wrong
    scale_error: dict[str, float] | None  # against the exact model, if Scale_M is narrow
    timeline: list[Activity]  # of the first few samples
    runtime: Comparison | None = None  # of the numpy model with the framework's runtime, if that was asked for

    def summary(self) -> Summary:
        return super().summary() | {
            "cycles": self.cycles,
            "interval": self.interval,
            "latency_ms": self.cycles / self.plan.design.clock_mhz / 1e3,
            "mismatches": sum(mismatch.count for mismatch in self.mismatches),
            "first_mismatch": str(self.mismatches[0]) if self.mismatches else None,
            "scale_error": self.scale_error,
            "runtime": _runtime_summary(self.runtime) if self.runtime else None,
            "layers": self.layers,
        }


def simulate(plan: Plan, inputs: Source | None = None, **options: Any) -> Simulation:
    """Simulates the plan's one model on `inputs`, a file or arrays. The options are `simulate_interleaved`'s."""
    return simulate_interleaved(plan, [inputs], **options)[plan.model.number]


@holds.command()
def simulate_interleaved(
    plan: Plan,
    inputs: Sequence[Source | None] | None = None,
    *,
    vcd: FilePath | None = None,
    runtime: bool = False,
    stall_seed: int | None = None,
    platform: Any = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> list[Simulation]:
    """Feeds the core a sample of each model in turn, and checks every layer's every value.

    With `runtime` the numpy model is in turn compared with the framework's own runtime, on the same samples.
    With `stall_seed` all streams stall at random. `platform` supplies other multipliers and RAMs.
    """
    schedule = plan.compiled.schedule  # refuses a plan with several Programs
    samples = plan.samples(inputs)
    model_inputs = [model_samples.inputs for model_samples in samples]
    if vcd:
        check_destination(vcd, ".vcd")
    comparisons: list[Comparison | None] = [None] * len(plan.models)
    if runtime:
        comparisons = [_compare(model, model_inputs[model.number], progress) for model in plan.models]

    progress("Compiling the simulation")
    executable = compile_core(plan, platform, vcd=bool(vcd))
    stopwatch = Stopwatch(plan)
    runner = BatchRunner(plan, executable, model_inputs, stopwatch, stall_seed=stall_seed, vcd=vcd, progress=progress)
    batches = runner.run_all()

    first_run = batches[0].core_run  # the only one that is timed
    counters = counter_columns(schedule, first_run.counters)
    simulations = []
    for model in plan.models:
        shares = [batch.shares[model.number] for batch in batches]
        own_inputs = model_inputs[model.number]
        beats = np.concatenate([share.beats for share in shares])
        outputs = model.finish(beats[: len(own_inputs[0])])  # without the samples that were repeated for timing
        simulation = Simulation(
            plan=plan,
            model=model,
            all_outputs=outputs,
            labels=samples[model.number].labels,
            cycles=stopwatch.latency(first_run, model.number),
            interval=stopwatch.interval(first_run, model.number),
            layers=model.layers(**counters),
            mismatches=[mismatch for share in shares for mismatch in share.mismatches],
            scale_error=_scale_error(model, own_inputs, outputs),
            timeline=shares[0].timeline,
            runtime=comparisons[model.number],
        )
        simulations.append(simulation)
    return simulations


def compile_core(plan: Plan, platform: Any, *, vcd: bool) -> Path:
    """Compiles the core, with the controller of its flash or SDRAM if it has one."""
    design = plan.design
    memory_mhz = simulated_memory_mhz(design)

    def make_component() -> wiring.Component:
        if design.flash_address:
            return WithFlash(plan.core(), FULL_RATE_HZ)
        if memory_mhz:
            return WithSdram(plan.core(), memory_mhz, design.sdram)
        return plan.core()

    key = f"{plan.core_key} {memory_mhz} {design.sdram}"
    return compile_bench(make_component, CORE_BENCH, key=key, platform=platform, vcd=vcd)


def _compare(model: CompiledModel, inputs: Arrays, progress: Callable[[str], None]) -> Comparison:
    """Compares the numpy model with the framework's runtime."""
    if model.origin.path is None:
        raise ConvloomError(f"The runtime needs the file of {model.graph.name}. Plan it from its path.")
    if model.design.scale_bits != 31:
        raise ConvloomError("With 8-bit scales the hardware does not equal the runtime. Leave out --runtime.")
    progress("Comparing with the framework's runtime")
    return compare_with_runtime(model.origin.path, inputs)


def _runtime_summary(comparison: Comparison) -> Summary:
    """A tie that the runtime's own float errors decide is shown, but is no failure."""
    return {
        "name": comparison.runtime,
        "layers": [asdict(layer) for layer in comparison.layers],
        "failures": [layer.layer for layer in comparison.failures(count_ties=False)],
        "text": comparison.summary(),
    }


def _scale_error(model: CompiledModel, inputs: Arrays, outputs: Arrays) -> dict[str, float] | None:
    """How far narrow scales take the outputs from the exact model's: the share that differ, and by how much at most."""
    if model.design.scale_bits == 31:
        return None
    exact = golden.run(model.graph, inputs)
    differences = []
    for output, tensor in zip(outputs, model.graph.outputs, strict=True):
        widened = output.astype(np.result_type(output, int))  # so that the subtraction cannot wrap
        differences.append(np.abs(widened - exact[tensor]).ravel())
    errors = np.concatenate(differences)
    return {"share": float((errors > 0).mean()), "largest": errors.max().item()}
