"""A model's limit on a board: the longer of its products, and of its weights that cannot stay on chip.

It is a yardstick for every Design on that board, so it takes nothing from a Design but its clocks.
"""

from dataclasses import dataclass
from math import ceil

from convloom.hw import flash_port
from convloom.hw.ports import BEAT_BYTES
from convloom.model.graph import Graph, Weighted
from convloom.planner.design import Design
from convloom.planner.target.budget import Budget
from convloom.planner.target.resources import SOFT_LUTS

_MACS_PER_MULTIPLIER = 2
_MULTIPLIER_LUT_SHARE = 1 / 4  # the sums, the buffers and room to route take the rest
_WEIGHT_RAM_SHARE = 1 / 2  # of the block RAM; maps, scales and the layer table take the rest


@dataclass(frozen=True)
class Limit:
    macs: int
    macs_per_cycle: int
    streamed_bytes: int  # the weights that cannot stay on chip
    bytes_per_cycle: float | None  # None on a board that has nowhere else to keep them

    @property
    def product_cycles(self) -> int:
        return ceil(self.macs / self.macs_per_cycle)

    @property
    def weight_cycles(self) -> int:
        return ceil(self.streamed_bytes / self.bytes_per_cycle) if self.bytes_per_cycle else 0

    @property
    def cycles(self) -> int:
        return max(self.product_cycles, self.weight_cycles)

    @property
    def set_by(self) -> str:
        return "weights" if self.weight_cycles > self.product_cycles else "products"


def limit_of(graph: Graph, design: Design, budget: Budget) -> Limit:
    bytes_per_cycle = _peak_bytes_per_cycle(design, budget)
    streamed_bytes = 0
    if bytes_per_cycle:
        weight_bytes = sum(layer.weights.size for layer in graph.layers if isinstance(layer, Weighted))
        streamed_bytes = max(0, weight_bytes - _room_for_weights(budget))
    return Limit(graph.macs, peak_macs(budget), streamed_bytes, bytes_per_cycle)


def peak_macs(budget: Budget) -> int:
    """The MACs a cycle of the largest array that the chip has the multipliers for, hard or made of LUTs."""
    multipliers = budget.chip.multipliers
    if not budget.compact:  # a chip that small has no LUTs to spare
        multipliers += int(_MULTIPLIER_LUT_SHARE * budget.chip.luts / SOFT_LUTS)
    return _array_within(_MACS_PER_MULTIPLIER * multipliers)


def _array_within(macs: int) -> int:
    """The planner's arrays come in powers of two, and in one and a half times those."""
    power_of_two = 2 ** (macs.bit_length() - 1)
    between_powers = power_of_two * 3 // 2
    return between_powers if between_powers <= macs else power_of_two


def _room_for_weights(budget: Budget) -> int:
    room = int(_WEIGHT_RAM_SHARE * budget.block_ram_bytes)
    if budget.compact:
        room += budget.compact.bytes
    return room


def _peak_bytes_per_cycle(design: Design, budget: Budget) -> float | None:
    """At the pins of the board's SDRAM or flash, whether or not the Design uses it."""
    if design.memory_mhz:
        sdram = design.sdram
        memory_mhz = design.memory_mhz
    elif budget.memory:
        sdram = budget.memory.sdram
        memory_mhz = budget.memory.clock_mhz
    elif design.flash_address or (budget.compact and budget.compact.flash_bytes):
        return BEAT_BYTES / flash_port.BEAT_CYCLES
    else:
        return None
    return sdram.word_bits / 8 * memory_mhz / design.clock_mhz
