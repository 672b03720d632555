"""Where each map lies: whole in a map buffer, in a rolling buffer there, or in off-chip memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.hw.table import Into
from convloom.model.errors import ConvloomError
from convloom.planner.ir import FeatureMap, Kernel, Load
from convloom.planner.mapping.assignment import AssignedOp
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.memory.allocator import Placement, largest_gap, pack, spare_maps
from convloom.planner.memory.cascade import Cascade
from convloom.planner.memory.cascades import CascadeFormer, Edges
from convloom.planner.memory.pinning import Pins
from convloom.planner.target.sdram import MemoryTiming

_SEVERAL = -1  # in place of an engine's number
_SCRATCH = 4  # a lone operation with a map off chip gets at least the map buffer over this, for that map's parts


def sub_kernel_words(config: EngineConfig) -> int:
    """What the smallest part of a map may take."""
    return config.maps.depth // _SCRATCH // 2


class Passage(NamedTuple):
    """The rolling buffer through which a cascade reads or writes a map that lies in off-chip memory."""

    feature_map: FeatureMap
    cascade: Cascade


Tenant = FeatureMap | Passage  # of the map buffers


@dataclass
class Tenancy:
    """What a tenant takes. It lies in the buffer of each engine that reads it."""

    words: int
    times: list[int] = field(default_factory=list)
    stages: set[int] = field(default_factory=set)
    engines: set[int] = field(default_factory=set)
    address: int = 0

    @property
    def span(self) -> range:
        return range(self.address, self.address + self.words)


class MemoryPlan:
    """Forms cascades, pins constants and places the maps. With off-chip memory, those that crowd a buffer go there.

    Without it, only the engines' shapes and reuse buffers count, and `map_words` says what the map buffers must hold.
    `CascadeFormer` and `Pins` explain the options.
    """

    def __init__(
        self,
        assigned: Sequence[AssignedOp],
        engines: Sequence[EngineConfig],
        rolling_threshold: int,
        streaming_share: float = 1,
        edges: Edges | None = None,
        memory: MemoryTiming | None = None,
    ) -> None:
        self.assigned = assigned
        self.engines = engines
        self.rolling_threshold = rolling_threshold
        self.streaming_share = streaming_share
        self.edges = edges or {}
        self.memory = memory
        self.m = engines[0].shape.m
        self.pins = Pins(assigned, engines, streaming_share, memory)
        self.cascades = CascadeFormer(assigned, engines, rolling_threshold, self.pins, self.edges).cascades()
        self._homes = self._home_tenancies()
        self._inner = {home for cascade in self.cascades for home in cascade.flow.inner}
        self.external: set[FeatureMap] = set()
        self.gaps: dict[Cascade, range] = {}  # free words of the map buffer, for the parts of external maps
        if engines[0].off_chip:
            self.external = {home for home, its in self._homes.items() if its.words > self._least_depth(its)}
        self._place()
        while engines[0].off_chip and (leaving := self._crowding()):
            self.external |= leaving
            self._place()

    def recut(self, edges: Edges) -> "MemoryPlan":
        """With other edges between some operations' stripes."""
        all_edges = {**self.edges, **edges}
        return MemoryPlan(
            self.assigned, self.engines, self.rolling_threshold, self.streaming_share, all_edges, self.memory
        )

    def kernels(self, engine: int) -> list[Kernel]:
        operations = (operation for operation, owner in self.assigned if owner.engine == engine)
        return [operation for operation in operations if isinstance(operation, Kernel)]

    def is_external(self, feature_map: FeatureMap) -> bool:
        return feature_map.home in self.external

    def _least_depth(self, tenancy: Tenancy) -> int:
        return min(self.engines[engine].maps.depth for engine in tenancy.engines)

    # Lives

    @cached_property
    def times(self) -> list[int]:
        """Of each cascade."""
        times = [0]
        for before, after in pairwise(self.cascades):
            is_new = not self._share_a_time(before.members[-1], after.members[0])
            times.append(times[-1] + 1 if is_new else times[-1])
        return times

    def _share_a_time(self, before: AssignedOp, after: AssignedOp) -> bool:
        """A reshape's halves do. On chip all of a layer does, so that an ADD takes the same as one kernel or as two."""
        if self.engines[0].off_chip:
            return isinstance(after.operation, Load) and after.operation.looped
        return (before.owner.model, before.operation.layer) == (after.owner.model, after.operation.layer)

    def _home_tenancies(self) -> dict[FeatureMap, Tenancy]:
        """If all were on chip."""
        homes: dict[FeatureMap, Tenancy] = {}
        for index, cascade in enumerate(self.cascades):
            for operation, owner in cascade.members:
                for feature_map in (*spare_maps(operation), *operation.maps):
                    home = feature_map.home
                    if home not in homes:
                        is_inner = home in cascade.flow.inner
                        homes[home] = Tenancy(cascade.inner_words(home) if is_inner else home.words(self.m))
                    homes[home].times.append(self.times[index])
                    homes[home].stages.add(owner.stage)
                held = operation.maps if isinstance(operation, Load) else operation.reads
                for feature_map in (*held, *spare_maps(operation)):
                    homes[feature_map.home].engines.add(owner.engine)
            if index + 1 < len(self.cascades):
                last, owner = cascade.members[-1]
                upcoming, upcoming_owner = self.cascades[index + 1].members[0]
                # The next engine starts while this one still reads.
                if upcoming_owner.engine != owner.engine and isinstance(upcoming, Kernel):
                    for feature_map in (*last.reads, *spare_maps(last)):
                        if feature_map.home not in cascade.flow.inner or not self.engines[0].off_chip:
                            homes[feature_map.home].times.append(self.times[index + 1])
        for operation, owner in self.assigned:
            tenancy = homes[operation.maps[0].home]
            tenancy.engines = tenancy.engines or {owner.engine}  # of a map that nothing reads
        return homes

    def _passages(self) -> Iterator[tuple[Passage, Tenancy]]:
        """One lies in the buffers of its readers, and of the first of its writers, which sends it to the memory."""
        for cascade, time in zip(self.cascades, self.times, strict=True):
            flow = cascade.flow
            for kept in () if cascade.is_lone else filter(self.is_external, flow.by_map):
                engines = flow.engines_of([*flow.writers(kept)[:1], *flow.readers(kept)])
                stages = {cascade.members[0].owner.stage}
                yield Passage(kept, cascade), Tenancy(cascade.rolling_words[kept], [time], stages, engines)

    # Places

    def _place(self) -> None:
        """Tenants of one pool may share words. Stages run at once, so each has a pool, as has a map between two.

        A tenant of several buffers has one address in all, below the others.
        """
        self.tenants: dict[Tenant, Tenancy] = {
            home: tenancy for home, tenancy in self._homes.items() if home not in self.external
        }
        if self.external:
            self.tenants.update(self._passages())
        pools = defaultdict[tuple[int, Hashable], dict[Tenant, Tenancy]](dict)
        for tenant, tenancy in self.tenants.items():
            engine = min(tenancy.engines) if len(tenancy.engines) == 1 else _SEVERAL
            pools[engine, min(tenancy.stages) if len(tenancy.stages) == 1 else tenant][tenant] = tenancy

        self.map_words = [0] * len(self.engines)
        self._top_pools: dict[int, tuple[dict[Tenant, Tenancy], int]] = {}  # of each engine, with the words below it
        for engine, stage in sorted(pools, key=lambda key: (key[0], isinstance(key[1], int))):
            pool = pools[engine, stage]
            sizes = {tenant: tenancy.words for tenant, tenancy in pool.items()}
            lives = {tenant: tenancy.times for tenant, tenancy in pool.items()}
            placement = pack(sizes, lives, self._in_place_jobs(pool, engine))
            engines = set().union(*(tenancy.engines for tenancy in pool.values()))
            bottom = max(self.map_words[number] for number in engines)
            for tenant, start in placement.addresses.items():
                pool[tenant].address = bottom + start
            for number in engines:
                self.map_words[number] = bottom + placement.words
            if engine != _SEVERAL and isinstance(stage, int):
                self._top_pools[engine] = pool, bottom

    def _in_place_jobs(self, pool: dict[Tenant, Tenancy], engine: int) -> Iterator[Tiled]:
        """The jobs that may overwrite their source: of whole maps, which nothing else in their cascade still needs."""
        for cascade in self.cascades:
            *before, (kernel, owner) = cascade.members
            if owner.engine != engine or not isinstance(kernel, Kernel) or kernel.target.groups(self.m) > 1:
                continue
            maps = kernel.maps
            are_whole = all(used in pool and used not in cascade.rolling for used in maps)
            follows_only_a_load = all(isinstance(operation, Load) for operation, _ in before)
            if (
                are_whole
                and follows_only_a_load
                and len(set(maps)) == len(maps)
                and self._is_never_split(kernel, engine)
            ):
                yield from (stripe.tiled(self.engines[engine]) for stripe in cascade.stripes(-1))

    def _is_never_split(self, kernel: Kernel, engine: int) -> bool:
        """Into sub-kernels, for the sake of its weights."""
        words = self.pins.streamed_words(kernel, engine).get(Into.WEIGHTS, 0)
        return 2 * words <= self.pins.streaming[engine, Into.WEIGHTS]

    # Off chip

    def _crowding(self) -> set[FeatureMap]:
        """Finds the `gaps`. Wherever maps crowd their buffer, it returns one that is to leave."""
        live = defaultdict[tuple[int, int], list[Tenant]](list)  # by engine and time
        floors = list(self.map_words)  # below these, the words are taken all the time
        for engine, (pool, bottom) in self._top_pools.items():
            floors[engine] = bottom
            for tenant, tenancy in pool.items():
                # A pool is packed from the top down, so what does not fit then lies below the floor.
                tenancy.address += self.engines[engine].maps.depth - self.map_words[engine]
                for time in range(tenancy.times[0], tenancy.times[-1] + 1):
                    live[engine, time].append(tenant)

        leaving: set[FeatureMap] = set()
        for cascade, time in zip(self.cascades, self.times, strict=True):
            for engine, config in enumerate(self.engines):
                tenants = live[engine, time]
                taken = [self.tenants[tenant].span for tenant in tenants]
                gap = largest_gap(taken, range(floors[engine], config.maps.depth))
                overflows = floors[engine] > min((words.start for words in taken), default=config.maps.depth)
                if engine == cascade.members[0].owner.engine:
                    self.gaps[cascade] = gap
                    overflows |= len(gap) < self._scratch_words(cascade)
                if overflows and leaving.isdisjoint(tenants):
                    leaving.add(self._cheapest_to_evict(tenants, engine))
        return leaving

    def _cheapest_to_evict(self, live: Sequence[Tenant], engine: int) -> FeatureMap:
        """Of the large maps that are live, or that lie below the floor."""
        tenants = list(live)
        top_pool, _ = self._top_pools.get(engine, ({}, 0))
        if len(top_pool) < len(self.tenants):
            tenants += [
                tenant for tenant, its in self.tenants.items() if engine in its.engines and tenant not in top_pool
            ]
        homes = [tenant for tenant in tenants if isinstance(tenant, FeatureMap) and tenant not in self._inner]
        if not homes:
            raise ConvloomError(f"The cascades on engine {engine} do not fit its map buffer together.")
        largest = max(self.tenants[home].words for home in homes)
        large = [home for home in homes if 2 * self.tenants[home].words > largest]
        return min(large, key=lambda home: (self._exposed_cycles[home] / home.words(self.m), -home.words(self.m)))

    @cached_property
    def _exposed_cycles(self) -> dict[FeatureMap, float]:
        """For each map, how long its trips to the memory would outlast the products that go on beside them."""
        assert self.memory
        cycles = defaultdict[FeatureMap, float](float)
        for operation, owner in self.assigned:
            computing = 0.0
            if isinstance(operation, Kernel):
                computing = operation.macs / self.engines[owner.engine].shape.macs
            for feature_map in operation.maps:
                moving = feature_map.words(self.m) * self.m / self.memory.bytes_per_cycle
                cycles[feature_map.home] += max(0, moving - computing)
        return cycles

    def _scratch_words(self, cascade: Cascade) -> int:
        """That it needs for the parts of external maps."""
        first, owner = cascade.members[0]
        if cascade.is_lone and any(map(self.is_external, first.maps)):
            return self.engines[owner.engine].maps.depth // _SCRATCH
        return 0

    @cached_property
    def off_chip(self) -> Placement[FeatureMap]:
        """The external maps' places in the memory, in words. They share words as on chip."""
        pools = defaultdict[Hashable, dict[FeatureMap, int]](dict)
        for home, tenancy in self._homes.items():
            if home in self.external:
                pools[min(tenancy.stages) if len(tenancy.stages) == 1 else home][home] = tenancy.words
        lives = {home: tenancy.times for home, tenancy in self._homes.items()}
        addresses: dict[FeatureMap, int] = {}
        words = 0
        for sizes in pools.values():
            placement = pack(sizes, lives, ())
            addresses |= {home: words + start for home, start in placement.addresses.items()}
            words += placement.words
        return Placement(addresses, words)
