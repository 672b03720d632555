"""What a plan without off-chip memory asks of an engine's buffers."""

from convloom.hw.table import Into
from convloom.planner.lowering.add import MOST_WEIGHTS
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.mapping.sub_kernel import weight_words
from convloom.planner.memory.cascades import handed_maps
from convloom.planner.memory.cutting import MOST_STRIPES
from convloom.planner.memory.plan import MemoryPlan


def requirements(plan: MemoryPlan, engine: int, *, retrained: bool = False) -> Requirements:
    """Of memory and arithmetic. With `retrained`, enough for any weights, biases and scales."""
    kernels = plan.kernels(engine)
    words = plan.pins.ends
    weights = words[engine, Into.WEIGHTS]
    scales = words[engine, Into.SCALES]
    rows = 0
    for cascade in plan.cascades:
        for (_, owner), edges in zip(cascade.members, cascade.edges, strict=True):
            if owner.engine == engine:
                rows += len(edges) - 1
    if retrained:
        # With other scales, each ADD may take a second kernel, and the most weights that an ADD can have.
        spares = {kernel.spare for kernel in kernels if kernel.spare}
        adds = (kernel for kernel in kernels if kernel.spare in spares or kernel.target in spares)
        shape = plan.engines[engine].shape
        weights += len(spares) * MOST_WEIGHTS - sum(weight_words(kernel, shape) for kernel in adds)
        scales += len(spares)
        rows += len(spares) * (2 * MOST_STRIPES if handed_maps(plan.assigned) else 1)
    buffers = Requirements(
        map_words=plan.map_words[engine],
        weight_words=weights,
        scale_words=scales,
        lookup_words=words[engine, Into.LOOKUPS],
        residual_words=words[engine, Into.RESIDUALS],
        rows=rows,
    )
    return buffers | Requirements.of_arithmetic(kernels)
