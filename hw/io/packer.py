"""The input port: cuts a stream of bytes into words of the map buffer."""

from typing import Any

from amaranth import Cat, EnableInserter, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, stream, wiring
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

_PLACES = 4  # enough for the two words in the register slice, and the one before them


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
        words, place = self._words(m)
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
        self._cut_word(m, window, word, place)
        m.d.comb += [
            self.o.valid.eq(delay(m, words.ready, self.latency, "valid")),
            self.o.payload.address.eq(delay(m, place.address, self.latency - 1, "address")),
            self.done.eq(delay(m, words.ready & word.last, self.latency, "done")),
        ]
        return m

    def _cut_word(self, m: Module, window: Value, word: data.View, place: data.View) -> None:
        """Gives M bytes of the latest beats, from the word's offset on, with padding in the lanes outside its line."""
        lanes = self.config.shape.m
        offsets = fan_out(m, delay(m, word.offset, self.latency - 2, "offset"), lanes // 4, 1, "offset")
        inside = delay(m, place.inside, self.latency - 2, "inside")
        padding = register(m, self.job.padding, "padding")
        for lane, written in enumerate(self.o.payload.word):
            byte = window[8 * lane :][: 8 * BEAT_BYTES].word_select(offsets[lane // 4], 8)
            m.d.comb += written.eq(register(m, Mux(inside[lane], byte, padding)[:8], f"byte{lane}"))

    def _words(self, m: Module) -> tuple[stream.Interface, data.View]:
        """For each word, how many more beats it needs and where it then starts; and its place, a cycle after that.

        A place's bits lie all over the chip, too far for the stream's `ready` to reach them in its own cycle.
        """
        lanes = self.config.shape.m
        window_beats = lanes // BEAT_BYTES + 1
        layout = data.StructLayout(
            {
                "beats": ceil_log2(window_beats + 1),
                "present": 1,  # `beats` is 0
                "single": 1,  # `beats` is 1
                "offset": range(BEAT_BYTES),
                "last": 1,  # of the job
            }
        )
        place_layout = data.StructLayout(
            {
                "inside": lanes,  # those that are in its line
                "address": self.config.address_bits,
            }
        )
        m.submodules.words = words = Skid(layout)
        m.submodules.places = places = fifo.SyncFIFO(width=place_layout.size, depth=_PLACES)
        loops = AddressGenerator(table_of(self.config).pack)
        m.submodules.loops = EnableInserter(words.i.ready)(loops)
        m.d.comb += [loops.walk.eq(self.job.walk), loops.start.eq(self.start), loops.advance.eq(1)]

        token = loops.o.payload
        offset = token.position[: exact_log2(BEAT_BYTES)]
        beat = token.position[exact_log2(BEAT_BYTES) :]
        previous = Signal(len(beat), reset_less=True)  # the beat in which the word before starts
        valid = Signal()
        word = Signal(layout, reset_less=True)
        place = Signal(place_layout, reset_less=True)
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
                place.inside.eq(left & ~before),
                place.address.eq(register(m, token.address, "word_address")),
                word.last.eq(register(m, Cat(token.last).all(), "word_last")),
                previous.eq(Mux(loops.o.valid, beat, -window_beats)),
            ]
        m.d.comb += [
            words.i.payload.eq(word),
            places.w_data.eq(place),
            places.w_en.eq(words.i.valid & words.i.ready),
        ]
        m.d.sync += places.r_en.eq(words.o.valid & words.o.ready)
        return words.o, place_layout(places.r_data)
