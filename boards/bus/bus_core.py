"""A core with the ports of a standard bus."""

from collections.abc import Callable
from typing import Any, NamedTuple

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.bus import axi, wishbone
from convloom.boards.bus.peripheral import STREAMS, Peripheral
from convloom.model.errors import ConvloomError


class _Slave(NamedTuple):
    """For the registers."""

    port: str  # its name among the ports of a `BusCore`
    signature: wiring.Signature
    bridge: Callable[[], wiring.Component]  # makes the block between that port and the `Peripheral`


class _Master(NamedTuple):
    """The same for the off-chip memory, given the bytes in a beat of the core's memory port."""

    port: str
    signature: Callable[[int], wiring.Signature]
    bridge: Callable[[int], wiring.Component]


class Bus(NamedTuple):
    slave: _Slave
    master: _Master


BUSES = {
    "axi": Bus(
        slave=_Slave("s_axil", axi.AxiLite, axi.AxiLiteSlave),
        master=_Master("m_axi", axi.axi, axi.AxiMaster),
    ),
    "wishbone": Bus(
        slave=_Slave("s_wb", wishbone.RegisterWishbone, wishbone.WishboneSlave),
        master=_Master("m_wb", wishbone.memory_wishbone, wishbone.WishboneMaster),
    ),
}


def find_bus(name: str) -> Bus:
    if name not in BUSES:
        raise ConvloomError(f"--bus must be {' or '.join(BUSES)}, not '{name}'.")
    return BUSES[name]


def bus_signature(bus: str, port_bytes: int | None) -> wiring.Signature:
    """The ports of a `BusCore`, whose core has a memory port of `port_bytes`, or none."""
    slave, master = find_bus(bus)
    members = {slave.port: In(slave.signature), **STREAMS}
    if port_bytes:
        members[master.port] = Out(master.signature(port_bytes))
    return wiring.Signature(members)


class BusCore(wiring.Component):
    """Puts `core` on the bus "axi" or "wishbone". docs/integration.md states the contract.

    Ports:
        s_axil or s_wb: the slave, for the registers.
        s_axis: the stream of input frames.
        m_axis: the stream of results.
        irq: the interrupt.
        m_axi or m_wb: the master, only for a core with off-chip memory.
    """

    def __init__(self, core: wiring.Component, bus: str) -> None:
        self._peripheral = Peripheral(core)
        self._bus = find_bus(bus)
        super().__init__(bus_signature(bus, self._peripheral.port_bytes))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.peripheral = peripheral = self._peripheral
        slave, master = self._bus
        m.submodules.slave = self._join(m, slave.port, slave.bridge(), peripheral.bus)
        if peripheral.port_bytes:
            m.submodules.master = self._join(m, master.port, master.bridge(peripheral.port_bytes), peripheral.master)
        wiring.connect(m, wiring.flipped(self.s_axis), peripheral.s_axis)
        wiring.connect(m, peripheral.m_axis, wiring.flipped(self.m_axis))
        m.d.comb += self.irq.eq(peripheral.irq)
        return m

    def _join(self, m: Module, port: str, bridge: wiring.Component, inner: wiring.PureInterface) -> wiring.Component:
        wiring.connect(m, wiring.flipped(getattr(self, port)), bridge.bus)
        wiring.connect(m, inner, bridge.port)
        return bridge
