"""The saved files of every format version still open whole, and those of today's hardware still mean the same to it.

This saves the current formats, and leaves the folders of earlier ones alone. Run it only until a format is released:

    PYTHONPATH=sim_tests .venv/bin/python sim_tests/api/test_formats.py
"""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import convloom
from convloom.model import golden
from convloom.planner import design
from convloom.planner.codegen import program
from convloom.sim.bench import run_core
from convloom.sim.simulation import compile_core
from support.saved_formats import FORMATS, saved_graph

_FULL = f"design{design.FORMAT}-program{program.FORMAT}"
_COMPACT = f"design{design.COMPACT_FORMAT}-program{program.FORMAT}-compact"
CURRENT = {
    _FULL: {},
    f"{_FULL}-off-chip": {"shape": (1, 4, 2)},
    f"{_FULL}-two-engines": {"shape": (1, 4, 2), "engines": 2, "objective": "throughput"},
}


@pytest.mark.parametrize("name", sorted({*CURRENT, *(folder.name for folder in FORMATS.iterdir())}))
def test_a_saved_design_and_program_open_whole(name):
    folder = FORMATS / name
    stored = json.loads((folder / "design.json").read_text())
    loaded = convloom.Design.load(folder)
    assert json.loads(loaded.to_json()) == stored
    its_program = convloom.Program.load(folder / "example.program")
    assert its_program.to_bytes() == (folder / "example.program").read_bytes()
    assert its_program.design_id == loaded.id == stored["id"]


@pytest.mark.quick_cases("compact", "off-chip")
@pytest.mark.parametrize("name", [_COMPACT, *CURRENT])
def test_a_saved_program_gives_its_saved_results_on_the_designs_rtl(name):
    folder = FORMATS / name
    plan = convloom.Plan(convloom.Design.load(folder), ())
    loaded = convloom.Program.load(folder / "example.program")
    known = np.load(folder / "known.npz")
    run = run_core(
        compile_core(plan, None, vcd=False),
        loaded.beats,
        loaded.encode(known["x"]),
        word_bytes=plan.design.word_bytes,
        engines=len(plan.design.engines),
        patience=10**6,
        memory_mhz=plan.design.memory_mhz or plan.design.clock_mhz,
    )
    assert_array_equal(loaded.decode(np.array(run.outputs)), known["results"], strict=True)
    if "y" in known:  # the off-chip model has random weights, and so no labels
        assert_array_equal(known["results"].argmax(axis=1), known["y"])


def test_a_compact_design_keeps_its_format_and_takes_new_programs():
    stored = json.loads((FORMATS / "design1-program1-compact/design.json").read_text())
    plan = convloom.plan(design=FORMATS / "design1-program1-compact")
    assert plan.model.program.design_id == stored["id"]
    assert json.loads(plan.design.to_json())["format"] == 1


def save(name, options):
    graph = saved_graph(name)
    model = convloom.plan(graph, board="ulx3s-25f", **options).model
    assert bool(model.design.memory) == name.endswith("off-chip")
    known = dict(np.load(FORMATS / name.replace(_FULL, "design1-program1") / "known.npz"))
    known["results"] = golden.run(graph, [known["x"]])[model.lowered.results[0]]
    folder = FORMATS / name
    folder.mkdir(exist_ok=True)
    (folder / "design.json").write_text(model.design.to_json())
    (folder / "example.program").write_bytes(model.program.to_bytes())
    np.savez_compressed(folder / "known.npz", **known)


if __name__ == "__main__":
    for name, options in CURRENT.items():
        save(name, options)
