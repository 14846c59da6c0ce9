"""The seam between training and lm-eval, which training does not import."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from pretrain.config.schema import ValidationConfig


class Question(NamedTuple):
    tokens: list[int]
    # How many of the last ones are scored.
    answer_length: int


# For each question, the answer's log-likelihood and whether greedy decoding would give it.
Likelihoods = Callable[[Sequence[Question]], list[tuple[float, bool]]]


class TaskScorer(Protocol):
    def scores(self, likelihoods: Likelihoods, context: int) -> dict[str, dict[str, float]]:
        """By task and metric."""


# From the settings and the data's tokenizer.
OpenScorer = Callable[[ValidationConfig, Path | None], TaskScorer]
