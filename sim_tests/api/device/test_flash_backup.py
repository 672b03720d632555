"""`flash` loses nothing that the chip held, and keeps within the chip that the board really has."""

import errno
import os
import re
import shlex
import subprocess

import numpy as np
import pytest

import convloom
from convloom.boards.build import Build
from convloom.boards.flash.image import FlashImage, Region
from convloom.device import flashing
from convloom.export import building
from support.boards.flash_cases import BOARD, model, planned
from support.command_line import command, json_of, save, text_of
from support.mock_loader import MockLoader

MIB = 2**20
START = BOARD.program_address
FACTORY = np.random.default_rng(0).bytes(4 * MIB)  # a bootloader, and whatever else the board came with


@pytest.fixture
def folder(tmp_path, monkeypatch):
    product = save(tmp_path / "product", bytes(range(256)) * 400)
    built = Build(product, product, product, 121.0, 120.0, 1, 2, 3, 4)
    monkeypatch.setattr(building, "build_bitstream", lambda *_, **__: built)
    monkeypatch.setattr(building, "_verilog", lambda *_, **__: b"verilog")
    return convloom.build(planned(0), tmp_path / "Zoë's board", flash=True).plan.folder


@pytest.fixture
def arguments(folder, tmp_path):
    return "flash", save(tmp_path / "model.tflite", model(0)), "--design", folder


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    def plug_in(chip_bytes=4 * MIB, **options):
        mock = MockLoader(tmp_path / "loader", monkeypatch, chip_bytes=chip_bytes, **options)
        if not mock.flash.read_bytes():
            mock.flash.write_bytes(FACTORY)
        return mock

    return plug_in


def follow(advice):
    """Runs the command that the text gives."""
    (line,) = re.findall(r"^  (openFPGALoader .*)", advice, re.MULTILINE)
    subprocess.run(shlex.split(line), check=True)


def add_weights(monkeypatch, address, size):
    weights = [Region("the weights", address, bytes(size))]
    monkeypatch.setattr(flashing, "flash_image", lambda program, design: FlashImage(program.beats, weights))


@pytest.mark.parametrize("options", [[], ["--program-only"]], ids=str)
@pytest.mark.parametrize("weight_bytes", [0, 2**16 + 4])
def test_the_printed_command_puts_back_every_byte(options, weight_bytes, arguments, plug_in, monkeypatch):
    if weight_bytes:
        add_weights(monkeypatch, 2 * START, weight_bytes)
    mock = plug_in()
    out = text_of(*arguments, *options)
    assert mock.flash.read_bytes() != FACTORY
    follow(out)
    assert mock.flash.read_bytes() == FACTORY


@pytest.mark.parametrize("worn", [7, START + 7])
def test_a_write_that_fails_says_how_to_put_it_back(worn, arguments, plug_in):
    plug_in(worn=worn)
    status, _, err = command(*arguments)
    assert status == 1 and "Verification failed" in err
    mock = plug_in()
    follow(err)
    assert mock.flash.read_bytes() == FACTORY


def test_after_ctrl_c_a_file_says_how_to_put_it_back(folder, plug_in, tmp_path):
    def interrupt(stage):
        if "Program" in stage:
            raise KeyboardInterrupt

    mock = plug_in()
    with pytest.raises(KeyboardInterrupt):
        convloom.write_flash(convloom.plan(save(tmp_path / "m.tflite", model(0)), design=folder), progress=interrupt)
    assert mock.flash.read_bytes() != FACTORY
    follow((folder / "flash-backup-1.txt").read_text())
    assert mock.flash.read_bytes() == FACTORY


def test_no_later_command_replaces_or_removes_a_copy(arguments, folder, plug_in):
    mock = plug_in()
    first = json_of(*arguments, "--program-only")["backup"]
    assert (first["file"], first["address"]) == (str(folder / "flash-backup-1.bin"), START)
    assert "further back" in text_of(*arguments)
    convloom.build(planned(1), folder, baud=9600, flash=True)
    assert "backup" not in (folder / "convloom.sha256").read_text()
    for number in (2, 1):
        follow((folder / f"flash-backup-{number}.txt").read_text())
    assert mock.flash.read_bytes() == FACTORY


def test_a_plan_with_no_folder_saves_in_the_current_one(plug_in, tmp_path, monkeypatch):
    plug_in()
    monkeypatch.chdir(tmp_path)
    convloom.write_flash(planned(0), program_only=True)
    assert (tmp_path / "flash-backup-1.bin").read_bytes() == FACTORY[START : START + 2**16]


@pytest.mark.parametrize("fault", ["fails", "complains", "short", "no file", "full disk"])
def test_nothing_is_written_unless_the_copy_is_whole(fault, arguments, folder, plug_in, monkeypatch):
    def fill_up(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    mock = plug_in(dump=fault)
    if fault == "full disk":
        monkeypatch.setattr(os, "fsync", fill_up)
    status, _, err = command(*arguments)
    assert status == 1 and "Nothing was written to the flash" in err
    assert mock.flash.read_bytes() == FACTORY
    assert not list(folder.glob("flash-backup*"))


@pytest.mark.parametrize(
    ("chip", "chip_bytes", "end", "refusal"),
    [
        ("known", 4 * MIB, 4 * MIB, None),
        ("known", 4 * MIB, 4 * MIB + 4, "holds only 4 MiB"),
        ("known", 16 * MIB, 5 * MIB, None),
        ("unknown", 4 * MIB, 4 * MIB + 4, "holds only 4 MiB"),
        ("unknown", 16 * MIB, 5 * MIB, None),
        ("odd", 4 * MIB, 4 * MIB, None),
        ("odd", 4 * MIB, 4 * MIB + 4, "some ulx3s-25f boards have only 4 MiB"),
    ],
)
def test_a_write_never_wraps_round_a_small_chip(chip, chip_bytes, end, refusal, arguments, plug_in, monkeypatch):
    add_weights(monkeypatch, 3 * MIB, end - 3 * MIB)
    mock = plug_in(chip=chip, chip_bytes=chip_bytes)
    status, _, err = command(*arguments)
    if refusal:
        assert status == 1 and refusal in err
        assert mock.flash.read_bytes() == FACTORY
    else:
        assert status == 0
        assert mock.flash.read_bytes()[3 * MIB : end] == bytes(end - 3 * MIB)
