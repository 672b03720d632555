"""Fills a buffer of any width from beats."""

from math import ceil
from typing import Any

from amaranth import Module, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import Out

from convloom.hw.lib.buffer import Tiling
from convloom.hw.lib.pipeline import delay, gather, register

_SPREAD = 2  # cycles for an enable to cross the chip
LATENCY = _SPREAD + 2  # from a word's last beat to its data


def fill_signature(tiling: Tiling) -> wiring.Signature:
    """The write port of a buffer, as its writer sees it."""
    return wiring.Signature(
        {
            "write": Out(1),  # a word is written
            "address": Out(range(tiling.depth)),  # comes with `write`
            "data": Out(tiling.width),  # follows `write` by the buffer's lead
        }
    )


def fill(m: Module, port: Any, lead: int, beat: Value, valid: Value, whole: Value, address: Value, name: str) -> None:
    """Gathers each `valid` beat into a word, and writes that word to a `fill_signature`'s `port`.

    `whole` and `address` come with a word's last beat. The port's data follows its write by `lead` cycles.
    """
    beats = ceil(len(port.data) / len(beat))
    late_beat = register(m, beat, f"{name}_beat")
    late_valid = register(m, valid, f"{name}_valid")
    m.d.comb += [
        port.write.eq(delay(m, whole, LATENCY - lead, f"{name}_write")),
        port.address.eq(delay(m, address[: len(port.address)], LATENCY - lead, f"{name}_address")),
        port.data.eq(gather(m, late_beat, late_valid, beats, _SPREAD, name)),
    ]
