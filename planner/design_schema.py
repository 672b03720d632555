"""The keys of `design.json`. They are written out here, so that the code's own names are free to change.

To add a field, give it a default that means what Designs meant without it, and a `Key` with `optional=True`. While it
has that default it is left out of the file and of the id, so stored Designs keep theirs. If it cannot have
such a default, raise `FORMAT` in `design`, and give it its migrated value in `migration`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

from convloom.hw.compact.config import CompactConfig, OnePixel
from convloom.hw.config import EngineConfig, PlaceInCore, Shape
from convloom.model.text import printable
from convloom.planner.mapping.assignment import Strategy
from convloom.planner.mapping.schedule import Requirements
from convloom.planner.target.sdram import Sdram


class Form(Protocol):
    """How a value is stored. `read` raises ValueError, with the key's `name`, for one that cannot be right."""

    def write(self, value: Any) -> Any: ...

    def read(self, stored: Any, name: str) -> Any: ...


@dataclass(frozen=True)
class Plain:
    """A value that JSON holds as it is. `convert` is applied to it on reading."""

    convert: Callable[[Any], Any] = lambda stored: stored

    def write(self, value: Any) -> Any:
        return value

    def read(self, stored: Any, name: str) -> Any:
        return self.convert(stored)


@dataclass(frozen=True)
class Number:
    low: int
    high: int
    convert: Callable[[float], float] = round

    def write(self, value: float) -> float:
        return value

    def read(self, stored: Any, name: str) -> float:
        if type(stored) not in (int, float) or not self.low <= stored <= self.high:
            raise ValueError(f"its {name} is not a number from {self.low:,} to {self.high:,}")
        return self.convert(stored)


@dataclass(frozen=True)
class OrNone:
    form: Form

    def write(self, value: Any) -> Any:
        return None if value is None else self.form.write(value)

    def read(self, stored: Any, name: str) -> Any:
        return None if stored is None else self.form.read(stored, name)


@dataclass(frozen=True)
class TupleOf:
    form: Form

    def write(self, values: Sequence[Any]) -> list[Any]:
        return [self.form.write(value) for value in values]

    def read(self, stored: Any, name: str) -> tuple[Any, ...]:
        return tuple(self.form.read(element, name) for element in stored)


AS_IS = Plain()


@dataclass(frozen=True)
class Key:
    name: str  # in the file; it never changes
    form: Form = AS_IS
    field: str = ""  # of the dataclass, if that has another name
    optional: bool = False  # it is left out while the field has its default

    @property
    def attribute(self) -> str:
        return self.field or self.name


@dataclass(frozen=True)
class Record:
    """A dataclass, as an object with these keys in this order."""

    dataclass_type: type
    keys: Sequence[Key]

    def write(self, record: Any) -> dict[str, Any]:
        defaults = {field.name: field.default for field in fields(record)}
        stored = {}
        for key in self.keys:
            value = getattr(record, key.attribute)
            if not (key.optional and value == defaults[key.attribute]):
                stored[key.name] = key.form.write(value)
        return stored

    def read(self, stored: Any, name: str) -> Any:
        values = read_keys(self.keys, stored)
        # A key that is passed over might change what the hardware is.
        if unknown := set(stored).difference(key.name for key in self.keys):
            raise ValueError(f"its {name} has the unknown key {min(unknown)}")
        return self.dataclass_type(**values)


def read_keys(keys: Sequence[Key], stored: Any) -> dict[str, Any]:
    """The values of these keys, by the names of their fields."""
    present = [key for key in keys if not key.optional or key.name in stored]
    return {key.attribute: key.form.read(stored[key.name], key.name) for key in present}


_SHAPE_KEYS = (Key("x"), Key("m"), Key("c"), Key("q"), Key("turns", field="write_slots"), Key("weight_bits"))
_PLACE_IN_CORE = Record(PlaceInCore, (Key("number"), Key("engines"), Key("address_bits")))
_ENGINE_KEYS = (
    Key("ram_shapes", TupleOf(TupleOf(AS_IS))),
    Key("map_depth"),
    Key("weight_depth"),
    Key("scale_depth"),
    Key("table_depth"),
    Key("reuse_depth"),
    Key("sum_bits"),
    Key("index_bits"),
    Key("scale_bits"),
    Key("off_chip"),
    Key("lookup_depth"),
    Key("residual_depth"),
    Key("soft", field="soft_multipliers"),
    Key("hard_scales"),
    Key("seat", _PLACE_IN_CORE, field="in_core"),
    Key("few_partial_sums", optional=True),
    Key("port_bytes", optional=True),
)
FULL_ENGINE = Record(EngineConfig, (Key("shape", Record(Shape, _SHAPE_KEYS)), *_ENGINE_KEYS))
COMPACT_ENGINE = Record(
    CompactConfig, (Key("shape", Record(OnePixel, _SHAPE_KEYS)), *_ENGINE_KEYS, Key("pool"), Key("flash_address"))
)


def is_compact(stored_engine: Any) -> bool:
    return "flash_address" in stored_engine


class _AnyEngine:
    def write(self, config: EngineConfig) -> dict[str, Any]:
        record = COMPACT_ENGINE if isinstance(config, CompactConfig) else FULL_ENGINE
        return record.write(config)

    def read(self, stored: Any, name: str) -> EngineConfig:
        record = COMPACT_ENGINE if is_compact(stored) else FULL_ENGINE
        return record.read(stored, "engine")


ENGINES = TupleOf(_AnyEngine())
STRATEGY = Record(
    Strategy,
    (
        Key("models", Plain(int), field="fingerprint"),
        Key("engines", TupleOf(Plain(int))),
        Key("stages", TupleOf(Plain(int))),
        Key("room", Number(0, 2**32), field="rolling_threshold"),
        Key("fused", Plain(bool), field="fuse_adds"),
    ),
)
SDRAM = Record(Sdram, (Key("word_bits"), Key("banks"), Key("rows"), Key("first_refreshes")))
DESIGN_KEYS = (
    Key("board", Plain(printable)),
    Key("engines", ENGINES),
    Key("clock_mhz", Number(1, 10**4, float)),
    Key("baud", OrNone(Number(1, 10**8))),
    Key("memory_mhz", OrNone(Number(1, 10**4, float))),
    Key("memory_bytes", Number(0, 2**32)),
    Key("objective"),
    Key("strategies", TupleOf(STRATEGY)),
    Key("chip", OrNone(Plain(printable))),
    Key("sdram", SDRAM),
)
LIMITS = Record(
    Requirements,
    (
        Key("map_words"),
        Key("weight_words"),
        Key("scale_words"),
        Key("lookup_words"),
        Key("residual_words"),
        Key("rows"),
        Key("signals"),
        Key("weight_bits"),
        Key("sum_bits"),
        Key("index_bits"),
        Key("memory_bytes"),
        Key("pools"),
    ),
)
