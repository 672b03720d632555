"""A core as a CPU's peripheral: all that does not depend on the kind of bus."""

from typing import Any

from amaranth import Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import data, fifo, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from convloom.boards.bus.axi_stream import FrameStream, Inlet, Outlet, ResultStream
from convloom.boards.bus.frame_guard import ALL_BYTES, FrameBeat, FrameGuard
from convloom.boards.bus.program_reader import ProgramReader
from convloom.boards.bus.register_file import RegisterFile, RegisterPort
from convloom.boards.bus.register_map import PAGE_BYTES, QUEUE_WORDS, VERSION
from convloom.hw.memory_port import memory_port, port_bytes_of
from convloom.hw.ports import COUNTER_LATENCY, Status

RESET_CYCLES = 64  # for the core's pipelines, which have no reset, to run empty
ADDRESS_BITS = 32


def beat_address_bits(port_bytes: int) -> int:
    """Of an address on the bus that counts beats of the memory port."""
    return ADDRESS_BITS - exact_log2(port_bytes)


def master_port(port_bytes: int) -> wiring.Signature:
    """What a bus's master is given."""
    return wiring.Signature(
        {
            "bursts": Out(memory_port(port_bytes)),  # the core's
            "base": Out(beat_address_bits(port_bytes)),  # the address, in beats, from which they count
            "halt": Out(1),  # the master is to finish what the bus has seen and drop all else; it lasts until `idle`
            "idle": In(1),  # the master has no burst, and the bus owes it nothing
            "fault": In(1),  # pulses for an error reply
            # The bus outlasts a `Watchdog`. The core cannot see that of a write that it has handed over, or in a reset.
            "stuck": In(1),
        }
    )


# The ports that are the same on every bus.
STREAMS = {
    "s_axis": In(FrameStream),  # input frames
    "m_axis": Out(ResultStream),  # results
    "irq": Out(1),  # high while an event is set that `interrupts` enables
}

_PAGE_BITS = exact_log2(PAGE_BYTES)
# A word that the CPU has written: of the Program, or else of a frame.
_Pushed = data.StructLayout({"beat": FrameBeat, "program": 1})


class Peripheral(wiring.Component):
    """Puts `core`, which has the ports of `core_members`, behind the registers of `register_map`.

    Ports:
        bus: the accesses to the registers.
        s_axis: the stream of input frames.
        m_axis: the stream of results.
        irq: the interrupt.
        master: the `master_port`, only for a core with off-chip memory.
    """

    def __init__(self, core: wiring.Component) -> None:
        self._core = core
        self.port_bytes = port_bytes_of(core)
        members = {"bus": In(RegisterPort), **STREAMS}
        if self.port_bytes:
            members["master"] = Out(master_port(self.port_bytes))
        super().__init__(members)
        self._state = Signal(Status, name="state")  # as the register `status` shows it
        self._clear = Signal(name="clear")  # a reset that the CPU asked for is under way
        self._running = Signal(name="running")  # frames and results may move
        self._memory_idle = Signal(init=1, name="memory_idle")
        self._memory_fault = Signal(name="memory_fault")

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        cleared = ResetInserter(self._clear)
        m.submodules.core = core = cleared(self._core)
        m.submodules.program_reader = reader = cleared(ProgramReader())
        m.submodules.frame_guard = guard = cleared(FrameGuard())
        m.submodules.pushed = pushed = cleared(fifo.SyncFIFO(width=_Pushed.size, depth=QUEUE_WORDS))
        m.submodules.popped = popped = cleared(fifo.SyncFIFO(width=FrameBeat.size, depth=QUEUE_WORDS))
        m.submodules.register_file = registers = RegisterFile()
        m.submodules.inlet = inlet = Inlet()
        m.submodules.outlet = outlet = Outlet()

        wiring.connect(m, wiring.flipped(self.bus), registers.bus)
        wiring.connect(m, reader.o, core.program)
        wiring.connect(m, reader.models, guard.models)
        # The way of a frame to the core, and of its result back.
        wiring.connect(m, wiring.flipped(self.s_axis), inlet.s_axis)
        wiring.connect(m, inlet.o, guard.frames)
        wiring.connect(m, guard.samples, core.i)
        wiring.connect(m, core.o, guard.answers)
        wiring.connect(m, guard.results, outlet.i)
        wiring.connect(m, outlet.popped, popped.w_stream)
        wiring.connect(m, outlet.m_axis, wiring.flipped(self.m_axis))
        m.d.comb += [
            self._running.eq((self._state == Status.READY) & ~self._clear),
            inlet.running.eq(self._running),
            outlet.running.eq(self._running),
            inlet.open.eq(registers.route.value.stream_in),
            outlet.open.eq(registers.route.value.stream_out),
        ]

        self._follow_state(m, reader)
        self._time_reset(m, registers)
        self._push_words(m, registers, pushed, reader, inlet)
        self._pop_words(m, registers, popped)
        busy = inlet.pushed.valid | guard.busy | popped.r_rdy | self.m_axis.tvalid
        self._show_status(m, registers, busy, pushed, popped)
        self._record_events(m, registers, guard.bad, popped)
        self._show_counter(m, registers)
        if self.port_bytes:
            self._guard_memory(m, registers, self.port_bytes)
        else:
            m.d.comb += [registers.memory_base.allowed.eq(0), registers.memory_size.allowed.eq(0)]
        return m

    def _follow_state(self, m: Module, reader: ProgramReader) -> None:
        """The state is the core's own status, once the file's checksum and the memory agree. A failure stays."""
        state = self._state
        core_status = self._core.status
        with m.If(self._clear):
            m.d.sync += state.eq(Status.EMPTY)
        with m.Elif(_failed(state)):
            pass
        with m.Elif(self._memory_fault):
            m.d.sync += state.eq(Status.BAD_MEMORY)
        with m.Elif(reader.malformed | ((core_status == Status.READY) & ~reader.sound)):
            m.d.sync += state.eq(Status.CORRUPT)
        with m.Elif(_failed(core_status) | ((core_status == Status.READY) & self._memory_idle)):
            m.d.sync += state.eq(core_status)
        with m.Elif(reader.begun & (state == Status.EMPTY)):
            m.d.sync += state.eq(Status.LOADING)

    def _time_reset(self, m: Module, registers: RegisterFile) -> None:
        """A reset lasts until the memory has been idle for RESET_CYCLES."""
        clear = self._clear
        cycles_left = Signal(range(RESET_CYCLES + 1))
        asked = registers.control.done & registers.control.value.reset
        m.d.comb += registers.clear.eq(clear)
        with m.If(asked | (clear & ~self._memory_idle)):
            m.d.sync += [clear.eq(1), cycles_left.eq(RESET_CYCLES)]
        with m.Elif(clear):
            m.d.sync += [clear.eq(cycles_left != 1), cycles_left.eq(cycles_left - 1)]

    def _push_words(
        self, m: Module, registers: RegisterFile, queue: fifo.SyncFIFO, reader: ProgramReader, inlet: Inlet
    ) -> None:
        """One queue serves the Program and the frames. A refused word spoils its frame, which may go on after it."""
        running = self._running
        word = _Pushed(queue.w_data)
        head = _Pushed(queue.r_data)
        input_tried = registers.input.tried | registers.input_last.tried
        input_done = registers.input.done | registers.input_last.done
        # The memory may fail just after a driver has seen room, and an error reply would trap its CPU.
        takes_input = running | ((self._state == Status.BAD_MEMORY) & ~self._clear)
        lost = Signal()  # the last word of input was refused
        with m.If(input_tried | ~running):
            m.d.sync += lost.eq(running & ~input_done)
        m.d.comb += [
            registers.program.allowed.eq(queue.w_rdy & ~self._clear),
            registers.input.allowed.eq(queue.w_rdy & takes_input),
            registers.input_last.allowed.eq(queue.w_rdy & takes_input),
            queue.w_en.eq(input_done | registers.program.done),
            word.program.eq(registers.program.done),
            word.beat.data.eq(registers.written),
            word.beat.keep.eq(Mux(lost, 0, ALL_BYTES)),
            word.beat.last.eq(registers.input_last.done),
            reader.i.valid.eq(queue.r_rdy & head.program),
            reader.i.payload.eq(head.beat.data),
            inlet.pushed.valid.eq(queue.r_rdy & ~head.program),
            inlet.pushed.payload.eq(head.beat),
            queue.r_en.eq(Mux(head.program, reader.i.ready, inlet.pushed.ready)),
        ]

    def _pop_words(self, m: Module, registers: RegisterFile, queue: fifo.SyncFIFO) -> None:
        """Gives the results' words through the register `output`."""
        m.d.comb += [
            registers.output.value.eq(FrameBeat(queue.r_data).data),
            registers.output.allowed.eq(queue.r_rdy),
            queue.r_en.eq(registers.output.done),
        ]

    def _show_status(
        self, m: Module, registers: RegisterFile, busy: Value, pushed: fifo.SyncFIFO, popped: fifo.SyncFIFO
    ) -> None:
        status = registers.status.value
        head = FrameBeat(popped.r_data)
        m.d.comb += [
            registers.design_id.value.eq(self._core.design_id),
            registers.info.value.version.eq(VERSION),
            registers.info.value.memory.eq(self.port_bytes is not None),
            status.state.eq(self._state),
            status.resetting.eq(self._clear),
            status.busy.eq(busy),
            status.last.eq(popped.r_rdy & head.last),
            status.void.eq(popped.r_rdy & (head.keep == 0)),
            status.room.eq(Mux(self._clear, 0, QUEUE_WORDS - pushed.level)),
            status.waiting.eq(popped.level),
        ]

    def _record_events(self, m: Module, registers: RegisterFile, bad_frame: Value, popped: fifo.SyncFIFO) -> None:
        """The events, the interrupt, and the counts of results and of bad frames."""
        state = self._state
        state_before = Signal.like(state)
        port = self.m_axis
        head = FrameBeat(popped.r_data)
        result_streamed = port.tvalid & port.tready & port.tlast & ~port.tuser
        result_read = registers.output.done & head.last & head.keep.any()
        happened = registers.events.set
        m.d.comb += [
            happened.loaded.eq((state == Status.READY) & (state_before != state)),
            happened.failed.eq(_failed(state) & (state_before != state)),
            happened.output.eq(popped.r_rdy),
            happened.result.eq(result_streamed | result_read),
            happened.bad_frame.eq(bad_frame),
            happened.bad_access.eq(registers.refused),
        ]
        results = registers.results.value
        bad_frames = registers.bad_frames.value
        m.d.sync += [
            state_before.eq(state),
            self.irq.eq((registers.events.value.as_value() & registers.interrupts.value.as_value()).any()),
            results.eq(Mux(self._clear, 0, results + (result_streamed + result_read))),
            bad_frames.eq(Mux(self._clear, 0, bad_frames + bad_frame)),
        ]

    def _show_counter(self, m: Module, registers: RegisterFile) -> None:
        """After a new `counter_index`, accesses wait until the core's counter has followed it."""
        settling = Signal(range(COUNTER_LATENCY + 1))
        m.d.comb += [
            self._core.counter_index.eq(registers.counter_index.value),
            registers.counter.value.eq(self._core.counter),
            registers.hold.eq(settling != 0),
        ]
        m.d.sync += settling.eq(Mux(registers.counter_index.done, COUNTER_LATENCY, settling - registers.hold))

    def _guard_memory(self, m: Module, registers: RegisterFile, port_bytes: int) -> None:
        """Passes on only the bursts that lie within `memory_size`.

        A damaged Program is found out only at its end, and by then it could have written anywhere.
        """
        master = self.master
        fault = self._memory_fault
        command = self._core.memory.command
        wiring.connect(m, self._core.memory, wiring.flipped(master.bursts))
        page = command.payload.address[_PAGE_BITS - exact_log2(port_bytes) :]  # no burst crosses one
        inside = page < registers.memory_size.value[_PAGE_BITS:]
        settable = (registers.status.value.state == Status.EMPTY.value) & (registers.written[:_PAGE_BITS] == 0)
        m.d.sync += fault.eq(~self._clear & (fault | master.fault | master.stuck | (command.valid & ~inside)))
        with m.If(self._clear & master.stuck):  # the reset cannot end, and this is why
            m.d.sync += self._state.eq(Status.BAD_MEMORY)
        m.d.comb += [
            master.bursts.command.valid.eq(command.valid & inside),
            command.ready.eq(master.bursts.command.ready & inside),
            master.base.eq(registers.memory_base.value[-len(master.base) :]),
            master.halt.eq(self._clear | fault),
            self._memory_idle.eq(master.idle),
            registers.memory_base.allowed.eq(settable),
            registers.memory_size.allowed.eq(settable),
        ]


def _failed(status: Any) -> Value:
    return status.as_value() > Status.READY.value
