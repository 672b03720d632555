"""The host's part in running a model: its first and last steps, and the beats between them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.model import golden
from convloom.model.errors import ConvloomError
from convloom.model.graph import Graph, Tensor
from convloom.planner.codegen.program import Program, offsets
from convloom.planner.design import Design, RetiredDesign
from convloom.planner.lowering.lower import Lowered
from convloom.samples import Arrays, Samples, Source, random_inputs, read_samples
from convloom.sources import EXAMPLE, Origin
from convloom.summary import Summary

_RANDOM_SAMPLES = 4  # for a model that is given none


class HostedModel(ABC):
    """One model of a Program. It turns samples into the core's input beats, and output beats into its outputs."""

    number: int  # in its Program
    origin: Origin

    @property
    @abstractmethod
    def design(self) -> Design | RetiredDesign: ...

    @property
    @abstractmethod
    def lowered(self) -> Lowered: ...

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @property
    def graph(self) -> Graph:
        return self.lowered.graph

    @property
    def output_beats(self) -> int:
        return self.program.models[self.number].output_beats

    def samples(self, inputs: Source | None) -> Samples:
        """Samples and labels from a file or from arrays. With neither: the example's own, or seeded random ones."""
        if inputs is not None:
            return read_samples(inputs, self.graph.inputs)
        if self.origin.path == EXAMPLE:
            return read_samples(EXAMPLE.with_suffix(".npz"), self.graph.inputs)
        return Samples(random_inputs(self.graph, _RANDOM_SAMPLES, seed=0))

    def encode(self, *inputs: NDArray[Any]) -> NDArray[np.uint32]:
        """Turns samples of each of the model's inputs into a row of beats a sample, after the host's first steps."""
        lowered = self.lowered
        host_steps = replace(self.graph, layers=lowered.scaling)
        values = golden.run(host_steps, inputs, self.design.scale_bits)
        rows = np.zeros((len(inputs[0]), self.program.models[self.number].input_bytes), np.int8)
        for tensor, start in zip(lowered.inputs, offsets(lowered.inputs), strict=True):
            rows[:, start : start + tensor.size] = values[tensor].reshape(len(rows), tensor.size)
        return self.program.encode(rows, self.number)

    def decode(self, beats: NDArray[np.uint32]) -> Arrays:
        """Turns output beats into the tensors that the hardware computes, before the host's last steps."""
        rows = self.program.decode(beats, self.number)
        results = self.lowered.results
        places = zip(results, offsets(results), strict=True)
        return [rows[:, start : start + tensor.size].reshape(-1, *tensor.shape) for tensor, start in places]

    def finish(self, beats: NDArray[np.uint32]) -> Arrays:
        """Turns output beats into the model's outputs, with the host's last steps."""
        host_steps = replace(self.graph, inputs=self.lowered.results, layers=self.lowered.host)
        values = golden.run(host_steps, self.decode(beats))
        return [values[tensor] for tensor in self.graph.outputs]

    def summary(self) -> Summary:
        lowered = self.lowered
        return {
            "model": self.graph.name,
            "macs": self.graph.macs,
            "host_ops": [layer.operator for layer in (*lowered.scaling, *lowered.host)],
            "calibration": self.origin.summary(),
            "inputs": [_tensor_summary(tensor) for tensor in self.graph.inputs],
            "outputs": [_tensor_summary(tensor) for tensor in self.graph.outputs],
        }


def samples_of(models: Sequence[HostedModel], inputs: Sequence[Source | None] | None) -> list[Samples]:
    """The samples of each model, from its own entry of `inputs`."""
    if inputs is None:
        return [model.samples(None) for model in models]
    if len(inputs) != len(models):
        raise ConvloomError(f"There are {len(models)} models and {len(inputs)} inputs. Give one for each, or none.")
    return [model.samples(source) for model, source in zip(models, inputs, strict=True)]


def _tensor_summary(tensor: Tensor) -> Summary:
    return {"name": tensor.name, "type": np.dtype(tensor.dtype).name, "shape": list(tensor.shape)}
