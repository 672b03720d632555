"""Engines and Designs that are small enough to simulate quickly."""

from dataclasses import replace

from convloom.hw.compact.config import PERIOD, CompactConfig, OnePixel
from convloom.hw.config import EngineConfig, Shape
from convloom.planner.design import Design
from convloom.planner.target.sdram import Sdram

BOARD = "ulx3s-85f"
_RAMS = tuple((1024, 2**bits) for bits in range(6, 17))  # one block a buffer, which compiles quickly


def engine(x, m, c, q, **changes):
    """An engine with room for the test networks, and no more: each bit of RAM takes time to elaborate."""
    depths = {"map_depth": 8192, "weight_depth": 16384 // c, "scale_depth": 512, "table_depth": 1024}
    return EngineConfig(Shape(x, m, c, q), **{"ram_shapes": _RAMS, **depths, "index_bits": 15} | changes)


# Each takes some time to compile, so every one stands for several extremes. A short reuse FIFO is often full.
ENGINES = {
    "1,4,1,1": engine(1, 4, 1, 1, reuse_depth=64),
    "2,4,4,4": engine(2, 4, 4, 4),
    "3,8,2,2": engine(3, 8, 2, 2, reuse_depth=128),
    "1,32,2,2 narrow": engine(1, 32, 2, 2, map_depth=4096, weight_depth=4096, reuse_depth=64, scale_bits=8),
}


def off_chip(x, m, c, q, memory_mhz, **changes):
    """A Design whose buffers are so small that small networks are cut in every way."""
    depths = {"map_depth": 512, "weight_depth": 256, "scale_depth": 64, "table_depth": 256, "reuse_depth": 64}
    config = engine(x, m, c, q, **depths | changes, sum_bits=29, off_chip=True)
    sdram = Sdram(word_bits=4 * config.port_bytes, banks=4, rows=8192)
    return Design(BOARD, (config,), 100.0, memory_mhz=memory_mhz, memory_bytes=2**25, sdram=sdram)


# The engine's clock may change without another compilation.
OFF_CHIP = {
    "1,4,2,4": off_chip(1, 4, 2, 4, 100.0, lookup_depth=256, few_partial_sums=True),
    "2,16,4,2": off_chip(2, 16, 4, 2, 50.0, table_depth=256, lookup_depth=512, residual_depth=512),
}
# These memories give up to a beat in each of the engine's cycles.
WIDE_PORTS = {
    "8 bytes": off_chip(2, 16, 4, 2, 200.0, table_depth=256, lookup_depth=512, port_bytes=8),
    "16 bytes": off_chip(1, 16, 2, 4, 200.0, table_depth=256, lookup_depth=256, port_bytes=16),
}


def compact(words, weight_depth):
    """A Design with a compact engine that has every block."""
    options = {"sum_bits": 30, "index_bits": 13, "lookup_depth": 256, "flash_address": 64}
    config = CompactConfig(OnePixel(), ((128, 256),), words, weight_depth, PERIOD, table_depth=0, **options)
    return Design("icebreaker", (config,), 33.0, memory_bytes=2**20)


def small_engine(x, m, c, q, **changes):
    """An engine that the Amaranth simulator takes quickly."""
    depths = {"map_depth": 256, "weight_depth": 64, "scale_depth": 64, "table_depth": 256, "reuse_depth": 64}
    return engine(x, m, c, q, **{**depths, "index_bits": 9} | changes)


def _on_chip(*engines):
    return Design(BOARD, tuple(replace(each, table_depth=4096) for each in engines), 100.0, objective="throughput")


def off_chip_core(*designs):
    return replace(designs[0], engines=tuple(each.engines[0] for each in designs), objective="throughput")


MULTI_ENGINE = {
    "2 on chip": _on_chip(
        engine(2, 4, 2, 2, reuse_depth=64, residual_depth=512), engine(1, 4, 4, 1, soft_multipliers=13, map_depth=16384)
    ),
    "3 on chip": _on_chip(
        engine(1, 8, 2, 2, lookup_depth=256),
        engine(2, 8, 1, 2, residual_depth=256, hard_scales=True),
        engine(1, 8, 4, 1),
    ),
    "2 off chip": off_chip_core(
        off_chip(1, 8, 4, 2, 100.0, lookup_depth=256), off_chip(2, 8, 2, 4, 100.0, residual_depth=256)
    ),
    "3 off chip": off_chip_core(*(off_chip(*shape, 100.0) for shape in [(1, 4, 4, 1), (2, 4, 2, 1), (1, 4, 2, 1)])),
}


def _design(*shapes, memory_mhz=None, **changes):
    engines = [engine(*shape, **changes, off_chip=bool(memory_mhz)) for shape in shapes]
    engines = tuple(replace(each, shape=replace(each.shape, weight_bits=9)) for each in engines)
    return Design(BOARD, engines, 100.0, memory_mhz=memory_mhz, memory_bytes=2**25 * bool(memory_mhz))


_ROOMY = {"map_depth": 32768, "index_bits": 16, "table_depth": 8192, "scale_depth": 1024, "lookup_depth": 8192}
_TIGHT = {"map_depth": 512, "weight_depth": 256, "scale_depth": 64, "table_depth": 256, "reuse_depth": 64}
# With every feature that lowering uses.
EVERY_FEATURE = {
    "two engines": _design((2, 8, 4, 2), (1, 8, 2, 1), **_ROOMY),
    "off chip": _design((2, 8, 2, 2), **_TIGHT, lookup_depth=512, sum_bits=30, memory_mhz=100.0),
}
