"""Says what each of a tile's sums is, as they leave the array."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import EngineConfig
from convloom.hw.datapath.max_pool import MaxPool
from convloom.hw.datapath.stepper import chunk_signature
from convloom.hw.lib.address_generator import AddressGenerator
from convloom.hw.lib.pipeline import delay, register
from convloom.hw.table import TILES, table_of


def destination_layout(config: EngineConfig) -> data.StructLayout:
    """Where Q results go."""
    return data.StructLayout(
        {
            "chunk": range(config.shape.m // config.shape.q),  # which Q channels of their word they are
            "word_last": 1,  # they complete the word
            "pool": MaxPool.Control,  # the word's part in a fused max pool
            "address": config.write_bits,  # of the word
            "to": config.shape.write_slots,  # a bit for each engine that gets it
        }
    )


def skip_layout(config: EngineConfig) -> data.StructLayout:
    """What a fused ADD adds to a word of results."""
    token = table_of(config).drain.token
    return data.StructLayout(
        {
            "on": 1,
            "address": token["skip"].shape,  # of the skip connection's word
            "left": signed(token["skip_left"].width),  # the channels that the skip connection has, from that word on
        }
    )


class Drain(wiring.Component):
    """Gives the destination of the Q sums that leave the array in each cycle. Pixels leave it by columns.

    Ports:
        job: the writer's part of the row.
        start: a pulse that begins the job.
        chunk: the sums that leave.
        o: their destination, `latency` cycles later.
        scales: with it, the address of their scales.
        skip: with it, what a fused ADD adds, if the engine has one.
        done: a pulse with the job's last destination.
    """

    @staticmethod
    def latency(config: EngineConfig) -> int:
        return table_of(config).drain.latency + 1

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.nest = table_of(config).drain
        ports = {
            "job": In(table_of(config).writer),
            "start": In(1),
            "chunk": In(chunk_signature(config)),
            "o": Out(stream.Signature(destination_layout(config), always_ready=True)),
            "scales": Out(self.nest.token["scales"].shape),
            "done": Out(1),
        }
        if config.residual_depth:
            ports["skip"] = Out(skip_layout(config))
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        job = self.job
        m.submodules.loops = loops = AddressGenerator(self.nest)
        valid = delay(m, self.chunk.valid, self.nest.latency, "valid")
        chunk = delay(m, self.chunk.payload.index, self.nest.latency, "chunk")
        word_ends = loops.o.valid
        token = loops.o.payload
        last = token.last
        m.d.comb += [
            loops.walk.eq(job.walk),
            loops.start.eq(self.start),
            loops.advance.eq(self.chunk.payload.word_ends),
        ]

        following = Signal(self.o.payload.shape())
        first = Signal(reset_less=True)  # the pixel begins a pool's window
        pixel = Signal(range(self.config.shape.pixels), reset_less=True)
        window_last = last.column & last.row
        tile_last = last.pair & window_last
        with m.If(self.start):
            m.d.sync += [pixel.eq(0), first.eq(1)]
        with m.Elif(word_ends):
            m.d.sync += [pixel.eq(Mux(tile_last, 0, pixel + 1)), first.eq(following.pool.last)]

        off_map = Mux(last.tile, job.past_tile, 0) | Mux(last.strip, job.past_strip, 0)
        m.d.comb += [
            following.chunk.eq(chunk),
            following.word_last.eq(word_ends),
            following.pool.first.eq(first),
            following.pool.last.eq(~job.pool | window_last),
            following.pool.skip.eq(off_map.bit_select(pixel, 1)),
            following.address.eq(token.address),
            following.to.eq(job.to),
            self.o.payload.eq(register(m, following, "destination")),
            self.scales.eq(register(m, token.scales + Mux(job.by_channel, chunk, 0), "scales")),
        ]
        if self.config.residual_depth:
            m.d.comb += self.skip.eq(register(m, Cat(job.adds, token.skip, token.skip_left), "skip"))
        job_last = Cat(last[loop] for loop in TILES).all() & tile_last
        m.d.sync += [self.o.valid.eq(valid), self.done.eq(word_ends & job_last)]
        return m
