"""A whole accelerator: the loader, the scheduler, the engines, and the ways between them."""

from collections.abc import Sequence
from typing import Any

from amaranth import Array, Cat, Module, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import Out

from convloom.hw.config import EngineConfig, as_one_core
from convloom.hw.engine import Engine
from convloom.hw.io.arbiter import Arbiter
from convloom.hw.lib.pipeline import delay, register
from convloom.hw.loader import Loader
from convloom.hw.memory_port import memory_port
from convloom.hw.ports import CounterIndex, Status, core_members
from convloom.hw.scheduler import Scheduler

_SETTLE = 64  # cycles after a reset, for pipelines without one to run empty


class Core(wiring.Component):
    """The accelerator with one or more full engines. `core_members` states its contract.

    An engine writes its results straight into the map buffers of the engines that read them. A write takes as many
    cycles to get there as there are write slots, so it still comes in its own slot.

    Ports:
        program: the Program's beats.
        i, o: the inputs and their answers.
        status: whether the core holds a Program, or why it does not.
        busy: an inference is under way.
        design_id: a constant, which a Program must begin with.
        counter_index, counter: pick one of the performance counters, and show it.
        trace: the writes to each engine's map buffer.
        memory: to the off-chip memory, if the engines use one.
    """

    def __init__(self, engines: Sequence[EngineConfig], design_id: int) -> None:
        self.engines = as_one_core(engines)
        self._design_id = design_id
        ports = core_members(engines[0].shape.m, len(engines))
        if engines[0].off_chip:
            ports["memory"] = Out(memory_port(engines[0].port_bytes))
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.loader = loader = Loader(self._design_id, self.engines)
        m.submodules.scheduler = scheduler = Scheduler(len(self.engines))
        engines = [Engine(config) for config in self.engines]
        for number, engine in enumerate(engines):
            m.submodules[f"engine{number}"] = engine
            m.d.comb += engine.delivery.eq(loader.o)
        wiring.connect(m, wiring.flipped(self.program), loader.i)
        wiring.connect(m, wiring.flipped(self.i), scheduler.i)
        wiring.connect(m, scheduler.o, engines[0].i)
        wiring.connect(m, engines[0].o, wiring.flipped(self.o))

        age = Signal(range(_SETTLE + 1))  # cycles since the reset, up to _SETTLE
        settled = age[-1]
        m.d.sync += [age.eq(age + ~settled), scheduler.run.eq(settled & (loader.status == Status.READY))]
        m.d.comb += [
            scheduler.settings.eq(loader.settings),
            self.status.eq(loader.status),
            self.busy.eq(scheduler.busy),
            self.design_id.eq(self._design_id),
        ]
        self._connect_rounds(m, scheduler, engines)
        self._hand_over_results(m, engines)
        self._show_counters(m, engines)
        self._show_trace(m, engines)
        if self.engines[0].off_chip:
            self._share_memory(m, [loader.memory, *(engine.memory for engine in engines)])
        return m

    def _connect_rounds(self, m: Module, scheduler: Scheduler, engines: Sequence[Engine]) -> None:
        tasks = register(m, scheduler.tasks, "tasks")
        for number, engine in enumerate(engines):
            m.d.comb += [
                engine.run.eq(scheduler.run),
                engine.round.begin.eq(scheduler.begin),
                engine.round.tasks.eq(tasks),
                engine.round.signals.eq(Cat(peer.round.signal for peer in engines if peer is not engine)),
                scheduler.finished[number].eq(engine.round.finished),
            ]

    def _hand_over_results(self, m: Module, engines: Sequence[Engine]) -> None:
        """An engine gets its own results at once, and the others' too, one turn of the write slots later."""
        write_slots = self.engines[0].shape.write_slots
        handed = [delay(m, engine.results, write_slots, f"handed{number}") for number, engine in enumerate(engines)]
        for number, engine in enumerate(engines):
            landing = [engine.results, *handed[:number], *handed[number + 1 :]]
            m.d.comb += [port.eq(results) for port, results in zip(engine.landing, landing, strict=True)]

    def _show_counters(self, m: Module, engines: Sequence[Engine]) -> None:
        wanted = data.View(CounterIndex, self.counter_index)
        m.d.comb += [engine.counter_index.eq(wanted.index) for engine in engines]
        counters = Array(register(m, engine.counter, "counter") for engine in engines)
        counted_engine = register(m, wanted.engine, "counted_engine")
        m.d.comb += self.counter.eq(register(m, counters[counted_engine], "count"))

    def _show_trace(self, m: Module, engines: Sequence[Engine]) -> None:
        m.d.comb += self.trace.valid.eq(Cat(engine.writer.valid for engine in engines).any())
        for engine, write in zip(engines, self.trace.payload, strict=True):
            m.d.comb += [
                write.row.eq(engine.writer),
                write.address.eq(engine.written.address),
                write.word.eq(engine.written.word),
            ]

    def _share_memory(self, m: Module, masters: Sequence[Any]) -> None:
        m.submodules.arbiter = arbiter = Arbiter(len(masters), self.engines[0].port_bytes)
        for master, port in zip(masters, arbiter.masters, strict=True):
            wiring.connect(m, master, port)
        wiring.connect(m, arbiter.memory, wiring.flipped(self.memory))
        with m.If(arbiter.stuck):
            m.d.comb += self.status.eq(Status.BAD_MEMORY)
