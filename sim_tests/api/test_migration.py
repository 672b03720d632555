"""A full Design of format 1: `run` and `flash` keep to its folder's Programs, and all else migrates it."""

import json
import shlex
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import convloom
from convloom import planning
from convloom.boards.build import Build
from convloom.boards.catalog import BOARDS
from convloom.boards.flash.image import FlashImage
from convloom.export import building
from convloom.folder import Folder
from convloom.model import golden
from convloom.model.ends import split_ends
from convloom.model.graph import Weighted
from convloom.planner import migration
from convloom.planner.codegen.program import Program
from convloom.planner.target.resources import on_board
from convloom.sources import EXAMPLE
from support.boards.stand_in_board import StandInBoard
from support.boards.virtual_port import in_process_port
from support.command_line import command, refusal, save, text_of
from support.mock_loader import MockLoader
from support.networks.builder import Network
from support.networks.variants import redraw
from support.saved_formats import FORMATS, saved_graph, saved_model

ON_CHIP = "design1-program1"
TWO_ENGINES = "design1-program1-two-engines"
OFF_CHIP = "design1-program1-off-chip"
BOARD = BOARDS["ulx3s-25f"]
on_every_fixture = pytest.mark.parametrize("name", [ON_CHIP, TWO_ENGINES, OFF_CHIP])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stored_json(name):
    return json.loads((FORMATS / name / "design.json").read_text())


def built_copy(name, tmp_path):
    """The fixture as `build --flash --baud 115200` left it."""
    files = {
        "design.json": json.dumps(stored_json(name) | {"baud": 115_200}).encode(),
        "example.program": (FORMATS / name / "example.program").read_bytes(),
        "convloom.bit": b"old bits",
        "build.json": b'{"flash": true, "portable": false}',
    }
    folder = tmp_path / "old board"
    Folder(folder).write(convloom.Design.load(FORMATS / name), files)
    return folder


@pytest.fixture
def old(tmp_path):
    return built_copy(ON_CHIP, tmp_path)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The baud rate of each build, and whether it starts from flash."""
    calls = []
    product = save(tmp_path / "product", b"new bits")

    def build_bitstream(*_, baud, boot, **options):
        calls.append((baud, boot))
        return Build(product, product, product, 121.0, 120.0, 1, 2, 3, 4)

    monkeypatch.setattr(building, "build_bitstream", build_bitstream)
    monkeypatch.setattr(building, "_verilog", lambda *_: b"")
    return calls


def old_board(name, models=1):
    """Computes the fixture's model, whichever one the host has in mind."""
    core = split_ends(saved_graph(name)).core
    tag_beats = int(models > 1)

    def answer(program, beats):
        if 4 * (len(beats) - tag_beats) < core.inputs[0].size:
            return None
        x = np.array(beats[tag_beats:], "<u4").view(np.int8).reshape(1, *core.inputs[0].shape)
        assert beats[:tag_beats] in ([], [models - 1])
        return np.append(golden.run(core, [x])[core.outputs[0]], np.zeros(2, np.int8)).view("<u4").tolist()

    return StandInBoard(stored_json(name)["id"], answer)


def stored_beats(name):
    return Program.load(FORMATS / name / "example.program").beats.tolist()


def with_engines(stored, engines):
    return stored | {"engines": engines, "id": zlib.crc32(json.dumps([1, *engines], sort_keys=True).encode())}


def loaded(stored, tmp_path):
    return convloom.Design.load(save(tmp_path / "design.json", json.dumps(stored).encode()))


def test_it_opens_with_values_that_no_engine_takes_today(tmp_path):
    stored = stored_json(ON_CHIP)
    stored = with_engines(stored, [stored["engines"][0] | {"sum_bits": 99}])
    design = loaded(stored, tmp_path)
    assert (design.id, json.loads(design.to_json())) == (stored["id"], stored)
    assert "cannot be migrated (sum_bits" in refusal("plan", "--design", tmp_path)


@pytest.mark.parametrize(
    "change", [{"id": 7}, {"format": 2}, {"engines": []}, {"engines": [7]}, {"limits": [{"rows": -1}]}, {"baud": "?"}]
)
def test_damage_is_refused(change, tmp_path):
    with pytest.raises(convloom.ConvloomError, match="damaged"):
        loaded(stored_json(ON_CHIP) | change, tmp_path)


@on_every_fixture
def test_run_loads_the_old_bitstream_and_sends_the_stored_program(name, tmp_path, monkeypatch):
    folder = built_copy(name, tmp_path)
    before = contents(folder)
    loader = MockLoader(tmp_path / "loader", monkeypatch)
    model = save(tmp_path / "example.tflite", saved_model(name))
    board = old_board(name)
    monkeypatch.setattr("convloom.device.running._await_port", lambda port: None)
    with in_process_port(board) as port:
        options = ["--port", port, "--input", FORMATS / name / "known.npz", "--load", "--json"]
        status, out, err = command("run", model, "--design", folder, *options)
    assert status == 0 and "is migrated" not in err
    assert loader.calls[0][-1] == str(folder / "convloom.bit")
    assert board.programs == [stored_beats(name)]
    summary = json.loads(out)
    assert summary["design_id"] == stored_json(name)["id"]
    assert summary["predictions"] == np.load(FORMATS / name / "known.npz")["results"].argmax(axis=1).tolist()
    assert contents(folder) == before


def test_the_api_runs_the_stored_program_and_keeps_the_keys_of_json(old):
    plan = convloom.plan(design=convloom.Design.load(old))
    board = old_board(ON_CHIP)
    with in_process_port(board) as port:
        summary = convloom.run(plan, port).summary()
    assert board.programs == [stored_beats(ON_CHIP)]
    assert summary["accuracy"] == 1
    assert summary.keys() >= plan.summary().keys()
    assert summary["models"][0].keys() == plan.summary()["models"][0].keys()


def test_a_model_that_fits_only_the_old_hardware_still_runs(old, monkeypatch):
    def too_small(retired, budget):
        design = migration.migrate(retired, budget)
        return replace(design, engines=(replace(design.engines[0], index_bits=3),))

    monkeypatch.setattr(planning, "migrate", too_small)
    plan = convloom.plan(design=old)
    with in_process_port(old_board(ON_CHIP)) as port:
        assert convloom.run(plan, port).summary()["accuracy"] == 1
    with pytest.raises(convloom.ConvloomError, match="exceeds this Design's limits"):
        convloom.simulate(plan)
    status, _, err = command("sim", "--design", old, "--output", old.parent / "y.npy")
    assert status == 1 and "exceeds this Design's limits" in err


def test_models_with_a_program_each_run_one_after_the_other(old, tmp_path):
    shutil.copy(old / "example.program", old / "twin.program")
    twin = save(tmp_path / "twin.tflite", EXAMPLE.read_bytes())
    board = old_board(ON_CHIP)
    with in_process_port(board) as port:
        assert "20 samples in" in text_of("run", EXAMPLE, twin, "--design", old, "--port", port)
    assert board.programs == [stored_beats(ON_CHIP)] * 2
    assert "no Program that these models share" in refusal("flash", EXAMPLE, twin, "--design", old)


def test_one_model_of_an_interleaved_program_runs_under_its_number(old):
    program = Program.load(old / "example.program")
    (old / "example.program").unlink()
    save(old / "other+example.program", replace(program, models=program.models * 2).to_bytes())
    with in_process_port(old_board(ON_CHIP, models=2)) as port:
        assert "100.0% (16 of 16)" in text_of("run", "--design", old, "--port", port)


def test_a_model_without_a_program_is_refused_with_a_command_that_works(old, builds, tmp_path):
    before = contents(old)
    model = save(tmp_path / "new.tflite", EXAMPLE.read_bytes())
    message = refusal("run", model, "--design", old, "--port", "unused")
    assert "holds no Program for new.tflite; it has example.program" in message
    text_of(*shlex.split(message.splitlines()[-1])[1:])
    assert builds == [(115_200, True)]
    assert contents(tmp_path / "old board-format2").keys() > {"new.program", "convloom.bit"}
    assert contents(old) == before


@on_every_fixture
@pytest.mark.parametrize("verb", [["run", "--port", "unused"], ["flash"]], ids=["run", "flash"])
def test_a_retrained_model_is_refused_before_the_board_is_touched(name, verb, rng, tmp_path, monkeypatch):
    loader = MockLoader(tmp_path / "loader", monkeypatch)
    model = save(tmp_path / "example.tflite", redraw(saved_model(name), rng))
    message = refusal(*verb, model, "--design", built_copy(name, tmp_path))
    assert "it has other weights" in message and "convloom build" in message
    assert not loader.calls


def test_a_program_of_other_sizes_or_another_design_is_refused(old, rng, tmp_path):
    model = save(tmp_path / "example.tflite", Network(rng, (4,)).dense(4).to_bytes())
    assert "other sizes" in refusal("run", model, "--design", old, "--port", "unused")
    shutil.copy(FORMATS / TWO_ENGINES / "example.program", old)
    assert "for another Design" in refusal("run", "--design", old, "--port", "unused")


@pytest.mark.parametrize(("change", "message"), [(3000, "to a known input"), (200, "differs from example.tflite")])
def test_a_change_that_leaves_the_weights_alone_gives_no_wrong_result(change, message, old):
    graph = saved_graph(ON_CHIP)
    last = [layer for layer in graph.layers if isinstance(layer, Weighted)][-1]
    tuned = replace(last, bias=last.bias + change * (np.arange(10) == 0))
    graph = replace(graph, layers=tuple(tuned if layer is last else layer for layer in graph.layers))
    with in_process_port(old_board(ON_CHIP)) as port, pytest.raises(convloom.ConvloomError, match=message):
        convloom.run(convloom.plan(graph, design=old), port, EXAMPLE.with_suffix(".npz"))


def test_flash_stores_the_old_bitstream_and_the_stored_program(old, tmp_path, monkeypatch):
    loader = MockLoader(tmp_path / "loader", monkeypatch)
    status, _, err = command("flash", "--design", old)
    assert status == 0 and "gets the Program that its folder holds" in err
    flash = loader.flash.read_bytes()
    assert flash.startswith(b"old bits")
    assert flash[BOARD.program_address :].startswith(FlashImage(Program.load(old / "example.program").beats).record)


@pytest.mark.parametrize("verb", ["plan", "verilog", "build"])
def test_other_commands_migrate_and_say_so_once(verb, old, builds, tmp_path):
    before = contents(old)
    options = [] if verb == "plan" else ["-o", tmp_path / "new"]
    status, out, err = command(verb, "--design", old, *options, "--json")
    new_id = json.loads(out)["design_id"]
    assert status == 0 and new_id != stored_json(ON_CHIP)["id"]
    assert err.count("is migrated") == 1 and f"migrated to Design {new_id:08x}" in err
    assert contents(old) == before
    if options:
        assert Program.load(tmp_path / "new/example.program").design_id == new_id
        assert "is migrated" not in command("plan", "--design", tmp_path / "new")[2]


@pytest.mark.parametrize("verb", ["verilog", "build"])
def test_the_old_folder_is_not_written_even_by_force(verb, old, builds):
    before = contents(old)
    status, _, err = command(verb, "--design", old, "-o", old / ".." / old.name, "--force")
    assert status == 1 and f"-o '{old}-format2'" in err
    assert contents(old) == before


def test_a_migrated_build_runs_its_own_program(old, builds, tmp_path):
    plan = convloom.build(convloom.plan(design=old), tmp_path / "new").plan
    with in_process_port(old_board(ON_CHIP)) as port, pytest.raises(convloom.ConvloomError, match="holds Design"):
        convloom.run(plan, port)


@on_every_fixture
def test_a_migrated_design_is_the_same_but_not_built(name, tmp_path, caplog):
    stored = stored_json(name)
    design = convloom.Plan(convloom.Design.load(built_copy(name, tmp_path)), ()).design
    assert caplog.text.count("is migrated") == 1
    migrated = json.loads(design.to_json())
    assert (migrated["format"], migrated["baud"]) == (2, None)
    for key in stored.keys() - {"format", "id", "engines", "limits"}:
        assert migrated[key] == stored[key]
    for number, engine in enumerate(stored["engines"]):
        for key in engine.keys() - {"table_depth", "seat"}:
            assert migrated["engines"][number][key] == engine[key]
        assert design.memory or design.limits(number).rows >= stored["limits"][number]["rows"]


@pytest.mark.heavy
@on_every_fixture
def test_a_migrated_design_simulates_exactly(name):
    known = np.load(FORMATS / name / "known.npz")
    plan = convloom.plan(saved_graph(name), design=FORMATS / name)
    result = convloom.simulate(plan, known["x"])
    assert not result.mismatches
    assert_array_equal(result.outputs, plan.model.finish(np.pad(known["results"], ((0, 0), (0, 2))).view("<u4"))[0])


def test_tables_grow_to_their_rows_as_far_as_the_block_rams_go(tmp_path):
    stored = stored_json(TWO_ENGINES)

    def migrated(rows):
        limits = [limits | {"rows": rows} for limits in stored["limits"]]
        return convloom.Plan(loaded(stored | {"limits": limits}, tmp_path), ()).design

    design = migrated(150)
    assert all(150 <= design.limits(number).rows < 180 for number in range(2))
    design = migrated(5000)
    assert 0 <= BOARD.budget.chip.block_rams - on_board(design.engines, BOARD.budget).block_rams < 4
    assert abs(design.limits(0).rows - design.limits(1).rows) < 50


def test_requantizers_fall_to_an_engines_share_of_the_write_slots(tmp_path):
    stored = stored_json(OFF_CHIP)
    (engine,) = stored["engines"]
    engines = [engine | {"shape": engine["shape"] | {"m": 16, "q": q}} for q in (16, 8, 2)]
    stored = with_engines(stored, engines) | {"limits": stored["limits"] * 3}
    design = convloom.Plan(loaded(stored, tmp_path), ()).design
    shares_slots = design.engines[0].shape.write_slots == 3
    assert [engine.shape.q for engine in design.engines] == ([4, 4, 2] if shares_slots else [16, 8, 2])
