"""Moves table rows, weights, scales and maps in from off-chip memory, and maps out to it."""

from typing import Any, NamedTuple

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import fifo, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import EngineConfig
from convloom.hw.io.bursts import Bursts
from convloom.hw.lib.countdown import Countdown
from convloom.hw.lib.filling import LATENCY, fill, fill_signature
from convloom.hw.lib.pipeline import delay, register
from convloom.hw.lib.skid import Skid
from convloom.hw.loader import Delivery, is_for, loaded
from convloom.hw.memory_port import memory_port
from convloom.hw.table import Into, buffers, table_of

_QUEUE = 16  # words on their way out
_SETTLE = 4  # cycles that keep a first read behind the writes of the COMPUTE row before last


class _Beats(NamedTuple):
    """On their way to a buffer, as `fill` takes them."""

    beat: Value
    valid: Value
    whole: Value
    address: Value


class Dma(wiring.Component):
    """Moves `job.words` words between consecutive buffer addresses and runs of memory, at up to a beat a cycle.

    It shares the map buffer's ports with the other units.

    Ports:
        job: the MOVE. It must hold from `start` to `done`.
        start, done: pulses that begin and end the job.
        memory: to the off-chip memory.
        table, weights, scales, lookups, maps: the write port of each buffer that the engine has.
        pause: no word is written to the map buffer `latency` cycles after it.
        steal: holds the reader up for a cycle.
        keep_off: a fused ADD will do that in the next cycle, so the DMA may not.
        reading, address: a read of the map buffer, in the gap that this leaves.
        word: what was read. It must follow by `read_latency`.
        delivery: the Program's words. Its weights and scales go to their ports too.
    """

    latency = LATENCY
    last_beat = 3  # cycles from it to `done`
    word_period = 2  # the fewest cycles from one `steal` to the next

    @staticmethod
    def first_read(config: EngineConfig) -> int:
        """Cycles from `start` to the first `reading`."""
        return _SETTLE + 3 + table_of(config).read.latency

    @staticmethod
    def first_command(config: EngineConfig, *, write: bool) -> int:
        """Cycles from `start` until the memory has a command, and for a write its first beat too."""
        if write:
            return Dma.first_read(config) + config.maps.latency + 6
        return table_of(config).runs.latency + 6

    def __init__(self, config: EngineConfig, read_latency: int) -> None:
        self.config = config
        self.read_latency = read_latency
        self.tilings = buffers(config)
        self.beat_bits = 8 * config.port_bytes
        super().__init__(
            {
                "job": In(table_of(config).move),
                "start": In(1),
                "done": Out(1),
                "memory": Out(memory_port(config.port_bytes)),
                **{into.name.lower(): Out(fill_signature(tiling)) for into, tiling in self.tilings.items()},
                "pause": In(1),
                "steal": Out(1),
                "keep_off": In(1),
                "reading": Out(1),
                "address": Out(config.address_bits),
                "word": In(config.maps.width),
                "delivery": In(Delivery),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.bursts = bursts = Bursts(self.config)
        m.submodules.words = words = Countdown(len(self.job.words))
        wiring.connect(m, bursts.o, wiring.flipped(self.memory.command))
        address = Signal.like(self.job.address, reset_less=True)
        arrived = self._fetch(m, address)
        sent = self._send(m, address, words)
        m.d.comb += [
            bursts.job.eq(self.job),
            bursts.start.eq(self.start),
            words.count.eq(self.job.words),
            words.start.eq(delay(m, self.start, _SETTLE, "start")),
            words.step.eq(arrived | self.steal),
        ]
        with m.If(self.start):
            m.d.sync += address.eq(self.job.address)
        with m.Elif(words.step):
            m.d.sync += address.eq(address + 1)

        ended = Signal(2)  # the commands, and the words
        moved = register(m, arrived & words.last | sent, "moved")
        m.d.sync += ended.eq(Mux(self.start | self.done, 0, ended | Cat(bursts.done, moved)))
        m.d.comb += self.done.eq(ended.all())
        return m

    def _fetch(self, m: Module, address: Signal) -> Signal:
        """Gathers the beats that come into words. The result is high for a cycle after each word's last beat."""
        m.submodules.beats = beats = Skid(self.beat_bits)
        wiring.connect(m, wiring.flipped(self.memory.read), beats.i)
        sizes = [1] * len(Into)  # the beats of a word, by the value of `job.into`
        for into, tiling in self.tilings.items():
            sizes[into.value] = self.config.port_beats(tiling)
        size = Signal(range(max(sizes) + 1), reset_less=True)
        m.d.sync += size.eq(Array(sizes)[self.job.into.as_value()])
        chosen = {into: register(m, self.job.into == into, f"to_{into.name.lower()}") for into in self.tilings}

        left = Signal.like(size, reset_less=True)  # beats of the word
        last = Signal(reset_less=True)
        m.d.comb += beats.o.ready.eq(~(last & chosen[Into.MAPS] & self.pause))
        taken = beats.o.valid & beats.o.ready
        with m.If(register(m, self.start, "started") | taken & last):
            m.d.sync += [left.eq(size), last.eq(size == 1)]
        with m.Elif(taken):
            m.d.sync += [left.eq(left - 1), last.eq(left == 2)]

        arrived = register(m, taken & last, "arrived")
        for into, tiling in self.tilings.items():
            name = into.name.lower()
            lead = 0 if into is Into.MAPS else tiling.lead  # the map buffer's port lines the word up itself
            whole = taken & last & chosen[into]
            source = _Beats(beats.o.payload, taken, whole, address + arrived)
            if into is not Into.TABLE and into in loaded(self.config):
                source = self._with_pinned(m, into, source)
            fill(m, getattr(self, name), lead, *source, name)
        return arrived

    def _with_pinned(self, m: Module, into: Into, fetched: _Beats) -> _Beats:
        """The Program's beats come before any is fetched, so the two share the register that gathers a wide word."""
        name = into.name.lower()
        header = self.delivery.header
        addressed = is_for(header, self.config, into)
        valid = register(m, self.delivery.ends_port_beat & addressed, f"pinning_{name}")
        whole = register(m, self.delivery.whole & addressed, f"pinned_{name}")
        beat = Signal(self.beat_bits, name=f"pinned_{name}_beat", reset_less=True)
        with m.If(self.delivery.valid):
            m.d.sync += beat.eq(Cat(beat[len(self.delivery.beat) :], self.delivery.beat))
        address = register(m, header.address[: len(getattr(self, name).address)], f"pinned_{name}_address")
        return _Beats(
            beat=Mux(valid, beat, fetched.beat),
            valid=valid | fetched.valid,
            whole=whole | fetched.whole,
            address=Mux(valid, address, fetched.address),
        )

    def _send(self, m: Module, address: Signal, words: Countdown) -> Signal:
        """Reads words while the queue has space, and cuts them into beats. The result marks the job's last beat."""
        gap = 1 + table_of(self.config).read.latency  # from `steal` to the gap in the reader's addresses
        width = self.config.maps.width
        beats = self.config.port_beats(self.config.maps)
        m.submodules.queue = queue = fifo.SyncFIFOBuffered(width=width + 1, depth=_QUEUE + 1)
        m.submodules.port = port = Skid(self.beat_bits)
        wiring.connect(m, port.o, wiring.flipped(self.memory.write))

        owed = Signal(range(_QUEUE + 1))  # words in the queue, or on their way there
        popped = Signal()
        m.d.sync += [
            popped.eq(queue.r_en & queue.r_rdy),
            owed.eq(owed + self.steal - popped),
            self.steal.eq(self.job.write & words.open & ~self.steal & ~owed[-1] & ~self.keep_off),
        ]
        word = register(m, self.word, "word")
        final = delay(m, words.last, gap + self.read_latency + 1, "final")
        m.d.comb += [
            self.reading.eq(delay(m, self.steal, gap, "reading")),
            self.address.eq(delay(m, address[: len(self.address)], gap, "address")),
            queue.w_en.eq(delay(m, self.reading, self.read_latency + 1, "landed")),
            queue.w_data.eq(Cat(word, final)),
        ]

        index = Signal(range(beats))  # of the next beat, in its word
        last = Signal(init=beats == 1)
        m.d.comb += [
            port.i.valid.eq(queue.r_rdy),
            port.i.payload.eq(queue.r_data[:width].word_select(index, self.beat_bits)),
            queue.r_en.eq(port.i.ready & last),
        ]
        with m.If(port.i.valid & port.i.ready):
            m.d.sync += [index.eq(index + 1), last.eq((index + 2)[: len(index)] == 0)]
        return register(m, queue.r_en & queue.r_rdy & queue.r_data[-1], "sent")
