"""A simulated board for the real host driver to talk to. The driver then goes by the board's time, not the wall's."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from convloom.boards.flash.reader import FULL_RATE_HZ
from convloom.boards.link.protocol import DEFAULT_BAUD
from convloom.boards.sdram.with_sdram import WithSdram
from convloom.boards.top import BoardTop
from convloom.boards.with_flash import WithFlash, reads_flash
from convloom.hw.memory_port import port_bytes_of
from convloom.serial_link.driver import SILENCE_SECONDS
from convloom.sim.bench import Wiring
from convloom.sim.compiling import compile_bench
from support.boards.virtual_port import in_process_port, terminal_port

LINK_HZ = 25e6


class SimulatedBoard:
    """The far end of a virtual port: a process of virtual_board.cpp."""

    def __init__(self, process):
        self._process = process
        self.seconds = 0.0

    def exchange(self, sent):
        self._process.stdin.write(f"{len(sent)} {sent.hex(' ')}\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line:
            raise OSError("the board has been unplugged")
        seconds, _, transfer = line.partition(" ")
        self.seconds = float(seconds)
        return bytes.fromhex(transfer)


@contextmanager
def virtual_board(
    make_core,
    key,
    *,
    baud=DEFAULT_BAUD,
    baud_error=0.0,
    sync_hz=27e6,
    host_delay=1e-3,
    fault_rate=0.0,
    outage_rate=0.0,
    seed=0,
    reset_after=-1,
    reset_every=0,
    glitch_after=-1,
    unplug_after=-1,
    memory_mhz=25,
    wiring=None,
    flash=None,
    program_address=None,
    platform=None,
    backend=None,
    terminal=False,
):
    """Gives the name of a serial port with `make_core()` behind it, inside a BoardTop unless it is one.

    `key` is that of `compile_bench`. The host's UART is off by `baud_error`, and it takes `host_delay` simulated
    seconds to react. `fault_rate` is the share of bytes, each way, that are lost, doubled or corrupted, and
    `outage_rate` the share that begin a gap of up to 1,000 bytes or 0.1 s.
    The board is reset, or unplugged, after the given number of bytes from the host; a glitch resets `sync` alone.
    A core with a memory port gets an SDRAM. With a `program_address` the board starts from its flash, whose contents
    are in the file `flash`. Only with `terminal` is the port a pseudo-terminal, which other processes can open.
    """

    boot = max(sync_hz, FULL_RATE_HZ), program_address

    def make_top():
        core = make_core()
        if "rx" in core.signature.members:
            return core
        if port_bytes_of(core):
            core = WithSdram(core, memory_mhz)
        if program_address is not None or reads_flash(core):
            core = WithFlash(core, *boot)
        return BoardTop(core, link_hz=LINK_HZ, baud=baud)

    executable = compile_bench(
        make_top,
        Path(__file__).with_suffix(".cpp"),
        key=f"virtual board at {baud} baud and {memory_mhz} MHz, with {boot}: {key}",
        platform=platform,
        backend=backend,
    )
    arguments = [LINK_HZ, sync_hz, baud * (1 + baud_error), SILENCE_SECONDS]
    arguments += [host_delay, fault_rate, outage_rate, seed]
    arguments += [reset_after, glitch_after, reset_every, unplug_after]
    arguments += [*(wiring or Wiring()).arguments(memory_mhz), flash or ""]
    make_port = terminal_port if terminal else in_process_port
    command = [executable, *map(str, arguments)]
    # The board ends when its input closes, even if we are killed.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            with make_port(SimulatedBoard(process)) as port:
                yield port
        finally:
            process.kill()
            with suppress(BrokenPipeError):  # from bytes that were meant for an unplugged board
                process.stdin.close()
