"""Any board's pins, clocks and resets around the vendor-free board top."""

from amaranth import ClockDomain, DomainRenamer, Elaboratable, Module, Signal, Value
from amaranth.build import Platform
from amaranth.lib import wiring
from amaranth.lib.cdc import FFSynchronizer

from convloom.boards.board import Board, resolve
from convloom.boards.flash_cells import FlashCells
from convloom.boards.lib.pins import pin, request_leds
from convloom.boards.sdram.with_sdram import WithSdram
from convloom.boards.top import BoardTop
from convloom.boards.with_flash import WithFlash, reads_flash
from convloom.hw.memory_port import port_bytes_of
from convloom.planner.target.sdram import FASTEST_MHZ


class ChipTop(Elaboratable):
    """Runs the link from the oscillator and `core` from the PLL. Both are reset until lock, and by the button.

    A core with a memory port gets the SDRAM, on a second PLL at up to `memory_mhz`. One with a flash port gets the
    flash, and so does one that is to `boot` from it.
    """

    def __init__(
        self,
        board: Board,
        core: wiring.Component,
        *,
        baud: int,
        clock_mhz: float,
        memory_mhz: float | None = None,
        boot: bool = False,
    ) -> None:
        self._board = board
        self._core = core
        self._baud = baud
        self._clock_mhz = clock_mhz
        self._memory_mhz = memory_mhz or FASTEST_MHZ
        self._boot = boot

    def elaborate(self, platform: Platform) -> Module:
        m = Module()
        board = self._board
        slowest_mhz, fastest_mhz = board.budget.clock_range_mhz
        link_mhz = board.family.link_mhz(platform.default_clk_frequency / 1e6, slowest_mhz)
        oscillator = self._add_clocks_and_resets(m, platform, link_mhz)

        core = self._core
        if port_bytes_of(self._core):
            core = self._add_sdram(m, platform, oscillator)
        if self._boot or reads_flash(core):
            # The PLL is retuned after routing, so the reader must suit the fastest clock.
            core = WithFlash(core, fastest_mhz * 1e6, board.program_address if self._boot else None)
        m.submodules.board = top = BoardTop(core, link_hz=link_mhz * 1e6, baud=self._baud, direct=board.family.lean)

        if port_bytes_of(self._core):
            wiring.connect(m, top.sdram, m.submodules.memory_cells.pins)
        if isinstance(core, WithFlash):
            m.submodules.flash_cells = cells = FlashCells(board)
            wiring.connect(m, top.flash, cells.pins)
        self._connect_uart_and_leds(m, platform, top)
        if board.extras:
            resolve(board.extras)(m, platform)
        return m

    def _add_clocks_and_resets(self, m: Module, platform: Platform, link_mhz: float) -> Value:
        """Makes the domains `link` and `sync`. Returns the oscillator, for the memory's PLL."""
        family = self._board.family
        m.domains.link = link = ClockDomain()
        m.domains.sync = sync = ClockDomain()
        oscillator, locked = family.add_clocks(m, platform, link, sync, link_mhz=link_mhz, clock_mhz=self._clock_mhz)
        reset = ~locked
        button = self._board.button or platform.default_rst
        if button:
            reset |= pin(m, "button", platform.request(button, dir="-"), "i")
        for domain in (link, sync):
            m.submodules[f"{domain.name}_reset"] = FFSynchronizer(reset, domain.rst, o_domain=domain.name, init=1)
        return oscillator

    def _add_sdram(self, m: Module, platform: Platform, oscillator: Value) -> WithSdram:
        """Makes the domain `memory` and the SDRAM's I/O cells. Returns the core with its controller."""
        family = self._board.family
        sdram = self._board.sdram
        assert sdram
        m.domains.memory = memory = ClockDomain()
        locked = Signal(name="memory_locked")
        pll = family.pll(platform.default_clk_frequency / 1e6, self._memory_mhz)
        m.submodules.memory_pll = pll.instance(reference=oscillator, output=memory.clk, locked=locked)
        # The button spares this domain: a second start-up would leave the SDRAM's rows open for too long.
        m.submodules.memory_reset = FFSynchronizer(~locked, memory.rst, o_domain="memory", init=1)
        cells = family.sdram_cells(platform.request("sdram", dir="-"), sdram)
        m.submodules.memory_cells = DomainRenamer("memory")(cells)
        return WithSdram(self._core, pll.output_mhz, sdram)

    def _connect_uart_and_leds(self, m: Module, platform: Platform, top: BoardTop) -> None:
        uart = platform.request("uart", dir="-")
        m.d.comb += top.rx.eq(pin(m, "rx", uart.rx, "i"))
        m.d.comb += pin(m, "tx", uart.tx, "o").eq(top.tx)
        if self._board.leds:
            for index, led in enumerate(request_leds(platform)):
                lit = top.leds[index] if index < len(top.leds) else 0
                m.d.comb += pin(m, f"led{index}", led, "o").eq(lit)
