"""Runs a model on a board, through its serial port."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.boards.catalog import BOARDS
from convloom.boards.flash.image import FlashImage
from convloom.boards.link.protocol import DEFAULT_BAUD
from convloom.device.flashing import flash_image
from convloom.device.openfpgaloader import load_bitstream
from convloom.folder import BITSTREAM
from convloom.hosting import HostedModel, samples_of
from convloom.model import golden
from convloom.model.errors import ConvloomError
from convloom.planning import Plan
from convloom.results import Results, tasks_in_turns
from convloom.samples import Arrays, Source, random_inputs
from convloom.serial_link.driver import TIMEOUT_SECONDS, SerialLink
from convloom.sim.checking import Mismatch, check_results
from convloom.stored import StoredPlan
from convloom.summary import Summary

_REPLUG_SECONDS = 5
_RETRAINED = "Most likely the model has changed since its Program was stored."


@dataclass(frozen=True)
class BoardRun(Results):
    """What a board did with one model's samples."""

    seconds: float  # for all samples, with the link and the host's steps
    from_flash: bool  # the board held the Program already

    @property
    def samples_per_second(self) -> float:
        return len(self.outputs) / self.seconds

    def summary(self) -> Summary:
        return super().summary() | {
            "seconds": self.seconds,
            "samples_per_second": self.samples_per_second,
            "from_flash": self.from_flash,
        }


def run(plan: Plan, port: str, inputs: Source | None = None, **options: Any) -> BoardRun:
    """Runs the plan's one model on `inputs`, a file or arrays. The options are `run_interleaved`'s."""
    return run_interleaved(plan, port, [inputs], **options)[0]


def run_interleaved(
    plan: Plan | StoredPlan,
    port: str,
    inputs: Sequence[Source | None] | None = None,
    *,
    load: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> list[BoardRun]:
    """Feeds the board a sample of each model in turn, once it has given one known answer for each.

    With `load`, the bitstream in the Design's folder is put on the board first. The Program is sent, unless the
    board has the very same in its flash. A Design of an earlier format runs the Programs in its folder, one after
    the other, and every answer is checked.
    """
    if isinstance(plan, Plan):
        plan = plan.stored or plan
    models: Sequence[HostedModel] = plan.models
    programs = plan.programs if isinstance(plan, StoredPlan) else [plan.program]
    samples = samples_of(models, inputs)
    link = _link_to(port, plan)
    if load:
        _load_bitstream(plan, link, port, progress)
    outputs: dict[int, Arrays] = {}
    seconds = 0.0
    from_flash = True
    with link:
        for program in programs:
            places = [place for place, model in enumerate(models) if model.program is program]
            progress("Loading the Program")
            from_flash &= _start_program(link, flash_image(program, plan.design), plan.design.id)
            for place in places:
                _check_known_answer(link, plan, models[place])
            start = time.perf_counter()
            answers = _infer(link, [(models[place], samples[place].inputs) for place in places], progress)
            outputs |= {place: models[place].finish(beats) for place, beats in zip(places, answers, strict=True)}
            seconds += time.perf_counter() - start
            if isinstance(plan, StoredPlan):
                for place, beats in zip(places, answers, strict=True):
                    _check_every_answer(plan, models[place], samples[place].inputs, beats, progress)
    return [
        BoardRun(
            plan=plan,
            model=model,
            all_outputs=outputs[place],
            labels=samples[place].labels,
            seconds=seconds,
            from_flash=from_flash,
        )
        for place, model in enumerate(models)
    ]


def _link_to(port: str, plan: Plan | StoredPlan) -> SerialLink:
    """The link, not yet open."""
    design = plan.design
    # No beat moves while the core computes, which a large model does for long.
    if isinstance(plan, StoredPlan):  # which has no prediction, but no engine takes more than a cycle for a product
        cycles = sum(model.graph.macs for model in plan.models)
    else:
        cycles = sum(model.predicted_cycles for model in plan.models)
    computing_seconds = cycles / design.clock_mhz / 1e6
    timeout = TIMEOUT_SECONDS + 2 * computing_seconds
    board = plan.own_board or BOARDS.get(design.board)  # a budget has none
    advice = board.advice if board else ""
    return SerialLink(port, design.baud or DEFAULT_BAUD, timeout=timeout, advice=advice)


def _load_bitstream(plan: Plan | StoredPlan, link: SerialLink, port: str, progress: Callable[[str], None]) -> None:
    if plan.folder is None:
        raise ConvloomError("This plan has no bitstream to load. Plan with design=FOLDER, or use build(...).plan.")
    with link:  # a wrong port is refused before the board is touched
        pass
    progress("Loading the bitstream")
    load_bitstream(plan.folder / BITSTREAM, plan.board)
    _await_port(port)


def _await_port(port: str) -> None:
    """The loader borrows the USB serial chip for JTAG, so the port goes away and comes back."""
    deadline = time.monotonic() + _REPLUG_SECONDS
    while not os.access(port, os.W_OK) and time.monotonic() < deadline:
        time.sleep(0.05)


def _start_program(link: SerialLink, image: FlashImage, design_id: int) -> bool:
    """Gets the board to hold the Program, and tells whether it had that in its flash already."""
    if link.start_stored(image, design_id):
        return True
    if image.data:
        raise ConvloomError("The board's flash does not hold this model's weights. Store them with `convloom flash`.")
    link.load(image.beats, design_id)
    return False


def _check_known_answer(link: SerialLink, plan: Plan | StoredPlan, model: HostedModel) -> None:
    inputs = random_inputs(model.graph, 1, seed=0)
    beats = np.array(link.infer(model.encode(*inputs), model.output_beats))
    mismatch = _first_mismatch(model, inputs, beats, first_sample=0)
    if not mismatch:
        return
    advice = "Load the bitstream again with --load. If that does not help, build with a lower --clock."
    if isinstance(plan, StoredPlan):
        advice = f"{_RETRAINED} {plan.advice}"
    raise ConvloomError(f"The board gives a wrong answer to a known input: {mismatch}. {advice}")


def _check_every_answer(
    plan: StoredPlan, model: HostedModel, inputs: Arrays, beats: NDArray[np.uint32], progress: Callable[[str], None]
) -> None:
    """A stored Program does not say which weights it was compiled from, and one right answer does not prove it."""
    for sample in range(len(beats)):
        progress(f"Checking: {sample + 1} of {len(beats)} samples")
        one = slice(sample, sample + 1)
        if mismatch := _first_mismatch(model, [values[one] for values in inputs], beats[one], sample):
            raise ConvloomError(f"The board differs from {model.graph.name}: {mismatch}. {_RETRAINED} {plan.advice}")


def _first_mismatch(
    model: HostedModel, inputs: Arrays, beats: NDArray[np.uint32], first_sample: int
) -> Mismatch | None:
    expected = golden.run(model.graph, inputs, model.design.scale_bits)
    return next(check_results(model, beats, expected, first_sample), None)


def _infer(
    link: SerialLink, jobs: Sequence[tuple[HostedModel, Arrays]], progress: Callable[[str], None]
) -> list[NDArray[np.uint32]]:
    """Each model's output beats for its inputs. All are of the Program that the board holds."""
    models = [model for model, _ in jobs]
    beats = [model.encode(*inputs) for model, inputs in jobs]
    tasks = tasks_in_turns([len(rows) for rows in beats])
    finished = count(1)
    answers = link.infer(
        [beats[task.model][task.sample] for task in tasks],
        [models[task.model].output_beats for task in tasks],
        lambda: progress(f"Running: {next(finished)} of {len(tasks)} samples"),
    )
    answers_by_model: list[list[NDArray[np.uint32]]] = [[] for _ in models]
    for task, answer in zip(tasks, answers, strict=True):
        answers_by_model[task.model].append(answer)
    return [np.array(its_answers) for its_answers in answers_by_model]
