"""Designs and models that are small enough for Icarus, and their exports."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import convloom
from convloom.model.tflite.reader import read_tflite
from support.designs import BOARD, off_chip, small_engine
from support.networks.builder import Network
from support.networks.micro import run_micro

needs_icarus = pytest.mark.skipif(not shutil.which("iverilog"), reason="Icarus Verilog is not installed")

ON_CHIP = convloom.Design(BOARD, (small_engine(1, 4, 1, 1),), 100.0)
OFF_CHIP = off_chip(1, 4, 1, 1, 100.0, map_depth=64)
WIDE_PORT = off_chip(1, 8, 1, 1, 100.0, map_depth=64, port_bytes=8)
WIDEST_PORT = off_chip(1, 16, 1, 1, 100.0, map_depth=64, port_bytes=16)
AWKWARD_NAME = 'a "*/ ??/ \\ %s\n`é{{.tflite'


def models():
    """Two whose samples and results end inside a beat, and one whose table and maps take two pages of memory."""
    rng = np.random.default_rng(0)
    return {
        "conv.tflite": Network(rng, (3, 3, 3)).conv(2, 1).to_bytes(),
        AWKWARD_NAME: Network(rng, (2,)).dense(3).to_bytes(),
        "wide.tflite": Network(rng, (12, 10, 4)).max_pool(1, 1).reshape((10, 16, 3)).max_pool(2, 2).to_bytes(),
    }


def planned(design, *names):
    graphs = [replace(read_tflite(models()[name], "model"), name=name) for name in names]
    return convloom.plan(*graphs, design=design, interleave=True)


def exchanges(plan, count=3):
    """Frames, each with what tflite-micro answers, for the models in turn."""
    rng = np.random.default_rng(1)
    pairs = []
    for model in plan.models * count:
        x = rng.integers(-128, 128, (1, *model.graph.inputs[0].shape), np.int8)
        tag = model.number.to_bytes(4, "little") if len(plan.models) > 1 else b""
        pairs.append((tag + x.tobytes(), run_micro(models()[model.graph.name], x)[0].tobytes()))
    return pairs
