"""A memory of any size, tiled from block RAMs."""

from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import Any

from amaranth import Array, Cat, Module, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2, exact_log2

from convloom.hw.lib.pipeline import delay, fan_out, register
from convloom.hw.lib.primitives import Ram

_NEIGHBOURS = 4  # block RAMs that share one copy of an address
_WAYS = 4  # inputs of one stage of the read multiplexer


@dataclass(frozen=True)
class Tiling:
    """`depth` words of `width` bits, in block RAMs of one shape."""

    width: int
    depth: int
    block_width: int
    block_depth: int
    in_luts: bool = False  # its blocks are made of LUTs

    @classmethod
    def of_luts(cls, width: int, depth: int) -> "Tiling":
        """For a wide buffer that is so shallow that it would leave block RAMs nearly empty."""
        whole_depth = 1 << ceil_log2(depth)
        return cls(width, whole_depth, block_width=width, block_depth=whole_depth, in_luts=True)

    @classmethod
    @cache
    def smallest(cls, width: int, depth: int, shapes: tuple[tuple[int, int], ...]) -> "Tiling":
        """Few blocks, in few banks, since banks cost multiplexers. Its depth is rounded up to what the blocks hold."""
        tilings = []
        for block_width, block_depth in shapes:
            whole_depth = ceil(depth / block_depth) * block_depth
            tilings.append(cls(width=width, depth=whole_depth, block_width=block_width, block_depth=block_depth))
        return min(tilings, key=lambda tiling: (tiling.blocks + tiling.banks / _WAYS, tiling.depth))

    @property
    def columns(self) -> int:
        """Blocks side by side, which together hold a word."""
        return ceil(self.width / self.block_width)

    @property
    def banks(self) -> int:
        """Sets of columns, each for its own range of addresses."""
        return ceil(self.depth / self.block_depth)

    @property
    def blocks(self) -> int:
        return self.columns * self.banks

    @property
    def lead(self) -> int:
        """Cycles that an address takes to reach the blocks."""
        return 1 if self.blocks <= 16 else 2

    @property
    def read_stages(self) -> int:
        """Of the multiplexer that picks a bank's word."""
        return max(1, ceil(ceil_log2(self.banks) / exact_log2(_WAYS)))

    @property
    def latency(self) -> int:
        """Cycles from a read's address to its word."""
        return self.lead + Ram.latency + self.read_stages


class Buffer(wiring.Component):
    """A memory that takes one write and one read a cycle.

    A read sees the writes of all earlier cycles. Only the bank that is written or read is enabled, which saves power.

    Ports:
        write, write_address: a write.
        write_data: its word, `tiling.lead` cycles later, so that a wide word needs no copy.
        read, read_address: a read.
        read_data: its word, `tiling.latency` cycles later.
    """

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        super().__init__(
            {
                "write": In(1),
                "write_address": In(range(tiling.depth)),
                "write_data": In(tiling.width),
                "read": In(1),
                "read_address": In(range(tiling.depth)),
                "read_data": Out(tiling.width),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        tiling = self.tiling
        block_bits = exact_log2(tiling.block_depth)
        copies = ceil(tiling.blocks / _NEIGHBOURS)
        read_addresses = fan_out(m, self.read_address[:block_bits], copies, tiling.lead, "read_address")
        write_addresses = fan_out(m, self.write_address[:block_bits], copies, tiling.lead, "write_address")
        read_bank = self.read_address[block_bits:]
        write_bank = self.write_address[block_bits:]

        enable_copies = min(copies, tiling.columns)
        write_enables = []
        read_enables = []
        for bank in range(tiling.banks):
            written = self.write & (write_bank == bank)
            write_enables.append(fan_out(m, written, enable_copies, tiling.lead, f"we{bank}"))
            wanted = self.read & (read_bank == bank)
            held = wanted | register(m, wanted, f"wanted{bank}")  # a `Ram` needs its enable for two cycles
            read_enables.append(fan_out(m, held, enable_copies, tiling.lead, f"re{bank}"))
        selects = self._selects(m, read_bank)

        parts = []
        for column in range(tiling.columns):
            part = self.write_data[column * tiling.block_width :][: tiling.block_width]
            enable_copy = column * enable_copies // tiling.columns
            words = []
            for bank in range(tiling.banks):
                m.submodules[f"ram_{column}_{bank}"] = ram = Ram(len(part), tiling.block_depth, in_luts=tiling.in_luts)
                address_copy = (column * tiling.banks + bank) // _NEIGHBOURS
                m.d.comb += [
                    ram.write.eq(write_enables[bank][enable_copy]),
                    ram.write_address.eq(write_addresses[address_copy]),
                    ram.write_data.eq(part),
                    ram.read.eq(read_enables[bank][enable_copy]),
                    ram.read_address.eq(read_addresses[address_copy]),
                ]
                words.append(ram.read_data)
            for stage in range(tiling.read_stages):
                select = selects[stage][column] if selects else None
                words = _multiplex(m, words, select, f"word_{column}_{stage}")
            parts.append(words[0])
        m.d.comb += self.read_data.eq(Cat(parts))
        return m

    def _selects(self, m: Module, bank: Value) -> list[list[Value]]:
        """For each stage of the read multiplexer, each column's copy of its digit of `bank`. One bank needs none."""
        tiling = self.tiling
        selects = []
        for stage in range(tiling.read_stages):
            digit = bank.word_select(stage, exact_log2(_WAYS))
            early = delay(m, digit, tiling.lead + Ram.latency + stage - 2, f"bank{stage}")
            if tiling.banks > 1:
                selects.append(fan_out(m, early, tiling.columns, 2, f"select{stage}"))
        return selects


def _multiplex(m: Module, words: list[Value], select: Any, name: str) -> list[Value]:
    """One stage of the read multiplexer: one of every _WAYS words, a cycle later."""
    picked = []
    for index, start in enumerate(range(0, len(words), _WAYS)):
        group = words[start : start + _WAYS]
        word = Array(group)[select[: ceil_log2(len(group))]] if len(group) > 1 else group[0]
        picked.append(register(m, word, f"{name}_{index}"))
    return picked
