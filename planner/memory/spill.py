"""Sends maps to off-chip memory until the rest fit the map buffers, and cuts kernels to suit."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from convloom.hw.config import EngineConfig
from convloom.model.errors import ConvloomError
from convloom.planner.ir import FeatureMap, Kernel, Load, cache_on_kernel
from convloom.planner.mapping.assignment import AssignedOp, Owner
from convloom.planner.mapping.tiles import weight_words
from convloom.planner.memory.allocator import Placement, pack
from convloom.planner.memory.fitted_cascades import FittedCascade
from convloom.planner.memory.pinning import Pins, Streaming
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.memory.stripes import Cascade
from convloom.planner.memory.sub_kernels import SplitSizes, Splitter, flattened
from convloom.planner.target.sdram import MemoryTiming

_SCRATCH = 4  # a lone operation with a map off chip gets at least the map buffer over this, for that map's parts


def sub_kernel_words(config: EngineConfig) -> int:
    """What the smallest part of a map may take."""
    return config.maps.depth // _SCRATCH // 2


class SpillingPlan(MemoryPlan):
    """For a Design with off-chip memory. An engine runs its kernels in their order, whichever stages they are in."""

    def __init__(
        self, cascades: Sequence[Cascade], engines: Sequence[EngineConfig], pins: Pins, memory: MemoryTiming
    ) -> None:
        super().__init__(cascades, engines)
        self.pins = pins
        self.memory = memory
        self.owners = defaultdict[FeatureMap, set[Owner]](set)
        for operation, owner in self.assigned:
            for feature_map in operation.maps:
                self.owners[feature_map].add(owner)
        self._inner = {feature_map for cascade in cascades for feature_map in cascade.inner_maps}
        for feature_map, owners in self.owners.items():
            # Engines and stages hand their maps over through the memory.
            if len(owners) > 1 or self.words(feature_map) > engines[min(owners).engine].maps.depth:
                self.external.add(feature_map)
        while leaving := self._place_or_evict():
            self.external |= leaving

    def _share_a_time(self, before: AssignedOp, after: AssignedOp) -> bool:
        """Only a reshape's two halves do."""
        return isinstance(after.operation, Load) and after.operation.looped

    def _pool(self, feature_map: FeatureMap, stages: set[int]) -> Hashable:
        return None

    def _may_work_in_place(self, cascade: Cascade) -> bool:
        """Only a kernel that is never cut into sub-kernels."""
        kernel, owner = cascade.assigned[0]
        if cascade.inner_maps or not isinstance(kernel, Kernel):
            return False
        words = weight_words(kernel, self.engines[owner.engine].shape)
        return kernel.target.home.groups(self.m) == 1 and 2 * words <= self.pins.streaming[owner.engine].weights

    def _place_or_evict(self) -> set[FeatureMap]:
        """Places the maps that are on chip. Wherever they crowd their buffer, it returns the largest."""
        tops = self.place_maps()
        live = defaultdict[tuple[int, int], list[FeatureMap]](list)  # by engine and time
        for feature_map in self.addresses:
            (engine,) = self.homes[feature_map]
            # They were packed from the top down, so what does not fit now has a negative address.
            self.addresses[feature_map] += self.engines[engine].maps.depth - tops[engine]
            life = self.lives[feature_map]
            for time in range(life[0], life[-1] + 1):
                live[engine, time].append(feature_map)
        leaving: set[FeatureMap] = set()
        for cascade, time in zip(self.cascades, self.times, strict=True):
            engine = cascade.assigned[0].owner.engine
            maps = live[engine, time]
            taken = [range(self.addresses[held], self.addresses[held] + self.words(held)) for held in maps]
            self.gaps[cascade] = largest_gap(taken, self.engines[engine].maps.depth)
            overflows = any(words.start < 0 for words in taken)
            if (overflows or len(self.gaps[cascade]) < self._scratch_words(cascade)) and leaving.isdisjoint(maps):
                leaving.add(max((held for held in maps if held not in self._inner), key=self.words))
        return leaving

    def _scratch_words(self, cascade: Cascade) -> int:
        """That it needs for the parts of external maps."""
        first, owner = cascade.assigned[0]
        if not isinstance(cascade, FittedCascade):
            return 0 if self.external.isdisjoint(first.maps) else self.engines[owner.engine].maps.depth // _SCRATCH
        return 2 * sum(cascade.part_words(self.external))

    def split(self, cascade: Cascade) -> tuple[Kernel, SplitSizes] | None:
        kernel, owner = cascade.assigned[0]
        if cascade.inner_maps or not isinstance(kernel, Kernel):
            return None
        config = self.engines[owner.engine]
        fetched = sum(source in self.external for source in kernel.sources)
        is_spilled = kernel.target.home in self.external
        scratch = len(self.gaps[cascade]) if fetched or is_spilled else 0
        cycles = cascade.stripes[0][0].tiled.cycles
        return _best_split(
            kernel, config, self.pins.streaming[owner.engine], self.memory, cycles, fetched, is_spilled, scratch
        )

    @cached_property
    def off_chip(self) -> Placement:
        """In words: first the maps that are handed over, and then each engine's own, which share words as on chip."""
        addresses = {}
        words = 0
        own = [dict[FeatureMap, int]() for _ in self.engines]
        for feature_map in self.lives:
            if len(self.owners[feature_map]) > 1:
                addresses[feature_map] = words
                words += self.words(feature_map)
            elif feature_map in self.external:
                own[min(self.owners[feature_map]).engine][feature_map] = self.words(feature_map)
        for sizes in own:
            placement = pack(sizes, self.lives, ())
            addresses |= {feature_map: words + start for feature_map, start in placement.addresses.items()}
            words += placement.words
        return Placement(addresses, words)

    @property
    def least_bytes(self) -> int:
        """Of off-chip memory, for the maps and the weights."""
        bits = self.off_chip.words * self.engines[0].maps.width
        for engine, config in enumerate(self.engines):
            bits += config.weights.width * sum(weight_words(kernel, config.shape) for kernel in self.kernels(engine))
        return bits // 8

    @property
    def map_beats(self) -> int:
        """In a word of the maps."""
        return self.engines[0].port_beats(self.engines[0].maps)


@cache_on_kernel
def _best_split(
    kernel: Kernel,
    config: EngineConfig,
    streaming: Streaming,
    memory: MemoryTiming,
    cycles: int,
    fetched: int,
    spilled: bool,
    scratch: int,
) -> tuple[Kernel, SplitSizes]:
    form = flattened(kernel) if fetched or spilled else kernel
    split = Splitter(form, config, streaming, memory, cycles, fetched, spilled, scratch).best()
    if split is None:
        raise ConvloomError(
            f"Layer {kernel.name} has a window too large for the {config.maps.depth:,} words of the map buffer. "
            "Pool in two steps, or choose a larger board."
        )
    return form, split


def largest_gap(taken: list[range], depth: int) -> range:
    gaps = []
    edge = 0
    for words in sorted(taken, key=lambda words: words.start):
        gaps.append(range(edge, words.start))
        edge = max(edge, words.stop)
    return max([*gaps, range(edge, depth)], key=len)
