"""One self-contained HTML page that explains a plan."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from io import StringIO
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from convloom.model.files import FilePath, drafted
from convloom.planner.pipeline import Compiled
from convloom.planning import Plan
from convloom.report import charts, tables
from convloom.results import Task
from convloom.sim.simulation import Simulation
from convloom.summary import Summary

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 1150px; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.2em 0 .3em }
main { display: grid; grid-template-columns: 1fr 1fr; column-gap: 2em } .wide { grid-column: 1 / -1 }
section { min-width: 0; overflow-x: auto } svg { width: 100%; height: auto } p { margin: .3em 0 }
table { border-collapse: collapse; width: 100%; font-size: .9em; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .15em .6em; border-bottom: 1px solid #d8dee4 }
th:first-child, td:first-child { text-align: left }
"""
# Names from a model are text, never formulas, and the same plan gives the same page.
_PLOTS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "convloom",
    "text.parse_math": False,
}
_WIDE_INCHES = 11  # of a chart that takes both columns


def write_report(plan: Plan, path: FilePath, simulations: Sequence[Simulation] = ()) -> None:
    """Writes the page. With `simulations` of the plan's models, it also has their measured timeline."""
    summary = plan.summary()
    names = ", ".join(model["model"] for model in summary["models"])
    title = escape(f"{names} on {summary['board']}")
    sections = "".join(_sections(plan, summary, simulations))
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
        f"<h1>{title}</h1><main>{sections}</main></html>"
    )
    with drafted(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _sections(plan: Plan, summary: Summary, simulations: Sequence[Simulation]) -> Iterator[str]:
    yield _headline(summary, simulations)
    yield _section("Engines", _table(tables.engines(summary)))
    yield _section("Chip", _table(tables.chip("Predicted", summary["predicted_resources"], summary)))
    yield _roofline(plan, summary)
    yield _search(plan)
    for compiled in plan.programs:
        yield _predicted_timeline(compiled)
        yield _memory(compiled)
    if simulations:
        yield _measured_timeline(plan, simulations)
    for model in summary["models"]:
        yield _section(f"Layers of {model['model']}", _table(tables.planned_layers(model, summary)), wide=True)
        yield _traffic(model, summary)


def _headline(summary: Summary, simulations: Sequence[Simulation]) -> str:
    lines = []
    for model in summary["models"]:
        lines.append(tables.predicted_latency(f"Predicted for {model['model']}", model, summary))
        lines.append(" ".join(tables.limit(model, summary)))
    for simulation in simulations:
        title = f"Measured for {simulation.model.graph.name}"
        lines.append(tables.latency(title, simulation.cycles, simulation.interval, summary))
    lines.append(tables.balance(summary))
    return _section("", "".join(f"<p>{escape(line)}</p>" for line in lines), wide=True)


def _traffic(model: Summary, summary: Summary) -> str:
    body = f"<p>{escape(tables.traffic_title(model, summary))}.</p>"
    if model["traffic"]["total"]:
        body += _table(tables.traffic_by_layer(model))
    return _section(f"Traffic of {model['model']}", body, wide=True)


def _roofline(plan: Plan, summary: Summary) -> str:
    layers = [layer for model in summary["models"] for layer in model["layers"]]
    return _section("Roofline", _chart(partial(charts.draw_roofline, design=plan.design, layers=layers)))


def _search(plan: Plan) -> str:
    if plan.outcomes:
        body = _chart(partial(charts.draw_equilibrium, outcomes=plan.outcomes))
    else:
        body = "<p>No search over several engines was made.</p>"
    return _section("Equilibrium over the search", body)


def _memory(compiled: Compiled) -> str:
    chart = _chart(partial(charts.draw_memory, compiled=compiled), (_WIDE_INCHES, 2.2))
    return _section("Memory over time", chart, wide=True)


def _predicted_timeline(compiled: Compiled) -> str:
    schedule = compiled.schedule
    legend = {}
    for number, model in enumerate(schedule.models):
        prefix = f"{model.graph.name}, " if len(schedule.models) > 1 else ""
        for stage in range(schedule.stages):
            legend[charts.stage_colour(schedule, number, stage)] = f"{prefix}task in stage {stage}"
    return _timeline("Schedule, from one result to the next", charts.predicted_bars(compiled), legend)


def _measured_timeline(plan: Plan, simulations: Sequence[Simulation]) -> str:
    """Each task has a colour, and each engine's input port has a lane of its own."""
    tasks = set()
    for simulation in simulations:
        tasks |= {Task(simulation.model.number, activity.sample) for activity in simulation.timeline}
    in_order_fed = sorted(tasks, key=lambda task: (task.sample, task.model))
    colours = {task: colour for colour, task in enumerate(in_order_fed)}

    bars = []
    for simulation in simulations:
        for activity in simulation.timeline:
            lane = f"engine {activity.engine}"
            bar = charts.Bar(
                lane=f"{lane} input" if activity.is_input else lane,
                start=activity.first,
                end=activity.last,
                colour=colours[Task(simulation.model.number, activity.sample)],
                layer_name="" if activity.is_input else activity.layer,
            )
            bars.append(bar)

    legend = {}
    for task, colour in colours.items():
        prefix = f"{plan.models[task.model].graph.name}, " if len(simulations) > 1 else ""
        legend[colour] = f"{prefix}sample {task.sample}"
    return _timeline("Measured timeline, from each row's first write to its last", bars, legend)


def _timeline(title: str, bars: Sequence[charts.Bar], legend: dict[int, str]) -> str:
    lanes = {bar.lane for bar in bars}
    size = (_WIDE_INCHES, 1 + 0.35 * len(lanes))
    return _section(title, _chart(partial(charts.draw_timeline, bars=bars, legend=legend), size), wide=True)


def _section(title: str, body: str, *, wide: bool = False) -> str:
    heading = f"<h2>{escape(title)}</h2>" if title else ""
    css_class = "wide" if wide else ""
    return f'<section class="{css_class}">{heading}{body}</section>'


def _table(table: tables.Table) -> str:
    head = _table_row("th", table.headings)
    body = "".join(_table_row("td", row) for row in table.rows)
    return f"<table>{head}{body}</table>"


def _table_row(tag: str, texts: Sequence[str]) -> str:
    cells = "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
    return f"<tr>{cells}</tr>"


def _chart(draw: Callable[[Axes], None], size: tuple[float, float] = (5.5, 3.3)) -> str:
    """What `draw` draws, as an <svg> element of `size` inches."""
    document = StringIO()
    with rc_context(_PLOTS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(document, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = document.getvalue()
    return svg[svg.index("<svg") :]  # without the XML prologue
