"""Sizes the buffers of engines of given shapes, and says whether they fit the chip."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from convloom.hw.config import EngineConfig, ResidualEntry, Shape, as_one_core
from convloom.hw.lib.buffer import Tiling
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import table_of
from convloom.planner.ir import SUM_BITS
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.target.budget import Budget
from convloom.planner.target.resources import narrow_multipliers, on_board

Engines = tuple[EngineConfig, ...]

ROUTABLE = 0.64  # of the LUTs; an engine has more flip-flops than LUTs, and a fuller chip routes to a slow clock
_PAGED_TABLE = 1024
WEIGHT_BANK = 512  # words; a weight buffer's depth is a multiple of it


def fits(engines: Engines, budget: Budget) -> bool:
    used = on_board(engines, budget)
    chip = budget.chip
    hard_blocks_fit = used.multipliers <= chip.multipliers and used.block_rams <= chip.block_rams
    return hard_blocks_fit and used.luts <= ROUTABLE * chip.luts


def sized(shape: Shape, needs: Requirements, budget: Budget, scale_bits: int) -> EngineConfig:
    """The smallest buffers that meet the needs, each then as deep as its block RAMs go. The table is left out."""
    config = EngineConfig(
        replace(shape, weight_bits=max(8, needs.weight_bits)),
        budget.ram_shapes,
        map_depth=max(1, needs.map_words),
        weight_depth=max(1, needs.weight_words),
        scale_depth=max(1, needs.scale_words),
        table_depth=1,
        lookup_depth=needs.lookup_words,
    )
    return replace(
        config,
        map_depth=config.maps.depth,
        weight_depth=config.weights.depth,
        scale_depth=config.scales.depth,
        lookup_depth=config.lookups.depth,
        residual_depth=config.tiling(ResidualEntry["own"].width, needs.residual_words).depth,
        sum_bits=max(SUM_BITS, needs.sum_bits),
        index_bits=max(needs.index_bits, config.address_bits + 1),
        scale_bits=scale_bits,
    )


def _with_hard_scales(engines: Engines, budget: Budget) -> Engines:
    """A hard multiplier saves more LUTs in a requantizer than in the array, so the requantizers are served first."""
    all_hard = tuple(replace(config, hard_scales=True) for config in engines)
    wanted = sum(config.shape.q * config.scale_format.multipliers for config in all_hard)
    return all_hard if wanted <= budget.chip.multipliers - budget.reserved.multipliers else engines


def bare(shape: Shape, budget: Budget, scale_bits: int, *, off_chip: bool) -> EngineConfig:
    """With the smallest buffers."""
    config = sized(shape, Requirements(), budget, scale_bits)
    return _with_hard_scales((replace(config, off_chip=off_chip, few_partial_sums=off_chip),), budget)[0]


def on_chip(shapes: Sequence[Shape], needs: Sequence[Requirements], budget: Budget, scale_bits: int) -> Engines:
    pairs = zip(shapes, needs, strict=True)
    core = as_one_core([sized(shape, needed, budget, scale_bits) for shape, needed in pairs])
    # A row's length depends on all the rest, so the table is sized last.
    engines = []
    for config, needed in zip(_with_hard_scales(core, budget), needs, strict=True):
        beats = max(1, needed.rows) * table_of(config).row_beats
        engines.append(replace(config, table_depth=config.tiling(8 * BEAT_BYTES, beats).depth))
    return _with_soft_multipliers(engines, budget)


def _with_soft_multipliers(engines: list[EngineConfig], budget: Budget) -> Engines:
    """What the chip lacks is made of LUTs: the narrow multipliers first, since they take the fewest."""
    lacking = sum(config.multipliers for config in engines) + budget.reserved.multipliers - budget.chip.multipliers
    for most in (narrow_multipliers, lambda config: config.shape.array_multipliers):
        for index, config in enumerate(engines):
            more = max(0, min(lacking, most(config) - config.soft_multipliers))
            engines[index] = replace(config, soft_multipliers=config.soft_multipliers + more)
            lacking -= more
    return tuple(engines)


def least_off_chip(
    shapes: Sequence[Shape], needs: Sequence[Requirements], budget: Budget, scale_bits: int, weight_banks: int = 1
) -> Engines:
    """Engines with off-chip memory, and the smallest map buffers. `weight_words` are those that one sum needs."""
    engines = []
    for shape, needed in zip(shapes, needs, strict=True):
        weight_words = weight_banks * WEIGHT_BANK
        least = replace(needed, map_words=1, weight_words=weight_words, scale_words=1, index_bits=0)
        config = sized(shape, least, budget, scale_bits)
        config = replace(config, table_depth=_PAGED_TABLE, off_chip=True)
        engines.append(replace(config, few_partial_sums=2 * needed.weight_words <= weight_words))
    return _with_soft_multipliers(list(_with_hard_scales(as_one_core(engines), budget)), budget)


def with_deepest_maps(engines: Engines, needs: Sequence[Requirements], budget: Budget) -> Engines | None:
    """Off chip, the maps get the block RAMs that are left; if the engines fit at all."""
    if fits(engines, budget):
        for depths in sorted(_map_depths(engines, needs, budget), key=sum, reverse=True):
            grown = tuple(map(_with_maps, engines, depths))
            if fits(grown, budget):
                return grown
    return None


def _map_depths(engines: Engines, needs: Sequence[Requirements], budget: Budget) -> Iterator[list[int]]:
    """For each shape of block RAM. The engines share the spare blocks by their needs, up to twice those."""
    spare_blocks = budget.chip.block_rams - on_board(engines, budget).block_rams
    total_words = sum(needed.map_words for needed in needs)
    for width, depth in budget.ram_shapes:
        columns = Tiling(engines[0].maps.width, 1, width, depth).columns
        depths = []
        for config, needed in zip(engines, needs, strict=True):
            blocks = config.maps.blocks + spare_blocks * needed.map_words // total_words
            depths.append(min(blocks // columns * depth, 2 * needed.map_words))
        if all(depths):
            yield depths


def _with_maps(config: EngineConfig, words: int) -> EngineConfig:
    config = replace(config, map_depth=config.tiling(config.maps.width, words).depth)
    return replace(config, index_bits=config.address_bits + 1)
