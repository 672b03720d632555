"""Says which resource a chip lacks, once the search has found no Design that fits."""

from dataclasses import replace
from math import ceil

from convloom.hw.config import Shape, as_one_core
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.memory.operations import operations_for
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.memory.requirements import requirements
from convloom.planner.request import Request
from convloom.planner.scheduler import ROLLING_THRESHOLDS
from convloom.planner.search import buffers
from convloom.planner.target.budget import Budget, Resources
from convloom.planner.target.resources import on_board

_SMALLEST_SHAPES = ((1, 4, 2), (1, 8, 2), (1, 16, 2), (1, 32, 2))  # one for each word width


def shortages(request: Request, *, off_chip: bool) -> list[str]:
    """What the one engine that comes nearest to fitting needs more of. It is empty if that engine fits."""
    budget = request.budget
    chip = request.budget.chip
    shapes = [Shape(*size, q=1) for size in ([request.shape] if request.shape else _SMALLEST_SHAPES)]
    size = _off_chip if off_chip else _on_chip
    needed = min((size(request, shape) for shape in shapes), key=lambda used: _fullest_share(used, budget))
    lacks = []
    if needed.luts > chip.luts:
        lacks.append(f"about {needed.luts:,} LUTs, with room to route them, and there are {chip.luts:,}")
    if needed.multipliers > chip.multipliers:
        lacks.append(f"{needed.multipliers:,} multipliers, and there are {chip.multipliers:,}")
    if needed.block_rams > chip.block_rams:
        lacks.append(f"about {needed.block_rams:,} block RAMs, and there are {chip.block_rams:,}")
    return lacks


def _fullest_share(used: Resources, budget: Budget) -> float:
    chip = budget.chip
    return max(used.luts / chip.luts, used.multipliers / chip.multipliers, used.block_rams / chip.block_rams)


def _routable(engines: buffers.Engines, budget: Budget) -> Resources:
    used = on_board(engines, budget)
    return replace(used, luts=ceil(used.luts / buffers.ROUTABLE))


def _on_chip(request: Request, shape: Shape) -> Resources:
    budget = request.budget
    bare = as_one_core([buffers.sized(shape, Requirements(), budget, request.scale_bits)])
    needs = []
    for models in request.programs:
        assigned = operations_for(models, bare, Strategy.on_one_engine(models))
        needs.append(requirements(MemoryPlan(assigned, bare, ROLLING_THRESHOLDS[-1]), 0, retrained=True))
    return _routable(buffers.on_chip([shape], [Requirements.union(needs)], budget, request.scale_bits), budget)


def _off_chip(request: Request, shape: Shape) -> Resources:
    return _routable(
        buffers.least_off_chip([shape], [Requirements()], request.budget, request.scale_bits), request.budget
    )
