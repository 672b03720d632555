"""From a graph to the operations of an engine, and the steps left to the host."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import singledispatchmethod
from typing import Any

import numpy as np

from convloom.model.arithmetic import quantize_multiplier
from convloom.model.ends import split_ends
from convloom.model.errors import ConvloomError
from convloom.model.forms import ungrouped
from convloom.model.graph import (
    Add,
    AveragePool,
    Conv,
    Dense,
    Depthwise,
    Graph,
    Layer,
    MaxPool,
    Reshape,
    Rounding,
    Tensor,
    Weighted,
    Window,
    WithConstant,
)

from .add import lower_add
from .average import lower_average
from .constants import lower_constant
from .operations import Kernel, Load, Map, Mode, Operation, Scales, Store, wide_weights

_FUSED_POOL = Window((2, 2), (2, 2))


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    operations: tuple[Operation, ...]
    fused: tuple[Operation, ...]  # the same, with 2×2 max pools folded in, for arrays of even width
    result: Tensor  # what the hardware gives
    host: tuple[Layer, ...]  # what the host then does to it
    scaling: tuple[Layer, ...]  # what the host does to the input, before the hardware gets it


def lower(graph: Graph, scale_bits: int) -> Lowered:
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        raise ConvloomError(
            f"{graph.name} has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs, and convloom runs models "
            "with one of each. Save the part that you need as a model of its own."
        )
    ends = split_ends(graph)
    core, source = ends.core, graph.inputs[0]
    if source.dtype != np.int8:
        raise ConvloomError(
            f"The input of {graph.name} is {np.dtype(source.dtype)}. Save the model with an int8 input."
        )
    refused = [layer for layer in core.layers if not _can_lower(layer)]
    # The host takes each end as one chain of steps.
    refused += [layer for layer in (*ends.before, *ends.after) if len(layer.inputs) > 1]
    if refused:
        names = ", ".join(dict.fromkeys(layer.name for layer in refused))
        raise ConvloomError(
            f"The hardware cannot run these layers of {graph.name}: {names}. Cut the model before them."
        )

    lowering = _Lowering(core.inputs[0], scale_bits)
    for layer in core.layers:
        lowering.add(layer)
    store = Store("output", lowering.map_of(core.outputs[0]))
    operations = (*lowering.operations, store)
    return Lowered(graph, operations, _fuse_pools(operations), core.outputs[0], ends.after, ends.before)


def _can_lower(layer: Layer) -> bool:
    match layer:
        case Weighted():
            return layer.rounding is Rounding.DOUBLE and layer.weights.dtype == np.int8
        case Add():
            return layer.signs == (1, 1) and layer.inputs[0].shape == layer.inputs[1].shape
        case WithConstant():
            return layer.values.ndim == 1
        case AveragePool():
            return not layer.offset
    return isinstance(layer, MaxPool | Reshape)


def _fuse_pools(operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
    uses: defaultdict[Map, int] = defaultdict(int)
    for operation in operations:
        for source in operation.sources:
            uses[source] += 1
    result: list[Operation] = []
    for pool in operations:
        before = result[-1] if result else None
        if (
            isinstance(pool, Kernel)
            and isinstance(before, Kernel)
            and (pool.mode, pool.window, pool.sources) == (Mode.MAX, _FUSED_POOL, (before.target,))
            and (uses[before.target], before.size, before.area, before.pooled) == (1, pool.source_size, None, False)
        ):
            rows, columns = (min(side, 2 * pooled) for side, pooled in zip(before.size, pool.size, strict=True))
            low, high = np.clip(before.clamp, *pool.clamp).tolist()
            name = f"{before.name} + {pool.name}"
            result[-1] = replace(
                before, name=name, target=pool.target, size=(rows, columns), clamp=(low, high), pooled=True
            )
        else:
            result.append(pool)
    return tuple(result)


class _Lowering:
    def __init__(self, source: Tensor, scale_bits: int) -> None:
        self.scale_bits = scale_bits
        self.operations: list[Operation] = []
        # A reshape shares its input's list. Only the model's input has an empty one, until its first use.
        self.maps: dict[Tensor, list[Map]] = {source: []}

    def map_of(self, tensor: Tensor, channels: int | None = None) -> Map:
        """The tensor's values as pixels of that many channels, or in any form that is at hand."""
        known = self.maps[tensor]
        for candidate in known:
            if channels in (None, candidate.channels):
                return candidate
        channels = channels or tensor.size
        fresh = Map(tensor.name, tensor.size // channels, channels, tensor)
        if known:
            name = f"reshape of {tensor.name}"
            self.operations += [Store(name, known[0], looped=True), Load(name, fresh, looped=True)]
        else:
            self.operations.append(Load("input", fresh))
        known.append(fresh)
        return fresh

    def _target(self, layer: Layer, channels: int) -> Map:
        self.maps[layer.output] = [Map(layer.name, layer.output.size // channels, channels, layer.output)]
        return self.maps[layer.output][0]

    def _channels_at_hand(self, layer: Layer) -> int:
        """For a layer that treats all values alike, and so needs no reshape."""
        known = [item for tensor in layer.inputs for item in self.maps[tensor]]
        return known[0].channels if known else (layer.output.shape or (1,))[-1]

    def _spatial(self, layer: Conv | Depthwise | MaxPool) -> dict[str, Any]:
        source, output = layer.inputs[0], layer.output
        return {
            "sources": (self.map_of(source, source.shape[-1]),),
            "target": self._target(layer, output.shape[-1]),
            "source_size": source.shape[:2],
            "size": output.shape[:2],
            "window": layer.window,
        }

    def _weighted(self, layer: Weighted, mode: Mode, weights: Any, **geometry: Any) -> None:
        zero = layer.inputs[0].zero_point
        bias = layer.bias - zero * layer.weights.reshape(len(layer.bias), -1).sum(axis=1, dtype=np.int64)
        self.operations.append(
            Kernel(
                name=layer.name,
                mode=mode,
                padding=zero,
                weights=weights,
                scales=Scales.of(bias, *quantize_multiplier(layer.ratios, self.scale_bits)),
                zero_point=layer.output.zero_point,
                clamp=layer.clamp,
                macs=layer.macs,
                **geometry,
            )
        )

    @singledispatchmethod
    def add(self, layer: Layer) -> None:
        raise NotImplementedError(type(layer).__name__)

    @add.register
    def _reshape(self, layer: Reshape) -> None:
        self.maps[layer.output] = self.maps[layer.inputs[0]]

    @add.register
    def _conv(self, layer: Conv) -> None:
        self._weighted(layer, Mode.DENSE, ungrouped(layer.weights, layer.groups), **self._spatial(layer))

    @add.register
    def _depthwise(self, layer: Depthwise) -> None:
        inputs, outputs = layer.inputs[0].shape[-1], len(layer.weights)
        if inputs == outputs:
            self._weighted(layer, Mode.DEPTHWISE, layer.weights[..., None], **self._spatial(layer))
        else:  # a channel's results land in other lanes, which only a dense layer can do
            self._weighted(layer, Mode.DENSE, ungrouped(layer.weights[..., None], inputs), **self._spatial(layer))

    @add.register
    def _dense(self, layer: Dense) -> None:
        outputs, inputs = layer.weights.shape
        rows = layer.inputs[0].size // inputs
        source = self.map_of(layer.inputs[0], inputs if rows > 1 else None)
        taps = inputs // source.channels  # a flattened map is one pixel whose kernel covers it
        self._weighted(
            layer,
            Mode.DENSE,
            layer.weights.reshape(outputs, 1, taps, source.channels),
            sources=(source,),
            target=self._target(layer, outputs),
            source_size=(1, source.pixels),
            size=(1, rows),
            window=Window((1, taps)),
        )

    @add.register
    def _max_pool(self, layer: MaxPool) -> None:
        unchanged: dict[str, Any] = {"weights": wide_weights([[1]]), "scales": Scales.of(0, *quantize_multiplier(1.0))}
        geometry = self._spatial(layer)
        self.operations.append(
            Kernel(name=layer.name, mode=Mode.MAX, padding=-128, clamp=layer.clamp, **unchanged, **geometry)
        )

    @add.register
    def _average_pool(self, layer: AveragePool) -> None:
        channels = layer.output.shape[-1]
        source = self.map_of(layer.inputs[0], channels)
        self.operations += lower_average(layer, source, self._target(layer, channels), self.scale_bits)

    @add.register
    def _with_constant(self, layer: WithConstant) -> None:
        channels = len(layer.values) if len(layer.values) > 1 else self._channels_at_hand(layer)
        source = self.map_of(layer.inputs[0], channels)
        self.operations += lower_constant(layer, source, self._target(layer, channels), self.scale_bits)

    @add.register
    def _add(self, layer: Add) -> None:
        channels = self._channels_at_hand(layer)
        first, second = (self.map_of(tensor, channels) for tensor in layer.inputs)
        self.operations += lower_add(layer, (first, second), self._target(layer, channels), self.scale_bits)
