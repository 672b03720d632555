"""Turns a plan into nodes: the jobs that fetch, compute and store, with the words that each reads and writes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from convloom.hw.table import Into
from convloom.planner.ir import Box, FeatureMap, Grid, Kernel, Load, Store
from convloom.planner.mapping.assignment import AssignedOp, Owner
from convloom.planner.mapping.operands import Operands, Region
from convloom.planner.mapping.ports import LINE, Packing, Unpacking
from convloom.planner.mapping.schedule import Job, Layout, MapSpace, Node, Place, kind_of
from convloom.planner.mapping.stream_chunks import StreamChunks
from convloom.planner.mapping.tiles import Tiled, tile
from convloom.planner.memory.cascade import Cascade, Touch
from convloom.planner.memory.constants import ConstantStream
from convloom.planner.memory.plan import MemoryPlan, Passage
from convloom.planner.memory.splitting import Split, split_of
from convloom.planner.memory.stripes import Stripe
from convloom.planner.memory.transfers import transfer

Part = tuple[FeatureMap, Grid, Box]  # a box of a map, and the map's pixel for each row and column


def lay_out(plan: MemoryPlan) -> Layout:
    return _NodeBuilder(plan).build()


def _parts(job: Tiled, m: int) -> list[Part]:
    """What a job uses of each of its kernel's `maps`."""
    kernel = job.kernel
    source_box = job.part.source(kernel, m)
    parts = [(kernel.target, kernel.target_pixels, job.part.target(kernel))]
    parts += [(source, kernel.source_pixels, source_box) for source in kernel.sources]
    if kernel.residual and job.adds:
        parts.append((kernel.residual.source, kernel.target_pixels, job.part.skip(kernel, m)))
    return parts


def _slot(box: Box, address: int, owner: Owner) -> Region:
    """Holds just that box."""
    column_step = len(box.groups)
    row_step = column_step * len(box.columns)
    origin = -(box.rows.start * row_step + box.columns.start * column_step + box.groups.start)
    return Region(range(address, address + box.words), Grid(origin, row_step, column_step), False, {owner.engine})


def _places(region: Region, box: Box, engines: Sequence[int] | None = None) -> list[Place]:
    return [((engine, Into.MAPS), words) for engine in engines or sorted(region.engines) for words in region.spans(box)]


class _NodeBuilder:
    def __init__(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.m = plan.m
        self.layout = Layout()
        config = plan.engines[0]
        self.constants = ConstantStream(self.layout, plan.pins, plan.off_chip.words * config.port_beats(config.maps))

    def build(self) -> Layout:
        for tenant, tenancy in self.plan.tenants.items():
            feature_map = tenant.feature_map if isinstance(tenant, Passage) else tenant
            self.layout.spaces.append(MapSpace(feature_map, tenancy.span, tenancy.engines))
        cascades = iter(self.plan.cascades)
        for cascade in cascades:
            operation = cascade.members[0].operation
            if not cascade.is_lone:
                self._cascade(cascade)
            elif isinstance(operation, Store) and operation.looped:
                self._ports([cascade, next(cascades)])
            elif not isinstance(operation, Kernel):
                self._ports([cascade])
            elif split := split_of(self.plan, cascade):
                self._sub_kernels(cascade, split)
            else:
                for stripe in cascade.stripes(0):
                    self._stripe(stripe, cascade)
        self.layout.memory_beats = self.constants.end
        return self.layout

    def _add(
        self, jobs: Sequence[Job], owner: Owner, reads: Sequence[Place], writes: Sequence[Place], operands: Operands
    ) -> None:
        """All that goes through one port keeps its order, and so do a layer's stripes.

        With off-chip memory all kernels of an engine do, since partial sums wait in a FIFO, and constants are streamed
        in that order.
        """
        queues: list[Hashable] = []
        for job in jobs:
            if isinstance(job, Tiled) and not self.plan.engines[0].off_chip:
                queues.append((owner.engine, owner.model, job.kernel.layer))
            else:
                queues.append((owner.engine, kind_of(job)))
        self.layout.nodes.append(Node(tuple(jobs), owner, tuple(reads), tuple(writes), tuple(queues), operands))

    def _region(self, part: Part, cascade: Cascade) -> Region:
        """Of a map on chip, or of the passage of an external one."""
        feature_map, pixels, box = part
        if self.plan.is_external(feature_map):
            tenancy = self.plan.tenants[Passage(feature_map, cascade)]
            kept = feature_map
            grid = pixels.scaled(0, feature_map.groups(self.m))
        else:
            kept, start, step, _ = feature_map.in_home(self.m)
            tenancy = self.plan.tenants[kept]
            grid = pixels.scaled(start, step)
        rolls = tenancy.words < kept.words(self.m)
        if rolls:
            laps = grid.at(box.rows.start, box.columns.start) // tenancy.words
            grid = grid._replace(origin=grid.origin - laps * tenancy.words)
        return Region(tenancy.span, grid, rolls, tenancy.engines)

    # Kernels

    def _compute(self, job: Tiled, owner: Owner, parts: Sequence[Part], regions: Sequence[Region]) -> None:
        """`parts` are those of `_parts`, and lie in the `regions`."""
        held, reads = self.constants.hold(job.kernel, job.part, owner)
        target, *others = regions
        (_, _, target_box), *other_parts = parts
        for region, (_, _, box) in zip(others, other_parts, strict=True):
            reads += _places(region, box, [owner.engine])
        source_count = len(job.kernel.sources)
        operands = Operands(tuple(others[:source_count]), target, others[-1] if job.adds else None, held)
        self._add([job], owner, reads, _places(target, target_box), operands)

    def _stripe(self, stripe: Stripe, cascade: Cascade) -> None:
        operation, owner = stripe.assigned
        if isinstance(operation, Kernel):
            job = stripe.tiled(self.plan.engines[owner.engine])
            parts = _parts(job, self.m)
            self._compute(job, owner, parts, [self._region(part, cascade) for part in parts])
            return
        port = stripe.port_job(self.m)
        region = self._region((operation.maps[0], LINE, port.box), cascade)
        if isinstance(port, Packing):
            self._add([port], owner, [], _places(region, port.box), Operands(target=region))
        else:
            self._add([port], owner, _places(region, port.box, [owner.engine]), [], Operands(sources=(region,)))

    def _cascade(self, cascade: Cascade) -> None:
        """An external map is fetched just before a stripe needs it, and is sent off as soon as it is finished."""
        flow = cascade.flow
        self.constants.keep_together(cascade.members)
        moved: dict[tuple[FeatureMap, int], int] = {}  # the words so far, by map and engine
        for stripe, touches in cascade.steps():
            external = [touch for touch in touches if self.plan.is_external(touch.access.kept)]
            for touch in external:
                if not flow.writers(touch.access.kept):
                    self._pass(stripe.assigned, cascade, touch, moved)
            self._stripe(stripe, cascade)
            for touch in external:
                if touch.access.is_write:
                    first_writer = flow.writers(touch.access.kept)[0]
                    self._pass(cascade.members[first_writer.member], cascade, touch, moved)

    def _pass(
        self, served: AssignedOp, cascade: Cascade, touch: Touch, moved: dict[tuple[FeatureMap, int], int]
    ) -> None:
        """Moves the words of a passage that have become due. Where they go round, that takes two transfers."""
        operation, owner = served
        kept = touch.access.kept
        is_write = touch.access.is_write
        space = self.plan.tenants[Passage(kept, cascade)].span
        groups = kept.groups(self.m)
        start = moved.get((kept, owner.engine), 0)
        stop = touch.finished
        if not is_write:
            start = max(start, touch.oldest)
            stop = touch.stop
        while start < stop:
            offset = start % len(space)
            end = min(stop, start + len(space) - offset)
            box = Box(range(groups), range(1), range(start // groups, end // groups))
            node = transfer(self.plan, operation, owner, (kept, LINE, box), space[offset], write=is_write)
            self.layout.nodes.append(node)
            moved[kept, owner.engine] = end
            start = end

    def _sub_kernels(self, cascade: Cascade, split: Split) -> None:
        """The parts of each external map take turns in two slots, so that one is moved while the other is used."""
        kernel, owner = cascade.members[0]
        assert isinstance(kernel, Kernel)
        config = self.plan.engines[owner.engine]
        slots = [cycle(addresses) for addresses in split.slots(self.plan.gaps[cascade].start)]
        in_slots: dict[int, tuple[Box, Region]] = {}  # for each external one of its `maps`, what came last
        for sub_kernel in split.sub_kernels(kernel, self.m):
            job = tile(kernel, config.shape, config.reuse.depth, sub_kernel)
            parts = _parts(job, self.m)
            regions = []
            for index, part in enumerate(parts):
                feature_map, _, box = part
                if not self.plan.is_external(feature_map):
                    regions.append(self._region(part, cascade))
                    continue
                if index not in in_slots or in_slots[index][0] != box:
                    address = next(slots[index])
                    in_slots[index] = box, _slot(box, address, owner)
                    if index and box.words:
                        self.layout.nodes.append(transfer(self.plan, kernel, owner, part, address, write=False))
                regions.append(in_slots[index][1])
            self._compute(job, owner, parts, regions)
            if self.plan.is_external(kernel.target) and not job.suspends:
                address = regions[0].words.start
                self.layout.nodes.append(transfer(self.plan, kernel, owner, parts[0], address, write=True))

    # Ports

    def _ports(self, cascades: Sequence[Cascade]) -> None:
        """A Load, a Store, or both ends of a reshape, in as many chunks of the stream as the gap needs."""
        ports = [port for cascade in cascades for port, _ in cascade.members if not isinstance(port, Kernel)]
        moved = [port for port in ports if self.plan.is_external(port.maps[0])]
        slot_words = 0
        slots: Iterator[int] = iter(())
        if moved:
            gap = self.plan.gaps[cascades[0]]
            slot_words = len(gap) // 2 // len(moved)
            slots = cycle(gap[::slot_words][: 2 * len(moved)])
        chunks = list(StreamChunks(ports, self.m).boxes(moved, slot_words))
        for boxes in chunks:
            self._chunk(ports, boxes, cascades[0], slots, is_last=boxes is chunks[-1])

    def _chunk(
        self, ports: Sequence[Load | Store], boxes: list[Box], cascade: Cascade, slots: Iterator[int], *, is_last: bool
    ) -> None:
        owner = cascade.members[0].owner
        jobs: list[Job] = []
        reads: list[Place] = []
        writes: list[Place] = []
        operands = Operands()
        spills: list[Node] = []
        for port, box in zip(ports, boxes, strict=True):
            part = port.maps[0], LINE, box
            if self.plan.is_external(port.maps[0]):
                region = _slot(box, next(slots), owner)
                move = transfer(self.plan, port, owner, part, region.words.start, write=isinstance(port, Load))
                (spills if isinstance(port, Load) else self.layout.nodes).append(move)
            else:
                region = self._region(part, cascade)
            if isinstance(port, Load):
                jobs.append(Packing(port, self.m, box))
                writes = _places(region, box)
                operands = replace(operands, target=region)
            else:
                jobs.append(Unpacking(replace(port, more=port.more or not is_last), self.m, box))
                reads = _places(region, box, [owner.engine])
                operands = Operands(sources=(region,))
        self._add(jobs, owner, reads, writes, operands)
        self.layout.nodes += spills
