"""Puts a layout's nodes in the order that overlaps them best, and works out what each row must wait for."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from convloom.hw.config import EngineConfig
from convloom.hw.controller import Controller
from convloom.hw.datapath.datapath import Timing
from convloom.hw.io.dma import Dma
from convloom.hw.lib.address_generator import Walk
from convloom.hw.table import Into, Kind, table_of
from convloom.planner.ir import DmaTransfer
from convloom.planner.mapping.assignment import Owner
from convloom.planner.mapping.operands import read_walk, write_walk
from convloom.planner.mapping.ports import Packing, Unpacking
from convloom.planner.mapping.schedule import Job, Layout, Node, Row, kind_of, layer_runs
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.target.sdram import MemoryTiming
from convloom.planner.timing.dependences import Dependences, overlap
from convloom.planner.timing.model import Timeline


def order(layout: Layout, engines: Sequence[EngineConfig], memory: MemoryTiming | None) -> list[list[Row]]:
    """Each engine's rows. Of the nodes that may go next, it is always the one that can start first."""
    nodes = layout.nodes
    timeline = Timeline(engines, memory)
    dependences = Dependences(nodes)
    tables = [_Table(config, dependences) for config in engines]
    signal_counts: dict[Node, int] = {}  # of its engine, once the node is over
    blockers = {node: len(dependences.predecessors(node)) for node in nodes}
    rank = _ranks(nodes)
    # For each engine, the nodes that nothing blocks, with the rows that they would be if they came next.
    ready: list[dict[Node, Row | None]] = [{} for _ in engines]
    for node in nodes:
        if not blockers[node]:
            ready[node.owner.engine][node] = None
    for _ in nodes:
        options = []
        for table, rows in zip(tables, ready, strict=True):
            for node in rows:
                row = rows[node] = rows[node] or table.first_row(node, signal_counts)
                options.append((timeline.earliest(row), rank[node], node, row))
        _, _, chosen, first_row = min(options)
        engine = chosen.owner.engine
        for row in tables[engine].add(chosen, first_row):
            timeline.add(row)
        signal_counts[chosen] = tables[engine].signals
        ready[engine] = {node: None for node in ready[engine] if node is not chosen}
        for successor in dependences.successors[chosen]:
            blockers[successor] -= 1
            if not blockers[successor]:
                ready[successor.owner.engine][successor] = None
    return [table.rows for table in tables]


def _ranks(nodes: Sequence[Node]) -> dict[Node, tuple[float, int]]:
    """Breaks ties. An engine first serves the stage that leaves more of its work to others, to keep those busy."""
    engine_cycles = Counter[Owner]()
    stage_cycles = Counter[tuple[int, int]]()
    for node in nodes:
        job = node.jobs[0]
        cycles = job.cycles if isinstance(job, Tiled) else 1
        engine_cycles[node.owner] += cycles
        stage_cycles[node.owner.stage, node.owner.model] += cycles
    ranks = {}
    for index, node in enumerate(nodes):
        share = engine_cycles[node.owner] / stage_cycles[node.owner.stage, node.owner.model]
        ranks[node] = share, index
    return ranks


def _ports(jobs: Iterable[Job]) -> set[str]:
    """Those of the map buffer that the jobs cannot share."""
    ports = set()
    for job in jobs:
        if isinstance(job, DmaTransfer):
            if job.into is Into.MAPS:
                ports.add("read" if job.write else "write")
        elif isinstance(job, Packing):
            ports.add("write")
        elif isinstance(job, Unpacking):
            ports |= {"reader", "read"}
        else:
            ports.add("reader")
    return ports


def least_wait(config: EngineConfig) -> int:
    """Of a COMPUTE row, so that the row after it cannot overtake the results of the one before."""
    table = table_of(config)
    first_read = Controller.row_cycles(config) + min(table.read.latency, table.unpack.latency)
    if config.off_chip:
        first_read = min(first_read, Controller.row_cycles(config, move=True) + Dma.first_read(config))
    return max(0, Timing(config).write - Controller.handover - first_read)


class _Table:
    """The rows of one engine so far."""

    def __init__(self, config: EngineConfig, dependences: Dependences) -> None:
        self.config = config
        self.dependences = dependences
        self.landing = Timing(config).write - Controller.handover  # from a COMPUTE row's end to its last write
        self.least_wait = least_wait(config)
        self.rows: list[Row] = []
        self.latest: dict[Kind, tuple[Node, set[str]]] = {}  # of each unit, with the ports that it holds
        self.signals = 0

    def first_row(self, node: Node, signal_counts: dict[Node, int]) -> Row:
        """If the node came next."""
        needed = self.dependences.needed[node]
        signalling = self.dependences.signalling
        after: dict[int, int] = {}
        for other in needed:
            engine = other.owner.engine
            if engine != node.owner.engine:
                after[engine] = max(after.get(engine, 0), signal_counts[other])

        signals = node in signalling
        ports = _ports(node.jobs)
        beside = set(Kind).difference(map(kind_of, node.jobs))
        for kind, (running, held) in self.latest.items():
            # Signals are only counted, so they must come in their order.
            if running in needed or ports & held or (signals and running in signalling):
                beside.discard(kind)

        wait = self._wait(node)
        if isinstance(node.jobs[0], Tiled):
            wait = max(wait, self.least_wait)
        if wait:
            beside.discard(Kind.COMPUTE)
        signal = signals and len(node.jobs) == 1
        return Row(node.jobs[0], node.owner, frozenset(beside), wait, after, signal, operands=node.operands)

    def add(self, node: Node, first_row: Row) -> list[Row]:
        """Returns the node's rows."""
        signals = node in self.dependences.signalling
        rows = [first_row]
        rows += [Row(job, node.owner, frozenset(Kind), signal=signals, operands=node.operands) for job in node.jobs[1:]]
        ports = _ports(node.jobs)
        for row in rows:
            self.latest[row.kind] = node, ports
        self.rows += rows
        if signals:
            self.signals += 1
        return rows

    def _wait(self, node: Node) -> int:
        """The cycles that keep its first reads and writes behind the last writes of the COMPUTE row before it."""
        if Kind.COMPUTE not in self.latest:
            return 0 if self.rows else self.landing  # the last round's results may still be on their way
        job = node.jobs[0]
        before, _ = self.latest[Kind.COMPUTE]
        writer = before.jobs[0]
        assert isinstance(writer, Tiled)
        # A fused ADD reads on while its results drain.
        needs_those_reads_over = isinstance(job, Unpacking) or overlap(before.reads, node.writes)
        if writer.adds and needs_those_reads_over and not isinstance(job, Tiled):
            return self.landing
        # One COMPUTE row's writes cannot overtake another's.
        touched = node.reads if isinstance(job, Tiled) else node.reads + node.writes
        if not overlap(before.writes, touched):
            return 0
        if not isinstance(job, Tiled | Unpacking) or len(node.jobs) > 1:
            return self.landing
        wait = self._wait_for_words(writer, write_walk(writer, before.operands), job, read_walk(job, node.operands))
        if isinstance(job, Tiled) and job.adds:
            wait = max(wait, self.landing - Timing(self.config).first_skip)
        return wait

    def _wait_for_words(self, writer: Tiled, writes: Walk, reader: Tiled | Unpacking, reads: Walk) -> int:
        """Only as long as the reader's first words need, if they are among the writer's last."""
        table = table_of(self.config)
        nest = table.read if isinstance(reader, Tiled) else table.unpack
        gap = self.landing - nest.latency
        chunks = min(writer.chunks)
        before_the_end = np.arange(min(ceil(gap / chunks), len(writes)))
        after_the_start = np.arange(min(gap, len(reads)))
        written = table.drain.trace(writes, "address", len(writes) - 1 - before_the_end)
        read = nest.trace(reads, "address", after_the_start)
        waits = gap - chunks * before_the_end[:, None] - after_the_start
        return int(waits[written[:, None] == read].max(initial=0))


def with_counter_starts(rows: Sequence[Row], config: EngineConfig) -> list[Row]:
    """Each run of a layer's rows gets an entry of the counters, while they last, with the transfers beside it."""
    entries = table_of(config).counters.depth // 2
    starts = {run.start for run in layer_runs(rows)[:entries]}
    return [replace(row, starts_counter=index in starts) for index, row in enumerate(rows)]
