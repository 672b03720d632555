"""What each engine does in a round, where the maps lie, and what a Design must have for that."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.hw.table import LOOKUP_WORDS, Into, Kind, table_of
from convloom.planner.ir import DmaTransfer, FeatureMap, Kernel, Mode, Operation
from convloom.planner.mapping.assignment import Models, Owner
from convloom.planner.mapping.operands import Operands
from convloom.planner.mapping.ports import Packing, Unpacking
from convloom.planner.mapping.sub_kernel import Constants
from convloom.planner.mapping.tiles import Tiled

Job = Packing | Tiled | Unpacking | DmaTransfer  # the work of one row
Place = tuple[Hashable, range]  # a memory, and some of its words
_KINDS = {Packing: Kind.LOAD, Tiled: Kind.COMPUTE, Unpacking: Kind.STORE, DmaTransfer: Kind.MOVE}


def kind_of(job: Job) -> Kind:
    return _KINDS[type(job)]


def operation_of(job: Packing | Tiled | Unpacking) -> Operation:
    if isinstance(job, Tiled):
        return job.kernel
    return job.load if isinstance(job, Packing) else job.store


@dataclass(frozen=True, eq=False)
class Node:
    """What the list scheduler orders: one job, or a reshape's STORE and LOAD, which start one after the other."""

    jobs: tuple[Job, ...]
    owner: Owner
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    queues: tuple[Hashable, ...]  # nodes that share one start in their order
    operands: Operands = field(default_factory=Operands)


class Block(NamedTuple):
    """Constants of a kernel that lie together."""

    owner: Owner
    kernel: Kernel
    into: Into
    constants: Constants = Constants(range(1))


class MapSpace(NamedTuple):
    """The words that a map has in the buffers of some engines. With fewer than it needs, they are a rolling buffer."""

    feature_map: FeatureMap
    words: range
    engines: Set[int]


@dataclass
class Layout:
    """Nodes, in an order that is right if each waits for the one before, and the places of what they use."""

    nodes: list[Node] = field(default_factory=list)
    spaces: list[MapSpace] = field(default_factory=list)
    pinned: dict[Block, range] = field(default_factory=dict)  # the words of their buffers, which the Program fills
    streamed: dict[Block, int] = field(default_factory=dict)  # where the others begin in off-chip memory, in beats
    memory_beats: int = 0  # that the external maps and those constants take

    def needs(self, engine: int) -> "Requirements":
        """Of an engine's loop counters."""
        jobs = (job for node in self.nodes if node.owner.engine == engine for job in node.jobs)
        largest = max((_largest_index(job) for job in jobs if not isinstance(job, DmaTransfer)), default=0)
        return Requirements(index_bits=largest.bit_length())


@dataclass(frozen=True)
class Row:
    """An entry of an engine's layer table."""

    job: Job
    owner: Owner
    beside: frozenset[Kind] = frozenset()  # the other units that it need not wait for
    wait: int = 0  # cycles, for the last COMPUTE row's results
    after: Mapping[int, int] = field(default_factory=dict)  # the count of signals that it needs from other engines
    signal: bool = False  # it tells the other engines when it is over
    starts_counter: bool = False  # it begins an entry of the counters
    ends_page: bool = False  # the next row is in the table's other half
    operands: Operands = field(default_factory=Operands)
    always: bool = False  # it runs whatever task its stage holds
    first: bool = False  # of a table off chip, so that no row before it can say that it is short

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.job)

    @property
    def operation(self) -> Operation | DmaTransfer:
        return self.job if isinstance(self.job, DmaTransfer) else operation_of(self.job)

    @property
    def short(self) -> bool:
        """A MOVE has few fields, so it takes fewer beats of the table."""
        return self.kind is Kind.MOVE and not self.first

    def beats(self, config: EngineConfig) -> int:
        return table_of(config).move_beats if self.short else table_of(config).row_beats


@dataclass(frozen=True)
class Requirements:
    """What an engine must have, or the limits of one that exists. `|` gives the larger of each."""

    map_words: int = 0
    weight_words: int = 0
    scale_words: int = 0
    lookup_words: int = 0
    residual_words: int = 0
    rows: int = 0
    signals: int = 0
    weight_bits: int = 0
    sum_bits: int = 0
    index_bits: int = 0
    memory_bytes: int = 0
    pools: int = 0

    def __or__(self, other: "Requirements") -> "Requirements":
        return Requirements(*(max(getattr(self, field.name), getattr(other, field.name)) for field in fields(self)))

    @classmethod
    def union(cls, requirements: Iterable["Requirements"]) -> "Requirements":
        return reduce(or_, requirements)

    @classmethod
    def of_arithmetic(cls, operations: Sequence[Operation]) -> "Requirements":
        kernels = [operation for operation in operations if isinstance(operation, Kernel)]
        looks_up = any(kernel.lookup is not None for kernel in kernels)
        return cls(
            lookup_words=LOOKUP_WORDS if looks_up else 0,
            weight_bits=max((kernel.weight_bits for kernel in kernels), default=0),
            sum_bits=max((kernel.sum_bits for kernel in kernels), default=0),
            pools=int(any(kernel.mode is Mode.MAX for kernel in kernels)),
        )


@dataclass(frozen=True)
class Schedule:
    models: Models
    engines: tuple[EngineConfig, ...]
    layout: Layout
    rows: Sequence[Sequence[Row]]  # of each engine

    @cached_property
    def stages(self) -> int:
        return 1 + max(node.owner.stage for node in self.layout.nodes)

    @cached_property
    def entries(self) -> list[list[range]]:
        """For each engine, the rows that each entry of its counters covers."""
        entries = []
        for rows in self.rows:
            starts = [index for index, row in enumerate(rows) if row.starts_counter]
            entries.append(_runs_from(starts, len(rows)))
        return entries

    @cached_property
    def runs(self) -> list[list[range]]:
        """For each engine, the `layer_runs`. They are its entries, unless the counters have run out."""
        return [layer_runs(rows) for rows in self.rows]


def layer_runs(rows: Sequence[Row]) -> list[range]:
    """Runs of consecutive rows of one layer, with the transfers that go on beside them."""
    starts: list[int] = []
    layer = None
    for index, row in enumerate(rows):
        is_transfer = row.kind is Kind.MOVE or (row.kind is Kind.LOAD and index > 0)
        if not is_transfer and (row.owner, row.operation.layer) != layer:
            layer = row.owner, row.operation.layer
            starts.append(index)
    return _runs_from(starts, len(rows))


def _runs_from(starts: list[int], end: int) -> list[range]:
    return list(map(range, starts, [*starts[1:], end]))


def _largest_index(job: Packing | Tiled | Unpacking) -> int:
    """The largest count, or the widest range of coordinates, in a row's loops."""
    if not isinstance(job, Tiled):
        return max(job.walk.counts.values())
    indices = [*job.read.counts.values(), *job.counts.values()]
    for axis, results in ((job.x, job.counts["tile"] * job.width), (job.y, job.counts["strip"] * job.height)):
        indices += [axis.start + axis.span(results), axis.source - min(0, axis.start)]
    return max(indices)
