"""A CPU, streams and a memory around the exported Verilog, made of cocotbext's bus models. It runs inside Icarus."""

import logging
import os
import pickle
import random
from itertools import count
from pathlib import Path

import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles
from cocotbext import axi
from cocotbext.wishbone.driver import WBOp, WishboneMaster
from cocotbext.wishbone.monitor import WishboneSlave

from convloom.boards.bus.register_map import REGISTERS
from convloom.hw.ports import Status

BASE = 0x8765_F000
BY_NAME = {register.name: register for register in REGISTERS}
CASES = pickle.loads(Path(os.environ["BUS_CASES"]).read_bytes())  # by name: a Program, its memory, and exchanges
_WISHBONE = {name: name for name in ("cyc", "stb", "we", "adr", "ack")} | {"datwr": "dat_w", "datrd": "dat_r"}


def words(content):
    return np.frombuffer(content + bytes(-len(content) % 4), "<u4").tolist()


def stalls(seed):
    rng = random.Random(seed)
    while True:
        yield from [True] * rng.choice([0, 0, 1, 2, 9]) + [False] * rng.randint(1, 12)


class Memory:
    """Starts full of noise. Accesses of the kind in `failing` get an error reply."""

    def __init__(self):
        self.cells = {}
        self.pages = set()
        self.failing = None

    def access(self, address, value=None):
        self.pages.add((address - BASE) // 4096)
        if self.failing == ("read" if value is None else "write"):
            raise OSError("planted")
        if value is not None:
            self.cells[address] = value
        return self.cells.get(address, address * 0x9E3779B1 % 2**32)

    async def read(self, address, length):
        return self.access(address).to_bytes(length, "little")

    async def write(self, address, content):
        self.access(address, int.from_bytes(content, "little"))

    def serve_wishbone(self, dut):
        def address():
            return len(dut.m_wb_sel) * int(dut.m_wb_adr.value)

        def replies():
            while True:
                try:
                    self.access(address(), int(dut.m_wb_dat_w.value) if dut.m_wb_we.value else None)
                    yield 1
                except OSError:
                    yield 2

        data = (self.cells.get(address(), 0xDEADBEEF) for _ in count())
        waits = map(int, stalls(0))
        generators = {"datgen": data, "ackgen": replies(), "waitreplygen": waits}
        WishboneSlave(dut, "m_wb", dut.clk, width=len(dut.m_wb_dat_w), signals_dict=_WISHBONE, **generators)


class Host:
    @classmethod
    async def start(cls, dut, *, stalling=False):
        dut.rst.value = 1
        Clock(dut.clk, 10, "ns").start()
        await ClockCycles(dut.clk, 2)
        host = cls(dut, stalling)
        await ClockCycles(dut.clk, 2)
        dut.rst.value = 0
        return host

    def __init__(self, dut, stalling):
        logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.ERROR)
        self.dut = dut
        self.memory = Memory()
        self.on_axi = hasattr(dut, "s_axil_awvalid")
        self.source = axi.AxiStreamSource(axi.AxiStreamBus.from_prefix(dut, "s_axis"), dut.clk, dut.rst)
        self.sink = axi.AxiStreamSink(axi.AxiStreamBus.from_prefix(dut, "m_axis"), dut.clk, dut.rst)
        channels = [self.source, self.sink]
        ports = []
        if self.on_axi:
            self.cpu = axi.AxiLiteMaster(axi.AxiLiteBus.from_prefix(dut, "s_axil"), dut.clk, dut.rst)
            ports.append(self.cpu)
        else:
            self.cpu = WishboneMaster(dut, "s_wb", dut.clk, signals_dict=_WISHBONE)
        if hasattr(dut, "m_axi_awvalid"):  # this model fails the test for a burst that crosses 4 KiB
            ports.append(axi.AxiSlave(axi.AxiBus.from_prefix(dut, "m_axi"), dut.clk, dut.rst, target=self.memory))
        if hasattr(dut, "m_wb_cyc"):
            self.memory.serve_wishbone(dut)
        for port in ports:
            writer = port.write_if
            reader = port.read_if
            channels += [writer.aw_channel, writer.w_channel, writer.b_channel, reader.ar_channel, reader.r_channel]
        if stalling:
            for seed, channel in enumerate(channels):
                channel.set_pause_generator(stalls(seed))

    async def access(self, offset, value=None, size=4):
        """The word read, or 0 after a write; None for an error reply."""
        if not self.on_axi:
            (reply,) = await self.cpu.send_cycle([WBOp(offset // 4, value, sel=2**size - 1)])
            return int(reply.datrd) if reply.ack == 1 else None
        if value is None:
            reply = await self.cpu.read(offset, size)
            return words(reply.data)[0] if reply.resp == axi.AxiResp.OKAY else None
        reply = await self.cpu.write(offset, value.to_bytes(size, "little"))
        return 0 if reply.resp == axi.AxiResp.OKAY else None

    async def read(self, name):
        value = await self.access(BY_NAME[name].offset)
        assert value is not None
        return BY_NAME[name].layout.from_bits(value) if BY_NAME[name].fields else value

    async def write(self, name, value=0, **fields):
        assert await self.access(BY_NAME[name].offset, value | BY_NAME[name].mask(*fields)) is not None

    async def until(self, condition):
        while not condition(status := await self.read("status")):
            pass
        return status

    async def events(self):
        """Takes them."""
        events = await self.read("events")
        await self.write("events", events.as_bits())
        return {name for name, _ in events.shape() if events[name]}

    async def push(self, name, values):
        """Stops if the core fails."""
        free_words = 0
        for index, value in enumerate(values, 1):
            if not free_words:
                status = await self.until(lambda status: status.room or status.state > Status.READY.value)
                if status.state > Status.READY.value:
                    return
                free_words = status.room
            await self.write("input_last" if (name, index) == ("input", len(values)) else name, value)
            free_words -= 1

    async def pop(self):
        result = b""
        while True:
            status = await self.until(lambda status: status.waiting)
            result += (await self.read("output")).to_bytes(4, "little")
            if status.last:
                return words(result)

    async def reset(self):
        await self.write("control", reset=1)
        assert (await self.until(lambda status: not status.resetting)).state == Status.EMPTY.value

    async def load(self, program, memory_bytes=0):
        await self.reset()
        if memory_bytes:
            await self.write("memory_base", BASE)
            await self.write("memory_size", memory_bytes)
        await self.push("program", words(program))
        return Status((await self.until(lambda status: status.state > Status.LOADING.value)).state)

    async def begin(self, case, **route):
        program, memory_bytes, exchanges = CASES[case]
        assert await self.load(program, memory_bytes) is Status.READY
        assert await self.events() == {"loaded"}
        await self.write("route", **route)
        return exchanges

    async def expect(self, answer):
        frame = await self.sink.recv()
        assert (bytes(frame.tdata), frame.tuser) == (answer, 0)
