"""Turns a plan into nodes: the jobs that fetch, compute and store, with the words that each reads and writes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

from convloom.hw.config import ROWS
from convloom.hw.table import Into, Kind
from convloom.planner.ir import Box, DmaTransfer, FeatureMap, Kernel, Load, Operation, Store
from convloom.planner.mapping.assignment import Owner
from convloom.planner.mapping.ports import Packing, Unpacking
from convloom.planner.mapping.schedule import Job, Layout, Node, Place, kind_of
from convloom.planner.mapping.stream_chunks import StreamChunks
from convloom.planner.mapping.tiles import tile
from convloom.planner.memory.constants import Constants
from convloom.planner.memory.fitted_cascades import FittedCascade
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.memory.stripes import Cascade, Stripe
from convloom.planner.memory.sub_kernels import SplitSizes, SubKernel, localized, whole_kernel

_OFF_CHIP = "off-chip memory"


class _Slots:
    """The parts of a kernel's external maps take turns in two slots each, so one is moved while the other is used."""

    def __init__(self, sources: Sequence[int], targets: Sequence[int], source_words: int) -> None:
        self.sources = cycle(sources)
        self.targets = cycle(targets)
        self.source_words = source_words  # of each source, within a slot
        self.fetched: tuple[Kernel, Box] | None = None  # the part that came last
        self.source = 0  # the slots that are in use
        self.target = 0

    @classmethod
    def within(cls, gap: range, source_count: int, source_words: int, target_words: int) -> "_Slots":
        sources = source_count * source_words
        starts = gap.start, gap.start + sources + target_words
        return cls(starts, [start + sources for start in starts], source_words)


class NodeBuilder:
    """`far` has the external maps' addresses in off-chip memory, in words."""

    def __init__(
        self, plan: MemoryPlan, layout: Layout, constants: Constants, far: Mapping[FeatureMap, int] | None = None
    ) -> None:
        self.plan = plan
        self.layout = layout
        self.constants = constants
        self.far = far or {}
        self.m = plan.m
        self.in_turn = plan.engines[0].off_chip
        layout.addresses |= plan.addresses
        layout.rolling |= plan.rolling

    def build(self) -> None:
        cascades = iter(self.plan.cascades)
        for cascade in cascades:
            operation = cascade.assigned[0].operation
            if isinstance(operation, Store) and operation.looped:
                self._ports([cascade, next(cascades)])
            elif not isinstance(cascade.assigned[-1].operation, Kernel):
                self._ports([cascade])
            elif split := self.plan.split(cascade):
                self._sub_kernels(cascade, *split)
            else:
                self._stripes(cascade)

    def _add(self, jobs: Sequence[Job], owner: Owner, reads: Sequence[Place], writes: Sequence[Place]) -> None:
        """All that goes through one port keeps its order, and so do a layer's stripes.

        With off-chip memory all kernels do, since partial sums wait in a FIFO, and slots are shared out for that order.
        """
        queues: list[Hashable] = []
        for job in jobs:
            kind = kind_of(job)
            if kind is Kind.COMPUTE and not self.in_turn:
                queues.append((owner.engine, owner.model, job.kernel.layer))  # type: ignore[union-attr]
            elif kind is not Kind.MOVE:
                queues.append((owner.engine, kind))
        self.layout.nodes.append(Node(tuple(jobs), owner, tuple(reads), tuple(writes), tuple(queues)))

    # Kernels

    def _stripes(self, cascade: Cascade) -> None:
        slots = self._slots_of(cascade)
        for stripe in cascade.in_order():
            operation, owner = stripe.assigned
            if not isinstance(operation, Kernel):
                self._add([stripe.job], owner, [], self._written_places(operation.maps[0], stripe))
            elif self.plan.external.isdisjoint(operation.maps):
                self._stripe_on_chip(operation, stripe)
            else:
                assert slots
                self._sub_kernel(operation, stripe.sub_kernel, owner, slots, stripe)

    def _slots_of(self, cascade: Cascade) -> _Slots | None:
        if not isinstance(cascade, FittedCascade):
            return None
        source_words, target_words = cascade.part_words(self.plan.external)
        return _Slots.within(self.plan.gaps[cascade], 1, source_words, target_words)

    def _stripe_on_chip(self, kernel: Kernel, stripe: Stripe) -> None:
        owner = stripe.assigned.owner
        held = self.constants.hold(kernel, stripe.sub_kernel, owner)
        self.layout.nodes += held.fetches
        assert self.layout.constants.setdefault(kernel, held.starts) == held.starts, "Constants moved within a cascade"
        reads = [place for source in kernel.reads for place in self._read_places(source, stripe)]
        self._add([stripe.job], owner, [*held.places, *reads], self._written_places(kernel.target, stripe))

    def _sub_kernels(self, cascade: Cascade, kernel: Kernel, split: SplitSizes) -> None:
        original, owner = cascade.assigned[0]
        assert isinstance(original, Kernel)
        if split.count == 1 and self.plan.external.isdisjoint(original.maps) and not original.target.shared:
            self._stripe_on_chip(original, cascade.stripes[0][0])
            return
        fetched = self.plan.external.intersection(kernel.sources)
        target_words = split.target_words if kernel.target.home in self.plan.external else 0
        slots = _Slots.within(self.plan.gaps[cascade], len(fetched), split.source_words, target_words)
        for part in split.sub_kernels(whole_kernel(kernel, self.m)):
            self._sub_kernel(kernel, part, owner, slots)

    def _sub_kernel(
        self, kernel: Kernel, part: SubKernel, owner: Owner, slots: _Slots, stripe: Stripe | None = None
    ) -> None:
        """It works on views of its maps, as a kernel of its own. It may be a `stripe` of a cascade."""
        held = self.constants.hold(kernel, part, owner)
        self.layout.nodes += held.fetches
        whole = whole_kernel(kernel, self.m)
        resume = any(terms.start for terms in part.terms)
        suspend = any(terms.stop < all_terms.stop for terms, all_terms in zip(part.terms, whole.terms, strict=True))
        sources, reads = self._source_views(kernel, part.source(kernel), owner, slots, stripe)

        box = part.target(kernel)
        is_spilled = kernel.target.home in self.plan.external
        if is_spilled:
            if not resume:
                slots.target = next(slots.targets)
            target, slot = self._view(kernel.target, box, slots.target, owner)
            writes = [slot]
        else:
            target = self._view_in_place(kernel.target, box)
            writes = self._written_places(kernel.target, stripe) if stripe else self._all_of(kernel.target, owner)

        local = replace(localized(kernel, part, sources, target), resume=resume, suspend=suspend)
        self.layout.constants[local] = held.starts
        # Partial sums come back in the order in which they left, so all their sub-kernels get one form of tile.
        height = None
        if resume or suspend:
            height = ROWS if kernel.pooled else min(ROWS, len(part.rows))
        config = self.plan.engines[owner.engine]
        self._add([tile(local, config.shape, config.reuse.depth, height=height)], owner, [*held.places, *reads], writes)
        if is_spilled and not suspend:
            self._transfer(kernel, kernel.target, box, writes[0], owner, write=True)

    def _source_views(
        self, kernel: Kernel, box: Box, owner: Owner, slots: _Slots, stripe: Stripe | None
    ) -> tuple[tuple[FeatureMap, ...], list[Place]]:
        """It fetches the box of each external source, unless the sub-kernel before has."""
        external = [source for source in dict.fromkeys(kernel.sources) if source in self.plan.external]
        is_new = bool(external) and slots.fetched != (kernel, box)
        if is_new:
            slots.fetched = kernel, box
            slots.source = next(slots.sources)
        views = {}
        reads = []
        for number, source in enumerate(external):
            views[source], slot = self._view(source, box, slots.source + number * slots.source_words, owner)
            reads.append(slot)
            if is_new:
                self._transfer(kernel, source, box, slot, owner, write=False)
        for source in kernel.sources:
            if source not in views:
                # Sources share their steps, so beside an external one it is seen as just the box too.
                views[source] = self._view_in_place(source, box, whole_rows=not external)
                reads += self._read_places(source, stripe) if stripe else self._all_of(source, owner)
        return tuple(views[source] for source in kernel.sources), reads

    # Ports

    def _ports(self, cascades: Sequence[Cascade]) -> None:
        """A Load, a Store, or both ends of a reshape."""
        stripes = [cascade.stripes[0][0] for cascade in cascades]
        first = stripes[0]
        last = stripes[-1]
        if any(stripe.operation.maps[0] in self.plan.external for stripe in stripes):
            ports = [stripe.operation for stripe in stripes if not isinstance(stripe.operation, Kernel)]
            self._chunks(ports, first.assigned.owner, self.plan.gaps[cascades[0]])
            return
        reads = [place for source in first.operation.reads for place in self._read_places(source, first)]
        writes = self._written_places(last.operation.target, last) if isinstance(last.operation, Load) else []
        self._add([stripe.job for stripe in stripes], first.assigned.owner, reads, writes)

    def _chunks(self, ports: Sequence[Load | Store], owner: Owner, gap: range) -> None:
        """In as many chunks of the stream as the gap needs."""
        moved = [port for port in ports if port.maps[0] in self.plan.external]
        slot_words = len(gap) // 2 // len(moved)
        chunks = list(StreamChunks(ports, self.m).boxes(moved, slot_words))
        slots = cycle(range(gap.start, gap.stop, slot_words)[: 2 * len(moved)])
        for boxes in chunks:
            self._chunk(ports, boxes, owner, slots, is_last=boxes is chunks[-1])

    def _chunk(
        self, ports: Sequence[Load | Store], boxes: list[Box], owner: Owner, slots: Iterator[int], *, is_last: bool
    ) -> None:
        jobs: list[Job] = []
        reads: list[Place] = []
        writes: list[Place] = []
        for port, box in zip(ports, boxes, strict=True):
            feature_map = port.maps[0]
            span = None
            if feature_map in self.plan.external:
                view, slot = self._view(feature_map, box, next(slots), owner)
                places = [slot]
            else:
                view = self._view_in_place(feature_map, box)
                places = self._all_of(feature_map, owner)
                span = box.columns
            if isinstance(port, Load):
                jobs.append(Packing(replace(port, target=view, span=span), self.m))
                writes = places
            else:
                if feature_map in self.plan.external:
                    self._transfer(port, feature_map, box, slot, owner, write=False)
                jobs.append(Unpacking(replace(port, source=view, span=span, more=port.more or not is_last), self.m))
                reads = places
        self._add(jobs, owner, reads, writes)
        load = ports[-1]
        if isinstance(load, Load) and load.target in self.plan.external:
            self._transfer(load, load.target, boxes[-1], writes[0], owner, write=True)

    # Views and transfers

    def _view(self, feature_map: FeatureMap, box: Box, address: int, owner: Owner) -> tuple[FeatureMap, Place]:
        """A box of an external map, in a slot."""
        view = feature_map.part(box, self.m)
        self.layout.addresses[view] = address
        return view, ((owner.engine, Into.MAPS), range(address, address + box.words))

    def _view_in_place(self, feature_map: FeatureMap, box: Box, *, whole_rows: bool = True) -> FeatureMap:
        """A box of a map on chip. With `whole_rows` it grows to whole groups, so that its words are consecutive."""
        if whole_rows:
            box = replace(box, rows=range(feature_map.pixels // box.width), columns=range(box.width))
        view = feature_map.part(box, self.m)
        self.layout.addresses[view] = self.plan.addresses[feature_map.home] + feature_map.offset(box)
        if feature_map in self.plan.rolling:
            self.layout.rolling[view] = self.plan.rolling[feature_map]
        return view

    def _transfer(
        self, served: Operation, feature_map: FeatureMap, box: Box, slot: Place, owner: Owner, *, write: bool
    ) -> None:
        """Moves a box of an external map into its slot, or with `write` out of it."""
        config = self.plan.engines[owner.engine]
        word_beats = config.port_beats(config.maps)
        run = len(box.columns) * word_beats
        lines = len(box.rows), box.width * word_beats
        groups = len(box.groups), feature_map.pixels * word_beats
        # Runs that touch are one run.
        if lines[1] == run:
            run *= lines[0]
            lines = 1, 0
        if groups[1] == run:
            run *= groups[0]
            groups = 1, 0
        start = (self.far[feature_map.home] + feature_map.offset(box)) * word_beats
        _, words = slot
        transfer = DmaTransfer(
            served.name, Into.MAPS, words.start, box.words, start, run, groups, lines, write=write, layer=served.layer
        )
        far = _OFF_CHIP, range(start, transfer.end)
        if write:
            self._add([transfer], owner, reads=[slot], writes=[far])
        else:
            self._add([transfer], owner, reads=[far], writes=[slot])

    # The words of maps on chip

    def _all_of(self, feature_map: FeatureMap, owner: Owner) -> list[Place]:
        start = self.plan.addresses[feature_map.home]
        return [((owner.engine, Into.MAPS), range(start, start + self.plan.words(feature_map.home)))]

    def _read_places(self, source: FeatureMap, stripe: Stripe) -> list[Place]:
        kernel = stripe.operation
        pixels = stripe.read
        if isinstance(kernel, Kernel) and kernel.residual and source is kernel.residual.source:
            pixels = stripe.written
            if source in kernel.sources:
                pixels = range(min(pixels.start, stripe.read.start), max(pixels.stop, stripe.read.stop))
        words = self._words(source, pixels, is_at_an_end=stripe.is_last)
        return [((stripe.assigned.owner.engine, Into.MAPS), part) for part in words]

    def _written_places(self, target: FeatureMap, stripe: Stripe) -> list[Place]:
        words = self._words(target, stripe.written, is_at_an_end=stripe.lines.start == 0)
        return [((engine, Into.MAPS), part) for engine in self.plan.homes[target] for part in words]

    def _words(self, feature_map: FeatureMap, pixels: range, *, is_at_an_end: bool) -> list[range]:
        """Where these pixels lie: in two ranges, if they wrap round a rolling buffer.

        That is as if each pixel's groups lay together. They do not, so the first write and the last read of a map,
        which are at the ends of its life, take all of its words.
        """
        groups = feature_map.groups(self.m)
        size = self.plan.words(feature_map)
        base = self.plan.addresses[feature_map]
        if groups > 1 and is_at_an_end:
            return [range(base, base + size)]
        start = pixels.start * groups % size
        stop = start + min(size, len(pixels) * groups)
        parts = range(base + start, base + min(size, stop)), range(base, base + stop - size)
        return [part for part in parts if part]
