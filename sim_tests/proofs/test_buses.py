"""Proofs, for all time, that the bus wrappers never take back or change what they offer, even in a core's reset."""

import pytest
from amaranth import Cat, Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In

from convloom.boards.bus import axi
from convloom.boards.bus.axi_stream import Outlet
from convloom.boards.bus.register_file import RegisterFile
from convloom.boards.bus.wishbone import WishboneMaster
from support.formal import Link, Proof, minus, moves


def channel(bus, name, *fields):
    valid, ready, *payload = (getattr(bus, name + part) for part in ("valid", "ready", *fields))
    return Link(valid, ready, Cat(payload))


def test_the_result_stream(tmp_path):
    outlet = Outlet()
    proof = Proof(outlet)
    port = channel(outlet.m_axis, "t", "data", "keep", "last", "user")
    proof.require("the stream rules", proof.steady(port))
    proof.require("a beat with no bytes is marked", ~port.valid | (outlet.m_axis.tuser == (outlet.m_axis.tkeep == 0)))
    proof.reach("a beat that waits through a reset", port.valid & ~port.ready & proof.inner("torn"))
    proof.check(tmp_path)


def test_the_axi_master(tmp_path, monkeypatch):
    monkeypatch.setattr(axi, "MAX_BURST", 2)  # sizes its queue
    master = axi.AxiMaster(port_bytes=4)
    proof = Proof(master)
    bus = master.bus
    reads = proof.inner("reads")
    writes = proof.inner("writes")
    unsent = proof.inner("unsent")
    channels = [channel(bus, "aw", "addr", "len"), channel(bus, "ar", "addr", "len"), channel(bus, "w", "data", "last")]
    proof.assume((~bus.bvalid | (writes > unsent) & (writes > bus.awvalid)) & (~bus.rvalid | (reads > bus.arvalid)))
    proof.require("the stream rules", Cat(map(proof.steady, channels)).all())
    proof.require("reads and writes never overlap", (reads == 0) | (writes == 0))
    proof.require("idle means silent", ~master.port.idle | ~Cat(link.valid for link in channels).any())
    proof.require("the counts", (unsent <= writes) & (bus.awvalid <= writes) & (bus.arvalid <= reads))
    proof.require("their limit", (reads <= axi._IN_FLIGHT) & (writes <= axi._IN_FLIGHT))
    proof.reach("a write that waits through a halt", bus.wvalid & ~bus.wready & proof.past(master.port.halt))
    proof.check(tmp_path)


@pytest.mark.heavy
def test_the_wishbone_master(tmp_path):
    master = WishboneMaster(port_bytes=4)
    proof = Proof(master)
    bus = master.bus
    proof.require("the stream rules", proof.steady(Link(bus.stb, bus.ack | bus.err, Cat(bus.we, bus.adr, bus.dat_w))))
    proof.require("a read has space", ~bus.stb | bus.we | proof.inner("words.w_rdy"))
    proof.require("the level", proof.inner("words.level") <= 4)
    proof.reach("a read that waits through a halt", bus.stb & ~bus.we & proof.past(bus.stb & master.port.halt))
    proof.check(tmp_path)


class Registers(wiring.Component):
    def __init__(self):
        self.file = RegisterFile()
        super().__init__({"bus": In(axi.AxiLite), "hold": In(1), "counter": In(32)})

    def elaborate(self, platform):
        m = Module()
        m.submodules.slave = slave = axi.AxiLiteSlave()
        m.submodules.file = file = self.file
        wiring.connect(m, wiring.flipped(self.bus), slave.bus)
        wiring.connect(m, slave.port, file.bus)
        m.d.comb += [file.hold.eq(self.hold), file.counter.value.eq(self.counter)]
        return m


@pytest.mark.heavy
def test_the_axi_registers(tmp_path):
    registers = Registers()
    proof = Proof(registers)
    bus = registers.bus
    aw = channel(bus, "aw", "addr")
    w = channel(bus, "w", "data", "strb")
    ar = channel(bus, "ar", "addr")
    b = channel(bus, "b", "resp")
    r = channel(bus, "r", "data", "resp")
    proof.assume(Cat(map(proof.steady, (aw, w, ar))).all())
    proof.require("the stream rules", proof.steady(b) & proof.steady(r))
    proof.require("an address moves with its data", moves(aw) == moves(w))
    _, asking, replying = (proof.inner("slave.fsm_state") == state for state in range(3))
    writing = proof.inner("slave.writing")
    stages = proof.inner("file.acting") + registers.file.bus.reply.valid
    for request, reply, its_turn in ((aw, b, writing), (ar, r, ~writing)):
        owed = minus(proof.count(moves(request)), proof.count(moves(reply)))
        proof.require("one reply for each request", (owed == (replying & its_turn)) & (reply.valid <= owed))
    proof.require("it is on its way", stages + b.valid + r.valid == replying)
    proof.require("the request waits", ~asking | Mux(writing, aw.valid & w.valid, ar.valid))
    proof.reach("a read after a write", moves(r) & (proof.count(moves(b)) == 1))
    proof.check(tmp_path)
