"""What others reach: published latencies, and what Vela, Arm's compiler, estimates for its Ethos-U NPUs."""

import csv
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

VELA = f"Vela {metadata.version('ethos-u-vela')}"

# Of the four MLPerf Tiny models, in the order ResNet-8, keywords, wake words, anomaly.
# From the closed division in mlcommons/tiny_results_v1.1 to v1.4. None where nothing was submitted.
LATENCY_MS: dict[str, tuple[float | None, ...]] = {
    "fpgaConvNet on a Zynq 7020, 188–211 DSPs, Vivado (v1.1)": (0.411, 0.324, 9.49, None),
    "fpgaConvNet on a Zynq 7045, 525–564 DSPs, Vivado (v1.1)": (0.147, None, 0.720, None),
    "Kai Jiang's ANPU on a VCU128, a data-centre FPGA (v1.3)": (None, None, 0.216, None),
    "Andes AnDLA on an FPGA, 64 MACs at 60 MHz (v1.4)": (3.865, 1.401, 4.090, 0.844),
    "Arm Ethos-U55 in a Renesas RA8P1, silicon (v1.4)": (0.340, 0.109, 0.362, 0.132),
    "Qualcomm, silicon (v1.3)": (0.096, 0.065, 0.114, 0.068),
}


@dataclass(frozen=True)
class Npu:
    """An Ethos-U and its memories, by their names in Vela's `Arm/vela.ini`."""

    accelerator: str
    system: str
    memory_mode: str

    def __str__(self) -> str:
        return f"`{self.accelerator}` with the system `{self.system}` and the memory mode `{self.memory_mode}`"


ETHOS_U55 = Npu("ethos-u55-256", "Ethos_U55_High_End_Embedded", "Sram_Only")
ETHOS_U85 = Npu("ethos-u85-512", "Ethos_U85_SYS_DRAM_Mid", "Sram_Only")


def vela_cell(model: Path, npu: Npu) -> str:
    """The NPU's cycles, softmax included, with what they leave out; or why Vela has no figure."""
    if model.suffix != ".tflite":
        return "none: Vela takes no ONNX"
    options = ["--accelerator-config", npu.accelerator, "--config", "Arm/vela.ini"]
    options += ["--system-config", npu.system, "--memory-mode", npu.memory_mode]
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", str(model), *options, "--output-dir", folder]
        finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if finished.returncode:
            return "none: Vela fails"
        (summary,) = Path(folder).glob("*_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text().splitlines())
    (cpu_operators,) = re.findall(r"CPU operators = (\d+)", finished.stdout)
    cycles = f"{float(row['cycles_total']):,.0f}"
    if int(cpu_operators):
        return f"{cycles}, without the operators left to the CPU ({cpu_operators})"
    return cycles
