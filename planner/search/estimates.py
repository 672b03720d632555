"""Turns models and a chip into the allocation's `Problem`: quick estimates of engines' costs and cycles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import ROWS, Shape
from convloom.hw.lib.buffer import Tiling
from convloom.planner.allocation.ctc import Group
from convloom.planner.allocation.problem import Allocation, Floats, Problem
from convloom.planner.mapping.assignment import KernelGroup, layers_of
from convloom.planner.mapping.sub_kernel import weight_words
from convloom.planner.memory.cutting import handed_stripes
from convloom.planner.request import Request
from convloom.planner.search.buffers import ROUTABLE, bare
from convloom.planner.target.resources import (
    SOFT_LUTS,
    WIDE_LUTS,
    bank_luts,
    logic,
    narrow_multipliers,
    reserved,
    slowdown,
)
from convloom.planner.target.sdram import MemoryTiming
from convloom.planner.timing.bounds import ROW_CYCLES, buffer_bandwidth, operations_of, traffic_of

_CONTROL_BLOCKS = 4  # of an engine's table and counters
_MAP_LUTS = 40  # for each block RAM of the maps
_GROUPINGS = 30  # the most to try, for one count of engines
_LEAST_STRIPE_PIXELS = 16  # in a map that is one pixel row


class _ResourceVector(NamedTuple):
    """The columns of the Problem's costs and budget.

    The multipliers that the chip lacks are made of LUTs: the narrow ones first, and then the wide ones, which take
    more. So the LUTs that engines take are the greatest of three sums, and each of those must fit. The second and the
    third cost every multiplier as LUTs, and their budgets give back what the chip's hard multipliers save.
    """

    luts_if_all_hard: float
    luts_if_narrow_soft: float
    luts_if_wide_soft: float
    hard_multipliers: float  # those that cannot be made of LUTs
    block_rams: float


_LUT_COLUMNS = slice(0, 3)
BLOCK_RAM_COLUMN = _ResourceVector._fields.index("block_rams")


class _Handover(NamedTuple):
    """What counts for a layer whose input comes from another engine."""

    most_stripes: int  # that it can be cut into
    awaited_stripes: int  # of its input, before it can start


class _WeightWords(NamedTuple):
    """Shapes with the same C have the same kind of weight word."""

    widths: list[int]  # of each kind, in bits
    kind_of_shape: NDArray[np.int64]
    counts: NDArray[np.int64]  # a row for each layer, and a column for each kind


_LayerTimes = list[tuple[float, int]]  # on one shape: each layer's cycles, and its stripes if it is handed over


def blocks_without_maps(request: Request, shapes: Sequence[Shape]) -> dict[Shape, float]:
    """The block RAMs that one engine of each shape takes on chip, at least."""
    blocks: dict[Shape, float] = {}
    for m in {shape.m for shape in shapes}:
        same_width = [shape for shape in shapes if shape.m == m]
        estimates = Estimates(request, same_width, cycles=np.empty(0), map_blocks=0)
        all_layers = tuple(range(len(estimates.layers)))
        block_rams = estimates.cost(all_layers)[:, BLOCK_RAM_COLUMN]
        blocks.update(zip(same_width, block_rams - _CONTROL_BLOCKS, strict=True))
    return blocks


@dataclass(frozen=True)
class Estimates:
    """For engines of one word width. The request's Programs are loaded in turn, so they share the buffers."""

    request: Request
    shapes: Sequence[Shape]  # the Problem's options
    cycles: Floats  # their `layer_cycles`
    map_blocks: int  # the block RAMs that all the map buffers take
    memory: MemoryTiming | None = None  # if the engines work off chip

    @cached_property
    def layers(self) -> list[KernelGroup]:
        return layers_of(*(model for program in self.request.programs for model in program))

    @cached_property
    def program_layers(self) -> list[range]:
        """The layers of each Program."""
        layer_counts = [len(layers_of(*models)) for models in self.request.programs]
        return [range(start, stop) for start, stop in pairwise(accumulate(layer_counts, initial=0))]

    @cached_property
    def problem(self) -> Problem:
        traffic = np.array([traffic_of(layer) for layer in self.layers], float)
        bandwidth = np.array([[buffer_bandwidth(shape) for shape in self.shapes]], float)
        if self.memory:  # only some of the traffic leaves the chip
            bandwidth = np.minimum(bandwidth, (traffic / self._memory_cycles)[:, None])
        return Problem(
            operations=np.array([operations_of(layer) for layer in self.layers], float),
            traffic=traffic,
            cycles=self.cycles,
            bandwidth=bandwidth,
            cost=self.cost,
            budget=np.array(self._available()),
            score=self._score,
            groupings=_GROUPINGS,
        )

    # Resources

    def _available(self) -> _ResourceVector:
        """What the chip has for the engines, once the maps and everything outside the engines have theirs."""
        chip = self.request.budget.chip
        taken = reserved(self.request.budget, off_chip=bool(self.memory))
        luts = ROUTABLE * chip.luts - taken.luts - _MAP_LUTS * self.map_blocks
        hard_multipliers = chip.multipliers - taken.multipliers
        return _ResourceVector(
            luts_if_all_hard=luts,
            luts_if_narrow_soft=luts + SOFT_LUTS * hard_multipliers,
            luts_if_wide_soft=luts + (SOFT_LUTS + WIDE_LUTS) * hard_multipliers,
            hard_multipliers=hard_multipliers,
            block_rams=max(1, chip.block_rams - taken.block_rams - self.map_blocks),
        )

    def cost(self, group: Group) -> Floats:
        """What an engine takes to run these layers: a `_ResourceVector` for each shape."""
        if self.memory:  # the weights are streamed, through a buffer of one size
            return self._fixed_costs
        weights = self._weight_words
        words_by_program = []
        for layers in self.program_layers:
            its_layers = [layer for layer in group if layer in layers]
            words_by_program.append(weights.counts[its_layers].sum(axis=0))
        depths = np.max(words_by_program, axis=0).tolist()

        buffer_costs = np.zeros((len(depths), len(_ResourceVector._fields)))
        for kind, (width, depth) in enumerate(zip(weights.widths, depths, strict=True)):
            tiling = Tiling.smallest(width, max(1, int(depth)), self.request.budget.ram_shapes)
            buffer_costs[kind, _LUT_COLUMNS] = bank_luts(tiling)
            buffer_costs[kind, BLOCK_RAM_COLUMN] = tiling.blocks
        return self._fixed_costs + buffer_costs.take(weights.kind_of_shape, axis=0)

    @cached_property
    def _fixed_costs(self) -> Floats:
        """What each shape takes, whichever layers it runs."""
        return np.array([self._fixed_cost(shape) for shape in self.shapes], float)

    def _fixed_cost(self, shape: Shape) -> _ResourceVector:
        config = bare(shape, self.request.budget, self.request.scale_bits, off_chip=bool(self.memory))
        block_rams = _CONTROL_BLOCKS + config.reuse.blocks * shape.pixels + config.scales.blocks
        if self.memory:
            block_rams += config.weights.blocks
        luts = logic(config)
        luts_with_multipliers = luts + SOFT_LUTS * config.multipliers
        wide_multipliers = config.multipliers - narrow_multipliers(config)
        return _ResourceVector(
            luts_if_all_hard=luts,
            luts_if_narrow_soft=luts_with_multipliers,
            luts_if_wide_soft=luts_with_multipliers + WIDE_LUTS * wide_multipliers,
            hard_multipliers=config.multipliers - shape.array_multipliers,
            block_rams=block_rams,
        )

    @cached_property
    def _weight_words(self) -> _WeightWords:
        shape_by_c = {shape.c: shape for shape in self.shapes}
        kinds = list(shape_by_c)
        counts = np.zeros((len(self.layers), len(kinds)), np.int64)
        for index, layer in enumerate(self.layers):
            for kind, shape in enumerate(shape_by_c.values()):
                counts[index, kind] = sum(weight_words(kernel, shape) for kernel in layer)
        return _WeightWords(
            widths=[shape.weights.size for shape in shape_by_c.values()],
            kind_of_shape=np.array([kinds.index(shape.c) for shape in self.shapes]),
            counts=counts,
        )

    # Cycles

    @cached_property
    def _cycles_per_byte(self) -> float:
        """Of the off-chip memory."""
        if not self.memory:
            return 0
        return 1 / self.memory.bytes_per_cycle

    @cached_property
    def _memory_cycles(self) -> Floats:
        """For each layer, to move its weights, and those of its maps that take over half of the map buffers."""
        block_bits = max(map(prod, self.request.budget.ram_shapes))
        buffer_bytes = self.map_blocks * block_bits // 8
        moved_bytes = []
        for layer in self.layers:
            kernel = layer[-1]
            map_sizes = [feature_map.pixels * feature_map.channels for feature_map in kernel.maps]
            spilled = sum(size for size in map_sizes if size > buffer_bytes // 2)
            moved_bytes.append(kernel.weights.size + spilled)
        return np.array(moved_bytes) * self._cycles_per_byte

    @cached_property
    def _handovers(self) -> list[_Handover]:
        handovers = []
        for layer in self.layers:
            rows, columns = layer[-1].size
            stripes = columns // _LEAST_STRIPE_PIXELS if rows == 1 else rows // ROWS
            window_rows = layer[-1].window.size[0]
            handovers.append(_Handover(most_stripes=max(1, stripes), awaited_stripes=2 if window_rows > 1 else 1))
        return handovers

    @cached_property
    def _times_by_shape(self) -> list[_LayerTimes]:
        """In plain lists, since `_score` reads them one entry at a time."""
        times_by_shape = []
        for layer_cycles in self.problem.times.T.tolist():
            layer_times = []
            for cycles, handover in zip(layer_cycles, self._handovers, strict=True):
                stripes = max(1, min(handover.most_stripes, handed_stripes(cycles)))
                layer_times.append((cycles, stripes))
            times_by_shape.append(layer_times)
        return times_by_shape

    def _score(self, allocation: Allocation) -> float:
        """The objective's cycles for all the Programs, weighed by the clock that so full a chip can expect."""
        engine_of = {layer: engine for engine, group in enumerate(allocation.groups) for layer in group}
        times = [self._times_by_shape[option] for option in allocation.options]
        cycles = 0.0
        for layers in filter(None, self.program_layers):
            memory_cycles = self._memory_cycles[layers].sum() if self.memory else 0
            cycles += max(self._engine_cycles(layers, engine_of, times), memory_cycles)
        budget = self.request.budget
        spare_luts = (self.problem.budget - allocation.used)[_LUT_COLUMNS].min()
        return cycles * slowdown(ROUTABLE * budget.chip.luts - spare_luts, budget)

    def _engine_cycles(self, layers: range, engine_of: Mapping[int, int], times: Sequence[_LayerTimes]) -> float:
        """A layer starts once another engine has made the first stripes of its input. `times` are each engine's."""
        loads = [0.0] * len(times)
        free_at = [0.0] * len(times)
        # These four are of the layer before.
        previous_engine = engine_of[layers[0]]
        start = 0.0
        end = 0.0
        stripe_cycles = 0.0
        for layer in layers:
            engine = engine_of[layer]
            cycles, stripes = times[engine][layer]
            input_ready = end
            if engine != previous_engine and stripes > 1:
                cycles += (stripes - 1) * ROW_CYCLES
                input_ready = min(end, start + self._handovers[layer].awaited_stripes * stripe_cycles)
            start = max(free_at[engine], input_ready)
            stripe_cycles = cycles / stripes
            end = max(start + cycles, end + stripe_cycles)  # its last stripe comes after all of its input
            free_at[engine] = end
            loads[engine] += cycles
            previous_engine = engine
        return end if self.request.objective == "latency" else max(loads)
