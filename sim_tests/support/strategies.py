"""Random ways to share models between the engines of a Design, and the paths that those take."""

from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from convloom.hw.table import Kind
from convloom.model.errors import ConvloomError
from convloom.model.tflite.reader import read_tflite
from convloom.planner.ir import Kernel, Load
from convloom.planner.lowering.lower import lower
from convloom.planner.mapping.assignment import Strategy, fingerprint, layers_of, stages_of
from convloom.planner.pipeline import Compiled
from convloom.planner.scheduler import follow
from convloom.planning import CompiledModel, Plan
from convloom.sources import open_models
from support.networks.random_networks import Recipe, Tall, random_network


def scattered(design, graph, rng):
    """The Design with a strategy that sends each layer to a random engine, in stages that begin at random.

    Half of the time, all but the smallest maps get rolling buffers.
    """
    models, count = (lower(graph, design.scale_bits),), len(design.engines)
    engines, wishes = rng.integers(count, size=(2, len(layers_of(*models))))
    strategy = Strategy(fingerprint(models), tuple(engines.tolist()), stages_of(models, np.sort(wishes)))
    return replace(design, strategies=(replace(strategy, rolling_threshold=int(rng.choice([0, 24])), fuse_adds=True),))


def random_strategy(rng, models, count):
    """On `count` engines, or on all but one."""
    sizes = [len(layers_of(model)) for model in models]
    engines = rng.choice(rng.permutation(count)[: count - (rng.random() < 0.2)], sum(sizes))
    if rng.random() < 0.5:  # in longer runs
        engines = engines[np.arange(len(engines)) // 3]
    wishes = np.concatenate([np.sort(rng.integers(0, count, size)) for size in sizes]) * (rng.random() < 0.7)
    room = int(rng.choice([0, 32, 128]))
    return Strategy(
        fingerprint(models),
        tuple(engines.tolist()),
        stages_of(models, wishes.tolist()),
        room,
        fuse_adds=rng.random() < 0.7,
    )


def all_on(number, models):
    """One stage, with every layer on that engine."""
    count = sum(len(layers_of(model)) for model in models)
    return Strategy(fingerprint(models), (number,) * count, (0,) * count, fuse_adds=True)


def plan_by(design, files, choose, *, tune=False):
    """Interleaves the models, by the strategy that `choose` makes for them."""
    origins = open_models([read_tflite(file, "test") for file in files], None)
    models = tuple(lower(origin.graph, design.scale_bits) for origin in origins)
    compiled = Compiled(design, follow(models, design, choose(models), tune=tune))
    return Plan(design, tuple(CompiledModel(compiled, *pair) for pair in enumerate(origins)))


def random_plan(rng, design, count=1, *, tune=False):
    """That many networks which fit the Design together, and their plan by a random strategy."""
    files = [random_network(rng, kind=Tall if rng.random() < 0.4 else Recipe) for _ in range(count)]
    try:
        choose = partial(random_strategy, rng, count=len(design.engines))
        return files, plan_by(design, files, choose, tune=tune)
    except ConvloomError as error:
        if "exceeds this Design's limits" not in str(error):
            raise
        return random_plan(rng, design, count, tune=tune)


def paths(schedule):
    """What the schedule of one model does."""
    yield f"{schedule.stages} stages"
    if not all(schedule.rows):
        yield "idle engine"
    steps = {row.operation.name: row.owner for rows in schedule.rows for row in rows if _computes(row)}
    owners = {part: owner for name, owner in steps.items() for part in name.split(" + ")}
    layers = [layer[-1] for layer in layers_of(*schedule.models)]
    owners |= {layer.name: owners[layer.name.split(" + ")[0]] for layer in layers}
    if any(_computes(row) and row.operation.residual for rows in schedule.rows for row in rows):
        yield "fused add"
    runs = [number for number, _ in groupby(owners[layer.name].engine for layer in layers)]
    if len(runs) > len(set(runs)):
        yield "group with a gap"
    m = schedule.engines[0].shape.m
    rolling = {kept for kept, words, _ in schedule.layout.spaces if len(words) < kept.words(m)}
    writers = {layer.target: owners[layer.name] for layer in layers}
    loads = {item.target: item for item in schedule.models[0].fused if isinstance(item, Load)}
    for layer in layers:
        owner, skip = owners[layer.name], len(set(layer.sources)) > 1
        for source in layer.sources:
            if source in loads and owner.engine:
                yield "reshape for another engine" if loads[source].looped else "input for another engine"
            if source in writers and writers[source].engine != owner.engine:
                yield "skip across engines" if skip else "map across engines"
                if source in rolling:
                    yield "rolling buffer across engines"
            if source in writers and writers[source].stage != owner.stage and skip:
                yield "skip across stages"
    if any(len(space.engines) > 1 for space in schedule.layout.spaces):
        yield "map in several buffers"
    for item in rolling:
        yield ("rolling buffer of one group" if item.groups(m) == 1 else "rolling buffer of several groups")
    if any(rows and rows[0].kind is Kind.MOVE for rows in schedule.rows):
        yield "table that opens with a MOVE"
    if any(row.ends_page for rows in schedule.rows[1:] for row in rows):
        yield "pages on another engine"


def _computes(row):
    return isinstance(row.operation, Kernel)
