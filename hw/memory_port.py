"""The burst port to off-chip memory."""

from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

PORT_BYTES = (4, 8, 16)  # that a beat may have
MAX_BURST = 128  # beats; a burst never crosses a multiple of it
Burst = data.StructLayout(
    {
        "address": 24,  # of its first beat, counted in beats
        "limit": range(MAX_BURST),  # its number of beats, less one
        "write": 1,  # 0 for a read
    }
)


def memory_port(port_bytes: int) -> wiring.Signature:
    """As the master sees it. A beat has `port_bytes` bytes, the first one lowest.

    Bursts take effect in order, so a read sees every earlier write. Any stream may stall for any time, though a core
    reports a memory that outlasts its `Watchdog`.
    """
    beats = stream.Signature(8 * port_bytes)
    return wiring.Signature(
        {
            "command": Out(stream.Signature(Burst)),  # the bursts
            "write": Out(beats),  # a write's beats, which come after its command or with it
            "read": In(beats),  # a read's beats, which may come any time after its command
        }
    )


def port_bytes_of(core: wiring.Component) -> int | None:
    """In a beat of the core's memory port, if it has one."""
    if "memory" not in core.signature.members:
        return None
    return len(core.memory.read.payload) // 8
