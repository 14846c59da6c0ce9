"""Gives training its scorer, and loads lm-eval only for a run that has tasks."""

from pathlib import Path

from pretrain.config.schema import RunConfig, ValidationConfig
from pretrain.data.phases import PhasedData
from pretrain.train.scorer import TaskScorer


def open_scorer(settings: ValidationConfig, tokenizer: Path | None) -> TaskScorer:
    from pretrain.evaluation.during_training import HarnessScorer

    return HarnessScorer(settings, tokenizer)


def check_tasks(config: RunConfig) -> None:
    if config.validation.scores_tasks:
        open_scorer(config.validation, PhasedData(config).first.tokenizer_folder)
