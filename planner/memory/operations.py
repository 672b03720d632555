"""The passes between lowering and the memory plan, which depend on the engines."""

from collections.abc import Sequence

from convloom.hw.config import EngineConfig
from convloom.hw.table import LOOKUP_WORDS
from convloom.planner.mapping.addressing import without_moves
from convloom.planner.mapping.assignment import AssignedOp, Models, Strategy, assign
from convloom.planner.mapping.grouped import without_zeros
from convloom.planner.memory.fuse_add import fuse_adds
from convloom.planner.memory.plan import sub_kernel_words

# Off chip, the tables of a fused ADD are fetched for each input. That takes as long as to add this many values.
LEAST_STREAMED_ADD = 4096


def operations_for(models: Models, engines: Sequence[EngineConfig], strategy: Strategy) -> list[AssignedOp]:
    m = engines[0].shape.m
    off_chip = engines[0].off_chip
    port_words = sub_kernel_words(engines[0]) if off_chip else None
    assigned = assign(models, [config.shape for config in engines], strategy, port_words)
    if strategy.fuse_adds and off_chip:
        tables = [len(assigned) if config.residual_depth else 0 for config in engines]
        assigned = fuse_adds(assigned, tables, LEAST_STREAMED_ADD)
    elif strategy.fuse_adds:
        assigned = fuse_adds(assigned, [config.residual_depth // LOOKUP_WORDS for config in engines])
    return without_zeros(without_moves(assigned, m), m)
