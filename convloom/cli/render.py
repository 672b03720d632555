"""Shows, as text and tables, the summaries that `--json` prints."""

from rich import box
from rich.table import Column, Table

from convloom.cli.terminal import plain_console
from convloom.model.text import printable_lines
from convloom.report import tables
from convloom.report.tables import RESOURCES
from convloom.summary import Summary

SHOWN_SAMPLES = 20


def boards(summary: Summary) -> None:
    keys = ["name", "chip", *RESOURCES]
    rows = []
    for board in summary["boards"]:
        rows.append([board[key] for key in keys])
    _table(tables.table(["Board", "Chip", *RESOURCES.values()], rows))


def plan(summary: Summary) -> None:
    _engines(summary)
    _table(tables.chip("Predicted", summary["predicted_resources"], summary))
    for model in summary["models"]:
        _line(model["model"])
        _table(tables.planned_layers(model, summary))
        _traffic(model, summary)
        _host_steps(model)
        _line(tables.predicted_latency("Predicted latency", model, summary))
        for sentence in tables.limit(model, summary):
            _line(sentence)
        _line("")
    _line(tables.balance(summary))


def verilog(summary: Summary) -> None:
    _engines(summary)
    _files(summary)


def build(summary: Summary) -> None:
    _engines(summary)
    _table(tables.chip("Used", summary["resources"], summary))
    _line(
        f"Timing is met: the core routes at {summary['fmax_mhz']:.1f} MHz and runs at {summary['clock_mhz']:.1f} MHz."
        f" The link runs at {summary['baud']} baud."
    )
    for model in summary["models"]:
        _line(tables.predicted_latency(f"Predicted latency of {model['model']}", model, summary))
    _files(summary)


def flash(summary: Summary) -> None:
    _engines(summary)
    for region in summary["regions"]:
        name = region["name"]
        address = region["address"]
        size = region["bytes"]
        _line(f"Wrote {name} to the flash at {address:#08x}, and read its {size:,} bytes back.")
    _line(summary["backup"]["advice"])


def simulation(summary: Summary) -> None:
    _engines(summary)
    for number, model_results in enumerate(summary.get("results", [summary])):
        _simulated(summary | model_results, number)


def _simulated(summary: Summary, model_number: int) -> None:
    _line(summary["model"])
    _table(tables.simulated_layers(summary, model_number))
    _host_steps(summary)
    _line(tables.latency("Latency", summary["cycles"], summary["interval"], summary))
    _predictions(summary)
    reference = "the numpy model"
    if error := summary["scale_error"]:
        reference += f" with {summary['scale_bits']}-bit scales"
        _line(
            f"With {summary['scale_bits']}-bit scales, {error['share']:.1%} of the outputs differ from the exact "
            f"model's, by at most {error['largest']}."
        )
    if not summary["mismatches"]:
        _line(f"Every value of every layer equals {reference}, on {_samples(summary['samples'])}.")
    if summary["runtime"]:
        _line(summary["runtime"]["text"])


def board_run(summary: Summary) -> None:
    _engines(summary)
    if summary["from_flash"]:
        _line("The board gave the known answer, with the Program in its flash.")
    else:
        _line("The board gave the known answer.")
    for model_results in summary.get("results", [summary]):
        _line(model_results["model"])
        _host_steps(model_results)
        _predictions(model_results)
    _line(
        f"{_samples(summary['samples'])} in {summary['seconds']:.3f} s: {summary['samples_per_second']:,.1f} a second, "
        "with the serial link and the host steps."
    )


def _line(text: str) -> None:
    plain_console().print(printable_lines(text), soft_wrap=True)


def _table(contents: tables.Table) -> None:
    headings, rows = contents
    columns = [Column(headings[0], overflow="fold")]
    columns += [Column(heading, justify="right") for heading in headings[1:]]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    plain_console().print(table, "")


def _engines(summary: Summary) -> None:
    """Opens each command's output: a line for each model that was quantized, then the Design and its engines."""
    for model in summary["models"]:
        if model["calibration"]:
            _line(model["calibration"]["text"])
    memory = ""
    if summary["memory_mhz"]:
        memory = f", with the SDRAM at {summary['memory_mhz']:g} MHz on a port of {summary['port_bytes']} bytes"
    _line(f"Design {summary['design_id']:08x} for {summary['board']}, {summary['scale_bits']}-bit scales{memory}\n")
    if summary["predicted_cycles"] is not None:  # a Design of an earlier format has no predictions
        _table(tables.engines(summary))


def _traffic(model: Summary, summary: Summary) -> None:
    title = tables.traffic_title(model, summary)
    if model["traffic"]["total"]:
        _line(f"{title}:")
        _table(tables.traffic(model))
    else:
        _line(f"{title}.")


def _host_steps(model: Summary) -> None:
    _line(f"Host steps: {', '.join(model['host_ops']) or 'none'}")


def _samples(count: int) -> str:
    return "1 sample" if count == 1 else f"{count:,} samples"


def _predictions(summary: Summary) -> None:
    count = summary["samples"]
    if summary["predictions"] is None:
        shapes = " and ".join(str(tuple(shape)) for shape in summary["output_shapes"])
        _line(f"Each output has shape {shapes}, and no classes. --output saves the values.")
        return
    shown_classes = {"Predictions:": summary["predictions"][:SHOWN_SAMPLES]}
    if summary["labels"]:
        shown_classes["Labels:"] = summary["labels"][:SHOWN_SAMPLES]
    width = max(len(str(number)) for classes in shown_classes.values() for number in classes)
    rest = f" and {count - SHOWN_SAMPLES:,} more" if count > SHOWN_SAMPLES else ""
    for title, classes in shown_classes.items():
        numbers = " ".join(f"{number:>{width}}" for number in classes)
        _line(f"{title:<13}{numbers}{rest}")
    accuracy = summary["accuracy"]
    if accuracy is not None:
        _line(f"{'Accuracy:':<13}{accuracy:.1%} ({round(accuracy * count):,} of {count:,})")


def _files(summary: Summary) -> None:
    for path in summary["files"]:
        _line(f"Wrote {path}")
