"""Where weights, scales and tables lie in their buffers: pinned there by the Program, or streamed through them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from convloom.hw.config import EngineConfig
from convloom.hw.table import LOOKUP_WORDS, Into, buffers
from convloom.planner.ir import DmaTransfer, Kernel
from convloom.planner.mapping.assignment import AssignedOp, Owner
from convloom.planner.mapping.schedule import Node, Place
from convloom.planner.mapping.tiles import scale_chunks, scale_words, weight_words
from convloom.planner.memory.pinning import Pins
from convloom.planner.memory.sub_kernels import SubKernel


class Held(NamedTuple):
    """The constants of a sub-kernel."""

    starts: dict[Into, int]
    places: Sequence[Place] = ()  # of those that must be fetched first
    fetches: Sequence[Node] = ()  # of those that are not there yet


class Constants(Protocol):
    def hold(self, kernel: Kernel, part: SubKernel, owner: Owner) -> Held:
        """It is called for the sub-kernels in their order."""


class PinnedConstants:
    """All of them, one after the other. `words` are what each engine's take of each buffer."""

    def __init__(self, assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig]) -> None:
        self.words = [Counter[Into]() for _ in engines]
        self._starts: dict[Kernel, dict[Into, int]] = {}
        self._table_starts: list[dict[int, int]] = [{} for _ in engines]
        for operation, owner in assigned:
            if isinstance(operation, Kernel):
                self._pin(operation, owner.engine, engines[owner.engine])

    def _pin(self, kernel: Kernel, engine: int, config: EngineConfig) -> None:
        used = self.words[engine]
        words = {Into.WEIGHTS: weight_words(kernel, config.shape), Into.SCALES: scale_words(kernel, config.shape)}
        if kernel.residual:
            words[Into.RESIDUALS] = LOOKUP_WORDS
        self._starts[kernel] = {into: used[into] for into in words}
        used.update(words)
        if kernel.lookup is not None:  # kernels that hold the very same table share its words
            tables = self._table_starts[engine]
            self._starts[kernel][Into.LOOKUPS] = tables.setdefault(id(kernel.lookup), used[Into.LOOKUPS])
            used[Into.LOOKUPS] = LOOKUP_WORDS * len(tables)

    def hold(self, kernel: Kernel, part: SubKernel, owner: Owner) -> Held:
        return Held(self._starts[kernel])


@dataclass(frozen=True)
class Block:
    """Constants in memory: these ranges of a kernel's groups, and for weights of its inputs and taps."""

    owner: Owner
    kernel: Kernel
    into: Into
    ranges: tuple[range, ...]


class StreamedConstants:
    """Each buffer is filled round and round, and a block is fetched unless it is still there, or is pinned.

    `blocks` has the addresses of the streamed ones in off-chip memory, in beats, from `start` to `end`.
    `pinned` has the others' words of their buffers.
    """

    def __init__(self, engines: Sequence[EngineConfig], pins: Pins, start: int) -> None:
        self.engines = engines
        self.pins = pins
        self.start = start
        self.end = start
        self.blocks: dict[Block, int] = {}
        self.pinned: dict[Block, range] = {}
        self._present = defaultdict[tuple[int, Into], dict[Block, range]](dict)  # the oldest first
        self._pinned_words = Counter[tuple[int, Into]]()
        self._allowances = dict(pins.weights)  # of the layers that have not come yet
        self._allowed_words = Counter[int]()  # of each engine's weights, by the layers that have

    def hold(self, kernel: Kernel, part: SubKernel, owner: Owner) -> Held:
        shape = self.engines[owner.engine].shape
        weights = part.weights(kernel)
        sizes = {Block(owner, kernel, Into.WEIGHTS, weights): weight_words(kernel, shape, map(len, weights))}
        if len(kernel.scales.m) > 1:
            sizes[Block(owner, kernel, Into.SCALES, (part.groups,))] = len(part.groups) * scale_chunks(kernel, shape)
        else:
            sizes[Block(owner, kernel, Into.SCALES, (range(1),))] = 1
        if kernel.lookup is not None:
            sizes[Block(owner, kernel, Into.LOOKUPS, (range(1),))] = LOOKUP_WORDS

        starts = {}
        places = []
        fetches = []
        for block, size in sizes.items():
            if self._is_pinned(block, size):
                starts[block.into] = self.pinned[block].start
                continue
            buffer = owner.engine, block.into
            if block not in self._present[buffer]:
                fetches.append(self._fetch(block, size))
            words = self._present[buffer][block]
            starts[block.into] = words.start
            places.append((buffer, words))
        return Held(starts, places, fetches)

    def _streaming_words(self, block: Block) -> int:
        streaming = self.pins.streaming[block.owner.engine]
        words = {Into.WEIGHTS: streaming.weights, Into.SCALES: streaming.scales}
        return words.get(block.into, self.engines[block.owner.engine].lookup_depth)

    def _is_pinned(self, block: Block, size: int) -> bool:
        """A block is pinned when it first comes, if it may be. What a layer leaves unused goes to those after it."""
        if block in self.pinned or block in self.blocks:
            return block in self.pinned
        owner = block.owner
        self._allowed_words[owner.engine] += self._allowances.pop((owner, block.kernel.layer), 0)
        buffer = owner.engine, block.into
        start = self._streaming_words(block)
        allowed = buffers(self.engines[owner.engine])[block.into].depth - start
        if block.into is Into.WEIGHTS:
            allowed = self._allowed_words[owner.engine]
        if block.into is Into.LOOKUPS or self._pinned_words[buffer] + size > allowed:
            return False
        start += self._pinned_words[buffer]
        self.pinned[block] = range(start, start + size)
        self._pinned_words[buffer] += size
        return True

    def _fetch(self, block: Block, size: int) -> Node:
        owner = block.owner
        buffer = owner.engine, block.into
        tiling = buffers(self.engines[owner.engine])[block.into]
        present = self._present[buffer]
        start = next(reversed(present.values()), range(0)).stop
        if start + size > self._streaming_words(block):
            start = 0
        words = range(start, start + size)
        self._present[buffer] = {
            old: its for old, its in present.items() if its.stop <= start or its.start >= words.stop
        }
        self._present[buffer][block] = words

        beats = size * self.engines[owner.engine].port_beats(tiling)
        if block not in self.blocks:
            self.blocks[block] = self.end
            self.end += beats
        kernel = block.kernel
        transfer = DmaTransfer(kernel.name, block.into, start, size, self.blocks[block], beats, layer=kernel.layer)
        return Node((transfer,), owner, reads=(), writes=((buffer, words),), queues=())
