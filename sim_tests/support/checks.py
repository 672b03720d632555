"""Runs networks on small Designs, and holds them to the numpy model and to tflite-micro."""

import numpy as np

from convloom import samples
from convloom.model import golden
from convloom.model.errors import ConvloomError
from convloom.model.tflite.reader import read_tflite
from convloom.planner.design import Design
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.memory.operations import operations_for
from convloom.planner.memory.plan import MemoryPlan
from convloom.planner.verify import verify
from convloom.planning import plan
from convloom.sim.simulation import simulate, simulate_interleaved
from support.designs import BOARD
from support.networks.micro import run_micro
from support.networks.random_networks import random_network
from support.strategies import scattered

TOLERANCE, WIDE_TOLERANCE = 0.03, 0.05  # of predicted cycles: one engine on chip, and any other Design


def plan_on(hardware, model):
    """For a Design, or for an engine without off-chip memory."""
    design = hardware if isinstance(hardware, Design) else Design(BOARD, (hardware,), 100.0)
    return plan(read_tflite(model, "test"), design=design)


def laid_out(config, lowered):
    """On one engine, whether or not it fits."""
    operations = operations_for((lowered,), [config], Strategy.on_one_engine((lowered,)))
    return MemoryPlan(operations, [config], rolling_threshold=0)


def fitting_network(rng, *configs):
    """A random network within the limits of all these engines."""
    model = random_network(rng)
    try:
        for config in configs:
            plan_on(config, model)
    except ConvloomError as error:
        if "exceeds this Design's limits" not in str(error):
            raise
        return fitting_network(rng, *configs)
    return model


def random_inputs(planned, rng, count=2, number=0):
    return rng.integers(-128, 128, (count, *planned.models[number].graph.inputs[0].shape), np.int8)


def check_interleaved(planned, models, xs, **options):
    """Simulates, and holds every layer to the numpy model, the output to tflite-micro, and cycles to the prediction."""
    verify(planned.compiled.schedule)
    design = planned.design
    results = simulate_interleaved(planned, xs, **options)
    for result, model, x in zip(results, models, xs, strict=True):
        assert not result.mismatches, str(result.mismatches[0])
        if design.scale_bits == 31:
            np.testing.assert_array_equal(result.outputs, run_micro(model, x)[0].reshape(result.outputs.shape))
        if options.get("stall_seed") is None:
            predicted = [result.model.predicted_cycles, planned.compiled.prediction.interval]
            tolerance = WIDE_TOLERANCE if design.memory or len(design.engines) > 1 else TOLERANCE
            np.testing.assert_allclose(predicted, [result.cycles, result.interval], tolerance)
    return results


def check(planned, model, x, **options):
    return check_interleaved(planned, [model], [x], **options)[0]


def check_on(hardware, model, rng, **options):
    planned = plan_on(hardware, model)
    return check(planned, model, random_inputs(planned, rng), **options)


def check_graph(design, graph, rng, inputs=None):
    """Holds every layer that the hardware writes, and each of the model's outputs, to the numpy model."""
    inputs = inputs or samples.random_inputs(graph, 2, int(rng.integers(2**31)))
    planned = plan(graph, design=scattered(design, graph, rng))
    verify(planned.compiled.schedule)
    result = simulate(planned, inputs if len(inputs) > 1 else inputs[0])
    assert not result.mismatches, str(result.mismatches[0])
    values = golden.run(graph, inputs, design.scale_bits)
    for tensor, outputs in zip(graph.outputs, result.all_outputs, strict=True):
        np.testing.assert_array_equal(outputs, values[tensor], strict=True)
    return result
