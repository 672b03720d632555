"""Compares every word that the simulated hardware wrote with the numpy model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convloom.hosting import HostedModel
from convloom.model.graph import Tensor
from convloom.planner.ir import FeatureMap, Kernel, Load
from convloom.planner.mapping.operands import written_words
from convloom.planner.mapping.ports import Packing
from convloom.planner.mapping.schedule import Row, Schedule
from convloom.planner.mapping.tiles import Tiled

RowWrites = tuple[Row, NDArray[np.void]]  # a row of the layer table, and its part of the trace


@dataclass(frozen=True)
class Mismatch:
    """The values of one layer that differ, and the first of them."""

    layer: str
    count: int
    sample: int
    element: tuple[int, ...]
    hardware: int | None  # None if it was never written
    expected: int

    def __str__(self) -> str:
        got = "wrote nothing" if self.hardware is None else f"gives {self.hardware}"
        return (
            f"layer {self.layer}, element {list(self.element)} of sample {self.sample}: "
            f"the hardware {got}, and the model gives {self.expected}"
        )


def compare(layer: str, hardware: NDArray[np.int8], expected: NDArray[np.int8], first_sample: int) -> list[Mismatch]:
    """One Mismatch, or none. `hardware` may be a masked array, whose masked values were never written."""
    unwritten = np.ma.getmaskarray(hardware)
    values = np.ma.getdata(hardware)
    wrong = np.argwhere(unwritten | (values != expected))
    if not len(wrong):
        return []
    index = tuple(wrong[0].tolist())
    mismatch = Mismatch(
        layer=layer,
        count=len(wrong),
        sample=first_sample + index[0],
        element=index[1:],
        hardware=None if unwritten[index] else int(values[index]),
        expected=int(expected[index]),
    )
    return [mismatch]


def check_results(
    model: HostedModel, beats: NDArray[np.uint32], tensors: dict[Tensor, NDArray[np.int8]], first_sample: int
) -> Iterator[Mismatch]:
    """Compares the answers before the host's steps, since softmax hides errors in all but the largest values."""
    results = model.lowered.results
    for tensor, values in zip(results, model.decode(beats), strict=True):
        name = f"output {tensor.name}" if len(results) > 1 else "output"
        yield from compare(name, values, tensors[tensor], first_sample)


def writes_by_row(schedule: Schedule, model: int, trace: NDArray[np.void]) -> Iterator[RowWrites]:
    """Each of the model's rows that writes to a map, and those writes."""
    for engine, rows in enumerate(schedule.rows):
        of_engine = np.flatnonzero(trace["engine"] == engine)
        order = of_engine[np.argsort(trace["row"][of_engine], kind="stable")]  # by row, and then by time
        edges = np.searchsorted(trace["row"][order], np.arange(len(rows) + 1))
        for index, row in enumerate(rows):
            if row.owner.model == model and isinstance(row.operation, Load | Kernel):
                yield row, trace[order[edges[index] : edges[index + 1]]]


def check_trace(
    schedule: Schedule, model: int, trace: NDArray[np.void], tensors: dict[Tensor, NDArray[np.int8]], first_sample: int
) -> Iterator[Mismatch]:
    """The layers that differ, in the order of the model.

    A map that lowering added holds none of the model's tensors. A fault in it shows in the layer that it serves.
    """
    writers: dict[FeatureMap, list[RowWrites]] = {}  # by root
    # The maps that hold each tensor, each with the name of its first writer.
    maps_of: dict[Tensor | None, dict[FeatureMap, str]] = {}
    for row, writes in writes_by_row(schedule, model, trace):
        assert isinstance(row.operation, Load | Kernel)
        target = row.operation.target
        writers.setdefault(target.root, []).append((row, writes))
        for feature_map in (target, target.root):
            maps_of.setdefault(feature_map.tensor, {}).setdefault(feature_map, row.operation.name)

    m = schedule.engines[0].shape.m
    for tensor, expected in tensors.items():
        for feature_map, name in maps_of.get(tensor, {}).items():
            root, start, step, _ = feature_map.in_root(m)
            words = _written_words(root, writers[root], m, len(expected))
            its_words = start + step * np.arange(feature_map.pixels)[:, None] + np.arange(feature_map.groups(m))
            values = words[:, its_words].reshape(len(expected), feature_map.pixels, -1)[..., : feature_map.channels]
            yield from compare(name, values.reshape(expected.shape), expected, first_sample)


def _written_words(root: FeatureMap, writers: Sequence[RowWrites], m: int, samples: int) -> NDArray[np.int8]:
    """Replays the writes to a map. The result is samples × words × lanes, and masked where nothing was written."""
    words = np.ma.masked_all((samples, root.words(m), m), np.int8)
    for row, writes in writers:
        assert isinstance(row.job, Tiled | Packing)
        addresses, numbers = written_words(row.job, row.operands, m)
        number_at = np.full(1 + max(addresses.max(), writes["address"].max(initial=0)), -1)
        number_at[addresses] = numbers
        # A row writes equally often for each sample.
        sample_numbers = np.arange(len(writes)) * samples // max(1, len(writes))
        written = number_at[writes["address"]]
        inside = written >= 0
        words[sample_numbers[inside], written[inside]] = writes["word"][inside]
    return words
