"""A COMPUTE row: reader → reuse buffer → MAC array → requantizers → ReLU → ADD → lookup → max pool → write-back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from amaranth import Cat, Module, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import EngineConfig
from convloom.hw.datapath.drain import Drain
from convloom.hw.datapath.lookup import Lookup
from convloom.hw.datapath.mac_array import MacArray
from convloom.hw.datapath.partial_sums import PartialSums
from convloom.hw.datapath.reader import Reader
from convloom.hw.datapath.relu import Clamp
from convloom.hw.datapath.requantizer import Requantizer
from convloom.hw.datapath.residual import Residual
from convloom.hw.datapath.reuse_buffer import ReuseBuffer
from convloom.hw.datapath.stepper import Stepper
from convloom.hw.datapath.write_back import WriteBack, write_signature
from convloom.hw.lib.filling import fill_signature
from convloom.hw.lib.pipeline import delay, fan_out
from convloom.hw.table import table_of

_SPREAD = 2  # cycles for a layer's constants to reach every requantizer


@dataclass(frozen=True)
class Timing:
    """The datapath's fixed latencies. The hardware lines its signals up by them, and the planner counts with them."""

    config: EngineConfig

    @cached_property
    def read(self) -> int:
        """From an address to its word of the map buffer, through the port's multiplexer."""
        return 1 + self.config.maps.latency

    @cached_property
    def first_step(self) -> int:
        """From `start` to a step that needs only the first word."""
        return Reader.latency(self.config, self.read) + 1 + Stepper.latency

    @cached_property
    def operands(self) -> int:
        """From a step to its operands at the array."""
        return max(ReuseBuffer.latency(self.config), self.config.weights.latency, self.destination - 1)

    @cached_property
    def destination(self) -> int:
        """From a tile's last step to its first destination."""
        return Drain.latency(self.config)

    @cached_property
    def sums(self) -> int:
        """From a destination to its sums at the requantizers."""
        return self.operands + 1 - self.destination + MacArray.latency(self.config.shape, self.config.soft_multipliers)

    @cached_property
    def clamped(self) -> int:
        """From a destination to its values after the ReLU."""
        return self.sums + Requantizer.latency + Clamp.latency

    @cached_property
    def first_skip(self) -> int:
        """From `start` to a fused ADD's first read, at the earliest."""
        return self.first_step + self.destination + self.clamped - Residual.gathering - self.read

    @cached_property
    def added(self) -> int:
        """From a destination to its values after the fused ADD."""
        return self.clamped + (Residual.latency(self.config) if self.config.residual_depth else 0)

    @cached_property
    def results(self) -> int:
        """From a destination to its results."""
        return self.added + (Lookup.latency(self.config) if self.config.lookup_depth else 0)

    @cached_property
    def write(self) -> int:
        """From a word's last destination to its write, at the latest."""
        return self.results - WriteBack.lead + WriteBack.latency + self.config.shape.write_slots - 1


class Datapath(wiring.Component):
    """Computes a COMPUTE row, at up to one step of the array a cycle. `Timing` has its latencies.

    Ports:
        job: the row's job. It must hold from `start` to `done`.
        start: a pulse that begins the job.
        done: a pulse when another job may start. The last write follows it by `Timing.write`.
        map_read, map_address: the reader's read of the map buffer.
        map_word: the word of that read or of a `skip`, `Timing.read` cycles later.
        did_read: a pulse for each word that was read inside the feature map, for the counters.
        steal: holds the reader up for a cycle, so that the DMA can read.
        stealing: a fused ADD will do that in the next cycle.
        weight_read, weight_address: a read of the weight buffer.
        weights: its word, after that buffer's latency.
        scale_read, scale_address: a read of the scale buffer.
        scales: its word, after that buffer's latency.
        lookups: fills the activation tables, if there are any.
        residuals: fills the tables of fused ADDs, if there are any.
        skip: the addresses that a fused ADD reads in the map buffer.
        write: the results, as writes to map buffers.
        to: a bit for each engine that gets the write.
        claims: those bits, `WriteBack.warning` cycles before the write.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.timing = Timing(config)
        ports = {
            "job": In(table_of(config).compute),
            "start": In(1),
            "done": Out(1),
            "map_read": Out(1),
            "map_address": Out(config.address_bits),
            "map_word": In(config.shape.word),
            "did_read": Out(1),
            "steal": In(1),
            "stealing": Out(1),
            "weight_read": Out(1),
            "weight_address": Out(range(config.weights.depth)),
            "weights": In(config.shape.weights),
            "scale_read": Out(1),
            "scale_address": Out(range(config.scales.depth)),
            "scales": In(data.ArrayLayout(config.scale_format.layout, config.shape.q)),
            "skip": Out(stream.Signature(config.address_bits, always_ready=True)),
            "claims": Out(config.shape.write_slots),
            "to": Out(config.shape.write_slots),
            "write": Out(write_signature(config)),
        }
        if config.lookup_depth:
            ports["lookups"] = In(fill_signature(config.lookups))
        if config.residual_depth:
            ports["residuals"] = In(fill_signature(config.residuals))
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        reader = self._add_reader(m)
        stepper, pixels = self._add_stepper(m, reader)
        drain = self._add_drain(m, stepper)
        sums = self._add_array(m, stepper, drain, pixels)

        requantizers = [Requantizer(config.sum_bits, config.scale_format) for _ in sums]
        scales = self._read_scales(m, drain, requantizers)
        # The next job starts while this one's results are on their way, so its constants travel with them.
        constants = delay(m, self.job.output, self.timing.clamped - Clamp.latency - 1 - _SPREAD, "output")
        values = self._requantize(m, requantizers, sums, scales, constants)
        constants = delay(m, constants, _SPREAD + 1 + Clamp.latency, "clamped")
        if config.residual_depth:
            values = self._add_residual(m, reader, drain, values, constants.residual)
        if config.lookup_depth:
            values = self._add_lookup(m, values, constants.lookup)
        self._add_write_back(m, drain, values)
        return m

    def _add_reader(self, m: Module) -> Reader:
        m.submodules.reader = reader = Reader(self.config, self.timing.read)
        m.d.comb += [
            reader.job.eq(self.job.reader),
            reader.start.eq(self.start),
            reader.steal.eq(self.steal),
            reader.word.eq(self.map_word),
            self.map_read.eq(reader.read),
            self.map_address.eq(reader.address),
            self.did_read.eq(reader.did_read),
        ]
        return reader

    def _add_stepper(self, m: Module, reader: Reader) -> tuple[Stepper, data.View]:
        """The stepper, and each step's pixels, which it draws from the reuse buffer that the reader fills."""
        m.submodules.reuse_buffer = reuse = ReuseBuffer(self.config)
        m.submodules.stepper = stepper = Stepper(self.config)
        wiring.connect(m, reader.o, reuse.i)
        to_reuse = self.timing.operands - ReuseBuffer.latency(self.config)
        m.d.comb += [
            reader.position.eq(stepper.position),
            stepper.job.eq(self.job.stepper),
            stepper.start.eq(self.start),
            stepper.newest.eq(reuse.newest),
            reuse.start.eq(self.start),
            reuse.taps.eq(self.job.taps),
            Cat(reuse.step, reuse.load).eq(delay(m, Cat(stepper.step.valid, stepper.load), to_reuse, "load")),
            reuse.position.eq(delay(m, stepper.position, to_reuse, "position")),
        ]
        return stepper, reuse.pixels

    def _add_drain(self, m: Module, stepper: Stepper) -> Drain:
        m.submodules.drain = drain = Drain(self.config)
        wiring.connect(m, stepper.chunk, drain.chunk)
        m.d.comb += [
            drain.job.eq(self.job.writer),
            drain.start.eq(self.start),
            self.done.eq(drain.done),
        ]
        return drain

    def _add_array(self, m: Module, stepper: Stepper, drain: Drain, pixels: data.View) -> data.View:
        """Lines the weights and the control bits up with the pixels. Returns the Q sums that drain in each cycle."""
        config = self.config
        m.submodules.mac_array = array = MacArray(config.shape, config.sum_bits, config.soft_multipliers)
        job = self.job.stepper
        step = stepper.step
        destination = drain.o.payload
        weight_lane = stepper.weights[: config.shape.lane_bits]
        weight_word = stepper.weights[config.shape.lane_bits :]

        to_operands = self.timing.operands
        to_weights = to_operands - config.weights.latency
        to_shadows = to_operands + 1 - self.timing.destination
        m.d.comb += [
            self.weight_read.eq(delay(m, step.valid, to_weights, "weight_read")),
            self.weight_address.eq(delay(m, weight_word, to_weights, "weights")),
            Cat(array.narrow, array.lane).eq(delay(m, Cat(job.narrow, weight_lane), to_operands, "lane")),
            # `start` clears the sums, which a reset may have left half done.
            array.step.eq(delay(m, Cat(step.valid, step.last | self.start), to_operands, "step")),
            array.depthwise.eq(delay(m, job.depthwise, to_operands, "depthwise")),
            array.pixels.eq(pixels),
            array.weights.eq(self.weights),
            array.chunk.eq(delay(m, destination.chunk, to_shadows, "chunk")),
            array.shift.eq(delay(m, drain.o.valid & destination.word_last, to_shadows, "shift")),
        ]
        return array.sums

    def _read_scales(self, m: Module, drain: Drain, requantizers: Sequence[Requantizer]) -> data.View:
        """The bias and scale of each sum. Off chip, a partial sum may take the place of the bias."""
        config = self.config
        scales = self.scales
        to_scales = self.timing.sums - config.scales.latency
        if config.off_chip:
            m.submodules.partial_sums = partial_sums = PartialSums(config)
            control = Cat(self.start, drain.o.valid, self.job.writer.resume)
            control = delay(m, control, self.timing.sums - PartialSums.latency(config), "partial")
            m.d.comb += [
                Cat(partial_sums.start, partial_sums.step, partial_sums.resume).eq(control),
                partial_sums.scales.eq(self.scales),
                partial_sums.totals.eq(Cat(requantizer.total for requantizer in requantizers)),
            ]
            scales = partial_sums.biased
            to_scales -= 1  # they take a cycle to pass through
        m.d.comb += [
            self.scale_read.eq(delay(m, drain.o.valid, to_scales, "scale_read")),
            self.scale_address.eq(delay(m, drain.scales, to_scales, "scales")),
        ]
        return scales

    def _requantize(
        self, m: Module, requantizers: Sequence[Requantizer], sums: data.View, scales: data.View, constants: data.View
    ) -> Value:
        """Q int8 values: each sum goes through its own requantizer and ReLU."""
        copies = fan_out(m, constants, len(requantizers), _SPREAD, "output")
        values = []
        for lane, requantizer in enumerate(requantizers):
            m.submodules[f"requantizer{lane}"] = requantizer
            m.submodules[f"clamp{lane}"] = clamp = Clamp(len(requantizer.result))
            m.d.comb += [
                requantizer.sum.eq(sums[lane]),
                requantizer.scale.eq(scales[lane]),
                requantizer.zero_point.eq(copies[lane].zero_point),
                requantizer.even.eq(copies[lane].even),
                clamp.value.eq(requantizer.result),
                clamp.low.eq(copies[lane].low),
                clamp.high.eq(copies[lane].high),
            ]
            values.append(clamp.result)
        return Cat(values)

    def _add_residual(self, m: Module, reader: Reader, drain: Drain, values: Value, job: data.View) -> Value:
        m.submodules.residual = residual = Residual(self.config, self.timing.clamped, self.timing.read)
        wiring.connect(m, wiring.flipped(self.residuals), residual.fill)
        wiring.connect(m, drain.o, residual.destination)
        wiring.connect(m, residual.read, wiring.flipped(self.skip))
        m.d.comb += [
            reader.steal.eq(self.steal | residual.steal),
            self.stealing.eq(residual.warning),
            residual.skip.eq(drain.skip),
            residual.word.eq(self.map_word),
            residual.job.eq(job),
            residual.values.eq(values),
        ]
        return residual.results

    def _add_lookup(self, m: Module, values: Value, choice: data.View) -> Value:
        m.submodules.lookup = lookup = Lookup(self.config)
        wiring.connect(m, wiring.flipped(self.lookups), lookup.fill)
        m.d.comb += [
            lookup.choice.eq(delay(m, choice, self.timing.added - self.timing.clamped, "lookup")),
            lookup.values.eq(values),
        ]
        return lookup.results

    def _add_write_back(self, m: Module, drain: Drain, values: Value) -> None:
        m.submodules.write_back = write_back = WriteBack(self.config)
        wiring.connect(m, write_back.o, wiring.flipped(self.write))
        finished = drain.o.valid
        if self.config.off_chip:
            finished &= ~self.job.writer.suspend
        to_write_back = self.timing.results - WriteBack.lead
        m.d.comb += [
            write_back.destination.valid.eq(delay(m, finished, to_write_back, "valid")),
            write_back.destination.payload.eq(delay(m, drain.o.payload, to_write_back, "destination")),
            write_back.results.eq(values),
            self.claims.eq(write_back.claims),
            self.to.eq(write_back.to),
        ]
