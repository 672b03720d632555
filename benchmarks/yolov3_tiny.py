"""YOLOv3-tiny's trunk and first head at 416×416, as an int8 .tflite file with seeded weights."""

import sys
from pathlib import Path

import numpy as np

from convloom.model.files import drafted

sys.path.append(str(Path(__file__).resolve().parents[1] / "sim_tests"))
from support.networks.builder import Network

SHAPE = (416, 416, 3)
HEAD_CHANNELS = 255  # three anchors, each with a box, a confidence and 80 classes
SLOPE = 0.1  # of the leaky ReLUs, below zero


def write_model(path: Path) -> None:
    net = Network(np.random.default_rng(0), SHAPE)
    for channels in (16, 32, 64, 128, 256):
        leaky_conv(net, channels, kernel=3)
        net.max_pool(2)
    leaky_conv(net, 512, kernel=3)
    net.max_pool(2, stride=1, padding="SAME")
    leaky_conv(net, 1024, kernel=3)
    leaky_conv(net, 256, kernel=1)
    leaky_conv(net, 512, kernel=3)
    net.conv(HEAD_CHANNELS, kernel=1)
    with drafted(path) as draft:
        draft.write_bytes(net.to_bytes())


def leaky_conv(net: Network, channels: int, *, kernel: int) -> None:
    """The activation shrinks the negative half of the range, and its scale and zero point fill int8 again."""
    net.conv(channels, kernel, zero_point=0)
    scale = float(net.stored.scales[0]) * (1 + SLOPE) / 2
    zero_point = -128 + round(256 * SLOPE / (1 + SLOPE))
    net.activation("LEAKY_RELU", scale=scale, zero_point=zero_point, Alpha=SLOPE)
