"""Schedules models that use off-chip memory, and cuts their rows into pages of the layer table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from convloom.hw.config import EngineConfig
from convloom.hw.loader import BLOCK_BEATS
from convloom.hw.table import Into, Kind, table_of
from convloom.planner.ir import DmaTransfer
from convloom.planner.mapping.assignment import Models
from convloom.planner.mapping.schedule import Layout, Row, Schedule
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.timing.list_scheduler import order, with_counter_starts


@dataclass(frozen=True)
class StreamedSchedule(Schedule):
    """Off-chip memory holds the external maps, then the streamed constants, and then each engine's rows."""

    plan: MemoryPlan
    pages: Sequence[Sequence[range]]  # of each engine's rows; a single page stays in the table
    memory_bytes: int


def stream(models: Models, engines: tuple[EngineConfig, ...], plan: MemoryPlan, layout: Layout) -> StreamedSchedule:
    tables = []
    all_pages = []
    address = layout.memory_beats
    for config, rows in zip(engines, order(layout, engines, plan.memory), strict=True):
        rows = _with_joined_fetches(rows)
        pages = _paginate([*(replace(row, first=True) for row in rows[:1]), *rows[1:]], config, address)
        tables.append(with_counter_starts([row for page in pages for row in page], config))
        edges = list(accumulate(map(len, pages), initial=0))
        all_pages.append(list(map(range, edges, edges[1:])))
        address += sum(row.beats(config) for row in tables[-1])
    memory_bytes = (address + BLOCK_BEATS) * engines[0].port_bytes
    return StreamedSchedule(models, engines, layout, tables, plan, all_pages, memory_bytes)


def _with_joined_fetches(rows: list[Row]) -> list[Row]:
    """Pieces of a block of constants become one MOVE again, where no other row has come between them."""
    joined: list[Row] = []
    for row in rows:
        before = joined[-1].job if joined else None
        piece = row.job
        waits_only_for_the_dma = row.beside == frozenset(Kind) - {Kind.MOVE} and not row.after
        if isinstance(before, DmaTransfer) and isinstance(piece, DmaTransfer) and waits_only_for_the_dma:
            is_next_piece = piece.continues and (before.into, before.end) == (piece.into, piece.start)
            if is_next_piece and not row.wait:
                whole = replace(before, words=before.words + piece.words, run=before.run + piece.run)
                joined[-1] = replace(joined[-1], job=whole)
                continue
        joined.append(row)
    return joined


def _paginate(rows: list[Row], config: EngineConfig, address: int) -> list[list[Row]]:
    """Where the rows exceed the table, they run from its two halves in turn, and each page fetches the next."""
    if sum(row.beats(config) for row in rows) <= config.table.depth:
        return [rows]
    half = config.table.depth // 2
    move_beats = table_of(config).move_beats
    pages: list[list[Row]] = []
    room = 0
    for row in rows:
        if row.beats(config) > room:
            pages.append([])
            room = half - move_beats
        pages[-1].append(row)
        room -= row.beats(config)
    if len(pages) % 2:  # the first page must come round to the lower half again
        middle = len(pages[1]) // 2  # not the first page, whose first row must stay ahead of the page's own MOVE
        pages[1:2] = pages[1][:middle], pages[1][middle:]

    sizes = [move_beats + sum(row.beats(config) for row in page) for page in pages]
    starts = list(accumulate(sizes, initial=address))
    for number, page in enumerate(pages):
        ahead = (number + 1) % len(pages)
        move = DmaTransfer("table", Into.TABLE, ahead % 2 * half, sizes[ahead], starts[ahead], sizes[ahead])
        moves = [index for index, row in enumerate(page) if row.short]
        # A later MOVE shows that this one is over. With none, the page's last row must wait for it.
        last = page[-1] if moves else replace(page[-1], beside=page[-1].beside - {Kind.MOVE})
        page[-1] = replace(last, ends_page=True)
        fetch = Row(move, last.owner, frozenset(Kind) - {Kind.MOVE}, always=True)
        page.insert(moves[0] if moves else min(1, len(page) - 1), fetch)
    return pages
