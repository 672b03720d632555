"""What the masters must wait for, which a prompt memory never shows."""

import pytest
from amaranth.sim import Simulator

from convloom.boards.bus.axi import AxiMaster
from convloom.boards.bus.wishbone import WishboneMaster

WAIT = 20


def simulate(master, bench):
    simulator = Simulator(master)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()


async def send(context, port, payload):
    context.set(port.payload, payload)
    context.set(port.valid, 1)
    await context.tick().until(port.ready)
    context.set(port.valid, 0)


async def high_cycles(context, signal):
    return sum([(await context.tick().sample(signal))[-1] for _ in range(WAIT)])


@pytest.mark.parametrize("write_first", [False, True])
def test_axi_reads_and_writes_wait_for_each_others_replies(write_first):
    master = AxiMaster(port_bytes=4)
    bus = master.bus
    bursts = master.port.bursts
    second, reply = (bus.arvalid, bus.bvalid) if write_first else (bus.awvalid, bus.rvalid)

    async def bench(context):
        for signal in (bus.awready, bus.wready, bus.arready, bus.rlast, bursts.read.ready):
            context.set(signal, 1)
        for write in (write_first, not write_first):
            await send(context, bursts.command, {"write": write})
            if write:
                await send(context, bursts.write, 0)
        assert await high_cycles(context, second) == 0
        context.set(reply, 1)
        await context.tick()
        context.set(reply, 0)
        assert await high_cycles(context, second) == 1

    simulate(master, bench)


@pytest.mark.parametrize("halt", [False, True])
def test_an_axi_write_begins_only_when_it_is_whole(halt):
    master = AxiMaster(port_bytes=4)
    bus = master.bus
    bursts = master.port.bursts

    async def bench(context):
        await send(context, bursts.command, {"write": 1, "limit": 1})
        await send(context, bursts.write, 0)
        assert await high_cycles(context, bus.awvalid | bus.wvalid) == 0
        if halt:
            context.set(master.port.halt, 1)
            assert await high_cycles(context, bus.awvalid | bus.wvalid) == 0 and context.get(master.port.idle)
        else:  # neither channel waits for the other's ready
            await send(context, bursts.write, 0)
            assert await high_cycles(context, bus.awvalid & bus.wvalid) > 0

    simulate(master, bench)


def test_wishbone_is_free_while_a_write_lacks_its_next_word():
    master = WishboneMaster(port_bytes=4)

    async def bench(context):
        context.set(master.bus.ack, 1)
        await send(context, master.port.bursts.command, {"write": 1, "limit": 1})
        await send(context, master.port.bursts.write, 0)
        assert await high_cycles(context, master.bus.cyc) == 1 and not context.get(master.port.idle)

    simulate(master, bench)
