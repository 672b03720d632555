"""Makes today's Design from one of an earlier format: the same shapes, depths, board and strategies."""

from dataclasses import replace
from typing import Any

from convloom.hw.config import EngineConfig, Shape, as_one_core
from convloom.hw.table import table_of
from convloom.model.errors import ConvloomError
from convloom.planner.design import Design, RetiredDesign
from convloom.planner.target.budget import Budget
from convloom.planner.target.resources import on_board

Engines = tuple[EngineConfig, ...]


def migrate(retired: RetiredDesign, budget: Budget) -> Design:
    """The result has a new id, and is not built."""
    try:
        engines = as_one_core([_engine(stored) for stored in retired.engines])
        engines = tuple(map(_with_requantizers, engines, retired.engines))
    except (LookupError, TypeError, ValueError) as error:
        raise ConvloomError(
            f"The Design in {retired.folder} cannot be migrated ({error}). Plan a new one, with --board."
        ) from error
    rows = [limits["rows"] for limits in retired.stored["limits"]]
    return Design(
        board=retired.board,
        engines=engines if retired.memory_mhz else _with_rows(engines, rows, budget),  # off chip, a table is paged
        clock_mhz=retired.clock_mhz,
        memory_mhz=retired.memory_mhz,
        memory_bytes=retired.memory_bytes,
        objective=retired.objective,
        strategies=retired.strategies,
        chip=retired.chip,
        sdram=retired.sdram,
    )


def _engine(stored: dict[str, Any]) -> EngineConfig:
    """With one requantizer, which suits any share of the write slots."""
    shape = stored["shape"]
    return EngineConfig(
        shape=Shape(x=shape["x"], m=shape["m"], c=shape["c"], q=1, weight_bits=shape["weight_bits"]),
        ram_shapes=tuple(map(tuple, stored["ram_shapes"])),
        map_depth=stored["map_depth"],
        weight_depth=stored["weight_depth"],
        scale_depth=stored["scale_depth"],
        table_depth=stored["table_depth"],
        reuse_depth=stored["reuse_depth"],
        sum_bits=stored["sum_bits"],
        index_bits=stored["index_bits"],
        scale_bits=stored["scale_bits"],
        off_chip=stored["off_chip"],
        lookup_depth=stored["lookup_depth"],
        residual_depth=stored["residual_depth"],
        soft_multipliers=stored["soft"],
        hard_scales=stored["hard_scales"],
        # A field that format 1 lacks gets its migrated value here, unless that is its default.
    )


def _with_requantizers(config: EngineConfig, stored: dict[str, Any]) -> EngineConfig:
    """As many as it had, or as its share of the write slots allows."""
    shape = config.shape
    most = 1 << ((shape.m // shape.write_slots).bit_length() - 1)
    return replace(config, shape=replace(shape, q=min(stored["shape"]["q"], most)))


def _with_rows(engines: Engines, rows: list[int], budget: Budget) -> Engines:
    """Deepens the tables until they hold these rows, as far as the block RAMs go. The shortest is served first."""
    growing = set(range(len(engines)))
    while growing := {number for number in growing if table_of(engines[number]).rows < rows[number]}:
        number = min(growing, key=lambda number: table_of(engines[number]).rows / rows[number])
        config = engines[number]
        deeper = replace(config, table_depth=config.tiling(config.table.width, config.table.depth + 1).depth)
        grown = (*engines[:number], deeper, *engines[number + 1 :])
        if on_board(grown, budget).block_rams <= budget.chip.block_rams:
            engines = grown
        else:
            growing.remove(number)
    return engines
