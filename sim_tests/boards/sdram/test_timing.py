import numpy as np
import pytest

from convloom.planner.target.sdram import FASTEST_MHZ, X16, MemoryTiming, Sdram
from support.boards.memory_core import bursts
from support.boards.sdram_bench import COLORLIGHT, run

TRANSFERS = [
    (20_000, 1, None),
    (1000, 1, None),
    (200, 1, None),
    (300, 8, 1200),
    (40, 50, 640),
    (40, 50, 1024),
    (12, 100, None),
    (8, 200, 1000),
    (4, 400, 24),
    (2, 400, 40),
    (2, 400, 320),
    (1, 600, None),
]


@pytest.mark.quick_cases("-133.", one_in=5)
@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(
    ("engine_mhz", "memory_mhz", "sdram", "port_bytes"),
    [
        *((engine_mhz, FASTEST_MHZ, X16, 4) for engine_mhz in (100, 143, 72, 25)),
        (100, 100, X16, 4),
        (140, 118.75, X16, 4),
        (120, 25, X16, 4),
        (120, FASTEST_MHZ, COLORLIGHT, 4),
        (120, FASTEST_MHZ, COLORLIGHT, 8),
        (67, FASTEST_MHZ, Sdram(word_bits=64, banks=4, rows=4096), 16),
    ],
)
def test_transfers_take_the_predicted_time(engine_mhz, memory_mhz, sdram, port_bytes, write, rng):
    timing = MemoryTiming(engine_mhz, memory_mhz, sdram, port_bytes)
    errors = {}
    for beats, runs, stride in TRANSFERS:
        samples = []
        for _ in range(2 + 40_000 // (beats * runs)):
            starts = timing.row_beats * rng.integers(2**14, size=runs)
            starts = starts[0] + stride * np.arange(runs) if stride else starts
            samples.append([command for start in starts for command in bursts(int(start), beats, write)])
        result = run(samples, memory_mhz, engine_mhz=engine_mhz, sdram=sdram, port_bytes=port_bytes)
        predicted = timing.transfer_cycles(beats, runs, stride, write=write)
        errors[beats, runs, stride] = round(predicted / np.mean(result.finished - result.started) - 1, 3)
    assert not {transfer: error for transfer, error in errors.items() if abs(error) > 0.02}
