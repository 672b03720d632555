"""A LiteX SoC in which a VexRiscv drives the core through the C driver. It runs in LiteX's simulator.

convloom verilog --budget multipliers=16,ram=64 --bus wishbone -o build/core
python examples/litex/soc.py build/core build/soc
"""

import json
import subprocess
import sys
from pathlib import Path

from litex.build.generic_platform import Pins, Subsignal
from litex.build.io import CRG
from litex.build.sim import SimPlatform
from litex.build.sim.config import SimConfig
from litex.gen import LiteXModule
from litex.soc.integration.common import get_mem_data
from litex.soc.integration.soc import SoCRegion
from litex.soc.integration.soc_core import SoCCore
from litex.soc.interconnect import stream, wishbone
from migen import ClockSignal, Instance, ResetSignal, Signal

CORE_BASE = 0x9000_0000
CORE_BYTES = 0x1000
MEMORY_BYTES = 0x10_0000
CLOCK_HZ = 1_000_000


class Convloom(LiteXModule):
    """The export in `folder`: the slave `bus`, the streams `sink` and `source`, `irq`, and perhaps the master `dma`."""

    def __init__(self, platform, folder: Path) -> None:
        self.bus = wishbone.Interface()
        self.irq = Signal()
        self.sink = stream.Endpoint([("data", 32)])
        self.source = stream.Endpoint([("data", 32), ("error", 1)])
        design = json.loads((folder / "design.json").read_text())
        port_bits = 8 * design["engines"][0].get("port_bytes", 4)
        self.dma = wishbone.Interface(data_width=port_bits, address_width=32) if design["memory_bytes"] else None
        ports = {"i_clk": ClockSignal(), "i_rst": ResetSignal(), "o_irq": self.irq}
        for name in ("cyc", "stb", "we", "adr", "sel", "dat_w", "dat_r", "ack", "err"):
            to_slave, to_master = ("o", "i") if name in ("dat_r", "ack", "err") else ("i", "o")
            ports[f"{to_slave}_s_wb_{name}"] = getattr(self.bus, name)
            if self.dma is not None:
                ports[f"{to_master}_m_wb_{name}"] = getattr(self.dma, name)
        for name in ("valid", "data", "last"):
            ports[f"i_s_axis_t{name}"] = getattr(self.sink, name)
            ports[f"o_m_axis_t{name}"] = getattr(self.source, name)
        ports |= {"o_s_axis_tready": self.sink.ready, "i_s_axis_tkeep": 0xF, "i_s_wb_adr": self.bus.adr[:10]}
        ports |= {"i_m_axis_tready": self.source.ready, "o_m_axis_tuser": self.source.error}
        self.specials += Instance("convloom_wishbone", **ports)
        platform.add_source(str(folder / "convloom_wishbone.v"))


class SoC(SoCCore):
    def __init__(self, folder: Path) -> None:
        serial = [
            Subsignal(f"{end}_{name}", Pins(width))
            for end in ("source", "sink")
            for name, width in (("valid", 1), ("ready", 1), ("data", 8))
        ]
        platform = SimPlatform("SIM", [("sys_clk", 0, Pins(1)), ("serial", 0, *serial)])
        self.crg = CRG(platform.request("sys_clk"))
        sizes = {"integrated_rom_size": MEMORY_BYTES, "integrated_main_ram_size": MEMORY_BYTES}
        super().__init__(platform, CLOCK_HZ, cpu_type="vexriscv", cpu_variant="minimal", uart_name="sim", **sizes)
        platform.add_debug(self)  # for the register that ends the simulation

        self.convloom = Convloom(platform, folder)
        self.bus.add_slave("convloom", self.convloom.bus, SoCRegion(CORE_BASE, CORE_BYTES, cached=False))
        self.comb += self.cpu.interrupt[self.irq.alloc("convloom")].eq(self.convloom.irq)
        if self.convloom.dma is not None:
            self.bus.add_master("convloom", self.convloom.dma)


def compile_firmware(soc: SoC, folder: Path, output: Path) -> list[int]:
    """With no BIOS and no C library, so that the compiler is all that it needs."""
    (header,) = folder.glob("*.program.h")
    regions = soc.bus.regions
    registers = soc.csr.regions
    uart = registers["uart"]
    defines = {
        "CORE": CORE_BASE,
        "MEMORY": regions["main_ram"].origin,
        "MEMORY_BYTES": MEMORY_BYTES,
        "STACK": regions["sram"].origin + regions["sram"].size,
        "UART": uart.origin,
        "FINISH": registers["sim_finish"].origin,
        "PROGRAM(name)": f"convloom_{header.name.partition('.')[0]}_##name",
    }
    command = ["riscv64-unknown-elf-gcc", "-march=rv32i", "-mabi=ilp32", "-Os", "-ffreestanding", "-nostdlib"]
    command += [f"-D{name}={value}" for name, value in defines.items()]
    command += ["-I", folder, "-include", header, "-Wl,-N,-Ttext=0,--no-relax", "-o", output / "firmware.elf"]
    subprocess.run([*command, Path(__file__).with_name("firmware.c"), folder / "convloom.c", "-lgcc"], check=True)
    subprocess.run(["riscv64-unknown-elf-objcopy", "-Obinary", "firmware.elf", "firmware.bin"], cwd=output, check=True)
    return get_mem_data(str(output / "firmware.bin"), endianness="little")


if __name__ == "__main__":
    folder, output = (Path(argument).resolve() for argument in sys.argv[1:])
    output.mkdir(parents=True, exist_ok=True)
    soc = SoC(folder)
    soc.finalize()
    soc.init_rom("rom", compile_firmware(soc, folder, output))
    config = SimConfig()
    config.add_clocker("sys_clk", freq_hz=CLOCK_HZ)
    config.add_module("serial2console", "serial")
    soc.build(build_dir=output, build_name="sim", sim_config=config, interactive=False, jobs=1)
