"""Plans and simulates models that need off-chip memory, and prints each beside its limit and Arm's Ethos-U85."""

import argparse
import pkgutil
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from markdown_table import print_head, print_row
from peers import ETHOS_U85, VELA, vela_cell

import convloom

ROOT = Path(__file__).resolve().parents[1]
BOARD = "ulx3s-85f"
SMALL_BOARD = "ulx3s-25f"
CLOCK_MHZ = 140
HEADINGS = (
    "Model",
    "Planning, s",
    "Planning, MB",
    "Cycles, predicted",
    "Cycles, simulated",
    "Wrong values",
    "ms",
    "Limit, ms",
    "Set by",
    "Share of limit",
    "Traffic, kB",
    "Cycles, Ethos-U85",
)


@dataclass(frozen=True)
class Case:
    """A row of the table."""

    path: Path
    board: str = BOARD
    writer: str | None = None  # `module:function` that makes the file, if it is not a public one

    @property
    def title(self) -> str:
        return self.path.stem if self.board == BOARD else f"{self.path.stem} on {self.board}"


@dataclass(frozen=True)
class Measurement:
    planning_seconds: float
    planning_bytes: int  # the process's peak, with Python and its imports
    model: dict[str, Any]  # its entry in the plan's summary
    simulated_cycles: int | None = None
    wrong_values: int | None = None

    def cells(self) -> list[str]:
        limit = self.model["limit"]
        cycles = self.simulated_cycles or self.model["predicted_cycles"]
        return [
            f"{self.planning_seconds:.1f}",
            f"{self.planning_bytes / 1e6:,.0f}",
            _count(self.model["predicted_cycles"]),
            _count(self.simulated_cycles),
            _count(self.wrong_values),
            _milliseconds(cycles),
            _milliseconds(limit["cycles"]),
            limit["set_by"],
            f"{limit['cycles'] / cycles:.0%}",
            f"{self.model['traffic']['total'] / 1e3:,.0f}",
        ]


def _count(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def _milliseconds(cycles: int) -> str:
    return f"{cycles / CLOCK_MHZ / 1e3:.2f}"


def listed_cases(data: Path) -> list[Case]:
    public = data / "models"
    made = ROOT / "build"
    return [
        Case(public / "coral_tf2_mobilenet_v2_224.tflite"),
        Case(made / "resnet18_qdq.onnx", writer="resnet18:write_model"),
        Case(made / "yolov3_tiny.tflite", writer="yolov3_tiny:write_model"),
        Case(public / "coral_deeplabv3_segmentation_uint8.tflite"),
        Case(public / "cfu_presence_320x240_int8.tflite"),
        Case(public / "openmv_blazeface_front_128.tflite"),
        Case(public / "mlperf_ic_resnet_large_int8.tflite"),
        Case(public / "cfu_mobilenetv2_035_160_int8.tflite"),
        Case(public / "tinymaix_mobilenetv1_025_96_int8.tflite"),
        Case(public / "emza_ssd_slim_detector_int8.tflite"),
        Case(public / "mltk_keyword_spotting_on_off_v3.tflite"),
        Case(public / "mlperf_ic_resnet8_int8.tflite", SMALL_BOARD),
        Case(public / "mlperf_vww_mobilenetv1_int8.tflite", SMALL_BOARD),
    ]


def chosen_cases(names: Sequence[str], listed: list[Case]) -> list[Case]:
    if not names:
        return listed
    chosen = []
    for name in names:
        if Path(name).is_file():
            chosen.append(Case(Path(name)))
            continue
        matching = [case for case in listed if name in case.title]
        if not matching:
            titles = ", ".join(case.title for case in listed)
            sys.exit(f"'{name}' is neither a file nor part of a model's name. The models are {titles}.")
        chosen += matching
    return list(dict.fromkeys(chosen))


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A process starts with its parent's peak of memory, so this one leaves all heavy work and imports to others."""
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_model(writer: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pkgutil.resolve_name(writer)(path)


def measure(case: Case, simulate: bool) -> Measurement:
    from convloom.planning import plan
    from convloom.samples import random_inputs

    start = time.perf_counter()
    planned = plan(case.path, board=case.board, clock_mhz=CLOCK_MHZ)
    planned.model.program.to_bytes()  # a Program is written only when it is asked for
    seconds = time.perf_counter() - start
    peak_bytes = _peak_memory_bytes()
    (model,) = planned.summary()["models"]
    if not simulate:
        return Measurement(seconds, peak_bytes, model)

    simulation = convloom.simulate(planned, random_inputs(planned.model.graph, 1, seed=0))
    wrong_values = sum(mismatch.count for mismatch in simulation.mismatches)
    return Measurement(seconds, peak_bytes, model, simulation.cycles, wrong_values)


def _peak_memory_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def print_case(case: Case, *, simulate: bool) -> str | None:
    """Prints its row. Returns what went wrong, if anything did."""
    if case.writer and not case.path.exists():
        in_fresh_process(write_model, case.writer, case.path)
    try:
        measurement = in_fresh_process(measure, case, simulate)
    except convloom.ConvloomError as error:
        print_row([case.title] + ["–"] * (len(HEADINGS) - 1))
        return str(error)
    print_row([case.title, *measurement.cells(), vela_cell(case.path, ETHOS_U85)])
    if measurement.wrong_values:
        return f"{case.title} is not exact."
    return None


def print_notes(*, simulate: bool) -> None:
    source = "RTL simulation of one random input" if simulate else "the prediction"
    print(
        f"\nOn {BOARD} unless another board is named, at a planned {CLOCK_MHZ} MHz; nothing is routed. Times and "
        f"shares come from {source}, and leave out the host's steps, such as softmax. The last column is the estimate "
        f"of {VELA}, with those steps, for {ETHOS_U85}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="part of a listed model's name, or any model's file")
    parser.add_argument("--no-sim", action="store_true", help="skip the simulation, and go by the predicted cycles")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared", help="holds models/")
    arguments = parser.parse_args()
    cases = chosen_cases(arguments.names, listed_cases(arguments.data))
    simulate = not arguments.no_sim

    print_head(HEADINGS)
    problems = []
    for case in cases:
        if problem := print_case(case, simulate=simulate):
            problems.append(problem)
    print_notes(simulate=simulate)
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
