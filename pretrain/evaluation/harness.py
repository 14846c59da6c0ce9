"""Scores a model with lm-eval: by default the paper's suite, zero-shot at length 2,048."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import torch

from pretrain.common.errors import UserError
from pretrain.evaluation.evaluated_model import (
    copy_for_evaluation,
    load_for_evaluation,
    outputs_for,
    result_about,
    write_result,
)
from pretrain.evaluation.harness_model import PAPER_LENGTH, HarnessModel, SeveralModels, simple_evaluate
from pretrain.evaluation.tasks import load_tasks, task_manager
from pretrain.evaluation.text_digests import tasks_digest
from pretrain.report.results import FULL_SIZES, PAPER_SUITE, average, data_sizes

# lm-eval's 100,000 resamples of a perplexity take longer than scoring a small model does.
BOOTSTRAP_SAMPLES = 2000


def evaluate(
    name: str,
    out: Path,
    *,
    tasks: Sequence[str] | None = None,
    data: Path | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    dtype: str | None = None,
    shots: int | None = None,
    length: int | None = None,
    gpus: int = 1,
) -> dict[str, Any]:
    datasets.disable_progress_bars()
    outputs = outputs_for(out, "eval")
    if gpus > (torch.cuda.device_count() or os.cpu_count() or 1):
        raise UserError(f"--gpus {gpus} is more than this machine has.")
    loaded, manager, names = load_for_evaluation(name, out, dtype), task_manager(), list(tasks or PAPER_SUITE)
    text = tasks_digest(data, names)
    length = length or min(PAPER_LENGTH, loaded.context or PAPER_LENGTH)
    loaded.require_positions(length)
    copies = [loaded, *(copy_for_evaluation(loaded, dtype, gpu) for gpu in range(1, gpus))]
    models = [HarnessModel(copy, batch_size, length) for copy in copies]
    model = SeveralModels(models) if gpus > 1 else models[0]
    with redirect_stdout(sys.stderr):
        options = {"limit": limit, "bootstrap_iters": BOOTSTRAP_SAMPLES, "log_samples": False, "num_fewshot": shots}
        try:
            found = simple_evaluate(
                model, tasks=load_tasks(manager, names, data, shots), task_manager=manager, **options
            )
        except ValueError as error:
            if not str(error).startswith("Attempted to run task"):
                raise
            raise UserError(
                "One of the tasks runs generated code or needs images. Run it with the lm_eval command instead. "
                f"({error})"
            ) from None
    counts, mean = found["n-samples"], average(found["results"])
    full = {task: max(count["original"], FULL_SIZES.get(task, 0)) for task, count in counts.items()}
    partial = [
        f"{task} used {count['effective']:,} of its {full[task]:,} examples."
        for task, count in counts.items()
        if count["effective"] < full[task]
    ]
    if missing := [task for task in PAPER_SUITE if task not in counts]:
        partial.append(f"the paper's suite also has {', '.join(missing)}.")
    if length != PAPER_LENGTH:
        cause = "the model's context" if length == loaded.context else "the length"
        partial.append(f"{cause} is {length:,}, not {PAPER_LENGTH:,}.")
    if shots:
        partial.append(f"the prompts have {shots} examples, not none.")
    content = {
        "settings": {
            "tasks": names,
            "limit": limit,
            "shots": shots,
            "max_length": length,
            "data": data_sizes(data, names),
        },
        "results": found["results"],
        "average": mean and {"acc": mean.value / 100, "stderr": mean.error and mean.error / 100},
        "examples": {task: count["effective"] for task, count in counts.items()},
        "shots": found["n-shot"],
        "task_versions": found["versions"],
        "partial": partial,
    }
    result = result_about(name, loaded, content, text)
    write_result(outputs, result)
    return result
