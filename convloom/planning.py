"""`plan` chooses the hardware for some models. Its result, a `Plan`, holds that Design and each `CompiledModel`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from amaranth.lib import wiring

from convloom.boards.board import Board
from convloom.boards.budgets import budget_name, find_budget
from convloom.boards.bus.bus_core import BusCore
from convloom.boards.catalog import find_board, is_budget, is_listed
from convloom.boards.own import given_board, stored_board
from convloom.explaining import engine_table, layer_table, traffic_and_limit
from convloom.hosting import HostedModel, samples_of
from convloom.hw.config import Shape
from convloom.hw.ports import MAX_ENGINES, MAX_MODELS
from convloom.model.errors import ConvloomError
from convloom.model.files import FilePath
from convloom.model.graph import Graph
from convloom.model.text import printable
from convloom.planner.allocation.problem import Outcome
from convloom.planner.codegen.program import Program
from convloom.planner.design import Design, RetiredDesign
from convloom.planner.lowering.lower import Lowered
from convloom.planner.mapping.schedule import Schedule
from convloom.planner.migration import migrate
from convloom.planner.pipeline import Compiled, backend_of, compile_graphs
from convloom.planner.request import Request
from convloom.planner.target.budget import Budget, Resources
from convloom.samples import Samples, Source
from convloom.sources import Origin, open_models
from convloom.stored import StoredPlan
from convloom.summary import Summary

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompiledModel(HostedModel):
    """One model of a plan."""

    compiled: Compiled  # shared by all the models of one Program
    number: int  # in its Program
    origin: Origin

    @property
    def design(self) -> Design:
        return self.compiled.design

    @property
    def schedule(self) -> Schedule:
        return self.compiled.schedule

    @property
    def lowered(self) -> Lowered:
        return self.schedule.models[self.number]

    @property
    def program(self) -> Program:
        return self.compiled.program

    @property
    def predicted_cycles(self) -> int:
        return self.compiled.prediction.latencies[self.number]

    def layers(self, **counters: Sequence[Sequence[int]]) -> list[Summary]:
        """What `plan` shows of each layer, and the sums of these counters, which are listed by engine and entry."""
        return layer_table(self.schedule, self.compiled.prediction, self.number, counters)

    def summary(self) -> Summary:
        return super().summary() | {
            "predicted_cycles": self.predicted_cycles,
            "predicted_interval": self.compiled.prediction.interval,
            "layers": self.layers(),
        }


@dataclass(frozen=True)
class Plan:
    """A Design and the models that are compiled for it: what is simulated, exported, built and run."""

    design: Design
    models: tuple[CompiledModel, ...]
    folder: Path | None = None  # where the Design is stored, if it is
    required_mhz: float | None = None  # the clock that was asked for, which a build must meet
    outcomes: tuple[Outcome, ...] = ()  # of the search for several engines
    own_board: Board | None = None  # if the user gave one
    stored: StoredPlan | None = None  # if the Design was migrated: what `run` and `write_flash` take in its place
    refusal: ConvloomError | None = None  # if the models fit only the Design that this one was migrated from

    def __post_init__(self) -> None:
        if isinstance(self.design, RetiredDesign):
            origins = tuple(model.origin for model in self.models)
            object.__setattr__(self, "stored", StoredPlan(self.design, origins, self.own_board))
            object.__setattr__(self, "design", _migrated(self.design, self.own_board))

    def check_compiled(self) -> None:
        """Raises the refusal that `plan` held back for the sake of `run` and `write_flash`."""
        if self.refusal:
            raise self.refusal

    @property
    def board(self) -> Board:
        return stored_board(self.design, self.own_board)

    @property
    def budget(self) -> Budget:
        return _budget(self.design, self.own_board)

    @property
    def programs(self) -> list[Compiled]:
        """One for each model, or just one if the models are interleaved."""
        self.check_compiled()
        return list(dict.fromkeys(model.compiled for model in self.models))

    @property
    def compiled(self) -> Compiled:
        """The only Program. A plan with several is refused."""
        if len(self.programs) > 1:
            raise ConvloomError(
                "This plan has a Program for each model. Plan them with interleave=True, or plan one of them for "
                "this Design: design=plan.design."
            )
        return self.programs[0]

    @property
    def program(self) -> Program:
        return self.compiled.program

    @property
    def model(self) -> CompiledModel:
        """The only model. A plan with several is refused."""
        self.check_compiled()
        if len(self.models) > 1:
            raise ConvloomError("This plan has several models. Plan one of them for its Design: design=plan.design.")
        return self.models[0]

    def samples(self, inputs: Sequence[Source | None] | None) -> list[Samples]:
        return samples_of(self.models, inputs)

    @property
    def resources(self) -> Resources:
        """What the whole bitstream is predicted to take."""
        return backend_of(self.design).resources(self.design, self.budget)

    def core(self, bus: str | None = None) -> wiring.Component:
        """The accelerator, as an Amaranth component: bare, or on an "axi" or "wishbone" `bus`."""
        design = self.design
        if bus and design.flash_address:
            raise ConvloomError(
                f"This Design reads weights from the flash of {design.board}, which a bus core cannot. Leave out "
                "--bus, or plan for a --budget."
            )
        core = backend_of(design).core(design)
        return core if bus is None else BusCore(core, bus)

    @property
    def core_key(self) -> str:
        """Tells cores apart in the cache."""
        return f"{self.design.id} {self.design.engines}"

    def with_design(self, design: Design, folder: Path) -> "Plan":
        """The same plan, once its Design is stored in `folder`. A build may have changed the clock and baud rate."""
        programs = {compiled: replace(compiled, design=design) for compiled in self.programs}
        models = tuple(replace(model, compiled=programs[model.compiled]) for model in self.models)
        return replace(self, design=design, models=models, folder=folder, stored=None)

    def summary(self) -> Summary:
        """What `--json` prints. Cycles at the top are for one input to each model."""
        design = self.design
        budget = self.budget
        models = [model.summary() | traffic_and_limit(model.compiled, model.number, budget) for model in self.models]
        layers = [layer for model in models for layer in model["layers"]]
        interval = sum(compiled.prediction.interval for compiled in self.programs)
        return {
            "board": design.board,
            "design_id": design.id,
            "clock_mhz": design.clock_mhz,
            "memory_mhz": design.memory_mhz,
            "port_bytes": design.port_bytes if design.memory else None,
            "baud": design.baud,
            "objective": design.objective,
            **engine_table(design, layers, interval),
            "tasks_in_flight": max(compiled.schedule.stages for compiled in self.programs),
            "interleaved": len(self.programs) < len(self.models),
            "scale_bits": design.scale_bits,
            "predicted_resources": asdict(self.resources),
            "chip": asdict(budget.chip),
            "host_ops": [name for model in models for name in model["host_ops"]],
            "predicted_cycles": sum(model["predicted_cycles"] for model in models),
            "predicted_interval": interval,
            "models": models,
        }


def plan(
    *models: FilePath | Graph,
    board: FilePath | Board | None = None,
    budget: str | None = None,
    design: FilePath | Design | RetiredDesign | None = None,
    objective: str | None = None,
    engines: int | None = None,
    ctc_interval: float | None = None,
    interleave: bool = False,
    shape: tuple[int, int, int] | None = None,
    clock_mhz: float | None = None,
    memory_mhz: float | None = None,
    scale_bits: int | None = None,
    calibrate: Source | None = None,
    min_snr: float | None = None,
) -> Plan:
    """Chooses a Design on `board` that runs all the models, or compiles them for a `design` made earlier.

    No model means the built-in example. `shape` fixes X, M and C; `scale_bits=8` trades exactness for size.
    Each model gets a Program of its own, unless they `interleave`, and so share one.
    `memory_mhz` slows the off-chip memory, which a Design uses only if its models do not fit on chip.
    Float models are quantized with the samples in `calibrate`, and saved beside their files. A result with under
    `min_snr` dB of signal to noise is refused.
    A `budget`, such as "multipliers=90,ram=200", stands in for a board.
    `board` may be the user's own, as a Board or its file. Give that with `design` too, to build or load it again.
    A `design` of an earlier format is migrated, but `run` and `write_flash` keep to what its folder holds.
    """
    named_board = None if board is None else given_board(board)
    own_board = named_board if named_board and not is_listed(named_board) else None
    # Beside a Design, the user's own board only says where its pins are.
    plans_for_board = board is not None and not (own_board and design is not None)
    _check_one_target(board=plans_for_board, budget=budget is not None, design=design is not None)
    hardware_options = (engines, ctc_interval, shape, clock_mhz, memory_mhz, scale_bits)
    if design is not None and any(option is not None for option in hardware_options):
        raise ConvloomError("A Design's engines, clocks and scale bits are fixed. Leave them out, or give --board.")
    _check_steering(objective, engines, ctc_interval, shape)
    if interleave and len(models) > MAX_MODELS:
        raise ConvloomError(f"At most {MAX_MODELS} models can be interleaved, not {len(models)}. Give fewer.")

    folder = None
    if design is not None and not isinstance(design, Design | RetiredDesign):
        folder = Path(design) if Path(design).is_dir() else Path(design).parent
        design = Design.load(Path(design))
    retired = None
    if isinstance(design, RetiredDesign):
        retired = design
        design = _migrated(retired, own_board)
        folder = None
    target: Request | Design
    if design is None:
        request = _request(named_board, budget, scale_bits, clock_mhz, memory_mhz)
        target = replace(request, objective=objective or "latency", engines=engines, interval=ctc_interval, shape=shape)
    else:
        _budget(design, own_board)  # refuses a board that is not this Design's
        target = design
        if objective not in (None, design.objective):
            target = replace(design, objective=objective, strategies=())

    origins = open_models(models, calibrate, min_snr)
    stored = StoredPlan(retired, tuple(origins), own_board) if retired else None
    try:
        programs, outcomes = compile_graphs([origin.graph for origin in origins], target, interleave=interleave)
    except ConvloomError as refusal:
        if design and stored and stored.is_complete():
            return Plan(design, (), own_board=own_board, stored=stored, refusal=refusal)
        raise
    design = design or programs[0].design
    if own_board:
        design = replace(design, chip=own_board.chip)
    return Plan(
        design=design,
        models=_compiled_models(programs, design, origins),
        folder=folder,
        required_mhz=clock_mhz,
        outcomes=outcomes,
        own_board=own_board,
        stored=stored,
    )


def plan_for_bitstream(
    *models: FilePath, design: FilePath, board: FilePath | None, calibrate: Source | None, min_snr: float | None
) -> Plan | StoredPlan:
    """What `run` and `write_flash` need, and no more: a Design of an earlier format is not migrated."""
    loaded = Design.load(Path(design))
    if isinstance(loaded, Design):
        return plan(*models, design=design, board=board, interleave=True, calibrate=calibrate, min_snr=min_snr)
    own_board = None if board is None else given_board(board)
    _check_one_target(board=bool(own_board and is_listed(own_board)), budget=False, design=True)
    _budget(loaded, own_board)  # refuses a board that is not this Design's
    return StoredPlan(loaded, tuple(open_models(models, calibrate, min_snr)), own_board)


def _migrated(retired: RetiredDesign, own_board: Board | None) -> Design:
    design = migrate(retired, _budget(retired, own_board))
    _log.warning(
        printable(
            f"Design {retired.id:08x} in {retired.folder} has format {retired.format}, and is migrated to Design "
            f"{design.id:08x}, which needs a new bitstream. The folder stays as it is, and `run` and `flash` still "
            "use its bitstream and Programs."
        )
    )
    return design


def _compiled_models(
    programs: Sequence[Compiled], design: Design, origins: Sequence[Origin]
) -> tuple[CompiledModel, ...]:
    """Pairs each model of each Program with its origin. Both are in the order in which the user gave the models."""
    models: list[CompiledModel] = []
    remaining_origins = iter(origins)
    for program in programs:
        compiled = replace(program, design=design)
        for number in range(len(program.schedule.models)):
            models.append(CompiledModel(compiled, number, next(remaining_origins)))
    return tuple(models)


def _request(
    board: Board | None, budget: str | None, scale_bits: int | None, clock_mhz: float | None, memory_mhz: float | None
) -> Request:
    """Asks for new hardware on a board or, without one, within a budget."""
    if scale_bits not in (None, 8, 31):
        raise ConvloomError(f"--scale-bits must be 31, which is exact, or 8; not {scale_bits}.")
    available = board.budget if board else find_budget(budget_name(str(budget)), clock_mhz)
    if clock_mhz is not None:
        available.check_clock(clock_mhz)
    if memory_mhz is not None:
        memory_mhz = (board or find_board(available.name)).memory_clock(memory_mhz)
    return Request(
        budget=available,
        scale_bits=scale_bits or 31,
        clock_mhz=float(clock_mhz or available.clock_mhz),
        memory_mhz=memory_mhz,
    )


def _budget(design: Design | RetiredDesign, own_board: Board | None) -> Budget:
    """The resources that a Design was planned within."""
    if is_budget(design.board) and not own_board:
        return find_budget(design.board)
    return stored_board(design, own_board).budget


def _check_one_target(*, board: bool, budget: bool, design: bool) -> None:
    if [board, budget, design].count(True) != 1:
        raise ConvloomError(
            "Give either --board or --budget, to plan new hardware, or --design, to use hardware made earlier."
        )


def _check_steering(
    objective: str | None, engines: int | None, interval: float | None, shape: tuple[int, int, int] | None
) -> None:
    """Refuses values that are out of range, of the options that steer the search."""
    if objective not in (None, "latency", "throughput"):
        raise ConvloomError(f"--objective must be latency or throughput, not '{objective}'.")
    if engines is not None and not 1 <= engines <= MAX_ENGINES:
        raise ConvloomError(f"--engines must be from 1 to {MAX_ENGINES}, not {engines}.")
    if interval is not None and not interval >= 0:
        raise ConvloomError(f"--ctc-interval must be 0 or more, not {interval:g}.")
    if shape is not None:
        try:
            Shape(*shape, q=1)
        except ValueError as error:
            text = ",".join(map(str, shape))
            raise ConvloomError(f"There is no shape {text}: {error}. Give another --shape, or none.") from error
