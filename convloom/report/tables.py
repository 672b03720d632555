"""The tables and sentences that both the terminal and the report show, from the summaries that `--json` prints."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convloom.summary import Summary

RESOURCES = {"luts": "LUTs", "multipliers": "Multipliers", "block_rams": "Block RAMs"}
_TRAFFIC = {
    "weights": "Weights",
    "scales": "Scales",
    "lookups": "Lookups",
    "maps_read": "Maps read",
    "maps_written": "Maps written",
    "table": "Table",
    "total": "Total",
}


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Turns each value into text."""
    return Table(list(headings), [list(map(_cell, row)) for row in rows])


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else f"{value:,}"


def engines(summary: Summary) -> Table:
    rows = [
        [
            number,
            "{x},{m},{c},{q}".format(**engine),
            engine["macs_per_cycle"],
            engine["soft_multipliers"],
            engine["layers"],
            engine["cycles"],
            f"{engine['load']:.0%}",
        ]
        for number, engine in enumerate(summary["engines"])
    ]
    return table(["Engine", "X,M,C,Q", "MACs/cycle", "LUT multipliers", "Layers", "Cycles", "Load"], rows)


def chip(heading: str, used: dict[str, int], summary: Summary) -> Table:
    """How much of the chip is `used`. `heading` is the title of that column."""
    available = summary["chip"]
    rows = [[name, used[key], available[key], f"{used[key] / available[key]:.0%}"] for key, name in RESOURCES.items()]
    return table(["Resource", heading, "On the chip", "Share"], rows)


def planned_layers(model: Summary, summary: Summary) -> Table:
    whole_model: Summary = model | {"name": "Whole model", "limit": ""}  # has no CTC, engine or busiest part
    rows = [
        [
            layer["name"],
            "" if layer.get("ctc") is None else f"{layer['ctc']:.1f}",
            layer.get("engine", ""),
            layer["macs"],
            layer["predicted_cycles"],
            _utilization(layer, layer["predicted_cycles"], summary),
            layer["limit"],
        ]
        for layer in [*model["layers"], whole_model]
    ]
    return table(["Layer", "CTC", "Engine", "MACs", "Cycles", "Utilization", "Limit"], rows)


def traffic_title(model: Summary, summary: Summary) -> str:
    """What a table of the model's traffic counts, or that there is none."""
    if not model["traffic"]["total"]:
        return "No bytes cross a memory port: weights and maps stay on chip"
    if summary["memory_mhz"]:
        return "Bytes that cross the memory port in one inference"
    return "Bytes read from the flash in one inference"


def traffic(model: Summary) -> Table:
    """It leaves out the kinds of which there are no bytes."""
    counts = {title: model["traffic"][kind] for kind, title in _TRAFFIC.items() if model["traffic"][kind]}
    return table(list(counts), [list(counts.values())])


def traffic_by_layer(model: Summary) -> Table:
    whole_model: Summary = model | {"name": "Whole model"}
    rows = []
    for layer in [*model["layers"], whole_model]:
        counts = [layer["traffic"][kind] or "" for kind in _TRAFFIC]
        rows.append([layer["name"], *counts])
    return table(["Layer", *_TRAFFIC.values()], rows)


def simulated_layers(summary: Summary, model_number: int) -> Table:
    """`summary` is of the simulation of one of the plan's models. It takes the number, as two may share a name."""
    model = summary["models"][model_number]
    layer_reads = [layer["reads"] for layer in summary["layers"]]
    total_reads = None if None in layer_reads else sum(layer_reads)
    whole_model = model | {"name": "Whole model", "cycles": summary["cycles"], "reads": total_reads}
    rows = [
        [
            layer["name"],
            layer.get("engine", ""),
            layer["cycles"],
            layer["predicted_cycles"],
            _utilization(layer, layer["cycles"], summary),
            layer["reads"],
        ]
        for layer in [*summary["layers"], whole_model]
    ]
    return table(["Layer", "Engine", "Cycles", "Predicted", "Utilization", "Buffer reads"], rows)


def _utilization(layer: Summary, cycles: int | None, summary: Summary) -> str:
    """The layer's MACs, as a share of what its engine could do in `cycles`. A whole model has all the engines."""
    if not layer["macs"] or not cycles:
        return ""
    if "engine" in layer:
        macs_per_cycle = summary["engines"][layer["engine"]]["macs_per_cycle"]
    else:
        macs_per_cycle = sum(engine["macs_per_cycle"] for engine in summary["engines"])
    return f"{layer['macs'] / (cycles * macs_per_cycle):.0%}"


def predicted_latency(title: str, model: Summary, summary: Summary) -> str:
    return latency(title, model["predicted_cycles"], model["predicted_interval"], summary)


def latency(title: str, cycles: int, interval: int, summary: Summary) -> str:
    """A sentence that gives a latency and an interval in cycles, and in time at the clock of the plan's `summary`."""
    mhz = summary["clock_mhz"]
    is_built = bool(summary["baud"])  # only a build gives a Design its baud rate
    clock = f"{mhz:.1f} MHz" if is_built else f"a planned {mhz:g} MHz"
    return (
        f"{title}: {cycles:,} cycles, or {cycles / mhz:,.1f} us at {clock}; "
        f"a result every {interval:,} cycles, or {mhz * 1e6 / interval:,.0f} a second"
    )


def limit(model: Summary, summary: Summary) -> list[str]:
    """Sentences, each short enough for a terminal's line: the model's limit, what sets it, and the Design's share."""
    figures = model["limit"]
    cycles = figures["cycles"]
    share = figures["share"]
    mhz = summary["clock_mhz"]
    if not cycles:
        return ["The model has no weights, and so no limit."]

    if figures["set_by"] == "weights":
        rate = figures["bytes_per_cycle"] * mhz
        cause = f"{figures['streamed_bytes']:,} bytes past their share of RAM, at {rate:,.1f} MB/s"
        advantage = "keeps more weights on chip"
    else:
        cause = f"{model['macs']:,} MACs, at the chip's {figures['macs_per_cycle']:,} a cycle"
        advantage = "has more multipliers"

    if share <= 1:
        reached = f"The Design reaches {share:.1%} of that speed."
    else:
        reached = f"The Design is {share:.2f} times as fast, since it {advantage}."
    return [
        f"The model's limit on this board is {cycles:,} cycles, or {cycles / mhz:,.1f} us.",
        f"Its {figures['set_by']} set that: {cause}.",
        reached,
    ]


def balance(summary: Summary) -> str:
    return (
        f"Planned for {summary['objective']}. Tasks in flight: {summary['tasks_in_flight']}. "
        f"CTC interval: {summary['ctc_interval']:.1f}. Equilibrium: {summary['equilibrium']:.3f}."
    )
