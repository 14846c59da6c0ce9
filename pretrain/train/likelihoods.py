"""`validation.tasks`: rank 0 runs the harness, and all ranks compute the likelihoods that it asks for."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist

from pretrain.config.layout import Layout
from pretrain.data.batches import MASKED, Batch
from pretrain.parallel.context import own_stretch
from pretrain.train.scorer import Question, TaskScorer
from pretrain.train.trainer import Trainer

SHORTEST = 16


class Examiner:
    def __init__(self, trainer: Trainer, layout: Layout, seq_len: int, heartbeat: Callable[[], None]) -> None:
        self._trainer, self._layout, self._seq_len, self._heartbeat = trainer, layout, seq_len, heartbeat

    def scores(self, scorer: TaskScorer | None) -> dict[str, dict[str, float]]:
        """Collective. Only rank 0 has a scorer, and gets the scores."""
        from_rank_0 = self._trainer.groups.from_rank_0
        if scorer is None:
            while (questions := from_rank_0(None)) is not None:
                self._likelihoods(questions)
            return {}
        scores = scorer.scores(lambda questions: self._likelihoods(from_rank_0(questions)), self._seq_len)
        from_rank_0(None)
        return scores

    def _likelihoods(self, questions: Sequence[Question]) -> list[tuple[float, bool]]:
        trainer = self._trainer
        # The last column is for the rows that only pad a batch.
        sums = torch.zeros(2, len(questions) + 1, dtype=torch.float64, device=trainer.device.torch)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for batch, numbers in self._batches(questions):
                indexed = trainer.index(batch, trainer.groups.host)
                (micro,), rows = trainer.micro_batches(indexed.batch), trainer.look_up(indexed)
                own = batch.targets[0, :, own_stretch(batch.targets.shape[-1], trainer.groups.context)]
                # Only the answers' logits are computed. One more position keeps them from being none.
                scored = np.append(np.flatnonzero(own >= 0), 0)
                owners = np.append(numbers[scored[:-1] // own.shape[1]], len(questions))
                hidden, at = trainer.decode(micro, rows).hidden.flatten(0, 1), trainer.device.put(scored)
                losses, hits = trainer.model.loss.per_token_and_hits(
                    hidden[at][None], micro.targets.flatten()[at][None]
                )
                sums.index_add_(1, trainer.device.put(owners), torch.stack([losses.double(), (~hits).double()]))
                self._heartbeat()
        dist.all_reduce(sums, group=trainer.groups.data)
        return [(-loss, not misses) for loss, misses in trainer.device.take(sums).T[:-1].tolist()]

    def _batches(self, questions: Sequence[Question]) -> Iterator[tuple[Batch, np.ndarray]]:
        """This rank's share, with each row's question. No pass has more tokens than a training pass."""
        layout = self._layout
        share, left = self._trainer.groups.data.rank() // layout.context, list(range(len(questions)))
        left.sort(key=lambda number: -len(questions[number].tokens))
        while left:
            length = self._padded(len(questions[left[0]].tokens) - 1)
            most = max(layout.micro_batch_size * self._seq_len // length, 1)
            rows = min(most, math.ceil(len(left) / layout.batch_shares))
            own, left = left[share * rows : (share + 1) * rows], left[rows * layout.batch_shares :]
            inputs, targets = np.zeros((1, rows, length), np.int64), np.full((1, rows, length), MASKED)
            for row, (tokens, answer_length) in enumerate(questions[number] for number in own):
                end = len(tokens) - 1
                inputs[0, row, :end], targets[0, row, end - answer_length : end] = tokens[:-1], tokens[-answer_length:]
            yield Batch(inputs, targets, None, inputs.size * layout.batch_shares), np.array(own, np.int64)

    def _padded(self, tokens: int) -> int:
        """To few lengths, since cuDNN plans for each one. The ranks must be able to split it."""
        ranks, reach = self._layout.tensor * self._layout.context, self._trainer.model.decoder.arch.reach
        length = 2 ** (max(tokens, SHORTEST, reach * self._layout.context) - 1).bit_length()
        return math.ceil(length / ranks) * ranks
