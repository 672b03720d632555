"""Streams the weights, scales and tables that are not pinned through their buffers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from convloom.hw.table import Into, buffers
from convloom.planner.ir import DmaTransfer, Kernel
from convloom.planner.mapping.assignment import AssignedOp, Owner
from convloom.planner.mapping.operands import Held
from convloom.planner.mapping.ranges import chunks
from convloom.planner.mapping.schedule import Block, Layout, Node, Place
from convloom.planner.mapping.sub_kernel import SubKernel
from convloom.planner.memory.pinning import Buffer, Pins, needed_blocks, whole_blocks

_PIECE_BEATS = 2048  # a block comes in pieces, so that a fetch far ahead holds up no map or page of the table for long


class ConstantStream:
    """Each buffer is filled round and round, and a block is fetched unless it is still there.

    The streamed blocks lie in off-chip memory from the beat `start` to `end`.
    """

    def __init__(self, layout: Layout, pins: Pins, start: int) -> None:
        self.layout = layout
        self.pins = pins
        self.end = start
        self._present = defaultdict[Buffer, dict[Block, range]](dict)
        self._next_words = Counter[Buffer]()  # where the next block goes, if it fits there
        self._seen_words = Counter[Kernel]()  # of the kernels that are partly pinned
        self._pinned_words = Counter[Kernel]()
        layout.pinned |= pins.blocks

    def keep_together(self, run: Sequence[AssignedOp]) -> None:
        """Call it before a cascade. Going round may lose up to a block, so one that needs those words starts afresh."""
        for buffer, sizes in self.pins.streamed_blocks(run).items():
            if sum(sizes) + max(sizes) > self.pins.streaming[buffer]:
                self._next_words[buffer] = 0

    def hold(self, kernel: Kernel, part: SubKernel, owner: Owner) -> tuple[dict[Into, Held], list[Place]]:
        """Adds a sub-kernel's fetches. Returns where its constants are, and the places of the streamed ones."""
        shape = self.pins.engines[owner.engine].shape
        held = self.pins.held[kernel]
        places: list[Place] = []
        if len(held) == len(whole_blocks(kernel, shape)):
            return held, places
        held = dict(held)
        for into, constants, size in needed_blocks(kernel, part, shape):
            if into in held:
                continue
            block = Block(owner, kernel, into, constants)
            if into is Into.WEIGHTS and kernel in self.pins.partly:
                self._pin_its_share(block, size)
            if block in self.layout.pinned:
                held[into] = Held(self.layout.pinned[block].start, constants)
                continue
            buffer = owner.engine, into
            if block not in self._present[buffer]:
                self._fetch(block, size)
            words = self._present[buffer][block]
            held[into] = Held(words.start, constants)
            places.append((buffer, words))
        return held, places

    def _pin_its_share(self, block: Block, size: int) -> None:
        """Pinned blocks are spread among a kernel's others, so that the memory can work while they are in use."""
        if block in self.layout.pinned or block in self.layout.streamed:
            return
        kernel = block.kernel
        allowed = self.pins.partly[kernel]
        _, total = whole_blocks(kernel, self.pins.engines[block.owner.engine].shape)[Into.WEIGHTS]
        self._seen_words[kernel] += size
        used = self._pinned_words[kernel]
        is_due = (used + size / 2) / len(allowed) <= self._seen_words[kernel] / total
        if is_due and used + size <= len(allowed):
            self.layout.pinned[block] = allowed[used : used + size]
            self._pinned_words[kernel] += size

    def _fetch(self, block: Block, size: int) -> None:
        owner, kernel, into, _ = block
        buffer = owner.engine, into
        present = self._present[buffer]
        start = self._next_words[buffer]
        if start + size > self.pins.streaming[buffer]:
            start = 0
        words = range(start, start + size)
        self._next_words[buffer] = words.stop
        self._present[buffer] = {
            old: its for old, its in present.items() if its.stop <= start or its.start >= words.stop
        }
        self._present[buffer][block] = words

        config = self.pins.engines[owner.engine]
        word_beats = config.port_beats(buffers(config)[into])
        if block not in self.layout.streamed:
            self.layout.streamed[block] = self.end
            self.end += size * word_beats
        for piece in chunks(words, max(1, _PIECE_BEATS // word_beats)):
            first_beat = self.layout.streamed[block] + (piece.start - start) * word_beats
            beats = len(piece) * word_beats
            transfer = DmaTransfer(kernel.name, into, piece.start, len(piece), first_beat, beats, layer=kernel.layer)
            transfer = replace(transfer, continues=piece.start > start)
            self.layout.nodes.append(Node((transfer,), owner, reads=(), writes=((buffer, piece),), queues=(buffer,)))
