"""Tells whether a Program for a Design of format 1 lacks some of a model's weights, and so is of another training.

It counts values, and knows nothing of where the compiler put them. So it never refuses the right model, and may miss a
small change. The numbers here are those of format 1, whatever today's hardware has.
"""

from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.model.graph import Graph, Weighted
from convloom.model.passes import prune
from convloom.planner.codegen.program import Program
from convloom.planner.design import RetiredDesign

_WEIGHTS = 1
_SCALES = 2
_RESIDUALS = 4
_MEMORY = 5
_END = 6
_SCALE_BITS = {31: 71, 8: 49}  # of one channel, by the bits of Scale_M


def lacks_weights(program: Program, design: RetiredDesign, graph: Graph) -> bool:
    width = min(engine["shape"]["weight_bits"] for engine in design.engines)
    if design.memory_mhz and any(engine["shape"]["weight_bits"] > 8 for engine in design.engines):
        return False  # off chip nothing marks where a word begins, so only bytes can be counted
    spare = np.zeros(2**width, np.int64)
    for engine, words in zip(design.engines, _words_with_weights(program, design), strict=True):
        spare += _counts(_values(words, engine["shape"]["weight_bits"]), width)
    for layer in prune(graph).layers:
        if isinstance(layer, Weighted):
            spare -= _counts(layer.weights, width)
    return bool((spare[1:] < 0).any())  # zeros need not be stored


def _words_with_weights(program: Program, design: RetiredDesign) -> list[NDArray[np.uint32]]:
    """For each engine, a row for each word of its weight buffer, or for each block of off-chip memory."""
    wanted = _MEMORY if design.memory_mhz else _WEIGHTS
    sizes = [_beats_by_target(engine) for engine in design.engines]
    starts: list[list[int]] = [[] for _ in sizes]
    position = 1  # after the Design's id
    while True:
        target, engine = divmod(int(program.beats[position]) >> 26, 8)
        if target == _END:
            break
        if target == wanted:
            starts[engine].append(position + 1)
        position += 1 + sizes[engine].get(target, 1)
    return [
        program.beats[np.array(its_starts, int)[:, None] + np.arange(its_sizes[wanted])]
        for its_starts, its_sizes in zip(starts, sizes, strict=True)
    ]


def _beats_by_target(engine: dict[str, Any]) -> dict[int, int]:
    """The beats that follow a header, where that is more than one."""
    shape = engine["shape"]
    return {
        _WEIGHTS: ceil(shape["m"] * max(shape["c"], 2) * shape["weight_bits"] / 32),
        _SCALES: ceil(shape["q"] * _SCALE_BITS[engine["scale_bits"]] / 32),
        _RESIDUALS: 2,
        _MEMORY: 64,
    }


def _values(words: NDArray[np.uint32], width: int) -> NDArray[Any]:
    """Cuts each word into values of that many bits."""
    in_bytes = words.view(np.uint8)
    if width == 8:
        return in_bytes
    bits = np.unpackbits(in_bytes, axis=1, bitorder="little")
    whole_values = bits[:, : bits.shape[1] // width * width]
    return whole_values.reshape(-1, width) @ (1 << np.arange(width))


def _counts(values: NDArray[Any], width: int) -> NDArray[np.int64]:
    """How often each pattern of the lowest `width` bits occurs."""
    return np.bincount(values.ravel().astype(np.int32) % 2**width, minlength=2**width)
