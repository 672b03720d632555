"""How maps pass between consecutive operations that are to go stripe by stripe together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from convloom.model.arithmetic import Integers
from convloom.planner.ir import FeatureMap, Kernel, Load, Store
from convloom.planner.mapping.assignment import AssignedOp
from convloom.planner.memory.stripes import Reach, line_count, reaches


class Uses(NamedTuple):
    """Counts over all the operations of a Program."""

    of_homes: Counter[FeatureMap]
    writes: Counter[FeatureMap]

    @classmethod
    def of(cls, assigned: Sequence[AssignedOp]) -> "Uses":
        operations = [operation for operation, _ in assigned]
        writers = (operation for operation in operations if isinstance(operation, Kernel | Load))
        return cls(
            of_homes=Counter(used.home for operation in operations for used in operation.maps),
            writes=Counter(operation.target for operation in writers),
        )


@dataclass(frozen=True, eq=False)
class Access:
    """An operation's reads or writes of a map, in the words of the map that it is `kept` in."""

    member: int
    is_write: bool
    kept: FeatureMap
    reach: Reach
    start: int  # the word of the map's first pixel
    step: int
    groups: int

    def words(self, edges: Integers) -> tuple[Integers, Integers]:
        """Where those of each stripe between these edges start, and where they stop."""
        firsts, lasts = self.reach.pixels(edges)
        return self.start + firsts * self.step, self.start + lasts * self.step + self.groups

    def lines_below(self, words: Integers) -> Integers:
        """Of a writer: how many begin before each of these words."""
        pixels = -((self.start - words) // self.step)
        return np.maximum(0, -((self.reach.first - pixels) // self.reach.step))

    @property
    def line_words(self) -> int:
        return self.reach.step * self.step


class Flow:
    """Its operations are its `members`. A map that only they use is `inner`, with all the views of it."""

    def __init__(self, members: Sequence[AssignedOp], uses: Uses, m: int) -> None:
        self.members = members
        self.m = m
        self.uses = uses
        self.line_counts = [line_count(operation, m) for operation, _ in members]
        own_uses = Counter(used.home for operation, _ in members for used in operation.maps)
        self.inner = [home for home, count in own_uses.items() if count == uses.of_homes[home] and len(members) > 1]

    @cached_property
    def accesses(self) -> list[list[Access]]:
        """Of each member, with its write first."""
        accesses = []
        for member, (operation, _) in enumerate(self.members):
            writes = 0 if isinstance(operation, Store) else 1
            its_reaches = enumerate(reaches(operation, self.m))
            accesses.append([self._access(member, reach, is_write=index < writes) for index, reach in its_reaches])
        return accesses

    def _access(self, member: int, reach: Reach, *, is_write: bool) -> Access:
        feature_map = reach.feature_map
        groups = feature_map.groups(self.m)
        if feature_map.home not in self.inner:
            return Access(member, is_write, feature_map, reach, start=0, step=groups, groups=groups)
        home, start, step, _ = feature_map.in_home(self.m)
        return Access(member, is_write, home, reach, start, step, groups)

    @cached_property
    def by_map(self) -> dict[FeatureMap, list[Access]]:
        """In the order of the members."""
        by_map = defaultdict[FeatureMap, list[Access]](list)
        for accesses in self.accesses:
            for access in accesses:
                by_map[access.kept].append(access)
        return dict(by_map)

    def writers(self, kept: FeatureMap) -> list[Access]:
        return [access for access in self.by_map[kept] if access.is_write]

    def readers(self, kept: FeatureMap) -> list[Access]:
        return [access for access in self.by_map[kept] if not access.is_write]

    def engines_of(self, accesses: Sequence[Access]) -> set[int]:
        return {self.members[access.member].owner.engine for access in accesses}

    @property
    def is_self_contained(self) -> bool:
        """Whether each map that it hands on could go to off-chip memory stripe by stripe, and need not come back."""
        outer = [kept for kept in self.by_map if kept not in self.inner]
        written = [kept for kept in outer if self.writers(kept)]
        fetched_homes = {kept.home for kept in outer if kept not in written}
        return all(
            len(self.writers(kept)) == self.uses.writes[kept] and kept.home not in fetched_homes for kept in written
        )
