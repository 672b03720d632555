"""Cuts a transfer's runs into bursts."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import EngineConfig
from convloom.hw.lib.address_generator import AddressGenerator
from convloom.hw.lib.pipeline import below, register
from convloom.hw.memory_port import Burst
from convloom.hw.table import table_of


class Bursts(wiring.Component):
    """Gives the memory's commands for a MOVE. A run is cut wherever it crosses a multiple of MAX_BURST.

    Ports:
        job: the MOVE. Each address in its `walk` begins a run of `job.run` + 1 beats.
        start: a pulse that begins the job.
        o: the commands.
        done: a pulse after the last of them is taken.
    """

    period_in_run = 4  # the fewest cycles from one command to the next

    @staticmethod
    def period(config: EngineConfig) -> int:
        """The fewest cycles from one run's last command to the next run's first."""
        return table_of(config).runs.latency + 5

    def __init__(self, config: EngineConfig) -> None:
        self.table = table_of(config)
        super().__init__(
            {"job": In(self.table.move), "start": In(1), "o": Out(stream.Signature(Burst)), "done": Out(1)}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.loops = loops = AddressGenerator(self.table.runs)
        m.d.comb += [loops.walk.eq(self.job.walk), loops.start.eq(self.start)]
        burst = Signal(Burst, reset_less=True)
        left = Signal.like(self.job.run, reset_less=True)  # beats of the run, less one
        final = Signal(reset_less=True)  # it is the job's last run
        to_boundary = ~burst.address[: len(burst.limit)]  # beats to the end of the block, less one
        cut = register(m, below(to_boundary, left), "cut")
        m.d.comb += self.o.payload.eq(burst)
        m.d.sync += [loops.advance.eq(self.start), self.done.eq(0), burst.write.eq(self.job.write)]
        with m.FSM():
            with m.State("RUN"):
                m.d.sync += [
                    burst.address.eq(loops.o.payload.address),
                    left.eq(self.job.run),
                    final.eq(Cat(loops.o.payload.last).all()),
                ]
                with m.If(loops.o.valid):
                    m.next = "COMPARE"
            with m.State("COMPARE"):
                m.next = "CUT"
            with m.State("CUT"):
                m.d.sync += [burst.limit.eq(Mux(cut, to_boundary, left)), self.o.valid.eq(1)]
                m.next = "OFFER"
            with m.State("OFFER"), m.If(self.o.ready):
                m.d.sync += self.o.valid.eq(0)
                m.next = "STEP"
            with m.State("STEP"):
                block = burst.address[len(burst.limit) :]
                m.d.sync += [
                    burst.address.eq((block + 1) << len(burst.limit)),
                    left.eq(left + Cat(~to_boundary, 1).as_signed()),  # less the beats of this burst
                ]
                m.next = "COMPARE"
                with m.If(~cut):
                    m.d.sync += [loops.advance.eq(~final), self.done.eq(final)]
                    m.next = "RUN"
        return m
