"""The text of each of the compiler's stages."""

import subprocess
import sys

import pytest

from convloom.planner.dump import stages
from support.checks import plan_on
from support.designs import MULTI_ENGINE, OFF_CHIP, compact
from support.networks.builder import Network
from support.paths import ROOT

DESIGNS = {"on chip": MULTI_ENGINE["2 on chip"], "off chip": OFF_CHIP["1,4,2,4"], "compact": compact(8192, 256)}


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_every_stage_shows_its_parts(design, rng):
    compiled = plan_on(design, Network(rng, (12, 12, 8)).conv(16, 3, 2).dense(5).to_bytes()).compiled
    text = stages(compiled)
    assert "0 CONV_2D: Conv 12×12×8 -> 6×6×16" in text["graph"]
    assert "dense 3×3 stride 2×2 [144 pixels of 8] -> [36 pixels of 16]" in text["lowered"]
    assert f"id {design.id}" in text["design"]
    assert len(text["layout"].splitlines()) == len(compiled.schedule.layout.spaces)
    assert text["schedule"].count("  row ") == sum(map(len, compiled.schedule.rows))
    assert f"{len(compiled.program.beats)} beats" in text["program"]


def test_the_script_prints_the_stages_in_order():
    output = subprocess.check_output([sys.executable, ROOT / "scripts/dump_stages.py"], encoding="utf-8")
    headings = [line.strip("= ") for line in output.splitlines() if line.startswith("==")]
    assert headings == ["graph", "lowered", "design", "layout", "schedule", "program"]
