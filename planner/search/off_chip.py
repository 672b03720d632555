"""Evaluates Designs that stream maps and constants through off-chip memory."""

from collections.abc import Sequence
from dataclasses import replace

from convloom.hw.config import Shape
from convloom.model.errors import ConvloomError
from convloom.planner.ir import Kernel, Operation
from convloom.planner.mapping.assignment import Strategy, assign
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.mapping.tiles import weight_words
from convloom.planner.memory.allocator import lifetimes, times
from convloom.planner.memory.off_chip import plan_off_chip
from convloom.planner.memory.paging import StreamedLayout
from convloom.planner.scheduler import off_chip_schedule
from convloom.planner.search import buffers
from convloom.planner.search.candidates import Candidate, DoesNotFit, nearest_miss
from convloom.planner.search.evaluator import Evaluator

_LEAST_MAP_WORDS = 1024  # that an engine asks for, however small its maps


class OffChipEvaluator(Evaluator):
    off_chip = True

    def evaluate(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | DoesNotFit:
        """A candidate for each way to share the block RAMs between weights and maps."""
        wishes = self._wishes(shapes, strategies)
        sizings = buffers.off_chip(shapes, wishes, self.request.budget, self.request.scale_bits)
        results = [self._rough_candidate(engines, strategies) for engines in sizings]
        candidates = [result for result in results if isinstance(result, Candidate)]
        return candidates or nearest_miss([result for result in results if isinstance(result, DoesNotFit)])

    def finish(self, candidate: Candidate) -> Candidate:
        """It also gets loop counters that are wide enough."""
        layouts = [StreamedLayout.of(plan) for plan in candidate.plans]
        engines = []
        for number, config in enumerate(candidate.design.engines):
            needed_bits = max(streamed.layout.needs(number).index_bits for streamed in layouts)
            engines.append(replace(config, index_bits=max(config.index_bits, needed_bits)))
        design = replace(candidate.design, engines=tuple(engines))
        pairs = zip(self.request.programs, layouts, strict=True)
        schedules = [off_chip_schedule(models, design, layout) for models, layout in pairs]
        finished = Candidate.of(self.request, tuple(engines), design.strategies, self.cycles(schedules))
        return replace(finished, schedules=schedules)

    def _wishes(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Requirements]:
        """What each engine would need to keep all its maps and weights on chip."""
        wishes = [Requirements(map_words=_LEAST_MAP_WORDS)] * len(shapes)
        for models, strategy in zip(self.request.programs, strategies, strict=True):
            assigned = assign(models, shapes, strategy)
            arithmetic = Requirements.of_arithmetic([operation for operation, _ in assigned])
            for engine, shape in enumerate(shapes):
                operations = [operation for operation, owner in assigned if owner.engine == engine]
                weights = sum(weight_words(kernel, shape) for kernel in operations if isinstance(kernel, Kernel))
                words = Requirements(map_words=_peak_words(operations, shape.m), weight_words=weights * 3 // 2)
                wishes[engine] |= arithmetic | words
        return wishes

    def _rough_candidate(self, engines: buffers.Engines, strategies: Sequence[Strategy]) -> Candidate | DoesNotFit:
        request = self.request
        assert request.budget.memory
        available = request.budget.memory.bytes
        memory = request.memory_for(engines[0].port_bytes)
        try:
            pairs = zip(request.programs, strategies, strict=True)
            costed = [plan_off_chip(models, engines, strategy, memory) for models, strategy in pairs]
            needed = max(plan.least_bytes for plan, _ in costed)
            if needed > available:
                refusal = request.too_large(f"{needed:,} bytes of off-chip memory, and there are {available:,}")
                return DoesNotFit(refusal=refusal, memory_bytes=needed)
        except ConvloomError as error:
            return DoesNotFit(refusal=error)
        cycles = sum(its_cycles for _, its_cycles in costed)
        return replace(Candidate.of(request, engines, strategies, cycles), plans=[plan for plan, _ in costed])


def _peak_words(operations: Sequence[Operation], m: int) -> int:
    """The most that the maps take at one time, if none overwrites another."""
    lives = lifetimes(operations)

    def live_words(time: int) -> int:
        return sum(feature_map.words(m) for feature_map, life in lives.items() if life[0] <= time <= life[-1])

    return max(map(live_words, set(times(operations))), default=0)
