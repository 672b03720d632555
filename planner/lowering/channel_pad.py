"""Lowers a pad that only adds channels after a pixel's last, as before an ADD whose other operand has more."""

import numpy as np

from convloom.model.graph import FILL, Gather
from convloom.planner.ir import Kernel, Mode, unscaled
from convloom.planner.lowering.builder import Builder
from convloom.planner.lowering.pointwise import value_by_value


def is_channel_pad(layer: Gather) -> bool:
    shape = layer.inputs[0].shape
    if not shape or layer.output.shape[-1] <= shape[-1]:
        return False
    wanted = [np.arange(size) for size in shape]
    wanted[-1] = np.append(wanted[-1], np.full(layer.output.shape[-1] - shape[-1], FILL))
    return all(map(np.array_equal, layer.indices, wanted))


def lower_channel_pad(layer: Gather, builder: Builder) -> Kernel:
    """A copy whose added channels have a weight of 0, so it does not matter what they read."""
    (source,) = layer.inputs
    channels = layer.output.shape[-1]
    is_copied = np.arange(channels) < source.shape[-1]
    return Kernel(
        sources=(builder.map_of(source, source.shape[-1]),),
        **value_by_value(layer.name, builder.target(layer, channels), zero_point=0),
        weights=is_copied.astype(np.int8).reshape(channels, 1, 1, 1),
        scales=unscaled(bias=np.where(is_copied, 0, int(layer.fill))),
    )


def padded_value(kernel: Kernel) -> int | None:
    """What the added channels get, if the kernel is such a pad and does nothing more."""
    is_pad = kernel.mode is Mode.DEPTHWISE and kernel.sources[0].channels < kernel.target.channels
    if is_pad and kernel.lookup is None and not (kernel.residual or kernel.pooled):
        return int(kernel.scales.bias[-1])
    return None
