"""What a chip offers, and what a Design takes of it."""

from dataclasses import dataclass, replace

from convloom.model.errors import ConvloomError
from convloom.planner.target.sdram import Sdram

_NARROWEST_PORT_BYTES = 4


@dataclass(frozen=True)
class Resources:
    """An amount of each of the things that a chip can run out of."""

    luts: int
    multipliers: int
    block_rams: int

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(
            luts=self.luts + other.luts,
            multipliers=self.multipliers + other.multipliers,
            block_rams=self.block_rams + other.block_rams,
        )


@dataclass(frozen=True)
class Memory:
    """A board's off-chip memory. `MemoryTiming` tells how fast it is."""

    bytes: int
    clock_mhz: float  # unless a slower one is asked for
    clock_range_mhz: tuple[float, float]
    reserved: Resources  # for its controller, in a Design that uses it
    widening: Resources  # more for each 4 bytes of the port beyond the first
    sdram: Sdram
    port_bytes: int  # of the widest port that it serves

    def port_choices(self, m: int) -> list[int]:
        """The widths to try for engines whose words have `m` bytes: the widest, and then the narrowest."""
        return sorted({min(m, self.port_bytes), _NARROWEST_PORT_BYTES}, reverse=True)

    def for_port(self, most_bytes: int) -> "Memory":
        """Behind the widest port that it serves, up to `most_bytes`."""
        return replace(self, port_bytes=min(most_bytes, self.port_bytes))


@dataclass(frozen=True)
class CompactMemory:
    """The memories for a compact engine, on a chip that is too small for a full one."""

    bytes: int  # of single-port RAM
    flash_address: int = 0  # in bytes: where the space for commands begins in the board's flash
    flash_bytes: int = 0  # of that space


@dataclass(frozen=True)
class Budget:
    """A board as the planner sees it."""

    name: str
    chip: Resources
    reserved: Resources  # for the board's top level and its link
    ram_shapes: tuple[tuple[int, int], ...]  # (width, depth) that one block RAM can take
    clock_mhz: float  # what a Design is planned at
    clock_range_mhz: tuple[float, float]
    memory: Memory | None = None
    compact: CompactMemory | None = None

    @property
    def block_ram_bytes(self) -> int:
        return self.chip.block_rams * max(width * depth for width, depth in self.ram_shapes) // 8

    def check_clock(self, mhz: float) -> None:
        self._check("clock", mhz, self.clock_range_mhz)

    def check_memory_clock(self, mhz: float) -> None:
        if self.memory is None:
            raise ConvloomError(f"{self.name} has no off-chip memory. Leave out --memory-clock.")
        self._check("memory clock", mhz, self.memory.clock_range_mhz)

    def _check(self, clock: str, mhz: float, range_mhz: tuple[float, float]) -> None:
        low, high = range_mhz
        if not low <= mhz <= high:
            raise ConvloomError(f"The {clock} on {self.name} must be from {low:g} to {high:g} MHz, not {mhz:g}.")
