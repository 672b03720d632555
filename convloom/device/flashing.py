"""Stores a Design's bitstream and a Program in a board's flash, so that it starts by itself."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from convloom.boards.board import Board
from convloom.boards.flash.image import BLANK, FlashImage, Region, erased_range
from convloom.device.flash_backup import Backup, save_backup
from convloom.device.openfpgaloader import Loader
from convloom.folder import BITSTREAM, RECORD, Folder
from convloom.model.errors import ConvloomError
from convloom.planner.codegen.program import Program
from convloom.planner.design import Design, RetiredDesign
from convloom.planning import Plan
from convloom.stored import StoredPlan
from convloom.summary import Summary

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flashed:
    """What `write_flash` wrote, and the copy of what was there before."""

    plan: Plan | StoredPlan
    regions: tuple[Region, ...]
    backup: Backup

    def summary(self) -> Summary:
        regions = [{"name": name, "address": address, "bytes": len(content)} for name, address, content in self.regions]
        backup = {
            "file": str(self.backup.path),
            "address": self.backup.address,
            "bytes": self.backup.size,
            "restore": self.backup.restore,
            "advice": self.backup.advice,
        }
        return self.plan.summary() | {"regions": regions, "backup": backup}


def flash_image(program: Program, design: Design | RetiredDesign) -> FlashImage:
    """All that the flash holds for one Program. Building, writing and running take it from here alone."""
    weights = []
    if program.flash.size:
        weights.append(Region("the weights", design.flash_address, program.flash.tobytes()))
    return FlashImage(program.beats, weights)


def write_flash(
    plan: Plan | StoredPlan, *, program_only: bool = False, progress: Callable[[str], None] = lambda stage: None
) -> Flashed:
    """Writes the bitstream in the Design's folder and the plan's Program, and reads each back.

    First it saves all that it will erase: in that folder, or in the current one if the plan has none.
    With `program_only` the flash keeps its bitstream: one that was written before, or your own.
    """
    if isinstance(plan, Plan):
        plan = plan.stored or plan
    board = plan.board
    image = flash_image(plan.program, plan.design)
    regions = image.regions(board, b"" if program_only else _bitstream(plan))
    loader = Loader(board)
    if isinstance(plan, StoredPlan):
        _log.warning(
            f"This Design has format {plan.design.format}, so the flash gets the Program that its folder holds, "
            "without any later change to the model. `convloom run` checks that the two still agree."
        )

    progress("Saving what the flash holds")
    folder = plan.folder or Path()
    backup = _back_up(regions, board, loader, folder)

    program_region = regions[-1]
    try:
        for region in regions:
            progress(f"Writing and checking {region.name}")
            if image.data and region == image.data[0]:
                # Blanks the old Program: if we are stopped from here on, it must not run on data that is not its own.
                loader.store_region(program_region._replace(content=BLANK * 256))
            if region.address == 0:
                loader.store_bitstream(folder / BITSTREAM)
            else:
                loader.store_region(region)
    except (ConvloomError, OSError) as error:
        raise ConvloomError(f"{error}\n{backup.advice}") from error
    return Flashed(plan, tuple(regions), backup)


def _back_up(regions: Sequence[Region], board: Board, loader: Loader, folder: Path) -> Backup:
    """Saves all that writing the regions will erase, and checks that the flash chip is large enough for them."""
    erased = erased_range(regions)
    try:
        dump = loader.read_flash(erased.start, len(erased))
        _check_chip_size(board, dump.chip_bytes, erased.stop)
        return save_backup(dump.content, erased.start, folder, loader)
    except ConvloomError as error:
        raise ConvloomError(f"{error}\nNothing was written to the flash.") from error
    except OSError as error:
        raise ConvloomError(
            f"Cannot save what the flash holds in {folder.resolve()}: {error}. Nothing was written to the flash. "
            "Make room there and in the folder for temporary files, or copy the Design to a folder that you may write."
        ) from error


def _check_chip_size(board: Board, chip_bytes: int | None, needed_bytes: int) -> None:
    """A chip ignores the address bits that it lacks, so a write past its end would land on the bitstream."""
    if chip_bytes is not None:
        cause = f"The flash chip of this {board.name} holds only"
    else:
        flash = board.require_flash()
        chip_bytes = flash.smallest_size or flash.size
        cause = f"openFPGALoader does not know this flash chip's size, and some {board.name} boards have only"
    if needed_bytes > chip_bytes:
        raise ConvloomError(
            f"{cause} {chip_bytes / 2**20:g} MiB, but {needed_bytes / 2**20:g} MiB are needed. "
            "Use a smaller model or another board, or run without the flash."
        )


def _bitstream(plan: Plan | StoredPlan) -> bytes:
    """The one in the Design's folder, which must have been built to start from the flash."""
    built = Folder(plan.folder).ours() if plan.folder else {}
    if BITSTREAM not in built or not json.loads(built.get(RECORD, b"{}")).get("flash"):
        raise ConvloomError(
            "This Design has no bitstream that starts from flash. Make one with `convloom build --flash`, or give "
            "--program-only if the flash holds your own."
        )
    return built[BITSTREAM]
