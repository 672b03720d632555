"""Takes a Program from a stream into the table, weight and scale buffers."""

from collections.abc import Sequence
from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import crc, data, enum, fifo, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from convloom.hw.config import EngineConfig
from convloom.hw.lib.buffer import Tiling
from convloom.hw.lib.pipeline import register
from convloom.hw.lib.skid import Skid
from convloom.hw.memory_port import memory_port
from convloom.hw.ports import BEAT_BYTES, MAX_ENGINES, Beat, Status
from convloom.hw.scheduler import Settings
from convloom.hw.table import Into, buffers

BLOCK_BEATS = 64  # of the memory port, that follow a MEMORY header
_QUEUE = 16  # beats on their way to the memory


class Target(enum.Enum, shape=3):  # type: ignore[call-arg]
    """Where the beats after a header go: to one of an engine's buffers, or to the off-chip memory."""

    TABLE = Into.TABLE.value
    WEIGHTS = Into.WEIGHTS.value
    SCALES = Into.SCALES.value
    LOOKUPS = Into.LOOKUPS.value
    RESIDUALS = Into.RESIDUALS.value
    MEMORY = 5
    END = 6


Header = data.StructLayout(
    {
        "address": 26,  # in the buffer or the memory; an END header has the scheduler's `Settings` here
        "engine": range(MAX_ENGINES),  # whose buffer it is
        "target": Target,
    }
)
Delivery = data.StructLayout(
    {
        "beat": Beat,  # a part of a buffer's word
        "valid": 1,  # there is a beat in this cycle
        "whole": 1,  # and it is the word's last
        "ends_port_beat": 1,  # there is a beat, and it fills one of the memory port
        "header": Header,  # where the word goes
    }
)
_Queued = data.StructLayout({"beat": Beat, "is_header": 1, "ends_port_beat": 1})


def loaded(config: EngineConfig) -> dict[Into, Tiling]:
    """The buffers that a Program fills. With off-chip memory, all else goes there."""
    if config.off_chip:
        return {Into.TABLE: config.table, Into.WEIGHTS: config.weights, Into.SCALES: config.scales}
    return {into: tiling for into, tiling in buffers(config).items() if into is not Into.MAPS}


def is_for(header: data.View, config: EngineConfig, into: Into) -> Value:
    """Whether a word goes to this buffer of this engine."""
    return (header.engine == config.in_core.number) & (header.target.as_value() == into.value)


def _program_beats(config: EngineConfig, into: Into) -> int:
    """That a word of this buffer takes in a Program. Constants fill whole beats of the memory port."""
    if into is Into.TABLE:
        return 1
    return config.port_beats(buffers(config)[into]) * config.port_bytes // BEAT_BYTES


def _beats_by_target(config: EngineConfig) -> list[int]:
    """The beats that follow a header, indexed by its target's value. A buffer that is not loaded counts as one."""
    beats = {target.value: 1 for target in Target if target not in (Target.MEMORY, Target.END)}
    for into in loaded(config):
        beats[Target[into.name].value] = _program_beats(config, into)
    if config.off_chip:
        beats[Target.MEMORY.value] = BLOCK_BEATS * config.port_bytes // BEAT_BYTES
    return [beats[value] for value in range(len(beats))]


class Loader(wiring.Component):
    """Checks a Program, and hands its words to the engines, at a beat a cycle.

    A Program is the Design's id; a `Header` and one buffer word, many times; an END header; and a CRC-32.
    A MEMORY header is followed by BLOCK_BEATS of the memory port's beats in place of a word.

    Ports:
        i: the Program. What comes after it, or after a refusal, is taken and ignored.
        status: how far loading has got, or why the Program was refused.
        o: each beat of each word, with its header, for all engines.
        settings: for the scheduler, once the status is READY.
        memory: writes the MEMORY blocks. Only a core with off-chip memory has it.
    """

    def __init__(self, design_id: int, engines: Sequence[EngineConfig]) -> None:
        self.design_id = design_id
        self.engines = engines
        self.off_chip = engines[0].off_chip
        self.port_bytes = engines[0].port_bytes
        ports = {
            "i": In(stream.Signature(Beat)),
            "status": Out(Status),
            "o": Out(Delivery),
            "settings": Out(Settings),
        }
        if self.off_chip:
            ports["memory"] = Out(memory_port(self.port_bytes))
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        valid = Signal()
        beat = register(m, self.i.payload, "beat")
        m.d.sync += valid.eq(self.i.valid & self.i.ready)
        m.d.comb += self.i.ready.eq(1)

        limit = self._word_limit(m)
        header = Signal(Header, reset_less=True)
        left = Signal.like(limit, reset_less=True)  # beats of the word, after this one
        written = Signal(init=1)  # nothing is on its way to memory
        fsm = self._parse(m, beat=beat, valid=valid, limit=limit, header=header, left=left, written=written)

        in_word = fsm.ongoing("WORD") & valid
        ends_port_beat = left[: exact_log2(self.port_bytes // BEAT_BYTES)] == 0
        delivery = Cat(beat, in_word, in_word & (left == 0), in_word & ends_port_beat, header)
        m.d.comb += self.settings.eq(header.address)
        m.d.comb += self.o.eq(register(m, delivery, "delivery"))
        if self.off_chip:
            is_block = data.View(Header, beat).target == Target.MEMORY
            heading = fsm.ongoing("HEADER") & valid & is_block
            in_block = in_word & (header.target == Target.MEMORY)
            self._write_memory(m, Cat(beat, heading, ends_port_beat), heading | in_block, written)
        return m

    def _word_limit(self, m: Module) -> Signal:
        """If the last cycle's beat was a header: the beats that follow it, less one."""
        arriving = data.View(Header, self.i.payload)
        limits = []
        for config in self.engines:
            by_target = Array(beats - 1 for beats in _beats_by_target(config))
            limits.append(by_target[arriving.target.as_value()])
        return register(m, Array(limits)[arriving.engine], "limit")

    def _parse(
        self, m: Module, *, beat: Value, valid: Value, limit: Value, header: data.View, left: Signal, written: Value
    ) -> Any:
        """The state machine that follows the Program's format. It drives `header`, `left` and the status."""
        m.submodules.checksum = checksum = crc.catalog.CRC32_ISO_HDLC(data_width=Beat.width).create()
        m.d.comb += [checksum.valid.eq(valid), checksum.data.eq(beat)]
        crc_matches = register(m, checksum.match_detected, "crc_matches")
        id_matches = register(m, self.i.payload == self.design_id, "id_matches")
        with m.FSM() as fsm:
            with m.State("ID"), m.If(valid):
                m.d.sync += self.status.eq(Status.LOADING)
                m.next = "HEADER"
                with m.If(~id_matches):
                    m.d.sync += self.status.eq(Status.FOREIGN)
                    m.next = "OVER"
            with m.State("HEADER"):
                target = data.View(Header, beat).target
                m.d.sync += [header.eq(beat), left.eq(limit)]
                with m.If(valid & (target == Target.END)):
                    m.next = "CRC"
                with m.Elif(valid):
                    m.next = "WORD"
            with m.State("WORD"), m.If(valid):
                m.d.sync += left.eq(left - 1)
                with m.If(left == 0):
                    m.next = "HEADER"
            with m.State("CRC"), m.If(valid):
                m.next = "COMPARE"
            with m.State("COMPARE"):
                m.next = "VERDICT"
            with m.State("VERDICT"):
                m.next = "FLUSH"
                with m.If(~crc_matches):
                    m.d.sync += self.status.eq(Status.CORRUPT)
                    m.next = "OVER"
            with m.State("FLUSH"), m.If(written):
                m.d.sync += self.status.eq(Status.READY)
                m.next = "OVER"
            with m.State("OVER"):
                pass
        return fsm

    def _write_memory(self, m: Module, entry: Value, valid: Value, written: Signal) -> None:
        """Queues each block's header and beats for the memory port, and stops the stream while the queue is full."""
        m.submodules.queue = queue = fifo.SyncFIFOBuffered(width=_Queued.size, depth=_QUEUE + 1)
        m.submodules.head = head = Skid(_Queued.size)
        wiring.connect(m, queue.r_stream, head.i)
        m.d.sync += [queue.w_en.eq(valid), queue.w_data.eq(entry)]
        m.d.comb += self.i.ready.eq(register(m, queue.level < _QUEUE // 2, "has_space"))
        m.d.sync += written.eq((queue.level == 0) & ~head.o.valid)
        command = self.memory.command
        write = self.memory.write
        queued = _Queued(head.o.payload)
        is_header = queued.is_header
        earlier = Signal(len(write.payload) - Beat.width, reset_less=True)  # what the port's beat has so far
        gathered = Cat(earlier, queued.beat)
        with m.If(head.o.valid & head.o.ready):
            m.d.sync += earlier.eq(gathered[Beat.width :])
        m.d.comb += [
            command.valid.eq(head.o.valid & is_header),
            command.payload.address.eq(queued.beat & -BLOCK_BEATS),  # or a damaged header's burst could cross a page
            command.payload.limit.eq(BLOCK_BEATS - 1),
            command.payload.write.eq(1),
            write.valid.eq(head.o.valid & ~is_header & queued.ends_port_beat),
            write.payload.eq(gathered),
            head.o.ready.eq(Mux(is_header, command.ready, write.ready | ~queued.ends_port_beat)),
            self.memory.read.ready.eq(1),
        ]
