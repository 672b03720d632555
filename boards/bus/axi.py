"""AXI4-Lite for the registers, and an AXI4 master for the off-chip memory. No output follows an input directly."""

from typing import Any

from amaranth import Cat, Module, ResetInserter, Signal, Value
from amaranth.lib import fifo, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from convloom.boards.bus.peripheral import ADDRESS_BITS, master_port
from convloom.boards.bus.register_file import RegisterPort
from convloom.boards.bus.register_map import PAGE_BYTES
from convloom.hw.io.watchdog import Watchdog
from convloom.hw.memory_port import MAX_BURST, Burst
from convloom.hw.ports import BEAT_BYTES, Beat

_LITE_SIZE = exact_log2(BEAT_BYTES)
_SLVERR = 0b10  # DECERR has this bit too
_FIXED = {"burst": 0b01, "cache": 0b0011, "prot": 0b010}  # INCR; bufferable; non-secure data
_IN_FLIGHT = 16  # bursts in each direction


def _channel(name: str, flow: wiring.Flow, fields: dict[str, Any]) -> dict[str, wiring.Member]:
    """One channel's members, such as `awaddr`. Its fields and `valid` go the way of `flow`, and `ready` comes back."""
    members = {name + field: flow(shape) for field, shape in fields.items()}
    members[f"{name}valid"] = flow(1)
    members[f"{name}ready"] = flow.flip()(1)
    return members


# Both signatures are as the master sees them.
_LITE_ADDRESS = {"addr": range(PAGE_BYTES), "prot": 3}
AxiLite = wiring.Signature(
    {
        **_channel("aw", Out, _LITE_ADDRESS),  # a write's address
        **_channel("w", Out, {"data": Beat, "strb": BEAT_BYTES}),  # its word
        **_channel("b", In, {"resp": 2}),  # its reply
        **_channel("ar", Out, _LITE_ADDRESS),  # a read's address
        **_channel("r", In, {"data": Beat, "resp": 2}),  # its word and reply
    }
)
_BURST_ADDRESS = {"id": 1, "addr": ADDRESS_BITS, "len": 8, "size": 3, "burst": 2, "lock": 1, "cache": 4, "prot": 3}


def axi(port_bytes: int) -> wiring.Signature:
    data_bits = 8 * port_bytes
    return wiring.Signature(
        {
            **_channel("aw", Out, _BURST_ADDRESS),  # a write's address and length
            **_channel("w", Out, {"data": data_bits, "strb": port_bytes, "last": 1}),  # its beats
            **_channel("b", In, {"resp": 2, "id": 1}),  # its reply
            **_channel("ar", Out, _BURST_ADDRESS),  # a read's address and length
            **_channel("r", In, {"data": data_bits, "resp": 2, "id": 1, "last": 1}),  # its beats, each with a reply
        }
    )


class AxiLiteSlave(wiring.Component):
    """Serves one access to the registers at a time, reads and writes in turn. A refusal is SLVERR.

    Ports:
        bus: the AXI4-Lite slave.
        port: the same accesses, for the `RegisterFile`.
    """

    def __init__(self) -> None:
        super().__init__({"bus": In(AxiLite), "port": Out(RegisterPort)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus = self.bus
        request = self.port.request
        reply = self.port.reply
        writing = Signal()
        can_write = bus.awvalid & bus.wvalid
        m.d.comb += [
            request.payload.address.eq(bus.araddr[_LITE_SIZE:]),
            request.payload.write.eq(writing),
            request.payload.whole.eq(bus.wstrb.all()),
            request.payload.data.eq(bus.wdata),
            bus.rdata.eq(reply.payload.data),
            bus.rresp.eq(reply.payload.error * _SLVERR),
            bus.bresp.eq(bus.rresp),
        ]
        with m.If(writing):
            m.d.comb += request.payload.address.eq(bus.awaddr[_LITE_SIZE:])
        with m.FSM():
            with m.State("IDLE"), m.If(can_write | bus.arvalid):
                m.d.sync += writing.eq(can_write & ~(writing & bus.arvalid))
                m.next = "REQUEST"
            with m.State("REQUEST"):
                m.d.comb += request.valid.eq(1)
                with m.If(request.ready):
                    m.d.comb += [bus.awready.eq(writing), bus.wready.eq(writing), bus.arready.eq(~writing)]
                    m.next = "REPLY"
            with m.State("REPLY"):
                with m.If(reply.valid):
                    m.d.sync += [bus.bvalid.eq(writing), bus.rvalid.eq(~writing)]
                with m.If((bus.bvalid & bus.bready) | (bus.rvalid & bus.rready)):
                    m.d.sync += [bus.bvalid.eq(0), bus.rvalid.eq(0)]
                    m.next = "IDLE"
        return m


class AxiMaster(wiring.Component):
    """Turns each burst into one of AXI4, at a beat a cycle. With a `base` of whole pages, none crosses 4 KiB.

    A write starts only when all its beats are here: they may come from a CPU that needs the same memory to send them.
    AXI does not order reads against writes, so each waits for the replies to the other kind.

    Ports:
        port: the `master_port`, with the core's bursts.
        bus: the AXI4 master.
    """

    def __init__(self, port_bytes: int) -> None:
        super().__init__({"port": In(master_port(port_bytes)), "bus": Out(axi(port_bytes))})
        self._size = exact_log2(port_bytes)
        self._burst = Signal(Burst, name="burst")  # the one that is next for the bus
        self._start_read = Signal(name="start_read")
        self._start_write = Signal(name="start_write")
        # Counts of the bursts that have started.
        self._reads = Signal(range(_IN_FLIGHT + 1), name="reads")  # whose last beat has not come
        self._writes = Signal(range(_IN_FLIGHT + 1), name="writes")  # whose reply has not come
        self._unsent = Signal(range(_IN_FLIGHT + 1), name="unsent")  # writes whose last beat has not gone

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        # The beats to write, each with `last`.
        queue = fifo.SyncFIFOBuffered(width=len(self.bus.wdata) + 1, depth=2 * MAX_BURST + 1)
        m.submodules.beats = ResetInserter(self.port.halt & (self._unsent == 0))(queue)
        holds_no_burst = self._take_bursts(m, queue)
        self._send_address(m, "aw", self._start_write)
        self._send_address(m, "ar", self._start_read)
        self._send_beats(m, queue)
        self._take_replies(m)
        m.d.comb += self.port.idle.eq(holds_no_burst & (self._reads == 0) & (self._writes == 0))
        return m

    def _take_bursts(self, m: Module, queue: fifo.SyncFIFOBuffered) -> Value:
        """Takes a burst, gathers a write's beats in `queue`, and starts it. Returns whether it is between bursts."""
        halt = self.port.halt
        command = self.port.bursts.command
        write = self.port.bursts.write
        left = Signal(range(MAX_BURST))  # beats to gather, after this one
        m.d.comb += queue.w_data.eq(Cat(write.payload, left == 0))

        def start_when_free(start: Signal, address_waits: Value, same_kind: Value, other_kind: Value) -> None:
            m.d.comb += start.eq(~halt & ~address_waits & (same_kind != _IN_FLIGHT) & (other_kind == 0))
            with m.If(start | halt):
                m.next = "IDLE"

        with m.FSM() as fsm:
            with m.State("IDLE"):
                m.d.comb += command.ready.eq(~halt)
                m.d.sync += [self._burst.eq(command.payload), left.eq(command.payload.limit)]
                with m.If(command.valid & ~halt):
                    m.next = "READ"
                    with m.If(command.payload.write):
                        m.next = "GATHER"
            with m.State("GATHER"):
                m.d.comb += [queue.w_en.eq(write.valid), write.ready.eq(queue.w_rdy)]
                m.d.sync += left.eq(left - (write.valid & write.ready))
                with m.If(halt):
                    m.next = "IDLE"
                with m.Elif(write.valid & write.ready & (left == 0)):
                    m.next = "WRITE"
            with m.State("WRITE"):
                start_when_free(self._start_write, self.bus.awvalid, same_kind=self._writes, other_kind=self._reads)
            with m.State("READ"):
                start_when_free(self._start_read, self.bus.arvalid, same_kind=self._reads, other_kind=self._writes)
        return fsm.ongoing("IDLE")

    def _send_address(self, m: Module, channel: str, start: Signal) -> None:
        """Offers the burst on the channel "aw" or "ar", from `start` until it is taken."""

        def member(name: str) -> Signal:
            return getattr(self.bus, channel + name)

        valid = member("valid")
        m.d.comb += [member(name).eq(value) for name, value in _FIXED.items()]
        m.d.comb += member("size").eq(self._size)
        m.d.sync += valid.eq(start | (valid & ~member("ready")))
        with m.If(start):
            m.d.sync += member("addr").eq((self.port.base + self._burst.address) << self._size)
            m.d.sync += member("len").eq(self._burst.limit)

    def _send_beats(self, m: Module, queue: fifo.SyncFIFOBuffered) -> None:
        bus = self.bus
        m.d.sync += self._unsent.eq(self._unsent + self._start_write - (bus.wvalid & bus.wready & bus.wlast))
        m.d.comb += [
            Cat(bus.wdata, bus.wlast).eq(queue.r_data),
            bus.wstrb.eq(-1),
            bus.wvalid.eq(queue.r_rdy & (self._unsent != 0)),
            queue.r_en.eq(bus.wvalid & bus.wready),
        ]

    def _take_replies(self, m: Module) -> None:
        """Passes on the beats that are read, and reports an error reply or a bus that has stopped answering."""
        bus = self.bus
        port = self.port
        read = port.bursts.read
        m.submodules.watchdog = watchdog = Watchdog()
        arrived = bus.rvalid & bus.rready
        read_fails = arrived & (bus.rresp & _SLVERR).any()
        write_fails = bus.bvalid & (bus.bresp & _SLVERR).any()
        m.d.sync += [
            self._reads.eq(self._reads + self._start_read - (arrived & bus.rlast)),
            self._writes.eq(self._writes + self._start_write - bus.bvalid),
        ]
        m.d.comb += [
            bus.bready.eq(1),
            read.valid.eq(bus.rvalid & ~port.halt),
            read.payload.eq(bus.rdata),
            bus.rready.eq(read.ready | port.halt),
            port.fault.eq(read_fails | write_fails),
            watchdog.owed.eq((self._reads != 0) | (self._writes != 0)),
            watchdog.served.eq(bus.rvalid | bus.bvalid),
            port.stuck.eq(watchdog.stuck),
        ]
