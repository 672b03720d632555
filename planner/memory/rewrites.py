"""Does in steps what cannot be cut into small enough sub-kernels: large max pools and awkward reshapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, isqrt, prod

from convloom.model.graph import Window
from convloom.planner.ir import FeatureMap, Kernel, Load, Mode, Operation, Store
from convloom.planner.mapping.stream_chunks import StreamChunks


def in_steps(operations: Sequence[Operation], m: int, room: int) -> Iterator[Operation]:
    """The operations, in forms whose smallest sub-kernels take at most `room` words."""
    for before, operation in zip((None, *operations), operations, strict=False):
        if isinstance(operation, Kernel):
            yield from _pool(operation, room)
        elif isinstance(operation, Load) and isinstance(before, Store):
            yield from _reshape(before, operation, m, room)
        else:
            yield operation


def _reshape(store: Store, load: Load, m: int, room: int) -> list[Operation]:
    """What follows its Store. Lines that seldom end together go by way of one long pixel, which can end anywhere."""
    source = store.source
    pair = (store, load)
    if min(source.pixels, load.target.pixels) == 1 or 2 * StreamChunks(pair, m).alignment_words(pair) <= room:
        return [load]
    flat = FeatureMap(source.name, 1, source.pixels * source.channels, source.tensor)
    return [replace(load, target=flat), replace(store, source=flat), load]


def _pool(kernel: Kernel, room: int) -> list[Kernel]:
    """A maximum has no partial sums, but it is the maximum of the maxima of smaller windows."""
    window = kernel.window
    results = 4 if kernel.pooled else 1
    if kernel.mode is not Mode.MAX or results * prod(window.size) < room or max(window.size) < 3:
        return [kernel]
    inner, step, outer, stride, size = zip(*map(_pool_axis, window.size, window.stride, kernel.size), strict=True)
    between = FeatureMap(f"{kernel.name} maxima", prod(size), kernel.target.channels)
    first = replace(kernel, target=between, size=size, window=Window(inner, step, window.padding), pooled=False)
    first = replace(first, residual=None)
    second = replace(kernel, sources=(between,), source_size=size, window=Window(outer, stride))
    return _pool(first, room) + _pool(second, room)


def _pool_axis(taps: int, stride: int, results: int) -> tuple[int, int, int, int, int]:
    """The taps and the stride of the first step and of the second, and the pixels between them."""
    stride *= results > 1
    step = max(step for step in range(1, isqrt(taps) + 1) if stride % step == 0)
    outer = ceil(taps / (step + 1))
    return taps - (outer - 1) * step, step, outer, max(1, stride // step), (results - 1) * stride // step + outer
