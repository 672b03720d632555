"""Evaluates Designs that stream maps and constants through off-chip memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import ceil, inf

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import Shape
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import LOOKUP_WORDS
from convloom.model.errors import ConvloomError
from convloom.planner.allocation.problem import Floats
from convloom.planner.ir import Kernel, Operation
from convloom.planner.mapping.assignment import Strategy, assign, layers_of
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.mapping.sub_kernel import weight_words
from convloom.planner.memory.allocator import lifetimes
from convloom.planner.memory.choosing import best_plan
from convloom.planner.memory.fuse_add import is_add
from convloom.planner.memory.nodes import lay_out
from convloom.planner.memory.operations import LEAST_STREAMED_ADD, operations_for
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.request import Request
from convloom.planner.scheduler import off_chip_schedule
from convloom.planner.search import buffers
from convloom.planner.search.candidates import Candidate, DoesNotFit, nearest_miss
from convloom.planner.search.evaluator import Evaluator
from convloom.planner.target.resources import on_board

_LEAST_MAP_WORDS = 1024  # that an engine asks for, however small its maps
_WEIGHT_DEPTHS = 6  # the most that are tried for one shape


class OffChipEvaluator(Evaluator):
    off_chip = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._least_cycles = inf  # of any Design with one engine so far

    def least_cycles(self, shapes: Sequence[Shape], layer_cycles: Floats) -> Floats:
        """If the weights had all the block RAMs that are to spare."""
        budget = self.request.budget
        blocks = []
        for shape in shapes:
            config = buffers.bare(shape, budget, self.request.scale_bits, off_chip=True)
            blocks.append(budget.chip.block_rams - on_board([config], budget).block_rams + config.weights.blocks)
        capacity = np.array(blocks) * budget.block_ram_bytes / budget.chip.block_rams
        return self._with_waits(np.array([shape.m for shape in shapes]), layer_cycles, capacity)

    def _with_waits(self, m: NDArray[np.int64], layer_cycles: Floats, capacity: Floats) -> Floats:
        """The array waits for the memory, once it has used up the `capacity` of weights that were on chip."""
        rate = self.request.memory.bytes_per_cycle
        at_hand = capacity
        cycles = layer_cycles.sum(axis=0)
        for layer, its_cycles in zip(layers_of(*self.request.models), layer_cycles, strict=True):
            weights = 0
            for kernel in layer:
                weights += np.ceil(len(kernel.weights) / m) * m * kernel.weights[0].size / kernel.blocks
            at_hand = np.minimum(capacity, at_hand + its_cycles * rate - weights)
            cycles -= np.minimum(0, at_hand) / rate
            at_hand = np.maximum(0, at_hand)
        return cycles

    def _has_too_few_weights(self, engines: buffers.Engines) -> bool:
        """To come near the best so far."""
        if len(engines) > 1:
            return False
        (config,) = engines
        capacity = np.array([config.weights.depth * config.weights.width / 8])
        (cycles,) = self._with_waits(np.array([config.shape.m]), self.layer_cycles(config.shape), capacity)
        return bool(cycles > self._least_cycles)

    def evaluate(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | DoesNotFit:
        """For each width of the memory port, with fused ADDs and without, and with several depths of the buffers."""
        request = self.request
        assert request.budget.memory
        needs, all_weights = self._wishes(shapes, strategies)
        options = [needs]
        if self._has_large_adds:
            options.insert(0, [replace(needed, residual_words=LOOKUP_WORDS) for needed in needs])
        results: dict[buffers.Engines, Candidate | DoesNotFit] = {}  # by the engines, but for their port
        for port_bytes, its_needs in product(request.budget.memory.port_choices(shapes[0].m), options):
            # The weights get ever more of the block RAMs, for as long as that pays.
            best_cycles = inf
            for banks in self._bank_counts(shapes, its_needs, all_weights):
                least = buffers.least_off_chip(shapes, its_needs, request.budget, request.scale_bits, banks)
                engines = buffers.with_deepest_maps(_with_port(least, port_bytes), its_needs, request.budget)
                if engines is None:
                    break
                if self._has_too_few_weights(engines):
                    continue
                key = _with_port(engines, BEAT_BYTES)
                if key not in results:  # a narrower port is tried only where it leaves LUTs for larger buffers
                    results[key] = self._rough_candidate(engines, strategies, self._least_cycles)
                result = results[key]
                if not isinstance(result, Candidate) or result.cycles > best_cycles:
                    break
                best_cycles = result.cycles
                if len(shapes) == 1:
                    self._least_cycles = min(self._least_cycles, best_cycles)
        candidates = [result for result in results.values() if isinstance(result, Candidate)]
        return candidates or nearest_miss([result for result in results.values() if isinstance(result, DoesNotFit)])

    @cached_property
    def _has_large_adds(self) -> bool:
        targets = (layer[-1].target for layer in layers_of(*self.request.models) if is_add(layer))
        return any(target.pixels * target.channels >= LEAST_STREAMED_ADD for target in targets)

    def _bank_counts(self, shapes: Sequence[Shape], needs: Sequence[Requirements], all_weights: int) -> list[int]:
        """Of the weight buffers, evenly from one to as many as fit, or as hold `all_weights` words."""
        budget = self.request.budget
        least = buffers.least_off_chip(shapes, needs, budget, self.request.scale_bits)
        spare_blocks = max(0, budget.chip.block_rams - on_board(least, budget).block_rams)
        bank_blocks = sum(config.weights.blocks for config in least)
        most = max(1, min(1 + spare_blocks // bank_blocks, ceil(all_weights / buffers.WEIGHT_BANK)))
        return sorted({round(count) for count in np.linspace(1, most, _WEIGHT_DEPTHS)})

    def refine(self, candidate: Candidate) -> Candidate:
        refined = self._rough_candidate(candidate.design.engines, candidate.design.strategies, to_beat=None)
        return refined if isinstance(refined, Candidate) else candidate

    def finish(self, candidate: Candidate) -> Candidate:
        """It also gets loop counters that are wide enough."""
        layouts = [lay_out(plan) for plan in candidate.plans]
        engines = []
        for number, config in enumerate(candidate.design.engines):
            needed_bits = max(layout.needs(number).index_bits for layout in layouts)
            engines.append(replace(config, index_bits=max(config.index_bits, needed_bits)))
        design = replace(candidate.design, engines=tuple(engines))
        pairs = zip(self.request.programs, candidate.plans, layouts, strict=True)
        schedules = [off_chip_schedule(models, design, plan, layout) for models, plan, layout in pairs]
        finished = Candidate.of(self.request, tuple(engines), design.strategies, self.cycles(schedules))
        return replace(finished, schedules=schedules)

    def _wishes(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> tuple[list[Requirements], int]:
        """What each engine would need to keep its maps on chip and its sums whole; and the most weights of any."""
        wishes = [Requirements(map_words=_LEAST_MAP_WORDS)] * len(shapes)
        all_weights = 0
        for models, strategy in zip(self.request.programs, strategies, strict=True):
            assigned = assign(models, shapes, strategy)
            arithmetic = Requirements.of_arithmetic([operation for operation, _ in assigned])
            for engine, shape in enumerate(shapes):
                operations = [operation for operation, owner in assigned if owner.engine == engine]
                weights = {kernel: weight_words(kernel, shape) for kernel in operations if isinstance(kernel, Kernel)}
                all_weights = max(all_weights, sum(weights.values()))
                of_one_sum = (words // kernel.target.groups(shape.m) for kernel, words in weights.items())
                words = Requirements(
                    map_words=_peak_words(operations, shape.m), weight_words=max(of_one_sum, default=0)
                )
                wishes[engine] |= arithmetic | words
        return wishes, all_weights

    def _rough_candidate(
        self, engines: buffers.Engines, strategies: Sequence[Strategy], to_beat: float | None
    ) -> Candidate | DoesNotFit:
        request = self.request
        assert request.budget.memory
        available = request.budget.memory.bytes
        strategies = [replace(strategy, fuse_adds=bool(engines[0].residual_depth)) for strategy in strategies]
        memory = request.memory_for(engines[0].port_bytes)
        try:
            costed = []
            for models, strategy in zip(request.programs, strategies, strict=True):
                costed.append(best_plan(operations_for(models, engines, strategy), engines, memory, to_beat))
            needed = max(_least_bytes(plan) for plan, _ in costed)
            if needed > available:
                refusal = request.too_large(f"{needed:,} bytes of off-chip memory, and there are {available:,}")
                return DoesNotFit(refusal=refusal, memory_bytes=needed)
        except ConvloomError as error:
            return DoesNotFit(refusal=error)
        cycles = sum(its_cycles for _, its_cycles in costed)
        return replace(Candidate.of(request, engines, strategies, cycles), plans=[plan for plan, _ in costed])


def _with_port(engines: buffers.Engines, port_bytes: int) -> buffers.Engines:
    return tuple(replace(config, port_bytes=port_bytes) for config in engines)


def _least_bytes(plan: MemoryPlan) -> int:
    """Of off-chip memory, for the maps and the weights."""
    bits = plan.off_chip.words * plan.engines[0].maps.width
    for engine, config in enumerate(plan.engines):
        bits += config.weights.width * sum(weight_words(kernel, config.shape) for kernel in plan.kernels(engine))
    return bits // 8


def _peak_words(operations: Sequence[Operation], m: int) -> int:
    """The most that the maps take at one time, if none overwrites another."""
    changes = np.zeros(len(operations) + 1, np.int64)
    for feature_map, life in lifetimes(operations).items():
        changes[life[0]] += feature_map.words(m)
        changes[life[-1] + 1] -= feature_map.words(m)
    return int(changes.cumsum().max())
