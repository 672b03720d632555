"""The bytes that cross the port to off-chip memory in one inference. A compact engine's come from the flash."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convloom.hw.compact.config import Op
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import Into
from convloom.planner.compact.commands import split_at_flash
from convloom.planner.compact.schedule import CompactSchedule
from convloom.planner.ir import DmaTransfer, LayerId
from convloom.planner.mapping.schedule import Schedule

_KINDS = ("weights", "scales", "lookups", "maps_read", "maps_written", "table")
_KIND_READ_INTO = {
    Into.WEIGHTS: "weights",
    Into.SCALES: "scales",
    Into.LOOKUPS: "lookups",
    Into.RESIDUALS: "lookups",
    Into.MAPS: "maps_read",
    Into.TABLE: "table",
}
_KIND_OF_PAYLOAD = {Op.WEIGHTS: "weights", Op.SCALES: "scales", Op.LOOKUP: "lookups"}


class Crossing(NamedTuple):
    """Bytes that cross the port together."""

    layer: LayerId  # that they serve; empty for a page of the layer table, which serves many
    kind: str
    bytes: int


def crossings_of(schedule: Schedule, model: int) -> list[Crossing]:
    if isinstance(schedule, CompactSchedule):
        return list(_flash_reads(schedule))
    return list(_moves(schedule, model))


def bytes_by_kind(crossings: Iterable[Crossing]) -> dict[str, int]:
    """Of each kind, and their `total`."""
    counts = Counter[str]()
    for crossing in crossings:
        counts[crossing.kind] += crossing.bytes
    return {kind: counts[kind] for kind in _KINDS} | {"total": counts.total()}


def _moves(schedule: Schedule, model: int) -> Iterator[Crossing]:
    """Where models are interleaved, each inference fetches the pages of them all."""
    for config, rows in zip(schedule.engines, schedule.rows, strict=True):
        for row in rows:
            transfer = row.job
            if isinstance(transfer, DmaTransfer) and (row.always or row.owner.model == model):
                kind = "maps_written" if transfer.write else _KIND_READ_INTO[transfer.into]
                yield Crossing(transfer.layer, kind, transfer.beats * config.port_bytes)


def _flash_reads(schedule: CompactSchedule) -> Iterator[Crossing]:
    """The commands are a compact engine's layer table, so all but their constants count as that."""
    in_ram, in_flash = split_at_flash(schedule.commands)
    row = sum(command.starts_row for command in in_ram)
    for command in in_flash:
        if command.starts_row:
            row += 1
        layer = schedule.rows[0][row].operation.layer
        yield Crossing(layer, "table", BEAT_BYTES)
        yield Crossing(layer, _KIND_OF_PAYLOAD.get(command.op, "table"), len(command.payload))
