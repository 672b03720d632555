"""The planner's passes, without hardware."""

from dataclasses import replace
from itertools import combinations, pairwise, permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convloom.boards.catalog import BOARDS
from convloom.hw.config import as_one_core
from convloom.hw.table import Kind, table_of
from convloom.model import golden
from convloom.model.arithmetic import multiply_by_quantized
from convloom.model.tflite.reader import read_tflite
from convloom.planner.ir import Kernel, Store
from convloom.planner.lowering.add import MOST_WEIGHTS
from convloom.planner.lowering.lower import lower
from convloom.planner.mapping.assignment import Owner
from convloom.planner.mapping.operands import read_walk, write_walk
from convloom.planner.mapping.schedule import Node
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.memory.allocator import largest_gap
from convloom.planner.memory.nodes import lay_out
from convloom.planner.memory.requirements import requirements
from convloom.planner.scheduler import on_chip_schedule
from convloom.planner.timing.bounds import least_cycles
from convloom.planner.timing.list_scheduler import order
from convloom.planning import plan
from support.blocks import loop_indices, walked
from support.checks import fitting_network, laid_out, plan_on
from support.designs import BOARD, ENGINES, engine
from support.networks.builder import Network
from support.networks.cases import CASES, residual
from support.networks.random_networks import random_network
from support.networks.variants import redraw

CONFIGS = ENGINES | {
    str(shape): engine(*shape, weight_depth=8192) for shape in [(2, 16, 4, 8), (8, 32, 2, 16), (1, 16, 16, 16)]
}
on_every_engine = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@pytest.fixture(scope="module")
def models():
    rng = np.random.default_rng(0)
    drawn = [build(rng) for build in CASES.values()] + [fitting_network(rng, *ENGINES.values()) for _ in range(20)]
    return [*drawn, Network(rng, (11, 13, 5)).max_pool((1, 7), 1, "SAME").conv(8, 1, (3, 1)).to_bytes()]


@pytest.fixture(scope="module")
def compiled(models):
    """Every model on each engine."""
    return {config: [plan_on(config, model).model for model in models] for config in CONFIGS.values()}


def assert_overwrites_only_what_it_has_read(config, rows):
    """A tile's results are written after its reads."""
    table = table_of(config)
    written = np.full(2 * config.maps.depth, np.inf)
    strips = 0
    for row in rows:
        job = row.job
        count = job.counts["group"] * job.counts["strip"]
        address, x, y = (walked(table.read, read_walk(job, row.operands), name) for name in ("address", "x", "y"))
        inside = (x >= 0) & (x < job.x.source) & (y >= 0) & (y < job.y.source)
        targets = walked(table.drain, write_walk(job, row.operands), "address")
        tile, pixel = np.divmod(np.arange(len(targets)), len(targets) // job.tiles)
        reads = strips + (np.arange(len(address)) + 0.5) * count / len(address)
        writes = strips + (tile + 1) * count / job.tiles
        index = loop_indices(table.drain, job.drain)
        at_end = [index[loop] == job.counts[loop] - 1 for loop in ("tile", "strip")]
        kept = (job.past[0] * at_end[0] | job.past[1] * at_end[1]) >> pixel & 1 == 0
        np.minimum.at(written, targets[kept], writes[kept])
        assert (written[address[inside]] > reads[inside]).all()
        strips += count


@on_every_engine
def test_placement_keeps_live_maps_apart(config, compiled):
    in_place = 0
    for model in compiled[config]:
        planned = laid_out(config, model.lowered)
        layout = lay_out(planned)
        (rows,) = on_chip_schedule((model.lowered,), layout, (config,)).rows
        lives = {}
        for time, operation in enumerate(row.operation for row in rows):
            ends_later = isinstance(operation, Store) and operation.looped  # such a pair runs at once
            for feature_map in reversed(operation.maps):
                lives.setdefault(feature_map.home, []).append(time + ends_later)
        spans = {space.feature_map: space.words for space in layout.spaces}
        assert all(words.start >= 0 and words.stop <= planned.map_words[0] for words in spans.values())
        for old, new in combinations(lives, 2):
            if lives[new][0] <= lives[old][-1] and set(spans[old]) & set(spans[new]):
                kernel = rows[lives[old][-1]].operation
                assert (kernel.sources, kernel.target) == ((old,), new)
                assert_overwrites_only_what_it_has_read(config, [row for row in rows if row.operation is kernel])
                in_place += 1
    assert in_place


def test_pieces_get_the_largest_gap_between_maps_that_may_overlap(rng):
    """A result that overwrites its source may lie wholly within it."""
    for spans in np.sort(rng.integers(0, 40, (200, 3, 2))).tolist():
        taken, free = [range(start, stop + 1) for start, stop in spans], np.ones(40, int)
        free[np.concatenate(taken)] = 0
        gap = largest_gap(taken, range(len(free)))
        assert free[list(gap)].all() and len(gap) == max(map(len, "".join(map(str, free)).split("0")))


@pytest.mark.parametrize("both", [False, True])
def test_a_signal_cannot_overtake_another(both, rng):
    """They are only counted. A LOAD and a COMPUTE that share nothing run side by side, unless both must signal."""
    config = ENGINES["1,4,1,1"]
    layout = plan_on(config, Network(rng, (2, 2, 4)).conv(4).to_bytes()).model.schedule.layout
    load, compute = (task.jobs for task in layout.nodes[:2])
    places = (("maps", range(4)),), (("maps", range(4, 8)),)
    tasks = [Node(load, Owner(0, 0, 0), (), places[0], (0,)), Node(compute, Owner(0, 0, 0), (), places[1], (0,))]
    tasks += [Node(compute, Owner(1, 0, 0), reads, (), ()) for reads in places[: 1 + both]]
    (first, second), waiting = order(replace(layout, nodes=tasks), as_one_core([config] * 2), None)
    assert [row.after for row in waiting] == [{0: 1}, {0: 2}][: 1 + both]
    assert (first.kind, second.signal, Kind.LOAD in second.beside) == (Kind.LOAD, both, not both)


@on_every_engine
def test_the_bound_is_never_above_the_prediction(config, compiled):
    for model in compiled[config]:
        assert least_cycles(model.schedule.models, [config.shape]).sum() <= model.predicted_cycles


@pytest.mark.parametrize("config", ENGINES.values(), ids=ENGINES)
def test_the_cases_reach_every_path(config, compiled):
    rows = [row for model in compiled[config][: len(CASES)] for row in model.schedule.rows[0]]
    jobs = [row.job for row in rows if isinstance(row.job, Tiled)]
    feeds = {"strip" if job.feed.keep else "pixel" if "x0" in job.feed.counts else "window" for job in jobs}
    assert feeds == {"strip", "pixel", "window"}
    assert {job.transposed for job in jobs} == {False, True}
    assert {job.height for job in jobs} == {1, 2}
    assert {len(job.kernel.sources) for job in jobs} == {1, 2, 3}
    assert any(job.kernel.pooled for job in jobs) == (config.shape.x % 2 == 0)
    assert any(a.kind is Kind.LOAD and b.kind is Kind.COMPUTE and Kind.LOAD in b.beside for a, b in pairwise(rows))


def kernels_of(net, scale_bits):
    graph = read_tflite(net.to_bytes(), "test")
    operations = lower(graph, scale_bits).operations
    return graph.layers[-1], [
        item for item in operations if isinstance(item, Kernel) and item.name == graph.layers[-1].name
    ]


def finish(kernel, sums):
    assert -(2 ** (kernel.sum_bits - 1)) <= sums.min() and sums.max() < 2 ** (kernel.sum_bits - 1)
    scales = kernel.scales
    return (multiply_by_quantized(sums + scales.bias, scales.m, scales.e) + kernel.zero_point).clip(*kernel.clamp)


@pytest.mark.parametrize("scale_bits", [31, 8])
def test_add_is_exact_on_every_pair(scale_bits, rng):
    scales = [(0.1, 0.3, 0.2), (0.3, 0.1, 0.2), (0.1, 0.1, 0.2), (0.25, 0.5, 1), (1e-6, 0.5, 0.4), (0.5, 1e-12, 0.001)]
    pair, lengths = [axis.ravel() for axis in np.mgrid[-128:128, -128:128]], set()
    for first, second, output in [*scales, *2 ** rng.uniform(-7, -1, (20, 3))]:
        zeros = rng.choice([-128, 127, 0, 31], 3)
        net = Network(rng, (1, 1, 1), scale=first, zero_point=zeros[0])
        net.conv(1, 1, scale=second, zero_point=zeros[1]).add(0, scale=output, zero_point=zeros[2])
        layer, kernels = kernels_of(net, scale_bits)
        inputs = dict(zip(layer.inputs, pair, strict=True))
        values = {item: inputs.get(item.tensor) for kernel in kernels for item in kernel.sources}
        for kernel in kernels:
            weights = kernel.whole_weights.ravel()
            sums = sum(values[item] * weight for item, weight in zip(kernel.sources, weights, strict=False))
            values[kernel.target] = finish(kernel, sums)
        expected = golden.run_layer(layer, [axis.astype(np.int8).reshape(1, -1) for axis in pair], scale_bits)
        assert_array_equal(values[kernels[-1].target], expected.ravel())
        assert sum(kernel.weights.size for kernel in kernels) <= MOST_WEIGHTS
        lengths.add(len(kernels))
    assert lengths == {1, 2}


@pytest.mark.parametrize("scale_bits", [31, 8])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 3), (2, 5), (7, 7), (8, 8), (25, 5)], ids=str)
def test_average_is_exact_on_every_sum(size, scale_bits, rng):
    layer, kernels = kernels_of(Network(rng, (26, 9, 1)).average_pool(size, (3, 2), "SAME"), scale_bits)
    (top, left), covered = layer.window.padding, np.zeros(layer.output.shape[:2], int)
    real = np.pad(np.ones((26, 9), int), ((top, size[0]), (left, size[1])))
    counts = np.lib.stride_tricks.sliding_window_view(real, size)[::3, ::2].sum(axis=(2, 3))
    for kernel in kernels:
        area = np.ix_(*kernel.area or map(range, kernel.size))
        covered[area] += 1
        (count,) = np.unique(counts[area])
        sums = np.arange(-128 * count, 127 * count + 1)
        assert_array_equal(
            finish(kernel, sums * kernel.weights.sum()), np.sign(sums) * ((abs(sums) + count // 2) // count)
        )
    assert (covered == 1).all()


@pytest.mark.quick_cases(one_in=3)
@pytest.mark.parametrize("board", {(board.budget.chip, board.sdram): name for name, board in BOARDS.items()}.values())
def test_the_search_stays_within_the_chip(board, rng):
    chip = BOARDS[board].budget.chip
    for _ in range(3):
        used = plan(read_tflite(random_network(rng), "test"), board=board).resources
        assert used.luts <= chip.luts and used.multipliers <= chip.multipliers and used.block_rams <= chip.block_rams


@pytest.mark.quick_cases(one_in=3)
@pytest.mark.parametrize("name", ["fused pool", "long dense", "reshapes", "padded average"])
def test_a_design_does_not_depend_on_values(name, rng):
    model = CASES[name](rng)
    first, second = (plan(read_tflite(item, "test"), board=BOARD) for item in (model, redraw(model, rng)))
    assert first.design == second.design


@pytest.mark.parametrize("config", ENGINES.values(), ids=ENGINES)
def test_an_add_reserves_room_for_any_scales(config, rng):
    """Scales decide whether an ADD is one kernel or two, and how many steps each takes."""
    scales = [(0.0731, 0.0412, 0.0977), (0.1, 0.3, 0.2), (0.5, 2**-20 * 1.1, 1), (0.5, 0.5, 1)]
    models = [residual(*three)(Network(rng, (6, 7, 3))).to_bytes() for three in scales]
    layouts = [laid_out(config, plan_on(config, model).model.lowered) for model in models]
    for first, second in permutations(layouts, 2):
        reserved = requirements(first, 0, retrained=True)
        assert reserved | requirements(second, 0) == reserved
