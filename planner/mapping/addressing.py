"""Drops the joins, slices and reshapes that addressing can do: their maps become views of one another.

A join's input is then written straight into its place in the join, and a slice is read where it lies. That takes whole
words, so it depends on M.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from convloom.planner.ir import FeatureMap, Kernel, Load, Mode, Operation, Store, View, unscaled
from convloom.planner.mapping.assignment import AssignedOp, Owner


class _Within(NamedTuple):
    """The words of one map lie in `outer`, in runs of `run` words that are `step` apart."""

    outer: FeatureMap
    start: int
    run: int
    step: int

    def view(self, inner: View, feature_map: FeatureMap, m: int) -> View | None:
        """Where a map lies in `outer`, from where it lies among those words; if its pixels are still evenly spaced."""
        runs, offset = divmod(inner.start, self.run)
        start = self.start + runs * self.step + offset
        groups = feature_map.groups(m)
        if self.run == self.step or offset + (feature_map.pixels - 1) * inner.step + groups <= self.run:
            return View(self.outer, start, inner.step)
        if inner.step % self.run == 0 and offset + groups <= self.run:
            return View(self.outer, start, inner.step // self.run * self.step)
        return None


class _Move(NamedTuple):
    """Operations that can go if `inner` lies within another map."""

    operations: tuple[Operation, ...]
    inner: FeatureMap
    within: _Within


def without_moves(assigned: Sequence[AssignedOp], m: int) -> list[AssignedOp]:
    views = _Views(assigned, m)
    operations = [operation for operation, _ in assigned]
    # Reshapes go first, since a join may take its input as shorter pixels.
    for store, load in pairwise(operations):
        if isinstance(store, Store) and isinstance(load, Load) and load.looped and not load.cut:
            views.merge(store, load)
    for operation in operations:
        if isinstance(operation, Kernel) and _only_moves(operation):
            views.take_first(_moves_of(operation, views.writers[operation.target], m))
    return views.rewritten()


class _Views:
    def __init__(self, assigned: Sequence[AssignedOp], m: int) -> None:
        self.assigned = assigned
        self.m = m
        self.within: dict[FeatureMap, _Within] = {}
        self.inside = defaultdict[FeatureMap, list[FeatureMap]](list)  # the reverse of that
        self.dropped: set[Operation] = set()
        self.users = defaultdict[FeatureMap, list[AssignedOp]](list)
        self.writers = defaultdict[FeatureMap, list[Operation]](list)
        self._reshaped: dict[FeatureMap, FeatureMap] = {}  # the map that each is a reshape of
        for part in assigned:
            operation = part.operation
            for feature_map in operation.maps:
                self.users[feature_map].append(part)
            if not isinstance(operation, Store):
                self.writers[operation.target].append(operation)

    def merge(self, store: Store, load: Load) -> None:
        """Both ends of a reshape have the same words, if those are all full."""
        source = store.source
        target = load.target
        if source.channels % self.m == target.channels % self.m == 0:
            words = source.words(self.m)
            if self._take(_Move((store, load), target, _Within(source, 0, words, words))):
                self._reshaped[target] = self._reshaped.get(source, source)

    def take_first(self, moves: Sequence[_Move]) -> None:
        for move in moves:
            # A reshape goes along with the map that it is a reshape of.
            if self._take(move._replace(inner=self._reshaped.get(move.inner, move.inner))):
                return

    def _take(self, move: _Move) -> bool:
        if move.inner in self.within or self._root(move.within.outer) is move.inner:
            return False
        self.within[move.inner] = move.within
        self.inside[move.within.outer].append(move.inner)
        self.dropped.update(move.operations)
        if self._is_sound(self._root(move.inner)):
            return True
        del self.within[move.inner]
        self.inside[move.within.outer].pop()
        self.dropped.difference_update(move.operations)
        return False

    def _root(self, feature_map: FeatureMap) -> FeatureMap:
        while feature_map in self.within:
            feature_map = self.within[feature_map].outer
        return feature_map

    def _view(self, feature_map: FeatureMap) -> View | None:
        view: View | None = feature_map.in_root(self.m)
        while view and view.whole in self.within:
            view = self.within[view.whole].view(view, feature_map, self.m)
        return view

    def _is_sound(self, root: FeatureMap) -> bool:
        """Whether the operations that are left can all use the maps within that one."""
        owners: set[Owner] = set()
        is_loaded = False
        family = [root]
        for feature_map in family:
            family += self.inside[feature_map]
            for operation, owner in self.users[feature_map]:
                if operation in self.dropped:
                    continue
                view = self._view(feature_map)
                if view is None:
                    return False
                # Several sources share one set of steps.
                is_beside_others = len(operation.sources) > 1 and feature_map in operation.sources
                if is_beside_others and view.step != feature_map.groups(self.m):
                    return False
                owners.add(owner)
                is_loaded |= isinstance(operation, Load)
        # The input port reaches only its own engine's buffer. A map may cross the start of only one stage.
        return len(owners) == 1 if is_loaded else len({owner.stage for owner in owners}) == 1

    def rewritten(self) -> list[AssignedOp]:
        views = {inner: replace(inner, view=self._view(inner)) for inner in self.within}
        kept = (part for part in self.assigned if part.operation not in self.dropped)
        return [AssignedOp(_on_views(operation, views), owner) for operation, owner in kept]


def _on_views(operation: Operation, views: dict[FeatureMap, FeatureMap]) -> Operation:
    if views.keys().isdisjoint(operation.maps):
        return operation
    first, *sources = (views.get(feature_map, feature_map) for feature_map in operation.maps)
    if isinstance(operation, Load):
        return replace(operation, target=first)
    if isinstance(operation, Store):
        return replace(operation, source=first)
    if operation.residual:
        operation = replace(operation, residual=replace(operation.residual, source=sources.pop()))
    return replace(operation, target=first, sources=tuple(sources))


def _only_moves(kernel: Kernel) -> bool:
    """Whether each result is one of its source's values, times a weight."""
    has_one_tap = kernel.window.size == (1, 1) and len(kernel.sources) == 1
    has_more_stages = kernel.residual or kernel.lookup is not None or kernel.pooled or kernel.scatter
    if not has_one_tap or has_more_stages or kernel.zero_point or kernel.clamp != (-128, 127):
        return False
    scales = kernel.scales
    one = unscaled()
    return bool(((scales.bias == 0) & (scales.m == one.m) & (scales.e == one.e)).all())


def _moves_of(kernel: Kernel, writers: Sequence[Operation], m: int) -> list[_Move]:
    """The ways in which addressing could do its work. `writers` are all those of its target."""
    (source,) = kernel.sources
    target = kernel.target
    if kernel.mode is Mode.DENSE:
        first = _first_picked_channel(kernel)
        if first is None or first % m:
            return []
        return [_Move((kernel,), target, _Within(source, first // m, target.groups(m), source.groups(m)))]

    window = kernel.window
    rows, columns = kernel.area or map(range, kernel.size)
    is_copy = kernel.weights.shape == (1, 1, 1, 1) and kernel.weights.item() == 1
    source_rows = [row * window.stride[0] - window.padding[0] for row in (rows[0], rows[-1])]
    source_columns = [column * window.stride[1] - window.padding[1] for column in (columns[0], columns[-1])]
    height, width = kernel.source_size
    is_inside = min(source_rows + source_columns) >= 0 and source_rows[-1] < height and source_columns[-1] < width
    if not (is_copy and is_inside and source_columns[-1] - source_columns[0] == len(columns) - 1):
        return []

    groups = source.groups(m)
    run = len(columns) * groups
    source_step = window.stride[0] * width * groups if len(rows) > 1 else run
    pixels = len(rows) * len(columns)
    moves = []
    if pixels == source.pixels and source_step == run and _write_apart(writers):
        start = kernel.target_pixels.at(rows.start, columns.start) * groups
        moves.append(_Move((kernel,), source, _Within(target, start, run, kernel.size[1] * groups)))
    if pixels == target.pixels and len(writers) == 1 and source_step >= run:
        start = kernel.source_pixels.at(source_rows[0], source_columns[0]) * groups
        moves.append(_Move((kernel,), target, _Within(source, start, run, source_step)))
    return moves


def _write_apart(writers: Sequence[Operation]) -> bool:
    """Whether no pixel is written twice, so that their order does not matter. Together they write all."""
    pixels = 0
    for writer in writers:
        assert isinstance(writer, Kernel)
        rows, columns = writer.area or map(range, writer.size)
        pixels += len(rows) * len(columns)
    return pixels == writers[0].maps[0].pixels


def _first_picked_channel(kernel: Kernel) -> int | None:
    """If it takes consecutive channels of each pixel."""
    picks = kernel.weights[:, 0, 0]
    first = int(picks[0].argmax())
    outputs, inputs = picks.shape
    is_slice = first + outputs <= inputs and np.array_equal(picks, np.eye(outputs, inputs, first))
    return first if kernel.is_pointwise and is_slice and not kernel.area else None
