"""Compares every word that the simulated hardware wrote with the numpy model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convloom.hosting import HostedModel
from convloom.model.graph import Tensor
from convloom.planner.ir import FeatureMap, Kernel, Load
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
    writers: dict[FeatureMap, list[RowWrites]] = {}
    for row, writes in writes_by_row(schedule, model, trace):
        writers.setdefault(row.operation.maps[0].root, []).append((row, writes))
    maps_of: dict[Tensor | None, list[FeatureMap]] = {}
    for feature_map in writers:
        maps_of.setdefault(feature_map.tensor, []).append(feature_map)

    for tensor, expected in tensors.items():
        for feature_map in maps_of.get(tensor, []):
            values = _written_values(schedule, feature_map, writers[feature_map], len(expected))
            first_row, _ = writers[feature_map][0]
            yield from compare(first_row.operation.name, values.reshape(expected.shape), expected, first_sample)


def _written_values(
    schedule: Schedule, feature_map: FeatureMap, writers: Sequence[RowWrites], samples: int
) -> NDArray[np.int8]:
    """Replays the writes to a map. The values are samples × pixels × channels, and masked where none was written."""
    m = schedule.engines[0].shape.m
    words = np.ma.masked_all((samples, feature_map.words(m), m), np.int8)
    for row, writes in writers:
        # A row writes equally often for each sample.
        sample_numbers = np.arange(len(writes)) * samples // max(1, len(writes))
        offsets = _offsets(schedule, row, writes["address"].astype(np.int64))
        inside = offsets >= 0
        words[sample_numbers[inside], offsets[inside]] = writes["word"][inside]

    by_group = words.reshape(samples, -1, feature_map.pixels, m)[..., : feature_map.lanes(m)]
    by_pixel = by_group.transpose(0, 2, 1, 3).reshape(samples, feature_map.pixels, -1)
    return by_pixel[..., : feature_map.channels]


def _offsets(schedule: Schedule, row: Row, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
    """Which words of the whole map a row wrote at these addresses; −1 for those outside it."""
    target = row.operation.maps[0]
    words = addresses - schedule.layout.addresses[target]
    if kept_pixels := schedule.layout.rolling.get(target):
        # A rolling buffer's addresses wrap around in each group. The row's first pixel tells which lap it is on.
        job = row.job
        assert isinstance(job, Tiled | Packing)
        walk = job.drain if isinstance(job, Tiled) else job.walk
        first_pixel = walk.values["address"]["start"]
        groups = words // kept_pixels
        pixels = first_pixel + (words - first_pixel) % kept_pixels
        words = groups * target.pixels + pixels
    offsets = target.offsets(schedule.engines[0].shape.m)
    inside = (words >= 0) & (words < len(offsets))
    return np.where(inside, offsets.take(words, mode="clip"), -1)
