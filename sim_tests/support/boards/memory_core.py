"""A core that passes the host's bursts to the memory port, for the memory system's tests."""

import numpy as np
from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import Out

from convloom.hw.memory_port import MAX_BURST, memory_port
from convloom.hw.ports import Status, core_members

STEP = 0xF39CC060_5CEDC835_7F4A7C15_9E3779B1


def bursts(address, beats, write):
    """The command beats of a run."""
    while beats:
        count = min(beats, MAX_BURST - address % MAX_BURST)
        yield address | count - 1 << 24 | write << 31
        address = address + count
        beats = beats - count


def folded(beat, port_bytes):
    """A sum of a beat's 32-bit parts that depends on their order."""
    return sum((beat >> 32 * part & 2**32 - 1) * (2 * part + 1) for part in range(port_bytes // 4))


def digests(samples, port_bytes=4):
    """The core's answer to each sample of commands, which must read only what they have written."""
    cells = {}
    written = 0
    digest = 0
    answers = []
    for sample in samples:
        for command in map(int, sample):
            for address in range(command % 2**24, command % 2**24 + (command >> 24) % MAX_BURST + 1):
                if command >> 31:
                    cells[address] = written
                    written = (written + STEP) % 256**port_bytes
                else:
                    digest = ((digest << 1 | digest >> 31) + folded(cells[address], port_bytes)) % 2**32
        answers.append(digest)
    return np.array(answers, np.uint32)


class MemoryCore(wiring.Component):
    """The Program is the number of beats in a sample, less one; each of them is a `Burst`.

    Writes store a count. Once a sample's beats have all moved, the answer is a digest of all reads so far.
    """

    def __init__(self, port_bytes=4):
        super().__init__({**core_members(word_bytes=4), "memory": Out(memory_port(port_bytes))})

    def elaborate(self, platform):
        m = Module()
        command = self.memory.command
        write = self.memory.write
        read = self.memory.read
        limit = Signal(16)
        asked = Signal(16)
        owed = Signal(24)
        taking = Signal()
        m.d.comb += self.program.ready.eq(command.ready)
        with m.If(self.program.valid & command.ready):
            m.d.sync += [limit.eq(self.program.payload), self.status.eq(Status.READY), taking.eq(1)]

        m.d.comb += [
            command.payload.eq(self.i.payload),
            command.valid.eq(self.i.valid & taking),
            self.i.ready.eq(command.ready & taking),
            read.ready.eq(1),
        ]
        sent = command.valid & command.ready
        unwritten = Signal(24)
        beats = (command.payload.limit + 1) * sent
        m.d.comb += write.valid.eq(unwritten != 0)
        m.d.sync += [
            owed.eq(owed + beats * ~command.payload.write - read.valid),
            unwritten.eq(unwritten + beats * command.payload.write - (write.valid & write.ready)),
        ]
        with m.If(sent):
            m.d.sync += [asked.eq(asked + 1), taking.eq(asked != limit)]
        with m.If(write.valid & write.ready):
            m.d.sync += write.payload.eq(write.payload + STEP)
        digest = self.o.payload.data
        with m.If(read.valid):
            m.d.sync += digest.eq(digest.rotate_left(1) + folded(read.payload, len(read.payload) // 8))
        m.d.comb += [
            self.o.valid.eq((asked != 0) & ~taking & (owed == 0) & (unwritten == 0)),
            self.o.payload.last.eq(1),
        ]
        with m.If(self.o.valid & self.o.ready):
            m.d.sync += [asked.eq(0), taking.eq(1)]
        return m
