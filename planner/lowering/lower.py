"""From a graph to the operations of an engine, and the steps left to the host."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from convloom.model.ends import split_ends
from convloom.model.errors import ConvloomError
from convloom.model.graph import (
    Add,
    AveragePool,
    Concat,
    Conv,
    Gather,
    Graph,
    Layer,
    Linear,
    Lookup,
    MaxPool,
    Mean,
    Mul,
    Reshape,
    Tensor,
    Transpose,
    Weighted,
    WithConstant,
)
from convloom.planner.ir import Kernel, Load, Operation, Store, copy
from convloom.planner.lowering.add import lower_add
from convloom.planner.lowering.average import lower_average
from convloom.planner.lowering.builder import Builder
from convloom.planner.lowering.channel_pad import is_channel_pad, lower_channel_pad
from convloom.planner.lowering.conv import lower_max_pool, lower_weighted
from convloom.planner.lowering.data_movement import lower_concat, lower_move
from convloom.planner.lowering.fusing import fuse_pools, fuse_tables
from convloom.planner.lowering.mul import lower_product
from convloom.planner.lowering.overflow import check_overflow
from convloom.planner.lowering.phases import lower_resize, lower_transposed, resize_factors, spreads
from convloom.planner.lowering.pointwise import lower_linear
from convloom.planner.lowering.rewrites import fold
from convloom.planner.lowering.with_constant import lower_constant


@dataclass(frozen=True)
class Lowered:
    """A model as the operations of an engine, whatever its shape, and the layers that are left to the host."""

    graph: Graph
    operations: tuple[Operation, ...]
    fused: tuple[Operation, ...]  # the same, with 2×2 max pools folded in, for arrays of even width
    scaling: tuple[Layer, ...]  # what the host does to the model's inputs
    inputs: tuple[Tensor, ...]  # what the hardware then takes, one after the other
    results: tuple[Tensor, ...]  # what it gives
    host: tuple[Layer, ...]  # what the host then does to those

    @cached_property
    def layers(self) -> list[tuple[Kernel, ...]]:
        """The kernels of each layer."""
        kernels = (operation for operation in self.fused if isinstance(operation, Kernel))
        return [tuple(layer) for _, layer in groupby(kernels, lambda kernel: kernel.layer)]


def lower(graph: Graph, scale_bits: int) -> Lowered:
    """Leaves the graph's ends to the host, rewrites and checks the rest, makes each layer's kernels, and fuses them."""
    ends = split_ends(graph)
    core = fold(ends.core, scale_bits)
    _check_outputs(core)
    check_overflow(core, scale_bits)
    builder = Builder(core.inputs, scale_bits)
    spread_maps = spreads(core)
    for layer in core.layers:
        builder.begin_layer()
        if isinstance(layer, Conv) and layer.inputs[0] in spread_maps:
            builder.add(*lower_transposed(layer, spread_maps[layer.inputs[0]], builder))
        elif layer.output not in spread_maps:
            _lower_layer(layer, builder)
    stores = _stores(core.outputs, builder)
    loads = _loads(core.inputs, builder)
    operations = fuse_tables([*loads, *builder.operations, *stores], builder.tables)
    return Lowered(
        graph=graph,
        operations=operations,
        fused=fuse_pools(operations),
        scaling=ends.before,
        inputs=core.inputs,
        results=core.outputs,
        host=ends.after,
    )


def _check_outputs(core: Graph) -> None:
    unquantized = [tensor.name for tensor in core.outputs if tensor.dtype != np.int8]
    if unquantized:
        raise ConvloomError(
            f"{core.name} takes {', '.join(unquantized)} from its input to its output without quantizing it, and the "
            "hardware carries only int8. Cut that path out of the model."
        )


def _loads(inputs: tuple[Tensor, ...], builder: Builder) -> list[Load]:
    """They are made last, since the first layer that reads an input decides which pixels it is loaded as."""
    layer = builder.new_id()
    return [Load("input", builder.map_of(tensor), layer=layer) for tensor in inputs]


def _stores(outputs: tuple[Tensor, ...], builder: Builder) -> list[Store]:
    layer = builder.new_id()
    return [Store("output", builder.map_of(tensor), more=tensor is not outputs[-1], layer=layer) for tensor in outputs]


def _lower_layer(layer: Layer, builder: Builder) -> None:
    """Adds the layer's kernels to the builder, after any reshapes that they need."""
    match layer:
        case Reshape():
            builder.maps[layer.output] = builder.maps[layer.inputs[0]]
        case Gather() if is_channel_pad(layer):
            builder.add(lower_channel_pad(layer, builder))
        case Gather() if factors := resize_factors(layer):
            builder.add(*lower_resize(layer, factors, builder))
        case Gather() | Transpose():
            lower_move(layer, builder)
        case Concat():
            lower_concat(layer, builder)
        case Weighted():
            builder.add(lower_weighted(layer, builder))
        case MaxPool():
            builder.add(lower_max_pool(layer, builder))
        case AveragePool() | Mean():
            (source,), target = builder.matching_maps(layer, layer.output.shape[-1])
            builder.add(*lower_average(layer, source, target, builder.scale_bits))
        case Add():
            sources, target = builder.matching_maps(layer)
            builder.add(*lower_add(layer, sources, target, builder.scale_bits))
        case Mul():
            sources, target = builder.matching_maps(layer)
            builder.add(*lower_product(layer, sources, target, builder.scale_bits))
        case Linear():
            builder.add(lower_linear(layer, builder))
        case WithConstant():
            builder.add(*lower_constant(layer, builder))
        case Lookup():
            (source,), target = builder.matching_maps(layer)
            builder.add_table(replace(copy(layer.name, source, target), lookup=layer.table.clip(*layer.clamp)))
        case _:
            raise NotImplementedError(type(layer).__name__)
