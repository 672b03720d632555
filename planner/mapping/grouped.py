"""Cuts a grouped convolution into kernels that each read only the words of their own inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd

from convloom.planner.ir import Kernel, cache_on_kernel
from convloom.planner.mapping.assignment import AssignedOp
from convloom.planner.mapping.ranges import chunks
from convloom.planner.mapping.sub_kernel import for_groups


def without_zeros(assigned: Sequence[AssignedOp], m: int) -> list[AssignedOp]:
    """Zeros are left only between the blocks that share a word."""
    cut = []
    for operation, owner in assigned:
        if isinstance(operation, Kernel) and operation.blocks > 1:
            cut += [AssignedOp(kernel, owner) for kernel in _by_blocks(operation, m)]
        else:
            cut.append(AssignedOp(operation, owner))
    return cut


@cache_on_kernel
def _by_blocks(kernel: Kernel, m: int) -> list[Kernel]:
    return list(_kernels(kernel, m))


def _kernels(kernel: Kernel, m: int) -> Iterator[Kernel]:
    (source,) = kernel.sources
    inputs = source.channels // kernel.blocks  # of a block
    outputs = kernel.target.channels // kernel.blocks
    together = m // gcd(m, inputs, outputs)  # the fewest blocks that end with a word on both sides
    if together >= kernel.blocks:
        yield kernel
        return
    input_groups = chunks(range(source.groups(m)), together * inputs // m)
    output_groups = chunks(range(kernel.target.groups(m)), together * outputs // m)
    for its_inputs, its_outputs in zip(input_groups, output_groups, strict=True):
        part = for_groups(kernel, its_outputs, m)
        weights = part.weights[..., its_inputs.start * m : its_inputs.stop * m]
        yield replace(part, sources=(source.part(its_inputs, m),), weights=weights, blocks=1)
