"""Runs bursts through the SDRAM controller and a model of the chip."""

from functools import cache
from pathlib import Path

import numpy as np

from convloom.boards.catalog import find_board
from convloom.boards.sdram.with_sdram import WithSdram
from convloom.planner.target.sdram import FASTEST_MHZ, X16
from convloom.sim.bench import CORE_BENCH, run_core
from convloom.sim.compiling import compile_bench
from support.boards import memory_core
from support.boards.memory_core import MemoryCore

KEY = Path(memory_core.__file__).read_text()


COLORLIGHT = find_board("colorlight-5a-75b-r7").sdram
ABSENT = 0b101_1000_0000_0000  # the lines that its chips lack: A11, A12 and the second bank line


@cache
def compiled(memory_mhz, bench=CORE_BENCH, backend=None, sdram=X16, port_bytes=4):
    key = f"{memory_mhz} {sdram} {port_bytes} {KEY}"
    return compile_bench(lambda: WithSdram(MemoryCore(port_bytes), memory_mhz, sdram), bench, key=key, backend=backend)


def run(samples, memory_mhz=FASTEST_MHZ, made_for=None, backend=None, sdram=X16, port_bytes=4, **options):
    samples = np.array(samples, np.uint32)
    return run_core(
        compiled(made_for or memory_mhz, backend=backend, sdram=sdram, port_bytes=port_bytes),
        np.array([samples.shape[1] - 1], np.uint32),
        samples,
        word_bytes=4,
        patience=3000 * samples.shape[1],
        memory_mhz=memory_mhz,
        **options,
    )
