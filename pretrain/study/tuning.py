"""What a grid search found, and what is doubtful about it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.runs.records import last_record
from pretrain.runs.status import read_status
from pretrain.study.grid import Point, axis_name


class Score(NamedTuple):
    point: Point
    # The final validation loss: infinite if the run diverged, and None until it has ended.
    loss: float | None


def validation_loss(run: Path) -> float | None:
    status = read_status(run)
    if status.get("state") == "diverged":
        return math.inf
    if status.get("state") != "finished":
        return None
    last = last_record(run)
    if "val_loss" not in last or last.get("step", 0) < status.get("step", 0):  # its metrics are cut off
        return None
    return math.inf if last["val_loss"] is None else float(last["val_loss"])


@dataclass(frozen=True)
class Search:
    scores: list[Score]

    @property
    def complete(self) -> bool:
        return all(score.loss is not None for score in self.scores)

    @property
    def best(self) -> Score | None:
        """None until every point has ended, and if they all diverged."""
        finite = [(score.loss, n) for n, score in enumerate(self.scores) if score.loss not in (None, math.inf)]
        return self.scores[min(finite)[1]] if finite and self.complete else None

    def values(self, axis: str) -> list[Any]:
        return [score.point[axis] for score in self.scores]

    @property
    def numeric_axes(self) -> list[str]:
        axes = self.scores[0].point
        return [axis for axis in axes if all(type(value) in (int, float) for value in self.values(axis))]

    def warnings(self) -> list[str]:
        if self.best is None:
            return ["Every point of the grid diverged." if self.complete else "The search has not finished."]
        found = []
        for axis in self.numeric_axes:
            value, values = self.best.point[axis], self.values(axis)
            # Nothing lies below 0.
            if min(values) < max(values) and value in (min(values), max(values)) and value != 0:
                beyond = "lower" if value == min(values) else "higher"
                found.append(f"The best {axis_name(axis)}, {value:g}, is on the grid's edge. Add {beyond} values.")
        return found


def unequal_tuning(baseline: str, baseline_points: int, points: int) -> list[str]:
    """An untuned variant counts as one point."""
    if baseline_points >= points:
        return []
    effort = f"the numbers of points tried are {baseline_points} and {points}"
    return [f"The baseline, {baseline}, was tuned less than this variant: {effort}. That favours the variant."]
