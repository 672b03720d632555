"""Proofs of the arbiter, whatever its masters ask and however they and the memory stall."""

import pytest
from amaranth import Cat, Mux, Signal

from convloom.hw.io.arbiter import _DEPTH, _SLACK, Arbiter
from convloom.hw.ports import MAX_ENGINES
from support.formal import COUNT_BITS, Proof, moves

PAUSE = 6  # cycles from a command to its first beat


@pytest.mark.parametrize("count", [3, pytest.param(1 + MAX_ENGINES, marks=pytest.mark.heavy)])
def test_no_master_starves(count, tmp_path):
    """For all time: of any `count` cycles in which a command can go, a waiting master gets one."""
    arbiter = Arbiter(count, port_bytes=4)
    proof = Proof(arbiter)
    commands = [master.command for master in arbiter.masters]
    turn = proof.inner("turn")
    chance = Cat(command.ready for command in commands).any()
    proof.require("one master has the turn", sum(turn) == 1)
    for number, command in enumerate(commands):
        proof.assume(proof.steady(command))
        missed = proof.count(chance, ~command.valid | command.ready)
        distance = sum(bit * ((number - holder) % count) for holder, bit in enumerate(turn))
        proof.require("each chance brings its turn nearer", missed + distance < count)

    memory = arbiter.memory
    had_space = []
    queued = memory.command.valid + ~proof.inner("command.empty")
    for name in ("readers", "writers"):
        level = proof.inner(f"{name}.queue.level")
        has_space = proof.inner(f"{name}.has_space")
        arriving = proof.inner(f"{name}.w_en")
        proof.require("no burst is dropped", level + arriving + queued + has_space <= _DEPTH)
        proof.require("has_space follows the level", ~has_space | (level <= _DEPTH - _SLACK))
        had_space.append(proof.past(level < _DEPTH - _SLACK))
    proof.require("only the memory takes chances away", chance | (queued == 2) | ~Cat(had_space).all())
    proof.require("the stream rules", proof.steady(memory.command) & proof.steady(memory.write))
    proof.reach("all others go first", missed == count - 1)
    proof.check(tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize(("count", "depth"), [(2, 12), pytest.param(3, 15, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("write", [0, 1], ids=["read", "write"])
def test_each_beat_is_its_masters_and_keeps_moving(write, count, depth, tmp_path):
    """Bursts of both directions have up to four beats, and their master's number for an address."""
    arbiter = Arbiter(count, port_bytes=4)
    proof = Proof(arbiter)
    m = proof.m
    memory = arbiter.memory
    burst = memory.command.payload
    for number, master in enumerate(arbiter.masters):
        command = master.command
        m.d.comb += [command.payload.address.eq(number), command.payload.limit.eq(proof.free(2))]
        m.d.comb += command.payload.write.eq(proof.free(1))
        proof.assume(proof.steady(command))
    near = [master.write if write else master.read for master in arbiter.masters]
    far = memory.write if write else memory.read

    granted = moves(memory.command) & (burst.write == write)
    asked = proof.count(Mux(granted, burst.limit + 1, 0))
    moved = proof.count(Cat(map(moves, near)).any())
    index = proof.fixed(COUNT_BITS)  # of the one beat that the proof follows, which may be any
    owner = Signal(range(count))
    with m.If(granted & (asked <= index)):
        m.d.sync += owner.eq(burst.address)
    for number, port in enumerate(near):
        proof.require("the right master", ~moves(port) | (moved < asked) & ((moved != index) | (owner == number)))

    if write:
        willing = Cat(far.ready, *(port.valid for port in near))
    else:
        proof.assume(~far.valid | (proof.count(moves(far)) < asked))
        willing = Cat(far.valid, *(port.ready for port in near))
    waiting = willing.all() & (moved < asked) & ~Cat(map(moves, near)).any()
    proof.require("no deadlock", proof.streak(waiting) < PAUSE)
    proof.reach("a second master's beat", moves(near[0]) & (proof.count(moves(near[-1])) > 1))
    proof.check(tmp_path, depth)
