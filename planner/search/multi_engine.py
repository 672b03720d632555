"""Searches for a Design with a given count of engines, from two up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from math import inf
from typing import NamedTuple

import numpy as np

from convloom.hw.config import Shape
from convloom.planner.allocation.balance import search
from convloom.planner.allocation.ctc import Groups
from convloom.planner.allocation.local_search import best_allocations, settle
from convloom.planner.allocation.problem import Outcome, Problem
from convloom.planner.mapping.assignment import Strategy, layers_of
from convloom.planner.search import buffers
from convloom.planner.search.candidates import Candidate, DoesNotFit
from convloom.planner.search.estimates import BLOCK_RAM_COLUMN, Estimates
from convloom.planner.search.evaluator import Evaluator
from convloom.planner.strategies import moved, shifted, stagings
from convloom.planner.timing.bounds import layer_cycles, least_cycles

_LIKELY_WIDTH = 1.3  # a word width is tried first if a single engine could be this close to the best with it
_MAP_BANKS = 2  # of block RAMs, which an engine's maps are first taken to fill
_ESTIMATE_FLOOR = 0.97  # of its estimate, a schedule takes at least about this much
_NEAR = 1.1  # a schedule this close to the best gets other cuts into stages
_SLIGHT = 0.01  # of the interval; a layer this short goes wherever it fits
_MOST_SPLITS = 100  # of the layers between two engines, that are looked at for a start
_MOST_SHIFT = 3  # layers by which a cut between stages may move
_PATIENCE = 5  # proposals that are evaluated, once there is a Design to beat
_FIRST_PATIENCE = 20  # and before there is one


class _Proposal(NamedTuple):
    outcome: Outcome
    estimates: Estimates
    seeds: Sequence[Groups]


class MultiEngineSearch:
    """Estimates propose, the best first, and schedules decide.

    `best` takes less than the first `time_to_beat`. `outcome` led to it, or else was the most hopeful.
    """

    def __init__(self, evaluator: Evaluator, count: int, time_to_beat: float) -> None:
        self.evaluator = evaluator
        self.request = evaluator.request
        self.count = count
        self.time_to_beat = time_to_beat
        self.memory = self.request.memory if evaluator.off_chip else None
        self.best: Candidate | None = None
        self.outcome: Outcome | None = None

    def search(self) -> Candidate | None:
        if self.memory and self.time_to_beat < inf and self.request.objective == "latency":
            return None  # a second engine's buffers would take the block RAM that holds weights
        shapes = list(self.evaluator.shapes(self.count))
        bounds = least_cycles(self.request.models, shapes).sum(axis=0)
        widths = {shape.m for shape in shapes}
        least = {m: bounds[[shape.m == m for shape in shapes]].min() for m in widths}
        likely = {m for m in widths if least[m] <= _LIKELY_WIDTH * min(least.values())}
        self._search_widths(shapes, likely)
        if self.time_to_beat == inf:
            self._search_widths(shapes, widths - likely)
        if self.best and not self.memory and self.request.objective == "latency" and self.request.interval is None:
            self.best = self._with_moved_layers(self.best)
        return self.best

    def _search_widths(self, shapes: Sequence[Shape], widths: set[int]) -> None:
        """The engines of a core have one word width, M."""
        proposals = []
        for m in sorted(widths):
            proposals += self._propose(self._estimates([shape for shape in shapes if shape.m == m]))
        self._decide(proposals)

    def _estimates(self, shapes: Sequence[Shape]) -> Estimates:
        request = self.request
        one_bank = buffers.bare(shapes[0], request.budget, request.scale_bits, off_chip=False).maps.blocks
        if self.memory:
            map_blocks = max(self.count * one_bank, request.budget.chip.block_rams // 2)
        else:
            map_blocks = self.count * one_bank * _MAP_BANKS
        memory = self.memory and request.memory_for(shapes[0].m)
        return Estimates(request, shapes, layer_cycles(request.models, shapes), map_blocks, memory)

    def _propose(self, estimates: Estimates, seeds: Sequence[Groups] = ()) -> list[_Proposal]:
        """The best grouping by CTC stays a seed under tighter budgets, where only its neighbours may fit well."""
        problem = estimates.problem
        interval = self.request.interval
        starts = list(seeds)
        if self.count == 2:
            starts += islice(_splits_by_advantage(problem), 2)
        outcomes = best_allocations(problem, [self.count], interval, starts)[self.count]
        if not seeds:
            by_ctc = search(problem, [self.count], interval, settle)[self.count]
            seeds = [outcome.best.groups for outcome in by_ctc[:1]]
        return [_Proposal(outcome, estimates, seeds) for outcome in outcomes]

    def _decide(self, proposals: list[_Proposal]) -> None:
        """What the maps take is known only once they are laid out. If that is too much, more is set aside for them."""
        evaluated = set[object]()
        while proposals and len(evaluated) < (_PATIENCE if self.time_to_beat < inf else _FIRST_PATIENCE):
            proposals.sort(key=lambda proposal: -proposal.outcome.score)
            outcome, estimates, seeds = proposals.pop()
            self.outcome = self.outcome or outcome
            if not self._may_win(outcome):
                break
            allocation = outcome.best
            key = (allocation.groups, *(estimates.shapes[option] for option in allocation.options))
            if key in evaluated:
                continue
            evaluated.add(key)
            candidate, lacking_block_rams = self._staged(outcome, estimates)
            if candidate and candidate.time < self.time_to_beat:
                self.best = candidate
                self.outcome = outcome
                self.time_to_beat = candidate.time
            if lacking_block_rams and self._may_win(outcome):
                spare = int(estimates.problem.budget[BLOCK_RAM_COLUMN] - allocation.used[BLOCK_RAM_COLUMN])
                tighter = replace(estimates, map_blocks=estimates.map_blocks + spare + lacking_block_rams)
                proposals = [
                    proposal
                    for proposal in proposals
                    if proposal.estimates is not estimates or tighter.problem.fits(proposal.outcome.best)
                ]
                proposals += self._propose(tighter, seeds)

    def _may_win(self, outcome: Outcome) -> bool:
        return _ESTIMATE_FLOOR * outcome.score < self.time_to_beat

    def _staged(self, outcome: Outcome, estimates: Estimates) -> tuple[Candidate | None, int]:
        """With the first cut into stages that fits, and the fewest block RAMs that the cuts before it lacked."""
        # The engine of the first layer comes first, since the first engine has the ports.
        engines = sorted(zip(outcome.best.groups, outcome.best.options, strict=True))
        shapes = [estimates.shapes[option] for _, option in engines]
        engine_of = {layer: engine for engine, (group, _) in enumerate(engines) for layer in group}
        options = [engines[engine_of[layer]][1] for layer in sorted(engine_of)]
        times = estimates.problem.times[sorted(engine_of), options]
        choices = [
            stagings(models, [engine_of[layer] for layer in layers], times[layers], self.request.objective, len(shapes))
            for models, layers in zip(self.request.programs, estimates.program_layers, strict=True)
        ]
        shortfalls: list[int] = []
        for rank in range(max(map(len, choices))):
            strategies = [its_choices[min(rank, len(its_choices) - 1)] for its_choices in choices]
            result = self._evaluate(shapes, strategies)
            if isinstance(result, Candidate):
                return self._with_best_cuts(shapes, result), min(shortfalls, default=0)
            shortfalls.append(max(1, result.lacking_block_rams))
            if not result.lacking_block_rams:  # other stages take as many LUTs
                break
        return None, min(shortfalls)

    def _evaluate(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> Candidate | DoesNotFit:
        result = self.evaluator.evaluate(shapes, strategies)
        if isinstance(result, DoesNotFit):
            return result
        return self.evaluator.finish(self.evaluator.refine(min(result, key=lambda candidate: candidate.time)))

    def _with_moved_layers(self, best: Candidate) -> Candidate:
        """Estimates do not know how short rolling buffers make engines wait. So the layers beside one try another
        engine: each alone, and then each with the next."""
        shapes = [config.shape for config in best.design.engines]
        for (program, models), count in product(enumerate(self.request.programs), (1, 2)):
            threshold = best.design.strategies[program].rolling_threshold
            for index, layer in enumerate(layers_of(*models)):
                if any(0 < threshold < feature_map.words(shapes[0].m) for feature_map in layer[-1].maps):
                    strategies = list(best.design.strategies)
                    strategies[program] = moved(strategies[program], range(index, index + count), self.count)
                    result = self._evaluate(shapes, strategies)
                    if isinstance(result, Candidate) and result.time < best.time:
                        best = result
        return best

    def _with_best_cuts(self, shapes: Sequence[Shape], candidate: Candidate) -> Candidate:
        """Moves the cuts between stages later, or else earlier, if the candidate is near enough to winning."""
        if self.memory or candidate.time >= _NEAR * self.time_to_beat:
            return candidate
        later = self._shift_cuts(shapes, candidate, 1)
        return self._shift_cuts(shapes, candidate, -1) if later is candidate else later

    def _shift_cuts(self, shapes: Sequence[Shape], best: Candidate, direction: int) -> Candidate:
        """A layer at a time, while that helps."""
        for _ in range(_MOST_SHIFT):
            pairs = zip(self.request.programs, best.design.strategies, strict=True)
            strategies = tuple(shifted(models, strategy, direction) for models, strategy in pairs)
            if strategies == best.design.strategies:
                break
            result = self._evaluate(shapes, strategies)
            if isinstance(result, DoesNotFit) or result.time >= best.time:
                break
            best = result
        return best


def _splits_by_advantage(problem: Problem) -> Iterator[Groups]:
    """For pairs of engines, the quickest first: each takes the layers that it is relatively best at, if those fit."""
    times = problem.times
    costs = problem.offer((0,)).costs
    fit_together = (costs[:, None] + costs <= problem.budget).all(axis=2)
    firsts, seconds = np.nonzero(np.triu(fit_together))  # each pair's options
    # For each pair, the layers in the order of the first engine's advantage, and the interval with each cut in that.
    order = np.argsort(times[:, firsts] / times[:, seconds], axis=0, kind="stable")
    first_loads = np.take_along_axis(times[:, firsts], order, 0).cumsum(axis=0)
    second_loads = np.take_along_axis(times[:, seconds], order, 0).cumsum(axis=0)
    intervals = np.maximum(first_loads, second_loads[-1] - second_loads)[:-1]
    for index in np.argsort(intervals, axis=None, kind="stable")[:_MOST_SPLITS].tolist():
        cut, pair = divmod(index, len(firsts))
        head = set(order[: cut + 1, pair].tolist())
        tail = set(order[cut + 1 :, pair].tolist())
        slight = set(np.flatnonzero(times[:, firsts[pair]] < _SLIGHT * intervals[cut, pair]).tolist())
        for split in ((head, tail), (head | slight, tail - slight), (head - slight, tail | slight)):
            groups = tuple(tuple(sorted(layers)) for layers in split)
            if all(groups) and problem.fits(problem.allocate(groups, (firsts[pair], seconds[pair]))):
                yield groups
                break
