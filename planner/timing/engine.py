"""When one engine's units end their rows, from the rows' loops and the hardware's own latencies.

An engine has a unit for each `Kind` of row. They work side by side, and take cycles from each other where they share
a port of the map buffer.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from convloom.hw.config import EngineConfig
from convloom.hw.controller import Controller
from convloom.hw.datapath.datapath import Timing
from convloom.hw.io.bursts import Bursts
from convloom.hw.io.dma import Dma
from convloom.hw.io.packer import Packer
from convloom.hw.io.unpacker import Unpacker
from convloom.hw.lib.skid import Skid
from convloom.hw.memory_port import MAX_BURST
from convloom.hw.table import Into, Kind, table_of
from convloom.planner.ir import DmaTransfer
from convloom.planner.mapping.ports import Packing, Unpacking
from convloom.planner.mapping.schedule import Row
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.target.sdram import MemoryTiming, OpenRows

_KINDS = tuple(Kind)
_LEAST_ROW_CYCLES = 2  # which even a skipped row takes


class Writes(NamedTuple):
    """Words that are written to a map buffer, evenly spread from one cycle to another."""

    first: int
    last: int
    words: int


class _Asking(NamedTuple):
    """A transfer whose DMA gives its commands, one for each burst."""

    engine: "RowTimes"
    first_command: int
    bursts: int


@dataclass
class SharedMemory:
    """The off-chip memory of a core. It serves the engines' bursts in the order of their commands."""

    timing: MemoryTiming
    free: int = 0  # the cycle from which it can serve the next
    latest: _Asking | None = None

    def __post_init__(self) -> None:
        self.open_rows = OpenRows(self.timing)


class RowTimes:
    """Follows one engine through time. Its rows are added in the order of their starts."""

    def __init__(self, config: EngineConfig, memory: SharedMemory | None) -> None:
        self.config = config
        self.memory = memory
        self.timing = Timing(config)
        self.table = table_of(config)
        self.fetch_cycles = {kind: Controller.row_cycles(config, move=kind is Kind.MOVE) for kind in Kind}
        self.landing = Controller.landing(config)

        self.start = 0  # of the latest row
        self.ends = dict.fromkeys(Kind, 0)  # when each unit lets the next row start
        self.signals: list[int] = []  # when each signal lets another engine's row start
        self.last_beat = 0  # when the latest STORE row gives it
        self.loading: Writes | None = None  # of a running LOAD row, if nothing pauses it
        self.writes: list[Writes] = []  # of any engine's COMPUTE rows, to this map buffer

        # Of the latest COMPUTE row.
        self.last_writes = Writes(first=0, last=1, words=0)
        self.idle_reads = 0  # the cycles in which it leaves the read port free
        self.write_share = 0.0  # of its cycles, in which it takes the write port

    def end(self, kind: Kind) -> int:
        """When that unit lets the next row start."""
        if kind is Kind.LOAD and self.loading:
            return self._load_end(self.loading)
        return self.ends[kind]

    def free(self) -> int:
        """When all the units are done."""
        return max(self.start + _LEAST_ROW_CYCLES, *map(self.end, _KINDS))

    def earliest(self, row: Row) -> int:
        """When this engine lets the row start: once it is fetched, and the units that it waits for are done."""
        start = self.start + self.fetch_cycles[row.kind]
        for kind in _KINDS:
            if kind not in row.beside:
                wait = row.wait if kind is Kind.COMPUTE else 0
                start = max(start, self.end(kind) + wait)
        return start

    def add(self, row: Row, start: int, *, live: bool) -> None:
        """Starts a row. One that is not `live` is skipped, but still gives its signal."""
        self.start = start
        if self.loading:
            load_end = self._load_end(self.loading)
            if load_end <= start:
                self.ends[Kind.LOAD] = load_end
                self.loading = None
        if live:
            match row.job:
                case Packing() as job:
                    self._load(job, start)
                case Unpacking() as job:
                    self._store(job, start)
                case DmaTransfer() as job:
                    self._move(job, start)
                case Tiled() as job:
                    self._compute(job, start)
        if row.signal:
            end = self.end(row.kind) if live else start + _LEAST_ROW_CYCLES
            self.signals.append(end + self.landing + 1)

    def _move(self, job: DmaTransfer, start: int) -> None:
        """A transfer takes as long as the slower of the DMA and the memory."""
        assert self.memory
        timing = self.memory.timing
        group_count, group_stride = job.groups
        line_count, line_stride = job.lines
        runs = group_count * line_count
        stride = line_stride if line_count > 1 else group_stride

        first_command = start + Dma.first_command(self.config, write=job.write)
        dma_cycles = self._dma_cycles(job, runs, first_command)
        dma_end = first_command + dma_cycles

        # The memory begins by opening an SDRAM row. If that is open already, it is as if it had begun earlier.
        memory_start: float = max(first_command, self.memory.free)
        if self.memory.open_rows.visit(job.start, job.end):
            memory_start -= timing.opening_cycles
        memory_end = memory_start + timing.opening_cycles + timing.busy_cycles(job.run, runs, stride)
        self.memory.free = max(dma_end, round(memory_end))
        bursts = runs * ceil((job.start % MAX_BURST + job.run) / MAX_BURST)
        self._take_turns(_Asking(self, first_command, bursts), memory_end - memory_start)

        if job.write:  # it is over once the queue has its last beat
            end = round(max(dma_end, memory_end - timing.queued_cycles))
            self._delay_compute(job.words, start, end)
        else:
            at_memory_pace = timing.transfer_cycles(job.run, runs, stride)
            at_dma_pace = timing.transfer_cycles(1) + dma_cycles - 1
            end = round(memory_start + max(at_memory_pace, at_dma_pace))
        self.ends[Kind.MOVE] = end + Dma.last_beat + Controller.handover

    def _take_turns(self, asking: _Asking, memory_cycles: float) -> None:
        """Bursts go between those that another engine has yet to ask for, and so delay its transfer."""
        assert self.memory
        other = self.memory.latest
        self.memory.latest = asking
        if other and other.engine is not self:
            asked = 1 + max(0, asking.first_command - other.first_command) // Bursts.period_in_run
            turns = min(max(0, other.bursts - asked), asking.bursts)
            other.engine.ends[Kind.MOVE] += round(memory_cycles * turns / asking.bursts)

    def _dma_cycles(self, job: DmaTransfer, runs: int, first_command: int) -> int:
        """What the DMA alone would take, with the cycles at the write port that it must leave to results."""
        beats = job.run * runs
        cycles = max(beats, (runs - 1) * Bursts.period(self.config))
        if job.write:
            return max(cycles, job.words * Dma.word_period)
        if job.into is Into.MAPS:
            beside_compute = min(cycles, max(0, self.ends[Kind.COMPUTE] - first_command))
            pace = (1 - self.write_share) * beats / job.words  # of its own, that the free cycles allow
            cycles += round(beside_compute * max(0, 1 - pace))
        return cycles

    def _delay_compute(self, words: int, start: int, end: int) -> None:
        """Each word that the DMA reads from `start` to `end` takes a cycle from a running COMPUTE row's reader."""
        compute_end = self.ends[Kind.COMPUTE]
        if compute_end > start:
            overlap = min(end, compute_end) - start
            stolen_reads = words * overlap // (end - start)
            self.ends[Kind.COMPUTE] += max(0, stolen_reads - self.idle_reads)

    def _load(self, job: Packing, start: int) -> None:
        first_write = start + Packer.first_shift(self.config) + Packer.latency
        last_write = first_write + job.cycles - 1
        if job.load.looped:  # its beats come from the STORE row before it
            last_write = max(last_write, self.last_beat + 2 * Skid.latency + job.tail + Packer.latency)
        self.loading = Writes(first_write, last_write, job.words)
        self.writes = [writes for writes in self.writes if writes.last > first_write]

    def _load_end(self, load: Writes) -> int:
        """Each result pauses the input for a cycle. The input then lasts longer and meets more, until that settles."""
        last_write = load.last
        while True:
            pauses = sum(
                words * max(0, min(last_write, last) - max(load.first, first)) / (last - first)
                for first, last, words in self.writes
            )
            delayed = load.last + round(pauses)
            if delayed == last_write:
                return last_write + Controller.handover
            last_write = delayed

    def _store(self, job: Unpacking, start: int) -> None:
        self.last_beat = start + Unpacker.latency(self.config, self.timing.read) + job.cycles - 1
        last_word = start + self.table.unpack.latency + len(job.walk) + self.timing.read
        self.ends[Kind.STORE] = max(self.last_beat + 1, last_word) + 1 + Controller.handover

    def _compute(self, job: Tiled, start: int) -> None:
        timing = self.timing
        drain_end = start + timing.first_step + job.cycles - 1 + timing.destination
        self.ends[Kind.COMPUTE] = drain_end + Controller.handover
        self.idle_reads = job.cycles - job.reads
        self.write_share = job.writes / job.cycles

        first_tile_end = drain_end - job.cycles + job.cycles // job.tiles
        drain_start = first_tile_end - job.periods[0]
        self.last_writes = Writes(drain_start + timing.write, drain_end + timing.write, job.writes)
