"""Evaluates Designs whose maps and constants all stay in block RAM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from convloom.hw.config import EngineConfig, Shape, as_one_core
from convloom.hw.table import LOOKUP_WORDS
from convloom.planner.design import Design
from convloom.planner.ir import SUM_BITS
from convloom.planner.mapping.assignment import AssignedOp, Strategy
from convloom.planner.mapping.schedule import Layout, Requirements
from convloom.planner.memory.nodes import lay_out
from convloom.planner.memory.operations import operations_for
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.memory.requirements import requirements
from convloom.planner.scheduler import ROLLING_THRESHOLDS, on_chip_schedule
from convloom.planner.search import buffers
from convloom.planner.search.candidates import Candidate, DoesNotFit
from convloom.planner.search.evaluator import Evaluator
from convloom.planner.target.resources import on_board

# For other models, where the chip has it to spare.
_HEADROOM = Requirements(map_words=2048, weight_words=512, scale_words=512, rows=64, sum_bits=SUM_BITS)
_ACTIVATION_TABLE = Requirements(lookup_words=LOOKUP_WORDS)
_MOST_FUSED_ADDS = 12  # of an engine; four take two block RAMs for each requantizer


class _LaidOut(NamedTuple):
    plan: MemoryPlan
    layout: Layout


class OnChipEvaluator(Evaluator):
    off_chip = False

    def evaluate(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | DoesNotFit:
        """With fused ADDs, and as few rolling buffers as the block RAMs allow."""
        request = self.request
        bare = as_one_core(
            [buffers.sized(shape, Requirements(), request.budget, request.scale_bits) for shape in shapes]
        )
        plain = self._operations(bare, strategies, fuse_adds=False)
        with_tables = [replace(config, residual_depth=_MOST_FUSED_ADDS * LOOKUP_WORDS) for config in bare]
        fused = self._operations(with_tables, strategies, fuse_adds=True)
        can_fuse = list(map(len, fused)) != list(map(len, plain))
        shortfalls = []
        tried = set()
        for threshold in ROLLING_THRESHOLDS:
            # Retraining may leave an ADD without exact tables, so there is always room for it on its own.
            plain_plans = [MemoryPlan(operations, bare, threshold) for operations in plain]
            least = _retrained_requirements(plain_plans, len(shapes))
            if least in tried:
                continue
            tried.add(least)
            lacking = self._lacking_block_rams(shapes, least)
            if not lacking:
                plain_layouts = [_LaidOut(plan, lay_out(plan)) for plan in plain_plans]
                attempts = [plain_layouts]
                if can_fuse:
                    fused_plans = [MemoryPlan(operations, bare, threshold) for operations in fused]
                    attempts.insert(0, [_LaidOut(plan, lay_out(plan)) for plan in fused_plans])
                for layouts in attempts:
                    needs = _requirements([*plain_layouts, *layouts], least)
                    engines = self._engines(shapes, needs)
                    if buffers.fits(engines, request.budget):
                        chosen = [
                            replace(strategy, rolling_threshold=threshold, fuse_adds=layouts is not plain_layouts)
                            for strategy in strategies
                        ]
                        return [self._candidate(engines, chosen, layouts, needs)]
                lacking = self._lacking_block_rams(shapes, needs)
                if not lacking:
                    return DoesNotFit()
            shortfalls.append(lacking)
            without_maps = [replace(required, map_words=0) for required in least]
            if lacking_anyway := self._lacking_block_rams(shapes, without_maps):  # no rolling buffer can help
                return DoesNotFit(lacking_anyway)
        return DoesNotFit(min(shortfalls))

    def _operations(
        self, engines: Sequence[EngineConfig], strategies: Sequence[Strategy], *, fuse_adds: bool
    ) -> list[list[AssignedOp]]:
        pairs = zip(self.request.programs, strategies, strict=True)
        return [operations_for(models, engines, replace(strategy, fuse_adds=fuse_adds)) for models, strategy in pairs]

    def with_headroom(self, candidate: Candidate) -> Design:
        """The first engine gets room for other models, and activation tables, as far as the chip has them to spare."""
        first, *others = candidate.requirements
        shapes = [config.shape for config in candidate.design.engines]
        more_weights = _HEADROOM | Requirements(weight_words=first.weight_words * 3 // 2)
        for wish in (more_weights | _ACTIVATION_TABLE, more_weights, _HEADROOM | _ACTIVATION_TABLE, _HEADROOM):
            engines = self._engines(shapes, [first | wish, *others])
            if buffers.fits(engines, self.request.budget):
                return replace(candidate.design, engines=engines)
        return candidate.design

    def _engines(self, shapes: Sequence[Shape], needs: Sequence[Requirements]) -> buffers.Engines:
        return buffers.on_chip(shapes, needs, self.request.budget, self.request.scale_bits)

    def _lacking_block_rams(self, shapes: Sequence[Shape], needs: Sequence[Requirements]) -> int:
        budget = self.request.budget
        used = on_board(self._engines(shapes, needs), budget)
        return max(0, used.block_rams - budget.chip.block_rams)

    def _candidate(
        self,
        engines: buffers.Engines,
        strategies: Sequence[Strategy],
        layouts: Sequence[_LaidOut],
        needs: Sequence[Requirements],
    ) -> Candidate:
        pairs = zip(self.request.programs, layouts, strict=True)
        cycles = self.cycles([on_chip_schedule(models, layout, engines) for models, (_, layout) in pairs])
        return replace(Candidate.of(self.request, engines, strategies, cycles), requirements=needs)


def _retrained_requirements(plans: Sequence[MemoryPlan], engine_count: int) -> tuple[Requirements, ...]:
    return tuple(
        Requirements.union(requirements(plan, engine, retrained=True) for plan in plans)
        for engine in range(engine_count)
    )


def _requirements(layouts: Sequence[_LaidOut], least: Sequence[Requirements]) -> list[Requirements]:
    """Of each engine, for any of these layouts with its loops, and no less than `least`."""
    return [
        required | Requirements.union(requirements(plan, engine) | layout.needs(engine) for plan, layout in layouts)
        for engine, required in enumerate(least)
    ]
