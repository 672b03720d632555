"""Picks read data out of the samples of the SDRAM's data pins."""

from amaranth import Cat, Module, Signal
from amaranth.build import Platform
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.sdram.pins import DELAY_TAPS

# As a number, a higher position samples earlier: by about 0.45 ns, by half a cycle, or by a whole one.
Position = data.StructLayout({"delay": 3, "rising": 1, "cycles": 3})
STEP_TAPS = (DELAY_TAPS - 1) // 7
LONGEST = 14  # cycles from `reading` to its beat, at position 0. The data sheets put a board near the range's middle.


class ReadCapture(wiring.Component):
    """Gives a beat for each read, sampled at a time that `Calibration` chooses.

    A read always brings two words, so that the chip drives the pins without a gap. A beat is both, or the first.

    Ports:
        position: when to sample, after a read's command.
        settled: the delay line has reached `position`. It falls while a new one takes effect.
        reading: pulses with each read's command.
        abandon: drops the reads that are pending.
        sampled, delay_step, delay_clear: those of `sdram_pins`.
        o: the beats.
    """

    def __init__(self, word_bits: int, port_bytes: int) -> None:
        self._word_bits = word_bits
        super().__init__(
            {
                "position": In(Position),
                "settled": Out(1),
                "reading": In(1),
                "abandon": In(1),
                "sampled": In(data.ArrayLayout(word_bits, 2)),
                "delay_step": Out(1),
                "delay_clear": Out(1),
                "o": Out(stream.Signature(8 * port_bytes, always_ready=True)),
            }
        )

    def elaborate(self, platform: Platform | None) -> Module:
        m = Module()
        self._pick_beats(m)
        self._steer_delay_line(m)
        return m

    def _pick_beats(self, m: Module) -> None:
        position = self.position
        pending = Signal(LONGEST - 1)  # `reading` in each of the last cycles, the oldest in bit 0
        words = self.o.payload  # the last two that were sampled
        spare_bits = 2 * self._word_bits - len(words)
        if spare_bits:
            words = Cat(words, Signal(spare_bits, name="second", reset_less=True))
        m.d.sync += [
            words.eq(Cat(words[self._word_bits :], self.sampled[~position.rising])),
            pending.eq(Cat(pending[1:], self.reading)),
            self.o.valid.eq(pending.bit_select(position.cycles, 1)),
        ]
        with m.If(self.abandon):
            m.d.sync += [pending.eq(0), self.o.valid.eq(0)]

    def _steer_delay_line(self, m: Module) -> None:
        """The delay line only steps up, or returns to zero. Its pulses are slow, as the router does not time them."""
        wanted_steps = self.position.delay
        steps = Signal.like(wanted_steps)
        taps = Signal(range(STEP_TAPS))  # of the step that is under way
        phase = Signal(2)  # a pulse begins at 0 and ends at 2
        m.d.sync += phase.eq(phase + 1)
        m.d.comb += self.settled.eq((steps == wanted_steps) & ~self.delay_step & ~self.delay_clear)
        with m.If(phase == 2):
            m.d.sync += [self.delay_step.eq(0), self.delay_clear.eq(0)]
        with m.Elif((phase == 0) & (steps > wanted_steps)):
            m.d.sync += [self.delay_clear.eq(1), steps.eq(0)]
        with m.Elif((phase == 0) & (steps < wanted_steps)):
            m.d.sync += [self.delay_step.eq(1), taps.eq(taps + 1)]
            with m.If(taps == STEP_TAPS - 1):
                m.d.sync += [taps.eq(0), steps.eq(steps + 1)]
