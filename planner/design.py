"""A Design: the hardware that was chosen, its limits, and its file."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from pathlib import Path
from typing import Any

from convloom.hw.compact.config import CompactConfig
from convloom.hw.config import WIDE_WEIGHT_BITS, EngineConfig, as_one_core
from convloom.hw.ports import BEAT_BYTES
from convloom.hw.table import table_of
from convloom.model.errors import ConvloomError
from convloom.model.files import read_within
from convloom.model.limits import DESIGN_BYTES
from convloom.model.text import printable
from convloom.planner import design_schema
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.target.sdram import X16, MemoryTiming, Sdram

FORMAT = 2
COMPACT_FORMAT = 1  # that engine has not changed, so its bitstreams still take new Programs
FILE_NAME = "design.json"
_MOST_ROWS = 2**16  # far more than any chip holds
_UNITS = {
    "map_words": "words of the map buffer",
    "weight_words": "words of the weight buffer",
    "scale_words": "words of the scale buffer",
    "lookup_words": "entries of activation tables",
    "residual_words": "entries of tables for fused ADDs",
    "signals": "signals to other engines",
    "weight_bits": "bits in a weight",
    "rows": "rows of the layer table",
    "sum_bits": "bits in a sum",
    "index_bits": "bits in a loop counter",
    "memory_bytes": "bytes of off-chip memory",
    "pools": "max pool",
}


class ExceedsLimits(ConvloomError):
    """Models need more than a Design has. `exceeded` has a phrase for each limit that they pass."""

    def __init__(self, name: str, exceeded: Sequence[str]) -> None:
        super().__init__(
            f"{name} exceeds this Design's limits: it needs {', '.join(exceeded)}. "
            "Plan a new Design for it, with --board."
        )
        self.exceeded = exceeded


@dataclass(frozen=True)
class Design:
    """The hardware. `design_schema` says how each field is stored."""

    board: str
    engines: tuple[EngineConfig, ...]
    clock_mhz: float  # as planned, or what the PLL makes once it is built
    baud: int | None = None  # of the link, once it is built
    memory_mhz: float | None = None  # of the off-chip memory, if the engines use it
    memory_bytes: int = 0
    objective: str = "latency"
    strategies: tuple[Strategy, ...] = ()  # of the models that it was planned for
    chip: str | None = None  # of a board that is the user's own
    sdram: Sdram = X16  # if the engines use it

    def __post_init__(self) -> None:
        object.__setattr__(self, "engines", as_one_core(self.engines))

    @property
    def scale_bits(self) -> int:
        return self.engines[0].scale_bits

    @property
    def compact(self) -> CompactConfig | None:
        """The engine, if it is a compact one."""
        return self.engines[0] if isinstance(self.engines[0], CompactConfig) else None

    @property
    def flash_address(self) -> int:
        """In bytes, of what the core reads from the board's flash; 0 if it cannot."""
        return BEAT_BYTES * self.compact.flash_address if self.compact else 0

    @property
    def word_bytes(self) -> int:
        return self.engines[0].shape.m

    @property
    def port_bytes(self) -> int:
        return self.engines[0].port_bytes

    @property
    def memory(self) -> MemoryTiming | None:
        return MemoryTiming(self.clock_mhz, self.memory_mhz, self.sdram, self.port_bytes) if self.memory_mhz else None

    @property
    def format(self) -> int:
        return COMPACT_FORMAT if self.compact else FORMAT

    @property
    def id(self) -> int:
        """What the hardware answers to. It changes with anything that changes a Program's meaning."""
        return _id_of(self.format, design_schema.ENGINES.write(self.engines))

    def limits(self, engine: int) -> Requirements:
        """The most that a Program may ask of an engine."""
        config = self.engines[engine]
        return replace(limits_of(config), memory_bytes=self.memory_bytes)

    def check(self, name: str, requirements: Sequence[Requirements]) -> None:
        """Refuses the models of that `name`, if they require more of any engine than it has."""
        exceeded = []
        for engine, required in enumerate(requirements):
            limits = self.limits(engine)
            where = f" on engine {engine}" if len(requirements) > 1 else ""
            for key in design_schema.LIMITS.keys:
                needed = getattr(required, key.attribute)
                limit = getattr(limits, key.attribute)
                if needed > limit:
                    exceeded.append(f"{needed:,} {_UNITS[key.name]}{where} (the limit {key.name} is {limit:,})")
        if exceeded:
            raise ExceedsLimits(name, exceeded)

    def to_json(self) -> str:
        stored = {"format": self.format, "id": self.id}
        stored |= design_schema.Record(Design, design_schema.DESIGN_KEYS).write(self)
        limits = [design_schema.LIMITS.write(self.limits(engine)) for engine in range(len(self.engines))]
        return json.dumps({**stored, "limits": limits}, indent=2)

    @classmethod
    def load(cls, path: str | Path) -> "Design | RetiredDesign":
        """Reads `design.json`, or the folder that holds it."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        advice = "Give a folder that `convloom verilog` or `convloom build` wrote."
        try:
            stored = json.loads(read_within(path, DESIGN_BYTES))
            version = design_schema.Number(1, 2**32, float).read(stored["format"], "format")
            if version not in range(1, FORMAT + 1):
                raise ConvloomError(
                    f"{path} has format {stored['format']}, and this convloom reads up to {FORMAT}. Upgrade convloom."
                )
            design: Design | RetiredDesign
            if version == FORMAT or any(map(design_schema.is_compact, stored["engines"])):
                design = cls(**design_schema.read_keys(design_schema.DESIGN_KEYS, stored))
            else:
                design = RetiredDesign.of(stored, path.parent)
            _check_consistent(design, stored)
        except OSError as error:
            raise ConvloomError(f"Cannot read the Design {path}: {error.strerror}. {advice}") from error
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else printable(error)
            raise ConvloomError(f"{path} is not a Design, or is damaged ({reason}). {advice}") from error
        return design


@dataclass(frozen=True)
class RetiredDesign:
    """A stored Design of hardware that is no longer generated. Its bitstream runs only the Programs beside it.

    Its engines stay as the file has them, since today's classes may not take their values. `migration` converts them.
    """

    stored: dict[str, Any] = field(hash=False, repr=False)  # all of the file
    folder: Path = field(compare=False)
    board: str
    clock_mhz: float
    baud: int | None
    memory_mhz: float | None
    memory_bytes: int
    objective: str
    strategies: tuple[Strategy, ...]
    chip: str | None
    sdram: Sdram

    flash_address = 0  # only a compact engine reads the flash

    @classmethod
    def of(cls, stored: dict[str, Any], folder: Path) -> "RetiredDesign":
        if not stored["engines"] or len(stored["limits"]) != len(stored["engines"]):
            raise ValueError("its limits do not match its engines")
        for limits in stored["limits"]:
            design_schema.Number(0, _MOST_ROWS).read(limits["rows"], "limit of rows")
        keys = [key for key in design_schema.DESIGN_KEYS if key.name != "engines"]
        return cls(stored, folder, **design_schema.read_keys(keys, stored))

    @property
    def engines(self) -> list[dict[str, Any]]:
        return list(self.stored["engines"])

    @property
    def scale_bits(self) -> int:
        return int(self.engines[0]["scale_bits"])

    @property
    def word_bytes(self) -> int:
        return int(self.engines[0]["shape"]["m"])

    @property
    def format(self) -> int:
        return int(self.stored["format"])

    @property
    def id(self) -> int:
        return _id_of(self.format, self.engines)

    def to_json(self) -> str:
        return json.dumps(self.stored, indent=2)


def _id_of(version: int, stored_engines: Sequence[dict[str, Any]]) -> int:
    return zlib.crc32(json.dumps([version, *stored_engines], sort_keys=True).encode())


def _check_consistent(design: Design | RetiredDesign, stored: dict[str, Any]) -> None:
    numbers = set(range(len(design.engines)))
    for strategy in design.strategies:
        same_length = len(strategy.engines) == len(strategy.stages)
        if not (same_length and numbers.issuperset(strategy.engines + strategy.stages)):
            raise ValueError("a strategy does not match its engines")
    if stored["engines"][0]["off_chip"] != (design.memory_mhz is not None):
        raise ValueError("its memory does not match its engines")
    if (design.format, design.id) != (stored["format"], stored["id"]):
        raise ValueError("its id does not match its format and engines")
    if design.memory_bytes > design.sdram.bytes:
        raise ValueError("its memory_bytes are more than its SDRAM has")
    if isinstance(design, Design) and design.memory:
        design.sdram.check_port(design.port_bytes)
    if design.objective not in ("latency", "throughput"):
        raise ValueError("its objective is neither latency nor throughput")


@singledispatch
def limits_of(config: EngineConfig) -> Requirements:
    """What an engine's own hardware holds."""
    table = table_of(config)
    return Requirements(
        map_words=config.maps.depth,
        weight_words=config.weights.depth,
        scale_words=config.scales.depth,
        lookup_words=config.lookup_depth,
        residual_words=config.residual_depth,
        rows=table.rows,
        signals=2**table.progress_bits - 1,
        weight_bits=config.shape.weight_bits,
        sum_bits=config.sum_bits,
        index_bits=config.index_bits,
        pools=1,
    )


@limits_of.register
def _compact_limits(config: CompactConfig) -> Requirements:
    return Requirements(
        map_words=config.map_depth,
        weight_words=config.weight_depth,
        scale_words=config.scale_depth,
        lookup_words=config.lookup_depth,
        weight_bits=WIDE_WEIGHT_BITS,  # a weight of any width is taken digit by digit
        sum_bits=config.sum_bits,
        index_bits=config.index_bits,
        pools=int(config.pool),
    )
