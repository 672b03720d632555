"""Quantizes a float model from samples of its input, and measures what that costs."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from math import inf, log10
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ConvloomError
from .load import is_tflite, read_model
from .runtime_packages import refusing
from .runtime_samples import Arrays


@dataclass(frozen=True)
class Calibration:
    """The quantized model, and its outputs against the float model's on the samples."""

    path: Path
    samples: int
    largest_error: float
    signal_to_noise_db: float
    agreement: float | None  # the share of samples with the same top class, if the one output is a row of scores

    def summary(self) -> str:
        classes = "" if self.agreement is None else f", same top class for {self.agreement:.1%}"
        return (
            f"Quantized with {self.samples} sample{'s' * (self.samples != 1)} and saved as {self.path}. Against float: "
            f"largest error {self.largest_error:.3g}, signal to noise {self.signal_to_noise_db:.1f} dB{classes}."
        )


def calibrate(
    model: str | PathLike[str], samples: NDArray[Any] | Arrays, destination: str | PathLike[str] | None = None
) -> Calibration:
    """Saves the model in int8, in its own format, and with its own float inputs and outputs.

    `samples` has a row a sample, or is a list of such arrays for several inputs. The default `destination` is
    NAME.int8.onnx or NAME.int8.tflite in the current folder.
    """
    file = Path(model)
    data, arrays = read_model(file), [samples] if isinstance(samples, np.ndarray) else samples
    path = Path(destination or f"{file.stem}.int8.{'tflite' if is_tflite(data) else 'onnx'}")
    if path.exists() and path.samefile(file):
        raise ConvloomError(f"The quantized model would replace {file}. Choose another path for it.")
    with _quiet(), refusing(f"{file.name} could not be quantized", "Check that it runs in its own framework."):
        quantized, before, after = (_tflite if is_tflite(data) else _onnx)(file, data, arrays)
    try:
        path.write_bytes(quantized)
    except OSError as error:
        raise ConvloomError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    return _measured(path, before, after)


def _tflite(file: Path, data: bytes, samples: Arrays) -> tuple[bytes, Arrays, Arrays]:
    from .calibration_tflite import is_float, quantize_tflite
    from .runtime_tflite import run_outputs

    _require_float(file, is_float(data))
    quantized = quantize_tflite(data, samples)
    return quantized, run_outputs(data, samples), run_outputs(quantized, samples)


def _onnx(file: Path, data: bytes, samples: Arrays) -> tuple[bytes, Arrays, Arrays]:
    from .calibration_onnx import quantize_onnx
    from .onnx_file import is_float, parse
    from .runtime_onnx import run_outputs

    model = parse(data, file)
    _require_float(file, is_float(model))
    quantized = quantize_onnx(model, samples)
    return quantized, run_outputs(model, samples), run_outputs(parse(quantized, file), samples)


def _require_float(file: Path, is_float: bool) -> None:
    if not is_float:
        raise ConvloomError(f"{file.name} is not a float model. Leave out --calibrate, or give the float one.")


def _measured(path: Path, before: Arrays, after: Arrays) -> Calibration:
    """Outputs that are class numbers count only towards the agreement."""
    pairs = [(x.astype(float), y) for x, y in zip(before, after, strict=True) if x.dtype.kind == "f"]
    signal, noise = sum(np.square(x).sum() for x, _ in pairs), sum(np.square(x - y).sum() for x, y in pairs)
    decibels = inf if not noise else 10 * log10(signal / noise) if signal else -inf
    largest = max((float(abs(x - y).max()) for x, y in pairs), default=0.0)
    x, y = before[0], after[0]
    agreement = None
    if len(before) == 1 and x.dtype.kind != "f":
        agreement = float((x == y).mean())
    elif len(before) == 1 and 1 < x[0].size == max(x.shape[1:]):
        agreement = float((x.reshape(len(x), -1).argmax(1) == y.reshape(len(y), -1).argmax(1)).mean())
    return Calibration(path, len(x), largest, decibels, agreement)


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizers print advice and progress that is meant for their own users."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
