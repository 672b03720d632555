"""What a new Design is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from convloom.hw.memory_port import PORT_BYTES
from convloom.model.errors import ConvloomError
from convloom.planner.mapping.assignment import Models, name_of
from convloom.planner.target.budget import Budget
from convloom.planner.target.sdram import MemoryTiming


@dataclass(frozen=True, kw_only=True)
class Request:
    budget: Budget
    scale_bits: int
    clock_mhz: float
    memory_mhz: float | None = None
    objective: str = "latency"
    engines: int | None = None
    interval: float | None = None  # how far the CTCs in a group may lie apart
    shape: tuple[int, int, int] | None = None  # X, M and C, if the user has chosen them
    programs: Sequence[Models] = ()  # each is loaded in turn, and the models of one run interleaved

    @property
    def models(self) -> Models:
        """Of all the Programs."""
        return tuple(model for models in self.programs for model in models)

    @property
    def memory(self) -> MemoryTiming:
        """At its quickest, behind the widest port."""
        return self.memory_for(max(PORT_BYTES))

    def memory_for(self, most_bytes: int) -> MemoryTiming:
        """Behind the widest port that it serves, up to `most_bytes`."""
        assert self.budget.memory
        memory = self.budget.memory.for_port(most_bytes)
        return MemoryTiming(self.clock_mhz, self.memory_mhz or memory.clock_mhz, memory.sdram, memory.port_bytes)

    def too_large(self, lack: str) -> ConvloomError:
        return ConvloomError(
            f"{name_of(self.models)} is too large for {self.budget.name}: it needs {lack}. "
            "Choose a larger board or a smaller model."
        )
