"""The parameters of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import ClassVar

from amaranth import signed
from amaranth.lib import data
from amaranth.utils import ceil_log2

from convloom.hw.lib.buffer import Tiling
from convloom.hw.memory_port import PORT_BYTES
from convloom.hw.ports import BEAT_BYTES, MAX_ENGINES
from convloom.hw.scale_format import ScaleFormat

ROWS = 2  # of pixels in the array
WIDE_WEIGHT_BITS = 16  # of a depthwise weight, which takes two lanes
LUT_RAM_DEPTH = 16
RESIDUAL_FRACTION = 8  # fractional bits in the entries of a fused ADD's table
ResidualEntry = data.StructLayout(
    {
        "own": 18,  # what a result of the layer itself adds to the sum
        "other": 18,  # and what a value of the other feature map adds
    }
)
_DEPTHS = ("map_depth", "weight_depth", "scale_depth", "table_depth", "reuse_depth", "lookup_depth", "residual_depth")


@dataclass(frozen=True)
class Shape:
    """The size of an engine's MAC array: X columns × 2 rows of pixels, for M output channels.

    In each step it takes C input channels. Q requantizers take its sums away.

    Engines that write to each other's map buffers share the way there in time. Each has one of `write_slots`
    cycles, and so gives a word in that many cycles at most.
    """

    x: int
    m: int
    c: int
    q: int
    write_slots: int = 1
    weight_bits: int = 8

    def __post_init__(self) -> None:
        if not 1 <= self.x <= 16:
            raise ValueError(f"X must be from 1 to 16, not {self.x}")
        if self.m not in (4, 8, 16, 32, 64):
            raise ValueError(f"M must be 4, 8, 16, 32 or 64, not {self.m}")
        for name, value in (("C", self.c), ("Q", self.q)):
            if not 1 <= value <= self.m or self.m % value:
                raise ValueError(f"{name} must divide M = {self.m}, and {value} does not")
        if self.write_slots < 1:
            raise ValueError(f"write_slots must be at least 1, not {self.write_slots}")
        if self.weight_bits < 8:
            raise ValueError(f"weight_bits must be at least 8, not {self.weight_bits}")
        if self.q * self.write_slots > self.m:
            raise ValueError(f"Q must be at most M / {self.write_slots} = {self.m // self.write_slots}, not {self.q}")

    @property
    def pixels(self) -> int:
        return ROWS * self.x

    @property
    def macs(self) -> int:
        return self.pixels * self.m * self.c

    @property
    def weight_lanes(self) -> int:
        """The weights that a word of the weight buffer holds for each output channel."""
        return max(self.c, WIDE_WEIGHT_BITS // 8)

    @property
    def lane_bits(self) -> int:
        return ceil_log2(self.weight_lanes)

    @property
    def cells(self) -> int:
        """The array's accumulators. Where products share a multiplier, there is one spare channel: see `MacArray`."""
        channels = self.m + 1 if self.c > 1 else self.m
        return self.pixels * channels

    @property
    def array_multipliers(self) -> int:
        return self.cells * max(1, self.c // 2)

    @property
    def word(self) -> data.ArrayLayout:
        """M channels of one pixel."""
        return data.ArrayLayout(signed(8), self.m)

    @property
    def weights(self) -> data.ArrayLayout:
        """A word of the weight buffer."""
        return data.ArrayLayout(data.ArrayLayout(signed(self.weight_bits), self.weight_lanes), self.m)


@dataclass(frozen=True)
class PlaceInCore:
    """An engine's place among those of its core. The first has the input and output ports."""

    number: int = 0
    engines: int = 1
    address_bits: int = 0  # enough for the largest map buffer that it may write to; 0 if it writes only to its own


@dataclass(frozen=True)
class EngineConfig:
    """Everything that decides an engine's hardware. Depths are in words of each buffer."""

    shape: Shape
    ram_shapes: tuple[tuple[int, int], ...]  # each (width, depth) that a block RAM can take
    map_depth: int
    weight_depth: int
    scale_depth: int
    table_depth: int
    reuse_depth: int = 512
    sum_bits: int = 28
    index_bits: int = 12  # of loop counts and coordinates
    scale_bits: int = 31  # of Scale_M
    off_chip: bool = False  # with a DMA and a partial-sum FIFO
    lookup_depth: int = 0  # 0 leaves out the activation tables
    residual_depth: int = 0  # 0 leaves out the fused ADD
    soft_multipliers: int = 0  # of the array's multipliers, those made of LUTs
    hard_scales: bool = False  # each requantizer has four hard multipliers, not two
    in_core: PlaceInCore = PlaceInCore()
    few_partial_sums: bool = False  # their FIFO holds only a tile's or so, and takes no block RAM
    port_bytes: int = BEAT_BYTES  # in a beat of the port to off-chip memory

    # The buffers that this kind of engine cannot do without. Any other may have a depth of 0.
    required_depths: ClassVar[tuple[str, ...]] = (
        "map_depth",
        "weight_depth",
        "scale_depth",
        "table_depth",
        "reuse_depth",
    )

    def __post_init__(self) -> None:
        self._check_depths()
        self._check_widths()
        multipliers = self.shape.array_multipliers
        if not 0 <= self.soft_multipliers <= multipliers:
            raise ValueError(f"soft_multipliers must be from 0 to {multipliers}, not {self.soft_multipliers}")
        if self.port_bytes != BEAT_BYTES and not self.off_chip:
            raise ValueError("port_bytes is only for an engine with off-chip memory")

    def _check_depths(self) -> None:
        for name in _DEPTHS:
            depth = getattr(self, name)
            least = 1 if name in self.required_depths else 0
            if depth < least:
                raise ValueError(f"{name} must be at least {least}, not {depth}")
        if not self.ram_shapes:
            raise ValueError("ram_shapes must have at least one shape")
        for width, depth in self.ram_shapes:
            if width < 1 or depth < 1 or depth & (depth - 1):
                raise ValueError(
                    f"A block RAM must be at least 1 bit wide and a power of two deep, not {width} × {depth}"
                )

    def _check_widths(self) -> None:
        if not 8 <= self.sum_bits <= 32:
            raise ValueError(f"sum_bits must be from 8 to 32, not {self.sum_bits}")
        if self.index_bits < 1:
            raise ValueError(f"index_bits must be at least 1, not {self.index_bits}")
        if self.scale_bits not in (8, 31):
            raise ValueError(f"scale_bits must be 31 (exact) or 8, not {self.scale_bits}")
        if self.port_bytes not in PORT_BYTES or self.port_bytes > self.shape.m:
            raise ValueError(f"port_bytes must be 4, 8 or 16, and at most M = {self.shape.m}, not {self.port_bytes}")

    def tiling(self, width: int, depth: int) -> Tiling:
        return Tiling.smallest(width, depth, self.ram_shapes)

    def port_beats(self, buffer: Tiling) -> int:
        """The beats of off-chip memory that one of the buffer's words takes."""
        return ceil(buffer.width / 8 / self.port_bytes)

    @cached_property
    def scale_format(self) -> ScaleFormat:
        return ScaleFormat(self.scale_bits, self.hard_scales)

    @cached_property
    def maps(self) -> Tiling:
        return self.tiling(self.shape.word.size, self.map_depth)

    @cached_property
    def weights(self) -> Tiling:
        return self.tiling(self.shape.weights.size, self.weight_depth)

    @cached_property
    def scales(self) -> Tiling:
        return self.tiling(self.shape.q * self.scale_format.layout.size, self.scale_depth)

    @cached_property
    def lookups(self) -> Tiling:
        """One requantizer's copy of the activation tables."""
        return self.tiling(8, self.lookup_depth)

    @cached_property
    def residuals(self) -> Tiling:
        """The tables of fused ADDs, as they are filled. Each requantizer has a copy of each `residual_half`."""
        return self.tiling(ResidualEntry.size, self.residual_depth)

    @cached_property
    def residual_half(self) -> Tiling:
        return self.tiling(ResidualEntry["own"].width, self.residual_depth)

    @cached_property
    def table(self) -> Tiling:
        return self.tiling(8 * BEAT_BYTES, self.table_depth)

    @cached_property
    def reuse(self) -> Tiling:
        """One pixel's copy of the reuse FIFO."""
        return self.tiling(self.shape.word.size, self.reuse_depth)

    @cached_property
    def partial_sums(self) -> Tiling:
        shape = self.shape
        width = shape.q * self.scale_format.layout["bias"].width
        if self.few_partial_sums:
            return Tiling.of_luts(width, max(LUT_RAM_DEPTH, shape.pixels * shape.m // shape.q))
        return self.tiling(width, self.reuse_depth)

    @property
    def address_bits(self) -> int:
        """Of an address in its own map buffer."""
        return ceil_log2(self.maps.depth)

    @property
    def write_bits(self) -> int:
        """Of an address in any map buffer that it writes to."""
        return max(self.address_bits, self.in_core.address_bits)

    @property
    def position_bits(self) -> int:
        """Of a position in the reuse FIFO, with bits to spare for the sign of a distance."""
        return ceil_log2(self.reuse.depth) + 2

    @property
    def multipliers(self) -> int:
        """The hard multipliers of the array and the requantizers."""
        return self.shape.array_multipliers - self.soft_multipliers + self.shape.q * self.scale_format.multipliers


def as_one_core(engines: Sequence[EngineConfig]) -> tuple[EngineConfig, ...]:
    """The engines, each with its place in the core and its share of the write slots."""
    if not 1 <= len(engines) <= MAX_ENGINES:
        raise ValueError(f"A core must have from 1 to {MAX_ENGINES} engines, not {len(engines)}")
    if len({(engine.shape.m, engine.off_chip, engine.port_bytes, engine.scale_bits) for engine in engines}) > 1:
        raise ValueError("The engines of a core must agree in M, in their scales and in their use of off-chip memory")
    write_slots = len(engines)
    address_bits = max(engine.address_bits for engine in engines) if write_slots > 1 else 0
    return tuple(
        replace(
            engine,
            shape=replace(engine.shape, write_slots=write_slots),
            in_core=PlaceInCore(number=number, engines=len(engines), address_bits=address_bits),
        )
        for number, engine in enumerate(engines)
    )
