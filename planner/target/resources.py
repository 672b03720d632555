"""Predicts what engines take of the chip, and what that does to their clock.

Multipliers and block RAMs are counted. LUTs are estimated, at rates fitted to routed ECP5 builds.
"""

from collections.abc import Sequence

from convloom.hw.config import EngineConfig
from convloom.hw.lib.buffer import Tiling
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import table_of
from convloom.planner.target.budget import Budget, Resources

# The LUTs of a multiplier that is not a hard one.
SOFT_LUTS = 100  # a narrow one, for two weights of a byte
WIDE_LUTS = 60  # more for a wide one, which is each cell's first

_CORE_LUTS = 1700  # the loader, the scheduler and the ports
_ENGINE_LUTS = 600  # what an engine takes, whatever its shape
_INDEX_BIT_LUTS = 120  # for each bit of the loops' counts and coordinates

# For each cell of the MAC array.
_CELL_LUTS = 30
_CELL_LUTS_PER_SUM_BIT = 2
_CELL_LUTS_PER_INPUT = 19  # for each of the C input channels of a step

# For each of the M lanes of a word.
_LANE_LUTS = 90
_LANE_LUTS_PER_PIXEL = 8
_LANE_LUTS_PER_WRITE_SLOT = 8  # for each engine that can write to the map buffer

# For each of the Q requantizers.
_REQUANTIZER_LUTS = {0: 650, 2: 1000, 4: 500}  # by its hard multipliers
_LOOKUP_LUTS = 30  # its activation table
_RESIDUAL_LUTS = 110  # its fused ADD

# The DMA and the partial-sum FIFO, which only an engine with off-chip memory has.
_OFF_CHIP_LUTS = 200
_OFF_CHIP_LUTS_PER_LANE = 20
_OFF_CHIP_LUTS_PER_REQUANTIZER = 40

_LUTS_PER_RAM_BIT = 6 / 64

_UNCROWDED_SHARE = 0.33  # of the LUTs; up to here the clock does not suffer
_CROWDING = 0.2  # beyond that, the share of the clock that is lost for each share of the LUTs


def reserved(budget: Budget, *, off_chip: bool) -> Resources:
    """What everything but the engines takes."""
    used = budget.reserved + Resources(luts=_CORE_LUTS, multipliers=0, block_rams=0)
    if off_chip and budget.memory:
        used += budget.memory.reserved
    return used


def on_board(engines: Sequence[EngineConfig], budget: Budget) -> Resources:
    """What a whole Design with these engines takes."""
    used = sum(map(resources, engines), reserved(budget, off_chip=engines[0].off_chip))
    if budget.memory:
        for _ in range(BEAT_BYTES, engines[0].port_bytes, BEAT_BYTES):
            used += budget.memory.widening
    return used


def resources(config: EngineConfig) -> Resources:
    """What one engine takes."""
    buffers = _buffers(config)
    wide_soft_multipliers = max(0, config.soft_multipliers - narrow_multipliers(config))
    multiplier_luts = SOFT_LUTS * config.soft_multipliers + WIDE_LUTS * wide_soft_multipliers
    return Resources(
        luts=logic(config) + sum(map(bank_luts, buffers)) + multiplier_luts,
        multipliers=config.multipliers,
        block_rams=sum(buffer.blocks for buffer in buffers if not buffer.in_luts),
    )


def _buffers(config: EngineConfig) -> list[Tiling]:
    """Every copy of each of an engine's buffers."""
    shape = config.shape
    buffers = [config.maps, config.weights, config.scales, config.table, table_of(config).counters]
    buffers += [config.reuse] * shape.pixels
    if config.off_chip:
        buffers.append(config.partial_sums)
    if config.lookup_depth:
        buffers += [config.lookups] * shape.q
    if config.residual_depth:
        buffers += [config.residual_half] * 2 * shape.q
    return buffers


def bank_luts(buffer: Tiling) -> int:
    """Of the multiplexer that picks a word from among a buffer's banks, or of all of a buffer that is made of LUTs."""
    if buffer.in_luts:
        return round(_LUTS_PER_RAM_BIT * buffer.width * buffer.depth)
    return buffer.width * (buffer.banks - 1)


def narrow_multipliers(config: EngineConfig) -> int:
    """All of the array's but each cell's first. They take the fewest LUTs, so they are made of LUTs first."""
    return config.shape.array_multipliers - config.shape.cells


def logic(config: EngineConfig) -> int:
    """The LUTs that depend neither on the buffers' depths nor on which multipliers are hard."""
    shape = config.shape
    cell = _CELL_LUTS + _CELL_LUTS_PER_SUM_BIT * config.sum_bits + _CELL_LUTS_PER_INPUT * shape.c
    lane = _LANE_LUTS + _LANE_LUTS_PER_PIXEL * shape.pixels + _LANE_LUTS_PER_WRITE_SLOT * shape.write_slots
    requantizer = _REQUANTIZER_LUTS[config.scale_format.multipliers]
    if config.lookup_depth:
        requantizer += _LOOKUP_LUTS
    if config.residual_depth:
        requantizer += _RESIDUAL_LUTS

    luts = _ENGINE_LUTS + _INDEX_BIT_LUTS * config.index_bits
    luts += shape.cells * cell + shape.m * lane + shape.q * requantizer
    if config.off_chip:
        luts += _OFF_CHIP_LUTS + _OFF_CHIP_LUTS_PER_LANE * shape.m + _OFF_CHIP_LUTS_PER_REQUANTIZER * shape.q
    return luts


def slowdown(luts: float, budget: Budget) -> float:
    """How much longer a cycle is expected to take on a chip this full, where wires are longer."""
    crowded_share = max(0.0, luts / budget.chip.luts - _UNCROWDED_SHARE)
    return 1 / (1 - _CROWDING * crowded_share)
