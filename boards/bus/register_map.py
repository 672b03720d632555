"""The registers of a core on a bus. The hardware, the C header, the test bench and the manual all come from here."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from amaranth import Shape
from amaranth.lib import data

from convloom.hw.ports import BEAT_BYTES, CounterIndex, Status

VERSION = 1
PAGE_BYTES = 4096  # what the registers take of the address space, and the unit of the core's share of memory
QUEUE_WORDS = 16  # that can wait behind `program` and `input`, and again behind `output`


class Access(Enum):
    READ = "read"
    WRITE = "write"
    SETTING = "read, write"
    FLAGS = "read, write 1 to clear"


class Field(NamedTuple):
    name: str
    width: int
    text: str


@dataclass(frozen=True)
class Register:
    name: str
    access: Access
    text: str
    fields: tuple[Field, ...] = ()  # from bit 0 up; without any, it is one number

    @property
    def offset(self) -> int:
        return BEAT_BYTES * REGISTERS.index(self)

    @property
    def layout(self) -> data.StructLayout:
        return data.StructLayout({field.name: field.width for field in self.fields})

    def mask(self, *names: str) -> int:
        """The bits of the fields with these names."""
        return sum((2**field.width - 1) << field.offset for name, field in self.layout if name in names)


_STATES = ", ".join(f"{state.value} {state.name.lower().replace('_', ' ')}" for state in Status)
_EVENTS = (
    Field("loaded", 1, "The Program was accepted."),
    Field("output", 1, "Words wait in `output`. It comes back until all are read."),
    Field("result", 1, "The last word of a good result has left, by either way."),
    Field("bad_frame", 1, "A frame had the wrong length, lost a word or named no model. It gets no result."),
    Field("bad_access", 1, "A register access was refused, with an error reply."),
    Field("failed", 1, "The Program was refused, or the memory failed. `status` says which."),
)

REGISTERS = (
    Register("design_id", Access.READ, "The id of the Design, which a Program must be made for."),
    Register(
        "info",
        Access.READ,
        "What this core is.",
        (Field("version", 8, f"Of this map: {VERSION}."), Field("memory", 1, "It needs off-chip memory.")),
    ),
    Register(
        "control",
        Access.WRITE,
        "Commands.",
        (Field("reset", 1, "Aborts all work, and forgets the Program, the events and the counts. Settings stay."),),
    ),
    Register(
        "status",
        Access.READ,
        "The state now.",
        (
            Field("state", Shape.cast(Status).width, f"{_STATES}."),
            Field("resetting", 1, "A reset is under way. It waits for the bursts that have begun."),
            Field("busy", 1, "A frame has begun, and its result has not yet left."),
            Field("last", 1, "The next word in `output` ends a result."),
            Field("void", 1, "That word holds no data, and the result that it ends must be thrown away."),
            Field("room", 8, "Words that `program`, `input` and `input_last` can take now."),
            Field("waiting", 8, "Words that wait in `output`."),
        ),
    ),
    Register(
        "route",
        Access.SETTING,
        "Where frames come from and results go. A change takes effect between two of them.",
        (
            Field("stream_in", 1, "`s_axis` takes frames. `input` always does."),
            Field("stream_out", 1, "Results go to `m_axis`, and not to `output`."),
        ),
    ),
    Register("events", Access.FLAGS, "What has happened.", _EVENTS),
    Register(
        "interrupts",
        Access.SETTING,
        "`irq` is high while an event is set whose bit is set here.",
        tuple(field._replace(text="") for field in _EVENTS),
    ),
    Register("program", Access.WRITE, "The next word of a Program file. One file may follow each reset."),
    Register(
        "input", Access.WRITE, "The next word of a frame, once the state is ready. If the memory fails, it is lost."
    ),
    Register("input_last", Access.WRITE, "The last word of a frame."),
    Register("output", Access.READ, "Takes the next word of a result."),
    Register("results", Access.READ, "The count of good results that have left."),
    Register("bad_frames", Access.READ, "The count of bad frames."),
    Register(
        "counter_index",
        Access.SETTING,
        "Chooses what `counter` shows.",
        (
            Field("index", CounterIndex["index"].width, "2n for the cycles of entry n, 2n + 1 for its map reads."),
            Field("engine", CounterIndex["engine"].width, "The engine."),
        ),
    ),
    Register("counter", Access.READ, "That counter, from the entry's latest run."),
    Register("memory_base", Access.SETTING, "Where the core's memory begins: whole 4 KiB pages, set while empty."),
    Register("memory_size", Access.SETTING, "Its bytes, likewise. A burst beyond them fails, and is not sent."),
)
