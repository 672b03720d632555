"""Searches for a Design with a given count of engines, from two up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from convloom.hw.config import Shape

from . import sizing
from .assignment import Strategy
from .balance import Groups, Outcome, Problem, search
from .candidates import Candidate
from .estimates import Estimates
from .layers import layer_cycles, least_cycles
from .refine import best_allocations, settle
from .strategies import shifted, stagings
from .workshop import Workshop

_WIDTHS = 1.3  # a word width is tried if a single engine could be this close with it
_BANKS = 2  # of block RAMs, which an engine's maps are first taken to fill
_HOPE = 0.97  # of its estimate, a schedule takes at least about this much
_NEAR = 1.1  # a schedule this close to the best gets other cuts into stages
_SLIGHT = 0.01  # of the interval; a layer this short goes wherever it fits
_SPLITS = 100
_SHIFTS = 3  # layers by which a cut may move
_PATIENCE = 5  # proposals that are worked out, once there is a Design to beat


class _Proposal(NamedTuple):
    outcome: Outcome
    estimates: Estimates
    seeds: Sequence[Groups]


def _by_advantage(problem: Problem) -> Iterator[Groups]:
    """For pairs of engines, the quickest first: each takes the layers that it is relatively best at, if those fit."""
    times, costs = problem.times, problem.offer((0,)).costs
    ones, others = np.nonzero(np.triu((costs[:, None] + costs <= problem.budget).all(axis=2)))
    order = np.argsort(times[:, ones] / times[:, others], axis=0, kind="stable")
    first, second = (np.take_along_axis(times[:, each], order, 0).cumsum(axis=0) for each in (ones, others))
    slowest = np.maximum(first, second[-1] - second)[:-1]
    for best in np.argsort(slowest, axis=None, kind="stable")[:_SPLITS].tolist():
        cut, pair = divmod(best, len(ones))
        one, other = (set(part.tolist()) for part in np.split(order[:, pair], [cut + 1]))
        slight = set(np.flatnonzero(times[:, ones[pair]] < _SLIGHT * slowest[cut, pair]).tolist())
        for split in filter(all, ((one, other), (one | slight, other - slight), (one - slight, other | slight))):
            groups = tuple(tuple(sorted(part)) for part in split)
            if problem.fits(problem.allocate(groups, (ones[pair], others[pair]))):
                yield groups
                break


class Several:
    """Estimates propose, the best first, and schedules decide.

    `best` takes less time than the first `limit`, and `outcome` led to it, or else was the most hopeful.
    """

    def __init__(self, workshop: Workshop, count: int, limit: float) -> None:
        self.workshop, self.request, self.count, self.limit = workshop, workshop.request, count, limit
        self.memory = self.request.memory if workshop.off_chip else None
        self.best: Candidate | None = None
        self.outcome: Outcome | None = None

    def search(self) -> Candidate | None:
        if self.memory and self.limit < np.inf and self.request.objective == "latency":
            return None  # through the memory, engines do not work side by side on one task
        shapes = list(self.workshop.shapes(self.count))
        bounds = least_cycles(sum(self.request.programs, ()), shapes).sum(axis=0)
        widths = {m: bounds[[shape.m == m for shape in shapes]].min() for m in {shape.m for shape in shapes}}
        likely = {m for m, bound in widths.items() if bound <= _WIDTHS * min(widths.values())}
        for chosen in (likely, widths.keys() - likely):
            if chosen is likely or self.limit == np.inf:
                options = ([shape for shape in shapes if shape.m == m] for m in sorted(chosen))
                self._decide([each for some in options for each in self._propose(self._estimates(some))])
        return self.best

    def _work_out(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> Candidate | int:
        found = self.workshop.work_out(shapes, strategies)
        return found if isinstance(found, int) else self.workshop.finish(min(found, key=lambda each: each.time))

    def _estimates(self, shapes: Sequence[Shape]) -> Estimates:
        request = self.request
        blocks = self.count * sizing.bare(shapes[0], request.budget, request.scale_bits, off_chip=False).maps.blocks
        blocks = max(blocks, request.budget.chip.block_rams // 2) if self.memory else blocks * _BANKS
        return Estimates(request, shapes, layer_cycles(sum(request.programs, ()), shapes), blocks, self.memory)

    def _propose(self, estimates: Estimates, seeds: Sequence[Groups] = ()) -> list[_Proposal]:
        """The best grouping by CTC stays a seed under tighter budgets, where only its neighbours may fit well."""
        problem, counts, interval = estimates.problem, [self.count], self.request.interval
        starts = [*seeds, *islice(_by_advantage(problem), 2)] if self.count == 2 else seeds
        outcomes = best_allocations(problem, counts, interval, starts)[self.count]
        natural = seeds or [each.best.groups for each in search(problem, counts, interval, settle)[self.count][:1]]
        return [_Proposal(outcome, estimates, natural) for outcome in outcomes]

    def _decide(self, proposals: list[_Proposal]) -> None:
        """What the maps take is known only once they are laid out. If that is too much, more is set aside for them."""
        seen, tried = set[object](), 0
        while proposals and tried < _PATIENCE * (1 if self.limit < np.inf else 4):
            proposals.sort(key=lambda proposal: -proposal.outcome.score)
            outcome, estimates, seeds = proposals.pop()
            self.outcome = self.outcome or outcome
            if _HOPE * outcome.score >= self.limit:
                break
            if (key := (outcome.best.groups, *(estimates.shapes[each] for each in outcome.best.options))) in seen:
                continue
            seen.add(key)
            tried, (found, lacking) = tried + 1, self._staged(outcome, estimates)
            if found and found.time < self.limit:
                self.best, self.outcome, self.limit = found, outcome, found.time
            if lacking and _HOPE * outcome.score < self.limit:
                spare = int(estimates.problem.budget[-1] - outcome.best.used[-1])
                tighter = replace(estimates, map_blocks=estimates.map_blocks + spare + lacking)
                proposals = [
                    each
                    for each in proposals
                    if each.estimates is not estimates or tighter.problem.fits(each.outcome.best)
                ]
                proposals += self._propose(tighter, seeds)

    def _staged(self, outcome: Outcome, estimates: Estimates) -> tuple[Candidate | None, int]:
        """With the first cut into stages that fits, moved while that helps; and what the cuts before it lacked."""
        pairs = sorted(zip(outcome.best.groups, outcome.best.options, strict=True))  # the first layer's has the ports
        engines = {layer: engine for engine, (group, _) in enumerate(pairs) for layer in group}
        times = np.array([estimates.problem.times[layer, pairs[engines[layer]][1]] for layer in sorted(engines)])
        each = [
            stagings(models, [engines[layer] for layer in span], times[span], self.request.objective, len(pairs))
            for models, span in zip(self.request.programs, estimates.spans, strict=True)
        ]
        shapes, lacking = [estimates.shapes[option] for _, option in pairs], list[int]()
        for choice in range(max(map(len, each))):
            found = self._work_out(shapes, [options[min(choice, len(options) - 1)] for options in each])
            if isinstance(found, Candidate):
                return self._shifted(shapes, found), min(lacking, default=0)
            lacking.append(max(1, found))
            if not found:  # other stages take as many LUTs
                break
        return None, min(lacking)

    def _shifted(self, shapes: Sequence[Shape], best: Candidate) -> Candidate:
        start = best
        for step in (1, -1) if best.time < _NEAR * self.limit and not self.memory else ():
            for _ in range(_SHIFTS):
                now = best.design.strategies
                moved = [shifted(*pair, step) for pair in zip(self.request.programs, now, strict=True)]
                found = self._work_out(shapes, moved) if tuple(moved) != now else 0
                if isinstance(found, int) or found.time >= best.time:
                    break
                best = found
            if best is not start:
                break
        return best
