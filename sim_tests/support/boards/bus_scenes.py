"""cocotb's tests, which test_buses.py runs. Those named `memory_*` need a Design with off-chip memory."""

import cocotb
from cocotb.triggers import ClockCycles, RisingEdge
from cocotbext.axi import AxiStreamFrame

from convloom.hw.loader import BLOCK_BEATS
from convloom.hw.ports import Status
from support.boards.bus_host import BASE, BY_NAME, CASES, Host, words

scene = cocotb.test(timeout_time=600, timeout_unit="us")
STREAMS = {"stream_in": 1, "stream_out": 1}


def spare_bytes_cleared(result, answer):
    assert len(result) == len(words(answer))
    return b"".join(word.to_bytes(4, "little") for word in result)[: len(answer)]


@scene
async def frames_of_the_wrong_length_get_no_result(dut):
    host = await Host.start(dut, stalling=True)
    exchanges = await host.begin("small", **STREAMS)
    await host.write("interrupts", bad_frame=1)
    for frame, _ in exchanges:
        await host.source.send(frame)
    await host.source.send(exchanges[0][0] + b"\xff")  # its last beat filled up, as by a source without TKEEP
    for _, answer in [*exchanges, exchanges[0]]:
        await host.expect(answer)
    assert not dut.irq.value and await host.events() == {"result"}

    (frame, _), (short, _) = exchanges[:2]
    hole = AxiStreamFrame(frame, tkeep=[index != 9 for index in range(len(frame))])
    whole = frame + b"\0"
    bad = [frame[:-1], frame[:-3], frame[:8], frame[:4], whole + b"\0", whole * 2, short + b"\0", hole]
    bad += [b"\2" + frame[1:], b"\0\1" + frame[2:]]  # no such model
    for index, wrong in enumerate(bad):
        await host.source.send(wrong)
        await host.source.send(exchanges[index % len(exchanges)][0])
    for index in range(len(bad)):
        await host.expect(exchanges[index % len(exchanges)][1])
    await host.until(lambda status: not status.busy)
    assert host.sink.empty()
    assert (await host.read("bad_frames"), await host.read("results")) == (len(bad), len(exchanges) + 1 + len(bad))
    assert dut.irq.value and await host.events() == {"result", "bad_frame"}
    await ClockCycles(dut.clk, 2)
    assert not dut.irq.value


@scene
async def registers_alone_do_everything(dut):
    host = await Host.start(dut)
    assert await host.access(BY_NAME["input"].offset, 1) is None  # before a Program
    exchanges = await host.begin("small")
    await host.write("interrupts", output=1)
    for frame, answer in exchanges[:2]:
        assert not dut.irq.value
        await host.push("input", words(frame))
        await RisingEdge(dut.irq)
        assert spare_bytes_cleared(await host.pop(), answer) == answer
        assert await host.events() == {"output", "result"}
        await ClockCycles(dut.clk, 2)

    refused = [(BY_NAME["output"].offset,), (0x800,), (0x810, 1), (BY_NAME["status"].offset, 0)]
    refused += [(BY_NAME["control"].offset, 1, 1), (BY_NAME["memory_base"].offset, 0)]
    for access in refused:
        assert await host.access(*access) is None
        assert await host.events() == {"bad_access"}

    # Words are lost from the tail of one frame and the head of the next, which leaves the length of one.
    frame = words(exchanges[0][0])
    answer = exchanges[0][1]
    for word in frame[:3]:
        await host.write("input", word)
    assert await host.access(BY_NAME["input_last"].offset, 1, 1) is None
    await host.push("input", frame[3:])
    await host.until(lambda status: not status.busy)
    assert await host.events() == {"bad_access", "bad_frame"}

    await host.write("route", stream_in=1)
    await host.source.send(exchanges[0][0])
    assert spare_bytes_cleared(await host.pop(), answer) == answer


@scene
async def a_reset_spoils_the_frames_under_way(dut):
    host = await Host.start(dut)
    (frame, answer), *_ = await host.begin("small", **STREAMS)
    host.sink.pause = True
    await host.source.send(frame)
    await RisingEdge(dut.m_axis_tvalid)
    await host.source.wait()

    async def stop_after_a_beat():
        await RisingEdge(dut.s_axis_tvalid)
        host.source.pause = True

    await ClockCycles(dut.clk, 2)
    cocotb.start_soon(stop_after_a_beat())
    await host.source.send(bytes(4) + frame)  # what is left of it will look like a good one
    await ClockCycles(dut.clk, 10)
    await host.begin("small", **STREAMS)
    host.source.pause = host.sink.pause = False
    cut = await host.sink.recv(compact=False)
    assert (bytes(cut.tdata[:4]), cut.tkeep, cut.tuser) == (answer[:4], [1] * 4 + [0] * 4, [0] * 4 + [1] * 4)
    await host.source.send(frame)
    await host.expect(answer)
    await host.until(lambda status: not status.busy)
    assert host.sink.empty() and (await host.read("bad_frames"), await host.read("results")) == (1, 1)


@scene
async def damaged_programs_are_refused(dut):
    host = await Host.start(dut)
    program = CASES["small"][0]

    def flipped(at):
        return program[:at] + bytes([program[at] ^ 4]) + program[at + 1 :]

    first_beat = 16 + 8 * words(program)[2]
    for damaged, state in (
        (flipped(0)[:64], Status.CORRUPT),
        (flipped(4)[:64], Status.CORRUPT),
        (flipped(9)[:64], Status.CORRUPT),
        (flipped(first_beat)[:64], Status.FOREIGN),
        (flipped(16), Status.CORRUPT),  # a sample's size, which the core's own checksum does not cover
    ):
        assert await host.load(damaged) is state
        assert await host.events() == {"failed"}
    await host.begin("small")
    await host.push("program", words(program)[:1])  # a second one, with no reset
    await host.until(lambda status: status.state == Status.CORRUPT.value)


@scene
async def memory_is_used_within_its_pages(dut):
    host = await Host.start(dut, stalling=True)
    assert await host.access(BY_NAME["memory_base"].offset, BASE + 4) is None
    (frame, answer), *_ = await host.begin("wide", **STREAMS)
    await host.source.send(frame)
    await host.expect(answer)
    assert host.memory.pages == set(range(CASES["wide"][1] // 4096)) > {0}


@scene
async def memory_errors_give_no_result(dut):
    host = await Host.start(dut)
    program, memory_bytes, _ = CASES["small"]
    assert await host.load(program) is Status.BAD_MEMORY and not host.memory.pages  # it was given none
    host.memory.failing = "write"
    assert await host.load(program, memory_bytes) is Status.BAD_MEMORY
    host.memory.failing = "read"
    (frame, _), *_ = await host.begin("wide", **STREAMS)  # the small model reads nothing from the memory
    await host.write("interrupts", failed=1)
    await host.source.send(frame)
    await RisingEdge(dut.irq)
    await ClockCycles(dut.clk, 500)
    assert (await host.read("status")).state == Status.BAD_MEMORY.value and host.sink.empty()

    # A reset in the middle of a burst leaves the bus sound.
    host.memory.failing = None
    await host.reset()
    host.memory.cells.clear()
    for word in words(program):
        await host.push("program", [word])
        if host.memory.cells:
            break
    await host.reset()
    assert len(host.memory.cells) == BLOCK_BEATS if host.on_axi else not dut.m_wb_cyc.value
    (frame, answer), *_ = await host.begin("small", **STREAMS)
    await host.source.send(frame)
    await host.expect(answer)
