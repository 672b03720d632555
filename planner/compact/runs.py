"""Cuts a kernel into runs of the datapath. Each computes one group of channels, for pixels that lie evenly spaced.

The array multiplies by a byte. A wider weight is cut into signed digits, and takes a walk over the window for each.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convloom.hw.compact.config import DIGIT_BITS, LANES, PERIOD, TAPS, OnePixel, Opening
from convloom.hw.lib.address_generator import Walk
from convloom.model.arithmetic import Integers
from convloom.planner.codegen.constants import arrange_weights, in_groups
from convloom.planner.ir import FeatureMap, Grid, Kernel, Mode, Scales
from convloom.planner.mapping.ranges import chunks
from convloom.planner.mapping.tiles import Axis, Tiled

_DIGIT_BASE = 1 << DIGIT_BITS


@dataclass(frozen=True, eq=False, kw_only=True)
class DatapathRun:
    """One RUN command, and all that must be set for it."""

    walk: Walk  # its addresses count from `source`
    source: int
    target: int  # the address of the first result
    stride: int = 1  # from one result's address to the next
    weights: NDArray[np.int8]  # (steps, outputs, inputs); with `uniform` in `settings`, a step for each digit
    scales: Scales  # of each lane
    settings: Mapping[str, int] = field(default_factory=dict)  # the LAYER command's other fields
    lookup: NDArray[np.int8] | None = None  # the activation table
    opening: Opening = Opening.CLEAR  # what becomes of the sums that the run before left
    suspend: bool = False  # its sums stay in the array, and are not written
    reach: int = 0  # how far its coordinates range

    @property
    def pixels(self) -> int:
        return self.walk.counts["row"] * self.walk.counts["column"]

    @property
    def index_bits(self) -> int:
        """That its coordinates and loops need. The count of columns has an address's bits."""
        last_indices = [self.walk.counts[loop] - 1 for loop in ("row", *TAPS)]
        return max(self.reach, *last_indices).bit_length()


class _Coordinate(NamedTuple):
    """Follows a run along one axis of its source, to tell where the padding is."""

    steps: dict[str, int]  # what each loop adds to it
    limit: int  # it is in the padding from here on, and below 0
    reach: int  # how far it ranges


def digits_of(weights: Integers, least: int = 1) -> NDArray[np.int8]:
    """Signed digits on a new first axis, from the highest, and at least that many."""
    digits: list[NDArray[np.int8]] = []
    while weights.any() or len(digits) < least:
        digits.append(weights.astype(np.int8))
        weights = (weights - digits[-1]) // _DIGIT_BASE
    return np.stack(digits[::-1])


def least_digits(counts: Mapping[str, int]) -> int:
    """The digits that make a pixel last as long as the requantizer needs for the one before."""
    if counts["row"] * counts["column"] == 1:
        return 1
    return ceil(PERIOD / prod(counts[loop] for loop in TAPS))


def kernel_runs(job: Tiled, addresses: Mapping[FeatureMap, int], weight_depth: int) -> Iterator[DatapathRun]:
    """The runs that compute a kernel. A lone pixel whose weights exceed `weight_depth` steps is summed in parts."""
    kernel = job.kernel
    weights = _weights(kernel)
    tap_counts = {"input": weights.shape[1], "ky": job.y.taps, "kx": job.x.taps}
    is_uniform = weights.shape[1:4] == (1, 1, 1)  # all taps have the same weights
    if not is_uniform:
        weights = np.broadcast_to(weights, (len(weights), *tap_counts.values(), LANES, LANES))
    scales = _scales(kernel)
    address_steps = _address_steps(job, addresses)
    pixels = kernel.target_pixels
    settings = _settings(kernel) | {"uniform": is_uniform}

    for group in range(kernel.target.groups(LANES)):
        source = addresses[kernel.sources[0]]
        if kernel.mode is not Mode.DENSE:  # each group of results has its own group of the source
            # The channels that a pad adds have none, and may read any.
            source += min(group, kernel.sources[0].groups(LANES) - 1) * kernel.sources[0].pixels
        target = addresses[kernel.target] + group * kernel.target.pixels
        for rows, columns in _evenly_spaced(job.y.results, job.x.results, pixels):
            down = replace(job.y, results=rows)
            across = replace(job.x, results=columns)
            x = _coordinate(across, result_loop="column", tap_loop="kx")
            y = _coordinate(down, result_loop="row", tap_loop="ky")
            counts = {"row": len(rows), "column": len(columns), **tap_counts}
            digits = digits_of(weights[group % len(weights)], least_digits(counts))
            run = DatapathRun(
                walk=Walk(counts | {"digit": len(digits)}, {"address": address_steps, "x": x.steps, "y": y.steps}),
                source=source + kernel.source_pixels.at(down.start, across.start),
                target=target + pixels.at(rows[0], columns[0]),
                stride=pixels.column_step if len(columns) > 1 else pixels.row_step,
                weights=digits.reshape(-1, LANES, LANES),
                scales=scales[group % len(scales)],
                settings=settings | {"width": x.limit, "height": y.limit},
                lookup=kernel.lookup,
                reach=max(x.reach, y.reach),
            )
            if run.pixels == 1 and len(run.weights) > weight_depth:
                yield from _in_parts(run, digits, weight_depth)
            else:
                yield run


def _address_steps(job: Tiled, addresses: Mapping[FeatureMap, int]) -> dict[str, int]:
    """What each loop adds to the address that is read."""
    first_source, *other_sources = job.kernel.sources
    _, width = job.kernel.source_size
    steps = {
        "row": job.y.stride * width,
        "column": job.x.stride,
        "input": first_source.pixels if job.kernel.mode is Mode.DENSE else 0,
        "ky": job.y.dilation * width,
        "kx": job.x.dilation,
    }
    # With several sources, the taps are the same pixel of each.
    for loop, source in zip(("kx", "ky"), other_sources, strict=False):
        steps[loop] = addresses[source] - addresses[first_source]
    return steps


def _settings(kernel: Kernel) -> dict[str, int]:
    low, high = kernel.clamp
    settings = {
        "padding": kernel.padding,
        "zero_point": kernel.zero_point,
        "even": kernel.even,
        "low": low,
        "high": high,
    }
    if kernel.mode is Mode.MAX:  # only a Design with a max pool has this field
        settings["pool"] = 1
    return settings


def _weights(kernel: Kernel) -> Integers:
    """(groups, input groups, rows, columns, outputs, inputs). Axes of 1 broadcast; a depthwise step is a diagonal."""
    if kernel.mode is Mode.DENSE:
        return np.moveaxis(arrange_weights(kernel, OnePixel()).astype(np.int64), 3, 1)
    diagonals = np.moveaxis(_by_lane(kernel.whole_weights, kernel), 1, -1)  # (groups, rows, columns, lanes)
    return diagonals[:, None, ..., None] * np.eye(LANES, dtype=np.int64)


def _scales(kernel: Kernel) -> list[Scales]:
    """For each group of results, or one for them all."""
    biases = _by_lane(kernel.scales.bias, kernel)
    multipliers = _by_lane(kernel.scales.m, kernel)
    exponents = _by_lane(kernel.scales.e, kernel)
    return [Scales(bias, m, e) for bias, m, e in zip(biases, multipliers, exponents, strict=True)]


def _by_lane(values: NDArray[Any], kernel: Kernel) -> NDArray[Any]:
    """Splits the first axis, of channels or of 1, into groups and lanes."""
    if len(values) == 1:
        return values[None].repeat(LANES, axis=1)
    return in_groups(values, 0, LANES)


def _evenly_spaced(rows: range, columns: range, pixels: Grid) -> list[tuple[range, range]]:
    """Cuts an area into parts whose addresses have one stride. If it is narrower than its map, those are lines."""
    if len(columns) * pixels.column_step == pixels.row_step:
        return [(rows, columns)]
    if len(rows) <= len(columns):
        return [(row, columns) for row in chunks(rows, 1)]
    return [(rows, column) for column in chunks(columns, 1)]


def _coordinate(axis: Axis, *, result_loop: str, tap_loop: str) -> _Coordinate:
    stop = axis.start + axis.span(len(axis.results))
    if axis.start >= 0 and stop <= axis.source:  # it never leaves the map, and so can stay at 0
        return _Coordinate(steps={}, limit=1, reach=1)
    return _Coordinate(
        steps={"start": axis.start, result_loop: axis.stride, tap_loop: axis.dilation},
        limit=axis.source,
        reach=max(stop, axis.source - min(0, axis.start)),
    )


def _in_parts(whole: DatapathRun, digits: NDArray[np.int8], weight_depth: int) -> Iterator[DatapathRun]:
    """A run for each digit and box of taps. The sums stay in the array from the first to the last."""
    boxes = list(_boxes(digits.shape[1:4], weight_depth))
    last_part = (len(digits) - 1, len(boxes) - 1)
    for digit, box in product(range(len(digits)), range(len(boxes))):
        if box > 0:
            opening = Opening.KEEP
        elif digit > 0:
            opening = Opening.SHIFT
        else:
            opening = Opening.CLEAR
        yield replace(
            _on_taps(whole, dict(zip(TAPS, boxes[box], strict=True))),
            weights=digits[digit][np.ix_(*boxes[box])].reshape(-1, LANES, LANES),
            opening=opening,
            suspend=(digit, box) != last_part,
        )


def _on_taps(run: DatapathRun, taps: Mapping[str, range]) -> DatapathRun:
    """The run with its loops cut down to these taps, and to one digit."""

    def at_first_tap(steps: Mapping[str, int]) -> int:
        return steps.get("start", 0) + sum(steps.get(loop, 0) * taps[loop].start for loop in TAPS)

    counts = {**run.walk.counts, "digit": 1}
    for loop in TAPS:
        counts[loop] = len(taps[loop])
    values = dict(run.walk.values)
    for axis in ("x", "y"):
        values[axis] = {**values[axis], "start": at_first_tap(values[axis])}
    return replace(run, walk=Walk(counts, values), source=run.source + at_first_tap(values["address"]))


def _boxes(counts: Sequence[int], most_steps: int) -> Iterator[tuple[range, ...]]:
    """Cuts nested loops into parts of at most that many steps. Each part has a range for each loop."""
    outer_count, *inner_counts = counts
    inner_steps = prod(inner_counts)
    if inner_steps <= most_steps:
        whole_inner = [range(count) for count in inner_counts]
        for outer in chunks(range(outer_count), most_steps // inner_steps):
            yield (outer, *whole_inner)
    else:
        for outer in chunks(range(outer_count), 1):
            for inner in _boxes(inner_counts, most_steps):
                yield (outer, *inner)
