"""timm's ResNet-18 at 224×224, quantized. Run by itself, this compares each of its layers with onnxruntime.

An argument names a quantized file to use in place of the download.
"""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from convloom.model.calibration.calibrate import calibrate
from convloom.model.runtime.compare import compare_with_runtime

REPOSITORY = "timm/resnet18.a1_in1k"
CACHE = Path(__file__).resolve().parents[1] / "build" / "resnet18_qdq.onnx"
SHAPE = (3, 224, 224)


def write_model(path: Path) -> None:
    """Downloads the weights, and quantizes them."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    with TemporaryDirectory(dir=path.parent) as folder:
        source = Path(folder, "float.onnx")
        onnx.save(float_model(weights), source)
        calibrate(source, images(16, seed=0), Path(folder, "int8.onnx")).path.replace(path)


def images(count: int, seed: int) -> NDArray[np.float32]:
    """Noise with the spectrum and range of normalized photographs. It serves for speed and exactness, not accuracy."""
    frequencies = np.hypot(np.fft.fftfreq(SHAPE[1])[:, None], np.fft.rfftfreq(SHAPE[2]))
    noise = np.fft.rfft2(np.random.default_rng(seed).normal(size=(count, *SHAPE)))
    x = np.fft.irfft2(noise / np.maximum(frequencies, 1 / SHAPE[1]))
    return (x / x.std()).clip(-2.1, 2.6).astype(np.float32)


def float_model(weights: dict[str, NDArray[np.float32]]) -> onnx.ModelProto:
    """ResNet-18 as an ONNX graph, around timm's weights."""
    nodes = []

    def node(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{kind}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, name: str, norm: str, stride: int = 1) -> str:
        border = weights[f"{name}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=[border] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", x, *parts)

    x = node("Relu", conv("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, number in product(range(1, 5), range(2)):
        block = f"layer{stage}.{number}"
        shrinks = f"{block}.downsample.0.weight" in weights
        y = node("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        y = conv(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = node("Relu", node("Add", y, shortcut))
    x = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)

    used = {name for onnx_node in nodes for name in onnx_node.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, *SHAPE))],
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, (1, len(weights["fc.bias"])))],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def cached_model() -> Path:
    if not CACHE.exists():
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        write_model(CACHE)
    return CACHE


def main() -> None:
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else cached_model()
    # The last two layers have so few values that it takes this many images to measure 0.01% of them.
    comparison = compare_with_runtime(path, images(64, seed=1))
    print(comparison.summary())
    sys.exit(1 if comparison.failures() else 0)


if __name__ == "__main__":
    main()
