"""A core with an SDRAM behind its memory port. It holds no vendor cell."""

from amaranth import DomainRenamer, Module, Signal
from amaranth.build import Platform
from amaranth.lib import cdc, wiring
from amaranth.lib.wiring import In, Out

from convloom.boards.lib.wrapping import pass_through
from convloom.boards.sdram.calibration import Calibration
from convloom.boards.sdram.capture import ReadCapture
from convloom.boards.sdram.controller import SdramController
from convloom.boards.sdram.crossing import MemoryCrossing
from convloom.boards.sdram.pins import sdram_pins
from convloom.hw.memory_port import port_bytes_of
from convloom.hw.ports import Status
from convloom.planner.target.sdram import FASTEST_MHZ, X16, Sdram


class WithSdram(wiring.Component):
    """Serves the memory port of `core` from an SDRAM. The parent makes a domain `memory` of `memory_mhz`.

    A reset of `memory` starts the chip and calibrates it, and the core's bursts wait for that. If it fails, `status` is
    BAD_MEMORY. A reset of `sync` drops the bursts under way, and the chip keeps its contents.

    It keeps the core's ports, all but `memory`, and adds these.

    Ports:
        sdram: the chip's `sdram_pins`.
        sdram_started: rises after the calibration; for test benches.
        memory_stalls: from bit 0 up, holds up the memory port's command, write and read streams; for test benches.
    """

    def __init__(self, core: wiring.Component, memory_mhz: float = FASTEST_MHZ, sdram: Sdram = X16) -> None:
        if not 10 <= memory_mhz <= FASTEST_MHZ:
            raise ValueError(f"The memory's clock must be from 10 to {FASTEST_MHZ:g} MHz, not {memory_mhz:g}")
        port_bytes = port_bytes_of(core)
        assert port_bytes
        sdram.check_port(port_bytes)
        self._port_bytes = port_bytes
        self._core = core
        self._memory_mhz = memory_mhz
        self._sdram = sdram
        self._shared = {name: member for name, member in core.signature.members.items() if name != "memory"}
        super().__init__(
            {**self._shared, "sdram": Out(sdram_pins(sdram)), "sdram_started": Out(1), "memory_stalls": In(3)}
        )

    def elaborate(self, platform: Platform | None) -> Module:
        m = Module()
        sdram = self._sdram
        port_bytes = self._port_bytes
        in_memory = DomainRenamer("memory")
        m.submodules.core = core = self._core
        m.submodules.crossing = crossing = MemoryCrossing(port_bytes)
        m.submodules.sdram_controller = controller = in_memory(SdramController(self._memory_mhz, sdram, port_bytes))
        m.submodules.sdram_capture = capture = in_memory(ReadCapture(sdram.word_bits, port_bytes))
        m.submodules.sdram_calibration = calibration = in_memory(Calibration(sdram, port_bytes))
        wiring.connect(m, core.memory, crossing.port)
        pass_through(m, self, core, self._shared)

        def serve(master: wiring.Component) -> None:
            wiring.connect(m, master.command, controller.command)
            wiring.connect(m, master.write, controller.write)
            m.d.comb += master.read.valid.eq(capture.o.valid)

        with m.If(calibration.passed):
            serve(crossing)
        with m.Else():
            serve(calibration)

        pins = self.sdram
        m.d.comb += [
            crossing.usable.eq(calibration.passed),
            crossing.stalls.eq(self.memory_stalls),
            controller.has_space.eq(crossing.has_space | ~calibration.passed),
            controller.abandon.eq(crossing.abandon),
            capture.abandon.eq(crossing.abandon),
            capture.reading.eq(controller.reading),
            capture.position.eq(calibration.position),
            capture.sampled.eq(pins.sampled),
            calibration.read.payload.eq(capture.o.payload),
            crossing.read.payload.eq(capture.o.payload),
            calibration.settled.eq(capture.settled),
            pins.control.eq(controller.control),
            pins.written.eq(controller.written),
            pins.drive.eq(controller.drive),
            pins.delay_step.eq(capture.delay_step),
            pins.delay_clear.eq(capture.delay_clear),
            self.sdram_started.eq(calibration.passed | calibration.failed),
        ]
        failed = Signal()
        m.submodules.failed = cdc.FFSynchronizer(calibration.failed, failed)
        with m.If(failed):
            m.d.comb += self.status.eq(Status.BAD_MEMORY)
        return m
