"""What goes with a core on a bus: the register map, the C driver, Programs as headers, and a test bench."""

import os
import re
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from amaranth import Shape
from amaranth.lib import wiring
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from numpy.typing import NDArray

from convloom.boards.bus import register_map
from convloom.boards.bus.bus_core import bus_signature
from convloom.boards.bus.frame_guard import ALL_BYTES
from convloom.hw.ports import BEAT_BYTES, Status
from convloom.model import golden
from convloom.planner.codegen.program import offsets
from convloom.planner.memory.paging import StreamedSchedule
from convloom.planner.pipeline import Compiled
from convloom.planning import CompiledModel, Plan

TEMPLATES = Path(__file__).with_name("templates")
_SAMPLES = 2  # of each model, in the test bench
_LAST = 1 << BEAT_BYTES  # marks a frame's last vector, above the flags for its bytes
_SLACK = 20  # times the cycles that the bench should take, before it gives up


class Known(NamedTuple):
    """Samples of a model, and what the core must answer: a row for each."""

    frames: NDArray[np.uint32]
    answers: NDArray[np.uint8]
    meaningful: NDArray[np.bool_]  # which bytes of an answer are not padding


KnownByModel = Mapping[CompiledModel, Known]  # for the models of one Program


def known_answers(model: CompiledModel) -> Known:
    inputs = [samples[:_SAMPLES] for samples in model.samples(None).inputs]
    values = golden.run(model.graph, inputs, model.design.scale_bits)
    answer_bytes = model.program.models[model.number].output_bytes
    answers = np.zeros((_SAMPLES, answer_bytes), np.uint8)
    meaningful = np.zeros(answer_bytes, bool)
    results = model.lowered.results
    for tensor, start in zip(results, offsets(results), strict=True):
        place = slice(start, start + tensor.size)
        answers[:, place] = values[tensor].reshape(_SAMPLES, -1).view(np.uint8)
        meaningful[place] = True
    return Known(model.encode(*inputs), answers, meaningful)


def memory_bytes(compiled: Compiled) -> int:
    """What a Program needs off chip, in whole pages."""
    if not isinstance(compiled.schedule, StreamedSchedule):
        return 0
    pages = ceil(compiled.schedule.memory_bytes / register_map.PAGE_BYTES)
    return pages * register_map.PAGE_BYTES


def bus_files(plan: Plan, programs: Mapping[str, Compiled], bus: str, name: str) -> dict[str, bytes]:
    """All the files but the core's Verilog. `programs` are by the names of their files."""
    known: dict[Compiled, KnownByModel] = {}
    for compiled in programs.values():
        known[compiled] = {model: known_answers(model) for model in plan.models if model.compiled is compiled}
    files = register_files() | _bench(plan, known, bus, f"{name}_{bus}")
    for driver_file in ("convloom.h", "convloom.c"):
        files[driver_file] = (TEMPLATES / driver_file).read_bytes()

    symbols: set[str] = set()
    for program_file, compiled in programs.items():
        identifier = re.sub("[^A-Za-z0-9]", "_", Path(program_file).stem).lower()
        symbol = f"{name}_{identifier}"
        while symbol in symbols:
            symbol += f"_{len(symbols) + 1}"
        symbols.add(symbol)
        files[f"{program_file}.h"] = _header(compiled, known[compiled], symbol)
    return files


def register_files() -> dict[str, bytes]:
    """The register map, as a page of text and as a C header."""
    values = {
        "registers": register_map.REGISTERS,
        "states": list(Status),
        "version": register_map.VERSION,
        "page_bytes": register_map.PAGE_BYTES,
    }
    return {template: _render(template, **values) for template in ("registers.md", "convloom_registers.h")}


def _header(compiled: Compiled, known_by_model: KnownByModel, symbol: str) -> bytes:
    """A Program as a C header, with a sample of each model and its answer."""
    program = compiled.program
    first_beat = 1 if len(known_by_model) > 1 else 0  # with several models, a frame begins with the model's number
    models = []
    for model, known in known_by_model.items():
        sample_bytes = program.models[model.number].input_bytes
        sample = known.frames[0, first_beat:].tobytes()[:sample_bytes]
        models.append({"name": model.graph.name, "sample": sample, "answer": known.answers[0].tobytes()})
    return _render(
        "program.h",
        symbol=symbol,
        models=models,
        words=_words(compiled).tolist(),
        design_id=program.design_id,
        memory_bytes=memory_bytes(compiled),
    )


def _bench(plan: Plan, known: Mapping[Compiled, KnownByModel], bus: str, top: str) -> dict[str, bytes]:
    """The test bench, and its file of vectors. It makes a run for each Program."""
    vectors: list[str] = []
    runs = []
    cycles = 0
    for compiled, known_by_model in known.items():
        edges = [len(vectors)]  # where the run's Program, samples and answers begin, and where it ends
        for section in _run_vectors(compiled, known_by_model):
            vectors += section
            edges.append(len(vectors))
        runs.append(edges)
        cycles += _SAMPLES * sum(compiled.prediction.latencies)
    port_bytes = plan.design.port_bytes if plan.design.memory else None
    bench = _render(
        "bench.v",
        top=top,
        bus=bus,
        ports=_ports(bus, port_bytes),
        port_bytes=port_bytes,
        registers={register.name: register for register in register_map.REGISTERS},
        ready=Status.READY.value,
        memory_bytes=max(memory_bytes(compiled) for compiled in known),
        vector_count=len(vectors),
        runs=runs,
        patience=_SLACK * (cycles + 8 * len(vectors)),
    )
    return {f"{top}_tb.v": bench, f"{top}_tb.hex": "".join(vectors).encode()}


def _ports(bus: str, port_bytes: int | None) -> list[dict[str, Any]]:
    """The core's ports, and whether the bench drives each."""
    return [
        {"name": "_".join(path), "width": Shape.cast(member.shape).width, "driven": member.flow == wiring.In}
        for path, member in bus_signature(bus, port_bytes).members.flatten()
        if member.is_port
    ]


def _run_vectors(compiled: Compiled, known_by_model: KnownByModel) -> tuple[list[str], list[str], list[str]]:
    """The vectors of a Program, of its models' samples, and of their answers."""
    samples = []
    answers = []
    for known in known_by_model.values():
        for frame, answer in zip(known.frames, known.answers, strict=True):
            samples += _vectors(frame)
            answers += _vectors(answer, known.meaningful)
    return _vectors(_words(compiled)), samples, answers


def _words(compiled: Compiled) -> NDArray[np.uint32]:
    return np.frombuffer(compiled.program.to_bytes(), "<u4")


def _vectors(frame: NDArray[Any], meaningful: NDArray[np.bool_] | None = None) -> list[str]:
    """A line of hex for each word of a frame: `_LAST` and a flag for each byte that means something, then the word."""
    padding = (0, -frame.nbytes % BEAT_BYTES)
    words = np.pad(frame.view(np.uint8), padding).view("<u4")
    if meaningful is None:
        flags = np.full(len(words), ALL_BYTES)
    else:
        byte_flags = 1 << np.arange(BEAT_BYTES)
        flags = np.pad(meaningful, padding).reshape(-1, BEAT_BYTES) @ byte_flags
    flags[-1] |= _LAST
    return [f"{flag:02x}{word:08x}\n" for flag, word in zip(flags.tolist(), words.tolist(), strict=True)]


def _c_string(text: str) -> str:
    """A C string literal. Every byte that could end it, begin a trigraph or upset a compiler is written in octal."""
    escaped = re.sub(rb"[^\w .+-]", lambda match: b"\\%03o" % ord(match[0]), os.fsencode(text))
    return f'"{escaped.decode()}"'


def _render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["c_string"] = _c_string
    return environment.get_template(template).render(values).encode()
