"""What a plan says of each layer, each model and each engine."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from convloom.hw.table import Kind
from convloom.planner.design import Design
from convloom.planner.ir import LayerId
from convloom.planner.limit import limit_of
from convloom.planner.mapping.assignment import KernelGroup
from convloom.planner.mapping.schedule import Schedule
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.pipeline import Compiled
from convloom.planner.target.budget import Budget
from convloom.planner.timing.bounds import operations_of, traffic_of
from convloom.planner.timing.model import Prediction
from convloom.summary import Summary
from convloom.traffic import Crossing, bytes_by_kind, crossings_of

Counters = Mapping[str, Sequence[Sequence[int]]]  # by column, engine and entry


def layer_table(schedule: Schedule, prediction: Prediction, model: int, counters: Counters) -> list[Summary]:
    """A line for each layer, in the model's order. A layer's cycles leave out the waits for other engines.

    Once an engine's counters run out, its remaining layers share the last one, and have None for their own counts.
    """
    lowered = schedule.models[model]
    lines = _timed_layers(schedule, prediction, model, counters)
    busy = _busy_cycles(schedule, prediction, model)
    crossings = defaultdict[LayerId, list[Crossing]](list)
    for crossing in crossings_of(schedule, model):
        crossings[crossing.layer].append(crossing)
    # A fused layer goes by the first that is in it.
    kernels = {group[0].layer[0]: group for group in lowered.layers}
    position = {operation.layer[0]: index for index, operation in enumerate(lowered.operations)}
    for layer, line in lines.items():
        if layer[0] in kernels:
            line |= _work(kernels[layer[0]])
        ((busiest_part, cycles),) = busy[layer].most_common(1)
        is_mostly_busy = 2 * cycles >= line["predicted_cycles"]
        line["limit"] = busiest_part if is_mostly_busy else "start-up"
        line["traffic"] = bytes_by_kind(crossings[layer])
    return [lines[layer] for layer in sorted(lines, key=lambda layer: position[layer[0]])]


def _work(kernels: KernelGroup) -> Summary:
    """A layer's arithmetic, and its computation-to-communication ratio (CTC) in operations a byte."""
    operations = operations_of(kernels)
    macs = sum(kernel.model_macs for kernel in kernels)
    return {"macs": macs, "operations": operations, "ctc": operations / traffic_of(kernels)}


def _timed_layers(schedule: Schedule, prediction: Prediction, model: int, counters: Counters) -> dict[LayerId, Summary]:
    """Each layer's line of the table, with its predicted cycles and its counts."""
    lines: dict[LayerId, Summary] = {}
    for engine, rows in enumerate(schedule.rows):
        entries = {entry: number for number, entry in enumerate(schedule.entries[engine])}
        for run in schedule.runs[engine]:
            first_row = rows[run.start]
            if first_row.owner.model != model:
                continue
            operation = first_row.operation
            if operation.layer not in lines:
                lines[operation.layer] = _blank_line(operation.name, engine, counters)
            line = lines[operation.layer]
            spans = (prediction.spans.get((engine, index)) for index in run)
            line["predicted_cycles"] += sum(span.cycles for span in spans if span)
            for column, counts in counters.items():
                if run in entries and line[column] is not None:
                    line[column] += counts[engine][entries[run]]
                else:
                    line[column] = None
    return lines


def _blank_line(name: str, engine: int, counters: Counters) -> Summary:
    line = {"name": name, "engine": engine, "macs": 0, "operations": 0, "ctc": None, "predicted_cycles": 0}
    return line | dict.fromkeys(counters, 0)


def _busy_cycles(schedule: Schedule, prediction: Prediction, model: int) -> dict[LayerId, Counter[str]]:
    """For each layer, how long each part of the hardware works on it."""
    busy = defaultdict[LayerId, Counter[str]](Counter)
    for engine, rows in enumerate(schedule.rows):
        for index, row in enumerate(rows):
            span = prediction.spans.get((engine, index))
            if row.owner.model != model or span is None:
                continue
            parts = busy[row.operation.layer]
            if span.busy:
                parts.update(span.busy)
            elif isinstance(row.job, Tiled):
                parts.update(row.job.bounds)
            else:
                part = "memory" if row.kind is Kind.MOVE else "port"
                parts[part] += span.end - span.start
    return busy


def traffic_and_limit(compiled: Compiled, model: int, budget: Budget) -> Summary:
    """The bytes that one inference moves to and from off-chip memory, and how near it comes to the model's limit."""
    schedule = compiled.schedule
    limit = limit_of(schedule.models[model].graph, compiled.design, budget)
    return {
        "traffic": bytes_by_kind(crossings_of(schedule, model)),
        "limit": {
            "cycles": limit.cycles,
            "set_by": limit.set_by,
            "share": limit.cycles / compiled.prediction.latencies[model],
            "product_cycles": limit.product_cycles,
            "macs_per_cycle": limit.macs_per_cycle,
            "weight_cycles": limit.weight_cycles,
            "streamed_bytes": limit.streamed_bytes,
            "bytes_per_cycle": limit.bytes_per_cycle,
        },
    }


def engine_table(design: Design, layers: Sequence[Summary], interval: int) -> Summary:
    """A line for each engine, and two measures of how well the layers are shared out.

    `ctc_interval` is the most that the layers of one engine differ in CTC. `equilibrium` is the standard deviation of
    the engines' cycles over their mean, so 0 is a perfect balance.
    """
    engines = []
    widest_ctc_range = 0.0
    for number, config in enumerate(design.engines):
        its_layers = [layer for layer in layers if layer["engine"] == number]
        ctcs = [layer["ctc"] for layer in its_layers if layer["ctc"] is not None]
        cycles = sum(layer["predicted_cycles"] for layer in its_layers)
        widest_ctc_range = max(widest_ctc_range, max(ctcs, default=0) - min(ctcs, default=0))
        shape = config.shape
        engines.append(
            {
                "x": shape.x,
                "m": shape.m,
                "c": shape.c,
                "q": shape.q,
                "macs_per_cycle": shape.macs,
                "soft_multipliers": config.soft_multipliers,
                "layers": len(ctcs),
                "cycles": cycles,
                "load": cycles / interval,
                "limits": asdict(design.limits(number)),
            }
        )
    times = np.array([engine["cycles"] for engine in engines])
    return {"engines": engines, "ctc_interval": widest_ctc_range, "equilibrium": float(times.std() / times.mean())}
