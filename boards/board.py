"""What convloom must know of a board, beyond its Amaranth platform. Importing this does not import Amaranth."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from convloom.boards.chips import CHIPS
from convloom.model.errors import ConvloomError
from convloom.planner.target.budget import Budget, CompactMemory, Memory, Resources
from convloom.planner.target.sdram import FASTEST_MHZ, Sdram

if TYPE_CHECKING:
    from convloom.boards.family import Family


@dataclass(frozen=True)
class Flash:
    """The SPI flash that the FPGA starts from."""

    size: int  # in bytes, up to 16 MiB
    swapped: bool = False  # the platform's `cipo` is the chip's input IO0, and its `copi` is IO1
    only: bool = False  # the FPGA can be configured from nowhere else, so every bitstream starts from it
    smallest_size: int | None = None  # where some boards are sold with a smaller chip


@dataclass(frozen=True)
class Board:
    """An FPGA board. Its oscillator, UART, LEDs, SDRAM and flash are found among its platform's resources.

    `platform_class` and `extras` may each be given as `module:name`, to be imported when they are used.
    """

    name: str
    chip: str
    platform_class: type | str | None  # None where only a stored Design tells of the board
    _: KW_ONLY
    loader: tuple[str, ...] = ()  # openFPGALoader's options for the board or its cable
    other_loader: tuple[str, ...] = ()  # those for another revision, used if no cable of the first kind is plugged in
    button: str | None = None  # the resource that resets the link and the core; by default, the platform's reset
    leds: bool = True
    baud: int | None = None  # where its serial bridge or its oscillator is too slow for the link's default
    advice: str = ""  # what to check on this board when it cannot be reached
    sdram: Sdram | None = None
    flash: Flash | None = None
    extras: Callable[[Any, Any], None] | str | None = None  # drives any other pins, given (module, platform)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", self.name):
            raise ConvloomError(f"A board's name takes up to 64 small letters, digits, - and _; not {self.name!r}.")
        if self.chip not in CHIPS:
            raise ConvloomError(
                f"There is no flow for the chip {self.chip!r}. Choose one of {', '.join(CHIPS)}, or use --budget."
            )
        has_options = all(isinstance(options, tuple | list) for options in (self.loader, self.other_loader))
        if not isinstance(self.sdram, Sdram | None) or not has_options:
            raise ConvloomError("A board's sdram must be a convloom.Sdram, and its loader a tuple of options.")
        if self.sdram and self.sdram.word_bits > 32:
            raise ConvloomError(f"A board's SDRAM must have 16 or 32 data pins, not {self.sdram.word_bits}.")

    @property
    def budget(self) -> Budget:
        """The board as the planner sees it."""
        chip = CHIPS[self.chip]
        return Budget(
            name=self.name,
            chip=chip.resources,
            reserved=chip.reserved,
            ram_shapes=chip.ram_shapes,
            clock_mhz=chip.clock_mhz,
            clock_range_mhz=chip.clock_range_mhz,
            memory=self._memory,
            compact=self._compact,
        )

    @property
    def _memory(self) -> Memory | None:
        if not self.sdram:
            return None
        return Memory(
            bytes=self.sdram.bytes,
            clock_mhz=FASTEST_MHZ,
            clock_range_mhz=(25, FASTEST_MHZ),
            reserved=Resources(luts=1200, multipliers=0, block_rams=0),
            widening=Resources(luts=500, multipliers=0, block_rams=0),
            sdram=self.sdram,
            port_bytes=self.sdram.port_bytes,
        )

    @property
    def _compact(self) -> CompactMemory | None:
        """The memory of a compact engine, on a chip that gets one."""
        ram_bytes = CHIPS[self.chip].single_port_bytes
        if not ram_bytes:
            return None
        # In the flash, commands lie past the stored Program, which is little larger than the RAM.
        flash_address = self.program_address + 2 * ram_bytes
        flash_bytes = max(0, self.flash.size - flash_address) if self.flash else 0
        return CompactMemory(ram_bytes, flash_address, flash_bytes)

    @property
    def family(self) -> "Family":
        family: Family = resolve(CHIPS[self.chip].family)()
        return family

    @property
    def program_address(self) -> int:
        """The byte of the flash at which a stored Program begins: past the chip's largest bitstream."""
        return CHIPS[self.chip].max_bitstream_bytes

    def require_flash(self) -> Flash:
        if self.flash is None:
            raise ConvloomError(
                f"The flash of {self.name} is not known. Set `flash` in its file, and give --board FILE.py."
            )
        return self.flash

    def platform(self, *, portable: bool = False) -> Any:
        """A new Amaranth platform, which supplies the vendor's multiplier and RAM unless `portable`."""
        if self.platform_class is None:
            raise ConvloomError(f"The pins of {self.name} are in its own file. Name that too, with --board FILE.py.")
        platform_class = resolve(self.platform_class)
        if not portable:
            platform_class = type(platform_class.__name__, (self.family.primitives, platform_class), {})
        return self.family.platform(platform_class)

    def memory_clock(self, mhz: float) -> float:
        """The SDRAM's clock as the PLL makes it, when it is asked for `mhz`."""
        self.budget.check_memory_clock(mhz)
        return self.family.pll(self.platform().default_clk_frequency / 1e6, mhz).output_mhz


def resolve(reference: Any) -> Any:
    """Imports what a string `module:name` names. Anything else is returned as it is."""
    return pkgutil.resolve_name(reference) if isinstance(reference, str) else reference
