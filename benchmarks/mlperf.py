"""Builds and simulates the four MLPerf Tiny int8 models, and one from the SDRAM; prints Markdown tables."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from peers import LATENCY_MS, vela_cycles

import convloom
from convloom.building import Built
from convloom.simulation import Simulation
from convloom.terminal import progress_on_stderr

ROOT = Path(__file__).resolve().parents[1]
BOARD = "ulx3s-85f"
MODELS = {
    "ResNet-8": ("mlperf_ic_resnet8_int8", "cifar10_100"),
    "Keywords": ("mlperf_kws_dscnn_int8", "keywords_12"),
    "Wake words": ("mlperf_vww_mobilenetv1_int8", "wake_words_4"),
    "Anomaly": ("mlperf_ad_autoencoder_int8", "anomaly_198"),
}
OFF_CHIP = {"Wake words on the 25F": ("mlperf_vww_mobilenetv1_int8", "ulx3s-25f")}
RESOURCES = {"luts": "LUTs", "multipliers": "Multipliers", "block_rams": "Block RAMs"}
CAVEAT = (
    "convloom's figures come from RTL simulation and static timing, not from a board, and leave out the serial link "
    "and the host's softmax. The peers' latencies were measured on boards by their submitters. "
    "This is not an official MLPerf result."
)


@dataclass(frozen=True)
class Measurement:
    simulation: Simulation
    built: Built | None

    @property
    def latency_ms(self) -> float | None:
        return self.simulation.cycles / self.built.plan.design.clock_mhz / 1e3 if self.built else None

    def column(self) -> dict[str, str]:
        simulation, built, plan = self.simulation, self.built, self.simulation.plan
        shape, macs, accuracy = plan.design.engines[0].shape, plan.model.graph.macs, simulation.summary()["accuracy"]
        used, source = (built.resources, "routed") if built else (asdict(plan.resources), "predicted")
        return {
            "MACs in the model": f"{macs:,}",
            "X, M, C (MACs a cycle)": f"{shape.x}, {shape.m}, {shape.c} ({shape.macs})",
            "Inputs, all bit-exact": str(len(simulation.outputs)),
            "Accuracy on them": _cell(accuracy, ".0%"),
            "**Cycles, simulated**": f"{simulation.cycles:,}",
            "Cycles, predicted": f"{plan.model.predicted_cycles:,}",
            "MAC utilization": f"{macs / shape.macs / simulation.cycles:.0%}",
            **{f"{name}, {source}": f"{used[key]:,}" for key, name in RESOURCES.items()},
            "Routed limit, MHz": _cell(built.fmax_mhz if built else None, ".1f"),
            "Clock, MHz": _cell(built.plan.design.clock_mhz if built else None, ".1f"),
        }


def measure(model: Path, inputs: Path | None, board: str, *, build: bool) -> Measurement:
    print(model.name, board, file=sys.stderr)
    plan, built = convloom.plan(model, board=board), None
    with progress_on_stderr() as progress:
        if build:  # first, because off-chip cycles depend on the clock
            built = convloom.build(plan, ROOT / "build/bench" / board / model.stem, progress=progress)
            plan = convloom.plan(model, design=built.plan.design)
        simulation = convloom.simulate(plan, inputs, progress=progress)
    if simulation.mismatches:
        sys.exit(f"{model.name} is not exact: {simulation.mismatches[0]}")
    return Measurement(simulation, built)


def by_row(measurements: Sequence[Measurement]) -> dict[str, list[str]]:
    columns = [measurement.column() for measurement in measurements]
    return {row: [column[row] for column in columns] for row in columns[0]}


def tool_times(model: Path) -> dict[str, list[str]]:
    """Each command's wall time, start-up included, twice: the first run may have to fill the cache."""
    with TemporaryDirectory() as folder:
        target = [str(model), "--board", BOARD]
        commands = {
            "`--help`": ["--help"],
            "`plan`": ["plan", *target],
            "`verilog`": ["verilog", *target, "-o", folder],
            "`sim`, 4 random inputs, compiled before": ["sim", *target],
        }
        return {name: [f"{_seconds(arguments):.2f}" for _ in range(2)] for name, arguments in commands.items()}


def _seconds(arguments: Sequence[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "convloom", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def _cell(value: float | None, style: str) -> str:
    return "–" if value is None else format(value, style)


def print_table(headings: Sequence[str], rows: Mapping[str, Iterable[str]]) -> None:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    for cells in (headings, rule, *([name, *row] for name, row in rows.items())):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-build", action="store_true", help="skip place and route, and so the clock and latency")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared", help="holds models/ and inputs/")
    arguments = parser.parse_args()
    files = [
        (arguments.data / f"models/{model}.tflite", arguments.data / f"inputs/{inputs}.npz")
        for model, inputs in MODELS.values()
    ]
    if missing := [path for pair in files for path in pair if not path.is_file()]:
        sys.exit(f"There is no {missing[0]}. The repository holds no MLPerf model or input; give --data their folder.")

    build = not arguments.no_build
    measurements = [measure(model, inputs, BOARD, build=build) for model, inputs in files]
    vela = f"Cycles of a 256-MAC Ethos-U55, as Vela {metadata.version('ethos-u-vela')} estimates (with softmax)"
    rows = by_row(measurements) | {vela: [f"{vela_cycles(model):,}" for model, _ in files]}
    print_table([f"convloom on {BOARD}", *MODELS], rows)
    ours = "convloom (not built, so no latency)" if arguments.no_build else f"**convloom on {BOARD}**"
    latencies = {ours: tuple(measurement.latency_ms for measurement in measurements), **LATENCY_MS}
    print_table(["Latency, ms", *MODELS], {name: [_cell(ms, ".3f") for ms in row] for name, row in latencies.items()})
    streamed = [
        measure(arguments.data / f"models/{model}.tflite", None, board, build=build)
        for model, board in OFF_CHIP.values()
    ]
    latency = {"**Latency, ms**": [_cell(measurement.latency_ms, ".2f") for measurement in streamed]}
    print_table(["With the SDRAM at 100 MHz", *OFF_CHIP], by_row(streamed) | latency)
    print(CAVEAT, end="\n\n")
    print_table(["Seconds, for ResNet-8", "First run", "Second run"], tool_times(files[0][0]))


if __name__ == "__main__":
    try:
        main()
    except convloom.ConvloomError as error:
        sys.exit(str(error))
