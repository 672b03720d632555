"""The planner's intermediate form: feature maps, and the few operations that an engine does on them.

Every layer is lowered to `Kernel`, `Load` and `Store`, whatever the engine's shape. Off chip, laying out the memory
adds `DmaTransfer`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, wraps
from math import ceil, isqrt
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from convloom.hw.config import WIDE_WEIGHT_BITS
from convloom.hw.ports import BEAT_BYTES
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


@dataclass(frozen=True)
class Box:
    """Some groups, rows and columns of a map whose rows are `width` pixels long."""

    groups: range
    rows: range
    columns: range
    width: int

    @property
    def words(self) -> int:
        return len(self.groups) * len(self.rows) * len(self.columns)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Values in the map buffer, whose words have `m` lanes of a byte.

    A pixel's channels are cut into groups, and a word holds one group of one pixel, at `group * pixels + pixel`.
    """

    name: str
    pixels: int
    channels: int
    tensor: Tensor | None = None  # whose values these are
    whole: "FeatureMap | None" = None  # if this is only a `box` of that
    box: Box | None = None
    shared: bool = False  # these groups stay in the whole's place, and have none of their own

    @property
    def root(self) -> "FeatureMap":
        return self.whole.root if self.whole else self

    @property
    def home(self) -> "FeatureMap":
        """The map that is given a place."""
        return self.whole if self.whole and self.shared else self

    def offset(self, box: Box) -> int:
        """Of the first word of a box of this map, in its home."""
        first_group = box.groups.start
        if self.box and self.shared:
            first_group += self.box.groups.start
        return first_group * self.pixels + box.rows.start * box.width + box.columns.start

    def offsets(self, m: int) -> NDArray[np.int64]:
        """Of each of its words, in the root."""
        if not (self.whole and self.box):
            return np.arange(self.words(m))
        groups, rows, columns = np.ix_(self.box.groups, self.box.rows, self.box.columns)
        return self.whole.offsets(m)[(groups * self.whole.pixels + rows * self.box.width + columns).ravel()]

    def part(self, box: Box, m: int) -> "FeatureMap":
        channels = min(self.channels, box.groups.stop * self.lanes(m)) - box.groups.start * self.lanes(m)
        return FeatureMap(self.name, len(box.rows) * len(box.columns), channels, whole=self, box=box)

    def groups(self, m: int) -> int:
        return len(self.box.groups) if self.box else ceil(self.channels / m)

    def used_lanes(self, m: int) -> int:
        """In its fullest word."""
        return self.whole.used_lanes(m) if self.whole else min(self.channels, self.lanes(m))

    def lanes(self, m: int) -> int:
        """Channels in a word. They are spread evenly, so that no step works on an empty half of one."""
        if self.whole:
            return self.whole.lanes(m)
        return ceil(self.channels / self.groups(m) / BEAT_BYTES) * BEAT_BYTES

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


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """Slides a window over a map, sums raw values times weights, and requantizes.

    With several sources the window does not move: its taps are the same pixel of each.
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
    spare: FeatureMap | None = None  # what an ADD would also need with other scales
    macs: int = 0
    model_macs: int = 0  # without those on the zeros that a transposed convolution puts between pixels
    resume: bool = False  # its sums start from those that the kernel before left in the partial-sum FIFO
    suspend: bool = False  # and are left there

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """For `cache_on_kernel`."""
        return {}

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        """All that it uses: first what it writes, and then what it `reads`."""
        return (self.target.home, *self.reads)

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
    span: range | None = None  # of pixels, if not all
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
    span: range | None = None  # of pixels, if not all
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
    maps: tuple[FeatureMap, ...] = ()
    layer: LayerId = ()  # that it serves, if any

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
