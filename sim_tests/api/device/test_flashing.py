"""`build --flash`, `flash` and `run`: what goes where, and a real core that starts from it."""

import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import convloom
from convloom.boards.board import Flash
from convloom.boards.build import Build, prepare
from convloom.boards.catalog import BOARDS
from convloom.boards.chip_top import ChipTop
from convloom.boards.flash.image import FlashImage, Region
from convloom.device import flashing, openfpgaloader, running
from convloom.export import building
from convloom.sim.compiling import compile_bench
from support.boards.digest_core import DigestCore
from support.boards.flash_cases import BOARD, board, model, planned
from support.boards.virtual_board import virtual_board
from support.checks import plan_on
from support.command_line import command, json_of, refusal, save, text_of
from support.designs import OFF_CHIP
from support.mock_loader import MockLoader
from support.networks.builder import Network
from support.networks.micro import run_micro
from support.paths import ROOT

START = BOARD.program_address
BITS = bytes(range(256)) * 400
X = np.random.default_rng(0).integers(-128, 128, (5, 2, 2, 2), np.int8)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Whether each build asked the flow for the boot hardware."""
    calls = []
    product = save(tmp_path / "product", BITS)

    def build_bitstream(*_, boot, **options):
        calls.append(boot)
        return Build(product, product, product, 121.0, 120.0, 1, 2, 3, 4)

    monkeypatch.setattr(building, "build_bitstream", build_bitstream)
    monkeypatch.setattr(building, "_verilog", lambda *_: b"")
    return calls


@pytest.fixture
def folder(builds, tmp_path):
    return convloom.build(planned(0), tmp_path / "my board", flash=True).plan.folder


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return [save(tmp_path / f"model{number}.tflite", model(number)) for number in range(2)]


def write(tmp_path, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        mock = MockLoader(tmp_path / "loader", patch, **options)
        return mock, command("flash", *arguments)


@pytest.mark.heavy
def test_a_board_serves_the_stored_model_and_any_other(folder, files, tmp_path):
    def check(number, port):
        arguments = "--port", port, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"
        summary = json_of("run", files[number], "--design", folder, *arguments)
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), run_micro(model(number), X)[0])
        return summary["from_flash"]

    mock, (status, out, _) = write(tmp_path, files[0], "--design", folder)
    assert status == 0 and "the Program to the flash at 0x100000" in out
    with board(mock.flash) as port:
        assert [check(number, port) for number in (0, 1, 0)] == [True, False, True]
    write(tmp_path, files[1], "--design", folder, "--program-only")
    with board(mock.flash) as port:
        assert [check(number, port) for number in (0, 1)] == [False, True]
    assert mock.flash.read_bytes().startswith(BITS)
    common = ["--board", "ulx3s", "--write-flash", "--verify"]
    assert mock.writes[0] == [*common, str(folder / "convloom.bit")]
    assert [call[:-1] for call in mock.writes[1:]] == [[*common, "--offset", str(START)]] * 2


@pytest.mark.heavy
def test_no_damage_to_the_flash_changes_an_answer(rng, tmp_path):
    record = flashing.flash_image(planned(0).program, planned(0).design).record
    places = [5, 9, 15, rng.integers(16, len(record)), len(record) - 1]
    flipped = [record[:place] + bytes([record[place] ^ 1]) + record[place + 1 :] for place in places]
    for damaged in (b"", record[:200], *flipped):
        with board(save(tmp_path / "flash", bytes(START) + damaged)) as port:
            run = convloom.run(planned(0), port, X)
        np.testing.assert_array_equal(run.outputs, run_micro(model(0), X)[0])
        assert not run.from_flash


def test_a_write_that_does_not_read_back_is_an_error_though_the_loader_exits_with_0(folder, files, tmp_path):
    for worn in (7, START + 7):
        _, (status, out, err) = write(tmp_path, files[0], "--design", folder, worn=worn)
        assert (status, out) == (1, "") and f"Verification failed at {worn}" in err


def test_only_a_bitstream_that_starts_from_flash_is_stored(builds, files, tmp_path):
    plain = convloom.build(planned(0), tmp_path / "plain").plan.folder
    mock, (status, _, err) = write(tmp_path, files[0], "--design", plain)
    assert (status, mock.calls) == (1, []) and "build --flash" in err
    for options in (["--flash"], [], ["--baud", 9600]):
        assert json_of("build", files[0], "--design", plain, "-o", plain, *options)["flash"]
    assert builds == [False, True, True]
    assert write(tmp_path, files[0], "--design", plain)[1][0] == 0


def test_a_program_beyond_the_flash_is_refused_before_building(builds, tmp_path, monkeypatch):
    monkeypatch.setitem(BOARDS, BOARD.name, replace(BOARD, flash=Flash(START)))
    assert "room for 0 bytes of the Program" in refusal(
        "build", "--board", BOARD.name, "--flash", "-o", tmp_path / "out"
    )
    monkeypatch.setitem(BOARDS, BOARD.name, replace(BOARD, flash=None))
    assert "is not known" in refusal("build", "--board", BOARD.name, "--flash", "-o", tmp_path / "out")
    assert "--program-only" in text_of("flash", "--help") and not builds


@pytest.mark.parametrize(
    ("bitstream", "program", "data", "crowded"),
    [
        (START + 1, 8, None, "the bitstream before the Program"),
        (0, 15 * 2**20 - 4, None, "the Program before its end"),
        (0, 8, (START + 2**16 - 4, 4), "the Program before the weights"),  # erasing one would erase the other
        (0, 8, (15 * 2**20, 2**20 + 1), "the weights before its end"),
    ],
)
def test_regions_keep_clear_of_each_other(bitstream, program, data, crowded):
    weights = [Region("the weights", data[0], bytes(data[1]))] if data else []
    with pytest.raises(convloom.ConvloomError, match=crowded):
        FlashImage(np.zeros(program // 4, np.uint32), weights).regions(BOARD, bytes(bitstream))


def test_regions_may_fill_the_flash():
    regions = FlashImage(np.zeros(15 * 2**18 - 2, np.uint32)).regions(BOARD, bytes(START))
    assert [(region.address, region.end) for region in regions] == [(0, 2**20), (2**20, 2**24)]


@pytest.mark.heavy
def test_a_program_is_never_left_beside_data_that_is_not_its_own(folder, files, tmp_path, monkeypatch):
    def with_weights(program, design):
        return FlashImage(program.beats, [Region("the weights", 2 * START, program.to_bytes())])

    for module in (flashing, running):
        monkeypatch.setattr(module, "flash_image", with_weights)
    mock, _ = write(tmp_path, files[0], "--design", folder)
    with board(mock.flash) as port:
        assert convloom.run(planned(0), port, X).from_flash
        assert "convloom flash" in command("run", files[1], "--design", folder, "--port", port)[2]
    assert write(tmp_path, files[1], "--design", folder, "--program-only", worn=2 * START)[1][0] == 1
    assert set(mock.flash.read_bytes()[START : 2 * START]) == {0xFF}


@pytest.mark.quick_cases(one_in=3)
@pytest.mark.parametrize("board", [board for board in BOARDS.values() if board.flash], ids=lambda board: board.name)
def test_the_flashs_pins_are_those_that_the_chip_starts_from(board):
    platform = board.platform()
    top = ChipTop(board, DigestCore(), baud=115_200, clock_mhz=board.family.target_mhz, boot=True)
    design, constraints = prepare(top, platform, board.family)
    io0 = {"BG256": "T8", "BG381": "W2", "BG554": "AE2", "SG48": "14"}[platform.package]
    buffer = design.partition("module \\top.flash_cells.io0\n")[2].partition("\nend\n")[0]
    (both_ways,) = (line.split("\\")[-1] for line in buffer.splitlines() if " inout " in line)
    assert any(both_ways in line and io0 in line.replace('"', " ").split() for line in constraints.splitlines())


@pytest.mark.skipif(not shutil.which(openfpgaloader.LOADER), reason="openFPGALoader is not installed")
def test_the_real_loader_has_our_options_boards_and_words():
    """It is only asked about itself, so a board that is plugged in stays as it is."""
    asks = "--help", "--list-boards", "--list-cables"
    usage, boards, cables = (subprocess.check_output([openfpgaloader.LOADER, ask], text=True).split() for ask in asks)
    known = {"--board": boards, "--cable": cables}
    assert {"--board", "--write-sram", "--write-flash", "--verify", "--offset", "--unprotect-flash"} <= set(usage)
    assert {"--dump-flash", "--file-size"} <= set(usage)
    for listed in BOARDS.values():
        for option, name, *_ in filter(None, [listed.loader, listed.other_loader]):
            assert name in known[option]
    program = Path(shutil.which(openfpgaloader.LOADER)).read_bytes()
    assert all(words.encode() in program for words in (openfpgaloader._VERIFYING, *openfpgaloader._FAILURES))
    formats = [b"Detected: %s %s %u sectors", b"memory capacity   : %02x", b"unable to open ftdi device: %d"]
    assert all(words in program for words in formats)


@pytest.mark.heavy
def test_the_example_starts_alone_in_a_users_logic(tmp_path):
    source = ROOT / "examples/flash_design.py"
    plan = planned(0)
    example = runpy.run_path(str(source))
    key = f"{source.read_text()} {plan.core_key} {X[0]}"
    bench = compile_bench(
        lambda: example["Scorer"](plan, X[0], 25e6), Path(__file__).with_name("scorer_bench.cpp"), key=key
    )
    for number in range(2):
        flash = save(
            tmp_path / "flash", flashing.flash_image(planned(number).program, planned(number).design).contents(BOARD)
        )
        scores = int(subprocess.check_output([bench, flash, "50000"]))
        assert scores.to_bytes(4, "little") == run_micro(model(number), X[:1])[0].tobytes()
    assert "USRMCLK" in prepare(example["Top"](plan, X[0]), BOARD.platform(portable=True), BOARD.family)[0]


@pytest.mark.heavy
def test_a_stored_program_fills_the_sdram_or_gives_way(rng, tmp_path):
    models = [Network(rng, (60,)).dense(200).dense(4).to_bytes() for _ in range(2)]
    plans = [plan_on(OFF_CHIP["1,4,2,4"], model) for model in models]
    x = rng.integers(-128, 128, (2, 60), np.int8)
    flash = save(tmp_path / "flash", flashing.flash_image(plans[0].program, plans[0].design).contents(BOARD))
    with virtual_board(plans[0].core, plans[0].core_key, flash=flash, program_address=START) as port:
        for number in (0, 1, 0):
            run = convloom.run(plans[number], port, x)
            np.testing.assert_array_equal(run.outputs, run_micro(models[number], x)[0])
            assert run.from_flash == (number == 0)
