"""What hardware computed, whether simulated or on a board."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convloom.hosting import HostedModel
from convloom.model.errors import ConvloomError
from convloom.planning import CompiledModel, Plan
from convloom.samples import Arrays
from convloom.stored import StoredPlan
from convloom.summary import Summary


@dataclass(frozen=True)
class Results:
    """The outputs of one model, for all its samples."""

    plan: Plan | StoredPlan
    model: HostedModel
    all_outputs: Arrays  # in the model's order, types and layouts, after the host's steps
    labels: NDArray[np.int64] | None

    @property
    def outputs(self) -> NDArray[Any]:
        """The first output, which for most models is the only one, with a row a sample."""
        return self.all_outputs[0]

    @property
    def predictions(self) -> NDArray[np.int64] | None:
        """Each sample's class, from scores or an arg max. A map, or an output of the input's shape, has none."""
        rows = self.outputs.reshape(len(self.outputs), -1)
        values_per_sample = rows.shape[1]
        shape = self.outputs.shape[1:]
        is_vector = values_per_sample == max((1, *shape))
        if len(self.all_outputs) > 1 or shape == self.model.graph.inputs[0].shape or not is_vector:
            return None
        if rows.dtype in (np.int32, np.int64):  # the model has taken the arg max itself
            return rows[:, 0].astype(np.int64) if values_per_sample == 1 else None
        return rows.argmax(axis=1) if values_per_sample > 1 else None

    def summary(self) -> Summary:
        predictions = self.predictions
        labels = self.labels
        accuracy = None
        if predictions is not None and labels is not None:
            accuracy = float((predictions == labels).mean())
        return self.plan.summary() | {
            "model": self.model.graph.name,
            "calibration": self.model.origin.summary(),
            "samples": len(self.outputs),
            "output_shape": list(self.outputs.shape[1:]),
            "output_shapes": [list(output.shape[1:]) for output in self.all_outputs],
            "predictions": None if predictions is None else predictions.tolist(),
            "labels": None if labels is None else labels.tolist(),
            "accuracy": accuracy,
        }


def joint_summary(results: Sequence[Results]) -> Summary:
    """One summary for the results of all of a plan's models.

    With several models, its "results" has each one's own figures, and those at the top are for one input to each.
    """
    summaries = [model_results.summary() for model_results in results]
    if len(summaries) == 1:
        return summaries[0]

    plan_summary = results[0].plan.summary()
    joint = dict(plan_summary)
    # A simulation has some of these keys, and a run on a board has the others.
    for key in ("samples", "samples_per_second", "cycles", "mismatches"):
        if key in summaries[0]:
            joint[key] = sum(summary[key] for summary in summaries)
    for key in ("seconds", "interval", "from_flash"):
        if key in summaries[0]:
            joint[key] = max(summary[key] for summary in summaries)
    mismatches = [summary["first_mismatch"] for summary in summaries if summary.get("first_mismatch")]
    joint["first_mismatch"] = mismatches[0] if mismatches else None

    joint["results"] = []
    for summary, model in zip(summaries, plan_summary["models"], strict=True):
        own_figures = {key: value for key, value in summary.items() if key not in plan_summary}
        joint["results"].append(own_figures | {"host_ops": model["host_ops"]})
    return joint


class Task(NamedTuple):
    """One inference: a model's number in the Program, and the number of one of its samples."""

    model: int
    sample: int


def tasks_in_turns(sample_counts: Sequence[int]) -> list[Task]:
    """The order in which the core is fed: a sample of each model in turn, for as long as that model has any."""
    tasks = []
    for sample in range(max(sample_counts)):
        for model, count in enumerate(sample_counts):
            if sample < count:
                tasks.append(Task(model, sample))
    return tasks


def answers_of(
    model: CompiledModel, answers: Sequence[NDArray[np.uint32]], tasks: Sequence[Task]
) -> NDArray[np.uint32]:
    """Picks one model's answers, as samples × beats, from the answers to all the tasks."""
    own_answers = [answer for answer, task in zip(answers, tasks, strict=True) if task.model == model.number]
    wrong_lengths = {len(answer) for answer in own_answers} - {model.output_beats}
    if wrong_lengths:
        raise ConvloomError(
            f"The core answered with {sorted(wrong_lengths)} beats, and {model.graph.name} has {model.output_beats}."
        )
    return np.array(own_answers, np.uint32).reshape(-1, model.output_beats)
