"""Chooses the edges between the stripes of a cascade's operations."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from math import ceil

import numpy as np

from convloom.hw.config import ROWS, EngineConfig
from convloom.planner.ir import FeatureMap, Kernel, Load
from convloom.planner.mapping.ports import Packing
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.memory.flow import Flow
from convloom.planner.memory.stripes import lines_of_full_tiles, whole_stripe

_STRIPE_CYCLES = 150  # a stripe must be worth several times the filling of the pipeline
_MOST_INPUT_STRIPES = 6  # of a layer that runs while its input still comes
MOST_STRIPES = 8  # of a map that another engine takes
_LEAST_ROLLING_STRIPES = 6  # of a map in a rolling buffer
_STRIPE_SHARES = (1 / 8, 1 / 16, 1 / 32, 1 / 64)  # of the map buffer, by which a stripe moves on at most
_STRIPES_HELD = 2.6  # by a rolling buffer: one to write, one to read, and the rows that windows share


def handed_stripes(cycles: float) -> int:
    """Into how many stripes to cut a layer of that many cycles, if another engine takes its result.

    With three, two engines in turn never wait for a window's last row. More shorten the wait for the first.
    """
    worthwhile = max(3, (cycles / _STRIPE_CYCLES) ** 0.5 - 0.5)
    return int(min(cycles // _STRIPE_CYCLES, worthwhile, MOST_STRIPES))


def whole_job(flow: Flow, member: int, engines: Sequence[EngineConfig]) -> Tiled:
    assigned = flow.members[member]
    return whole_stripe(assigned, flow.m).tiled(engines[assigned.owner.engine])


def overlapping_edges(flow: Flow, engines: Sequence[EngineConfig], handed: Collection[FeatureMap]) -> list[int]:
    """For its last operation, so that it overlaps the input port, or the engines that share the `handed` maps."""
    last = flow.members[-1].operation
    first = flow.members[0].operation
    hands_over = any(used.home in handed for used in last.maps)
    if not isinstance(last, Kernel) or last.area or not (hands_over or isinstance(first, Load)):
        return [0, flow.line_counts[-1]]
    whole = whole_job(flow, -1, engines)
    count = handed_stripes(whole.cycles) if hands_over else 1
    if not isinstance(first, Load):
        return _spread_edges(whole, flow.line_counts[-1], count)
    # Each stripe should take as long as the next one's input, so their sizes form a geometric series.
    loading = Packing(first, flow.m).cycles
    worthwhile = int((min(whole.cycles, loading) / _STRIPE_CYCLES) ** 0.5) + 1
    growth = min(4.0, max(0.6, whole.cycles / loading))
    return _spread_edges(whole, flow.line_counts[-1], max(count, min(_MOST_INPUT_STRIPES, worthwhile)), growth)


def rolling_edges(flow: Flow, engines: Sequence[EngineConfig], words: int) -> list[int]:
    """For its last operation, so that the largest inner map's rolling buffer has about that many words."""
    largest = max(home.words(flow.m) for home in flow.inner)
    count = max(_LEAST_ROLLING_STRIPES, ceil(_STRIPES_HELD * largest / words))
    return _spread_edges(whole_job(flow, -1, engines), flow.line_counts[-1], count)


def _spread_edges(whole: Tiled, lines: int, count: int, growth: float = 1.0) -> list[int]:
    """Each stripe is `growth` times the size of the one before, as nearly as full tiles allow."""
    if count < 2:
        return [0, lines]
    unit = lines_of_full_tiles(whole)
    *shares, total = accumulate((growth**stripe for stripe in range(count)), initial=0)
    return sorted({lines, *(min(lines, unit * round(lines * share / total / unit)) for share in shares)})


def ever_shorter_stripes(flow: Flow, depth: int) -> Iterator[list[int]]:
    """The most lines in each member's stripes, for a map buffer of that depth. Only the last try has single lines."""
    line_words = [max(access.line_words for access in accesses) for accesses in flow.accesses]

    def tallest(share: float, least: int) -> list[int]:
        # They are powers of two, so that one member's stripes divide another's.
        words = _power_of_two(int(share * depth))
        return [max(least, _power_of_two(words // size)) for size in line_words]

    for share in _STRIPE_SHARES:
        yield tallest(share, ROWS)
    yield tallest(_STRIPE_SHARES[-1], 1)


def _power_of_two(number: int) -> int:
    """The largest that is not above it, or 0."""
    return 1 << number.bit_length() >> 1


def feeding_edges(
    flow: Flow, last_edges: Sequence[int], tallest: Sequence[int] | None = None, units: Sequence[int] | None = None
) -> list[list[int]]:
    """For all its members. Each stripe makes just what its first reader's next stripe needs.

    That is rounded up to `units` of lines, and is cut again if it is taller than `tallest`.
    """
    edges: list[list[int]] = [[] for _ in flow.members]
    edges[-1] = list(last_edges)
    for member in reversed(range(len(flow.members) - 1)):
        total = flow.line_counts[member]
        write = flow.accesses[member][0]
        reader = next((read for read in flow.readers(write.kept) if read.member > member), None)
        if reader:
            _, read_stops = reader.words(np.array(edges[reader.member][:-1]))
            stops = write.lines_below(read_stops).tolist()
        else:  # it keeps in step with the last member
            stops = [ceil(total * edge / last_edges[-1]) for edge in last_edges]
        unit = units[member] if units else 1
        needed = sorted({0, total, *(min(total, unit * ceil(stop / unit)) for stop in stops)})
        # The first stripe is taller, by the rows that windows share. Uncut, that would add up along the cascade.
        height = tallest[member] if tallest else total
        edges[member] = [0, *(edge for start, stop in pairwise(needed) for edge in range(stop, start, -height)[::-1])]
    return edges
