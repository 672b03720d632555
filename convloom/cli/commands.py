"""The command line. Each command calls the API, and shows the result's summary."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from io import TextIOWrapper
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

import typer

import convloom
from convloom.cli import options, render
from convloom.cli.stopping import unwinding_on_signals
from convloom.cli.terminal import notices_on_stderr, progress_on_stderr
from convloom.model.errors import ConvloomError
from convloom.model.files import NO_ROOM, write_refusal
from convloom.model.text import printable, printable_lines
from convloom.summary import Summary

if TYPE_CHECKING:
    from convloom.results import Results
    from convloom.stored import StoredPlan

Planner: TypeAlias = "partial[convloom.Plan]"  # plans when it is called, with the options that the user gave
Result = TypeVar("Result", bound="Results")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(100_000)  # a search keeps most of what it makes, so collecting often is wasted
    atexit.register(gc.freeze)  # and so is the last collection, which would take a tenth of the time
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold what its encoding lacks
    try:
        with unwinding_on_signals(), notices_on_stderr():
            app(arguments, prog_name="convloom")
    except (ConvloomError, OSError) as error:
        _fail(error)
    except MemoryError:
        _fail("Memory ran out. Give fewer samples or a smaller model.")


def _fail(reason: object) -> None:
    typer.echo(f"Error: {printable_lines(reason)}", err=True)
    sys.exit(1)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        typer.echo(f"convloom {metadata.version('convloom')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """From a quantized neural network to an exact FPGA accelerator, with free tools."""


def _plan(*models: Path, **steering: Any) -> "convloom.Plan":
    with _planning_shown(steering["calibrate"]):
        planned = convloom.plan(*models, **steering)
    planned.check_compiled()
    return planned


def _plan_for_bitstream(models: Sequence[Path] | None, **steering: Any) -> "convloom.Plan | StoredPlan":
    from convloom.planning import plan_for_bitstream  # this imports numpy

    with _planning_shown(steering["calibrate"]):
        return plan_for_bitstream(*(models or []), **steering)


def _planning_shown(calibrate: Path | None) -> AbstractContextManager[object]:
    return progress_on_stderr("Quantizing and planning" if calibrate else "Planning")


def _steering(
    models: options.Models = None,
    board: options.Board = None,
    budget: options.Budget = None,
    design: options.Design = None,
    objective: options.Objective = None,
    engines: options.Engines = None,
    ctc_interval: options.CtcInterval = None,
    shape: options.Shape = None,
    clock: options.Clock = None,
    memory_clock: options.MemoryClock = None,
    scale_bits: options.ScaleBits = None,
    calibrate: options.Calibrate = None,
    min_snr: options.MinSnr = None,
) -> Planner:
    """Declares the options that steer planning, once for all the commands that plan."""
    return partial(
        _plan,
        *(models or []),
        board=board,
        budget=budget,
        design=design,
        objective=objective,
        engines=engines,
        ctc_interval=ctc_interval,
        shape=options.parse_shape(shape),
        clock_mhz=clock,
        memory_mhz=memory_clock,
        scale_bits=scale_bits,
        calibrate=calibrate,
        min_snr=min_snr,
    )


def _planning(command: Callable[..., None]) -> Callable[..., None]:
    """Registers a command that takes the options of `_steering` besides its own. Its first argument is the Planner."""
    steering_parameters = list(signature(_steering).parameters.values())
    _, *own_parameters = signature(command).parameters.values()

    @wraps(command)
    def steered(**arguments: Any) -> None:
        steering = {parameter.name: arguments.pop(parameter.name) for parameter in steering_parameters}
        command(_steering(**steering), **arguments)

    # Typer finds a command's options in its signature.
    parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in steering_parameters + own_parameters]
    steered.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    steered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command()(steered)


@_planning
def plan(
    planner: Planner,
    interleave: options.Interleave = False,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Show the engines, their fit, and each layer's CTC, cycles and limit."""
    planned = planner(interleave=interleave)
    if report:
        convloom.write_report(planned, report)
    _show(planned.summary(), render.plan, as_json)


@_planning
def verilog(
    planner: Planner,
    folder: options.Folder,
    interleave: options.Interleave = False,
    portable: options.Portable = False,
    bus: options.Bus = None,
    name: options.Name = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write the core's Verilog and each model's Program."""
    planned = planner(interleave=interleave)
    with progress_on_stderr() as progress:
        written = convloom.write_verilog(planned, folder, portable, bus=bus, name=name, force=force, progress=progress)
    _show(written.summary(), render.verilog, as_json)
    _mention_changed(written.changed_files)


@_planning
def sim(
    planner: Planner,
    inputs: options.Input = None,
    output: options.Output = None,
    vcd: options.Vcd = None,
    runtime: options.Runtime = False,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Simulate the RTL, and check every value of every layer. Several models run interleaved."""
    _check_apart(output, inputs, planner.keywords["calibrate"])
    planned = planner(interleave=True)
    simulate = partial(convloom.simulate_interleaved, planned, inputs, vcd=vcd, runtime=runtime)
    results, summary = _infer(planned, output, simulate)
    if report:
        convloom.write_report(planned, report, results)
    _show(summary, render.simulation, as_json)
    _check_exact(summary)


@_planning
def build(
    planner: Planner,
    folder: options.Folder,
    interleave: options.Interleave = False,
    portable: options.Portable = False,
    baud: options.Baud = None,
    seeds: options.Seeds = None,
    flash: options.Flash = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Build a bitstream that meets timing."""
    clock = planner.keywords["clock_mhz"]
    # A stored Design may be built for another clock, but not planned for one.
    planning_clock = None if planner.keywords["design"] else clock
    planned = planner(interleave=interleave, clock_mhz=planning_clock)
    with progress_on_stderr() as progress:
        built = convloom.build(
            planned,
            folder,
            clock_mhz=clock,
            baud=baud,
            portable=portable,
            seeds=seeds,
            flash=flash,
            force=force,
            progress=progress,
        )
    _show(built.summary(), render.build, as_json)
    _mention_changed(built.changed_files)


@app.command()
def flash(
    design: options.Design,
    models: options.Models = None,
    board: options.OwnBoard = None,
    program_only: options.ProgramOnly = False,
    calibrate: options.Calibrate = None,
    min_snr: options.MinSnr = None,
    as_json: options.Json = False,
) -> None:
    """Store the bitstream and a Program in the board's flash, and check them. Several models share the Program."""
    planned = _plan_for_bitstream(models, design=design, board=board, calibrate=calibrate, min_snr=min_snr)
    with progress_on_stderr() as progress:
        flashed = convloom.write_flash(planned, program_only=program_only, progress=progress)
    _show(flashed.summary(), render.flash, as_json)


@app.command()
def run(
    design: options.Design,
    port: options.Port,
    models: options.Models = None,
    board: options.OwnBoard = None,
    inputs: options.Input = None,
    output: options.Output = None,
    load: options.Load = False,
    calibrate: options.Calibrate = None,
    min_snr: options.MinSnr = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on a board. Several models run interleaved."""
    _check_apart(output, inputs, calibrate)
    planned = _plan_for_bitstream(models, design=design, board=board, calibrate=calibrate, min_snr=min_snr)
    run_on_board = partial(convloom.run_interleaved, planned, port, inputs, load=load)
    _, summary = _infer(planned, output, run_on_board)
    _show(summary, render.board_run, as_json)


@app.command()
def boards(as_json: options.Json = False) -> None:
    """List the boards."""
    _show({"boards": convloom.list_boards()}, render.boards, as_json)


def _mention_changed(paths: Sequence[Path]) -> None:
    for path in paths:
        typer.echo(
            f"{printable(path)} is not as convloom wrote it, and is left as it is. --force writes it anew.", err=True
        )


def _check_apart(outputs: Sequence[Path] | None, inputs: Sequence[Path] | None, calibrate: Path | None) -> None:
    """Refuses an --output that is also a file of samples."""
    sources = list(inputs or ())
    if calibrate:
        sources.append(calibrate)
    for output in outputs or ():
        for source in sources:
            if realpath(output) == realpath(source):
                raise ConvloomError(f"The results would replace the samples in {source}. Give another --output.")


def _check_exact(summary: Summary) -> None:
    """Fails a simulation in which the hardware differs from the numpy model, or that from the framework's runtime."""
    if summary["mismatches"]:
        raise ConvloomError(
            f"The hardware differs from the model, first at {summary['first_mismatch']}. "
            "This is a fault in convloom: please report it, with the model."
        )
    for model_results in summary.get("results", [summary]):
        runtime = model_results["runtime"]
        if runtime and runtime["failures"]:
            raise ConvloomError(
                f"{model_results['model']} differs from {runtime['name']}, first at layer "
                f"{runtime['failures'][0]}. docs/operators.md and docs/onnx.md list the known causes."
            )


def _infer(
    planned: "convloom.Plan | StoredPlan", outputs: Sequence[Path] | None, infer: Callable[..., list[Result]]
) -> tuple[list[Result], Summary]:
    """Calls `infer`, which simulates or runs the plan, and saves each model's results. The paths are checked first."""
    from convloom.results import joint_summary  # these import numpy
    from convloom.samples import check_output_path, write_outputs

    if outputs and len({realpath(path) for path in outputs}) != len(planned.models):
        raise ConvloomError(f"Give a different --output for each of the {len(planned.models)} models, or none.")
    for model, path in zip(planned.models, outputs or (), strict=False):
        check_output_path(path, len(model.graph.outputs))
    with progress_on_stderr() as progress:
        results = infer(progress=progress)
    for model_results, path in zip(results, outputs or (), strict=False):
        write_outputs(path, model_results.all_outputs)
    return results, joint_summary(results)


def _show(summary: Summary, show: Callable[[Summary], None], as_json: bool) -> None:
    try:
        if as_json:
            typer.echo(json.dumps(summary))
        else:
            show(summary)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail again as it ends
        raise write_refusal("to standard output", error, "send it elsewhere") from error
