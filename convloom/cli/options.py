"""The command line's arguments, each declared once for all the commands that take it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from convloom.model.errors import ConvloomError
from convloom.model.files import check_destination


def _option(name: str, metavar: str, text: str, *aliases: str, **settings: Any) -> Any:
    return typer.Option(name, *aliases, metavar=metavar, help=text, show_default=False, **settings)


def _check_report_path(path: Path | None) -> Path | None:
    if path:
        check_destination(path, ".html", ".htm")
    return path


_MODELS = ".tflite or .onnx files. Without one, the built-in digit classifier."
Models = Annotated[list[Path] | None, typer.Argument(metavar="[MODEL...]", help=_MODELS, show_default=False)]

Board = Annotated[str | None, _option("--board", "NAME", "One of `convloom boards` to plan for, or your own FILE.py.")]
OwnBoard = Annotated[str | None, _option("--board", "FILE.py", "Your own board's file, which --load needs.")]
_BUDGET = "multipliers=N,ram=KIB[,bandwidth=MB/S][,port=BYTES][,luts=N]"
Budget = Annotated[str | None, _option("--budget", "LIMITS", f"Plan for any chip, within {_BUDGET}.")]
Design = Annotated[Path | None, _option("--design", "DIR", "Use the hardware that `verilog` or `build` wrote here.")]
Objective = Annotated[str | None, _option("--objective", "latency|throughput", "What to plan for. Default: latency.")]
Engines = Annotated[int | None, _option("--engines", "N", "The number of engines. Default: the best.")]
CtcInterval = Annotated[float | None, _option("--ctc-interval", "R", "The most that an engine's layers differ in CTC.")]
Interleave = Annotated[bool, typer.Option("--interleave", help="Give the models one Program, to run them in turn.")]
Shape = Annotated[str | None, _option("--shape", "X,M,C", "Fix the MAC array's columns, outputs and inputs.")]
Clock = Annotated[float | None, _option("--clock", "MHZ", "The core's clock, which `build` must then meet.")]
MemoryClock = Annotated[float | None, _option("--memory-clock", "MHZ", "A slower SDRAM clock. Default: 133.3.")]
ScaleBits = Annotated[int | None, _option("--scale-bits", "31|8", "31 is exact and the default; 8 is smaller.")]
Calibrate = Annotated[Path | None, _option("--calibrate", "X", "Quantize a float model with these samples.")]
_MIN_SNR = "Refuse a calibration that leaves less signal to noise. Default: 5."
MinSnr = Annotated[float | None, _option("--min-snr", "DB", _MIN_SNR)]

Folder = Annotated[Path, _option("--output", "DIR", "The folder to write to.", "-o")]
_FORCE = "Replace files that are in the way, and remove those of another Design."
Force = Annotated[bool, typer.Option("--force", help=_FORCE)]
Portable = Annotated[bool, typer.Option("--portable", help="Instantiate no vendor multiplier or RAM.")]
Bus = Annotated[str | None, _option("--bus", "axi|wishbone", "Add registers, streams, a C driver and a test bench.")]
Name = Annotated[str | None, _option("--name", "NAME", "What module names begin with. Default: convloom.")]
Flash = Annotated[bool, typer.Option("--flash", help="Let the board start on a Program that `flash` has stored.")]
ProgramOnly = Annotated[bool, typer.Option("--program-only", help="Keep the bitstream that the flash holds.")]
Baud = Annotated[int | None, _option("--baud", "RATE", "The serial link's rate. Default: the board's own.")]
Seeds = Annotated[int | None, _option("--seeds", "N", "Route N placements side by side, and keep the fastest.")]

_REPORT = "Write a page with the roofline and the schedule."
Report = Annotated[Path | None, _option("--report", "FILE.html", _REPORT, callback=_check_report_path)]
Input = Annotated[
    list[Path] | None, _option("--input", "X", "Samples: a .npy, or a .npz with x (or x0, x1…) and optional labels y.")
]
Output = Annotated[list[Path] | None, _option("--output", "Y", "A .npy or .npz file for the results.")]
Runtime = Annotated[bool, typer.Option("--runtime", help="Also compare each layer with the framework's runtime.")]
Vcd = Annotated[Path | None, _option("--vcd", "FILE.vcd", "Write a waveform.")]
Port = Annotated[str, _option("--port", "PORT", "The board's serial port, such as /dev/ttyUSB0.")]
Load = Annotated[bool, typer.Option("--load", help="Load the Design's bitstream first, with openFPGALoader.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def parse_shape(text: str | None) -> tuple[int, int, int] | None:
    if text is None:
        return None
    try:
        x, m, c = map(int, text.split(","))
    except ValueError:
        raise ConvloomError(f"--shape takes three whole numbers X,M,C, such as 2,16,4; not '{text}'.") from None
    return x, m, c
