"""What comes of working out a proposed Design in full: a candidate, or the reason why it does not fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from convloom.model.errors import ConvloomError
from convloom.planner.design import Design
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.mapping.schedule import Requirements, Schedule
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.request import Request
from convloom.planner.search.buffers import Engines
from convloom.planner.target.resources import on_board, slowdown

_RAM_WEIGHT = 0.1  # in a Design's size, against its LUTs


@dataclass(frozen=True)
class Candidate:
    design: Design
    cycles: float  # for the objective; off chip, only rough until it has `schedules`
    size: float  # a share of the chip
    time: float  # the cycles, weighed by the clock that so many LUTs can expect
    requirements: Sequence[Requirements] = ()  # of each engine, on chip
    plans: Sequence[MemoryPlan] = ()  # of each Program, off chip
    schedules: list[Schedule] = field(default_factory=list)  # of each Program, off chip

    @classmethod
    def of(cls, request: Request, engines: Engines, strategies: Sequence[Strategy], cycles: float) -> "Candidate":
        budget = request.budget
        design = Design(
            budget.name, engines, request.clock_mhz, objective=request.objective, strategies=tuple(strategies)
        )
        if engines[0].off_chip and budget.memory:
            memory = request.memory_for(design.port_bytes)
            design = replace(design, memory_mhz=memory.memory_mhz, memory_bytes=budget.memory.bytes, sdram=memory.sdram)
        used = on_board(engines, budget)
        size = used.luts / budget.chip.luts + _RAM_WEIGHT * used.block_rams / budget.chip.block_rams
        return cls(design, cycles, size, cycles * slowdown(used.luts, budget))


@dataclass(frozen=True)
class DoesNotFit:
    """With neither block RAMs lacking nor a refusal, it is LUTs or multipliers that are short."""

    lacking_block_rams: int = 0
    refusal: ConvloomError | None = None  # for the user, if nothing else fits either
    memory_bytes: int = 0  # of off-chip memory that it would take, if that is too much


def nearest_miss(misses: Sequence[DoesNotFit]) -> DoesNotFit:
    """Of those with a refusal, the one that asks for the least off-chip memory."""
    refused = [miss for miss in misses if miss.refusal]
    return min(refused, key=lambda miss: miss.memory_bytes, default=DoesNotFit())
