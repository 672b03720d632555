"""Boards from the user's own files and modules. Only a name that the user has just given is ever imported."""

import os
import pkgutil
import runpy
import traceback
from pathlib import Path
from typing import Any

from convloom.boards.board import Board
from convloom.boards.catalog import BOARDS, find_board, is_listed
from convloom.boards.family import Family
from convloom.model.errors import ConvloomError
from convloom.planner.design import Design, RetiredDesign
from convloom.planner.target.sdram import Sdram

VARIABLE = "BOARD"
_SLOWEST_OSCILLATOR_MHZ = 10


def given_board(given: str | os.PathLike[str] | Board) -> Board:
    """A listed board, or the user's own: `file.py`, `file.py:NAME`, `module:NAME` or the Board itself."""
    if isinstance(given, Board):
        board = given
    else:
        text = os.fspath(given)
        board = _load(text) if text.endswith(".py") or ":" in text else find_board(text)
    if not is_listed(board):
        _check(board)
    return board


def stored_board(design: Design | RetiredDesign, given: Board | None = None) -> Board:
    """The board of a Design. The user's own has no platform and no loader, unless it is `given` again."""
    if design.chip is None and not given:
        return find_board(design.board)
    sdram = None
    if design.memory_mhz:
        sdram = design.sdram
    elif given:
        sdram = given.sdram  # a Design that has no use for the SDRAM does not record it
    if given and (given.name, given.chip, given.sdram) != (design.board, design.chip, sdram):
        raise ConvloomError(
            f"This Design is for {design.board}, and {given.name} differs in its name, chip or SDRAM. "
            "Give the board that it was planned for, or plan a new Design."
        )
    return given or Board(design.board, str(design.chip), None, sdram=sdram)


def _load(text: str) -> Board:
    """Runs the file or imports the module that `text` names, and takes the Board from it."""
    if text.endswith(".py"):
        source = text
        variable = VARIABLE
    else:
        source, _, variable = text.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise ConvloomError(f"There is no board file {source}. Check the path.")
    try:
        board = runpy.run_path(source).get(variable) if is_file else pkgutil.resolve_name(text)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        cause = error if isinstance(error, ConvloomError) else f"{type(error).__name__}: {error}"
        place = f"{text}, line {lines[-1]}" if lines else text
        raise ConvloomError(f"Cannot load the board {place}: {cause}") from error
    if not isinstance(board, Board):
        raise ConvloomError(f"{source} must set {variable} to a convloom.Board. docs/boards.md has an example.")
    return board


def _check(board: Board) -> None:
    """Refuses now what would fail only once a build has begun, or on the bench."""
    if board.name in BOARDS:
        raise ConvloomError(f"{board.name} is the name of a listed board. Give yours another.")
    try:
        faults = _platform_faults(board, board.platform())
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        faults = [f"cannot be used ({error})"]
    if faults:
        raise ConvloomError(f"The platform of {board.name} {' and '.join(faults)}. Correct the board's file.")


def _platform_faults(board: Board, platform: Any) -> list[str]:
    """Where the platform disagrees with the board. Each fault ends a sentence that begins "The platform"."""
    device = board.family.device(platform)
    if device != board.chip:
        return [f"has an {device}, not an {board.chip}"]
    resources = ["uart"]
    if board.button:
        resources.append(board.button)
    if board.sdram:
        resources.append("sdram")
    missing = [name for name in resources if (name, 0) not in platform.resources]
    if missing:
        return [f"has no resource '{name}'" for name in missing]
    if platform.default_clk_frequency < _SLOWEST_OSCILLATOR_MHZ * 1e6:
        return [f"has an oscillator below the {_SLOWEST_OSCILLATOR_MHZ} MHz that the PLL needs"]
    if board.sdram:
        return _sdram_faults(board.sdram, board.family, platform)
    return []


def _sdram_faults(sdram: Sdram, family: Family, platform: Any) -> list[str]:
    has_sdram_cells = type(family).sdram_cells is not Family.sdram_cells
    if not has_sdram_cells:
        return ["has a chip on which convloom cannot drive an SDRAM"]
    ports = platform.request("sdram", dir="-")
    if len(ports.dq) != sdram.word_bits:
        return [f"has {len(ports.dq)} data pins for its SDRAM, not {sdram.word_bits}"]
    faults = []
    for name, pins, needed in (("banks", ports.ba, sdram.banks), ("rows", ports.a, sdram.rows)):
        addressable = 2 ** len(pins)
        if addressable < needed:
            faults.append(f"can address {addressable} SDRAM {name}, not {needed}")
    return faults
