from collections import defaultdict

import numpy as np
import pytest
from amaranth.sim import Simulator

from convloom.hw.io.arbiter import Arbiter

SPAN = 1000  # addresses of one master


def share(bursts, rng, stall=0.0, latency=0):
    """Runs each master's (address, beats, write) against a memory whose beats are their own addresses.

    Returns the (cycle, value) of all that moved, by stream. A stream's key is its name, and its master or "memory".
    """
    arbiter = Arbiter(len(bursts), port_bytes=4)
    moved = defaultdict(list)
    queues = {("read", "memory"): []}  # what each stream has to send, and from which cycle on
    for master, own in enumerate(bursts):
        commands = [{"address": address, "limit": beats - 1, "write": write} for address, beats, write in own]
        queues["command", master] = [(0, command) for command in commands]
        queues["write", master] = []
    streams = {}
    for side, port in [*enumerate(arbiter.masters), ("memory", arbiter.memory)]:
        for name in ("command", "write", "read"):
            streams[name, side] = getattr(port, name)
    total = 2 * sum(1 + beats for own in bursts for _, beats, _ in own)

    async def bench(ctx):
        offered = set()
        for cycle in range(20 * total):
            for key, stream in streams.items():
                going = rng.random() >= stall
                if key not in queues:
                    ctx.set(stream.ready, going)
                    continue
                if going and queues[key] and queues[key][0][0] <= cycle:
                    offered.add(key)
                    ctx.set(stream.payload, queues[key][0][1])
                ctx.set(stream.valid, key in offered)
            for (name, side), stream in streams.items():
                if ctx.get(stream.valid) and ctx.get(stream.ready):
                    value = ctx.get(stream.payload)
                    moved[name, side].append((cycle, value))
                    if (name, side) in queues:
                        queues[name, side].pop(0)
                        offered.remove((name, side))
                    # A master sends the beats of its writes, and the memory those of the reads.
                    if name == "command" and value.write != (side == "memory"):
                        beats = [(cycle + latency, value.address + beat) for beat in range(value.limit + 1)]
                        queues["write" if value.write else "read", side] += beats
            if sum(map(len, moved.values())) == total:
                return
            await ctx.tick()
        pytest.fail("the arbiter hangs")

    simulator = Simulator(arbiter)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
    return moved


def values(moves):
    return [value for _, value in moves]


def beat_addresses(bursts, *, write):
    """Of the bursts in one direction."""
    addresses = []
    for address, beats, is_write in bursts:
        if is_write == write:
            addresses += range(address, address + beats)
    return addresses


@pytest.mark.parametrize(("count", "stall", "latency"), [(1, 0.3, 0), (2, 0, 80), (3, 0.5, 3)])
def test_each_beat_belongs_to_its_burst(count, stall, latency, rng):
    bursts = [
        [(n * SPAN + 9 * k, int(rng.choice([1, 1, 2, 9])), int(rng.random() < 0.4)) for k in range(40)]
        for n in range(count)
    ]
    moved = share(bursts, rng, stall, latency)
    order = [(burst.address, burst.limit + 1, burst.write) for burst in values(moved["command", "memory"])]
    assert values(moved["write", "memory"]) == beat_addresses(order, write=True)
    for master, own in enumerate(bursts):
        assert [burst for burst in order if burst[0] // SPAN == master] == own
        assert values(moved["read", master]) == beat_addresses(own, write=False)


@pytest.mark.parametrize(("beats", "write"), [(1, 0), (1, 1), (128, 0), (5, 1)])
def test_masters_take_turns_at_full_rate(beats, write, rng):
    bursts = [[(master * SPAN, beats, write)] * 4 for master in range(4)]
    bursts[2] = []
    moved = share(bursts, rng, latency=0 if write else 20)
    assert [burst.address // SPAN for burst in values(moved["command", "memory"])] == [0, 1, 3] * 4
    assert moved["command", "memory"][0][0] - moved["command", 0][0][0] == Arbiter.latency
    assert set(np.diff([cycle for cycle, _ in moved["write" if write else "read", "memory"]])) == {1}
