"""The input port: cuts a stream of bytes into words of the map buffer."""

from typing import Any

from amaranth import Cat, EnableInserter, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2, exact_log2

from convloom.hw.config import EngineConfig
from convloom.hw.datapath.write_back import write_signature
from convloom.hw.lib.address_generator import AddressGenerator
from convloom.hw.lib.countdown import Countdown
from convloom.hw.lib.pipeline import delay, fan_out, first_lanes, gather, register
from convloom.hw.lib.skid import Skid
from convloom.hw.ports import BEAT_BYTES, Beat
from convloom.hw.table import table_of


class Packer(wiring.Component):
    """Takes `job.beats` beats, and writes any M bytes in a row of them as one word: a beat and a word a cycle.

    Words may overlap, which turns a first layer's few channels into a whole row of its kernel. Bytes outside the
    word's line become `job.padding`.

    Ports:
        job: the LOAD. It must hold from `start` to `done`.
        start: a pulse that begins the job.
        done: a pulse with its last write.
        i: the stream of bytes.
        pause: no word is written `latency` cycles after it.
        o: the writes to the map buffer.
    """

    latency = 4

    @staticmethod
    def first_shift(config: EngineConfig) -> int:
        """Cycles from `start` until the first word asks for a beat."""
        return table_of(config).pack.latency + 4

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        super().__init__(
            {
                "job": In(table_of(config).load),
                "start": In(1),
                "done": Out(1),
                "i": In(stream.Signature(Beat)),
                "pause": In(1),
                "o": Out(write_signature(config)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        lanes = self.config.shape.m
        m.submodules.beats = beats = Skid(Beat)
        m.submodules.intake = intake = Countdown(len(self.job.beats))
        taking = intake.open
        m.d.comb += [
            intake.count.eq(self.job.beats),
            intake.start.eq(self.start),
            intake.step.eq(self.i.valid & beats.i.ready),
            beats.i.valid.eq(self.i.valid & taking),
            beats.i.payload.eq(self.i.payload),
            self.i.ready.eq(beats.i.ready & taking),
        ]

        # Each word first shifts in the beats that it lacks. Past the stream's end, anything will do.
        words = self._words(m)
        word = words.payload
        shifted = Signal.like(word.beats, reset_less=True)
        working = words.valid & ~self.pause
        shift = working & ~word.present & (beats.o.valid | ~taking)
        begun = Signal()  # the word has some of its beats
        ending = Signal(reset_less=True)  # and lacks just one
        completes = Mux(begun, ending, word.single)
        m.d.comb += [
            beats.o.ready.eq(working & ~word.present),
            words.ready.eq(working & word.present | shift & completes),
        ]
        with m.If(shift):  # `shifted` counts ahead, so that `ending` comes from a register
            following = Mux(begun, shifted, 2)
            m.d.sync += [begun.eq(~completes), shifted.eq(following + 1), ending.eq(following == word.beats)]

        beat = register(m, beats.o.payload, "beat")
        shifting = register(m, shift, "shifting")
        window = gather(m, beat, shifting, lanes // BEAT_BYTES + 1, 1, "window")
        self._cut_word(m, window, word)
        m.d.comb += [
            self.o.valid.eq(delay(m, words.ready, self.latency, "valid")),
            self.o.payload.address.eq(delay(m, word.address, self.latency, "address")),
            self.done.eq(delay(m, words.ready & word.last, self.latency, "done")),
        ]
        return m

    def _cut_word(self, m: Module, window: Value, word: data.View) -> None:
        """Gives M bytes of the latest beats, from the word's offset on, with padding in the lanes outside its line."""
        lanes = self.config.shape.m
        offsets = fan_out(m, delay(m, word.offset, self.latency - 2, "offset"), lanes // 4, 1, "offset")
        inside = delay(m, word.inside, self.latency - 1, "inside")
        padding = register(m, self.job.padding, "padding")
        for lane, written in enumerate(self.o.payload.word):
            byte = window[8 * lane :][: 8 * BEAT_BYTES].word_select(offsets[lane // 4], 8)
            m.d.comb += written.eq(register(m, Mux(inside[lane], byte, padding)[:8], f"byte{lane}"))

    def _words(self, m: Module) -> stream.Interface:
        """For each word: how many more beats it needs, where it then starts, and which lanes are in its line."""
        lanes = self.config.shape.m
        window_beats = lanes // BEAT_BYTES + 1
        layout = data.StructLayout(
            {
                "beats": ceil_log2(window_beats + 1),
                "present": 1,  # `beats` is 0
                "single": 1,  # `beats` is 1
                "offset": range(BEAT_BYTES),
                "inside": lanes,
                "address": self.config.address_bits,
                "last": 1,  # of the job
            }
        )
        m.submodules.words = words = Skid(layout)
        loops = AddressGenerator(table_of(self.config).pack)
        m.submodules.loops = EnableInserter(words.i.ready)(loops)
        m.d.comb += [loops.walk.eq(self.job.walk), loops.start.eq(self.start), loops.advance.eq(1)]

        token = loops.o.payload
        offset = token.position[: exact_log2(BEAT_BYTES)]
        beat = token.position[exact_log2(BEAT_BYTES) :]
        previous = Signal(len(beat), reset_less=True)  # the beat in which the word before starts
        valid = Signal()
        word = Signal(layout, reset_less=True)
        with m.If(words.i.ready):
            beats = register(m, (beat - previous)[: len(beat)], "beats")
            left = first_lanes(m, token.left, lanes, "left")
            before = first_lanes(m, token.before, lanes, "before")
            m.d.sync += [
                valid.eq(loops.o.valid),
                words.i.valid.eq(valid),
                word.beats.eq(beats),
                word.present.eq(beats == 0),
                word.single.eq(beats == 1),
                word.offset.eq(register(m, offset, "word_offset")),
                word.inside.eq(left & ~before),
                word.address.eq(register(m, token.address, "word_address")),
                word.last.eq(register(m, Cat(token.last).all(), "word_last")),
                previous.eq(Mux(loops.o.valid, beat, -window_beats)),
            ]
        m.d.comb += words.i.payload.eq(word)
        return words.o
