"""Shares one memory port between masters."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.io.watchdog import Watchdog
from convloom.hw.lib.skid import Skid
from convloom.hw.memory_port import Burst, memory_port

_DEPTH = 16  # of one LUT RAM
_SLACK = 5  # bursts that can still arrive once `has_space` is due to fall


def _select(one_hot: Value, values: list[Value]) -> Value:
    """The value whose bit is set, or 0."""
    selected = Const(0)
    for chosen, value in zip(one_hot, values, strict=True):
        selected |= Mux(chosen, value, 0)
    return selected


class _Owners(wiring.Component):
    """Queues the bursts of one direction, to tell whose each beat is.

    Ports:
        i: each burst that the memory has taken, with its master's bit.
        has_space: more bursts may be granted.
        owner: the bit of the master whose beat is next, or 0 if no beat is due.
        step: that beat moves.
    """

    def __init__(self, count: int) -> None:
        self.entry = data.StructLayout({"owner": count, "limit": Burst["limit"].shape})
        bursts = stream.Signature(self.entry, always_ready=True)
        super().__init__({"i": In(bursts), "has_space": Out(1), "owner": Out(count), "step": In(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.queue = queue = fifo.SyncFIFO(width=self.entry.size, depth=_DEPTH)
        m.submodules.head = head = Skid(self.entry.size)
        wiring.connect(m, queue.r_stream, head.i)
        m.d.sync += [queue.w_en.eq(self.i.valid), queue.w_data.eq(self.i.payload)]
        m.d.sync += self.has_space.eq(queue.level < _DEPTH - _SLACK)

        entry = self.entry(head.o.payload)
        idle = Signal(init=1)
        left = Signal.like(entry.limit, reset_less=True)  # beats of the burst, after the next
        last = Signal(reset_less=True)
        with m.If(idle | self.step & last):
            m.d.comb += head.o.ready.eq(1)
            m.d.sync += [self.owner.eq(Mux(head.o.valid, entry.owner, 0)), idle.eq(~head.o.valid)]
        with m.If(idle | self.step):
            fresh = idle | last
            m.d.sync += [left.eq(Mux(fresh, entry.limit, left - 1)), last.eq(Mux(fresh, entry.limit == 0, left == 1))]
        return m


class Arbiter(wiring.Component):
    """Gives `count` masters a burst each in turn. Each stream moves one item a cycle, and a dozen bursts can wait.

    Commands, written beats and read beats each take `latency` cycles; a write's first beat follows its command by
    five. Beats keep the order of their commands, so a master that holds its own back delays the others: it must not
    start a burst that it can finish only after a later one.

    Ports:
        masters: a memory port for each master.
        memory: the port that they share.
        stuck: high while the memory outlasts a `Watchdog`.
    """

    latency = 1

    def __init__(self, count: int, port_bytes: int) -> None:
        if count < 1:
            raise ValueError(f"An arbiter needs at least one master, not {count}")
        port = memory_port(port_bytes)
        super().__init__({"masters": In(port).array(count), "memory": Out(port), "stuck": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.writers = writers = _Owners(len(self.masters))
        m.submodules.readers = readers = _Owners(len(self.masters))
        self._grant_commands(m, readers, writers)
        self._route_writes(m, writers)
        reading = readers.owner.any()
        read_arrived = self._route_reads(m, readers)

        memory = self.memory
        m.submodules.watchdog = watchdog = Watchdog()
        command_taken = memory.command.valid & memory.command.ready
        write_taken = memory.write.valid & memory.write.ready
        m.d.comb += [
            watchdog.owed.eq(memory.command.valid | memory.write.valid | reading),
            watchdog.served.eq(Cat(command_taken, write_taken, reading & read_arrived).any()),
            self.stuck.eq(watchdog.stuck),
        ]
        return m

    def _grant_commands(self, m: Module, readers: _Owners, writers: _Owners) -> None:
        """Passes on the command of the master whose turn it is, and notes whose burst that is."""
        masters = self.masters
        count = len(masters)
        m.submodules.command = command = Skid(data.StructLayout({"burst": Burst, "owner": count}))
        turn = Signal(count, init=1)  # one-hot
        asking = Cat(master.command.valid for master in masters)
        has_space = writers.has_space & readers.has_space
        with m.If(has_space & command.i.ready):
            for distance in reversed(range(1, count)):  # the nearest asker comes last, and wins
                with m.If((turn.rotate_left(distance) & asking).any()):
                    m.d.sync += turn.eq(turn.rotate_left(distance))

        granted = command.o.payload
        m.d.comb += [
            command.i.valid.eq((turn & asking).any() & has_space),
            command.i.payload.burst.eq(_select(turn, [master.command.payload.as_value() for master in masters])),
            command.i.payload.owner.eq(turn),
            self.memory.command.valid.eq(command.o.valid),
            self.memory.command.payload.eq(granted.burst),
            command.o.ready.eq(self.memory.command.ready),
        ]
        for index, master in enumerate(masters):
            m.d.comb += master.command.ready.eq(turn[index] & has_space & command.i.ready)
        for owners, write in ((readers, 0), (writers, 1)):
            m.d.comb += [
                owners.i.valid.eq(command.o.valid & command.o.ready & (granted.burst.write == write)),
                owners.i.payload.owner.eq(granted.owner),
                owners.i.payload.limit.eq(granted.burst.limit),
            ]

    def _route_writes(self, m: Module, writers: _Owners) -> None:
        m.submodules.write = write = Skid(self.memory.write.payload.shape())
        wiring.connect(m, write.o, wiring.flipped(self.memory.write))
        m.d.comb += [
            write.i.valid.eq(_select(writers.owner, [master.write.valid for master in self.masters])),
            write.i.payload.eq(_select(writers.owner, [master.write.payload for master in self.masters])),
            writers.step.eq(write.i.valid & write.i.ready),
        ]
        for index, master in enumerate(self.masters):
            m.d.comb += master.write.ready.eq(writers.owner[index] & write.i.ready)

    def _route_reads(self, m: Module, readers: _Owners) -> Value:
        """Returns whether a beat from the memory waits for its master."""
        m.submodules.read = read = Skid(self.memory.read.payload.shape())
        wiring.connect(m, wiring.flipped(self.memory.read), read.i)
        m.d.comb += [
            read.o.ready.eq(_select(readers.owner, [master.read.ready for master in self.masters])),
            readers.step.eq(read.o.valid & read.o.ready),
        ]
        for index, master in enumerate(self.masters):
            m.d.comb += [
                master.read.valid.eq(readers.owner[index] & read.o.valid),
                master.read.payload.eq(read.o.payload),
            ]
        return read.o.valid
