"""An SDR SDRAM, as the controller sees it: its commands, its addresses and its I/O cells."""

from amaranth.lib import data, enum, wiring
from amaranth.lib.wiring import In, Out

from convloom.planner.target.sdram import Sdram

# The most pins that any chip has.
BANK_BITS = 2
ADDRESS_BITS = 13
DELAY_TAPS = 128  # of about 25 ps


class Op(enum.Enum, shape=3):  # type: ignore[call-arg]
    """From bit 0 up: WE, CAS and RAS, each 1 when asserted. The chip is always selected."""

    NOP = 0b000
    READ = 0b010
    WRITE = 0b011
    ACTIVATE = 0b100
    PRECHARGE = 0b101
    REFRESH = 0b110
    MODE = 0b111


Control = data.StructLayout(
    {
        "op": Op,
        "bank": BANK_BITS,
        "address": ADDRESS_BITS,
        "awake": 1,  # CKE
        "unmasked": 1,  # all DQMs are low
    }
)


def location(sdram: Sdram, port_bytes: int) -> data.StructLayout:
    """A beat's address. Consecutive SDRAM rows lie in different banks, so one opens while the other is in use."""
    row_beats = sdram.row_bytes // port_bytes
    return data.StructLayout({"beat": range(row_beats), "bank": range(sdram.banks), "row": range(sdram.rows)})


def sdram_pins(sdram: Sdram) -> wiring.Signature:
    """The fabric's side of the I/O cells. They register each signal, and send the chip our clock half a cycle late."""
    return wiring.Signature(
        {
            "control": Out(Control),  # the command and its address
            "written": Out(sdram.word_bits),  # the word for the data pins
            "drive": Out(1),  # the data pins are outputs
            "sampled": In(data.ArrayLayout(sdram.word_bits, 2)),  # at a rising edge, and at the falling edge after it
            "delay_step": Out(1),  # each pulse delays the data pins by one more tap
            "delay_clear": Out(1),  # takes that delay back to none
        }
    )
