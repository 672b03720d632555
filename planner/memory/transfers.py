"""Moves parts of maps between a map buffer and off-chip memory."""

from convloom.hw.table import Into
from convloom.planner.ir import Box, DmaTransfer, FeatureMap, Grid, Operation
from convloom.planner.mapping.assignment import Owner
from convloom.planner.mapping.schedule import Node
from convloom.planner.memory.plan import MemoryPlan

_OFF_CHIP = "off-chip memory"


def transfer(
    plan: MemoryPlan, served: Operation, owner: Owner, part: tuple[FeatureMap, Grid, Box], address: int, *, write: bool
) -> Node:
    """Fetches a box of an external map to consecutive words from `address`, or with `write` sends it from there.

    The grid gives the map's pixel for each of the box's rows and columns.
    """
    feature_map, pixels, box = part
    config = plan.engines[owner.engine]
    word_beats = config.port_beats(config.maps)
    home, start, step, _ = feature_map.in_home(plan.m)
    beats = pixels.scaled(plan.off_chip.addresses[home] + start + box.groups.start, step).scaled(0, word_beats)

    run = len(box.groups) * word_beats
    loops = [(len(box.rows), beats.row_step), (len(box.columns), beats.column_step)]
    loops = [(count, stride) for count, stride in loops if count > 1]
    while loops and loops[-1][1] == run:  # runs that touch are one run
        run *= loops.pop()[0]
    outer, inner = [(1, 0), (1, 0), *loops][-2:]
    first_beat = beats.at(box.rows.start, box.columns.start)
    job = DmaTransfer(served.name, Into.MAPS, address, box.words, first_beat, run, outer, inner, write, served.layer)

    near = (owner.engine, Into.MAPS), range(address, address + box.words)
    far = _OFF_CHIP, range(first_beat, job.end)
    if write:
        return Node((job,), owner, reads=(near,), writes=(far,), queues=())
    return Node((job,), owner, reads=(far,), writes=(near,), queues=())
