"""Networks that overflow small buffers in each way, and the names of the paths that a schedule takes."""

from functools import reduce
from itertools import combinations

from convloom.hw.table import table_of
from convloom.planner.ir import Kernel, Load, Mode, Store
from convloom.planner.mapping.sub_kernel import SubKernel
from convloom.planner.memory.splitting import split_of
from support.networks.builder import Network
from support.networks.cases import branches, residual

_AXES = ("groups", "rows", "columns", "inputs", "tap rows", "tap columns")


def _block(inner_channels):
    """As in MobileNetV2."""

    def build(net):
        skip = net.depthwise(1).last
        return net.conv(inner_channels, 1).depthwise().conv(net.shape(skip)[-1], 1).add(skip)

    return build


def _widening(*widths):
    """As in BlazeFace: each block adds its input, with channels of zeros, to its result."""

    def build(net):
        for width in widths:
            source = net.last
            result = net.depthwise().conv(width, 1).last
            net.at(source).pad([(0, 0), (0, 0), (0, width - net.shape(source)[-1])]).add(result)
        return net

    return build


def _alike(net):
    return {"scale": net.stored.scales[0], "zero_point": net.stored.zero_points[0]}


def _fire(net):
    """As in SqueezeNet."""
    squeezed = net.conv(4, 1).last
    first = net.conv(16, 1).last
    second = net.conv(32, source=squeezed, **_alike(net)).last
    return net.join([first, second], 3).max_pool(3, 2).conv(2, 1)


def _u_net(net):
    skip = net.conv(16).last
    quantization = _alike(net)
    net.max_pool().conv(5).transposed_conv(16, (2, 2), **quantization)
    return net.join([skip, net.last], 3).conv(2, 1).resize((80, 24))


_CASES = {
    "rows": ((33, 21, 5), lambda net: net.conv(3).depthwise(3, 2).conv(2, 3, 1, "VALID")),
    "long rows": ((2, 611, 5), lambda net: net.conv(3, (2, 3))),
    "many weights": ((3, 3, 40), lambda net: net.conv(70, 1).conv(18)),
    "many weights, large map": ((17, 15, 35), lambda net: net.conv(50, 1).depthwise(1, 4)),
    "many inputs": ((5, 6, 200), lambda net: net.conv(5)),
    "many taps": ((7, 9, 4), lambda net: net.depthwise(1).conv(3, (13, 11), 2).max_pool()),
    "long kernel": ((1, 150, 4), lambda net: net.conv(3, (1, 141), (1, 25))),
    "long dense": ((9, 9, 17), lambda net: net.dense(5).dense(70).dense(1)),
    "dilated": ((36, 20, 4), lambda net: net.depthwise(3, dilation=(15, 8))),
    "interleaved": ((13, 14, 3), lambda net: net.conv(53, 1).depthwise(5, 7).conv(2, 1)),
    "interleaved off chip": ((13, 14, 3), lambda net: net.conv(53, 1).depthwise(3, 3).conv(2, 1)),
    "interleaved pool": ((15, 16, 3), lambda net: net.conv(37).max_pool(3, 1, "SAME")),
    "in place": ((20, 17, 4), lambda net: net.depthwise().conv(3)),
    "fused pool": ((45, 27, 2), lambda net: net.conv(4).max_pool(2, 2, "SAME")),
    "padded average": ((25, 23, 3), lambda net: net.average_pool((3, 4), 1, "SAME")),
    "add off chip": ((23, 25, 3), residual(0.0731, 0.0412, 0.0977)),
    "add half on chip": ((9, 11, 3), residual(0.1, 0.1, 0.2, channels=9)),
    "add half on chip, wide": ((9, 11, 3), residual(0.1, 0.1, 0.2, channels=33)),
    "add of two kernels": ((15, 13, 3), residual(1e-6, 0.5, 0.4)),
    "add of two kernels, shared weights": (
        (2, 15, 3),
        lambda net: residual(1e-6, 0.5, 0.4, channels=37)(net).conv(40).conv(40),
    ),
    "packed input": ((47, 15, 1), lambda net: net.conv(3, 3, (2, 1))),
    "packed input, tall window": ((47, 15, 1), lambda net: net.conv(3, (35, 3), (2, 1))),
    "fused pool, wide input": ((25, 27, 17), lambda net: net.conv(4, 1).max_pool(2, 2, "SAME")),
    "interleaved, many weights": ((13, 14, 3), lambda net: net.conv(150, 1).depthwise().conv(2, 1)),
    "lone pixel in": ((8301,), lambda net: net.dense(2)),
    "lone pixel out": ((3,), lambda net: net.dense(8301)),
    "reshape onto the chip": ((25, 24, 1), lambda net: net.depthwise(1).reshape((10, 15, 4)).conv(3, 1)),
    "reshape off the chip": ((10, 15, 4), lambda net: net.depthwise().reshape((25, 24, 1)).depthwise(1)),
    "reshape off chip": ((27, 25, 3), lambda net: net.depthwise(1).reshape((15, 27, 5)).conv(1, 1)),
    "reshapes back to back": ((4, 6, 5), branches),
    "only a reshape": ((31, 29, 3), lambda net: net.reshape((-1, 3))),
    "cascade": ((44, 10, 1), lambda net: net.conv(19).depthwise(3, 2).conv(17, 1).depthwise().conv(2, 1)),
    "cascade between large maps": ((45, 7, 33), _block(5)),
    "cascade between small maps": ((30, 4, 3), _block(29)),
    "cascade of tables": ((70, 9, 4), lambda net: net.conv(5).activation("TANH").conv(3, 2).activation("LOGISTIC")),
    "cascade with pools": ((67, 14, 2), lambda net: net.conv(3).max_pool().conv(9, 2, 1, "VALID").max_pool(3, 2)),
    "cascade along a row": ((1, 700, 3), lambda net: net.conv(6, (1, 5)).conv(3, (1, 4), (1, 3))),
    "cascade of blocks": ((60, 9, 9), lambda net: _block(40)(_block(35)(net))),
    "cascade with a wider skip": ((56, 9, 11), _widening(20, 37)),
    "cascade with a join": ((48, 8, 3), _fire),
    "long skip": ((40, 12, 2), _u_net),
    "skip with many weights": ((19, 17, 36), lambda net: net.conv(36, 5).add(0)),
    "transposed off chip": ((19, 17, 40), lambda net: net.transposed_conv(20, (4, 3))),
    "grouped off chip": ((27, 12, 64), lambda net: net.conv(64, 3, groups=8).conv(3, 1)),
    "fused pool, many weights": ((25, 27, 40), lambda net: net.conv(20, 5).max_pool(2, 2, "SAME")),
    "few weights, many outputs": ((9, 70, 100), lambda net: net.conv(130, 1)),
    "longer kernel": ((1, 700, 4), lambda net: net.conv(3, (1, 541), (1, 125))),
    "interleaved, small result": ((13, 14, 16), lambda net: net.conv(90, 3).depthwise(5, 7).conv(2, 1)),
    "skip from far back": ((33, 20, 17), lambda net: net.conv(40).conv(30, 5).conv(17, 1).depthwise().add(0)),
    "many layers": ((4, 5, 3), lambda net: reduce(lambda net, _: net.conv(3, 2), range(40), net)),
    "one layer": ((8, 9, 3), lambda net: net.conv(8, 5)),
    "one small layer": ((3, 4, 3), lambda net: net.conv(4, 2)),
    # No sub-kernel of whole tiles, whole windows or whole lines would fit.
    "huge stride": ((3, 600, 5), lambda net: net.depthwise(1).conv(3, (1, 2), (1, 290))),
    "global max pool": ((25, 24, 5), lambda net: net.max_pool((25, 24))),
    "wide max pool": ((31, 26, 2), lambda net: net.max_pool((19, 17), (4, 7), "SAME", "RELU").max_pool()),
    "long max pool": ((1, 601, 1), lambda net: net.max_pool((1, 301), (1, 158), "SAME")),
    "long packed row": ((1, 1501, 1), lambda net: net.conv(2, (1, 3))),
    "awkward reshape": ((3, 35, 37), lambda net: net.depthwise(1).reshape((3, 37, 35)).depthwise(1)),
}
NAMES = list(_CASES)


def network(name, rng):
    shape, build = _CASES[name]
    return build(Network(rng, shape)).to_bytes()


def paths(model):
    """What a compiled model does."""
    schedule = model.schedule
    plan = schedule.plan
    (config,) = model.design.engines
    (pages,) = schedule.pages
    (rows,) = schedule.rows
    far = plan.off_chip.addresses
    operations = [operation for operation, _ in plan.assigned]
    yield from _kernel_paths(plan, far)
    yield from _cascade_paths(plan, far)
    yield from _port_paths(operations, far)
    yield from _pinning_paths(schedule.layout)
    if any(
        getattr(operation, "mode", None) is Mode.MAX and not operation.target.root.tensor for operation in operations
    ):
        yield "max pool in stages"
    if len(pages) == 1:
        yield "one page"
    else:  # an odd number of pages is made even by halving the second
        beats = sum(rows[index].beats(config) for page in pages[1:3] for index in page)
        halved = len(pages) > 2 and beats - table_of(config).move_beats <= config.table.depth // 2
        yield "odd pages" if halved else "even pages"
    if len({operation.name for operation in operations}) > len(schedule.entries[0]):
        yield "more layers than counters"
    if any(0 <= far[a] - far[b] < b.words(config.shape.m) for a, b in combinations(far, 2)):
        yield "memory reused"


def _cascade_paths(plan, far):
    for cascade in plan.cascades:
        if cascade.is_lone:
            continue
        flow = cascade.flow
        first = cascade.members[0].operation
        last = cascade.members[-1].operation
        source = "the input" if isinstance(first, Load) else _sides(first.sources, far)
        yield f"cascade from {source}"
        yield "cascade to the output" if isinstance(last, Store) else f"cascade to {_sides([last.target], far)}"
        rolling = [home for home in flow.inner if cascade.inner_words(home) < home.words(plan.m)]
        if len(rolling) > 1:
            yield "long cascade"
        if any(home.groups(plan.m) > 1 for home in rolling):
            yield "rolling buffer of several groups"
        if rolling and isinstance(last, Kernel) and last.size[0] == 1:
            yield "cascade along one row"
        if any(len(flow.readers(home)) > 1 for home in rolling):
            yield "rolling buffer with several readers"
        if any(len(flow.writers(home)) > 1 for home in rolling):
            yield "rolling buffer with several writers"
        if any(kept.home in far and flow.writers(kept) and flow.readers(kept) for kept in flow.by_map):
            yield "map that is read on its way to the memory"
        if any(kept.view and kept.home in far for kept in flow.by_map):
            yield "cascade with a view in the memory"
        for kernel, _ in cascade.members[1:]:
            if isinstance(kernel, Kernel) and kernel.residual:
                yield f"cascade with a skip from {_sides([kernel.residual.source], far)}"


def _pinning_paths(layout):
    streamed = {(block.kernel.layer, block.into) for block in layout.streamed}
    for block in layout.pinned:
        how = "partly pinned" if (block.kernel.layer, block.into) in streamed else "pinned"
        yield f"{how} {block.into.name.lower()}"


def _kernel_paths(plan, far):
    for cascade in plan.cascades:
        kernel = cascade.members[0].operation
        if not (cascade.is_lone and isinstance(kernel, Kernel)):
            continue
        split = split_of(plan, cascade)
        whole = SubKernel.whole(kernel, plan.m)
        sizes = split.sizes if split else map(len, whole)
        cuts = {axis for axis, span, size in zip(_AXES, whole, sizes, strict=True) if size < len(span)}
        areas = not cuts.isdisjoint(["rows", "columns"])
        yield from cuts
        if "groups" in cuts and areas:
            yield "groups first" if split.groups_first else "areas first"
        if kernel.sources[0].view and not kernel.sources[0].view.shared:
            yield f"interleaved to {_sides([kernel.target], far)}"
        if not any(map(plan.is_external, kernel.maps)) and _overlap(plan, kernel.target.home, kernel.sources[0].home):
            yield "in place"
        if kernel.pooled and areas:
            yield "fused pool"
        if kernel.area and areas and any(kernel.window.padding):
            yield "padded average"
        if len(kernel.sources) > 1:
            yield f"add from {_sides(kernel.sources, far)}"
        if len(kernel.sources) == 3 and cuts:
            yield "add of two kernels"
        if kernel.residual and plan.is_external(kernel.residual.source):
            yield "skip from memory"
        if kernel.scatter and plan.is_external(kernel.target):
            yield "phases to memory"


def _port_paths(operations, far):
    for before, operation in zip([None, *operations], operations, strict=False):
        item = operation.maps[0]
        if isinstance(operation, Load) and operation.looped:
            yield f"reshape from {_sides(before.maps, far)} to {_sides([item], far)}"
        elif isinstance(operation, Load | Store) and not operation.looped and item in far:
            form = "packed" if getattr(operation, "cut", None) else "lone" if item.pixels == 1 else "plain"
            yield f"{form} {operation.name}"


def _overlap(plan, target, source):
    return target is not source and set(plan.tenants[target].span) & set(plan.tenants[source].span)


def _sides(maps, far):
    return " and ".join(sorted({"memory" if item.home in far else "chip" for item in maps}))
