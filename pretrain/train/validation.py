"""The loss on held-out documents, and the size of each layer's keys and memory."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.config.layout import Layout
from pretrain.data.run_data import RunData
from pretrain.model.mixers.memory_reader import MemoryReader
from pretrain.train.trainer import Trainer


def validate(trainer: Trainer, run_data: RunData, layout: Layout, heartbeat: Callable[[], None]) -> dict[str, Any]:
    """The metrics of every held-out split. The sizes of keys and memory are those on the validation text."""
    metrics: dict[str, Any] = {}
    for split in run_data.held_out:
        metrics = _score(trainer, run_data, layout, split, heartbeat) | metrics
    return metrics


def _score(
    trainer: Trainer, run_data: RunData, layout: Layout, split: str, heartbeat: Callable[[], None]
) -> dict[str, Any]:
    """`key_norm` and `memory_norm` are root-mean-square lengths of one head's vector, a figure for each layer."""
    model, put, sources = trainer.model, trainer.device.put, len(run_data.corpora)
    zeros = functools.partial(torch.zeros, dtype=torch.float64, device=trainer.device.torch)
    losses, tokens, squares, real = zeros(sources), zeros(sources), zeros(2, model.decoder.arch.num_layers), zeros(0)
    text_bytes = zeros(1)

    def add_squares(kind: int, layer: int, values: Tensor) -> None:
        squares[kind, layer] += (values.float().square().sum(-1).mean(-1) * real).sum()

    memory_layers = model.decoder.arch.table_layers
    attentions = {n: block.attn for n, block in enumerate(model.decoder.blocks) if isinstance(block.attn, MemoryReader)}
    # Eager, since compiling a second set of graphs would cost more than validation does.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
        for layer, attention in attentions.items() if memory_layers else ():
            hook = attention.observe_keys.register_forward_hook(lambda _, __, k, layer=layer: add_squares(0, layer, k))
            hooks.enter_context(hook)
        for whole in run_data.held_out_batches(split, layout, trainer.groups.data.rank()):
            indexed = trainer.index(whole, trainer.groups.host)
            batch, rows, is_from = indexed.batch, trainer.look_up(indexed), put(np.eye(sources)[whole.sources])
            for micro in trainer.micro_batches(batch):
                real = micro.targets >= 0
                per_token = model.loss.per_token(trainer.decode(micro, rows).hidden, micro.targets)
                losses += per_token.sum(1, dtype=torch.float64) @ is_from[micro.number]
                tokens += real.sum(1, dtype=torch.float64) @ is_from[micro.number]
                for layer in memory_layers:
                    memory = attentions[layer].memory(rows.of_layer(micro.number, layer))
                    add_squares(1, layer, cast(Tensor, memory))
            text_bytes += run_data.text_bytes(batch)
            heartbeat()

    # Tensor-parallel ranks count the same text, which cancels in every ratio.
    sums = torch.cat([losses, tokens, text_bytes, squares.flatten()])
    dist.all_reduce(sums)
    losses, tokens, text_bytes, squares = sums.cpu().split([sources, sources, 1, squares.numel()])
    metrics: dict[str, Any] = {f"{split}_loss": (losses.sum() / tokens.sum()).item()}
    metrics[f"{split}_bits_per_byte"] = (losses.sum() / text_bytes).item() / math.log(2) if text_bytes > 0 else None
    paths = [share.path for share in run_data.config.data.shares]
    members = {path: torch.tensor([other == path for other in paths]) for path in paths}
    metrics[f"{split}_sources"] = {
        path: (losses[members[path]].sum() / tokens[members[path]].sum()).item() for path in members
    }
    if memory_layers:
        keys, memories = (squares.view(2, -1) / tokens.sum()).sqrt().tolist()
        metrics |= {"key_norm": keys, "memory_norm": memories}
    return metrics
