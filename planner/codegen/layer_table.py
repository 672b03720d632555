"""A schedule's rows, as the bits of the layer table. `hw/table.py` says what each field means."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from amaranth.lib import data

from convloom.hw.config import EngineConfig
from convloom.hw.lib.address_generator import Walk
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import LOOKUP_WORDS, Into, Kind, table_of
from convloom.planner.ir import DmaTransfer, Mode
from convloom.planner.mapping.operands import Operands, read_walk, step_walk, write_walk
from convloom.planner.mapping.ports import Packing, Unpacking
from convloom.planner.mapping.schedule import Job, Row, Schedule
from convloom.planner.mapping.tiles import Tiled

Fields = dict[str, Any]


def encode_rows(schedule: Schedule, config: EngineConfig) -> Iterator[bytes]:
    table = table_of(config)
    row_bytes = table.row_beats * BEAT_BYTES
    rows = schedule.rows[config.in_core.number]
    if not rows:  # it still has to end each round
        yield pack(table.row, {"final": 1, "kind": Kind.COMPUTE}).to_bytes(row_bytes, "little")
    encoder = _Encoder(config)
    for row, following in zip_longest(rows, rows[1:]):
        whole = pack(table.row, encoder.row(row, following)).to_bytes(row_bytes, "little")
        yield whole[-row.beats(config) * BEAT_BYTES :]  # a short row has only the last beats


def pack(layout: data.Layout, fields: Fields | list[int]) -> int:
    """As `layout.const`, but a value that does not fit is an error, not cut short."""
    bits = 0
    for name, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
        field = layout[name]
        number = pack(field.shape, value) if isinstance(value, dict | list) else int(getattr(value, "value", value))
        modulus = 1 << field.width
        low = -modulus // 2 if getattr(field.shape, "signed", False) else 0
        if not low <= number < low + modulus:
            raise OverflowError(f"{name} = {number} does not fit in {field.width} bits")
        bits |= (number % modulus) << field.offset
    return bits


class _Encoder:
    """Gives the fields of one engine's rows."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.table = table_of(config)

    def row(self, row: Row, following: Row | None) -> Fields:
        in_core = self.config.in_core
        other_engines = (engine for engine in range(in_core.engines) if engine != in_core.number)
        fields = {
            "job": {row.kind.name.lower(): self._job(row.job, row.operands)},
            "kind": row.kind,
            "final": following is None,
            "wait": row.wait,
            "beside": sum(1 << kind.value for kind in row.beside),
            "starts_counter": row.starts_counter,
            "stages": 1 << row.owner.stage,
            "model": row.owner.model,
            "signal": row.signal,
            "after": [row.after.get(engine, 0) for engine in other_engines],
        }
        if self.config.off_chip:
            fields["always"] = row.always
            fields["ends_page"] = row.ends_page
            fields["short_next"] = following is not None and following.short
        return fields

    def _job(self, job: Job, operands: Operands) -> Fields:
        match job:
            case Tiled():
                return {
                    "reader": self._reader(job, operands),
                    "stepper": self._stepper(job, operands),
                    "taps": job.lags,
                    "writer": self._writer(job, operands),
                    "output": self._output(job, operands),
                }
            case Packing():
                walk = self.table.pack.fields(write_walk(job, operands))
                return {"walk": walk, "padding": job.cut.padding, "beats": job.beats, "looped": job.load.looped}
            case Unpacking():
                walk = self.table.unpack.fields(read_walk(job, operands))
                return {"walk": walk, "beats": job.beats, "looped": job.store.looped, "more": job.store.more}
            case DmaTransfer():
                return self._transfer(job)

    def _transfer(self, job: DmaTransfer) -> Fields:
        group_count, group_step = job.groups
        line_count, line_step = job.lines
        address = {"start": job.start, "group": group_step, "line": line_step}
        runs = Walk({"group": group_count, "line": line_count}, {"address": address})
        return {
            "walk": self.table.runs.fields(runs),
            "run": job.run - 1,
            "write": job.write,
            "into": job.into,
            "address": job.address,
            "words": job.words,
        }

    def _reader(self, job: Tiled, operands: Operands) -> Fields:
        kernel = job.kernel
        return {
            "walk": self.table.read.fields(read_walk(job, operands)),
            "width": job.x.source,
            "height": job.y.source,
            "padding": kernel.padding,
            "pool": kernel.mode is Mode.MAX,
            "read_ahead": job.read_ahead,
        }

    def _stepper(self, job: Tiled, operands: Operands) -> Fields:
        kernel = job.kernel
        slices, last_slices = ({"limit": count - 1, "repeats": count > 1} for count in job.slices)
        drain, last_drain = (
            {"period": period, "last_chunk": chunks - 1} for period, chunks in zip(job.periods, job.chunks, strict=True)
        )
        return {
            "walk": self.table.step.fields(step_walk(job, operands)),
            "slices": slices,
            "last_slices": last_slices,
            "drain": drain,
            "last_drain": last_drain,
            "depthwise": kernel.mode is not Mode.DENSE,
            "narrow": kernel.mode is Mode.DENSE or kernel.packed,
        }

    def _writer(self, job: Tiled, operands: Operands) -> Fields:
        assert operands.target
        kernel = job.kernel
        past_tile, past_strip = job.past
        fields: Fields = {
            "walk": self.table.drain.fields(write_walk(job, operands)),
            "pool": kernel.pooled,
            "by_channel": len(kernel.scales.m) > 1,
            "past_tile": past_tile,
            "past_strip": past_strip,
            "to": sum(1 << engine for engine in operands.target.engines),
        }
        if self.config.off_chip:
            fields["resume"] = job.resumes
            fields["suspend"] = job.suspends
        if job.adds:
            fields["adds"] = 1
        return fields

    def _output(self, job: Tiled, operands: Operands) -> Fields:
        kernel = job.kernel
        tables = {into: held.start // LOOKUP_WORDS for into, held in operands.constants.items()}
        low, high = kernel.clamp
        fields: Fields = {"zero_point": kernel.zero_point, "low": low, "high": high, "even": kernel.even}
        if kernel.residual:
            low, high = kernel.residual.clamp
            padding = kernel.residual.padding
            fields["residual"] = {
                "table": tables[Into.RESIDUALS],
                "on": 1,
                "padding": padding,
                "low": low,
                "high": high,
            }
        if kernel.lookup is not None:
            fields["lookup"] = {"table": tables[Into.LOOKUPS], "on": 1}
        return fields
