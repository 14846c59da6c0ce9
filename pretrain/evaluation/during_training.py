"""`validation.tasks`: lm-eval, with the likelihoods that the training ranks compute."""

import functools
import logging
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import datasets
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from transformers import AutoTokenizer

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.config.schema import ValidationConfig
from pretrain.data import tokenizer as tokenizers
from pretrain.evaluation.harness_model import PAPER_LENGTH, simple_evaluate
from pretrain.evaluation.tasks import load_tasks, task_manager
from pretrain.report.results import metric_label, metrics_of
from pretrain.train.scorer import Likelihoods, Question

LIKELIHOOD_TASKS = ("loglikelihood", "loglikelihood_rolling", "multiple_choice")


class HarnessScorer:
    def __init__(self, settings: ValidationConfig, tokenizer: Path | None) -> None:
        if tokenizer is None:
            raise UserError("validation.tasks needs data that `pretrain prepare` made, for its tokenizer.")
        datasets.disable_progress_bars()
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self._manager, self._limit = task_manager(), settings.task_limit
        data = user_path(settings.task_data) if settings.task_data else None
        self._tasks = load_tasks(self._manager, settings.tasks, data, data_option="--set validation.task_data=")
        for name, task in self._manager.load(self._tasks)["tasks"].items():
            if task.OUTPUT_TYPE not in LIKELIHOOD_TASKS:
                raise UserError(f"validation.tasks has {name}, which generates text. Score it with `pretrain eval`.")
        self._model = _TrainedModel(tokenizer)

    def scores(self, likelihoods: Likelihoods, context: int) -> dict[str, dict[str, float]]:
        out, err = sys.stdout, sys.stderr

        def with_messages(questions: Sequence[Question]) -> list[tuple[float, bool]]:
            with redirect_stdout(out), redirect_stderr(err):
                return likelihoods(questions)

        self._model.likelihoods, self._model.length = with_messages, min(context, PAPER_LENGTH)
        # Its progress bars would fill the log, and its seeds are not for torch and NumPy, which a plugin may use.
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            options = {"bootstrap_iters": 0, "log_samples": False, "numpy_random_seed": None, "torch_random_seed": None}
            results = simple_evaluate(
                self._model, tasks=self._tasks, task_manager=self._manager, limit=self._limit, **options
            )["results"]
        return {
            task: {
                metric_label(*metric): float(results[task][",".join(metric)]) for metric in metrics_of(results, task)
            }
            for task in results
        }


class _TrainedModel(TemplateLM):
    """It makes the same tokens of a text as `pretrain eval` does."""

    likelihoods: Likelihoods
    length: int

    def __init__(self, tokenizer: Path) -> None:
        super().__init__()
        with tempfile.TemporaryDirectory() as folder:
            tokenizers.write_files(tokenizers.for_export(tokenizers.read_files(tokenizer)), Path(folder))
            self.tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
        # Every validation asks about the same texts, while all GPUs wait.
        self._encode = functools.cache(self.tokenizer.encode)

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.bos_token or self.tokenizer.eos_token)
        return list(self._encode(string, add_special_tokens=add_special_tokens))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        length = max([self.length, *(len(answer) for _, _, answer in requests)])
        return self.likelihoods(
            [Question((prompt + answer)[-length - 1 :], len(answer)) for _, prompt, answer in requests]
        )

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        texts = [
            list(utils.get_rolling_token_windows(self.tok_encode(*request.args), self.prefix_token_id, self.length, 1))
            for request in requests
        ]
        windows = [(None, *utils.make_disjoint_window(window)) for text in texts for window in text]
        answers = iter(self._loglikelihood_tokens(windows))
        return [sum(next(answers)[0] for _ in text) for text in texts]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        raise NotImplementedError("the training ranks do not generate")
