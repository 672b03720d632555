"""The examples run."""

import runpy
import sys

import numpy as np
import pytest

from convloom.boards.toolchain.tools import run
from support.boards.bus_cases import AWKWARD_NAME, ON_CHIP, models, planned
from support.command_line import json_of, save
from support.networks.builder import Network
from support.networks.micro import run_micro
from support.paths import ROOT

EXAMPLES = ROOT / "examples"


def test_the_amaranth_design_answers_as_the_runtime_does():
    classify, x = runpy.run_path(str(EXAMPLES / "amaranth_design.py"))["classify"], np.int8([[5, -70]])
    expected = run_micro(models()[AWKWARD_NAME], x)[0]
    np.testing.assert_array_equal(classify(planned(ON_CHIP, AWKWARD_NAME), x[0]), expected.ravel())


@pytest.mark.heavy
def test_the_amaranth_design_classifies_a_digit(tmp_path):
    _, label, *_, predicted = run([sys.executable, EXAMPLES / "amaranth_design.py"], tmp_path).split()
    assert predicted == f"{label}."


@pytest.mark.heavy
@pytest.mark.parametrize("port_bytes", [4, 8])
def test_the_litex_soc_gives_the_known_answer_from_its_main_memory(port_bytes, tmp_path, rng):
    model = save(tmp_path / "wide.tflite", Network(rng, (250,)).dense(200).to_bytes())
    budget = ["--budget", f"multipliers=24,ram=48,bandwidth=100,port={port_bytes}", "--shape", f"1,{port_bytes},2"]
    written = json_of("verilog", model, *budget, "--bus", "wishbone", "-o", tmp_path / "core")
    assert written["port_bytes"] == port_bytes
    assert "PASS: the core" in run([sys.executable, EXAMPLES / "litex/soc.py", "core", "soc"], tmp_path)
