"""The planner's intermediate form: feature maps, and the few operations that an engine does on them.

Every layer is lowered to `Kernel`, `Load` and `Store`, whatever the engine's shape. Off chip, laying out the memory
adds `DmaTransfer`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, wraps
from math import ceil, isqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import WIDE_WEIGHT_BITS
from convloom.hw.table import Into
from convloom.model.arithmetic import quantize_multiplier
from convloom.model.graph import Tensor, Window

WIDE_MAX = 2 ** (WIDE_WEIGHT_BITS - 1) - 1
SUM_BITS = 28  # the fewest that a Design has: an exact ADD needs them
POINT = Window((1, 1))
Result = TypeVar("Result")

# Which layer of its model an operation is part of: one number, or after fusion those of all the layers that it does.
# The model's inputs count as one layer, as do its outputs and each reshape. A name is only for showing.
LayerId = tuple[int, ...]


class Box(NamedTuple):
    """Some groups, rows and columns of a map."""

    groups: range
    rows: range
    columns: range

    @property
    def words(self) -> int:
        return len(self.groups) * len(self.rows) * len(self.columns)


class Grid(NamedTuple):
    """Gives each row and column a number, such as that of a pixel or of a word."""

    origin: int
    row_step: int
    column_step: int

    def at(self, row: Any, column: Any) -> Any:
        return self.origin + row * self.row_step + column * self.column_step

    def scaled(self, start: int, step: int) -> "Grid":
        """The grid that gives `start + n * step` where this one gives n."""
        return Grid(start + self.origin * step, self.row_step * step, self.column_step * step)


class View(NamedTuple):
    """Where a map's words are among those of another, such as the join that it is a part of."""

    whole: "FeatureMap"  # which is no view itself
    start: int  # the word of its first pixel's first group
    step: int  # from there to the next pixel's
    shared: bool = True  # it lies in the whole's place; if not, it has a place of its own


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Values in the map buffer, whose words have `m` lanes of a byte.

    A pixel's channels are cut into groups of `m`, of which the last may have fewer. A word holds one group of one
    pixel, at `pixel * groups + group`.
    """

    name: str
    pixels: int
    channels: int
    tensor: Tensor | None = None  # whose values these are
    view: View | None = None  # which holds for one `m` only

    @property
    def root(self) -> "FeatureMap":
        return self.view.whole if self.view else self

    @property
    def home(self) -> "FeatureMap":
        """The map that is given a place."""
        return self.view.whole if self.view and self.view.shared else self

    def in_root(self, m: int) -> View:
        return self.view or View(self, 0, self.groups(m))

    def in_home(self, m: int) -> View:
        return self.view if self.view and self.view.shared else View(self, 0, self.groups(m))

    def part(self, groups: range, m: int, *, shared: bool = True) -> "FeatureMap":
        """A view of some of its groups."""
        whole, start, step, _ = self.in_root(m)
        view = View(whole, start + groups.start, step, shared)
        return FeatureMap(self.name, self.pixels, self.channels_in(groups, m), view=view)

    def groups(self, m: int) -> int:
        return -(-self.channels // m)

    def channels_in(self, groups: range, m: int) -> int:
        return min(self.channels, groups.stop * m) - groups.start * m

    def words(self, m: int) -> int:
        return self.groups(m) * self.pixels


class Mode(Enum):
    DENSE = auto()  # weights are (outputs, rows, columns, inputs)
    DEPTHWISE = auto()  # (outputs, rows, columns, parts); a weight is the sum of its parts; axes of 1 broadcast
    MAX = auto()  # the window's maximum, then as DEPTHWISE with one tap


@dataclass(frozen=True)
class Scales:
    """`(sum + bias) * m * 2**(e - 31)`, for each channel or, with one entry, for all.

    `m` becomes the requantizer's Scale_M, and `e` its Scale_N.
    """

    bias: NDArray[np.int64]
    m: NDArray[np.int64]
    e: NDArray[np.int64]

    @classmethod
    def of(cls, bias: Any, m: Any, e: Any) -> "Scales":
        return cls(*(np.asarray(part, np.int64) for part in np.broadcast_arrays(np.atleast_1d(bias), m, e)))


@dataclass(frozen=True, eq=False)
class Residual:
    """A kernel's result becomes the sum of its entry in `tables[0]` and that of the `source`'s value in `tables[1]`."""

    source: FeatureMap
    tables: NDArray[np.int64]
    clamp: tuple[int, int]
    padding: int = 0  # stands for the last channels, if the source has fewer than the result


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """Slides a window over a map, sums raw values times weights, and requantizes.

    With several sources the window does not move: its taps are the same pixel of each. A depthwise kernel may have more
    channels than its source, if their weights are 0.
    """

    name: str
    layer: LayerId = ()  # `Builder.add` sets it
    mode: Mode
    sources: tuple[FeatureMap, ...]
    target: FeatureMap
    source_size: tuple[int, int]
    size: tuple[int, int]  # of the result, before `pooled`
    window: Window = POINT
    padding: int = 0
    weights: NDArray[np.signedinteger]
    passes: int = 1  # over a depthwise weight's parts, each from one part further on; see `large_weights`
    scales: Scales
    zero_point: int = 0
    clamp: tuple[int, int] = (-128, 127)
    even: bool = False  # rounds once, and halves to even
    residual: Residual | None = None
    lookup: NDArray[np.int8] | None = None  # what each clamped result then becomes, from −128 up
    pooled: bool = False  # through a 2×2 max pool of stride 2
    area: tuple[range, range] | None = None  # the rows and columns to compute, if not all
    scatter: Grid | None = None  # the target's pixel for each result, if they do not fill it in their order
    blocks: int = 1  # of a grouped convolution: each takes its own inputs, and has weights of 0 for the others
    spare: FeatureMap | None = None  # what an ADD would also need with other scales
    macs: int = 0
    model_macs: int = 0  # without those on padding that the model does not count

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """For `cache_on_kernel`."""
        return {}

    @cached_property
    def maps(self) -> tuple[FeatureMap, ...]:
        """All that it uses: first what it writes, and then what it `reads`."""
        return (self.target, *self.reads)

    @property
    def pool_size(self) -> int:
        """The results in each direction that make one pixel of the target."""
        return 2 if self.pooled else 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each result takes just the source pixel in its own place."""
        window = self.window
        has_one_tap = window.size == (1, 1) or window.dilation == (0, 0)
        return has_one_tap and window.stride == (1, 1) and window.padding == (0, 0) and self.size == self.source_size

    @property
    def source_pixels(self) -> Grid:
        return Grid(0, self.source_size[1], 1)

    @property
    def target_pixels(self) -> Grid:
        """For each row and column that it writes."""
        return self.scatter or Grid(0, ceil(self.size[1] / self.pool_size), 1)

    @property
    def reads(self) -> tuple[FeatureMap, ...]:
        return (*self.sources, self.residual.source) if self.residual else self.sources

    @property
    def packed(self) -> bool:
        """Whether its steps take one lane each of a word of weights, as a depthwise layer's bytes can."""
        return self.mode is Mode.DEPTHWISE and self.weights.dtype == np.int8

    @property
    def whole_weights(self) -> NDArray[np.int64]:
        """Of a depthwise kernel: (outputs, rows, columns)."""
        return self.weights @ _uses(self.weights.shape[-1], self.passes)

    @property
    def weight_bits(self) -> int:
        """Dense weights that are not int8 have had a zero point taken off, and need one more bit."""
        return 9 if self.mode is Mode.DENSE and self.weights.dtype != np.int8 else 8

    @property
    def sum_bits(self) -> int:
        """Enough for any weights of this shape, and for the `w0·w1` that stays in the array's sums."""
        largest = 128 if self.weights.dtype == np.int8 else 256
        largest_sum = self.weights[0].size * largest * (128 + largest // 2)
        return min(32, max(SUM_BITS, largest_sum.bit_length() + 1))


@dataclass(frozen=True)
class InputPacking:
    """How the input port makes words: `words` from each line of `length` bytes, `step` apart, from byte `-before`."""

    length: int
    words: int
    step: int
    before: int = 0
    padding: int = 0


@dataclass(frozen=True, eq=False)
class Load:
    """Fills a map from the input port."""

    name: str
    target: FeatureMap
    looped: bool = False  # from the Store before it, which reshapes a tensor
    cut: InputPacking | None = None  # if not each pixel into its groups
    sources: tuple[FeatureMap, ...] = ()
    layer: LayerId = ()

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        return (self.target,)

    @property
    def reads(self) -> tuple[FeatureMap, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Store:
    """Sends a map to the output port."""

    name: str
    source: FeatureMap
    looped: bool = False  # back to the input port, for the Load after it
    more: bool = False  # the output goes on after it
    layer: LayerId = ()

    @property
    def sources(self) -> tuple[FeatureMap, ...]:
        return (self.source,)

    maps = sources
    reads = sources


@dataclass(frozen=True, eq=False)
class DmaTransfer:
    """Fills `words` of a buffer from off-chip memory, or writes them there, in runs of `run` beats."""

    name: str
    into: Into
    address: int
    words: int
    start: int  # in memory
    run: int
    groups: tuple[int, int] = (1, 0)  # the count and the step of the outer loop over runs
    lines: tuple[int, int] = (1, 0)
    write: bool = False
    layer: LayerId = ()  # that it serves, if any
    continues: bool = False  # it is a later piece of a block of constants

    @property
    def beats(self) -> int:
        return self.groups[0] * self.lines[0] * self.run

    @property
    def end(self) -> int:
        return self.start + sum((count - 1) * step for count, step in (self.groups, self.lines)) + self.run


Operation = Load | Kernel | Store


def cache_on_kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """Caches results on the kernel that is the first argument. A global cache would keep a dropped plan's weights."""

    @wraps(function)
    def cached(kernel: Kernel, *arguments: Hashable) -> Result:
        key = (function, *arguments)
        if key not in kernel.memo:
            kernel.memo[key] = function(kernel, *arguments)
        return kernel.memo[key]

    return cached


def unscaled(bias: Any = 0) -> Scales:
    return Scales.of(bias, *quantize_multiplier(1.0))


def copy(name: str, source: FeatureMap, target: FeatureMap) -> Kernel:
    line = (1, target.pixels)
    return Kernel(
        name=name,
        mode=Mode.DEPTHWISE,
        sources=(source,),
        target=target,
        source_size=line,
        size=line,
        weights=wide_weights([[1]]),
        scales=unscaled(),
    )


def wide_weights(values: Any, largest: int = 1) -> NDArray[np.int16]:
    """Depthwise weights of any size, (rows, columns), for all channels alike.

    A weight beyond 16 bits is a sum of parts, with a step of the array for each. There are enough parts to hold
    `largest` too, so that a retrained model takes the same words.
    """
    return _in_parts(values, _uses(_steps(values, largest), 1))


def large_weights(values: Any, largest: int = 1) -> dict[str, Any]:
    """As `wide_weights`, but in fewer words; it gives the kernel's `weights` and `passes`.

    Each pass goes over a run of the parts, from one part further on than the pass before. So most parts count
    several times, and about 2√n words do the work of n.
    """
    steps = _steps(values, largest)
    forms = ((passes, ceil(steps / passes)) for passes in range(1, isqrt(steps) + 1))
    passes, run = min(forms, key=sum)
    return {"weights": _in_parts(values, _uses(passes + run - 1, passes)), "passes": passes}


def _steps(values: Any, largest: int) -> int:
    return ceil(max(largest, int(np.abs(values).max())) / WIDE_MAX)


def _uses(parts: int, passes: int) -> NDArray[np.int64]:
    """How often each part counts."""
    return np.convolve(np.ones(passes, np.int64), np.ones(parts - passes + 1, np.int64))


def _in_parts(values: Any, uses: NDArray[np.int64]) -> NDArray[np.int16]:
    """The parts that count most often are filled first."""
    values = np.asarray(values, np.int64)[None]
    remainder = abs(values)
    parts = np.zeros((*values.shape, len(uses)), np.int64)
    for index in np.argsort(-uses, kind="stable"):
        parts[..., index] = np.minimum(remainder // uses[index], WIDE_MAX)
        remainder -= parts[..., index] * uses[index]
    return (np.sign(values)[..., None] * parts).astype(np.int16)
