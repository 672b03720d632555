"""Builds the memory system for the 25F, behind a core that is nothing but an arbiter and registers."""

import json
import re
from pathlib import Path

import pytest
from amaranth import Cat, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import Out

from convloom.boards.build import build_bitstream
from convloom.boards.catalog import find_board
from convloom.boards.ecp5.pll import Pll
from convloom.boards.toolchain.routing import read_routed
from convloom.hw.io.arbiter import Arbiter
from convloom.hw.lib.skid import Skid
from convloom.hw.memory_port import memory_port
from convloom.hw.ports import core_members
from convloom.model.errors import ConvloomError
from convloom.planner.target.sdram import FASTEST_MHZ

BOARD = find_board("ulx3s-25f")


class ThreeMasters(wiring.Component):
    def __init__(self, port_bytes=4):
        self.port_bytes = port_bytes
        super().__init__({**core_members(word_bytes=4), "memory": Out(memory_port(port_bytes))})

    def elaborate(self, platform):
        m = Module()
        m.submodules.arbiter = arbiter = Arbiter(3, self.port_bytes)
        wiring.connect(m, arbiter.memory, wiring.flipped(self.memory))
        noise = Signal(48 + 8 * self.port_bytes, reset_less=True)
        heard = Signal(3)
        m.d.sync += [noise.eq(Cat(self.i.payload[0], noise)), self.o.valid.eq(heard.xor())]
        for n, master in enumerate(arbiter.masters):
            for k, port in enumerate((master.command, master.write)):
                m.submodules += (skid := Skid(port.payload.shape()))
                wiring.connect(m, skid.o, port)
                m.d.comb += [skid.i.valid.eq(noise[2 * n + k]), skid.i.payload.eq(noise[8 + 12 * n + k :])]
            m.d.sync += [master.read.ready.eq(noise[7 + n]), heard[n].eq(master.read.valid)]
        read = arbiter.masters[0].read.payload
        m.d.sync += self.o.payload.data.eq(read ^ read[32:])
        return m


def build(**options):
    return build_bitstream(ThreeMasters, BOARD, key=Path(__file__).read_text(), baud=3_000_000, **options)


@pytest.mark.heavy
def test_both_clocks_close_and_every_pin_has_its_register():
    built = build()
    assert built.fmax_mhz > 150
    assert built.memory_fmax_mhz > FASTEST_MHZ
    assert json.loads(built.report.read_text())["utilization"]["IOLOGIC"]["used"] == 39


@pytest.mark.heavy
def test_the_colorlights_wide_memory_closes_too():
    board = find_board("colorlight-5a-75b-r7")
    built = build_bitstream(lambda: ThreeMasters(8), board, key=Path(__file__).read_text(), baud=3_000_000)
    assert built.memory_fmax_mhz > FASTEST_MHZ
    use = json.loads(built.report.read_text())["utilization"]
    assert use["IOLOGIC"]["used"] + use["SIOLOGIC"]["used"] == 32 + 11 + 1 + 4  # the second kind is on the top edge


@pytest.mark.heavy
def test_only_the_engines_pll_is_retuned():
    config = (build().log.parent / "top.config").read_text()
    retuned = Pll.at_most(25, 50).retune(config, Pll.at_most(25, 150))

    def clocks(text):
        words = re.findall(r"word: CLK(?:I|OP|OS)_DIV ([01]+)", text)
        dividers = [int(word, 2) + 1 for word in words]
        return {Pll(25, *dividers[:3]).output_mhz, Pll(25, *dividers[3:]).output_mhz}

    assert (clocks(config), clocks(retuned)) == ({FASTEST_MHZ, 150}, {FASTEST_MHZ, 50})


@pytest.mark.heavy
def test_a_slow_memory_domain_is_a_fault(tmp_path):
    report = json.loads(build().report.read_text())
    next(clock for clock in report["fmax"].values() if round(clock["constraint"]) == 133)["achieved"] = 99
    (tmp_path / "report.json").write_text(json.dumps(report))
    (tmp_path / "nextpnr.log").touch()
    (fault,) = read_routed(tmp_path, BOARD.family, 150).faults
    assert re.search(r"99.0 of its 133\.\d+ MHz \(ask for a slower --memory-clock\)", fault)


@pytest.mark.parametrize("mhz", [0, 134])
def test_the_memory_clock_has_a_range(mhz):
    with pytest.raises(ConvloomError, match=r"memory clock on ulx3s-25f must be from 25 to 133.333 MHz"):
        build(memory_mhz=mhz)
