"""A model as the compact engine's work: where its maps lie, what each row does, and what a Design needs for that."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from convloom.hw.compact.config import LANES, OnePixel, Op
from convloom.model.errors import ConvloomError
from convloom.planner.compact.commands import PortTransfer, Work
from convloom.planner.compact.runs import DatapathRun, kernel_runs
from convloom.planner.compact.shuffles import alignment_period, as_stream, in_stream_order, packing_runs, unpacking_runs
from convloom.planner.ir import FeatureMap, Kernel, Load, Operation, Store
from convloom.planner.lowering.lower import Lowered
from convloom.planner.mapping.assignment import Models
from convloom.planner.mapping.ports import Packing, Unpacking, pack_first_layer
from convloom.planner.mapping.schedule import Job, Requirements
from convloom.planner.mapping.sub_kernel import SubKernel
from convloom.planner.mapping.tiles import Tiled, plain_axes
from convloom.planner.memory.allocator import lifetimes, pack, times

_MOST_PACKING_RUNS = 64  # past these, their commands take more space than packing a first layer is worth


class RowWork(NamedTuple):
    """The job of one row of the schedule, and what the compact engine does for it."""

    job: Job
    work: list[Work]


class CompactLayout:
    """The model of one Program, in a RAM of `ram_words`, with a weight buffer that holds `weight_depth` steps.

    The maps lie at the top of the RAM, and leave `command_words` below them.
    """

    def __init__(self, models: Models, ram_words: int, weight_depth: int) -> None:
        if len(models) > 1:
            raise ConvloomError("A compact engine runs one model at a time. Leave out --interleave.")
        self.models = models
        self.weight_depth = weight_depth
        self.operations = _operations(models[0])

        lives = lifetimes(self.operations)
        self._stream_buffers: dict[Operation, FeatureMap] = {}
        for operation, time in zip(self.operations, times(self.operations), strict=True):
            if buffer := _stream_buffer(operation):
                self._stream_buffers[operation] = buffer
                lives[buffer] = [time]
        placement = pack({feature_map: feature_map.words(LANES) for feature_map in lives}, lives, ())
        self.map_words = placement.words
        self.command_words = ram_words - placement.words
        self.addresses = {feature_map: self.command_words + start for feature_map, start in placement.addresses.items()}

    @cached_property
    def rows(self) -> list[RowWork]:
        """One for each operation, but a reshape is all in its Load's row."""
        rows = []
        for index, operation in enumerate(self.operations):
            if isinstance(operation, Kernel):
                whole = SubKernel.whole(operation, LANES)
                job = Tiled(operation, whole, OnePixel(), *plain_axes(operation, whole), height=1, reuse_depth=0)
                rows.append(RowWork(job, list(kernel_runs(job, self.addresses, self.weight_depth))))
            elif isinstance(operation, Load):
                # A reshape's Load takes the map of the Store before it.
                reshaped = self.operations[index - 1].sources[0] if operation.looped else None
                rows.append(RowWork(Packing(operation, LANES), list(self._load(operation, reshaped))))
            elif not operation.looped:
                rows.append(RowWork(Unpacking(operation, LANES), list(self._store(operation))))
        return rows

    def _load(self, load: Load, reshaped: FeatureMap | None) -> Iterator[Work]:
        """Gets the bytes in the stream's order, from the input or from the `reshaped` map, and then packs them."""
        job = Packing(load, LANES)
        target = self.addresses[load.target]
        stream = self._stream_address(load)
        needs_packing = stream != target
        if reshaped is None:
            yield PortTransfer(Op.INPUT, stream, job.beats)
        elif needs_packing and in_stream_order(reshaped):  # they can be packed from where they lie
            stream = self.addresses[reshaped]
        else:
            yield from unpacking_runs(reshaped, self.addresses[reshaped], stream)
        if needs_packing:
            yield from packing_runs(job, stream, target)

    def _store(self, store: Store) -> Iterator[Work]:
        source = self.addresses[store.source]
        stream = self._stream_address(store)
        if stream != source:
            yield from unpacking_runs(store.source, source, stream)
        yield PortTransfer(Op.OUTPUT, stream, Unpacking(store, LANES).beats, store.more)

    def _stream_address(self, port: Load | Store) -> int:
        """Where its bytes lie in the stream's order: in its buffer, or else in its map."""
        return self.addresses[self._stream_buffers.get(port, port.maps[0])]

    @cached_property
    def needs(self) -> Requirements:
        runs = [work for row in self.rows for work in row.work if isinstance(work, DatapathRun)]
        return replace(
            Requirements.of_arithmetic(self.operations),
            map_words=self.map_words + 1,  # one word of the RAM at least is a command's
            weight_words=max((len(run.weights) for run in runs), default=0),
            index_bits=max((run.index_bits for run in runs), default=0),
        )


def _stream_buffer(operation: Operation) -> FeatureMap | None:
    """The map in which a port's bytes wait in the stream's order, if its own map has another order."""
    if isinstance(operation, Load) and (operation.cut or not in_stream_order(operation.target)):
        return FeatureMap(operation.name, pixels=Packing(operation, LANES).beats, channels=LANES)
    if isinstance(operation, Store) and not operation.looped and not in_stream_order(operation.source):
        return as_stream(operation.source)
    return None


def _operations(model: Lowered) -> tuple[Operation, ...]:
    """The model's operations, with its first layers packed if that takes few runs."""
    # No spare map is kept for another retraining, since the commands can give way to it.
    plain = tuple(
        replace(operation, spare=None) if isinstance(operation, Kernel) else operation for operation in model.operations
    )
    packed = pack_first_layer(plain, OnePixel())
    packings = [operation.cut for operation in packed if isinstance(operation, Load) and operation.cut]
    run_count = sum(packing.words * alignment_period(packing.length) for packing in packings)
    return packed if run_count <= _MOST_PACKING_RUNS else plain
