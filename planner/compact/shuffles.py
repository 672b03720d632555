"""Moves bytes between a stream's order and a map's words, with runs whose weights are 0 and 1.

The compact engine has no packer or unpacker: its ports move only whole beats.
"""

from collections.abc import Iterator, Sequence
from math import ceil, gcd

import numpy as np

from convloom.hw.compact.config import LANES, TAPS
from convloom.hw.lib.address_generator import Walk
from convloom.planner.compact.runs import DatapathRun, digits_of, least_digits
from convloom.planner.ir import FeatureMap, Grid, unscaled
from convloom.planner.mapping.operands import Region
from convloom.planner.mapping.ports import LINE, Packing

_SETTINGS = {"width": 1, "height": 1, "low": -128, "high": 127}  # nothing is padded or clamped


def region_of(feature_map: FeatureMap, pixels: Grid, address: int) -> Region:
    """In the compact engine's RAM, each group of a map has all its pixels together."""
    return Region(range(address, address + feature_map.words(LANES)), pixels, group_step=feature_map.pixels)


def in_stream_order(feature_map: FeatureMap) -> bool:
    """Whether its words are already the beats of a stream."""
    return feature_map.pixels == 1 or feature_map.channels == LANES


def as_stream(feature_map: FeatureMap) -> FeatureMap:
    """A map with a pixel for each beat of this one's stream."""
    beats = ceil(feature_map.pixels * feature_map.channels / LANES)
    return FeatureMap(feature_map.name, pixels=beats, channels=LANES)


def alignment_period(line_bytes: int) -> int:
    """The lines of that many bytes after which one begins a word again."""
    return LANES // gcd(line_bytes, LANES)


def packing_runs(job: Packing, source: int, target: int) -> Iterator[DatapathRun]:
    """From a stream at `source` to a map at `target`.

    Lines that are a period apart lie alike in the stream's words. So one run makes the same word of all of those.
    """
    packing = job.cut
    lines = job.walk.counts["line"]
    address_steps = region_of(job.load.target, LINE, 0).steps(job.target_words)
    line_step = address_steps["line"]
    word_step = address_steps["word"]
    period = alignment_period(packing.length)
    period_words = period * packing.length // LANES
    for word in range(packing.words):
        offsets_in_line = [word * packing.step - packing.before + lane for lane in range(LANES)]
        first_target = target + word * word_step
        targets = range(first_target, first_target + lines * line_step, line_step)  # of this word, in each line
        for line in range(min(period, lines)):
            line_start = LANES * source + line * packing.length
            picks = [line_start + offset if 0 <= offset < packing.length else None for offset in offsets_in_line]
            yield _gather(picks, period_words, targets[line::period], packing.padding)


def unpacking_runs(feature_map: FeatureMap, source: int, target: int) -> Iterator[DatapathRun]:
    """From a map at `source` to a stream at `target`. One run makes the same beat of each period of pixels."""
    stream = as_stream(feature_map)
    if in_stream_order(feature_map):
        feature_map = stream
    targets = range(target, target + stream.pixels)
    period = alignment_period(feature_map.channels)
    period_beats = period * feature_map.channels // LANES
    for beat in range(min(period_beats, len(targets))):
        pixels, channels = np.divmod(LANES * beat + np.arange(LANES), feature_map.channels)
        groups, lanes = np.divmod(channels, LANES)
        words = source + groups * feature_map.pixels + pixels
        picks = LANES * words + lanes
        yield _gather(picks.tolist(), period, targets[beat::period_beats])


def _gather(picks: Sequence[int | None], source_step: int, targets: range, padding: int = 0) -> DatapathRun:
    """A run that makes a word at each of `targets`, out of bytes from anywhere in the RAM.

    `picks` has the address of each lane's byte for the first word, or None for the padding. For each later word, they
    are `source_step` words further on.
    """
    words = sorted({pick // LANES for pick in picks if pick is not None})
    first_word = words[0] if words else 0
    # Each word after the first gets one of the three loops of taps, which steps to it. So any four words are in reach.
    loop_of_word = dict(zip(words[1:], TAPS, strict=False))
    steps = {loop: word - first_word for word, loop in loop_of_word.items()}
    tap_counts = {loop: 2 if loop in steps else 1 for loop in TAPS}

    weights = np.zeros((*tap_counts.values(), LANES, LANES), np.int64)
    for lane, pick in enumerate(picks):
        if pick is not None:
            word, source_lane = divmod(pick, LANES)
            tap = [1 if loop == loop_of_word.get(word) else 0 for loop in TAPS]
            weights[(*tap, lane, source_lane)] = 1

    counts = {"row": 1, "column": len(targets), **tap_counts}
    digits = digits_of(weights, least_digits(counts))
    return DatapathRun(
        walk=Walk(counts | {"digit": len(digits)}, {"address": {"column": source_step, **steps}}),
        source=first_word,
        target=targets.start,
        stride=targets.step,
        weights=digits.reshape(-1, LANES, LANES),
        scales=unscaled(bias=[padding if pick is None else 0 for pick in picks]),
        settings=_SETTINGS,
    )
