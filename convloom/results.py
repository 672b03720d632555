"""What hardware computed, whether simulated or on a board."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convloom.model.errors import ConvloomError
from convloom.planning import CompiledModel, Plan


@dataclass(frozen=True)
class Results:
    plan: Plan
    model: CompiledModel
    outputs: NDArray[np.int8]  # one row a sample, after the host's steps
    labels: NDArray[np.int64] | None

    @property
    def predictions(self) -> NDArray[np.int64] | None:
        """Each sample's class. An output that is a map, or has the input's shape, has no classes."""
        source, shape = self.model.graph.inputs[0], self.outputs.shape[1:]
        if shape == source.shape or self.outputs[0].size != (shape or (1,))[-1] or self.outputs[0].size < 2:
            return None
        return self.outputs.reshape(len(self.outputs), -1).argmax(axis=1)

    def summary(self) -> dict[str, Any]:
        predictions, labels = self.predictions, self.labels
        return self.plan.summary() | {
            "model": self.model.graph.name,
            "samples": len(self.outputs),
            "output_shape": list(self.outputs.shape[1:]),
            "predictions": None if predictions is None else predictions.tolist(),
            "labels": None if labels is None else labels.tolist(),
            "accuracy": None if predictions is None or labels is None else float((predictions == labels).mean()),
        }


def in_turns(counts: Sequence[int]) -> list[tuple[int, int]]:
    """The order of the tasks, as (model, sample), for that many samples of each model."""
    return [(model, sample) for sample in range(max(counts)) for model, count in enumerate(counts) if sample < count]


def each_models(
    answers: Sequence[NDArray[np.uint32]], tasks: Sequence[tuple[int, int]], model: CompiledModel
) -> NDArray[np.uint32]:
    """The model's answers, as samples × beats."""
    mine = [answer for answer, (number, _) in zip(answers, tasks, strict=True) if number == model.number]
    if lengths := {len(answer) for answer in mine} - {model.output_beats}:
        raise ConvloomError(
            f"The core answered with {sorted(lengths)} beats, and {model.graph.name} has {model.output_beats}."
        )
    return np.array(mine, np.uint32).reshape(-1, model.output_beats)
