"""Chooses a Design: the count of engines, their shapes, and whether they use off-chip memory."""

from dataclasses import dataclass, field
from math import inf

import numpy as np

from convloom.hw.ports import MAX_ENGINES
from convloom.model.errors import ConvloomError
from convloom.planner.allocation.ctc import fewest_groups
from convloom.planner.allocation.problem import Outcome
from convloom.planner.backend import Choice
from convloom.planner.mapping.assignment import Models, layers_of
from convloom.planner.request import Request
from convloom.planner.scheduler import schedule_for
from convloom.planner.search.candidates import Candidate, DoesNotFit
from convloom.planner.search.evaluator import Evaluator
from convloom.planner.search.multi_engine import MultiEngineSearch
from convloom.planner.search.off_chip import OffChipEvaluator
from convloom.planner.search.on_chip import OnChipEvaluator
from convloom.planner.search.one_engine import TIE, search_one_engine
from convloom.planner.search.shortage import shortages
from convloom.planner.timing.bounds import least_cycles, operations_of, traffic_of

_WORTH_MEMORY = 1.4  # in planned cycles; the core's clock is usually that much faster than the memory's
_MOST_PINNED = 0.5  # of the block RAM, that can hold weights beside an off-chip Design's other buffers


@dataclass
class _Search:
    """What a search on chip, or one off chip, has found."""

    best: Candidate | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    refusal: ConvloomError | None = None


def choose_design(request: Request) -> Choice:
    """On chip if the models fit there, unless off-chip memory would leave room for far quicker engines."""
    budget = request.budget
    least = max(map(least_bytes, request.programs))
    counts = _engine_counts(request)

    on_chip_evaluator = OnChipEvaluator(request)
    on_chip = _search(on_chip_evaluator, counts) if least <= budget.block_ram_bytes else _Search()
    time_to_beat = on_chip.best.time / _WORTH_MEMORY if on_chip.best else inf

    off_chip = _Search()
    if budget.memory and least <= budget.memory.bytes:
        # A count of engines or a shape that was asked for, and fits on chip, stays there.
        is_steered = counts[0] > 1 or request.shape
        if not on_chip.best or (not is_steered and _least_cycles_off_chip(request, least) < time_to_beat):
            off_chip = _search(OffChipEvaluator(request), counts)

    if off_chip.best and off_chip.best.time < time_to_beat:
        return Choice(off_chip.best.design, off_chip.best.schedules, tuple(off_chip.outcomes))
    if on_chip.best:
        design = on_chip_evaluator.with_headroom(on_chip.best)
        return Choice(design, [schedule_for(models, design) for models in request.programs], tuple(on_chip.outcomes))
    raise _refusal(request, counts[0], least, off_chip.refusal)


def _search(evaluator: Evaluator, counts: range) -> _Search:
    """Adds engines for as long as that pays. One more does not help models that did not fit."""
    search = _Search()
    for count in counts:
        if count == 1:
            result = search_one_engine(evaluator)
        else:
            multi_engine = MultiEngineSearch(evaluator, count, search.best.time / TIE if search.best else inf)
            result = multi_engine.search() or DoesNotFit()
            if multi_engine.outcome:
                search.outcomes.append(multi_engine.outcome)
        if isinstance(result, DoesNotFit):
            search.refusal = result.refusal
            break
        search.best = result
    return search


def _refusal(request: Request, engine_count: int, least: int, off_chip: ConvloomError | None) -> ConvloomError:
    """`off_chip` is the refusal that the search off chip came to, if any."""
    budget = request.budget
    if budget.memory and least > budget.memory.bytes:
        return request.too_large(f"at least {least:,} bytes of off-chip memory, and there are {budget.memory.bytes:,}")
    if lacks := shortages(request, off_chip=budget.memory is not None):
        return request.too_large("; and ".join(lacks))
    if engine_count > 1:
        advice = "fewer --engines" if request.engines else "a larger --ctc-interval"
        return ConvloomError(
            f"{engine_count} engines do not fit on {budget.name}. Give {advice}, or choose a larger board."
        )
    return off_chip or request.too_large("a few more LUTs or block RAMs than the chip has")


def _least_cycles_off_chip(request: Request, least: int) -> float:
    """For the weights to come that cannot be pinned, and for the quickest engine to use them all."""
    streamed = max(0, least - int(_MOST_PINNED * request.budget.block_ram_bytes))
    shapes = list(OffChipEvaluator(request).shapes(1))
    computing = least_cycles(request.models, shapes).sum(axis=0)
    return max(streamed / request.memory.bytes_per_cycle, float(computing.min(initial=inf)))


def least_bytes(models: Models) -> int:
    """The weights and the results. Any other map might get a rolling buffer."""
    weights = sum(kernel.weights.size for layer in layers_of(*models) for kernel in layer)
    return weights + sum(tensor.size for model in models for tensor in model.results)


def _engine_counts(request: Request) -> range:
    """Those to try. A CTC interval decides the count, unless that is given."""
    layers = layers_of(*request.models)
    most = max(1, min(MAX_ENGINES, len(layers)))
    if request.engines and request.engines > most:
        raise ConvloomError(f"There is work for at most {most} engines, not {request.engines}. Give fewer --engines.")
    if request.interval is None:
        return range(request.engines, request.engines + 1) if request.engines else range(1, most + 1)

    ctcs = np.array([operations_of(layer) / traffic_of(layer) for layer in layers])
    needed = max(1, len(fewest_groups(ctcs, request.interval)) - 1)
    allowed = request.engines or most
    if needed > allowed:
        gaps = np.unique(np.ceil(np.abs(ctcs[:, None] - ctcs) * 10) / 10)
        enough = next(gap for gap in gaps if len(fewest_groups(ctcs, gap)) - 1 <= allowed)
        raise ConvloomError(
            f"CTCs from {ctcs.min():.1f} to {ctcs.max():.1f} make {needed} groups within {request.interval:g}, and "
            f"there can be {allowed} engines. Give a --ctc-interval of at least {enough:g}, or none."
        )
    count = request.engines or needed
    return range(count, count + 1)
