"""Works out in full what the search has proposed: the buffers, the schedule and its cycles."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import ClassVar

import numpy as np

from convloom.hw.config import Shape
from convloom.hw.scale_format import ScaleFormat
from convloom.model.errors import ConvloomError
from convloom.planner.allocation.problem import Floats
from convloom.planner.lowering.channel_pad import padded_value
from convloom.planner.mapping.assignment import Strategy, layers_of
from convloom.planner.mapping.schedule import Schedule
from convloom.planner.memory.fuse_add import is_add
from convloom.planner.request import Request
from convloom.planner.search import buffers
from convloom.planner.search.candidates import Candidate, DoesNotFit
from convloom.planner.target.resources import SOFT_LUTS, logic, reserved
from convloom.planner.timing.bounds import ROW_CYCLES, layer_cycles
from convloom.planner.timing.model import predict

# The design space of one engine.
_X = (1, 2, 3, 4, 6, 8)
_M = (4, 8, 16, 32)
_C = (2, 4, 8, 16)
_Q = (1, 2, 4, 8, 16)


class Evaluator(ABC):
    """For one request, either on chip or off."""

    off_chip: ClassVar[bool]

    def __init__(self, request: Request) -> None:
        self.request = request
        # An ADD may be fused, with the pad before it, and then takes no time.
        is_free = [is_add(layer) or padded_value(layer[-1]) is not None for layer in layers_of(*request.models)]
        self.takes_time = ~np.array(is_free, bool).reshape(-1, 1)
        self._layer_cycles: dict[Shape, Floats] = {}

    def layer_cycles(self, shape: Shape) -> Floats:
        """A column of the least that each layer takes, by the cost model."""
        if shape not in self._layer_cycles:
            self._layer_cycles[shape] = (layer_cycles(self.request.models, [shape]) - ROW_CYCLES) * self.takes_time
        return self._layer_cycles[shape]

    @abstractmethod
    def evaluate(self, shapes: Sequence[Shape], strategies: Sequence[Strategy]) -> list[Candidate] | DoesNotFit:
        """One or more ways to size engines of these shapes, with a strategy for each Program."""

    def least_cycles(self, shapes: Sequence[Shape], layer_cycles: Floats) -> Floats:
        """For one engine of each shape, given what each layer takes on it: a row for a layer, a column for a shape."""
        return layer_cycles.sum(axis=0)

    def refine(self, candidate: Candidate) -> Candidate:
        """The same Design, with more effort spent on its plan."""
        return candidate

    def finish(self, candidate: Candidate) -> Candidate:
        """The candidate with its exact cycles."""
        return candidate

    def shapes(self, engine_count: int) -> dict[Shape, int]:
        """The shapes that the chip could hold if there were no other engine, each with the LUTs that it then uses."""
        request = self.request
        budget = request.budget
        taken = reserved(budget, off_chip=self.off_chip)
        hard = budget.chip.multipliers - taken.multipliers
        sizes = [request.shape] if request.shape else product(_X, _M, _C)
        shapes = {}
        for (x, m, c), q in product(sizes, _Q):
            if c > m or q * engine_count > m:
                continue
            config = buffers.bare(Shape(x, m, c, q, engine_count), budget, request.scale_bits, off_chip=self.off_chip)
            soft = max(0, config.multipliers - hard)
            luts = taken.luts + logic(config) + SOFT_LUTS * soft
            if soft <= config.shape.array_multipliers and luts <= buffers.ROUTABLE * budget.chip.luts:
                shapes[config.shape] = luts
        is_last_resort = self.off_chip or not budget.memory
        if request.shape and not shapes and is_last_resort:
            self._check_multipliers(request.shape, hard)
        return shapes

    def _check_multipliers(self, size: tuple[int, int, int], hard: int) -> None:
        needed = Shape(*size, q=1).array_multipliers + ScaleFormat(self.request.scale_bits).multipliers
        if needed > hard:
            raise ConvloomError(
                f"The shape {','.join(map(str, size))} needs {needed} multipliers, and {self.request.budget.name} has "
                f"{hard}, with too few LUTs to spare for the rest. Give a smaller --shape, or none."
            )

    def cycles(self, schedules: Sequence[Schedule]) -> int:
        memory = self.request.memory_for(schedules[0].engines[0].port_bytes) if self.off_chip else None
        return sum(predict(schedule, memory).objective_cycles(self.request.objective) for schedule in schedules)
