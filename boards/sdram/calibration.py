"""Calibrates the SDRAM at start-up: finds where read data is valid, and then tests the memory."""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.build import Platform
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.sdram.capture import LONGEST, Position
from convloom.boards.sdram.pins import location
from convloom.hw.memory_port import Burst
from convloom.planner.target.sdram import Sdram

BURST_BITS = 4
SEED = 0x5A3C_96E1
NARROWEST = 5  # positions that must work, so that the middle one has 0.9 ns to spare on both sides


class Calibration(wiring.Component):
    """Chooses the position at which `ReadCapture` samples, and tests the memory there.

    First it sweeps: at each position it writes one burst of a pattern and reads it back. Then it tests, at the middle
    of the positions that worked, with bursts at address 0 and at each power of two, and again with the pattern
    inverted. That finds a stuck, open or bridged data or address line, but not every bad cell.

    Ports:
        command, write: its bursts and their beats, for the controller.
        read: the beats that come back.
        position: where they are to be sampled.
        settled: that position is in effect.
        passed, failed: one of them rises at the end, and stays.
    """

    def __init__(self, sdram: Sdram, port_bytes: int) -> None:
        self._address_bits = location(sdram, port_bytes).size
        super().__init__(
            {
                "command": Out(stream.Signature(Burst)),
                "write": Out(stream.Signature(8 * port_bytes)),
                "read": In(stream.Signature(8 * port_bytes, always_ready=True)),
                "position": Out(Position),
                "settled": In(1),
                "passed": Out(1),
                "failed": Out(1),
            }
        )

    def elaborate(self, platform: Platform | None) -> Module:
        m = Module()
        burst = self.command.payload
        testing = Signal()  # the sweep is over
        inverted = Signal()  # this is the test's second round
        wrong = Signal()  # a beat of this round has come back changed
        block = Signal(self._address_bits - BURST_BITS, reset_less=True)  # the address, in bursts
        pattern = Signal(32, reset_less=True)
        beats = Signal(BURST_BITS + 1, reset_less=True)  # of this burst, so far
        m.d.comb += [
            burst.address.eq(block << BURST_BITS),
            burst.limit.eq(2**BURST_BITS - 1),
            self.write.payload.eq(_spread(pattern, len(self.write.payload))),
        ]
        self._follow_beats(m, pattern, beats, wrong)

        quiet = Signal(range(2 * LONGEST))  # a new position must not find the last one's reads still pending
        m.d.sync += quiet.eq(0)
        with m.FSM():
            with m.State("START"):  # of a round's writes, and then of its reads
                m.d.sync += [block.eq(0), pattern.eq(Mux(inverted, ~SEED, SEED)), wrong.eq(0)]
                with m.If(self.settled):
                    m.d.sync += burst.write.eq(~burst.write)
                    m.next = "ASK"
            with m.State("ASK"):
                m.d.comb += self.command.valid.eq(1)
                m.d.sync += beats.eq(0)
                with m.If(self.command.ready):
                    m.next = "MOVE"
            with m.State("MOVE"):
                m.d.comb += self.write.valid.eq(burst.write)
                with m.If(beats[-1]):
                    m.d.sync += block.eq(Cat(block == 0, block))  # 0, 1, 2, 4 and so on
                    with m.If(testing & ~block[-1]):
                        m.next = "ASK"
                    with m.Elif(burst.write):
                        m.next = "START"
                    with m.Else():
                        m.next = "JUDGE"
            with m.State("JUDGE"):
                m.d.sync += quiet.eq(quiet + 1)
                with m.If(quiet == LONGEST):
                    self._judge_round(m, testing=testing, inverted=inverted, wrong=wrong)
            with m.State("OVER"):
                pass
        return m

    def _follow_beats(self, m: Module, pattern: Signal, beats: Signal, wrong: Signal) -> None:
        """Checks each beat that is read, and steps the pattern. Beats are two cycles apart, which leaves time."""
        moved = Signal()
        differs = Signal()
        m.d.sync += [
            moved.eq((self.write.valid & self.write.ready) | self.read.valid),
            differs.eq(self.read.valid & (self.read.payload != self.write.payload)),
            wrong.eq(wrong | differs),
        ]
        with m.If(moved):
            m.d.sync += [pattern.eq(_next_pattern(pattern)), beats.eq(beats + 1)]

    def _judge_round(self, m: Module, *, testing: Signal, inverted: Signal, wrong: Signal) -> None:
        """Chooses the next state, once a round's beats have all been read back."""
        position = self.position.as_value()
        width = Signal(range(2**Position.size + 1))  # the positions in a row that have worked
        middle = Signal.like(position)  # of those
        m.next = "START"
        with m.If(testing):
            m.d.sync += inverted.eq(1)
            with m.If(wrong | inverted):
                m.d.sync += [self.passed.eq(~wrong), self.failed.eq(wrong)]
                m.next = "OVER"
        with m.Elif(wrong & (width >= NARROWEST)):
            m.d.sync += [position.eq(middle), testing.eq(1)]
        with m.Elif(position.all()):
            m.d.sync += self.failed.eq(1)
            m.next = "OVER"
        with m.Else():
            m.d.sync += [position.eq(position + 1), width.eq(Mux(wrong, 0, width + 1))]
            m.d.sync += middle.eq(position - (width >> 1))


def _spread(pattern: Value, bits: int) -> Value:
    """Fills a wider beat. Each doubling is inverted, so every data pin changes between the beat's two words."""
    while len(pattern) < bits:
        pattern = Cat(pattern, ~pattern)
    return pattern


def _next_pattern(pattern: Value) -> Value:
    """Each bit is the sum of three, so an inverted seed inverts the whole sequence."""
    mixed = pattern.rotate_left(1) ^ pattern.rotate_left(6) ^ pattern.rotate_left(19)
    return Cat(mixed[1:], pattern[0] ^ pattern[7] ^ mixed[0])
