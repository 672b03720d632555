"""The ECP5's part of the build."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from amaranth import Instance, Module, Value

from convloom.boards.ecp5 import floorplan, netlist
from convloom.boards.ecp5.pll import Pll
from convloom.boards.ecp5.primitives import Ecp5Primitives
from convloom.boards.ecp5.sdram_cells import Ecp5SdramCells
from convloom.boards.family import Family
from convloom.boards.toolchain.cache import cached
from convloom.boards.toolchain.sdf_timing import corrected_clocks
from convloom.boards.toolchain.tools import yowasp
from convloom.planner.target.budget import Resources
from convloom.planner.target.sdram import Sdram

_FLIP_FLOP_KINDS = (
    "-cell $_DFF_?_ 01 -cell $_DFFE_??_ 01 -cell $_DFF_?P?_ r -cell $_DFFE_?P??_ r "
    "-cell $_SDFF_?P?_ r -cell $_SDFFE_?P??_ r"
)


class Ecp5(Family):
    """Lattice's LFE5U and LFE5UM."""

    primitives = Ecp5Primitives
    constraints = ".lpf"
    flip_flops = "TRELLIS_FF"
    nextpnr = "nextpnr_ecp5"
    nextpnr_files: ClassVar[Sequence[str]] = ("--lpf", "top.lpf", "--textcfg", "top.config")
    cells = {"luts": "TRELLIS_COMB", "flip_flops": "TRELLIS_FF", "multipliers": "MULT18X18D", "block_rams": "DP16KD"}  # noqa: RUF012
    target_mhz = 150
    # A tile's eight flip-flops share one reset. One whose reset few others have needs a nearly empty tile, which on
    # a full chip is far away. So such a reset becomes logic.
    before_flip_flops = (f"dfflegalize -minsrst 8 {_FLIP_FLOP_KINDS}",)
    rewriters = (floorplan, netlist)
    # At power-up the chip reads its flash at this clock, and not at 2.4 MHz. The next step, 62 MHz, is too fast for
    # the plain READ command, and `--spimode`, which picks another command, makes a load over JTAG fail.
    pack_options = ("--compress", "--freq", "38.8")

    def synth(self, *, portable: bool, wide_luts: bool) -> str:
        command = "synth_lattice -family ecp5 -top top"
        if not portable:
            command += " -nodsp"
        if not wide_luts:
            command += " -nowidelut"
        return command

    def nextpnr_options(self, platform: Any) -> list[str]:
        return [*_chip_options(platform), "--placer", "static", "--router", "router1"]

    def rewrite(self, top: dict[str, Any], platform: Any, chip: Resources, seed: int) -> None:
        netlist.absorb_gates(top)
        floorplan.place_hard_blocks(top, hard_sites(platform, chip), seed)
        netlist.localize_constants(top)

    def pll(self, input_mhz: float, limit_mhz: float) -> Pll:
        return Pll.at_most(input_mhz, limit_mhz)

    def pack(self, folder: Path, platform: Any) -> None:
        yowasp("ecppack", [*self.pack_options, "top.config", "top.bit"], folder)

    def sdram_cells(self, ports: Any, sdram: Sdram) -> Ecp5SdramCells:
        return Ecp5SdramCells(ports, sdram)

    def drive_flash_clock(self, m: Module, ports: Any, clock: Value) -> None:
        """The flash's clock pin belongs to the configuration logic, so only a special cell reaches it."""
        m.submodules.clock = Instance("USRMCLK", i_USRMCLKI=clock, i_USRMCLKTS=0)


class Ecp5With5G(Ecp5):
    """The LFE5UM5G, whose block RAMs have a third of grade 8's delays in nextpnr's tables.

    Its other cells have about 0.8 of theirs, so that is very likely an error. It is a grade 8 chip on a higher supply,
    which makes grade 8's own delays a safe bound.
    """

    nextpnr_files = (*Ecp5.nextpnr_files, "--sdf", "top.sdf")

    def clocks(self, folder: Path, target_mhz: float) -> dict[str, dict[str, float]]:
        return corrected_clocks(folder, with_grade_8_rams)


def with_grade_8_rams(kind: str, port: str, ps: float) -> float:
    """The `Correction` that gives an LFE5UM5G's block RAMs the delays of grade 8."""
    if kind != "DP16KD":
        return ps
    return 3.01 * (ps + 1)  # the tables round down to a whole picosecond


def _chip_options(platform: Any) -> list[str]:
    size = platform.device.lower().replace("lfe5u-", "").replace("lfe5", "").replace("f", "k")  # as in um5g-45k
    package = platform.package.replace("BG", "CABGA").replace("MG", "CSFBGA")
    return [f"--{size}", "--package", package, "--speed", platform.speed]


def hard_sites(platform: Any, chip: Resources) -> dict[str, list[str]]:
    """Where the chip's multipliers and block RAMs are. nextpnr tells, when it places as many as there are."""
    counts = {"MULT18X18D": chip.multipliers, "DP16KD": chip.block_rams}
    cells = {}
    for kind, count in counts.items():
        for index in range(count):
            cells[f"{kind}{index}"] = {"type": kind}
    options = [*_chip_options(platform), "--placer", "sa", "--no-route", "--json", "all.json", "--write", "placed.json"]

    def fill(draft: Path) -> None:
        (draft / "all.json").write_text(json.dumps({"modules": {"top": {"cells": cells}}}))
        yowasp("nextpnr_ecp5", options, draft)

    folder = cached("sites", [repr(counts), *options], fill)
    placed_cells = json.loads((folder / "placed.json").read_text())["modules"]["top"]["cells"].values()
    sites = {}
    for kind in counts:
        sites[kind] = sorted(cell["attributes"]["NEXTPNR_BEL"] for cell in placed_cells if cell["type"] == kind)
    return sites
