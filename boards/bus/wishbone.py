"""Wishbone with classic cycles, word addresses and LiteX's names: a slave for the registers, a master for memory."""

from typing import Any

from amaranth import Module, Mux, ResetInserter, Signal
from amaranth.lib import fifo, wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.bus.peripheral import beat_address_bits, master_port
from convloom.boards.bus.register_file import RegisterPort, Request
from convloom.hw.io.watchdog import Watchdog
from convloom.hw.memory_port import MAX_BURST
from convloom.hw.ports import BEAT_BYTES

_QUEUE = 4  # read words on their way to the core


def _wishbone(address_bits: int, word_bytes: int) -> wiring.Signature:
    """As the master sees it."""
    return wiring.Signature(
        {
            "cyc": Out(1),  # the master holds the bus
            "stb": Out(1),  # it asks for an access
            "we": Out(1),  # which is a write
            "adr": Out(address_bits),  # in words
            "sel": Out(word_bytes),  # a bit for each byte that takes part
            "dat_w": Out(8 * word_bytes),  # the word to write
            "dat_r": In(8 * word_bytes),  # the word that was read
            "ack": In(1),  # the access is done
            "err": In(1),  # it has failed
        }
    )


RegisterWishbone = _wishbone(Request["address"].width, BEAT_BYTES)


def memory_wishbone(port_bytes: int) -> wiring.Signature:
    """A word is a beat of the memory port."""
    return _wishbone(beat_address_bits(port_bytes), port_bytes)


class WishboneSlave(wiring.Component):
    """Serves the registers. A refusal is `err` in place of `ack`. An access that the master gives up gets neither.

    Ports:
        bus: the Wishbone slave.
        port: the same accesses, for the `RegisterFile`.
    """

    def __init__(self) -> None:
        super().__init__({"bus": In(RegisterWishbone), "port": Out(RegisterPort)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus = self.bus
        request = self.port.request
        reply = self.port.reply
        wanted = Signal()  # the request was taken, and the master has kept it up since
        m.d.sync += wanted.eq(request.valid & (wanted | request.ready))
        ending = reply.valid & wanted & request.valid
        m.d.comb += [
            request.valid.eq(bus.cyc & bus.stb),
            request.payload.address.eq(bus.adr),
            request.payload.write.eq(bus.we),
            request.payload.whole.eq(bus.sel.all()),
            request.payload.data.eq(bus.dat_w),
            bus.dat_r.eq(reply.payload.data),
            bus.ack.eq(ending & ~reply.payload.error),
            bus.err.eq(ending & reply.payload.error),
        ]
        return m


class WishboneMaster(wiring.Component):
    """Turns each burst into single accesses, and moves a word for each reply.

    It holds the bus only while a word can move, and frees it after each burst: the CPU that feeds the core may be
    waiting for the same bus.

    Ports:
        port: the `master_port`, with the core's bursts.
        bus: the Wishbone master.
    """

    def __init__(self, port_bytes: int) -> None:
        super().__init__({"port": In(master_port(port_bytes)), "bus": Out(memory_wishbone(port_bytes))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus = self.bus
        port = self.port
        halt = port.halt
        command = port.bursts.command
        write = port.bursts.write
        m.submodules.words = words = ResetInserter(halt)(fifo.SyncFIFO(width=len(bus.dat_r), depth=_QUEUE))
        wiring.connect(m, words.r_stream, wiring.flipped(port.bursts.read))
        m.submodules.watchdog = watchdog = Watchdog()
        address = Signal.like(bus.adr)  # of the burst's next word
        left = Signal(range(MAX_BURST))  # words after that one
        active = Signal()  # the burst has a word that has not started
        free = ~bus.stb | bus.ack | bus.err
        may_start = free & active & ~halt
        start = may_start & Mux(bus.we, write.valid, words.level < _QUEUE - 1)
        m.d.comb += [
            bus.cyc.eq(bus.stb),
            bus.sel.eq(-1),
            port.idle.eq(~active & ~bus.stb),
            port.fault.eq(bus.stb & bus.err),
            command.ready.eq(port.idle & ~halt),
            write.ready.eq(may_start & bus.we),
            words.w_en.eq(bus.stb & bus.ack & ~bus.we),
            words.w_data.eq(bus.dat_r),
            watchdog.owed.eq(bus.stb),
            watchdog.served.eq(bus.ack | bus.err),
            port.stuck.eq(watchdog.stuck),
        ]
        m.d.sync += bus.stb.eq(start | ~free)
        with m.If(halt):
            m.d.sync += active.eq(0)
        with m.Elif(command.valid & command.ready):
            m.d.sync += [active.eq(1), bus.we.eq(command.payload.write), left.eq(command.payload.limit)]
            m.d.sync += address.eq(port.base + command.payload.address)
        with m.Elif(start):
            m.d.sync += [bus.adr.eq(address), bus.dat_w.eq(write.payload)]
            m.d.sync += [address.eq(address + 1), left.eq(left - 1), active.eq(left != 0)]
        return m
