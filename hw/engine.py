"""One engine: the controller, the buffers, and the units that share them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from convloom.hw.config import EngineConfig
from convloom.hw.controller import Controller, round_signature
from convloom.hw.counters import Counters
from convloom.hw.datapath.datapath import Datapath, Timing
from convloom.hw.datapath.write_back import write_signature
from convloom.hw.io.dma import Dma
from convloom.hw.io.map_buffer import MapBuffer
from convloom.hw.io.packer import Packer
from convloom.hw.io.unpacker import Unpacker
from convloom.hw.lib.buffer import Buffer
from convloom.hw.lib.filling import fill, fill_signature
from convloom.hw.lib.pipeline import delay, register
from convloom.hw.lib.skid import Skid
from convloom.hw.loader import Delivery, is_for
from convloom.hw.memory_port import memory_port
from convloom.hw.ports import Beat, CounterIndex, OutputBeat, RowName
from convloom.hw.table import Into, buffers, table_of


def results_layout(config: EngineConfig) -> data.StructLayout:
    """What an engine's datapath sends to the map buffers of its core."""
    write_slots = config.shape.write_slots
    return data.StructLayout(
        {
            "claims": write_slots,  # a bit for each engine that will get a write, `WriteBack.warning` cycles from now
            "to": write_slots,  # a bit for each engine that gets this cycle's write
            "write": write_signature(config).members["payload"].shape,
            "row": RowName,  # that made the write
        }
    )


class _Write(NamedTuple):
    valid: Value
    payload: Any
    row: Any  # a RowName, for the trace


class _Read(NamedTuple):
    valid: Value
    address: Value


@dataclass
class _MapUsers:
    """What the units want of the map buffer, gathered as they are added. It is built last, with a port for each."""

    word: Signal  # the answer to any read
    pause: Value  # a datapath has claimed the write port, so other writers must keep off
    writes: list[_Write]
    reads: list[_Read]  # besides the reader's
    counted_read: Value  # a read that the counters count


class Engine(wiring.Component):
    """A processing engine, which runs its layer table once in each round.

    Ports:
        run: the Program is loaded. It stays high from then on.
        delivery: the Program's words, from the loader. The engine keeps those that are for it.
        round: to the scheduler and the other engines.
        results: the datapath's writes, for any engine's map buffer.
        landing: the `results` of each engine that may write to this one, its own among them.
        counter_index, counter: pick one of the performance counters, and show it.
        written: a write to the map buffer, a cycle later, for the trace. It counts only while `writer` is valid.
        writer: the row that made that write. It is valid for one cycle, and not for the DMA's writes.
        i, o: the core's input and output. Only its first engine has them.
        memory: the DMA's port. Only an engine with off-chip memory has it.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        ports = {
            "run": In(1),
            "delivery": In(Delivery),
            "round": In(round_signature(config.in_core.engines)),
            "results": Out(results_layout(config)),
            "landing": In(results_layout(config)).array(config.shape.write_slots),
            "counter_index": In(CounterIndex["index"].width),
            "counter": Out(32),
            "written": Out(write_signature(config).members["payload"].shape),
            "writer": Out(RowName),
        }
        if config.in_core.number == 0:
            ports["i"] = In(stream.Signature(Beat))
            ports["o"] = Out(stream.Signature(OutputBeat))
        if config.off_chip:
            ports["memory"] = Out(memory_port(config.port_bytes))
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        m.submodules.controller = controller = Controller(config)
        m.submodules.datapath = datapath = Datapath(config)
        wiring.connect(m, wiring.flipped(self.round), controller.round)
        m.d.sync += controller.run.eq(self.run)

        slot = config.in_core.number % config.shape.write_slots
        users = _MapUsers(
            word=Signal(config.maps.width, name="word"),
            pause=register(m, Cat(results.claims[slot] for results in self.landing).any(), "pause"),
            writes=[_Write(results.to[slot], results.write, results.row) for results in self.landing],
            reads=[],
            counted_read=datapath.did_read,
        )
        self._connect_datapath(m, controller, datapath, users)
        if config.in_core.number == 0:
            self._add_stream_ports(m, controller, users)
        dma = self._add_dma(m, controller, datapath, users) if config.off_chip else None
        self._add_buffers(m, controller, datapath, dma)
        self._add_map_buffer(m, datapath, users)
        self._add_counters(m, controller, users.counted_read)
        return m

    def _row_name(self, index: Value) -> Value:
        return RowName.const({"engine": self.config.in_core.number, "valid": 1}).as_bits() | index

    def _connect_datapath(self, m: Module, controller: Controller, datapath: Datapath, users: _MapUsers) -> None:
        _give_jobs(m, controller.compute, datapath)
        row = delay(m, controller.compute.row, Timing(self.config).write + 1, "compute_row")
        m.d.comb += [
            datapath.map_word.eq(users.word),
            self.results.claims.eq(datapath.claims),
            self.results.to.eq(Mux(datapath.write.valid, datapath.to, 0)),
            self.results.write.eq(datapath.write.payload),
            self.results.row.eq(self._row_name(row)),
        ]
        if self.config.residual_depth:
            users.reads.append(_Read(datapath.skip.valid, datapath.skip.payload))
            users.counted_read |= datapath.skip.valid

    def _add_stream_ports(self, m: Module, controller: Controller, users: _MapUsers) -> None:
        m.submodules.packer = packer = Packer(self.config)
        m.submodules.unpacker = unpacker = Unpacker(self.config, Timing(self.config).read)
        _give_jobs(m, controller.load, packer)
        _give_jobs(m, controller.store, unpacker)
        self._connect_streams(m, controller, packer, unpacker)
        m.d.comb += [packer.pause.eq(users.pause), unpacker.word.eq(users.word)]
        users.writes.append(_Write(packer.o.valid, packer.o.payload, self._row_name(controller.load.row)))
        users.reads.append(_Read(unpacker.reading, unpacker.address))
        users.counted_read |= unpacker.reading

    def _add_dma(self, m: Module, controller: Controller, datapath: Datapath, users: _MapUsers) -> Dma:
        m.submodules.dma = dma = Dma(self.config, Timing(self.config).read)
        _give_jobs(m, controller.move, dma)
        wiring.connect(m, dma.memory, wiring.flipped(self.memory))
        write = Signal(self.written.shape())
        m.d.comb += [
            dma.pause.eq(users.pause),
            dma.word.eq(users.word),
            dma.keep_off.eq(datapath.stealing),
            datapath.steal.eq(dma.steal),
            write.address.eq(dma.maps.address),
            write.word.eq(dma.maps.data),
        ]
        users.writes.append(_Write(dma.maps.write, write, row=0))
        users.reads.append(_Read(dma.reading, dma.address))
        return dma

    def _add_map_buffer(self, m: Module, datapath: Datapath, users: _MapUsers) -> None:
        m.submodules.maps = maps = MapBuffer(self.config, len(users.writes), len(users.reads))
        writer = 0
        for port, write in zip(maps.writes, users.writes, strict=True):
            m.d.comb += [port.valid.eq(write.valid), port.payload.eq(write.payload)]
            writer = Mux(write.valid, write.row, writer)
        for port, read in zip(maps.reads, users.reads, strict=True):
            m.d.comb += [port.valid.eq(read.valid), port.payload.eq(read.address)]
        m.d.comb += [
            maps.read.eq(datapath.map_read),
            maps.address.eq(datapath.map_address),
            users.word.eq(maps.word),
            self.written.eq(maps.written.payload),
            self.writer.eq(register(m, writer, "writer")),
        ]

    def _add_counters(self, m: Module, controller: Controller, read: Value) -> None:
        m.submodules.counters = counters = Counters(table_of(self.config).counters)
        m.d.comb += [
            counters.cycle.eq(controller.counting),
            counters.read.eq(read),
            counters.finish.eq(controller.starts_counter),
            counters.keep.eq(controller.ran),
            counters.row.eq(controller.entry),
            counters.index.eq(register(m, self.counter_index, "counter_index")),
            self.counter.eq(counters.value),
        ]

    def _add_buffers(self, m: Module, controller: Controller, datapath: Datapath, dma: Dma | None) -> None:
        """The buffers of rows and constants. The Program fills them, and off chip the DMA does from then on."""
        config = self.config
        delivery = register(m, self.delivery, "delivered")
        readers = {
            Into.TABLE: (controller.read, controller.address, controller.beat),
            Into.WEIGHTS: (datapath.weight_read, datapath.weight_address, datapath.weights),
            Into.SCALES: (datapath.scale_read, datapath.scale_address, datapath.scales),
        }
        if dma is not None:
            m.d.comb += dma.delivery.eq(delivery)
        for into, tiling in buffers(config).items():
            if into is Into.MAPS:
                continue
            name = into.name.lower()
            if into in readers:
                m.submodules[name] = buffer = Buffer(tiling)
                write_port = Cat(buffer.write, buffer.write_address, buffer.write_data)
                read, address, word = readers[into]
                m.d.comb += [buffer.read.eq(read), buffer.read_address.eq(address), word.eq(buffer.read_data)]
            else:  # it lies in the datapath, where each requantizer has a copy
                write_port = _fill_bits(getattr(datapath, name))

            if dma is None:
                m.d.comb += write_port.eq(self._fill_from_program(m, into, delivery))
            elif into is Into.TABLE:
                from_program = self._fill_from_program(m, into, delivery)
                m.d.comb += write_port.eq(Mux(controller.run, _fill_bits(getattr(dma, name)), from_program))
            else:
                m.d.comb += write_port.eq(_fill_bits(getattr(dma, name)))

    def _fill_from_program(self, m: Module, into: Into, delivery: data.View) -> Value:
        """The loader's writes to one of this engine's buffers."""
        name = into.name.lower()
        tiling = buffers(self.config)[into]
        header = delivery.header
        port = fill_signature(tiling).create(path=(name,))
        addressed = is_for(header, self.config, into)
        fill(m, port, tiling.lead, delivery.beat, delivery.valid, delivery.whole & addressed, header.address, name)
        return _fill_bits(port)

    def _connect_streams(self, m: Module, controller: Controller, packer: Packer, unpacker: Unpacker) -> None:
        """The packer and the unpacker face the core's ports or, for jobs that are `looped`, each other."""
        m.submodules.loop = loop = Skid(Beat)
        looped_in = controller.load.job.looped
        store = controller.store.job
        m.d.comb += [
            packer.i.valid.eq(Mux(looped_in, loop.o.valid, self.i.valid)),
            packer.i.payload.eq(Mux(looped_in, loop.o.payload, self.i.payload)),
            self.i.ready.eq(packer.i.ready & ~looped_in),
            loop.o.ready.eq(packer.i.ready & looped_in),
            loop.i.valid.eq(unpacker.o.valid & store.looped),
            loop.i.payload.eq(unpacker.o.payload.data),
            self.o.valid.eq(unpacker.o.valid & ~store.looped),
            self.o.payload.data.eq(unpacker.o.payload.data),
            self.o.payload.last.eq(unpacker.o.payload.last & ~store.more),
            unpacker.o.ready.eq(Mux(store.looped, loop.i.ready, self.o.ready)),
        ]


def _give_jobs(m: Module, port: Any, unit: Any) -> None:
    """Joins a unit to the controller's port for it."""
    m.d.comb += [unit.job.eq(port.job), unit.start.eq(port.start), port.done.eq(unit.done)]


def _fill_bits(port: Any) -> Value:
    """All members of a `fill_signature`, as one value."""
    return Cat(port.write, port.address, port.data)
