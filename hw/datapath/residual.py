"""Adds a map to a layer's results on their way out, so that a residual ADD takes no cycles of its own."""

from math import ceil
from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import RESIDUAL_FRACTION, EngineConfig, ResidualEntry
from convloom.hw.datapath.drain import destination_layout, skip_layout
from convloom.hw.datapath.relu import Clamp
from convloom.hw.lib.buffer import Buffer
from convloom.hw.lib.filling import fill_signature
from convloom.hw.lib.pipeline import delay, fan_out, first_lanes, hold, register
from convloom.hw.table import table_of


class Residual(wiring.Component):
    """Adds the values of a skip connection to Q of a layer's own values a cycle.

    The two have different scales, so each is looked up in its half of a table, and the result is
    `(own[value] + other[skip]) >> RESIDUAL_FRACTION`. The skip connection may have fewer channels, and is then padded.

    Ports:
        fill: writes an entry, in every lane's copy of the tables.
        destination: where Q values will go.
        skip: with each destination, its skip word.
        warning: `steal`, a cycle early, which keeps the DMA off.
        steal: holds the reader up for a cycle, as the DMA does.
        read: a skip word's address, in the gap that this leaves.
        word: that word of the map buffer. It must follow by `read_latency`.
        values: follow their destination by `lead`.
        job: with the values, the table, the padding and the results' limits. Unless it is `on`, the values just pass.
        results: follow the values by `latency`.
    """

    gathering = 2  # cycles from a skip word to its values

    @staticmethod
    def latency(config: EngineConfig) -> int:
        return config.residual_half.latency + 1 + Clamp.latency + 1

    def __init__(self, config: EngineConfig, lead: int, read_latency: int) -> None:
        self.config = config
        self.lead = lead
        self.read_latency = read_latency
        lanes = data.ArrayLayout(8, config.shape.q)
        super().__init__(
            {
                "fill": In(fill_signature(config.residuals)),
                "destination": In(stream.Signature(destination_layout(config), always_ready=True)),
                "skip": In(skip_layout(config)),
                "warning": Out(1),
                "steal": Out(1),
                "read": Out(stream.Signature(config.address_bits, always_ready=True)),
                "word": In(config.maps.width),
                "job": In(table_of(config).residual),
                "values": In(lanes),
                "results": Out(lanes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        skips = self._skips(m)
        present = self._present(m)
        half = config.residual_half
        entry = data.View(ResidualEntry, self.fill.data)
        jobs = fan_out(m, delay(m, self.job, half.latency, "job"), ceil(config.shape.q / 4), 1, "job")
        for lane, (value, result) in enumerate(zip(self.values, self.results, strict=True)):
            terms = []
            skip = Mux(present[lane], skips.word_select(lane, 8), self.job.padding.as_unsigned())
            for name, index in (("own", value), ("other", skip)):
                m.submodules[f"{name}{lane}"] = table = Buffer(half)
                m.d.comb += [
                    table.write.eq(self.fill.write),
                    table.write_address.eq(self.fill.address),
                    table.write_data.eq(entry[name]),
                    table.read.eq(self.job.on),
                    table.read_address.eq(Cat(index, self.job.table)),
                ]
                terms.append(table.read_data.as_signed())
            total = register(m, (terms[0] + terms[1]).shift_right(RESIDUAL_FRACTION), f"total{lane}")
            m.submodules[f"clamp{lane}"] = clamp = Clamp(len(total))
            job = jobs[lane // 4]
            m.d.comb += [clamp.value.eq(total), clamp.low.eq(job.low), clamp.high.eq(job.high)]
            passed = delay(m, value, self.latency(config) - 1, f"passed{lane}")
            on = delay(m, job.on, Clamp.latency, f"on{lane}")
            m.d.comb += result.eq(register(m, Mux(on, clamp.result, passed)[:8], f"result{lane}"))
        return m

    def _present(self, m: Module) -> Value:
        """A bit for each of the Q channels that the skip connection has, in time with `values`."""
        lanes = self.config.shape.q
        left = register(m, self.skip.left - self.destination.payload.chunk * lanes, "left")
        return delay(m, first_lanes(m, left, lanes, "left"), self.lead - 2, "present")

    def _skips(self, m: Module) -> Signal:
        """The skip connection's Q values, in time with `values`. Each word is read for its first chunk, and kept."""
        shape = self.config.shape
        destination = self.destination.payload
        gap = 1 + table_of(self.config).read.latency  # from `steal` to the gap in the reader's addresses
        early = self.lead - self.gathering - self.read_latency - gap
        first = self.destination.valid & self.skip.on & (destination.chunk == 0)
        m.d.comb += [
            self.warning.eq(delay(m, first, early - 1, "warning")),
            self.steal.eq(register(m, self.warning, "steal")),
            self.read.valid.eq(delay(m, self.steal, gap, "reading")),
            self.read.payload.eq(delay(m, self.skip.address, early + gap, "address")),
        ]
        word = Signal.like(self.word, reset_less=True)
        arriving = delay(m, self.read.valid, self.read_latency - 1, "arriving")
        hold(m, word, self.word, arriving, 1, "word")
        chunks = Array(word.word_select(index, 8 * shape.q) for index in range(shape.m // shape.q))
        chunk = delay(m, destination.chunk, self.lead - 1, "chunk")
        return register(m, chunks[chunk], "skips")
