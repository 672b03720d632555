"""The layer table: what one row tells the controller and its units.

A row has a head, which says when it runs, and a job for one unit. Most of a job is a `walk`: the counts and the steps
of a `Nest` of loops. The hardware and the compiler both take their layouts from here.
"""

from functools import cache
from math import ceil
from typing import Any

from amaranth import signed
from amaranth.lib import data, enum
from amaranth.utils import ceil_log2

from convloom.hw.config import EngineConfig
from convloom.hw.lib.address_generator import Fields, Nest
from convloom.hw.lib.buffer import Tiling
from convloom.hw.memory_port import Burst
from convloom.hw.ports import MAX_MODELS, Beat

TILES = ("group", "strip", "tile")  # the outer loops: groups of M output channels, rows of tiles, tiles in a row
SLICE_BITS = 7  # of the count of steps that one word feeds
LOOKUP_WORDS = 256  # in one activation table, or one table of a fused ADD


class Kind(enum.Enum, shape=2):  # type: ignore[call-arg]
    """The unit that a row is for."""

    LOAD = 0  # a stream of bytes into the map buffer
    COMPUTE = 1  # from the map buffer, through the datapath and back
    STORE = 2  # the map buffer into a stream of bytes
    MOVE = 3  # between a buffer and off-chip memory


class Into(enum.Enum, shape=3):  # type: ignore[call-arg]
    """The buffer of a MOVE."""

    TABLE = 0
    WEIGHTS = 1
    SCALES = 2
    LOOKUPS = 3
    RESIDUALS = 4
    MAPS = 5


def buffers(config: EngineConfig) -> dict[Into, Tiling]:
    """The buffers that the engine has."""
    tilings = {Into.TABLE: config.table, Into.WEIGHTS: config.weights, Into.SCALES: config.scales}
    if config.lookup_depth:
        tilings[Into.LOOKUPS] = config.lookups
    if config.residual_depth:
        tilings[Into.RESIDUALS] = config.residuals
    tilings[Into.MAPS] = config.maps
    return tilings


class Table:
    """The layouts and loop nests of one engine's rows. `table_of` makes one for each engine, once."""

    def __init__(self, config: EngineConfig) -> None:
        self._lay_out_reader(config)
        self._lay_out_stepper(config)
        self._lay_out_writer(config)
        self._lay_out_output(config)
        self.taps = data.ArrayLayout(ceil_log2(config.reuse.depth), config.shape.pixels)
        self.compute = Fields(
            {
                "reader": self.reader,
                "stepper": self.stepper,
                "taps": self.taps,  # how far each pixel's word lags behind a step's position in the reuse buffer
                "writer": self.writer,
                "output": self.output,
            }
        )
        self._lay_out_load(config)
        self._lay_out_store(config)
        self._lay_out_move(config)
        self._lay_out_row(config)
        self.rows = config.table.depth // self.row_beats
        self.counters = config.tiling(Beat.width, 2 * self.rows)

    def _lay_out_reader(self, config: EngineConfig) -> None:
        """For each tile and each group of input channels, the reader has two nested loops in x and y."""
        index_bits = config.index_bits
        loops = dict.fromkeys((*TILES, "input", "x1", "y1", "x0", "y0"), index_bits)
        self.read = Nest(
            loops=loops,
            values={
                "address": (config.address_bits, tuple(loops)),
                "x": (index_bits, ("tile", "x1", "x0")),
                "y": (index_bits, ("strip", "y1", "y0")),
            },
            rolling=("address",),
        )
        self.reader = Fields(
            {
                "walk": self.read.layout,
                "width": index_bits,  # of the feature map; an x or y beyond it reads as padding
                "height": index_bits,
                "padding": signed(8),
                "pool": 1,  # the two innermost loops give one word, their maximum
                "read_ahead": config.position_bits,  # how far it may run ahead of the array
            }
        )

    def _lay_out_stepper(self, config: EngineConfig) -> None:
        """For each tile, the stepper goes through the kernel's taps, and through each word in slices of C channels."""
        shape = config.shape
        taps = ("input", "kx", "ky")
        weight_address_bits = ceil_log2(config.weights.depth) + shape.lane_bits  # it counts lanes, not words
        self.step = Nest(
            loops=dict.fromkeys((*TILES, *taps), config.index_bits),
            values={
                "position": (config.position_bits, (*TILES, *taps)),
                "weights": (weight_address_bits, ("group", *taps)),
            },
        )
        self.slices = Fields(
            {
                "limit": SLICE_BITS,  # the steps that one word feeds, less one
                "repeats": 1,  # that is above 0
            }
        )
        self.tile_drain = Fields(
            {
                "period": ceil_log2(shape.pixels * shape.m // shape.q + 1),  # cycles; at least 2
                "last_chunk": range(shape.m // shape.q),  # of each pixel
            }
        )
        # A map's last group may have fewer channels than the others, and then takes fewer cycles.
        self.stepper = Fields(
            {
                "walk": self.step.layout,
                "slices": self.slices,
                "last_slices": self.slices,  # of the last group of inputs
                "drain": self.tile_drain,
                "last_drain": self.tile_drain,  # of the last group of results
                "depthwise": 1,
                "narrow": 1,  # the first weight of a step is one lane, not two
            }
        )

    def _lay_out_writer(self, config: EngineConfig) -> None:
        """A tile drains pixel by pixel, and each pixel in chunks of Q channels."""
        shape = config.shape
        column_bits = max(1, ceil_log2(shape.x))
        pixels = {"pair": column_bits, "column": column_bits, "row": 1}
        values = {
            "address": (config.write_bits, (*TILES, *pixels)),
            "scales": (ceil_log2(config.scales.depth), ("group",)),
        }
        if config.residual_depth:
            values["skip"] = (config.address_bits, (*TILES, *pixels))  # the address of the word that a fused ADD adds
            values["skip_left"] = (_byte_bits(config), ("group",))  # its map's channels, from that word on
        self.drain = Nest({**dict.fromkeys(TILES, config.index_bits), **pixels}, values, rolling=("address", "skip"))
        fields: dict[str, Any] = {
            "walk": self.drain.layout,
            "pool": 1,  # the column and row loops give one word, their maximum
            "by_channel": 1,  # each chunk has scales of its own
            "past_tile": shape.pixels,  # pixels off the map, in the last tile of a strip
            "past_strip": shape.pixels,  # and in the last strip
            "to": shape.write_slots,  # the engines whose map buffers get the results
        }
        if config.off_chip:
            fields["resume"] = 1  # the sums start from the partial-sum FIFO
            fields["suspend"] = 1  # the sums go only to that FIFO
        if config.residual_depth:
            fields["adds"] = 1  # the results go through a fused ADD
        self.writer = Fields(fields)

    def _lay_out_output(self, config: EngineConfig) -> None:
        """The constants of the stages from the requantizers on."""
        limits = {"low": signed(8), "high": signed(8)}
        self.lookup = Fields({"table": range(config.lookup_depth // LOOKUP_WORDS), "on": 1})
        self.residual = Fields(
            {
                "table": range(config.residual_depth // LOOKUP_WORDS),
                "on": 1,
                "padding": signed(8),  # for the channels that the skip connection lacks
                **limits,
            }
        )
        fields: dict[str, Any] = {
            "zero_point": signed(8),
            **limits,
            "even": 1,  # halves are rounded to even
        }
        if config.residual_depth:
            fields["residual"] = self.residual
        if config.lookup_depth:
            fields["lookup"] = self.lookup
        self.output = Fields(fields)

    def _lay_out_load(self, config: EngineConfig) -> None:
        """The packer takes the stream as lines of bytes, and makes some words from each."""
        byte_bits = _byte_bits(config)
        self.pack = Nest(
            loops={"line": config.index_bits, "word": config.index_bits},
            values={
                "address": (config.address_bits, ("line", "word")),
                "position": (_lane_bits(config), ("line", "word")),  # of the word's first byte in the stream
                "before": (byte_bits, ("word",)),  # bytes from there to the line's start
                "left": (byte_bits, ("word",)),  # and to its end
            },
            rolling=("address",),
        )
        self.load = Fields(
            {
                "walk": self.pack.layout,
                "padding": signed(8),
                "beats": byte_bits,
                "looped": 1,  # the beats come straight from a STORE, which reshapes a tensor
            }
        )

    def _lay_out_store(self, config: EngineConfig) -> None:
        """The unpacker reads each pixel's words, a beat at a time."""
        byte_bits = _byte_bits(config)
        self.unpack = Nest(
            loops={"pixel": config.index_bits, "group": config.index_bits, "beat": _lane_bits(config)},
            values={
                "address": (config.address_bits, ("pixel", "group")),
                "left": (byte_bits, ("group", "beat")),  # bytes from the beat's start to the pixel's end
            },
            rolling=("address",) if config.off_chip else (),  # only there can a STORE end a cascade
        )
        self.store = Fields(
            {
                "walk": self.unpack.layout,
                "beats": byte_bits,
                "looped": 1,  # the beats go straight to a LOAD
                "more": 1,  # the answer goes on in a later row
            }
        )

    def _lay_out_move(self, config: EngineConfig) -> None:
        """The DMA moves consecutive words of a buffer, which lie in the memory as runs of consecutive beats."""
        word_bits = ceil_log2(max(tiling.depth for tiling in buffers(config).values()))
        widest_word_beats = max(config.port_beats(config.weights), config.port_beats(config.scales))
        self.runs = Nest(
            loops={"group": word_bits, "line": word_bits},
            values={"address": (Burst["address"].width, ("group", "line"))},
        )
        self.move = Fields(
            {
                "walk": self.runs.layout,  # gives the start of each run
                "run": word_bits + ceil_log2(widest_word_beats),  # the beats of a run, less one
                "into": Into,
                "write": 1,  # from the buffer to the memory
                "address": word_bits,  # in the buffer
                "words": word_bits + 1,
            }
        )

    def _lay_out_row(self, config: EngineConfig) -> None:
        """The jobs of all kinds share the bits below the head."""
        jobs = {"compute": self.compute}
        if config.in_core.number == 0:
            jobs |= {"load": self.load, "store": self.store}
        job_bits = max(job.size for job in jobs.values())
        job_fields = {name: data.Field(job, 0) for name, job in jobs.items()}
        # Rows are shifted in from the top, so a MOVE, which lies just below the head, needs only its last beats.
        move_offset = job_bits - self.move.size
        if config.off_chip:
            job_fields["move"] = data.Field(self.move, move_offset)

        self.progress_bits = _progress_bits(config)
        self.row = Fields({"job": data.FlexibleLayout(job_bits, job_fields), **_head_fields(config)})
        self.row_beats = ceil(self.row.size / Beat.width)
        self.move_beats = self.row_beats - move_offset // Beat.width


def _head_fields(config: EngineConfig) -> dict[str, Any]:
    """What the controller itself reads of a row."""
    engines = config.in_core.engines
    fields = {
        "kind": Kind,
        "final": 1,  # it ends the round
        "wait": 6,  # cycles after the last COMPUTE row has let go, while its results land
        "beside": len(Kind),  # the units that it need not wait for
        "starts_counter": 1,  # begins a new entry of the counters
        "stages": engines,  # it runs if one of these stages holds a task of its model
        "model": range(MAX_MODELS),
        "signal": 1,  # tells the other engines when it is done
        "after": data.ArrayLayout(_progress_bits(config), engines - 1),  # the signals that it needs from each
    }
    if config.off_chip:
        fields |= {
            "always": 1,  # runs with any task
            "ends_page": 1,  # the next row is at the start of the table's other half
            "short_next": 1,  # the next row is a MOVE
        }
    return fields


def _progress_bits(config: EngineConfig) -> int:
    """Of a count of another engine's signals in one round."""
    if config.in_core.engines == 1:
        return 0
    return 16 if config.off_chip else 10


def _byte_bits(config: EngineConfig) -> int:
    """Of a signed count of a stream's bytes."""
    return config.index_bits + ceil_log2(config.shape.m) + 1


def _lane_bits(config: EngineConfig) -> int:
    """Of a byte's place within a few words."""
    return ceil_log2(config.shape.m) + 2


@cache
def table_of(config: EngineConfig) -> Table:
    return Table(config)
