"""Builds and simulates the MLPerf Tiny int8 models and MobileNetV2, and prints the tables of docs/figures.md."""

import argparse
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from markdown_table import print_table
from peers import ETHOS_U55, LATENCY_MS, VELA, vela_cell

import convloom
from convloom.boards.catalog import find_board
from convloom.cli.terminal import progress_on_stderr
from convloom.export.building import Built
from convloom.sim.simulation import Simulation

ROOT = Path(__file__).resolve().parents[1]
BOARD = "ulx3s-85f"
SMALLEST_BOARD = "icebreaker"
MODELS = {  # the names of each one's model and inputs
    "ResNet-8": ("mlperf_ic_resnet8_int8", "cifar10_100"),
    "Keywords": ("mlperf_kws_dscnn_int8", "keywords_12"),
    "Wake words": ("mlperf_vww_mobilenetv1_int8", "wake_words_4"),
    "Anomaly": ("mlperf_ad_autoencoder_int8", "anomaly_198"),
}
MOBILENET = "cfu_mobilenetv2_035_160_int8"
OFF_CHIP = {
    "MobileNetV2 at 224 on the 85F": ("coral_tf2_mobilenet_v2_224", BOARD),
    "ResNet-8 on the 25F": (MODELS["ResNet-8"][0], "ulx3s-25f"),
}
ROUTED = "Wake words"  # on several engines; the whole throughput table would take nine more bitstreams
RESOURCES = {"luts": "LUTs", "multipliers": "Multipliers", "block_rams": "Block RAMs"}
CAVEAT = (
    "convloom's figures come from RTL simulation and static timing, not from a board, and leave out the serial link "
    "and the host's softmax. The peers' latencies were measured on boards by their submitters. "
    "This is not an official MLPerf result."
)


@dataclass(frozen=True)
class Measurement:
    """One model on one board."""

    simulation: Simulation
    built: Built | None

    @property
    def latency_ms(self) -> float | None:
        return self.simulation.cycles / self.built.plan.design.clock_mhz / 1e3 if self.built else None

    @property
    def shapes(self) -> str:
        shapes = [config.shape for config in self.simulation.plan.design.engines]
        return " + ".join(f"{shape.x},{shape.m},{shape.c},{shape.q}" for shape in shapes)

    @property
    def clock(self) -> str:
        return _cell(self.built.plan.design.clock_mhz if self.built else None, ".1f")

    def column(self) -> dict[str, str]:
        """Its cells in a table of latencies, by their rows' titles."""
        simulation = self.simulation
        built = self.built
        plan = simulation.plan
        peak = sum(config.shape.macs for config in plan.design.engines)
        macs = plan.model.graph.macs
        predicted = asdict(plan.resources)
        used = {key: f"{built.resources[key]:,}" if built else "–" for key in RESOURCES}
        return {
            "MACs in the model": f"{macs:,}",
            "Engines: X,M,C,Q": self.shapes,
            "MACs a cycle": str(peak),
            "Inputs, all bit-exact": str(len(simulation.outputs)),
            "Accuracy on them": _cell(simulation.summary()["accuracy"], ".0%"),
            "**Cycles, simulated**": f"{simulation.cycles:,}",
            "Cycles, predicted": f"{plan.model.predicted_cycles:,}",
            "MAC utilization": f"{macs / peak / simulation.cycles:.0%}",
            **{f"{name}, routed (predicted)": f"{used[key]} ({predicted[key]:,})" for key, name in RESOURCES.items()},
            "Routed limit, MHz": _cell(built.fmax_mhz if built else None, ".1f"),
            "Clock, MHz": self.clock,
        }

    def streaming(self, title: str) -> dict[str, str]:
        """Its cells in the table of throughputs."""
        plan = self.simulation.plan
        interval = self.simulation.interval
        return {
            f"{title}: X,M,C,Q": self.shapes,
            f"{title}: interval (predicted)": f"{interval:,} ({plan.compiled.prediction.interval:,})",
            f"{title}: clock, MHz": self.clock if self.built else f"{plan.design.clock_mhz:g}, planned",
            f"**{title}: inferences a second**": f"{plan.design.clock_mhz * 1e6 / interval:,.0f}",
        }


def measure(model: Path, inputs: Path | None, board: str, *, build: bool, **steering: Any) -> Measurement:
    print(model.name, board, steering, file=sys.stderr)
    plan = convloom.plan(model, board=board, **steering)
    built = None
    with progress_on_stderr() as progress:
        if build:  # first, because off-chip cycles depend on the clock
            built = convloom.build(plan, ROOT / "build/bench" / board / f"{plan.design.id:08x}", progress=progress)
            plan = convloom.plan(model, design=built.plan.design)
        simulation = convloom.simulate(plan, inputs, progress=progress)
    if simulation.mismatches:
        sys.exit(f"{model.name} is not exact: {simulation.mismatches[0]}")
    return Measurement(simulation, built)


def engines_column(model: Path, *, build_one: bool, build_several: bool) -> dict[str, str]:
    """For throughput: one engine, and the planner's own choice of several, or else two."""
    chosen = len(convloom.plan(model, board=BOARD, objective="throughput").design.engines)
    one_engine = measure(model, None, BOARD, build=build_one, objective="throughput", engines=1)
    engines = None if chosen > 1 else 2
    several = measure(model, None, BOARD, build=build_several, objective="throughput", engines=engines)
    column = one_engine.streaming("One engine") | several.streaming("Several")
    return column | {"Engines that the planner picks": str(chosen)}


def by_row(columns: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Turns a table's columns into its rows."""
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
        rows = {}
        for title, arguments in commands.items():
            rows[title] = [f"{_seconds(arguments):.2f}" for _ in range(2)]
        return rows


def routing_tools() -> str:
    """The cache's keys hold these versions, so no figure can come from others."""
    versions = find_board(BOARD).family.tool_versions() | find_board(SMALLEST_BOARD).family.tool_versions()
    return ", ".join(f"{package} {version}" for package, version in versions.items())


def _seconds(arguments: Sequence[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "convloom", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def _cell(value: float | None, style: str) -> str:
    return "–" if value is None else format(value, style)


def print_with_latency(
    headings: Sequence[str], measurements: Sequence[Measurement], more_rows: dict[str, list[str]]
) -> None:
    rows = by_row([measurement.column() for measurement in measurements]) | more_rows
    rows["**Latency, ms**"] = [_cell(measurement.latency_ms, ".2f") for measurement in measurements]
    print_table(headings, rows)


def model_file(data: Path, name: str) -> Path:
    return data / f"models/{name}.tflite"


def print_against_peers(files: Sequence[tuple[Path, Path]], *, build: bool) -> None:
    """Two tables: the figures on `BOARD`, and the latencies beside those that others have published."""
    measurements = [measure(model, inputs, BOARD, build=build) for model, inputs in files]
    rows = by_row([measurement.column() for measurement in measurements])
    vela = f"Cycles of a 256-MAC Ethos-U55, as {VELA} estimates (with softmax)"
    rows[vela] = [vela_cell(model, ETHOS_U55) for model, _ in files]
    print_table([f"convloom on {BOARD}", *MODELS], rows)

    our_title = f"**convloom on {BOARD}**" if build else "convloom (not built, so no latency)"
    latencies = {our_title: [_cell(measurement.latency_ms, ".3f") for measurement in measurements]}
    for peer, published in LATENCY_MS.items():
        latencies[peer] = [_cell(milliseconds, ".3f") for milliseconds in published]
    print_table(["Latency, ms", *MODELS], latencies)


def print_smallest_board(files: Sequence[tuple[Path, Path]], *, build: bool) -> None:
    measurements = [measure(model, inputs, SMALLEST_BOARD, build=build) for model, inputs in files]
    flash_bytes = [f"{measurement.simulation.model.program.flash.nbytes:,}" for measurement in measurements]
    headings = [f"convloom on {SMALLEST_BOARD}", *MODELS]
    print_with_latency(headings, measurements, {"Bytes read from the flash": flash_bytes})


def print_off_chip(data: Path, *, build: bool) -> None:
    measurements = [measure(model_file(data, name), None, board, build=build) for name, board in OFF_CHIP.values()]
    print_with_latency(["With the SDRAM at 133 MHz", *OFF_CHIP], measurements, {})


def print_throughput(data: Path, *, build: bool, route_all: bool) -> None:
    names = {title: name for title, (name, _) in MODELS.items()}
    names["MobileNetV2"] = MOBILENET
    columns = []
    for title, name in names.items():
        build_one = build and route_all
        build_several = build and (route_all or title == ROUTED)
        columns.append(engines_column(model_file(data, name), build_one=build_one, build_several=build_several))
    print_table(["`--objective throughput`", *names], by_row(columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-build", action="store_true", help="skip place and route, and so the clock and latency")
    parser.add_argument("--route-all", action="store_true", help="also route every Design of the throughput table")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared", help="holds models/ and inputs/")
    arguments = parser.parse_args()
    data = arguments.data
    files = [(model_file(data, model), data / f"inputs/{inputs}.npz") for model, inputs in MODELS.values()]
    for path in chain.from_iterable(files):
        if not path.is_file():
            sys.exit(f"There is no {path}. The repository holds no MLPerf model or input; give --data their folder.")

    build = not arguments.no_build
    if build:
        print(f"Synthesized and routed with {routing_tools()}.", end="\n\n", flush=True)
    print_against_peers(files, build=build)
    print_smallest_board(files, build=build)
    print_off_chip(data, build=build)
    print_throughput(data, build=build, route_all=arguments.route_all)
    print(CAVEAT, end="\n\n")
    resnet, _ = files[0]
    print_table(["Seconds, for ResNet-8", "First run", "Second run"], tool_times(resnet))


if __name__ == "__main__":
    try:
        main()
    except convloom.ConvloomError as error:
        sys.exit(str(error))
