"""Folds an ADD into the kernel that makes one of its inputs, as two tables whose entries are summed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import RESIDUAL_FRACTION, ResidualEntry
from convloom.planner.ir import FeatureMap, Kernel, Mode, Operation, Residual, cache_on_kernel
from convloom.planner.lowering.channel_pad import padded_value
from convloom.planner.lowering.pointwise import all_pairs, evaluate_all
from convloom.planner.mapping.assignment import AssignedOp

_NO_CLAMP = (-(2**20), 2**20)
_ENTRY_LIMIT = 1 << (ResidualEntry["own"].width - 1)


def is_add(layer: Sequence[Operation]) -> bool:
    """Whether a layer is a weighted sum of two maps, alike for all channels. One without a fit has two kernels."""
    total = layer[-1]
    if not isinstance(total, Kernel) or total.mode is not Mode.DEPTHWISE:
        return False
    if len(total.sources) != len(layer) + 1 or (len(layer) > 1 and total.sources[2:] != (total.spare,)):
        return False
    is_uniform = len(total.weights) == len(total.scales.m) == 1
    is_whole = total.source_size == total.size and total.area is None and not total.pooled
    sizes = {(feature_map.pixels, feature_map.channels) for feature_map in total.maps}
    return is_uniform and is_whole and len(sizes) == 1


def fuse_adds(assigned: Sequence[AssignedOp], tables: Sequence[int], least_values: int = 0) -> list[AssignedOp]:
    """For as long as each engine has `tables` left, and where they are proven exact.

    An ADD of fewer values than `least_values` stays as it is.
    """
    uses = Counter(feature_map for operation, _ in assigned for feature_map in operation.maps)
    tables_left = list(tables)
    fused: list[AssignedOp | None] = []  # None where a kernel has moved into a later ADD
    makers: dict[FeatureMap, int] = {}  # the index in `fused` of each map's latest writer

    for (owner, _), its_operations in groupby(assigned, lambda part: (part.owner, part.operation.layer)):
        layer = [operation for operation, _ in its_operations]
        add = layer[-1]
        values = add.maps[0].pixels * add.maps[0].channels
        if isinstance(add, Kernel) and is_add(layer) and tables_left[owner.engine] and values >= least_values:
            its_uses = Counter(feature_map for kernel in layer for feature_map in kernel.maps)
            # The kernels that do nothing but feed it, by their index.
            feeders = {}
            for source in add.sources[:2]:
                maker = fused[makers[source]] if source in makers else None
                if maker and maker.owner == owner and uses[source] == its_uses[source] + 1:
                    feeders[makers[source]] = maker.operation
            if found := _with_add(feeders, tuple(layer)):
                kernel, taken = found
                for index in taken:
                    fused[index] = None
                tables_left[owner.engine] -= 1
                layer = [kernel]
        for operation in layer:
            if isinstance(operation, Kernel):
                makers[operation.target] = len(fused)
            fused.append(AssignedOp(operation, owner))
    return [part for part in fused if part]


def _with_add(feeders: dict[int, Operation], add: tuple[Operation, ...]) -> tuple[Kernel, list[int]] | None:
    """The latest feeder that can take the ADD in, with it; and the indices of the feeders that this replaces."""
    kernels = {index: kernel for index, kernel in feeders.items() if isinstance(kernel, Kernel)}
    pads = [index for index, kernel in kernels.items() if padded_value(kernel) is not None]
    for index in sorted(kernels, key=lambda index: (index in pads, -index)):
        producer = kernels[index]
        if producer.area or producer.scatter or producer.pooled or producer.residual or producer.blocks > 1:
            continue
        its_pads = [pad for pad in pads if pad != index]
        if fused := _fused(producer, add, kernels[its_pads[0]] if its_pads else None):
            return fused, [index, *its_pads]
    return None


@cache_on_kernel
def _fused(producer: Kernel, add: tuple[Kernel, ...], pad: Kernel | None) -> Kernel | None:
    """A `pad` of the other operand's channels goes in too."""
    total = add[-1]
    own = total.sources.index(producer.target)
    other = total.sources[1 - own]
    tables = _tables(total, add[:-1], own) if other is not producer.target else None
    if tables is None:
        return None
    if producer.lookup is not None:
        tables = np.stack([tables[0][producer.lookup.astype(int) + 128], tables[1]])
    residual = Residual(other, tables, total.clamp)
    if pad:
        residual = replace(residual, source=pad.sources[0], padding=padded_value(pad) or 0)
    return replace(
        producer,
        name=f"{producer.name} + {total.name}",
        layer=producer.layer + total.layer,
        target=total.target,
        lookup=total.lookup,
        residual=residual,
    )


@cache_on_kernel
def _tables(total: Kernel, before: tuple[Kernel, ...], own: int) -> NDArray[np.int64] | None:
    """Two tables, from −128 up, such that `(first[a] + second[b]) >> 8` is the ADD's result for every `a` and `b`.

    The first is for the source number `own`. Its entry is the sum of the 256 results for that value, which rises by 1
    wherever one of them does. Each entry of the second table is then the least that makes all its sums large enough.
    """
    others, owns = all_pairs()
    operands = {total.sources[own]: owns, total.sources[1 - own]: others}
    results = evaluate_all([*before, replace(total, clamp=_NO_CLAMP, lookup=None)], operands)[total.target]
    results = results.reshape(256, 256)
    first = results.sum(axis=1)
    first -= (first.max() + first.min()) // 2

    low, high = total.clamp
    wanted = results.clip(low, high)
    least = (wanted << RESIDUAL_FRACTION) - first[:, None]
    second = np.where(wanted > low, least, least.min(axis=0)).max(axis=0)
    tables = np.stack([first, second])
    looked_up = (first[:, None] + second) >> RESIDUAL_FRACTION
    return tables if np.abs(tables).max() < _ENTRY_LIMIT and np.array_equal(looked_up.clip(low, high), wanted) else None
