"""Loop counters and address generators. One `Nest` gives the table fields, the numpy model and the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from amaranth import Cat, Module, Mux, Signal, Value, unsigned
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from numpy.typing import NDArray

from convloom.hw.lib.pipeline import delay, register, sum_time, timed_sum


@dataclass(frozen=True)
class Walk:
    """One run of a nest. A loop that is not named runs once; a value is `start` plus each loop's index × step."""

    counts: Mapping[str, int]
    values: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return prod(self.counts.values())


class Fields(data.StructLayout):
    """A struct that remembers its size.

    The search lays out hundreds of tables, and Amaranth would sum the fields anew at each level of nesting.
    """

    @cached_property
    def size(self) -> int:
        return int(super().size)


@cache
def _alike(names: tuple[str, ...], bits: int) -> data.StructLayout:
    """A struct whose fields all have the same width."""
    return Fields(dict.fromkeys(names, bits))


@dataclass(frozen=True)
class Nest:
    """Nested loops, and the values that they move, such as an address or a coordinate.

    A value in `rolling` is an address that can go round a rolling buffer once. Its loops give a signed offset, which
    counts from the buffer's `end` while it is negative, and from its `beginning` after that.
    """

    loops: Mapping[str, int]  # outermost first, with the bits of each count
    values: Mapping[str, tuple[int, tuple[str, ...]]]  # each value's bits, and the loops that move it
    rolling: tuple[str, ...] = ()
    abreast: int = 2  # loops that step in one cycle; more take fewer registers, and a slower clock

    @cached_property
    def layout(self) -> data.StructLayout:
        """Of a walk: each loop's count less one, whether that is above 0, and each value's start and steps."""
        steps = {}
        for name, (_, loops) in self.values.items():
            terms = ("start", *loops)
            if name in self.rolling:
                terms += ("beginning", "end")
            steps[name] = _alike(terms, self.sum_bits(name))
        return Fields({"limits": Fields(self.loops), "repeats": _alike(tuple(self.loops), 1), **steps})

    @cached_property
    def token(self) -> data.StructLayout:
        """Of one point of a walk: whether each loop is at its `last` index, and each value."""
        values = {name: bits for name, (bits, _) in self.values.items()}
        return data.StructLayout({"last": _alike(tuple(self.loops), 1), **values})

    @cached_property
    def lags(self) -> dict[str, int]:
        """From the innermost loop out, the cycles that each runs behind it: one more for every `abreast` loops."""
        return {loop: depth // self.abreast for depth, loop in enumerate(reversed(list(self.loops)))}

    def sum_bits(self, name: str) -> int:
        """Of the sum of the loops' shares of a value."""
        bits, _ = self.values[name]
        return bits + 1 if name in self.rolling else bits

    @cached_property
    def latency(self) -> int:
        """Cycles from `advance` to its token: what the outermost loop needs, or the slowest value's adders."""
        latency = 2 + max(self.lags.values())
        for name, (_, loops) in self.values.items():
            wrapping = 1 if name in self.rolling else 0
            latency = max(latency, sum_time(1 + self.lags[loop] for loop in loops) + wrapping)
        return latency

    def fields(self, walk: Walk) -> dict[str, Any]:
        """`walk` in the form of `layout`. Values wrap, as they do in hardware; counts must fit."""
        values = {}
        for name, steps in walk.values.items():
            modulus = 1 << self.sum_bits(name)
            values[name] = {loop: step % modulus for loop, step in steps.items()}
        limits = {loop: count - 1 for loop, count in walk.counts.items()}
        return {"limits": limits, "repeats": {loop: limit > 0 for loop, limit in limits.items()}, **values}

    def trace(self, walk: Walk, name: str, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """What the value `name` is at each of these positions in the walk, if it had any number of bits."""
        steps = walk.values.get(name, {})
        values = np.full(len(positions), steps.get("start", 0))
        for loop in reversed(list(self.loops)):
            positions, index = np.divmod(positions, walk.counts.get(loop, 1))
            values += index * steps.get(loop, 0)
        return values + np.where(values < 0, steps.get("end", 0), steps.get("beginning", 0))


class _Counter(NamedTuple):
    """The state of one loop."""

    last: Value  # it is at its last index
    stepped: Value  # it moved on in the cycle before
    wrapped: Value  # it went back to its first index in the cycle before


class AddressGenerator(wiring.Component):
    """Runs `walk` once after `start`: each cycle of `advance` gives one token, `nest.latency` cycles later.

    There is no gap between one loop's end and the next one's step. A cycle without `advance` shows the token that the
    next one will give, but not as valid.

    Ports:
        walk: the loops' counts and the values' steps. It must hold from `start` to the last token.
        start: a pulse that sets all loops to their first index.
        advance: asks for the next token.
        o: the tokens.
    """

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        super().__init__(
            {
                "walk": In(nest.layout),
                "start": In(1),
                "advance": In(1),
                "o": Out(stream.Signature(nest.token, always_ready=True)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        nest = self.nest
        latency = nest.latency
        started = Signal(latency - 1)
        starts = Cat(self.start, started)  # bit n is `start`, n cycles later
        m.d.sync += started.eq(starts)

        # Staggering the loops leaves one LUT before each enable.
        counters = {}
        step = self.advance
        step_lag = 0
        for loop, lag in nest.lags.items():
            if lag > step_lag:
                step = register(m, step, f"{loop}_step")
                step_lag = lag
            counters[loop] = self._count(m, loop, step, starts[lag])
            step &= counters[loop].last

        for name in nest.values:
            m.d.comb += self.o.payload[name].eq(self._value(m, name, counters))

        # The loops run on past the walk's end, where `live` hides them.
        live = Signal()
        ending = delay(m, step, latency - 1 - step_lag, "ending")
        advanced = delay(m, self.advance & ~self.start, latency - 1, "advanced")
        m.d.sync += [live.eq(starts[-1] | live & ~ending), self.o.valid.eq(live & advanced)]
        return m

    def _count(self, m: Module, loop: str, step: Value, start: Value) -> _Counter:
        """One loop's counter. It counts one ahead, which lets `last` come from a register."""
        ahead = Signal(self.nest.loops[loop], name=f"{loop}_ahead", reset_less=True)
        last = Signal(name=f"{loop}_last", reset_less=True)
        wrap = step & last | start
        with m.If(wrap):
            m.d.sync += ahead.eq(1)
        with m.Elif(step):
            m.d.sync += ahead.eq(ahead + 1)
        with m.If(step | start):
            m.d.sync += last.eq(Mux(last | start, ~self.walk.repeats[loop], ahead == self.walk.limits[loop]))
        to_token = self.nest.latency - self.nest.lags[loop]
        m.d.comb += self.o.payload.last[loop].eq(delay(m, last, to_token, f"{loop}_last"))
        return _Counter(
            last=last, stepped=register(m, step, f"{loop}_stepped"), wrapped=register(m, wrap, f"{loop}_wrapped")
        )

    def _value(self, m: Module, name: str, counters: Mapping[str, _Counter]) -> Value:
        """One of the nest's values, in time for its token."""
        steps = self.walk[name]
        latency = self.nest.latency
        if name not in self.nest.rolling:
            return self._sum(m, name, counters, latency)
        offset = self._sum(m, name, counters, latency - 1)
        base = Mux(offset[-1], steps.end, steps.beginning)
        return register(m, (offset + base)[: len(offset) - 1], name)

    def _sum(self, m: Module, name: str, counters: Mapping[str, _Counter], time: int) -> Value:
        """A value's start plus its loops' shares, `time` cycles after `advance`."""
        _, loops = self.nest.values[name]
        bits = self.nest.sum_bits(name)
        terms = []
        for loop in loops:
            share = Signal(bits, name=f"{name}_{loop}", reset_less=True)
            with m.If(counters[loop].wrapped):
                # The first loop's share begins at the value's start, which saves an adder.
                m.d.sync += share.eq(self.walk[name].start if loop == loops[0] else 0)
            with m.Elif(counters[loop].stepped):
                m.d.sync += share.eq(share + self.walk[name][loop])
            terms.append((share, 1 + self.nest.lags[loop]))
        return timed_sum(m, terms, time, f"{name}_{loops[0]}", unsigned(bits))
