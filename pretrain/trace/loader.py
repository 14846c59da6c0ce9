"""Times the real loader as one rank of many, with the requests for rows that the others would send it."""

import statistics
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.config.layout import layout_for
from pretrain.data.run_data import RunData
from pretrain.train.trainer import IndexedBatch, Trainer


def load(trainer: Trainer, repeats: int) -> tuple[IndexedBatch, float]:
    """Rank 0's first batch, and the median time that it takes to read and index. The network's time is left out."""
    config, run_data = trainer.config, RunData(trainer.config)
    layout = layout_for(config, dist.get_world_size())

    def indexed(data_rank: int) -> IndexedBatch:
        batch = run_data.train.batch(0, config.train.global_batch_size, layout, data_rank)
        return trainer.index(batch, trainer.groups.loading)

    # For each data rank, what it sends to rank 0 in each of its exchanges.
    sent: list[list[Tensor]] = []

    def record(received: Tensor, values: Tensor, _: Any, sent_counts: list[int], *__: Any) -> None:
        sent[-1].append(values[: sent_counts[0]].clone())
        received.copy_(values)  # any well-formed answer will do

    with mock.patch.object(dist, "all_to_all_single", record):
        for data_rank in range(layout.data):
            sent.append([])
            indexed(data_rank)

    seconds = []
    for _ in range(repeats):
        answers = zip(*sent, strict=True)
        with mock.patch.object(dist, "all_to_all_single", lambda out, *_, own=answers: torch.cat(next(own), out=out)):
            start, batch = time.thread_time(), indexed(0)
            seconds.append(time.thread_time() - start)
    return batch, statistics.median(seconds)
