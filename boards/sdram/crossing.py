"""Carries the memory port from the core's clock to the memory's, through any reset of the core."""

from typing import Any, NamedTuple

from amaranth import (
    Cat,
    ClockDomain,
    ClockSignal,
    DomainRenamer,
    Module,
    Mux,
    ResetInserter,
    ResetSignal,
    Signal,
    Value,
)
from amaranth.build import Platform
from amaranth.lib import cdc, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.sdram.capture import LONGEST
from convloom.hw.lib.skid import Skid
from convloom.hw.memory_port import Burst, memory_port
from convloom.planner.target.sdram import BEAT_CYCLES

_LAG = 4  # cycles from a push to its effect on `has_space`


def _to_gray(count: Value) -> Value:
    return count ^ (count >> 1)


def _from_gray(code: Value) -> Value:
    return Cat(code[bit:].xor() for bit in range(len(code)))


class _Pointer(NamedTuple):
    """A count of the pushes or the pops of a queue."""

    total: Signal
    code: Signal  # the same in Gray code
    seen: Signal  # that code in the other domain


class _Queue(wiring.Component):
    """A FIFO in LUT RAM between domains. Unlike `lib.fifo.AsyncFIFO`, its flags and ports all come from registers.

    Ports:
        push, item: adds an item, in `i_domain`.
        has_space: it can take a push, and `slack` more than this allows.
        pause_i: lowers `has_space`.
        o: the items, in `o_domain`.
        pause_o: holds items back from `o`.
    """

    def __init__(self, shape: Any, depth: int, *, i_domain: str, o_domain: str, slack: int = 0) -> None:
        self._shape = shape
        self._depth = depth
        self._slack = slack
        self._i_domain = i_domain
        self._o_domain = o_domain
        super().__init__(
            {
                "push": In(1),
                "item": In(shape),
                "has_space": Out(1),
                "o": Out(stream.Signature(shape)),
                "pause_i": In(1),
                "pause_o": In(1),
            }
        )

    def elaborate(self, platform: Platform | None) -> Module:
        m = Module()
        i_domain = self._i_domain
        o_domain = self._o_domain
        item = Value.cast(self.item)
        m.submodules.ram = ram = memory.Memory(
            shape=len(item), depth=self._depth, init=[], attrs={"ram_style": "distributed"}
        )
        m.submodules.skid = skid = DomainRenamer(o_domain)(Skid(self._shape))
        wiring.connect(m, skid.o, wiring.flipped(self.o))
        write = ram.write_port(domain=i_domain)
        read = ram.read_port(domain="comb")

        pushed = self._pointer(m, "pushed", write.en, here=i_domain, there=o_domain)
        popped = self._pointer(m, "popped", skid.i.valid & skid.i.ready, here=o_domain, there=i_domain)
        gone = Signal.like(popped.total)  # the pops that `i_domain` knows of
        level = Signal.like(popped.total)
        held = Signal(len(item), reset_less=True)
        m.d[i_domain] += [
            write.en.eq(self.push),
            held.eq(item),
            gone.eq(_from_gray(popped.seen)),
            level.eq(pushed.total - gone),
            self.has_space.eq((level <= self._depth - self._slack - _LAG) & ~self.pause_i),
        ]
        m.d.comb += [
            write.addr.eq(pushed.total),
            write.data.eq(held),
            read.addr.eq(popped.total),
            skid.i.payload.eq(read.data),
            skid.i.valid.eq((popped.code != pushed.seen) & ~self.pause_o),
        ]
        return m

    def _pointer(self, m: Module, name: str, advance: Value, *, here: str, there: str) -> _Pointer:
        counts = range(2 * self._depth)
        total = Signal(counts, name=name)
        code = Signal(counts, name=f"{name}_code")
        seen = Signal(counts, name=f"{name}_seen")
        with m.If(advance):
            m.d[here] += [total.eq(total + 1), code.eq(_to_gray((total + 1)[: len(total)]))]
        m.submodules[name] = cdc.FFSynchronizer(code, seen, o_domain=there)
        return _Pointer(total, code, seen)


class MemoryCrossing(wiring.Component):
    """Joins a core's memory port, in the domain `sync`, to a controller in the domain `memory`.

    A reset of `sync`, however short, shuts the port until the queues are empty and `abandon` has been raised.

    Ports:
        port: the core's `memory_port`, in `sync`.
        stalls: from bit 0 up, holds up that port's command, write and read; in `sync`.
        command, write, read: that port's streams, in `memory` like all that follow.
        has_space: while it is high, reads may start at the full rate.
        usable: the memory has started. The port is shut until then.
        abandon: the bursts under way are to be dropped.
    """

    def __init__(self, port_bytes: int) -> None:
        self._beat_bits = 8 * port_bytes
        super().__init__(
            {
                "port": In(memory_port(port_bytes)),
                "stalls": In(3),
                "command": Out(stream.Signature(Burst)),
                "write": Out(stream.Signature(self._beat_bits)),
                "read": In(stream.Signature(self._beat_bits, always_ready=True)),
                "has_space": Out(1),
                "usable": In(1),
                "abandon": Out(1),
            }
        )

    def elaborate(self, platform: Platform | None) -> Module:
        m = Module()
        reset = ResetSignal()
        shut = Signal(init=1, reset_less=True)
        answering = Signal(init=1)
        self._shake_hands(m, reset, shut, answering)
        stall_command, stall_write, stall_read = self.stalls
        with_wipe = ResetInserter({"memory": answering})

        for name, shape, stall in (("command", Burst, stall_command), ("write", self._beat_bits, stall_write)):
            source = getattr(self.port, name)
            m.submodules[name] = queue = with_wipe(_Queue(shape, 16, i_domain="near", o_domain="memory"))
            wiring.connect(m, queue.o, wiring.flipped(getattr(self, name)))
            m.d.comb += [
                queue.pause_i.eq(reset | shut | stall),
                source.ready.eq(queue.has_space),
                queue.push.eq(source.valid & queue.has_space),
                queue.item.eq(source.payload),
            ]

        reads_in_flight = LONGEST // BEAT_CYCLES + 1
        read_queue = _Queue(self._beat_bits, 32, i_domain="memory", o_domain="near", slack=reads_in_flight)
        m.submodules.read = with_wipe(read_queue)
        m.d.comb += [
            read_queue.push.eq(self.read.valid),
            read_queue.item.eq(self.read.payload),
            self.has_space.eq(read_queue.has_space),
            read_queue.pause_o.eq(stall_read),
            self.port.read.valid.eq(read_queue.o.valid & ~shut),
            self.port.read.payload.eq(read_queue.o.payload),
            read_queue.o.ready.eq(self.port.read.ready),
        ]
        return m

    def _shake_hands(self, m: Module, reset: Value, shut: Signal, answering: Signal) -> None:
        """Empties the queues after a `reset`, by a four-phase handshake, and keeps the port `shut` meanwhile.

        Each side zeroes its pointers only while the other side is not looking at them. `answering` does so on the
        memory's side. On the core's side it is the reset of the domain `near`, which has the clock of `sync`.
        """
        m.domains.near = near = ClockDomain(local=True)
        asking = Signal(init=1, reset_less=True)
        asked = Signal()
        answered = Signal()
        wiping = Signal(init=1, reset_less=True)
        wiped = Signal(reset_less=True)
        m.submodules.ask = cdc.FFSynchronizer(asking, asked, o_domain="memory", init=1)
        m.submodules.answer = cdc.FFSynchronizer(answering, answered, init=1)
        m.d.sync += [
            # A reset during the end of a handshake needs no new one, since the port has stayed shut.
            asking.eq(Mux(asking, reset | ~wiped, reset & ~answered & ~wiped)),
            shut.eq(reset | asking | answered | wiped),
            wiping.eq(answered),
            wiped.eq(wiping),
        ]
        m.d.memory += [answering.eq(asked | ~self.usable), self.abandon.eq(asked & self.usable)]
        m.d.comb += [near.clk.eq(ClockSignal()), near.rst.eq(wiping)]
