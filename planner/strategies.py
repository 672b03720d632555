"""Proposes strategies: which engine runs each layer, and where the stages begin."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convloom.planner.design import Design
from convloom.planner.mapping.assignment import Models, Strategy, fingerprint, layer_ranges, layers_of, stages_of
from convloom.planner.mapping.sub_kernel import weight_words
from convloom.planner.timing.bounds import layer_cycles

_SHORTENINGS = (1, 2, 4)  # by which the stages after the first may be shorter than an even share


def stagings(
    models: Models, engines: Sequence[int], times: NDArray[np.float64], objective: str, most_stages: int
) -> list[Strategy]:
    """Ways to cut layers into stages, given each layer's engine and time. The last has one stage: the least latency."""
    wishes = []
    if objective == "throughput" and most_stages > 1 and all(model.layers for model in models):
        wishes = _pipelined_stages(models, engines, times, most_stages)
    wishes.append([0] * len(engines))
    distinct = dict.fromkeys(stages_of(models, wish) for wish in wishes)
    return [Strategy(fingerprint(models), tuple(engines), stages) for stages in distinct]


def _pipelined_stages(
    models: Models, engines: Sequence[int], times: NDArray[np.float64], most_stages: int
) -> list[list[int]]:
    """Stages begin where the engine changes or, if that is too often, share the time evenly.

    Each stage keeps its own maps, so the stages after the first may also be shorter, where maps are mostly smaller.
    """
    changes: list[int] = []  # of engine, before each layer
    progress = []  # the share of its model's time that has passed at each layer's middle
    for layers in layer_ranges(models):
        its_engines = [engines[layer] for layer in layers]
        changes += np.cumsum(np.diff(its_engines, prepend=its_engines[0]) != 0).tolist()
        its_times = times[layers]
        progress.append((its_times.cumsum() - its_times / 2) / its_times.sum())
    if 0 < max(changes) < most_stages:
        return [changes]
    remaining = 1 - np.concatenate(progress)
    stages_to_go = (np.ceil(remaining * most_stages * shortening) for shortening in _SHORTENINGS)
    return [np.maximum(0, most_stages - to_go).tolist() for to_go in stages_to_go]


def shifted(models: Models, strategy: Strategy, distance: int) -> Strategy:
    """With each stage beginning that many layers later."""
    wishes = []
    for layers in layer_ranges(models):
        for layer in layers:
            earlier = min(max(layer - distance, layers[0]), layers[-1])
            wishes.append(strategy.stages[earlier])
    return replace(strategy, stages=stages_of(models, wishes))


def moved(strategy: Strategy, layers: range, engine_count: int) -> Strategy:
    """With each of these layers on the next engine."""
    engines = [
        (engine + 1) % engine_count if layer in layers else engine for layer, engine in enumerate(strategy.engines)
    ]
    return replace(strategy, engines=tuple(engines))


def plausible_strategies(models: Models, design: Design) -> Iterator[Strategy]:
    """For a Design that was planned for other models."""
    layer_count = len(layers_of(*models))
    times = layer_cycles(models, [config.shape for config in design.engines])
    choices = [(engine,) * layer_count for engine in range(len(design.engines))]
    choices += [planned.engines for planned in design.strategies if len(planned.engines) == layer_count]
    if len(design.engines) > 1:
        choices.append(_greedy_engines(models, design, times, balanced=True))
        choices.append(_greedy_engines(models, design, times, balanced=False))
    for engines in dict.fromkeys(choices):
        chosen_times = times[np.arange(layer_count), np.array(engines, int)]
        yield from stagings(models, engines, chosen_times, design.objective, len(set(engines)))


def _greedy_engines(models: Models, design: Design, times: NDArray[np.float64], *, balanced: bool) -> tuple[int, ...]:
    """Each layer, the longest first, goes to the quickest engine that has room for its weights.

    If `balanced`, an engine's time includes that of the layers that it already has.
    """
    layers = layers_of(*models)
    engines = [0] * len(layers)
    loads = np.zeros(len(design.engines))
    free_words = np.array([config.weights.depth for config in design.engines])
    for index in np.argsort(-times.min(axis=1), kind="stable").tolist():
        kernels = layers[index]
        words = np.array([sum(weight_words(kernel, config.shape) for kernel in kernels) for config in design.engines])
        too_full = (words > free_words) & (design.memory is None)
        ends = loads + times[index] if balanced else times[index]
        engine = int(np.lexsort((ends, too_full))[0])
        engines[index] = engine
        loads[engine] += times[index, engine]
        free_words[engine] -= words[engine]
    return tuple(engines)
