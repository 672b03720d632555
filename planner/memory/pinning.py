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

Buffer = tuple[int, Into]  # an engine's number, and one of its buffers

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


class Pins:
    """Without off-chip memory all is pinned. With it, `streaming_share` of a buffer that cannot hold all is left free.

    The kernels that use each weight least are pinned first, since the array would wait longest for those.
    """

    def __init__(self, assigned: Sequence[AssignedOp], engines: Sequence[EngineConfig], streaming_share: float) -> None:
        self.engines = engines
        self.blocks: dict[Block, range] = {}
        self.held: dict[Kernel, dict[Into, Held]] = {}
        self.streaming = Counter[Buffer]()  # the words at the start of each buffer, through which constants stream
        self.partly: dict[Kernel, range] = {}  # the words that are left for some of a kernel's weights
        self._tables: dict[tuple[int, int], Held] = {}
        kernels = [(kernel, owner) for kernel, owner in assigned if isinstance(kernel, Kernel)]
        if engines[0].off_chip:
            self._reserve_for_streaming(kernels, streaming_share)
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

    def _pin(self, block: Block, words: int) -> None:
        owner, kernel, into, constants = block
        config = self.engines[owner.engine]
        buffer = owner.engine, into
        table = owner.engine, id(kernel.lookup)
        if into is Into.LOOKUPS and table in self._tables:  # kernels that hold the very same table share its words
            self.held[kernel][into] = self._tables[table]
            return
        start = self.ends[buffer]
        if config.off_chip:
            depth = buffers(config)[into].depth
            if start + words > depth:
                # Weights that come in several blocks anyway can have some of those pinned.
                if into is Into.WEIGHTS and start < depth and words > self.streaming[buffer]:
                    self.partly[kernel] = range(start, depth)
                    self.ends[buffer] = depth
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
