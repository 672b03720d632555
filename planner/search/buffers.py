"""Sizes the buffers of engines of given shapes, and says whether they fit the chip."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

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
_WEIGHT_BANK = 512  # words; a weight buffer's depth is a multiple of it
_WEIGHT_SHARES = (0, 1 / 3, 2 / 3, 1)  # of the spare block RAMs, that the weights get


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
    return _with_hard_scales((replace(config, off_chip=off_chip),), budget)[0]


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
    shapes: Sequence[Shape],
    needs: Sequence[Requirements],
    budget: Budget,
    scale_bits: int,
    weight_words: int = _WEIGHT_BANK,
) -> Engines:
    """Engines with off-chip memory, and the smallest map buffers."""
    engines = []
    for shape, needed in zip(shapes, needs, strict=True):
        least = replace(needed, map_words=1, weight_words=weight_words, scale_words=1, index_bits=0)
        engines.append(replace(sized(shape, least, budget, scale_bits), table_depth=_PAGED_TABLE, off_chip=True))
    return _with_soft_multipliers(list(_with_hard_scales(as_one_core(engines), budget)), budget)


def off_chip(
    shapes: Sequence[Shape], needs: Sequence[Requirements], budget: Budget, scale_bits: int
) -> Iterator[Engines]:
    """Ways to size the engines. A narrower memory port is among them only where it leaves room for other buffers."""
    assert budget.memory
    seen = set()
    for port_bytes in budget.memory.port_choices(shapes[0].m):
        for engines in _shares_of_ram(shapes, needs, budget, scale_bits, port_bytes):
            depths = tuple((config.map_depth, config.weight_depth) for config in engines)
            if depths not in seen:
                seen.add(depths)
                yield engines


def _shares_of_ram(
    shapes: Sequence[Shape], needs: Sequence[Requirements], budget: Budget, scale_bits: int, port_bytes: int
) -> Iterator[Engines]:
    """Ways to share the block RAMs between weights and maps: for each depth of weights, the deepest maps that fit."""
    for weight_words in _weight_depths(least_off_chip(shapes, needs, budget, scale_bits), needs, budget):
        least = least_off_chip(shapes, needs, budget, scale_bits, weight_words)
        engines = tuple(replace(config, port_bytes=port_bytes) for config in least)
        if not fits(engines, budget):
            return
        for depths in sorted(_map_depths(engines, needs, budget), key=sum, reverse=True):
            grown = tuple(map(_with_maps, engines, depths))
            if fits(grown, budget):
                yield grown
                break


def _weight_depths(least: Engines, needs: Sequence[Requirements], budget: Budget) -> list[int]:
    """Those to try, from the smallest. None is deeper than the weights need."""
    spare_blocks = max(0, budget.chip.block_rams - on_board(least, budget).block_rams)
    bank_blocks = sum(config.weights.blocks for config in least)
    most_banks = max(1, ceil(max(needed.weight_words for needed in needs) / _WEIGHT_BANK))
    banks = {min(most_banks, 1 + int(share * spare_blocks / bank_blocks)) for share in _WEIGHT_SHARES}
    return [count * _WEIGHT_BANK for count in sorted(banks)]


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
