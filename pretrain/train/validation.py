"""The loss on held-out documents, and the size of each layer's keys and memory."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.data.batches import Batch
from pretrain.train.trainer import Trainer


def validate(trainer: Trainer, batches: Iterable[Batch], heartbeat: Callable[[], None]) -> dict[str, Any]:
    """`key_norm` and `memory_norm` are root-mean-square lengths of one head's vector, a figure for each layer."""
    model = trainer.model
    zeros = functools.partial(torch.zeros, dtype=torch.float64, device=trainer.device.torch)
    loss, squares, tokens = zeros(1), zeros(2, model.decoder.arch.num_layers), 0
    real = zeros(0)

    def add_squares(kind: int, layer: int, values: Tensor) -> None:
        squares[kind, layer] += (values.flatten(2).float().square().mean(-1) * real).sum()

    # Eager, since compiling a second set of graphs would cost more than validation does.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
        for layer, block in enumerate(model.decoder.blocks if model.tables else ()):
            hook = block.attn.observe_keys.register_forward_hook(lambda _, __, k, layer=layer: add_squares(0, layer, k))
            hooks.enter_context(hook)
        for batch in batches:
            rows = trainer.look_up(trainer.index(batch, trainer.groups.host))
            for micro in trainer.micro_batches(batch):
                real = micro.targets >= 0
                loss += model.loss.total(trainer.hidden_states(micro, rows), micro.targets)
                if rows.memory:
                    for layer in model.decoder.arch.table_layers:
                        add_squares(1, layer, rows.memory.read(layer, micro.number))
            tokens += batch.global_tokens
            heartbeat()

    means = torch.cat([loss, squares.flatten()]) / (tokens * trainer.groups.tensor.size())
    dist.all_reduce(means)
    if not model.tables:
        return {"val_loss": means[0].item()}
    keys, memories = (means[1:].view(2, -1) * model.decoder.arch.head_dim).sqrt().tolist()
    return {"val_loss": means[0].item(), "key_norm": keys, "memory_norm": memories}
