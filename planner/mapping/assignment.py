"""Gives each operation its engine, and its stage: the round of a task in which it runs."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from convloom.hw.config import Shape
from convloom.planner.ir import FeatureMap, Kernel, Load, Operation, Store, copy
from convloom.planner.lowering.lower import Lowered
from convloom.planner.mapping.ports import pack_first_layer

Models = tuple[Lowered, ...]  # of one Program
KernelGroup = tuple[Kernel, ...]  # of one layer; they stay together on one engine


@dataclass(frozen=True)
class Strategy:
    """How the models of a Program run on the engines of a Design."""

    fingerprint: int  # of the models
    engines: tuple[int, ...]  # for each layer
    stages: tuple[int, ...]  # for each layer
    rolling_threshold: int = 0  # on chip, maps of more words than this get a rolling buffer, if it is not 0
    fuse_adds: bool = False  # ADDs go into the kernel before them, where the engine has tables for that

    @classmethod
    def on_one_engine(cls, models: Models) -> "Strategy":
        zeros = (0,) * len(layers_of(*models))
        return cls(fingerprint(models), zeros, zeros)


class Owner(NamedTuple):
    engine: int
    stage: int
    model: int


class AssignedOp(NamedTuple):
    operation: Operation
    owner: Owner


def layers_of(*models: Lowered) -> list[KernelGroup]:
    return [layer for model in models for layer in model.layers]


def layer_ranges(models: Models) -> list[range]:
    """Which of `layers_of(*models)` are each model's."""
    edges = accumulate((len(model.layers) for model in models), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def name_of(models: Models) -> str:
    return " with ".join(model.graph.name for model in models)


def fingerprint(models: Models) -> int:
    """The same for all retrainings of these models. Stored Designs hold it, so its formula must not change."""
    last_kernels = (layer[-1] for layer in layers_of(*models))
    sizes = [[(kernel.target.pixels, kernel.target.channels, kernel.macs)] for kernel in last_kernels]
    return zlib.crc32(repr([sizes, [_lifetimes(model) for model in models]]).encode())


def _positions(model: Lowered) -> Iterator[tuple[Operation, int]]:
    """Each operation, with the index of its layer. A reshape goes with the layer after it.

    Inputs come before all the layers, at −1, and outputs after them.
    """
    position = 0
    for operation in model.fused:
        if isinstance(operation, Kernel):
            yield operation, position
            if operation is model.layers[position][-1]:
                position += 1
        elif operation.looped:
            yield operation, position
        elif isinstance(operation, Load):
            yield operation, -1
        else:
            yield operation, len(model.layers)


def _lifetimes(model: Lowered) -> list[tuple[int, int]]:
    """The first and last layer of each map that outlives one."""
    users: dict[FeatureMap, list[int]] = {}
    for operation, position in _positions(model):
        for feature_map in operation.maps:
            users.setdefault(feature_map, []).append(position)
    lifetimes = {(min(positions), max(positions)) for positions in users.values()}
    return sorted((first, last) for first, last in lifetimes if first < last)


def stages_of(models: Models, wishes: Sequence[int]) -> tuple[int, ...]:
    """Each layer's stage. Stages begin as near to the wished ones as they can."""
    starts = [
        _stage_starts(model, wishes[layers.start : layers.stop])
        for model, layers in zip(models, layer_ranges(models), strict=True)
    ]
    # All models get as many stages, or one model's results would overtake another's.
    common = min(map(len, starts))
    stages = []
    for model, its_starts in zip(models, starts, strict=True):
        for layer in range(len(model.layers)):
            stages.append(sum(start <= layer for start in its_starts[:common]))
    return tuple(stages)


def _stage_starts(model: Lowered, wishes: Sequence[int]) -> list[int]:
    """The first layer of each stage but the first.

    A map is overwritten a round later, so it may cross the start of one stage, and never of two.
    """
    lifetimes = _lifetimes(model)
    starts: list[int] = []
    for wish in (np.flatnonzero(np.diff(wishes)) + 1).tolist():
        earliest = 1
        if starts:
            crossing = (last for first, last in lifetimes if first < starts[-1])
            earliest = max([starts[-1], *crossing]) + 1
        start = max(wish, earliest)
        if start < len(model.layers):
            starts.append(start)
    return starts


def assign(
    models: Models, shapes: Sequence[Shape], strategy: Strategy, port_words: int | None = None
) -> list[AssignedOp]:
    """In an order that is right for one round: a stage takes its maps before the stage before it fills them again.

    Off chip, `port_words` is what a chunk of the input may take.
    """
    assigned: list[AssignedOp] = []
    for number, layers in enumerate(layer_ranges(models)):
        parts = list(_assign_model(models[number], number, layers, shapes, strategy))
        packed = pack_first_layer(tuple(part.operation for part in parts), shapes[0], port_words)
        parts = [AssignedOp(operation, part.owner) for operation, part in zip(packed, parts, strict=True)]
        assigned += _with_copies(parts)
    return sorted(assigned, key=lambda part: -part.owner.stage)


def _assign_model(
    model: Lowered, number: int, layers: range, shapes: Sequence[Shape], strategy: Strategy
) -> Iterator[AssignedOp]:
    last_stage = max(strategy.stages, default=0)
    for operation, position in _positions(model):
        if position < 0:
            stage = 0
        elif position < len(layers):
            stage = strategy.stages[layers[position]]
        else:
            stage = last_stage
        # The ports are the first engine's.
        engine = strategy.engines[layers[position]] if isinstance(operation, Kernel) else 0
        for part in _unfused(model, operation, shapes[engine]):
            yield AssignedOp(part, Owner(engine, stage, number))


def _unfused(model: Lowered, operation: Operation, shape: Shape) -> Sequence[Operation]:
    """An array of odd width cannot pool as it writes, so there the pool becomes a kernel of its own again."""
    if not (isinstance(operation, Kernel) and operation.pooled and shape.x % 2):
        return [operation]
    (pool,) = (
        index
        for index, unfused in enumerate(model.operations)
        if not isinstance(unfused, Store) and unfused.target is operation.target
    )
    return model.operations[pool - 1 : pool + 1]


def _with_copies(assigned: list[AssignedOp]) -> Iterator[AssignedOp]:
    """The input port reaches only the first engine's map buffer, so that engine copies what the others need."""
    read_by_others = {source for operation, owner in assigned if owner.engine for source in operation.sources}
    copies: dict[FeatureMap, FeatureMap] = {}
    for operation, owner in assigned:
        if isinstance(operation, Kernel) and owner.engine and not copies.keys().isdisjoint(operation.sources):
            operation = replace(operation, sources=tuple(copies.get(source, source) for source in operation.sources))
        yield AssignedOp(operation, owner)
        if isinstance(operation, Load) and operation.target in read_by_others:
            copies[operation.target] = replace(operation.target)
            copying = copy(operation.name, operation.target, copies[operation.target])
            yield AssignedOp(replace(copying, layer=operation.layer), owner)
