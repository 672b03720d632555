"""The folders that keep each format version, and the models of their Programs."""

from functools import cache

import numpy as np

from convloom.model.tflite.reader import read_tflite
from convloom.sources import EXAMPLE
from support.networks.builder import Network
from support.paths import TESTS

FORMATS = TESTS / "formats"


@cache
def saved_model(folder_name):
    """The built-in example, or one whose maps do not fit on chip."""
    if not folder_name.endswith("off-chip"):
        return EXAMPLE.read_bytes()
    net = Network(np.random.default_rng(15), (24, 24, 3)).conv(120, 1)
    skip = net.last
    return net.depthwise().add(skip).max_pool(4).conv(8, 1).dense(10).to_bytes()


def saved_graph(folder_name):
    return read_tflite(saved_model(folder_name), "example.tflite")
