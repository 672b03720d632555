"""Where a job's maps and constants lie in the buffers, and the addresses that its loops then give."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from convloom.hw.lib.address_generator import Walk
from convloom.hw.table import Into
from convloom.model.arithmetic import Integers
from convloom.planner.ir import Box, Grid, Mode
from convloom.planner.mapping.ports import LINE, Packing, Unpacking
from convloom.planner.mapping.sub_kernel import Constants, chunk_count, slice_count
from convloom.planner.mapping.tiles import Coordinates, Steps, Tiled


class Region(NamedTuple):
    """Some words of a map buffer, which hold a map or a part of one."""

    words: range
    grid: Grid  # the word of the first group of each row and column, counted from the region's first
    rolls: bool = False  # then that count goes round the region, at most once in a job
    engines: Set[int] = frozenset({0})  # whose buffers have it
    group_step: int = 1

    def steps(self, coordinates: Coordinates) -> Steps:
        """Of the address in a nest of loops."""
        grid = self.grid
        steps = {"start": grid.origin + self.words.start}
        if self.rolls:
            steps = {"start": grid.origin - len(self.words), "beginning": self.words.start, "end": self.words.stop}
        for coordinate, factor in zip(coordinates, (self.group_step, grid.row_step, grid.column_step), strict=True):
            for loop, step in coordinate.items():
                steps[loop] = steps.get(loop, 0) + step * factor
        return steps

    def addresses(self, groups: Integers, rows: Integers, columns: Integers) -> Integers:
        """By row, column and group."""
        words = self.grid.at(rows[:, None, None], columns[:, None]) + groups * self.group_step
        return self.words.start + (words % len(self.words) if self.rolls else words)

    def spans(self, box: Box) -> list[range]:
        """The addresses from a box's first word to its last: in two ranges, if they go round."""
        if not box.groups:
            return []
        first = self.grid.at(box.rows[0], box.columns[0]) + box.groups[0] * self.group_step
        last = self.grid.at(box.rows[-1], box.columns[-1]) + box.groups[-1] * self.group_step
        size = len(self.words)
        spans = [self.words[first : last + 1]]
        if last >= size:
            spans.append(self.words[max(0, first - size) : last + 1 - size])
        return [span for span in spans if span]


class Held(NamedTuple):
    """Constants in their buffer, from the word `start` on. They may be more than a job needs."""

    start: int
    constants: Constants = Constants(range(1))


@dataclass(frozen=True)
class Operands:
    sources: tuple[Region, ...] = ()
    target: Region | None = None
    skip: Region | None = None  # of a fused ADD
    constants: Mapping[Into, Held] = field(default_factory=dict)


def _with(walk: Walk, **values: Steps) -> Walk:
    return replace(walk, values={**walk.values, **values})


def read_walk(job: Tiled | Unpacking, operands: Operands) -> Walk:
    first, *others = operands.sources
    address = first.steps(job.source_words)
    if isinstance(job, Unpacking):
        return _with(job.walk, address=address)
    # With several sources, the loops over the taps step from one source to the next.
    tap_loops = ("y1", "x1") if job.transposed else ("x1", "y1")
    for loop, source in zip(tap_loops, others, strict=False):
        address[loop] = source.steps(job.source_words)["start"] - address["start"]
    return _with(job.read, address=address)


def write_walk(job: Tiled | Packing, operands: Operands) -> Walk:
    assert operands.target
    address = operands.target.steps(job.target_words)
    if isinstance(job, Packing):
        return _with(job.walk, address=address)
    walk = _with(job.drain, address=address, scales=_scale_steps(job, operands.constants[Into.SCALES]))
    if not job.adds:
        return walk
    assert operands.skip and job.kernel.residual
    m = job.shape.m
    left = {"start": job.kernel.residual.source.channels - job.part.groups.start * m, "group": -m}
    return _with(walk, skip=operands.skip.steps(job.target_words), skip_left=left)


def _scale_steps(job: Tiled, held: Held) -> Steps:
    if len(job.kernel.scales.m) == 1:
        return {"start": held.start}
    chunks = chunk_count(job.kernel, job.shape)
    return {"start": held.start + (job.part.groups.start - held.constants.groups.start) * chunks, "group": chunks}


def step_walk(job: Tiled, operands: Operands) -> Walk:
    """Its weights' addresses count lanes. They lie by group, row and column of the window, and then by slice."""
    kernel = job.kernel
    shape = job.shape
    start, held = operands.constants[Into.WEIGHTS]
    lanes = 1 if kernel.packed else shape.weight_lanes  # of a step
    column = lanes * slice_count(kernel, shape, held.inputs)
    row = column * len(held.columns)
    group = row * len(held.rows)
    # Each pass over a depthwise weight starts one part further on.
    input_group = lanes * (shape.m // shape.c if kernel.mode is Mode.DENSE else 1)

    needed = job.part.weights(kernel)
    first_lane = start * shape.weight_lanes
    for needed_indices, held_indices, step in zip(needed, held, (group, input_group, row, column), strict=True):
        first_lane += (needed_indices.start - held_indices.start) * step
    row_loop, column_loop = ("kx", "ky") if job.transposed else ("ky", "kx")
    weights = {
        "start": first_lane,
        "group": group if len(needed.groups) > 1 else 0,
        "input": input_group,
        row_loop: row if len(needed.rows) > 1 else 0,
        column_loop: column if len(needed.columns) > 1 else 0,
    }
    return _with(job.step, weights=weights)


def written_words(job: Tiled | Packing, operands: Operands, m: int) -> tuple[Integers, Integers]:
    """The addresses that a job writes, and for each the number of that word in its map's root."""
    assert operands.target
    if isinstance(job, Tiled):
        target = job.kernel.target
        box = job.part.target(job.kernel)
        pixels = job.kernel.target_pixels
    else:
        target = job.load.target
        box = job.box
        pixels = LINE
    groups, rows, columns = (np.arange(indices.start, indices.stop) for indices in box)
    _, start, step, _ = target.in_root(m)
    words = pixels.scaled(start, step).at(rows[:, None, None], columns[:, None]) + groups
    return operands.target.addresses(groups, rows, columns).ravel(), words.ravel()
