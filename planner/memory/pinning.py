"""Chooses which constants the Program puts on chip to stay. The others are streamed from off-chip memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import ceil, prod

from convloom.hw.config import EngineConfig, Shape
from convloom.hw.table import LOOKUP_WORDS, Into, buffers
from convloom.planner.ir import Kernel, cache_on_kernel
from convloom.planner.mapping.assignment import AssignedOp, Owner
from convloom.planner.mapping.operands import Held
from convloom.planner.mapping.schedule import Block
from convloom.planner.mapping.sub_kernel import Constants, SubKernel, scale_words, weight_words
from convloom.planner.memory.stripes import whole_stripe
from convloom.planner.target.sdram import MemoryTiming

Buffer = tuple[int, Into]  # an engine's number, and one of its buffers

_BLOCKS_IN_BUFFER = 16
_LEAST_SCALE_SHARE = 1 / 4  # of the scale buffer, that is left for streaming


def needed_blocks(kernel: Kernel, part: SubKernel, shape: Shape) -> Iterator[tuple[Into, Constants, int]]:
    """Each buffer in which a sub-kernel has constants, those constants, and their words."""
    weights = part.weights(kernel)
    scales = part.scales(kernel)
    yield Into.WEIGHTS, weights, weight_words(kernel, shape, weights)
    yield Into.SCALES, scales, scale_words(kernel, shape, scales.groups)
    if kernel.lookup is not None:
        yield Into.LOOKUPS, Constants(range(1)), LOOKUP_WORDS
    if kernel.residual:
        yield Into.RESIDUALS, Constants(range(1)), LOOKUP_WORDS


@cache_on_kernel
def whole_blocks(kernel: Kernel, shape: Shape) -> dict[Into, tuple[Constants, int]]:
    blocks = needed_blocks(kernel, SubKernel.whole(kernel, shape.m), shape)
    return {into: (constants, words) for into, constants, words in blocks}


def _weight_words(kernel: Kernel, config: EngineConfig) -> int:
    _, words = whole_blocks(kernel, config.shape)[Into.WEIGHTS]
    return words


def block_words(kernel: Kernel, config: EngineConfig) -> int:
    """Of its weights, that are streamed or pinned as one. Small blocks make space sooner, so the memory works on."""
    constants, words = whole_blocks(kernel, config.shape)[Into.WEIGHTS]
    group_words = ceil(words / len(constants.groups))
    return min(words, group_words * max(1, config.weights.depth // _BLOCKS_IN_BUFFER // group_words))


def _late_words(
    kernels: Sequence[tuple[Kernel, Owner]], config: EngineConfig, streaming: int, memory: MemoryTiming
) -> dict[Kernel, int]:
    """Of each kernel's weights, that would come too late if all went through that many `streaming` words."""
    words_per_cycle = memory.bytes_per_cycle / (config.port_beats(config.weights) * config.port_bytes)
    late = {}
    at_hand = 0.0
    for kernel, owner in kernels:
        cycles = whole_stripe(AssignedOp(kernel, owner), config.shape.m).tiled(config).cycles
        at_hand += cycles * words_per_cycle - _weight_words(kernel, config)
        late[kernel] = max(0, ceil(-at_hand))
        at_hand = min(max(0, at_hand), streaming - block_words(kernel, config))
    return late


class Pins:
    """Without off-chip memory all is pinned. With it, `streaming_share` of a buffer that cannot hold all is left free.

    The weights that the `memory` would bring too late are pinned first, and then those that are used least.
    """

    def __init__(
        self,
        assigned: Sequence[AssignedOp],
        engines: Sequence[EngineConfig],
        streaming_share: float,
        memory: MemoryTiming | None,
    ) -> None:
        self.engines = engines
        self.blocks: dict[Block, range] = {}
        self.held: dict[Kernel, dict[Into, Held]] = {}
        self.streaming = Counter[Buffer]()  # the words at the start of each buffer, through which constants stream
        self.partly: dict[Kernel, range] = {}  # the words that are left for some of a kernel's weights
        self._tables: dict[tuple[int, int], Held] = {}
        kernels = [(kernel, owner) for kernel, owner in assigned if isinstance(kernel, Kernel)]
        self._allowed: dict[Kernel, int] = {}  # the words to pin, of those whose weights do not all fit
        if memory and engines[0].off_chip:
            self._reserve_for_streaming(kernels, streaming_share)
            for engine in range(len(engines)):
                if self.streaming[engine, Into.WEIGHTS]:
                    self._share_out([pair for pair in kernels if pair[1].engine == engine], engine, memory)
            kernels.sort(key=lambda pair: prod(pair[0].size))
        self.ends = self.streaming.copy()  # of the words that are taken
        for kernel, owner in kernels:
            self.held[kernel] = {}
            for into, (constants, words) in whole_blocks(kernel, engines[owner.engine].shape).items():
                self._pin(Block(owner, kernel, into, constants), words)

    def _reserve_for_streaming(self, kernels: Sequence[tuple[Kernel, Owner]], share: float) -> None:
        totals = Counter[Buffer]()
        for kernel, owner in kernels:
            for into, (_, words) in whole_blocks(kernel, self.engines[owner.engine].shape).items():
                totals[owner.engine, into] += words
        shares = {Into.WEIGHTS: share, Into.SCALES: max(share, _LEAST_SCALE_SHARE)}
        for (engine, into), words in totals.items():
            depth = buffers(self.engines[engine])[into].depth
            if into not in shares:  # only the DMA fills tables
                self.streaming[engine, into] = depth
            elif words > depth:
                self.streaming[engine, into] = ceil(shares[into] * depth)

    def _share_out(self, kernels: Sequence[tuple[Kernel, Owner]], engine: int, memory: MemoryTiming) -> None:
        """Divides the words of a weight buffer that are not for streaming."""
        config = self.engines[engine]
        streaming = self.streaming[engine, Into.WEIGHTS]
        totals = {kernel: _weight_words(kernel, config) for kernel, _ in kernels}
        self._allowed |= dict.fromkeys(totals, 0)
        free = config.weights.depth - streaming
        if not free:
            return
        for wanted in (_late_words(kernels, config, streaming, memory), totals):
            for kernel in sorted(totals, key=lambda kernel: prod(kernel.size)):
                block = block_words(kernel, config)
                available = free + self._allowed[kernel]
                words = min(block * ceil(wanted[kernel] / block), totals[kernel])
                if words > available:
                    words = available // block * block
                self._allowed[kernel] = words
                free = available - words

    def _pin(self, block: Block, words: int) -> None:
        owner, kernel, into, constants = block
        config = self.engines[owner.engine]
        buffer = owner.engine, into
        table = owner.engine, id(kernel.lookup)
        if into is Into.LOOKUPS and table in self._tables:  # kernels that hold the very same table share its words
            self.held[kernel][into] = self._tables[table]
            return
        start = self.ends[buffer]
        allowed = self._allowed.get(kernel, words) if into is Into.WEIGHTS else words
        if allowed < words:
            if allowed:
                self.partly[kernel] = range(start, start + allowed)
                self.ends[buffer] += allowed
            return
        if config.off_chip and start + words > buffers(config)[into].depth:
            return
        self.ends[buffer] += words
        self.blocks[block] = range(start, start + words)
        self.held[kernel][into] = Held(start, constants)
        if into is Into.LOOKUPS:
            self._tables[table] = self.held[kernel][into]

    def streamed_words(self, kernel: Kernel, engine: int) -> dict[Into, int]:
        """Of each buffer in which its constants are not all pinned."""
        blocks = whole_blocks(kernel, self.engines[engine].shape)
        return {into: words for into, (_, words) in blocks.items() if into not in self.held[kernel]}

    def streamed_blocks(self, run: Sequence[AssignedOp]) -> dict[Buffer, list[int]]:
        """The words of each block that these operations stream through each buffer."""
        blocks = defaultdict[Buffer, list[int]](list)
        for kernel, owner in run:
            if isinstance(kernel, Kernel):
                for into, words in self.streamed_words(kernel, owner.engine).items():
                    blocks[owner.engine, into].append(words)
        return blocks

    def can_hold_together(self, run: Sequence[AssignedOp]) -> bool:
        return all(sum(sizes) <= self.streaming[buffer] for buffer, sizes in self.streamed_blocks(run).items())
