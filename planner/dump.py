"""What each pass has made, as text for a developer. `scripts/dump_stages.py` prints it for a model."""

from collections.abc import Iterator

from convloom.hw.config import EngineConfig
from convloom.model.graph import Graph
from convloom.planner.design import Design
from convloom.planner.ir import DmaTransfer, FeatureMap, Kernel, Load, Operation
from convloom.planner.lowering.lower import Lowered
from convloom.planner.mapping.schedule import Row, Schedule
from convloom.planner.mapping.tiles import Tiled
from convloom.planner.pipeline import Compiled
from convloom.planner.timing.model import Prediction, Span


def stages(compiled: Compiled) -> dict[str, str]:
    """The text of each stage, in the order of the passes."""
    schedule = compiled.schedule
    lines = {
        "graph": [line for model in schedule.models for line in _graph(model.graph)],
        "lowered": [line for model in schedule.models for line in _lowered(model)],
        "design": list(_design(compiled.design)),
        "layout": list(_layout(schedule)),
        "schedule": list(_schedule(schedule, compiled.prediction)),
        "program": list(_program(compiled)),
    }
    return {stage: "\n".join(its_lines) for stage, its_lines in lines.items()}


def _graph(graph: Graph) -> Iterator[str]:
    yield graph.name
    for layer in graph.layers:
        inputs = ", ".join(_size(tensor.shape) for tensor in layer.inputs)
        yield f"  {layer.name}: {type(layer).__name__} {inputs} -> {_size(layer.output.shape)}"


def _lowered(model: Lowered) -> Iterator[str]:
    yield model.graph.name
    for operation in model.fused:
        yield f"  layer {'+'.join(map(str, operation.layer))} ({operation.name}): {_operation(operation)}"


def _operation(operation: Operation) -> str:
    if isinstance(operation, Load):
        return f"load -> {_feature_map(operation.target)}"
    if not isinstance(operation, Kernel):
        return f"store {_feature_map(operation.source)}"
    window = operation.window
    sources = ", ".join(map(_feature_map, operation.sources))
    stages = {"add": operation.residual, "lookup": operation.lookup is not None, "pool": operation.pooled}
    fused = "".join(f", then {name}" for name, is_used in stages.items() if is_used)
    return (
        f"{operation.mode.name.lower()} {_size(window.size)} stride {_size(window.stride)} "
        f"{sources} -> {_feature_map(operation.target)}{fused}"
    )


def _feature_map(feature_map: FeatureMap) -> str:
    return f"[{feature_map.pixels} pixels of {feature_map.channels}]"


def _design(design: Design) -> Iterator[str]:
    yield f"{design.board} at {design.clock_mhz:g} MHz, id {design.id}"
    for number, config in enumerate(design.engines):
        yield f"  engine {number}: {_engine(config)}"
    for strategy in design.strategies:
        yield f"  {strategy}"


def _engine(config: EngineConfig) -> str:
    shape = config.shape
    return (
        f"X={shape.x} M={shape.m} C={shape.c} Q={shape.q}, with words for {config.map_depth} of maps, "
        f"{config.weight_depth} of weights and {config.scale_depth} of scales"
    )


def _layout(schedule: Schedule) -> Iterator[str]:
    """Where each map lies in the map buffer. One in off-chip memory has a line for each cascade that it passes."""
    for feature_map, words, _ in schedule.layout.spaces:
        rolling = ", rolling" if len(words) < feature_map.words(schedule.engines[0].shape.m) else ""
        yield f"{_span(words):>14}  {_feature_map(feature_map)} {feature_map.name}{rolling}"


def _schedule(schedule: Schedule, prediction: Prediction) -> Iterator[str]:
    for engine, rows in enumerate(schedule.rows):
        yield f"engine {engine}"
        for index, row in enumerate(rows):
            when = _cycles(prediction.spans.get((engine, index)))
            yield f"  row {index:<4} {when:>22}  {row.kind.name:<7} {row.operation.name}: {_job(row)}{_waits(row)}"


def _job(row: Row) -> str:
    job = row.job
    if isinstance(job, DmaTransfer):
        direction = "to" if job.write else "from"
        words = _span(range(job.address, job.address + job.words))
        return f"{job.into.name.lower()} {words} {direction} beat {job.start} of the memory"
    if isinstance(job, Tiled):
        loops = " ".join(f"{loop}={count}" for loop, count in (job.counts | {"slice": job.slices[0]}).items())
        return f"tiles of {job.height}×{job.width}, {loops}"
    return f"{job.beats} beats"


def _waits(row: Row) -> str:
    notes = [f"stage {row.owner.stage}"] if row.owner.stage else []
    notes += [f"after signal {count} of engine {engine}" for engine, count in row.after.items()]
    if row.wait:
        notes.append(f"waits {row.wait} cycles")
    if row.signal:
        notes.append("signals")
    return "".join(f"; {note}" for note in notes)


def _program(compiled: Compiled) -> Iterator[str]:
    program = compiled.program
    yield f"{len(program.beats)} beats, and {len(program.flash)} in the flash"
    for number, ends in enumerate(program.models):
        yield f"  model {number}: {ends.input_bytes} bytes in, {ends.output_bytes} out"


def _cycles(span: Span | None) -> str:
    return f"cycles {span.start}..{span.end}" if span else ""


def _span(words: range) -> str:
    return f"{words.start}..{words.stop}"


def _size(sides: tuple[int, ...]) -> str:
    return "×".join(map(str, sides))
