"""Schedules a model on a compact engine: its commands, and its rows in the form that the full engine's have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from convloom.hw.compact.config import LANES, CompactConfig, Op
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import Into
from convloom.planner.compact.commands import Command, CommandWriter, flash_words, with_flash
from convloom.planner.compact.layout import CompactLayout
from convloom.planner.compact.shuffles import region_of
from convloom.planner.design import Design
from convloom.planner.ir import DmaTransfer, FeatureMap, Store
from convloom.planner.mapping.assignment import Models, Owner, name_of
from convloom.planner.mapping.operands import Operands
from convloom.planner.mapping.ports import LINE
from convloom.planner.mapping.schedule import Job, Layout, MapSpace, Node, Place, Row, Schedule, operation_of
from convloom.planner.mapping.tiles import Tiled

_OWNER = Owner(engine=0, stage=0, model=0)  # there is only one of each


@dataclass(frozen=True)
class CompactSchedule(Schedule):
    """The engine runs the `commands`. The rows are for the report and the counters."""

    commands: Sequence[Command]

    @cached_property
    def runs(self) -> list[list[range]]:
        return [_rows_by_layer(self.rows[0])]

    @property
    def flash_bytes(self) -> int:
        return BEAT_BYTES * flash_words(self.commands)


def compact_schedule(models: Models, design: Design) -> CompactSchedule:
    """Schedules a model on a Design, or refuses it if it exceeds one of the Design's limits."""
    config = design.compact
    assert config
    layout = CompactLayout(models, config.map_depth, config.weight_depth)
    design.check(name_of(models), [layout.needs])
    schedule = schedule_layout(layout, config)
    # What the flash must hold is known only once the commands are written.
    design.check(name_of(models), [replace(layout.needs, memory_bytes=schedule.flash_bytes)])
    return schedule


def schedule_layout(layout: CompactLayout, config: CompactConfig) -> CompactSchedule:
    rows = _with_counter_starts([_row(job, layout.addresses) for job, _ in layout.rows], config)
    writer = CommandWriter(config)
    commands: list[Command] = []
    for index, (_, works) in enumerate(layout.rows):
        row_commands = [command for work in works for command in writer.commands(work)]
        if index > 0:  # the first row, and its entry of the counters, begin with the Program
            row_commands[0] = replace(row_commands[0], starts_row=True, starts_counter=rows[index].starts_counter)
        commands += row_commands
    commands.append(Command(Op.END, starts_counter=True))
    return CompactSchedule(
        models=tuple(layout.models),
        engines=(config,),
        layout=Layout([_node(row, layout.addresses) for row in rows], list(_spaces(layout.addresses))),
        rows=[rows],
        commands=with_flash(commands, layout.command_words),
    )


def _row(job: Job, addresses: Mapping[FeatureMap, int]) -> Row:
    """It says where its maps lie, for the checks."""
    assert not isinstance(job, DmaTransfer)
    operation = operation_of(job)
    source_pixels = job.kernel.source_pixels if isinstance(job, Tiled) else LINE
    target_pixels = job.kernel.target_pixels if isinstance(job, Tiled) else LINE
    operands = Operands(tuple(region_of(source, source_pixels, addresses[source]) for source in operation.sources))
    if not isinstance(operation, Store):
        operands = replace(operands, target=region_of(operation.target, target_pixels, addresses[operation.target]))
    return Row(job, _OWNER, operands=operands)


def _spaces(addresses: Mapping[FeatureMap, int]) -> Iterator[MapSpace]:
    for feature_map, start in addresses.items():
        yield MapSpace(feature_map, range(start, start + feature_map.words(LANES)), {_OWNER.engine})


def _with_counter_starts(rows: Sequence[Row], config: CompactConfig) -> list[Row]:
    """Each layer gets an entry of the counters, while they last."""
    entries = config.counters.depth // 2
    starts = {layer_rows.start for layer_rows in _rows_by_layer(rows)[:entries]}
    return [replace(row, starts_counter=index in starts) for index, row in enumerate(rows)]


def _rows_by_layer(rows: Sequence[Row]) -> list[range]:
    """The consecutive rows of each layer. Nothing goes on beside a row here, so each transfer stands on its own."""
    layers = [row.operation.layer for row in rows]
    starts = [index for index, layer in enumerate(layers) if index == 0 or layer != layers[index - 1]]
    return [range(start, stop) for start, stop in pairwise([*starts, len(rows)])]


def _node(row: Row, addresses: Mapping[FeatureMap, int]) -> Node:
    """The row, with the places that it reads and writes."""
    places: list[Place] = []
    assert not isinstance(row.operation, DmaTransfer)
    for feature_map in row.operation.maps:
        start = addresses[feature_map]
        places.append(((_OWNER.engine, Into.MAPS), range(start, start + feature_map.words(LANES))))
    if isinstance(row.operation, Store):
        return Node((row.job,), _OWNER, reads=tuple(places), writes=(), queues=())
    target, *sources = places
    return Node((row.job,), _OWNER, reads=tuple(sources), writes=(target,), queues=())
