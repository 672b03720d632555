"""nextpnr: from a netlist to a routed ECP5, and what its report says."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convloom.boards import floorplan, netlist
from convloom.boards.cache import cached
from convloom.boards.tools import yowasp
from convloom.model.errors import ConvloomError
from convloom.planner.budget import Resources

CELLS = {"TRELLIS_COMB": "LUTs", "TRELLIS_FF": "flip-flops", "MULT18X18D": "multipliers", "DP16KD": "block RAMs"}

_STAGES = {"Packing IOs": "packing", "Running Static placer": "placing", "Running simulated annealing": "refining"}
_USE = re.compile(rf"Info:\s+({'|'.join(CELLS)}):\s+(\d+)/\s*(\d+)")
_ARCS_LEFT = re.compile(r"Info: +\d+ \|[ \d]+\|[ \d]+\| +(\d+)\|")
_PATIENCE = 10  # of the router's reports, each a thousand connections, with no fewer left than before


class Congested(ConvloomError):
    """The router goes round in circles, which it would do for ever."""


@dataclass(frozen=True)
class Routed:
    config: Path  # the chip in Trellis's text form
    log: Path
    report: Path
    fmax_mhz: float  # of the engine's clock
    faults: tuple[str, ...]  # timing failures that a slower engine clock would not cure
    cells: dict[str, int]
    memory_fmax_mhz: float | None = None


def route(
    synthesized: Path,
    constraints: str,
    platform: Any,
    chip: Resources,
    *,
    target_mhz: float,
    seed: int,
    progress: Callable[[str], None],
) -> Routed:
    """Places and routes the netlist, whose PLL gives the engine `target_mhz`. Missing that clock is not an error."""
    options = [
        *_chip(platform),
        "--placer",
        "static",
        "--router",
        "router1",
        "--seed",
        str(seed),
        "--timing-allow-fail",
    ]
    options += ["--lpf", "top.lpf", "--textcfg", "top.config", "--report", "report.json", "--log", "nextpnr.log"]
    options += ["--no-print-critical-path-source"]
    left: list[int] = []

    def follow(line: str) -> None:
        if (use := _USE.match(line)) and int(use[2]) > int(use[3]):
            raise ConvloomError(
                f"The design needs {int(use[2]):,} {CELLS[use[1]]} and the {platform.device} has {int(use[3]):,}. "
                "Choose a larger board or a smaller --shape."
            )
        stages = [stage for text, stage in _STAGES.items() if text in line]
        for count in map(int, _ARCS_LEFT.findall(line)):
            stages.append(f"routing, {count:,} connections left")
            left.append(count)
            if len(left) - 1 - left.index(min(left)) >= _PATIENCE:
                raise Congested("The design is too congested to route. Choose a larger board or a smaller --shape.")
        for stage in stages:
            progress(f"Place and route, seed {seed}: {stage}")

    def fill(draft: Path) -> None:
        progress(f"Place and route, seed {seed}: multipliers and RAMs")
        (draft / "top.lpf").write_text(constraints)
        design = json.loads(synthesized.read_text())
        top = design["modules"]["top"]
        netlist.absorb_gates(top)
        floorplan.place_hard_blocks(top, sites, seed)
        netlist.localize_constants(top)
        (draft / "top.json").write_text(json.dumps(design))
        yowasp("nextpnr_ecp5", [*options, "--json", "top.json"], draft, on_line=follow)
        (draft / "top.json").unlink()

    sites = hard_sites(platform, chip)
    files = (Path(str(file)).read_bytes() for file in (synthesized, floorplan.__file__, netlist.__file__))
    inputs: list[str | bytes] = [*files, constraints, *options]
    return read_routed(cached("routing", inputs, fill), target_mhz)


def _chip(platform: Any) -> list[str]:
    size = platform.device.split("-")[1].replace("F", "k")
    return [f"--{size}", "--package", platform.package.replace("BG", "CABGA"), "--speed", platform.speed]


def hard_sites(platform: Any, chip: Resources) -> dict[str, list[str]]:
    """Where the chip's multipliers and block RAMs are. nextpnr tells, when it places as many as there are."""
    counts = {"MULT18X18D": chip.multipliers, "DP16KD": chip.block_rams}
    cells = {f"{kind}{index}": {"type": kind} for kind, count in counts.items() for index in range(count)}
    options = [*_chip(platform), "--placer", "sa", "--no-route", "--json", "all.json", "--write", "placed.json"]

    def fill(draft: Path) -> None:
        (draft / "all.json").write_text(json.dumps({"modules": {"top": {"cells": cells}}}))
        yowasp("nextpnr_ecp5", options, draft)

    placed = json.loads((cached("sites", [repr(counts), *options], fill) / "placed.json").read_text())
    found = placed["modules"]["top"]["cells"].values()
    return {
        kind: sorted(cell["attributes"]["NEXTPNR_BEL"] for cell in found if cell["type"] == kind) for kind in counts
    }


def read_routed(folder: Path, target_mhz: float) -> Routed:
    log, report = folder / "nextpnr.log", folder / "report.json"
    results = json.loads(report.read_text())
    clocks = results["fmax"]
    (engine,) = (name for name, clock in clocks.items() if math.isclose(clock["constraint"], target_mhz, rel_tol=0.01))
    memory = next((name for name in clocks if "memory" in name and name != engine), None)
    faults = [
        f"clock {name} reaches {clock['achieved']:.1f} of its {clock['constraint']:g} MHz"
        + " (ask for a slower --memory-clock)" * (name == memory)
        for name, clock in clocks.items()
        if name != engine and clock["achieved"] < clock["constraint"]
    ]
    if "Hold/min time violation" in log.read_text():
        faults.append("a path violates its hold time")
    cells = {cell: results["utilization"][cell]["used"] for cell in CELLS}
    memory_mhz = clocks[memory]["achieved"] if memory else None
    return Routed(folder / "top.config", log, report, clocks[engine]["achieved"], tuple(faults), cells, memory_mhz)
