"""All that the trace replaces in the trainer: what needs values, a compiler, a GPU or the other ranks."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import varlen

from pretrain.config.attention_kernel import chooses_flash
from pretrain.config.schema import RunConfig
from pretrain.model import delta_rule, kernels
from pretrain.model.feed_forward import experts
from pretrain.optim.whole_matrices import MatrixShard
from pretrain.parallel import experts as spread
from pretrain.parallel.groups import ProcessGroups
from pretrain.tables import touched_update, worker
from pretrain.tables.zero3 import engine
from pretrain.tables.zero3.dense_update import DenseUpdate
from pretrain.trace.delta_kernel import delta_kernel
from pretrain.train import attention_kernel


class _NoThread:
    """Fake tensors and the recorder belong to one thread."""

    def __init__(self, *_: Any) -> None: ...

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(task())
        return done


class _NoAdamW:
    """The touched update's kernel runs on the host, behind the step."""

    def __init__(self, state: dict[str, list[Tensor]], *_: Any) -> None:
        self.width = state["weights"][0].shape[1]

    def read(self, _: np.ndarray, out: Tensor) -> Tensor:
        return out

    def step(self, *_: Any) -> None: ...

    def flush(self) -> None: ...


def _dense_step_on_host(update: DenseUpdate, *_: Any) -> None:
    """All that the device sees of it is the new weights' arrival."""
    for table in update._engine.weights:
        shard = update._engine.zero.working_shard(table.parameter)
        update._device.start_putting(update._device.host_buffer(shard.shape, shard.dtype))


def _even_shards(everyone: list[Any], own: list[MatrixShard], groups: ProcessGroups) -> None:
    """What the ranks would tell Muon that they hold, if each had an equal part of every matrix."""
    for rank in range(len(everyone)):
        everyone[rank] = [_even_shard(shard, rank // groups.tensor.size(), groups) for shard in own]


def _even_shard(shard: MatrixShard, data_rank: int, groups: ProcessGroups) -> MatrixShard:
    local, whole = shard.placement.local, shard.placement.whole
    ranks = (groups.expert_shards if len(whole) > 2 and local != whole else groups.shards).size()
    size = math.prod(local) // ranks
    return shard._replace(start=data_rank % ranks * size, size=size)


def _even_row_counts(
    counts: Tensor, arriving: Tensor, tensor_rank: int, choices: int, take: spread.Take
) -> spread.RowCounts:
    take(counts)
    tensor_ranks, ranks, _ = counts.shape
    each = choices // (tensor_ranks * ranks)
    arriving.zero_()[:, 0].fill_(each)
    return spread.RowCounts(0, [each] * ranks, [each] * ranks)


def _widened_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Fake tensors know the grouped product only in bf16."""
    return torch.nn.functional.grouped_mm(rows.bfloat16(), matrices.bfloat16().mT, offs=ends).to(rows.dtype)


@contextmanager
def stand_ins(config: RunConfig, groups: ProcessGroups, generation: int | None) -> Iterator[None]:
    cpu = torch.device("cpu")
    mesh, expert_mesh = groups.backbone_mesh(cpu), groups.expert_mesh(cpu)  # of real tensors
    replaced: list[tuple[object, str, object]] = [
        (groups, "backbone_mesh", lambda _: mesh),
        (groups, "expert_mesh", lambda _: expert_mesh),
        (spread, "row_counts", _even_row_counts),
        (worker, "ThreadPoolExecutor", _NoThread),
        (touched_update, "TouchedAdamW", _NoAdamW),
        (engine, "needs_host_adam", lambda _: False),
        # torch's copy of FlashAttention has the same operands, and can be given a kernel for the CPU.
        (kernels, "flash_attn", None),
        (attention_kernel, "chooses_flash", _chooses_flash),
        (dist, "all_gather_object", lambda everyone, own: _even_shards(everyone, own, groups)),
    ]
    if config.train.dtype != "bf16":
        replaced.append((experts, "grouped_product", _widened_product))
    elif generation is not None:
        replaced.append((delta_rule, "fla_kernel", lambda *_: delta_kernel))
    if config.parallel.offload_tables:
        replaced.append((DenseUpdate, "_step", _dense_step_on_host))
    varlen._varlen_attn.register_kernel("cpu", lambda q, *_: (torch.zeros_like(q), *_statistics(q)))
    varlen._varlen_attn_backward.register_kernel("cpu", lambda _, *inputs: tuple(map(torch.zeros_like, inputs[:3])))
    with ExitStack() as patches:
        for owner, name, stand_in in replaced:
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def _statistics(q: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty(q.shape[1], len(q)), torch.empty(2, dtype=torch.uint64)


def _chooses_flash(config: RunConfig, generation: int | None, has_package: bool) -> bool:
    return chooses_flash(config, generation, has_package=True)
