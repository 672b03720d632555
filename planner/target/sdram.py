"""How long the SDRAM takes over a transfer.

A row here is an SDRAM row. The constants count cycles of the memory's clock, unless their names say otherwise.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

FASTEST_MHZ = 400 / 3  # a cycle of 7.5 ns, which every listed chip is rated for
BEAT_CYCLES = 2
REFRESH_BATCH = 4  # refreshes that share one closing and opening of the rows
REFRESH_US = 7.8  # for one refresh, on average
REFRESH_NS = 70  # tRFC

_SLOWEST_COUNTED_MHZ = 100  # a slower clock waits as many cycles, which the controller's pipeline needs
_REOPEN_CYCLES = 8  # to close the rows for a batch of refreshes, and to open one again
_OPEN_CYCLES = 8  # to change a bank's row. The burst before hides them, unless it is in that bank.
_ROW_CYCLES = 10  # the least from one change of row to the next
_WRITE_CYCLES = 7.5  # a write's start, less the beats that still wait in the queue at its end
_QUEUED_BEATS = 15
_LONG_TRANSFER_BEATS = 1024  # which shows the steady rate

# These three add up to a read's latency.
_READ_CYCLES = 23
_READ_ENGINE_CYCLES = 5
_BOARD_US = 0.03

_ALLOWED = {"word_bits": (16, 32, 64), "banks": (2, 4), "rows": (2048, 4096, 8192), "first_refreshes": (4, 8)}


@dataclass(frozen=True)
class Sdram:
    """A board's SDR SDRAM, or its chips side by side. Only a budget's memory has words of 64 bits."""

    word_bits: int
    banks: int
    rows: int  # in a bank
    first_refreshes: int = 8  # the least that it needs at start-up; the controller gives every chip 8

    def __post_init__(self) -> None:
        for name, values in _ALLOWED.items():
            value = getattr(self, name)
            if type(value) is not int or value not in values:
                raise ValueError(f"An SDRAM's {name} must be {' or '.join(map(str, values))}, not {value!r}")

    @property
    def bytes(self) -> int:
        return self.row_bytes * self.banks * self.rows

    @property
    def row_bytes(self) -> int:
        """That are used of each row: a KiB, but at least 256 words, so that no burst crosses a row."""
        return max(1024, 256 * self.word_bits // 8)

    @property
    def port_bytes(self) -> int:
        """Of the port that takes a word in every cycle."""
        return BEAT_CYCLES * self.word_bits // 8

    def check_port(self, port_bytes: int) -> None:
        """A beat is two words or, at half the rate, one."""
        if port_bytes not in (self.port_bytes, self.port_bytes // 2):
            raise ValueError(f"An SDRAM of {self.word_bits} bits cannot serve a port of {port_bytes} bytes")


# The ULX3S's SDRAM.
X16 = Sdram(word_bits=16, banks=4, rows=8192, first_refreshes=4)


def slots_for(nanoseconds: float, memory_mhz: float) -> int:
    """The slots, of a beat each, that cover a limit of the chip."""
    period_ps = round(1e6 / max(memory_mhz, _SLOWEST_COUNTED_MHZ))
    return ceil(1000 * nanoseconds / (BEAT_CYCLES * period_ps))


def refresh_period(memory_mhz: float) -> int:
    """Cycles from one batch of refreshes to the next."""
    return int(REFRESH_BATCH * REFRESH_US * memory_mhz / BEAT_CYCLES) * BEAT_CYCLES


class OpenRows:
    """The row that each bank has open, as far as the ends of the transfers show it."""

    def __init__(self, timing: "MemoryTiming") -> None:
        self._banks = timing.sdram.banks
        self._row_beats = timing.row_beats
        self._row_of_bank: dict[int, int] = {}

    def visit(self, start: int, end: int) -> bool:
        """Notes a transfer from beat `start` to `end`, and says whether it found its first row open."""
        rows = range(start // self._row_beats, (end - 1) // self._row_beats + 1)
        was_open = self._row_of_bank.get(rows[0] % self._banks) == rows[0]
        for row in rows[-self._banks :]:
            self._row_of_bank[row % self._banks] = row
        return was_open


@dataclass(frozen=True)
class MemoryTiming:
    """How long transfers take on average, in cycles of the engine, for a master that never stalls the port.

    A transfer is `runs` runs of `beats` beats. Their starts are `stride` beats apart, or else in unrelated rows.
    """

    engine_mhz: float
    memory_mhz: float
    sdram: Sdram = X16
    port_bytes: int = X16.port_bytes

    @cached_property
    def row_beats(self) -> int:
        return self.sdram.row_bytes // self.port_bytes

    @property
    def bytes_per_cycle(self) -> float:
        """Of a long transfer."""
        return self.port_bytes * _LONG_TRANSFER_BEATS / self.busy_cycles(_LONG_TRANSFER_BEATS)

    def busy_cycles(self, beats: int, runs: int = 1, stride: int | None = None) -> float:
        """What the transfer adds to a queue of others in the same direction."""
        return max(beats * runs, self._chip_cycles(beats, runs, stride) * self._ratio)

    def transfer_cycles(self, beats: int, runs: int = 1, stride: int | None = None, *, write: bool = False) -> float:
        """From an idle port's first command until its last beat has moved. A written beat is then still queued."""
        total_beats = beats * runs
        if not total_beats:
            return 0
        chip_cycles = self._chip_cycles(beats, runs, stride)
        if write:
            port_cycles = total_beats + 1
            if total_beats <= _QUEUED_BEATS:  # the queue takes them all, however slow the chip is
                return port_cycles
            return max(port_cycles, (chip_cycles + _WRITE_CYCLES) * self._ratio)
        latency = (_READ_CYCLES + _BOARD_US * self._chip_mhz) * self._ratio + _READ_ENGINE_CYCLES
        return latency + max(total_beats - 1 + BEAT_CYCLES * self._ratio, chip_cycles * self._ratio)

    @property
    def queued_cycles(self) -> float:
        """For the beats that a write leaves in the queue."""
        return _QUEUED_BEATS * BEAT_CYCLES * self._ratio

    @property
    def opening_cycles(self) -> float:
        """What a transfer saves if its first row is open already."""
        return _OPEN_CYCLES * self._ratio

    @property
    def _ratio(self) -> float:
        """The engine's cycles in one of the memory's."""
        return self.engine_mhz / self.memory_mhz

    @property
    def _chip_mhz(self) -> float:
        """A budget's memory may be faster than any SDRAM. It then takes as many of its cycles as the fastest."""
        return min(self.memory_mhz, FASTEST_MHZ)

    @cached_property
    def _refresh_share(self) -> float:
        """The part of the time that refreshes take from the bursts."""
        batch_cycles = _REOPEN_CYCLES + REFRESH_BATCH * BEAT_CYCLES * slots_for(REFRESH_NS, self._chip_mhz)
        return batch_cycles / refresh_period(self._chip_mhz)

    def _chip_cycles(self, beats: int, runs: int, stride: int | None) -> float:
        """The memory's own cycles: for the beats, for changes of row between runs, and for a share of the refreshes."""
        run_cycles = BEAT_CYCLES * beats
        new_row, same_bank = self._row_change_chances(beats, stride)
        other_bank_wait = max(0.0, new_row * (_OPEN_CYCLES - run_cycles), new_row * _ROW_CYCLES - run_cycles)
        between_runs = same_bank * _OPEN_CYCLES + (1 - same_bank) * other_bank_wait
        return (runs * run_cycles + max(0, runs - 1) * between_runs) / (1 - self._refresh_share)

    def _row_change_chances(self, beats: int, stride: int | None) -> tuple[float, float]:
        """How likely a run is to start in a new row, and in a new row of the bank where the run before it ended."""
        banks = self.sdram.banks
        if stride is None:
            return 1.0, 1 / banks
        rows_crossed = (beats - 1) // self.row_beats
        rows_apart = max(0.0, abs(stride) / self.row_beats - rows_crossed)  # from the row in which a run ends
        nearest_in_same_bank = banks * max(1, round(rows_apart / banks))  # rows go to the banks in turn
        return min(1.0, rows_apart), max(0.0, 1 - abs(rows_apart - nearest_in_same_bank))
