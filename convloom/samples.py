"""The files of `--input` and `--output`."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from tokenize import TokenError
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convloom.model.errors import ConvloomError
from convloom.model.graph import Graph, Tensor

# All that numpy lets through from a file that is damaged, holds pickles, or is of another kind.
_FORMAT_ERRORS = (ValueError, EOFError, SyntaxError, TokenError, BadZipFile, zlib.error, RuntimeError, MemoryError)

Arrays = list[NDArray[Any]]  # one for each input or output, with a row a sample
Source = str | os.PathLike[str] | ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]


class Samples(NamedTuple):
    inputs: Arrays
    labels: NDArray[np.int64] | None = None


def read_samples(source: Source, tensors: Sequence[Tensor]) -> Samples:
    """From a .npy or .npz file, an array, or for several inputs a list or a dictionary of arrays."""
    arrays, labels = pick_arrays(source, [tensor.name for tensor in tensors])
    try:
        inputs = [check_samples(array, tensor) for array, tensor in zip(arrays, tensors, strict=True)]
        if len(counts := {len(x) for x in inputs}) > 1:
            raise ConvloomError(f"The inputs have {sorted(counts)} samples. Give the same number for each.")
        return Samples(inputs, None if labels is None else _check_labels(np.asarray(labels), len(inputs[0])))
    except ConvloomError as error:
        raise ConvloomError(f"{source}: {error}" if isinstance(source, str | os.PathLike) else str(error)) from None


def pick_arrays(source: Source, names: Sequence[str]) -> tuple[list[Any], Any]:
    """The array of each of the inputs with these names, and any labels; all unchecked."""
    place, count = "The dictionary", len(names)
    if isinstance(source, str | os.PathLike):
        place, source = str(source), _load(source)
    if not isinstance(source, Mapping):
        if count > 1 and not (isinstance(source, list | tuple) and len(source) == count):
            raise ConvloomError(
                f"The model's inputs are {', '.join(names)}. Give an array for each, in a .npz as x0, x1 and so on."
            )
        return list(source) if count > 1 else [source], None  # type: ignore[arg-type]
    numbered = ([f"{prefix}{index}" for index in range(count)] for prefix in ("x", "arr_"))
    for keys in (["x"], names, *numbered):
        if len(set(keys)) == count and all(key in source for key in keys):
            return [source[key] for key in keys], None if "y" in keys else source.get("y")
    wanted = ["x"] if count == 1 else [f"x{index}" for index in range(count)]
    raise ConvloomError(
        f"{place} holds {', '.join(source) or 'nothing'}, but no {' and '.join(wanted)}. "
        f"Save it with numpy.savez(file, {', '.join(f'{key}=samples' for key in wanted)})."
    )


def _load(path: str | os.PathLike[str]) -> NDArray[Any] | dict[str, NDArray[Any]]:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise ConvloomError(f"Cannot read {path}: {error.strerror}. Give the path of a .npy or .npz file.") from error
    except _FORMAT_ERRORS as error:
        raise ConvloomError(
            f"{path} is damaged, or is not a .npy or .npz file of numbers. Save an array with numpy.save."
        ) from error


def check_samples(array: ArrayLike, tensor: Tensor) -> NDArray[Any]:
    """Returns contiguous samples of the tensor's type and shape, and never guesses at a layout or a scale."""
    dtype = np.dtype(tensor.dtype)
    expected = f"Input '{tensor.name}' takes {dtype} samples of shape {tensor.shape}"
    try:
        x = np.asarray(array)
    except ValueError as error:
        raise ConvloomError(f"{expected}, but these differ in shape. Give one sample a row.") from error
    if tensor.shape not in (x.shape, x.shape[1:]) and x.shape[1:] != (1, *tensor.shape):
        rows = ", ".join(map(str, tensor.shape))
        raise ConvloomError(f"{expected}, but the array's shape is {x.shape}. Reshape or transpose it to (n, {rows}).")
    if not x.size:
        raise ConvloomError(f"{expected}, but the array has no rows. Give at least one sample.")
    if dtype.kind == "f" and x.dtype.kind != "f":
        raise ConvloomError(f"{expected}, but the array is {x.dtype}. Scale the samples as in training, and cast them.")
    if dtype.kind == "f" and not (abs(x) <= np.finfo(dtype).max).all():
        raise ConvloomError(f"{expected}, but some values are infinite or NaN. Leave those samples out.")
    if dtype.kind != "f" and (flaw := _flaw(x, dtype)):
        sign = "-" if tensor.zero_point < 0 else "+"
        formula = f"round(real / {tensor.scale:.9g}) {sign} {abs(tensor.zero_point)}"
        raise ConvloomError(
            f"{expected}, but {flaw}. Quantize the samples as {formula}, clip them, and cast to {dtype}."
        )
    return np.ascontiguousarray(x, dtype).reshape(-1, *tensor.shape)


def random_samples(tensor: Tensor, count: int, seed: int) -> NDArray[Any]:
    """Uniform over all of the tensor's integers. Floats span the int8 values of its scale and zero point."""
    rng, shape = np.random.default_rng(seed), (count, *tensor.shape)
    if np.dtype(tensor.dtype).kind == "f":
        return ((rng.uniform(-128, 127, shape) - tensor.zero_point) * tensor.scale).astype(tensor.dtype)
    limits = np.iinfo(tensor.dtype)  # type: ignore[type-var]
    return rng.integers(limits.min, limits.max + 1, shape, limits.dtype)


def random_inputs(graph: Graph, count: int, seed: int) -> Arrays:
    """For each input. A float one spans the range to which the model quantizes it."""
    inputs = []
    for index, tensor in enumerate(graph.inputs):
        held = tensor
        for layer in graph.layers:
            held = layer.output if held.dtype != np.int8 and held in layer.inputs else held
        inputs.append(
            random_samples(replace(tensor, scale=held.scale, zero_point=held.zero_point), count, seed + index)
        )
    return inputs


def check_output_path(path: str | os.PathLike[str], count_of_outputs: int) -> None:
    """Refuses a path that `write_outputs` would refuse, so that a long run need not be wasted."""
    suffix, target = Path(path).suffix.lower(), os.path.realpath(path)
    folder = os.path.dirname(target)
    if suffix not in (".npy", ".npz"):
        raise ConvloomError(f"Cannot tell which format to write to {path}. End its name in .npy or .npz.")
    if suffix == ".npy" and count_of_outputs != 1:
        raise ConvloomError(f"The model has {count_of_outputs} outputs, and {path} can hold one. Name a .npz file.")
    if not os.path.isdir(folder):
        raise ConvloomError(f"Cannot write {path}: there is no folder {folder}. Make it, or choose another path.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise ConvloomError(f"Cannot write {path}: it exists and is not a file. Choose another path.")
    if not os.access(folder, os.W_OK):
        raise ConvloomError(f"Cannot write {path}: its folder is read-only. Choose another path.")


def write_outputs(path: str | os.PathLike[str], outputs: Sequence[NDArray[Any]]) -> None:
    """Writes one output to a .npy, or any number to a .npz as arr_0, arr_1 and so on: whole, or not at all."""
    check_output_path(path, len(outputs))
    target = Path(os.path.realpath(path))
    try:
        with TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                if Path(path).suffix.lower() == ".npz":
                    np.savez(file, *outputs)
                else:
                    np.save(file, outputs[0])
            draft.replace(target)
    except OSError as error:
        raise ConvloomError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


def _is_whole(x: NDArray[Any]) -> bool:
    return x.dtype.kind in "iu" or (x.dtype.kind == "f" and bool((np.isfinite(x) & (x == x.round())).all()))


def _flaw(x: NDArray[Any], dtype: np.dtype[Any]) -> str | None:
    """Why the values cannot be taken as quantized ones."""
    limits = np.iinfo(dtype)
    if x.dtype == np.uint8 and dtype == np.int8:
        return "the array is uint8, which may be raw pixels (many image models take pixel - 128)"
    if x.dtype == np.int8 and dtype == np.uint8:
        return "the array is int8, which may be for an int8 model (a uint8 one mostly takes value + 128)"
    if x.dtype.kind not in "iuf":
        return f"the array is {x.dtype.name}"
    if not _is_whole(x):
        return f"the array is {x.dtype.name} with values that are not whole numbers"
    if x.min() < limits.min or x.max() > limits.max:
        return f"the values run from {x.min():g} to {x.max():g}, beyond {limits.min} to {limits.max}"
    return None


def _check_labels(y: NDArray[Any], count: int) -> NDArray[np.int64]:
    if y.size != count or not (y.dtype == bool or _is_whole(y)):
        raise ConvloomError(
            f"The labels y are {y.dtype.name} of shape {y.shape}, for {count} samples. "
            "Give one class number for each sample, or leave y out."
        )
    return y.astype(np.int64).ravel()
