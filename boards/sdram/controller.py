"""Turns bursts into SDRAM commands."""

from math import ceil

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.build import Platform
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.sdram.pins import Control, Op, location
from convloom.hw.memory_port import Burst
from convloom.planner.target.sdram import BEAT_CYCLES, REFRESH_BATCH, REFRESH_NS, Sdram, refresh_period, slots_for

# Makers disagree on whether CKE is low or high during the start-up wait, so there is one wait with each.
POWER_UP_US = 200
FIRST_REFRESHES = 8  # the most that any chip asks for
ALL_BANKS = 1 << 10
MODE = 3 << 4 | 1  # CAS latency 3, whose data is valid for longer than that of 2; bursts of two words
SINGLE_WRITES = 1 << 9  # where a word is a beat, and there may be no mask to hold back a second

# From a row command to the next: tRAS, tRC less tRAS (which covers tRP), tRFC and tMRD. The pipeline itself gives tRCD
# three cycles and tWR two, which is enough at the fastest clock.
_REST_NS = {Op.ACTIVATE: 45, Op.PRECHARGE: 25, Op.REFRESH: REFRESH_NS, Op.MODE: 15}
_TURN_SLOTS = 3  # between a read and a write, for the chip to let go of the data pins


class SdramController(wiring.Component):
    """Starts and refreshes the chip, and moves a beat every two cycles.

    A slot is two cycles: a READ or WRITE of one beat, then a row command. So the next burst's row opens while this
    burst moves, and a burst can pause after any beat. Rows stay open until another row or a refresh needs the bank.

    Every row here is an SDRAM row.

    Ports:
        command: the bursts.
        write: the beats of those that write.
        has_space: a beat is read only while this is high.
        reading: pulses with each READ command.
        abandon: drops all bursts.
        control, written, drive: those of `sdram_pins`.
    """

    def __init__(self, memory_mhz: float, sdram: Sdram, port_bytes: int) -> None:
        self._sdram = sdram
        self._single = sdram.word_bits == 8 * port_bytes  # a beat is one word, not two
        self._mode = MODE | SINGLE_WRITES if self._single else MODE
        self._power_up_slots = ceil(POWER_UP_US * memory_mhz / BEAT_CYCLES)
        self._refresh_slots = refresh_period(memory_mhz) // BEAT_CYCLES
        self._rest_slots = {op: slots_for(nanoseconds, memory_mhz) - 1 for op, nanoseconds in _REST_NS.items()}
        super().__init__(
            {
                "command": In(stream.Signature(Burst)),
                "write": In(stream.Signature(8 * port_bytes)),
                "has_space": In(1),
                "reading": Out(1),
                "abandon": In(1),
                "control": Out(Control),
                "written": Out(sdram.word_bits),
                "drive": Out(1),
            }
        )
        at = location(sdram, port_bytes)
        held = data.StructLayout({"at": at, "limit": Burst["limit"].shape, "write": 1})
        self._now = Signal(held, name="now", reset_less=True)  # what is left of the burst that is moving
        self._ahead = Signal(held, name="ahead", reset_less=True)  # the burst after it
        self._now_valid = Signal(name="now_valid")
        self._ahead_valid = Signal(name="ahead_valid")
        self._row_phase = Signal(name="row_phase")  # the cycle of a slot in which a row command is chosen
        self._serving = Signal(name="serving")  # neither starting nor refreshing
        self._hit = Signal(name="hit")  # the row of `ahead` is open
        self._control = Signal(Control, name="issued")
        self._opened = Signal(sdram.banks, name="opened")  # the banks that have a row open
        self._rest = Signal(max(self._rest_slots.values()), name="rest")  # a 1 for each slot still to be skipped

    def elaborate(self, platform: Platform | None) -> Module:
        m = Module()
        m.d.sync += [self._row_phase.eq(~self._row_phase), self._control.op.eq(Op.NOP)]
        go = self._move_beats(m)
        self._drive_pins(m, go)
        self._manage_rows(m)
        return m

    def _move_beats(self, m: Module) -> Signal:
        """Issues READs and WRITEs, and takes in bursts. Returns `go`."""
        now = self._now
        ahead = self._ahead
        control = self._control
        go = Signal()  # a beat's command is issued in this cycle
        free = Signal()  # `now` is empty or ends, and can take the next burst
        turning = Signal(_TURN_SLOTS)  # a 1 for each slot that a write must still wait
        m.d.sync += [go.eq(0), free.eq(0)]
        with m.If(self._row_phase & self._serving):  # decided a cycle early, since both enable many registers
            going = self._now_valid & Mux(now.write, self.write.valid & ~turning[0], self.has_space)
            m.d.sync += [go.eq(going), free.eq(~self._now_valid | (going & (now.limit == 0)))]
        with m.If(~self._row_phase):
            m.d.sync += turning.eq(Mux(go & ~now.write, -1, turning >> 1))

        with m.If(go):
            m.d.sync += [
                control.op.eq(Mux(now.write, Op.WRITE, Op.READ)),
                control.bank.eq(now.at.bank),
                control.address.eq(now.at.beat if self._single else now.at.beat << 1),
                now.at.beat.eq(now.at.beat + 1),
                now.limit.eq(now.limit - 1),
            ]
        advance = self._ahead_valid & self._hit
        with m.If(free):
            m.d.sync += [now.eq(ahead), self._now_valid.eq(advance)]
        with m.If((~self._row_phase & ~self._ahead_valid) | (free & self._hit)):
            burst = self.command.payload
            m.d.comb += self.command.ready.eq(1)
            m.d.sync += [ahead.at.eq(burst.address), ahead.limit.eq(burst.limit), ahead.write.eq(burst.write)]
            m.d.sync += self._ahead_valid.eq(self.command.valid)
        with m.If(self.abandon):
            m.d.sync += [flag.eq(0) for flag in (self._now_valid, self._ahead_valid, go, free)]
        return go

    def _drive_pins(self, m: Module, go: Signal) -> None:
        """Sends each command, and a write's beat with it, a word in each cycle."""
        beat = Signal.like(self.write.payload, reset_less=True)
        second_word = beat if self._single else beat >> self._sdram.word_bits
        # The pins are driven from a cycle before the data until a cycle after, in case their enable lags or leads.
        writing = Signal(3)
        m.d.comb += self.write.ready.eq(go & self._now.write)
        m.d.sync += [
            beat.eq(Mux(self._row_phase, second_word, self.write.payload)),
            writing.eq(Cat(self.write.ready, writing)),
            self.drive.eq(self.write.ready | writing.any()),
            self.written.eq(beat),
            self.control.eq(self._control),
            self.reading.eq(go & ~self._now.write),
        ]

    def _track_rows(self, m: Module) -> tuple[Signal, Signal]:
        """Remembers each bank's open row, and compares that of `ahead`. Returns `movable` and `bank_open`."""
        ahead = self._ahead.at
        banks = range(self._sdram.banks)
        rows = Array(Signal(len(ahead.row), name=f"row{bank}", reset_less=True) for bank in banks)
        bank_open = Signal()  # the bank of `ahead` has some row open
        movable = Signal()  # `ahead` waits, and no other burst needs its bank
        in_use = self._now_valid & (self._now.at.bank == ahead.bank)
        hits = [self._opened[bank] & (ahead.bank == bank) & (rows[bank] == ahead.row) for bank in banks]
        m.d.sync += [
            bank_open.eq(self._opened.bit_select(ahead.bank, 1)),
            self._hit.eq(Cat(hits).any()),
            movable.eq(self._ahead_valid & ~self.command.ready & ~in_use & ~self.abandon),
        ]
        with m.If(self._row_phase & movable & ~bank_open):
            m.d.sync += rows[ahead.bank].eq(ahead.row)  # a closed bank's entry is free, whether or not it opens now
        return movable, bank_open

    def _count_slots(self, m: Module) -> tuple[Signal, Signal]:
        """Times the waits at start-up, and then the refreshes. Returns `timer`, and `due`, which it sets at its end."""
        timer = Signal(range(-1, self._power_up_slots), init=self._power_up_slots - 1)
        due = Signal()
        with m.If(self._row_phase):
            m.d.sync += [timer.eq(timer - 1), self._rest.eq(self._rest >> 1)]
            with m.If(timer < 0):
                m.d.sync += [timer.eq(self._refresh_slots - 2), due.eq(1)]
        return timer, due

    def _manage_rows(self, m: Module) -> None:
        """Issues the row commands: those of the start-up, the refreshes, and those that open the next burst's row."""
        ahead = self._ahead.at
        control = self._control
        started = control.unmasked
        movable, bank_open = self._track_rows(m)
        timer, due = self._count_slots(m)
        refreshes = Signal(range(FIRST_REFRESHES))
        refreshes_spared = Mux(started, FIRST_REFRESHES - REFRESH_BATCH, 0)

        acting = self._row_phase & ~self._rest[0]
        with m.FSM() as fsm:
            with m.State("POWER UP"), m.If(acting & due):
                m.d.sync += [control.awake.eq(1), timer.eq(self._power_up_slots - 1), due.eq(0)]
                m.next = "WAKE"
            with m.State("WAKE"), m.If(acting & due):
                m.next = "CLOSE"
            with m.State("CLOSE"), m.If(acting):
                self._issue(m, Op.PRECHARGE, address=ALL_BANKS)
                m.d.sync += [self._opened.eq(0), due.eq(0), refreshes.eq(refreshes_spared)]
                m.next = "REFRESH"
            with m.State("REFRESH"), m.If(acting):
                self._issue(m, Op.REFRESH)
                m.d.sync += refreshes.eq(refreshes + 1)
                with m.If(refreshes == FIRST_REFRESHES - 1):
                    m.next = "RESUME"
            with m.State("RESUME"), m.If(acting):
                with m.If(~started):
                    self._issue(m, Op.MODE, address=self._mode)
                    m.d.sync += started.eq(1)
                with m.Elif(self._now_valid):
                    self._activate(m, self._now.at)
                m.next = "SERVE"
            with m.State("SERVE"), m.If(acting):
                with m.If(due):
                    self._skip(m, slots=1)  # one more beat may be on its way
                    m.next = "CLOSE"
                with m.Elif(movable & ~bank_open):
                    self._activate(m, ahead)
                    m.d.sync += self._hit.eq(1)
                with m.Elif(movable & ~self._hit):
                    self._issue(m, Op.PRECHARGE, bank=ahead.bank)
                    m.d.sync += self._opened.bit_select(ahead.bank, 1).eq(0)
        m.d.comb += self._serving.eq(fsm.ongoing("SERVE"))

    def _skip(self, m: Module, slots: int) -> None:
        m.d.sync += self._rest.eq((1 << slots) - 1)

    def _issue(self, m: Module, op: Op, *, address: Value | int = 0, bank: Value | int = 0) -> None:
        control = self._control
        m.d.sync += [control.op.eq(op), control.address.eq(address), control.bank.eq(bank)]
        self._skip(m, self._rest_slots[op])

    def _activate(self, m: Module, at: data.View) -> None:
        self._issue(m, Op.ACTIVATE, address=at.row, bank=at.bank)
        m.d.sync += self._opened.bit_select(at.bank, 1).eq(1)
