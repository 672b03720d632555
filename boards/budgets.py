"""Budgets in place of boards, for chips that convloom cannot build for. A budget's text is also its name."""

import re
from dataclasses import dataclass

from convloom.boards.catalog import find_board, is_budget
from convloom.boards.chips import ECP5_RAM_SHAPES
from convloom.hw.memory_port import PORT_BYTES
from convloom.model.errors import ConvloomError
from convloom.planner.target.budget import Budget, Memory, Resources
from convloom.planner.target.sdram import BEAT_CYCLES, X16, Sdram

_LEAST = {"multipliers": 1, "ram": 2, "bandwidth": 20, "port": 0, "luts": 1}
_REQUIRED = {"multipliers", "ram"}
_BLOCK_KIB = 2  # an 18 Kbit block RAM, without its parity bits
# The LUTs of a budget that names none, about as on ECP5.
_BASE_LUTS = 12_000
_LUTS_PER_MULTIPLIER = 450
_CLOCK_MHZ = 100
# What stands for a budget's memory behind each width of port. Each has 32 MiB.
_SDRAMS = {4: X16, 8: Sdram(word_bits=32, banks=4, rows=8192), 16: Sdram(word_bits=64, banks=4, rows=4096)}
_SETTING = re.compile(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*")


def budget_name(text: str) -> str:
    """The canonical spelling of a budget: in small letters, with no spaces, and with its keys in a fixed order."""
    return ",".join(f"{key}={value}" for key, value in _parse(text).items())


def find_budget(name: str, clock_mhz: float | None = None) -> Budget:
    """The budget of the board with this name, or the one that the name spells out."""
    if not is_budget(name):
        return find_board(name).budget
    settings = _parse(name)
    multipliers = settings["multipliers"]
    luts = settings.get("luts", _BASE_LUTS + _LUTS_PER_MULTIPLIER * multipliers)
    memory = None
    if "bandwidth" in settings:
        bandwidth = settings["bandwidth"]
        engine_mhz = clock_mhz or _CLOCK_MHZ
        memory = _memory(bandwidth, engine_mhz, settings.get("port") or _port_for(bandwidth / engine_mhz))
    return Budget(
        name=budget_name(name),
        chip=Resources(luts, multipliers, block_rams=settings["ram"] // _BLOCK_KIB),
        reserved=Resources(luts=1500, multipliers=0, block_rams=0),  # for the bus wrapper
        ram_shapes=ECP5_RAM_SHAPES,
        clock_mhz=_CLOCK_MHZ,
        clock_range_mhz=(10, 1000),
        memory=memory,
    )


@dataclass(frozen=True)
class _StatedMemory(Memory):
    """It is known only by its bandwidth, which a narrower port gets too, if its beats can carry that."""

    megabytes_per_second: int
    engine_mhz: float

    def port_choices(self, m: int) -> list[int]:
        """Only the widest, since the user's bus is made for it."""
        return super().port_choices(m)[:1]

    def for_port(self, most_bytes: int) -> Memory:
        return _memory(self.megabytes_per_second, self.engine_mhz, min(most_bytes, self.port_bytes))


def _port_for(bytes_per_cycle: float) -> int:
    """The narrowest that carries them, or else the widest."""
    return next((port_bytes for port_bytes in PORT_BYTES if port_bytes >= bytes_per_cycle), max(PORT_BYTES))


def _memory(megabytes_per_second: int, engine_mhz: float, port_bytes: int) -> Memory:
    """An SDRAM of this peak bandwidth, or of a beat a cycle if that is less, since a core can move no more."""
    memory_mhz = BEAT_CYCLES * min(megabytes_per_second / port_bytes, engine_mhz)
    return _StatedMemory(
        bytes=32 * 2**20,
        clock_mhz=memory_mhz,
        clock_range_mhz=(memory_mhz, memory_mhz),
        reserved=Resources(luts=400, multipliers=0, block_rams=1),
        widening=Resources(luts=300, multipliers=0, block_rams=1),
        sdram=_SDRAMS[port_bytes],
        port_bytes=port_bytes,
        megabytes_per_second=megabytes_per_second,
        engine_mhz=engine_mhz,
    )


def _parse(text: str) -> dict[str, int]:
    matches = [_SETTING.fullmatch(part) for part in text.lower().split(",")]
    settings = {match[1]: int(match[2]) for match in matches if match}
    malformed_or_repeated = len(settings) < len(matches)
    if malformed_or_repeated or not _REQUIRED <= settings.keys() <= _LEAST.keys():
        raise ConvloomError(
            "--budget takes multipliers=N,ram=KIB and perhaps bandwidth=MB_A_SECOND, port=BYTES and luts=N, in whole "
            f"numbers, such as multipliers=90,ram=200,bandwidth=400; not '{text}'."
        )
    for key, value in settings.items():
        if value < _LEAST[key]:
            advice = "Give more" if key in _REQUIRED else "Give more, or leave it out"
            raise ConvloomError(f"A budget's {key} must be at least {_LEAST[key]}, not {value}. {advice}.")
    if "port" in settings:
        _check_port(settings["port"], settings.get("bandwidth", 0))
    return {key: settings[key] for key in _LEAST if key in settings}


def _check_port(port_bytes: int, megabytes_per_second: int) -> None:
    if port_bytes not in PORT_BYTES:
        raise ConvloomError(f"A budget's port must be 4, 8 or 16 bytes, not {port_bytes}.")
    least = _LEAST["bandwidth"] * port_bytes // min(PORT_BYTES)  # as many beats a second as the slowest memory's
    if megabytes_per_second < least:
        raise ConvloomError(f"A port of {port_bytes} bytes needs a bandwidth of at least {least}. Give that too.")
