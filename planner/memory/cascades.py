"""Forms cascades round the large maps, so that those need neither be whole on chip nor go to off-chip memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from convloom.hw.config import EngineConfig
from convloom.planner.ir import FeatureMap, Kernel, Load, Operation, Store
from convloom.planner.mapping.assignment import AssignedOp
from convloom.planner.memory.cascade import Cascade
from convloom.planner.memory.cutting import (
    ever_shorter_stripes,
    feeding_edges,
    overlapping_edges,
    rolling_edges,
    whole_job,
)
from convloom.planner.memory.flow import Flow, Uses
from convloom.planner.memory.pinning import Pins
from convloom.planner.memory.stripes import lines_of_full_tiles

Edges = Mapping[Operation, Sequence[int]]  # between the stripes of a cascade's last operation, with both ends

_MOST_MEMBERS = 64
_MOST_WASTEFUL_MEMBERS = 6  # of a cascade whose stripes are single lines
_MOST_SHARE = 0.85  # of the map buffer, that a cascade takes for taller stripes
_STAYING_SHARE = 1 / 3  # of the map buffer; a map at a cascade's end is expected to stay on chip up to this size


class CascadeFormer:
    """A map is large if it has more words than the `threshold`, unless that is 0.

    Without off-chip memory, the buffers are sized to suit the cascades. With it, the cascades must fit the buffers.
    `chosen` has edges that were found by trial.
    """

    def __init__(
        self, assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig], threshold: int, pins: Pins, chosen: Edges
    ) -> None:
        self.assigned = assigned
        self.engines = engines
        self.threshold = threshold
        self.pins = pins
        self.chosen = chosen
        self.m = engines[0].shape.m
        self.uses = Uses.of(assigned)
        self.handed = handed_maps(assigned)

    def cascades(self) -> list[Cascade]:
        return [cascade for run in self._runs() for cascade in self._fitted(run)]

    def _is_large(self, home: FeatureMap) -> bool:
        return 0 < self.threshold < home.words(self.m)

    def _runs(self) -> Iterator[Sequence[AssignedOp]]:
        """Operations stay together where a large map or the input passes between them."""
        for segment in _segments(self.assigned, ends_in_ports=self.engines[0].off_chip):
            large_maps = _crossing_maps(segment, self._is_large)
            start = 0
            for index, (operation, _) in enumerate(segment[1:], 1):
                before = segment[index - 1].operation
                takes_the_input = isinstance(before, Load) and operation.sources == (before.target,)
                if not (takes_the_input or large_maps[index - 1]):
                    yield segment[start:index]
                    start = index
            yield segment[start:]

    def _fitted(self, run: Sequence[AssignedOp]) -> Iterator[Cascade]:
        """A run that is no cascade is broken where the least crosses, which costs least to keep whole or to spill."""
        if cascade := self._cascade(run):
            yield cascade
            return
        crossing = _crossing_words(run, self.m)
        cut = min(range(1, len(run)), key=lambda index: (crossing[index - 1], abs(2 * index - len(run))))
        yield from self._fitted(run[:cut])
        yield from self._fitted(run[cut:])

    def _cascade(self, run: Sequence[AssignedOp]) -> Cascade | None:
        if len(run) == 1:
            return self._cut(Flow(run, self.uses, self.m))
        if len(run) > _MOST_MEMBERS or not self.pins.can_hold_together(run):
            return None
        flow = Flow(run, self.uses, self.m)
        if not flow.is_self_contained:
            return None
        if not self.engines[0].off_chip:
            return self._cut(flow)
        depth = min(self.engines[owner.engine].maps.depth for _, owner in run)
        if any(self._is_large(kept.home) for kept in flow.by_map):
            return _with_tallest_stripes(flow, depth)
        if isinstance(run[-1].operation, Store):
            return None
        cascade = self._cut(flow)
        return cascade if _words(cascade, 0) <= depth else None

    def _cut(self, flow: Flow) -> Cascade:
        """Where the last operation's edges are `chosen`, the others get whole tiles, which may take more words."""
        rolling = []
        if any(map(self._is_large, flow.inner)):
            # An input that is not large stays whole, so that the port never waits.
            first = flow.members[0].operation
            loaded = first.target if isinstance(first, Load) else None
            rolling = [home for home in flow.inner if home is not loaded or self._is_large(home)]
        if chosen := self.chosen.get(flow.members[-1].operation):
            units = [
                lines_of_full_tiles(whole_job(flow, member, self.engines)) if isinstance(operation, Kernel) else 1
                for member, (operation, _) in enumerate(flow.members)
            ]
            return Cascade(flow, feeding_edges(flow, chosen, units=units), rolling)
        if rolling:
            last_edges = rolling_edges(flow, self.engines, self.threshold)
        else:
            last_edges = overlapping_edges(flow, self.engines, self.handed)
        return Cascade(flow, feeding_edges(flow, last_edges), rolling)


def handed_maps(assigned: Sequence[AssignedOp]) -> set[FeatureMap]:
    """Those that pass from one engine to another within a stage."""
    users = defaultdict[tuple[FeatureMap, int], set[int]](set)
    for operation, owner in assigned:
        if isinstance(operation, Kernel):
            for feature_map in operation.maps:
                users[feature_map.home, owner.stage].add(owner.engine)
    return {home for (home, _), engines in users.items() if len(engines) > 1}


def _segments(assigned: Sequence[AssignedOp], *, ends_in_ports: bool) -> Iterator[Sequence[AssignedOp]]:
    """The longest runs that could be cascades. Only the first operation of one may be a Load, and the last a Store."""
    start = 0
    for index, (operation, owner) in enumerate(assigned[1:], 1):
        before, owner_before = assigned[index - 1]
        can_lead = _has_stripes(before) or (isinstance(before, Load) and not before.looped)
        is_same_task = (owner.stage, owner.model) == (owner_before.stage, owner_before.model)
        is_output = isinstance(operation, Store) and not operation.looped and operation.source.pixels > 1
        can_follow = _has_stripes(operation) or (ends_in_ports and is_output and isinstance(before, Kernel))
        if not (can_lead and can_follow and is_same_task):
            yield assigned[start:index]
            start = index
    yield assigned[start:]


def _has_stripes(operation: Operation) -> bool:
    """Several sources share one set of addresses, which cannot go round several rolling buffers."""
    return isinstance(operation, Kernel) and len(operation.sources) == 1 and not operation.area


def _crossing_maps(run: Sequence[AssignedOp], counts: Callable[[FeatureMap], bool]) -> list[int]:
    """After each operation, how many maps it or one before uses that a later one reads."""
    first_use: dict[FeatureMap, int] = {}
    last_read: dict[FeatureMap, int] = {}
    for index, (operation, _) in enumerate(run):
        for feature_map in operation.maps:
            first_use.setdefault(feature_map.home, index)
        for feature_map in operation.reads:
            last_read[feature_map.home] = index
    changes = [0] * len(run)
    for home in filter(counts, last_read):
        changes[first_use[home]] += 1
        changes[last_read[home]] -= 1
    return list(accumulate(changes))


def _crossing_words(run: Sequence[AssignedOp], m: int) -> list[int]:
    """For a break after each operation, the words that would be spilled before it and fetched after it."""
    written = defaultdict[FeatureMap, dict[FeatureMap, int]](dict)  # by home, each map with its first writer
    last_read: dict[FeatureMap, int] = {}
    spans = []
    for index, (operation, _) in enumerate(run):
        for source in operation.reads:
            for target, writer in written[source.home].items():
                spans.append((writer, index, min(source.words(m), target.words(m))))
                last_read[target] = index
        if isinstance(operation, Kernel | Load):
            written[operation.target.home].setdefault(operation.target, index)
    spans += [(written[target.home][target], index, target.words(m)) for target, index in last_read.items()]
    changes = [0] * len(run)
    for start, stop, words in spans:
        changes[start] += words
        changes[stop] -= words
    return list(accumulate(changes))


def _with_tallest_stripes(flow: Flow, depth: int) -> Cascade | None:
    """That leave space for the small maps at its ends to be whole. Failing that, they are the tallest that fit."""
    fitting = None
    memo = next(kernel.memo for kernel, _ in flow.members if isinstance(kernel, Kernel))
    for tallest in ever_shorter_stripes(flow, depth):
        # Tiles of one line waste more than a map's trip to the memory, and all the more in a long cascade.
        if min(tallest) == 1 and (fitting or len(flow.members) > _MOST_WASTEFUL_MEMBERS):
            break
        if _least_words(flow, tallest) > depth:
            continue
        # A search forms the same cascades for many Designs.
        key = (Cascade, *flow.members, *flow.inner, flow.m, *tallest)
        if key not in memo:
            last_edges = [*range(0, flow.line_counts[-1], tallest[-1]), flow.line_counts[-1]]
            memo[key] = Cascade(flow, feeding_edges(flow, last_edges, tallest), flow.inner)
        cascade: Cascade = memo[key]
        if _words(cascade, int(_STAYING_SHARE * depth)) <= _MOST_SHARE * depth:
            return cascade
        if not fitting and _words(cascade, 0) <= depth:
            fitting = cascade
    return fitting


def _least_words(flow: Flow, tallest: Sequence[int]) -> int:
    """A quick bound, by what one stripe of each map's first reader takes."""
    lines = list(tallest)
    words = 0
    for kept in reversed(flow.by_map):
        reads = flow.readers(kept)
        if not reads:
            continue
        advance = lines[reads[0].member] * reads[0].line_words
        words += min(kept.words(flow.m), advance + (reads[0].reach.extent - reads[0].reach.step - 1) * reads[0].step)
        for write in flow.writers(kept):
            lines[write.member] = min(lines[write.member], max(1, advance // write.line_words))
    return words


def _words(cascade: Cascade, staying_words: int) -> int:
    """Of the map buffer, if the maps at its ends stay on chip up to that size."""
    flow = cascade.flow
    words = sum(map(cascade.inner_words, flow.inner))
    staying = set()
    for kept, rolling_words in cascade.rolling_words.items():
        if kept in flow.inner:
            continue
        if kept.home.words(flow.m) <= staying_words:
            staying.add(kept.home)
        else:
            words += rolling_words
    return words + sum(home.words(flow.m) for home in staying)
