"""A cascade: consecutive operations that go stripe by stripe together, so that their maps need only a few rows."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from convloom.model.arithmetic import Integers
from convloom.planner.ir import FeatureMap, Load
from convloom.planner.memory.flow import Access, Flow
from convloom.planner.memory.stripes import Stripe


class Touch(NamedTuple):
    """An access by one stripe."""

    access: Access
    stop: int  # of its words
    oldest: int  # the first word of the map that this stripe or a later one uses
    finished: int  # all words before this one are written, once the stripe is over


class _Sweep(NamedTuple):
    """An access, with an entry for each of its stripes."""

    times: Integers  # its place in the cascade's order
    starts: Integers  # of its words, and after the last stripe's the end of the map
    stops: Integers


class Cascade:
    """Most have just one operation. `edges` lie between each one's stripes, and include both ends.

    The inner maps that are `rolling` get rolling buffers. So does any map that lies in off-chip memory.
    """

    def __init__(
        self, flow: Flow, edges: Sequence[Sequence[int]] | None = None, rolling: Collection[FeatureMap] = ()
    ) -> None:
        self.flow = flow
        self.members = flow.members
        self.edges = edges or [[0, lines] for lines in flow.line_counts]
        self.rolling = rolling

    @property
    def is_lone(self) -> bool:
        return len(self.members) == 1

    def stripes(self, member: int) -> list[Stripe]:
        return [Stripe(self.members[member], range(start, stop)) for start, stop in pairwise(self.edges[member])]

    @cached_property
    def _order(self) -> list[int]:
        """The member of each stripe. One comes just before the first that needs it, so that few rows are kept."""
        flow = self.flow
        needs = [list(self._needs(member)) for member in range(len(self.members))]
        counts = [len(edges) - 1 for edges in self.edges]
        done = [0] * len(counts)
        order = []

        def run_next(member: int) -> None:
            stripe = done[member]
            done[member] += 1
            for writer, needed in needs[member]:
                while done[writer] < needed[stripe]:
                    run_next(writer)
            order.append(member)

        # Those that no other member waits for keep in step with each other.
        awaited = {writer for its_needs in needs for writer, _ in its_needs}
        ends = [member for member in range(len(counts)) if member not in awaited]
        turns = [(edge / flow.line_counts[member], member) for member in ends for edge in self.edges[member][:-1]]
        for _, member in sorted(turns):
            run_next(member)
        for member in reversed(range(len(counts))):  # lines that nothing reads
            while done[member] < counts[member]:
                run_next(member)
        return order

    def _needs(self, member: int) -> Iterator[tuple[int, list[int]]]:
        """Each earlier member that writes what this one reads, with its stripes that each of this one's needs."""
        for read in (access for access in self.flow.accesses[member] if not access.is_write):
            _, stops = read.words(np.array(self.edges[member]))
            for write in self.flow.writers(read.kept):
                if write.member < member:
                    firsts = self.edges[write.member][:-1]
                    yield write.member, np.searchsorted(firsts, write.lines_below(stops)).tolist()

    @cached_property
    def _sweeps(self) -> dict[Access, _Sweep]:
        order = np.array(self._order)
        sweeps = {}
        for member, accesses in enumerate(self.flow.accesses):
            times = np.flatnonzero(order == member)
            for access in accesses:
                starts, stops = access.words(np.array(self.edges[member]))
                sweeps[access] = _Sweep(times, np.append(starts, access.kept.words(self.flow.m)), stops)
        return sweeps

    def _first_unused(self, accesses: Sequence[Access], times: Integers) -> Integers:
        """The first word that any of these has still to use, just before each of those times."""
        sweeps = (self._sweeps[access] for access in accesses)
        return np.min([sweep.starts[np.searchsorted(sweep.times, times)] for sweep in sweeps], axis=0)

    def steps(self) -> Iterator[tuple[Stripe, Sequence[Touch]]]:
        """The stripes in their order, each with what it writes and then what it reads."""
        flow = self.flow
        by_member = []
        for member, accesses in enumerate(flow.accesses):
            touches = []
            for access in accesses:
                times, _, stops = self._sweeps[access]
                oldest = self._first_unused(flow.by_map[access.kept], times)
                finished = self._first_unused(flow.writers(access.kept), times + 1) if access.is_write else oldest
                touches.append([Touch(access, *words) for words in np.transpose([stops, oldest, finished]).tolist()])
            by_member.append(zip(self.stripes(member), zip(*touches, strict=True), strict=True))
        return (next(by_member[member]) for member in self._order)

    @cached_property
    def rolling_words(self) -> dict[FeatureMap, int]:
        """That a rolling buffer for each map would take."""
        sizes = {}
        for kept, accesses in self.flow.by_map.items():
            times = np.concatenate([self._sweeps[access].times for access in accesses])
            stops = np.concatenate([self._sweeps[access].stops for access in accesses])
            words = int((stops - self._first_unused(accesses, times)).max())
            if self._is_shared_by_units(kept):
                newest = np.maximum.accumulate(stops[np.argsort(times, kind="stable")])
                words += int(np.diff(newest).max(initial=0))
            sizes[kept] = min(words, kept.words(self.flow.m))
        return sizes

    def _is_shared_by_units(self, kept: FeatureMap) -> bool:
        """If so, it needs space for one more stripe, which comes or goes while the array works on the others."""
        flow = self.flow
        is_loaded = any(isinstance(self.members[write.member].operation, Load) for write in flow.writers(kept))
        return kept not in flow.inner or is_loaded or len(flow.engines_of(flow.by_map[kept])) > 1

    def inner_words(self, home: FeatureMap) -> int:
        return self.rolling_words[home] if home in self.rolling else home.words(self.flow.m)
