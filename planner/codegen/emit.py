"""Writes a schedule's layer table, weights and scales as the beats of a Program, in the form that `Loader` takes."""

import zlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from convloom.hw.loader import BLOCK_BEATS, Header, Target
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.scheduler import Settings
from convloom.planner.codegen.constants import Bytes, Words
from convloom.planner.codegen.layer_table import encode_rows
from convloom.planner.codegen.program import Ends, Program
from convloom.planner.ir import Kernel
from convloom.planner.mapping.schedule import Block, Schedule
from convloom.planner.memory.paging import StreamedSchedule

Tables = list[list[bytes]]  # each engine's rows


def emit_program(schedule: Schedule, design_id: int) -> Program:
    tables = [list(encode_rows(schedule, config)) for config in schedule.engines]
    entries = _entries_of(schedule, tables)
    body = b"".join([_beat(design_id), *entries, _end_entry(schedule)])
    beats = np.frombuffer(body + _beat(zlib.crc32(body)), "<u4")
    return Program(beats, tuple(Ends.of(model.inputs, model.results) for model in schedule.models))


def _entries_of(schedule: Schedule, tables: Tables) -> Iterator[bytes]:
    """Each engine gets the first page of its table and its pinned constants. Off-chip memory gets all else."""
    stored_rows = []
    for engine, rows in enumerate(tables):
        if isinstance(schedule, StreamedSchedule) and schedule.rows[engine]:
            stored_rows += rows
            yield _table_entries(engine, rows[: len(schedule.pages[engine][0])])
        else:
            yield _table_entries(engine, rows)

    @lru_cache(1)  # a kernel's blocks come together
    def words_of(kernel: Kernel, engine: int) -> Words:
        return Words(kernel, schedule.engines[engine])

    port_bytes = schedule.engines[0].port_bytes

    def beats_of(block: Block) -> Bytes:
        return _in_beats(words_of(block.kernel, block.owner.engine).of(block.into, block.constants), port_bytes)

    layout = schedule.layout
    for block, words in layout.pinned.items():
        yield _entries(block.owner.engine, Target[block.into.name], beats_of(block), words.start)
    if isinstance(schedule, StreamedSchedule):
        streamed = [beats_of(block).tobytes() for block in layout.streamed]
        table = _in_beats(_table_words(stored_rows), port_bytes).tobytes()
        start = min(layout.streamed.values(), default=layout.memory_beats)
        yield _memory_entries(start, b"".join([*streamed, table]), port_bytes)


def _memory_entries(start: int, contents: bytes, port_bytes: int) -> bytes:
    """From the beat `start` of off-chip memory. The loader writes that in whole bursts."""
    lead = start % BLOCK_BEATS
    image = bytes(lead * port_bytes) + contents
    burst_bytes = BLOCK_BEATS * port_bytes
    bursts = np.frombuffer(image + bytes(-len(image) % burst_bytes), "u1").reshape(-1, burst_bytes)
    return _entries(0, Target.MEMORY, bursts, start - lead, BLOCK_BEATS)


def _table_entries(engine: int, rows: list[bytes]) -> bytes:
    return _entries(engine, Target.TABLE, _table_words(rows))


def _table_words(rows: list[bytes]) -> Bytes:
    return np.frombuffer(b"".join(rows), "u1").reshape(-1, BEAT_BYTES)


def _end_entry(schedule: Schedule) -> bytes:
    """It also carries the scheduler's settings."""
    later_stages = (1 << (schedule.stages - 1)) - 1
    settings = Settings.const({"tagged": len(schedule.models) > 1, "later_stages": later_stages})
    return _beat(Header.const({"target": Target.END, "address": settings.as_bits()}).as_bits())


def _entries(engine: int, target: Target, words: Bytes, start: int = 0, step: int = 1) -> bytes:
    """Each word, behind a header with its address."""
    headers = Header.const({"engine": engine, "target": target}).as_bits() + start + step * np.arange(len(words))
    return np.hstack([headers.astype("<u4")[:, None].view("u1"), words]).tobytes()


def _in_beats(words: Bytes, beat_bytes: int) -> Bytes:
    """Filled up to whole beats."""
    return np.pad(words, ((0, 0), (0, -words.shape[-1] % beat_bytes)))


def _beat(value: int) -> bytes:
    return value.to_bytes(BEAT_BYTES, "little")
