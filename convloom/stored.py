"""Finds models' Programs in the folder of a retired Design, for which nothing can be compiled."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from convloom.boards.board import Board
from convloom.boards.budgets import find_budget
from convloom.boards.catalog import is_budget
from convloom.boards.own import stored_board
from convloom.folder import program_stem
from convloom.hosting import HostedModel
from convloom.hw.ports import BEAT_BYTES
from convloom.model.errors import ConvloomError
from convloom.planner.codegen.program import Ends, Program
from convloom.planner.design import FORMAT, RetiredDesign
from convloom.planner.lowering.lower import Lowered, lower
from convloom.sources import EXAMPLE, Origin
from convloom.stored_weights import lacks_weights
from convloom.summary import Summary

_UNPREDICTED = dict.fromkeys(("predicted_cycles", "predicted_interval"))


@dataclass(frozen=True)
class StoredModel(HostedModel):
    """A model, and its place in a stored Program."""

    _design: RetiredDesign
    _lowered: Lowered
    _program: Program
    number: int
    origin: Origin

    @property
    def design(self) -> RetiredDesign:
        return self._design

    @property
    def lowered(self) -> Lowered:
        return self._lowered

    @property
    def program(self) -> Program:
        return self._program

    def summary(self) -> Summary:
        return super().summary() | _UNPREDICTED | {"layers": [], "traffic": None, "limit": None}


@dataclass(frozen=True)
class StoredPlan:
    """As much of a `Plan` as a board needs. The Programs are looked for on first use."""

    design: RetiredDesign
    origins: tuple[Origin, ...]
    own_board: Board | None = None

    @property
    def folder(self) -> Path:
        return self.design.folder

    @property
    def board(self) -> Board:
        return stored_board(self.design, self.own_board)

    @cached_property
    def models(self) -> tuple[StoredModel, ...]:
        loaded: dict[Path, Program] = {}
        return tuple(self._find(origin, loaded) for origin in self.origins)

    @property
    def programs(self) -> list[Program]:
        return list(dict.fromkeys(model.program for model in self.models))

    @property
    def program(self) -> Program:
        """The only Program. A plan with several is refused."""
        if len(self.programs) != 1:
            raise ConvloomError(f"{self.folder} has no Program that these models share. Give one model. {self.advice}")
        return self.programs[0]

    def is_complete(self) -> bool:
        """Whether each model has a Program."""
        try:
            return bool(self.models)
        except ConvloomError:
            return False

    @property
    def new_folder(self) -> str:
        """A name for the migrated Design's folder, as a shell takes it."""
        folder = self.folder if self.folder.name not in ("", "..") else self.folder.resolve()
        return shlex.quote(f"{folder}-format{FORMAT}")

    @property
    def advice(self) -> str:
        """How to get a Design for which models can be compiled."""
        words = ["convloom", "build" if self.design.baud else "verilog"]
        paths = [origin.path or "MODEL" for origin in self.origins]
        if paths != [EXAMPLE]:
            words += map(str, paths)
        words += ["--design", str(self.folder)]
        if self.design.chip:
            words += ["--board", "YOUR_BOARD.py"]
        return (
            f"This Design has format {self.design.format}, for which nothing is compiled any more. Migrate it and "
            f"build it again:\n  {shlex.join(words)} -o {self.new_folder}"
        )

    def summary(self) -> Summary:
        """The keys of a Plan's, with None for what only a compiler for this hardware could tell."""
        design = self.design
        models = [model.summary() for model in self.models]
        budget = find_budget(design.board) if is_budget(design.board) else self.board.budget
        return {
            "board": design.board,
            "design_id": design.id,
            "clock_mhz": design.clock_mhz,
            "memory_mhz": design.memory_mhz,
            "port_bytes": BEAT_BYTES if design.memory_mhz else None,
            "baud": design.baud,
            "objective": design.objective,
            "engines": [
                {name: engine["shape"][name] for name in "xmcq"}
                | {"soft_multipliers": engine["soft"], "limits": limits}
                for engine, limits in zip(design.engines, design.stored["limits"], strict=True)
            ],
            **dict.fromkeys(("ctc_interval", "equilibrium", "tasks_in_flight", "predicted_resources")),
            "interleaved": len(self.programs) < len(self.models),
            "scale_bits": design.scale_bits,
            "chip": asdict(budget.chip),
            "host_ops": [name for model in models for name in model["host_ops"]],
            **_UNPREDICTED,
            "models": models,
        }

    def _find(self, origin: Origin, loaded: dict[Path, Program]) -> StoredModel:
        """The first Program that is named after the model and suits it. `loaded` has those that were read so far."""
        name = origin.graph.name
        lowered = lower(origin.graph, self.design.scale_bits)
        faults = []
        for path, number in self._places(origin):
            if path not in loaded:
                loaded[path] = Program.load(path)
            program = loaded[path]
            fault = self._fault(program, number, lowered)
            if not fault:
                return StoredModel(self.design, lowered, program, number, origin)
            faults.append(f"{path} is not the Program of {name}: {fault}.")
        stored = ", ".join(path.name for path in self._paths) or "none"
        faults.append(f"{self.folder} holds no Program for {name}; it has {stored}.")
        raise ConvloomError(f"{faults[0]} {self.advice}")

    @cached_property
    def _paths(self) -> Sequence[Path]:
        return sorted(self.folder.glob("*.program"))

    def _places(self, origin: Origin) -> Iterator[tuple[Path, int]]:
        """The files that are named after a model, and its number in each. One of all the plan's models comes first."""
        shared_stem = program_stem([other.graph.name for other in self.origins])
        own_stem = program_stem([origin.graph.name])
        for path in self._paths:
            if path.stem == shared_stem:
                yield path, next(number for number, other in enumerate(self.origins) if other is origin)
        # Where models had the same name, the later files end in a number.
        for path in sorted(self._paths, key=lambda path: len(path.stem)):
            if re.fullmatch(rf"{re.escape(own_stem)}(-\d+)*", path.stem):
                yield path, 0
            elif "+" in path.stem:
                yield from ((path, number) for number, part in enumerate(path.stem.split("+")) if part == own_stem)

    def _fault(self, program: Program, number: int, lowered: Lowered) -> str | None:
        """Why the Program cannot have been compiled from this model, if that shows."""
        if program.design_id != self.design.id:
            return "it is for another Design"
        if program.models[number : number + 1] != (Ends.of(lowered.inputs, lowered.results),):
            return "its inputs or results have other sizes"
        if lacks_weights(program, self.design, lowered.graph):
            return "it has other weights"
        return None
