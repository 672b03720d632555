"""Pipeline registers. They have no reset: wires set the clock, and a reset is one more long wire."""

from collections.abc import Iterable, Sequence
from functools import reduce
from math import ceil
from typing import Any

from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value
from amaranth.utils import exact_log2

SEGMENT = 32  # flip-flops that share one copy of an enable
Term = tuple[Any, int]  # stands for `value << shift`


def register(m: Module, value: Any, name: str, *, keep: bool = False) -> Any:
    """`value`, a cycle later. `keep` stops synthesis from merging it with its twins."""
    registered = Signal(value.shape(), name=name, reset_less=True, attrs={"keep": 1} if keep else None)
    m.d.sync += registered.eq(value)
    return registered


def delay(m: Module, value: Any, cycles: int, name: str) -> Any:
    """`value`, `cycles` later."""
    if cycles < 0:
        raise ValueError(f"Cannot delay {name} by {cycles} cycles")
    for stage in range(cycles):
        value = register(m, value, f"{name}_d{stage + 1}")
    return value


def fan_out(m: Module, value: Any, copies: int, cycles: int, name: str) -> list[Any]:
    """Copies of `value`, `cycles` later, through a tree of registers; neighbours in the list share branches."""
    level = [value]
    for stage in range(1, cycles + 1):
        count = copies if stage == cycles else ceil(copies ** (stage / cycles))
        level = [
            register(m, level[index * len(level) // count], f"{name}_{stage}_{index}", keep=count > 1)
            for index in range(count)
        ]
    return level if cycles else level * copies


def hold(m: Module, target: Any, value: Any, strobe: Value, cycles: int, name: str) -> None:
    """Loads a wide register `cycles` after `strobe`, with the `value` of that later cycle."""
    target = Value.cast(target)
    value = Value.cast(value)
    starts = range(0, len(target), SEGMENT)
    segments = []
    for start, enable in zip(starts, fan_out(m, strobe, len(starts), cycles, f"{name}_enable"), strict=True):
        part = value[start : min(start + SEGMENT, len(target))]
        segment = Signal(len(part), name=f"{name}_{start}", reset_less=True)
        with m.If(enable):
            m.d.sync += segment.eq(part)
        segments.append(segment)
    m.d.comb += target.eq(Cat(segments))


def gather(m: Module, beat: Value, valid: Value, beats: int, cycles: int, name: str) -> Signal:
    """The last `beats` valid beats, oldest lowest; a beat shows `cycles + 1` after it came."""
    word = Signal(beats * len(beat), name=name)
    hold(m, word, Cat(word[len(beat) :], delay(m, beat, cycles, f"{name}_beat")), valid, cycles, name)
    return word


def below(a: Value, b: Value) -> Value:
    """`a < b`, as the sign of a difference: one carry chain, where Yosys would add a test for equality to it."""
    return (a - b)[-1]


def first_lanes(m: Module, count: Value, lanes: int, name: str) -> Value:
    """One bit for each lane below `count`, which is signed, a cycle later."""
    bits = exact_log2(lanes)
    low = register(m, count[:bits], f"{name}_low")
    large = register(m, count[bits:].any(), f"{name}_large")
    negative = register(m, count[-1], f"{name}_negative")
    return Mux(negative, 0, ~(Const(-1, lanes) << low)[:lanes] | large.replicate(lanes))


def sum_time(times: Iterable[int]) -> int:
    """When `timed_sum` has the sum of terms that come at these times."""
    first, *rest = sorted(times)
    return sum_time([rest[0] + 1, *rest[1:]]) if rest else first


def timed_sum(m: Module, terms: Sequence[tuple[Value, int]], time: int, name: str, shape: Shape | None = None) -> Any:
    """The sum of values that are ready in different cycles. Each term is a value and its cycle.

    The two earliest are added first, one addition a cycle. The sum shows in cycle `time`, wrapped to `shape` if there
    is one.
    """
    (first, first_time), *rest = sorted(terms, key=lambda term: term[1])
    if not rest:
        return delay(m, first, time - first_time, name)
    second, second_time = rest[0]
    total = delay(m, first, second_time - first_time, f"{name}_{len(rest)}_early") + second
    registered = Signal(total.shape() if shape is None else shape, name=f"{name}_{len(rest)}", reset_less=True)
    m.d.sync += registered.eq(total)
    return timed_sum(m, [(registered, second_time + 1), *rest[1:]], time, name, shape)


def add_shifted(low: Term, high: Term, *, subtract: bool = False) -> Term:
    """`low` ± `high`. The bits below the higher term need no adder."""
    low_value, low_shift = low
    high_value, high_shift = high
    gap = high_shift - low_shift
    overlap = low_value.shift_right(gap)
    total = overlap - high_value if subtract else overlap + high_value
    if gap:
        total = Cat(low_value[:gap], total).as_signed()
    return total, low_shift


def shifted_sum(m: Module, terms: Sequence[Term], cycles: int, name: str) -> Term:
    """The sum of `terms`, `cycles` later. Neighbours are added first."""
    if len(terms) > 1 << cycles:
        raise ValueError(f"Cannot add {len(terms)} terms in {cycles} cycles")
    for stage in range(cycles):
        sums = []
        for index, start in enumerate(range(0, len(terms), 2)):
            pair = sorted(terms[start : start + 2], key=lambda term: term[1])
            total, shift = reduce(add_shifted, pair)
            sums.append((register(m, total, f"{name}_{stage}_{index}"), shift))
        terms = sums
    return terms[0]
