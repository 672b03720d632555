"""The boards that convloom knows. Importing this does not import Amaranth."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from convloom.model.errors import ConvloomError
from convloom.planner.budget import Budget, Memory, Resources

ECP5_RAM_SHAPES = ((36, 512), (18, 1024), (9, 2048), (4, 4096), (2, 8192), (1, 16384))


@dataclass(frozen=True)
class Board:
    """The three names, each `module:Class`, are imported when they are used."""

    budget: Budget
    chip: str
    loader: str  # openFPGALoader's name for the board
    platform_name: str  # an Amaranth platform
    primitives_name: str  # the mix-in with the chip's multiplier and RAM
    wrapper_name: str  # the chip's top level, made from (core, baud=, clock_mhz=, memory_mhz=)

    @property
    def name(self) -> str:
        return self.budget.name

    def platform(self, *, portable: bool = False) -> Any:
        """A new Amaranth platform, which supplies the vendor's multiplier and RAM unless `portable`."""
        base = pkgutil.resolve_name(self.platform_name)
        if portable:
            return base()
        return type(base.__name__, (pkgutil.resolve_name(self.primitives_name), base), {})()

    def memory_clock(self, mhz: float) -> float:
        """What the PLL makes of it."""
        from convloom.boards.pll import Pll

        self.budget.check_memory_clock(mhz)
        return Pll.at_most(self.platform().default_clk_frequency / 1e6, mhz).output_mhz

    def wrap(self, core: Any, *, baud: int, clock_mhz: float, memory_mhz: float | None = None) -> Any:
        return pkgutil.resolve_name(self.wrapper_name)(core, baud=baud, clock_mhz=clock_mhz, memory_mhz=memory_mhz)


def _ulx3s(size: int, chip: Resources) -> Board:
    reserved = Resources(luts=1100, multipliers=0, block_rams=2)
    sdram = Memory(32 * 2**20, 100, (25, 100), reserved=Resources(luts=1200, multipliers=0, block_rams=0))
    return Board(
        # nextpnr does not time the path between a multiplier's own registers, so no faster clock is claimed.
        Budget(
            f"ulx3s-{size}f", chip, reserved, ECP5_RAM_SHAPES, clock_mhz=100, clock_range_mhz=(25, 180), memory=sdram
        ),
        chip=f"LFE5U-{size}F",
        loader="ulx3s",
        platform_name=f"amaranth_boards.ulx3s:ULX3S_{size}F_Platform",
        primitives_name="convloom.boards.ecp5:Ecp5Primitives",
        wrapper_name="convloom.boards.ulx3s:Ulx3sTop",
    )


BOARDS: dict[str, Board] = {
    board.name: board
    for board in (
        _ulx3s(12, Resources(luts=24_288, multipliers=28, block_rams=56)),  # the 25F's die, and nextpnr uses all of it
        _ulx3s(25, Resources(luts=24_288, multipliers=28, block_rams=56)),
        _ulx3s(45, Resources(luts=43_848, multipliers=72, block_rams=108)),
        _ulx3s(85, Resources(luts=83_640, multipliers=156, block_rams=208)),
    )
}


def is_budget(name: str) -> bool:
    """Whether it is the text of a budget, which a Design can have in place of a board."""
    return "=" in name


def find_board(name: str) -> Board:
    if is_budget(name):
        raise ConvloomError(
            f"Only a board has a bitstream and a memory clock, and {name} is a budget. "
            "Use `convloom verilog` and your vendor's tools, or give --board."
        )
    if name.lower() not in BOARDS:
        raise ConvloomError(f"There is no board '{name}'. Choose one of {', '.join(BOARDS)}.")
    return BOARDS[name.lower()]
