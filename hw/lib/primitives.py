"""The portable multiplier and RAM. A platform supplies its own through `get_multiplier` and `get_ram`."""

from typing import Any

from amaranth import Module, Shape, Signal
from amaranth.lib import memory, wiring
from amaranth.lib.wiring import In, Out


class Multiplier(wiring.Component):
    """One hard multiplier, with registered operands and product. It gives a product a cycle.

    Ports:
        a, b: the operands. Either may be unsigned.
        p: `a * b`, `latency` cycles later.
    """

    latency = 2
    max_bits = 18

    def __init__(self, a: Shape, b: Shape) -> None:
        if max(a.width, b.width) > self.max_bits:
            raise ValueError(f"Operands must be at most {self.max_bits} bits, not {a.width} and {b.width}")
        super().__init__({"a": In(a), "b": In(b), "p": Out(Shape(a.width + b.width, a.signed or b.signed))})

    def elaborate(self, platform: Any) -> Any:
        if hasattr(platform, "get_multiplier"):
            return platform.get_multiplier(self)
        m = Module()
        a = Signal.like(self.a, name_suffix="_reg", reset_less=True)
        b = Signal.like(self.b, name_suffix="_reg", reset_less=True)
        p = Signal.like(self.p, name_suffix="_reg", reset_less=True)
        m.d.sync += [a.eq(self.a), b.eq(self.b), p.eq(a * b)]
        m.d.comb += self.p.eq(p)
        return m


class Ram(wiring.Component):
    """One block RAM with a write port, and a read port whose address and data are both registered.

    A word may be read from the cycle after its write. A read in the same cycle gives an undefined word.
    A port draws power only while it is enabled. One that is `in_luts` takes no block, and behaves alike.

    Ports:
        write, write_address, write_data: a write, all in one cycle.
        read: must be high with the address and in the cycle after it, since a vendor's cell may stop its output
            register too.
        read_address: the word to read.
        read_data: that word, `latency` cycles later.
    """

    latency = 2

    def __init__(self, width: int, depth: int, *, in_luts: bool = False) -> None:
        self.in_luts = in_luts
        self.width = width
        self.depth = depth
        super().__init__(
            {
                "write": In(1),
                "write_address": In(range(depth)),
                "write_data": In(width),
                "read": In(1, init=1),
                "read_address": In(range(depth)),
                "read_data": Out(width),
            }
        )

    def elaborate(self, platform: Any) -> Any:
        if hasattr(platform, "get_ram") and not self.in_luts:
            return platform.get_ram(self)
        m = Module()
        attrs = {"ram_style": "distributed"} if self.in_luts else None
        m.submodules.words = words = memory.Memory(shape=self.width, depth=self.depth, init=[], attrs=attrs)
        write = words.write_port()
        read = words.read_port()
        word = Signal(self.width, reset_less=True)
        m.d.sync += word.eq(read.data)
        m.d.comb += [
            write.en.eq(self.write),
            write.addr.eq(self.write_address),
            write.data.eq(self.write_data),
            read.en.eq(self.read),
            read.addr.eq(self.read_address),
            self.read_data.eq(word),
        ]
        return m
