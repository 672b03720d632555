"""The report's four charts: the roofline, the search's equilibrium, a timeline and the use of the map buffers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from convloom.hw.table import Into, Kind
from convloom.planner.allocation.problem import Outcome, roofline
from convloom.planner.design import Design
from convloom.planner.mapping.schedule import Place, Schedule
from convloom.planner.pipeline import Compiled
from convloom.planner.timing.bounds import buffer_bandwidth
from convloom.summary import Summary

_UNITS = {Kind.LOAD: "input", Kind.COMPUTE: "array", Kind.STORE: "output", Kind.MOVE: "memory"}
_SHORTEST_LABELLED = 0.02  # of the axis; a shorter bar has no room for its label
_CROWDED_BARS = 400  # in one lane; from this many on, their white edges would hide them
_LEGEND_ABOVE: Any = {"fontsize": 8, "loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "frameon": False}


class Bar(NamedTuple):
    """The cycles in which one row of a table ran, in a timeline."""

    lane: str
    start: int
    end: int
    colour: int
    layer_name: str  # empty for a bar without a label


def _label(layer_name: str) -> str:
    """The start of a layer's name, where the tables show its number in the model's file. It is only for showing."""
    words = layer_name.split()
    return words[0][:6] if words else ""


def _colour(number: int) -> str:
    """One of matplotlib's ten."""
    return f"C{number % 10}"


def draw_roofline(axes: Axes, design: Design, layers: Sequence[Summary]) -> None:
    """Each layer's speed over its CTC, under the most that its engine could reach."""
    computing_layers = [layer for layer in layers if layer["ctc"] is not None]
    ctcs = [layer["ctc"] for layer in computing_layers]
    ctc_axis = np.geomspace(min([0.5, *ctcs]) / 2, max([8, *ctcs]) * 2, 200)
    for engine, config in enumerate(design.engines):
        shape = config.shape
        roof = roofline(np.array(shape.macs), ctc_axis, np.array(buffer_bandwidth(shape)))
        label = f"engine {engine}: {shape.macs} MACs a cycle, from its buffers"
        axes.plot(ctc_axis, roof, color=_colour(engine), label=label)
        _draw_layers(axes, [layer for layer in computing_layers if layer["engine"] == engine], _colour(engine))
    if memory := design.memory:
        peak_macs = max(config.shape.macs for config in design.engines)
        roof = roofline(np.array(peak_macs), ctc_axis, np.array(memory.bytes_per_cycle))
        axes.plot(ctc_axis, roof, "k:", label="if every byte crossed the SDRAM")
    axes.set(xscale="log", yscale="log", xlabel="CTC, operations a byte", ylabel="Operations a cycle")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend(fontsize=7, loc="lower right")


def _draw_layers(axes: Axes, layers: Sequence[Summary], colour: str) -> None:
    """A dot for each layer. Of those that fall in one cell of a grid, only the first is labelled."""
    labels: dict[tuple[float, ...], tuple[str, Any]] = {}
    for layer in layers:
        speed = layer["operations"] / max(1, layer["predicted_cycles"])
        point = (layer["ctc"], speed)
        axes.plot(layer["ctc"], speed, "o", color=colour, markersize=5)
        cell = tuple(np.round(4 * np.log2(point)))  # a quarter of an octave each way
        labels.setdefault(cell, (_label(layer["name"]), point))
    for label, point in labels.values():
        axes.annotate(label, point, (4, -3), textcoords="offset points", fontsize=7)


def draw_equilibrium(axes: Axes, outcomes: Iterable[Outcome]) -> None:
    """How the search evened out the engines' cycles, for each number of engines that it tried."""
    cycle_axes = axes.twinx()
    for index, outcome in enumerate(outcomes):
        steps = outcome.steps
        colour = _colour(index)
        axes.plot([step.equilibrium for step in steps], "o-", color=colour, label=f"{len(steps[0].groups)} engines")
        cycle_axes.plot([max(step.times) for step in steps], "--", color=colour)
    axes.set(xlabel="Step of the search", ylabel="Equilibrium (solid)", ylim=0)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    cycle_axes.set(ylabel="Cycles of the slowest engine (dashed)", ylim=0)
    axes.legend(fontsize=8)


def stage_colour(schedule: Schedule, model: int, stage: int) -> int:
    """Each stage of each model holds another task, and so has its own colour."""
    return model * schedule.stages + stage


def predicted_bars(compiled: Compiled) -> list[Bar]:
    """A bar for each row of the schedule, in a lane for the unit that runs it."""
    schedule = compiled.schedule
    bars = []
    for (engine, index), span in sorted(compiled.prediction.spans.items()):
        row = schedule.rows[engine][index]
        bar = Bar(
            lane=f"engine {engine} {_UNITS[row.kind]}",
            start=span.start,
            end=span.end,
            colour=stage_colour(schedule, row.owner.model, row.owner.stage),
            layer_name=row.operation.name if row.kind is Kind.COMPUTE else "",
        )
        bars.append(bar)
    return bars


def draw_timeline(axes: Axes, bars: Sequence[Bar], legend: dict[int, str]) -> None:
    """`legend` says what each colour stands for."""
    lanes = sorted({bar.lane for bar in bars})
    total_cycles = max(bar.end for bar in bars)
    for height, lane in enumerate(lanes):
        _draw_lane(axes, [bar for bar in bars if bar.lane == lane], height, total_cycles)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set(xlabel="Cycles", xlim=(0, total_cycles), ylim=(len(lanes) - 0.4, -0.6))
    handles = [Patch(color=_colour(colour), label=label) for colour, label in legend.items()]
    axes.legend(handles=handles, **_LEGEND_ABOVE)


def _draw_lane(axes: Axes, bars: Sequence[Bar], height: int, total_cycles: int) -> None:
    axes.broken_barh(
        [(bar.start, bar.end - bar.start) for bar in bars],
        (height - 0.4, 0.8),
        facecolors=[_colour(bar.colour) for bar in bars],
        edgecolor="white",
        linewidth=0.4 if len(bars) < _CROWDED_BARS else 0.0,
    )
    for bar in bars:
        if bar.end - bar.start > _SHORTEST_LABELLED * total_cycles:
            middle = (bar.start + bar.end) / 2
            axes.text(middle, height, _label(bar.layer_name), ha="center", va="center", color="white", fontsize=7)


def draw_memory(axes: Axes, compiled: Compiled) -> None:
    """How full each engine's map buffer is, from one result to the next."""
    for engine, config in enumerate(compiled.schedule.engines):
        changes = _changes_in_use(compiled, engine)
        cycles = sorted(changes)
        words_in_use = np.cumsum([changes[cycle] for cycle in cycles])
        word_kib = config.shape.m / 1024
        axes.step(cycles, word_kib * words_in_use, where="post", label=f"engine {engine}")
        axes.axhline(word_kib * config.maps.depth, color=_colour(engine), linestyle=":", label="its buffer")
    axes.set(xlabel="Cycles", ylabel="KiB of maps", xlim=(0, compiled.prediction.interval), ylim=0)
    axes.legend(**_LEGEND_ABOVE)


def _changes_in_use(compiled: Compiled, engine: int) -> dict[int, int]:
    """For each cycle, how many more words of an engine's map buffer are in use than before it.

    A word is in use from its write to its last read.
    """
    schedule = compiled.schedule
    span_of_job = {}
    for (row_engine, index), span in compiled.prediction.spans.items():
        span_of_job[id(schedule.rows[row_engine][index].job)] = span

    # For the value that each word holds now:
    written_at = np.zeros(schedule.engines[engine].maps.depth, int)
    last_used_at = np.zeros_like(written_at)
    changes = defaultdict[int, int](int)

    def retire(words: slice) -> None:
        """Counts the values in these words, whose lives are over."""
        for cycles, sign in ((written_at[words], 1), (last_used_at[words], -1)):
            distinct_cycles, counts = np.unique(cycles, return_counts=True)
            for cycle, count in zip(distinct_cycles, counts, strict=True):
                changes[cycle] += sign * count

    for node in schedule.layout.nodes:
        span = span_of_job[id(node.jobs[0])]
        for words in _in_map_buffer(node.reads, engine):
            last_used_at[words] = np.maximum(last_used_at[words], span.end)
        for words in _in_map_buffer(node.writes, engine):
            retire(words)
            written_at[words] = span.start
            last_used_at[words] = max(span.start, span.end)
    retire(slice(None))
    return changes


def _in_map_buffer(places: Sequence[Place], engine: int) -> list[slice]:
    return [slice(words.start, words.stop) for memory, words in places if memory == (engine, Into.MAPS)]
