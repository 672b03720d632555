"""Moves tables and 2×2 max pools into the kernel before them. The engine clamps, then looks up, then pools."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from convloom.model.forms import INT8_VALUES
from convloom.model.graph import Window
from convloom.planner.ir import Kernel, Mode, Operation

Item = TypeVar("Item")

_FUSED_POOL = Window((2, 2), (2, 2))


def fuse_tables(operations: Sequence[Operation], tables: Iterable[Kernel]) -> tuple[Operation, ...]:
    """`tables` are the kernels that only look values up. Each goes, if one kernel makes its source for it alone."""
    uses = Counter(feature_map for operation in operations for feature_map in operation.maps)
    fused = list(operations)
    for table in tables:
        writer = next(operation for operation in fused if operation.maps[0] is table.sources[0])
        if not isinstance(writer, Kernel) or uses[writer.target] != 2:  # one write and one read
            continue
        fused.remove(table)
        fused[fused.index(writer)] = replace(writer, target=table.target, lookup=_combined_table(writer, table))
        # The writer's layer may have other kernels, and they stay one layer with it.
        for position, operation in enumerate(fused):
            if operation.layer == writer.layer:
                name = f"{writer.name} & {table.name}"
                fused[position] = replace(operation, name=name, layer=writer.layer + table.layer)
    return tuple(fused)


def merge_neighbours(items: Iterable[Item], merge: Callable[[Item, Item], Sequence[Item]]) -> list[Item]:
    """Offers each two neighbours to `merge`, which returns what replaces them, or nothing to leave them as they are.

    The last of the replacements is then the neighbour of the next item.
    """
    merged: list[Item] = []
    for item in items:
        replacements = merge(merged[-1], item) if merged else []
        if replacements:
            merged[-1:] = replacements
        else:
            merged.append(item)
    return merged


def fuse_pools(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """Each 2×2 max pool goes, if the kernel just before it makes its source for it alone."""
    reads = Counter(source for operation in operations for source in operation.sources)

    def merge(before: Operation, pool: Operation) -> list[Operation]:
        if not (isinstance(before, Kernel) and isinstance(pool, Kernel)):
            return []
        if reads[before.target] == 1 and _can_pool(before, pool):
            return [_pooled(before, pool)]
        return []

    return tuple(merge_neighbours(operations, merge))


def _can_pool(before: Kernel, pool: Kernel) -> bool:
    """Whether `pool` is a pool that the engine can take on the results of `before`, as it writes them."""
    if pool.mode is not Mode.MAX or pool.window != _FUSED_POOL:
        return False
    if pool.sources != (before.target,) or pool.source_size != before.size:
        return False
    if before.area or before.scatter or before.pooled:
        return False
    # The pool's own table would come before the maximum, which is the same only if it never falls.
    return pool.lookup is None or bool((pool.lookup[1:] >= pool.lookup[:-1]).all())


def _pooled(before: Kernel, pool: Kernel) -> Kernel:
    # An odd last row or column that the pool does not read need not be computed.
    rows = min(before.size[0], 2 * pool.size[0])
    columns = min(before.size[1], 2 * pool.size[1])
    fused = replace(
        before,
        name=f"{before.name} + {pool.name}",
        layer=before.layer + pool.layer,
        target=pool.target,
        size=(rows, columns),
        pooled=True,
    )
    if before.lookup is None and pool.lookup is None:
        low, high = np.clip(before.clamp, *pool.clamp).tolist()
        return replace(fused, clamp=(low, high))
    return replace(fused, lookup=_combined_table(before, pool))


def _combined_table(first: Kernel, second: Kernel) -> NDArray[np.int8]:
    """One table for the first's table, then the second's clamp, and then the second's table."""
    values = INT8_VALUES if first.lookup is None else first.lookup.astype(np.int64)
    values = values.clip(*second.clamp)
    if second.lookup is None:
        return values.astype(np.int8)
    return second.lookup[values + 128]
