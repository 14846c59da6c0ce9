"""A loaded model, as lm-eval takes it."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from lm_eval import evaluator
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from pretrain.hf.load import Loaded

PAPER_LENGTH = 2048


def simple_evaluate(model: LM, **options: Any) -> dict[str, Any]:
    """Without lm-eval's look at git, which prints `fatal:` outside a repository, and whose answer we do not store."""
    with mock.patch.object(evaluator, "get_git_commit_hash", lambda: None):
        return dict(evaluator.simple_evaluate(model, **options))


class HarnessModel(HFLM):
    """lm-eval cuts a prompt to fit, but fails on an answer longer than a small model's context. That gets more room."""

    def __init__(self, loaded: Loaded, batch_size: int, length: int) -> None:
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self._loaded, self._length = loaded, length
        # The tokenizer adds the special tokens that training saw. Summed in bf16, log-likelihoods would be far off.
        super().__init__(
            loaded.model, tokenizer=loaded.tokenizer, backend="causal", batch_size=batch_size, softmax_dtype="float32"
        )

    @property
    def max_length(self) -> int:
        return self._length

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        with self._length_at_least(max((len(answer) for _, _, answer in requests), default=0)):
            return super()._loglikelihood_tokens(requests, *args, **kwargs)

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        settings = [normalize_gen_kwargs(request.args[1], self.max_gen_toks) for request in requests]
        longest = max((setting["max_gen_toks"] for setting in settings), default=0)
        with self._length_at_least(longest + self._length if longest >= self._length else 0):
            return super().generate_until(requests, *args, **kwargs)

    @contextmanager
    def _length_at_least(self, tokens: int) -> Iterator[None]:
        self._loaded.require_positions(tokens)
        usual, self._length = self._length, max(self._length, tokens)
        try:
            yield
        finally:
            self._length = usual


class SeveralModels(LM):
    """Copies of a model on different GPUs, each with a thread and a share of the documents."""

    def __init__(self, models: Sequence[HarnessModel]) -> None:
        super().__init__()
        self._models = models

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return self._shared_out("loglikelihood", requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
        return self._shared_out("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return self._shared_out("generate_until", requests)

    def _shared_out(self, method: str, requests: list[Any]) -> list[Any]:
        # A document's choices stay together, since they may share a forward pass.
        owners = [request.doc_id % len(self._models) for request in requests]

        def answer(number: int, model: HarnessModel) -> Iterator[Any]:
            if model.device.type == "cuda":
                torch.cuda.set_device(model.device)
            own = [request for request, owner in zip(requests, owners, strict=True) if owner == number]
            return iter(getattr(model, method)(own, disable_tqdm=number > 0) if own else ())

        with ThreadPoolExecutor(len(self._models)) as pool:
            answers = list(pool.map(answer, range(len(self._models)), self._models))
        return [next(answers[owner]) for owner in owners]
