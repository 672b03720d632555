"""Issues the array's steps. It is the only place where the datapath waits; all after it has a fixed latency."""

from typing import Any

from amaranth import Cat, EnableInserter, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import EngineConfig
from convloom.hw.datapath.mac_array import Step
from convloom.hw.lib.address_generator import AddressGenerator
from convloom.hw.lib.pipeline import register
from convloom.hw.lib.skid import Skid
from convloom.hw.table import table_of


def chunk_signature(config: EngineConfig) -> stream.Signature:
    """A chunk is the Q sums that leave the array in one cycle."""
    chunk = data.StructLayout(
        {
            "index": range(config.shape.m // config.shape.q),  # among those of its word
            "word_ends": 1,  # it is valid, and its word's last
        }
    )
    return stream.Signature(chunk, always_ready=True)


class Stepper(wiring.Component):
    """Issues a step a cycle, as soon as its words are in the reuse buffer and the previous tile has drained.

    Ports:
        job: the stepper's part of the row.
        start: a pulse that begins the job.
        newest: the last position that the reuse buffer holds.
        step: whether this cycle is a step, and whether it is a tile's last.
        position: of the step's words in the reuse buffer.
        load: the step takes new words, not the next C channels of the last ones.
        weights: the address of the step's weights, in lanes.
        chunk: valid for a drain's period, from each tile's last step.
    """

    latency = 1  # from `newest` to `step`

    def __init__(self, config: EngineConfig) -> None:
        self.table = table_of(config)
        self.weight_lanes = config.shape.weight_lanes
        super().__init__(
            {
                "job": In(self.table.stepper),
                "start": In(1),
                "newest": In(config.position_bits),
                "step": Out(Step),
                "position": Out(config.position_bits),
                "load": Out(1),
                "weights": Out(self.table.step.token["weights"].shape),
                "chunk": Out(chunk_signature(config)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        steps = self._list_steps(m, self._list_taps(m))
        head = steps.payload
        blocked = Signal()  # the last tile still drains, so the next cannot end
        missing = (self.newest - head.position)[len(self.newest) - 1]
        m.d.comb += steps.ready.eq(~missing & ~(head.tile_last & blocked))
        fire = steps.valid & steps.ready
        m.d.sync += [self.step.valid.eq(fire), self.step.last.eq(fire & head.tile_last)]
        self._drain(m, fire & head.tile_last, head.drain, blocked)

        # The reader watches `position`, so it moves on as soon as a step waits for its words.
        position = Signal.like(self.position, reset_less=True)
        load = Signal(reset_less=True)
        with m.If(self.start):
            m.d.sync += position.eq(0)
        with m.Elif(steps.valid):
            m.d.sync += position.eq(head.position)
        m.d.comb += [
            self.position.eq(position),
            self.load.eq(load),
            self.weights.eq(register(m, head.weights, "weights")),
        ]
        word_ended = register(m, head.word_last, "word_ended")
        with m.If(self.start):
            m.d.sync += load.eq(1)
        with m.Elif(self.step.valid):
            m.d.sync += load.eq(word_ended)
        return m

    def _drain(self, m: Module, begins: Value, wanted: data.View, blocked: Signal) -> None:
        """Counts the chunks of a tile from the cycle after it `begins` to drain, and is `blocked` meanwhile."""
        drain = Signal(self.table.tile_drain, reset_less=True)
        cycles = Signal.like(drain.period, reset_less=True)
        with m.If(~blocked):
            m.d.sync += drain.eq(wanted)
        chunk = self.chunk.payload
        index = Mux(blocked & ~chunk.word_ends, chunk.index + 1, 0)
        is_last = index == Mux(blocked, drain.last_chunk, wanted.last_chunk)
        m.d.sync += [
            cycles.eq(Mux(blocked, cycles + 1, 2)),
            blocked.eq(begins | blocked & (cycles != drain.period)),
            self.chunk.valid.eq(begins | blocked),
            chunk.index.eq(index),
            chunk.word_ends.eq((begins | blocked) & is_last),
        ]

    def _fields(self) -> dict[str, Any]:
        """That a tap and each of its steps have."""
        return {
            "position": len(self.position),
            "weights": len(self.weights),
            "drain": self.table.tile_drain,
            "tile_last": 1,
        }

    def _list_taps(self, m: Module) -> stream.Interface:
        """A beat for each time that the array takes new words, as a stream that may stall."""
        job = self.job
        m.submodules.taps = taps = Skid(data.StructLayout(self._fields() | {"slices": self.table.slices}))
        loops = AddressGenerator(self.table.step)
        m.submodules.loops = EnableInserter(taps.i.ready)(loops)
        token = loops.o.payload
        last = token.last
        tap = taps.i.payload
        m.d.comb += [
            loops.walk.eq(job.walk),
            loops.start.eq(self.start),
            loops.advance.eq(1),
            taps.i.valid.eq(loops.o.valid),
            tap.position.eq(token.position),
            tap.weights.eq(token.weights),
            tap.slices.eq(Mux(last.input, job.last_slices, job.slices)),
            tap.drain.eq(Mux(last.group, job.last_drain, job.drain)),
            tap.tile_last.eq(Cat(last.input, last.kx, last.ky).all()),
        ]
        return taps.o

    def _list_steps(self, m: Module, taps: stream.Interface) -> stream.Interface:
        """A beat for each slice of each tap. Their weights follow one another."""
        m.submodules.queue = queue = Skid(data.StructLayout(self._fields() | {"word_last": 1}))
        tap = taps.payload
        begun = Signal()  # the tap has given some of its slices
        ending = Signal(reset_less=True)  # and lacks just one
        ahead = Signal.like(tap.slices.limit, reset_less=True)  # it counts ahead, so that `ending` is a register
        following = Signal.like(tap.weights, reset_less=True)
        is_last = Mux(begun, ending, ~tap.slices.repeats)
        weights = Mux(begun, following, tap.weights)
        lanes = register(m, Mux(self.job.depthwise & self.job.narrow, 1, self.weight_lanes), "lanes")
        with m.If(taps.valid & queue.i.ready):
            index = Mux(begun, ahead, 1)
            m.d.sync += [
                begun.eq(~is_last),
                ahead.eq(index + 1),
                ending.eq(index == tap.slices.limit),
                following.eq(weights + lanes),
            ]
        step = queue.i.payload
        m.d.comb += [
            taps.ready.eq(queue.i.ready & is_last),
            queue.i.valid.eq(taps.valid),
            step.position.eq(tap.position),
            step.weights.eq(weights),
            step.drain.eq(tap.drain),
            step.word_last.eq(is_last | self.job.depthwise),
            step.tile_last.eq(is_last & tap.tile_last),
        ]
        return queue.o
