"""Writes a plan's Design, Programs, Verilog and bitstream to a folder."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from convloom.boards.board import Board
from convloom.boards.build import build_bitstream
from convloom.boards.bus.bus_core import find_bus
from convloom.boards.catalog import is_budget
from convloom.boards.link.protocol import DEFAULT_BAUD
from convloom.boards.link.uart import check_baud
from convloom.boards.toolchain.cache import cached
from convloom.boards.toolchain.eviction import holds
from convloom.boards.toolchain.verilog import SOURCES, to_verilog
from convloom.device.flashing import flash_image
from convloom.export.bus_files import bus_files
from convloom.folder import BITSTREAM, BUILT, DESIGN, LOG, RECORD, REPORT, VERILOG, Folder, program_stem
from convloom.model.errors import ConvloomError
from convloom.model.files import FilePath
from convloom.planner.design import Design
from convloom.planner.pipeline import Compiled
from convloom.planning import Plan
from convloom.summary import Summary

TOP = Path(VERILOG).stem
NAME = "convloom"
_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Written:
    """What `write_verilog` put in a folder."""

    plan: Plan  # with the Design as it is stored, and its folder
    files: tuple[Path, ...]
    changed_files: tuple[Path, ...] = field(default=(), kw_only=True)  # not as we wrote them, and left as they are

    def summary(self) -> Summary:
        return self.plan.summary() | {
            "files": [str(path) for path in self.files],
            "changed_files": [str(path) for path in self.changed_files],
        }


@dataclass(frozen=True)
class Built(Written):
    """What `build` put in a folder. The fields after `bitstream` are also those of the folder's build.json."""

    bitstream: Path
    fmax_mhz: float  # as routed; the Design has the PLL's clock
    resources: dict[str, int]
    portable: bool
    flash: bool = False  # whether the bitstream starts on the Program in the board's flash
    tools: dict[str, str] = field(default_factory=dict)  # the versions of Yosys and nextpnr that made it

    def summary(self) -> Summary:
        return super().summary() | {
            "fmax_mhz": self.fmax_mhz,
            "resources": self.resources,
            "portable": self.portable,
            "flash": self.flash,
            "tools": self.tools,
            "bitstream": str(self.bitstream),
        }


@dataclass(frozen=True)
class _Settings:
    """What a bitstream is built with, besides the Design."""

    clock_mhz: float | None  # None for as fast as it routes
    baud: int
    portable: bool
    flash: bool


@holds.command()
def write_verilog(
    plan: Plan,
    folder: FilePath,
    portable: bool = False,
    *,
    bus: str | None = None,
    name: str | None = None,
    force: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Written:
    """Writes the Design, each Program, and the core, with the chip's own cells unless `portable`.

    On a `bus` the core comes with a register map, a C driver and a test bench. It is then always portable, as it is
    for a budget. `name` begins the names of its modules and C symbols, so that different Designs can be used together.
    `force` allows it to replace the user's files, and to remove those of another Design.
    """
    name = NAME if name is None else name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ConvloomError(f"--name takes a letter and then up to 63 letters, digits or underscores; not '{name}'.")
    if bus is not None:
        find_bus(bus)
    top = f"{name}_{bus or 'core'}"
    verilog_name = f"{top}.v"
    portable = portable or bool(bus) or is_budget(plan.design.board)
    target = _target(plan, folder, force)
    design = _design_to_store(plan, target)

    files = _program_files(plan) | _design_file(design)
    if bus:
        files |= bus_files(plan, _programs_by_file_name(plan), bus, name)
    source = None if portable else _source(plan, target)
    earlier_files = source.ours() if source else {}
    changed = []
    if verilog_name in earlier_files:
        files[verilog_name] = earlier_files[verilog_name]
    elif source and _is_left_in_place(verilog_name, source, target):
        changed.append(verilog_name)
    else:
        target.check(design, {verilog_name: None, **files})
        files[verilog_name] = _verilog(plan, portable, progress, top, bus)
    return _store(plan.with_design(design, target.path), target, files, changed)


@holds.command()
def build(
    plan: Plan,
    folder: FilePath,
    *,
    clock_mhz: float | None = None,
    baud: int | None = None,
    portable: bool = False,
    seeds: int | None = None,
    flash: bool = False,
    force: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Built:
    """Writes what `write_verilog` does, and a bitstream that meets timing.

    The clock is `clock_mhz`, or the one that `plan` was given, or else as fast as the engine routes. A Design that was
    built before keeps its bitstream, unless another clock, baud rate or kind of cells is asked for, or a number of
    `seeds`: that many placements are then routed side by side, and the fastest is kept.
    With `flash` it gains the hardware that starts on a stored Program; `write_flash` stores both.
    """
    target = _target(plan, folder, force)
    design = plan.design
    board = plan.board
    _check_seeds(seeds)
    clock_mhz = _choose_clock(plan, board, clock_mhz, seeds)
    baud = _choose_baud(plan, board, baud)
    flash = _choose_flash(plan, board, flash)

    source = _source(plan, target)
    earlier_files = source.ours() if source else {}
    earlier = _earlier_settings(design, Folder(plan.stored.folder).ours() if plan.stored else earlier_files)
    settings = _Settings(clock_mhz, baud, portable=portable or earlier.portable, flash=flash or earlier.flash)
    may_keep = settings == earlier and not seeds and not plan.own_board  # the pins of a user's board may have changed

    files = _program_files(plan)
    changed = []
    if source and may_keep and all(name in earlier_files for name in BUILT):
        files |= {name: earlier_files[name] for name in BUILT}
        if VERILOG in earlier_files:
            files[VERILOG] = earlier_files[VERILOG]
        elif _is_left_in_place(VERILOG, source, target):
            changed.append(VERILOG)
        else:
            target.check(design, {VERILOG: None, **files, **_design_file(design)})
            files[VERILOG] = _verilog(plan, settings.portable, progress)
    else:
        board.platform()  # refuses the stored Design of a user's board, which has none
        target.check(design, dict.fromkeys([VERILOG, *BUILT, DESIGN]) | files)
        files[VERILOG] = _verilog(plan, settings.portable, progress)
        design, built_files = _route(plan, board, settings, seeds, progress)
        files |= built_files
    written = _store(plan.with_design(design, target.path), target, files | _design_file(design), changed)
    record = json.loads(files[RECORD])
    return Built(written.plan, written.files, target.path / BITSTREAM, **record, changed_files=written.changed_files)


def _target(plan: Plan, folder: FilePath, force: bool) -> Folder:
    """The folder to write to. No `force` gives up the one that was migrated, whose files cannot be made again."""
    target = Folder(folder, force=force)
    if plan.stored and target.design == plan.stored.design:
        raise ConvloomError(
            f"{target.path} holds the Design of format {plan.stored.design.format}, whose bitstream and Programs "
            f"cannot be made again, so it stays as it is. Give another folder, as in -o {plan.stored.new_folder}."
        )
    return target


def _check_seeds(seeds: int | None) -> None:
    if seeds is not None and not (isinstance(seeds, int) and 1 <= seeds <= _MOST_SEEDS):
        raise ConvloomError(f"--seeds must be a whole number from 1 to {_MOST_SEEDS}, not {seeds}.")


def _choose_clock(plan: Plan, board: Board, clock_mhz: float | None, seeds: int | None) -> float | None:
    """The clock that a build must meet, if any."""
    if clock_mhz is None:
        clock_mhz = plan.design.clock_mhz if _is_built(plan.design) and not seeds else plan.required_mhz
    if clock_mhz is not None:
        board.budget.check_clock(clock_mhz)
    return clock_mhz


def _choose_baud(plan: Plan, board: Board, baud: int | None) -> int:
    if baud is None:
        baud = (plan.stored or plan).design.baud or board.baud or DEFAULT_BAUD
    check_baud(baud)
    return baud


def _choose_flash(plan: Plan, board: Board, flash: bool) -> bool:
    """Whether to start from the flash: if asked to, if the weights are there, or if the board has no other way."""
    starts_only_from_flash = bool(board.flash and board.flash.only)
    if not (flash or plan.design.flash_address or starts_only_from_flash):
        return False
    for compiled in plan.programs:
        flash_image(compiled.program, plan.design).regions(board)  # what does not fit is refused before the long wait
    return True


def _earlier_settings(design: Design, earlier_files: Mapping[str, bytes]) -> _Settings:
    """What the Design was built with before. If it never was, the baud rate is 0, which no build asks for."""
    record = json.loads(earlier_files.get(RECORD, b"{}"))
    return _Settings(
        clock_mhz=design.clock_mhz,
        baud=design.baud or 0,
        portable=record.get("portable", False),
        flash=record.get("flash", False),
    )


def _route(
    plan: Plan, board: Board, settings: _Settings, seeds: int | None, progress: Callable[[str], None]
) -> tuple[Design, dict[str, bytes]]:
    """Makes a bitstream. Gives the Design with the clock and baud rate that it now has, and the files of `BUILT`."""
    routed = build_bitstream(
        plan.core,
        board,
        key=plan.core_key,
        baud=settings.baud,
        clock_mhz=settings.clock_mhz,
        memory_mhz=plan.design.memory_mhz,
        portable=settings.portable,
        boot=settings.flash,
        luts=plan.resources.luts,
        seeds=seeds,
        progress=progress,
    )
    record = {
        "fmax_mhz": routed.fmax_mhz,
        "resources": {name: getattr(routed, name) for name in ("luts", "flip_flops", "multipliers", "block_rams")},
        "portable": settings.portable,
        "flash": settings.flash,
        "tools": routed.tools,
    }
    files = {
        RECORD: json.dumps(record, indent=2).encode(),
        LOG: routed.log.read_bytes(),
        REPORT: routed.report.read_bytes(),
        BITSTREAM: routed.bitstream.read_bytes(),
    }
    return replace(plan.design, clock_mhz=routed.clock_mhz, baud=settings.baud), files


def _is_built(design: Design) -> bool:
    """Only a build gives a Design its baud rate."""
    return bool(design.baud)


def _design_to_store(plan: Plan, target: Folder) -> Design:
    """The plan's Design, unless the same hardware is built in `target` already and nothing asks for another clock."""
    stored = target.design
    has_own_clock = _is_built(plan.design) or plan.required_mhz
    if isinstance(stored, Design) and _is_built(stored) and not has_own_clock and _same_hardware(stored, plan.design):
        return stored
    return plan.design


def _same_hardware(first: Design, second: Design) -> bool:
    fields = ("board", "chip", "engines", "memory_mhz", "sdram")
    return all(getattr(first, name) == getattr(second, name) for name in fields)


def _design_file(design: Design) -> dict[str, bytes]:
    return {DESIGN: design.to_json().encode()}


def _program_files(plan: Plan) -> dict[str, bytes]:
    return {name: compiled.program.to_bytes() for name, compiled in _programs_by_file_name(plan).items()}


def _programs_by_file_name(plan: Plan) -> dict[str, Compiled]:
    """Names each Program's file after its models, with a number where two would share a name."""
    programs: dict[str, Compiled] = {}
    for number, compiled in enumerate(plan.programs, 1):
        stem = program_stem([model.graph.name for model in compiled.schedule.models])
        while f"{stem}.program" in programs:
            stem += f"-{number}"
        programs[f"{stem}.program"] = compiled
    return programs


def _source(plan: Plan, target: Folder) -> Folder | None:
    """Where the plan's Design was stored before. One that was planned just now has no files to keep."""
    if plan.folder:
        source = Folder(plan.folder)
    elif _is_built(plan.design):
        source = target
    else:
        return None
    return source if source.design == plan.design else None


def _is_left_in_place(verilog_name: str, source: Folder, target: Folder) -> bool:
    """Whether Verilog that is not as we wrote it stays. Adding a Program to its folder needs no new Verilog."""
    if target.force or not (target.path / verilog_name).is_file():
        return False
    return os.path.samefile(source.path, target.path)


def _verilog(
    plan: Plan, portable: bool, progress: Callable[[str], None], top: str = TOP, bus: str | None = None
) -> bytes:
    """The core's Verilog, from the cache if it is there."""
    board = None if portable else plan.board

    def fill(draft: Path) -> None:
        progress("Writing Verilog")
        platform = board.family.primitives() if board else None
        text = to_verilog(plan.core(bus), top, platform, joint="_" if bus else "__")
        (draft / VERILOG).write_text(text)

    cells = type(board.family).__name__ if board else "portable"
    inputs = [plan.core_key, SOURCES, top, cells]
    return (cached("verilog", inputs, fill) / VERILOG).read_bytes()


def _store(plan: Plan, target: Folder, files: Mapping[str, bytes], changed: list[str]) -> Written:
    target.write(plan.design, files)
    paths = tuple(target.path / name for name in sorted(files))
    return Written(plan, paths, changed_files=tuple(target.path / name for name in changed))
