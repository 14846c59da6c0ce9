"""Evens out the experts' loads, which are counted over the global batch so that no layout or micro-batch matters.

A load is known only once the whole batch has been routed. So the balance loss takes the last step's, as the bias does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.config.schema import RunConfig
from pretrain.model.part import Routing
from pretrain.model.spec.experts import BALANCE_BUFFERS
from pretrain.parallel.groups import ProcessGroups
from pretrain.train.build import ShardedModel


class Loads(NamedTuple):
    """By layer, with None for one without experts."""

    # The highest load over the mean load, and how many experts got no token.
    busiest_expert: list[float | None]
    idle_experts: list[int | None]


class Balance:
    def __init__(self, config: RunConfig, model: ShardedModel, groups: ProcessGroups, device: torch.device) -> None:
        self._config, self._groups, self._arch = config, groups, model.decoder.arch
        self._routers = [model.decoder.blocks[layer].get_submodule("mlp.router") for layer in self._arch.expert_layers]
        self._counts = torch.zeros(len(self._routers), self._arch.num_experts or 0, dtype=torch.int64, device=device)
        weights, buffer = (
            {weight.name: weight for weight in model.backbone.weights},
            BALANCE_BUFFERS[self._arch.balance][0],
        )
        # This rank's part of each router's buffer, and where that begins.
        self._shards = [
            model.backbone.shard(weights[f"model.layers.{layer}.mlp.router.{buffer}"], "weights")
            for layer in self._arch.expert_layers
        ]

    def begin(self) -> None:
        self._counts.zero_()

    def add(self, routings: Sequence[Routing], is_real: Tensor) -> Tensor | None:
        """Counts a micro-batch's choices, and returns each token's loss if there is any."""
        chosen = torch.stack([routing.chosen for routing in routings])
        self._counts.scatter_add_(1, chosen.flatten(1), is_real[..., None].long().expand_as(chosen).flatten(1))
        settings, losses = self._config.optimizer, []
        has_balance_loss = self._arch.balance == "loss" and settings.balance_loss
        if not (has_balance_loss or settings.router_z_loss):
            return None
        logits = torch.stack([routing.logits for routing in routings])  # [layers, batch, tokens, experts]
        if has_balance_loss:
            # Sigmoid scores are divided by their sum, which is this softmax.
            shares = (torch.nn.functional.logsigmoid(logits) if self._arch.router == "sigmoid" else logits).softmax(-1)
            loads = torch.stack([router.load for router in self._routers])[:, None, None]  # type: ignore[misc]
            losses.append(settings.balance_loss * (shares * loads).sum((0, 3)))
        if settings.router_z_loss:
            losses.append(settings.router_z_loss * logits.logsumexp(-1).square().sum(0))
        loss = torch.stack(losses).sum(0)
        # Every tensor rank has the whole loss, and their gradients are summed.
        return loss.detach().lerp(loss, 1 / self._groups.tensor.size())

    def finish(self) -> Tensor:
        """Collective. Returns the figures that `loads` reads."""
        if self._groups.data.size() > 1:
            dist.all_reduce(self._counts, group=self._groups.data)
        counts = self._counts.double()
        return torch.cat([counts.amax(1) / counts.mean(1), (counts == 0).sum(1)])

    def loads(self, figures: np.ndarray) -> Loads:
        busiest, idle = (
            dict(zip(self._arch.expert_layers, half.tolist(), strict=True)) for half in np.split(figures, 2)
        )
        layers = range(self._arch.num_layers)
        return Loads(
            [round(busiest[layer], 4) if layer in busiest else None for layer in layers],
            [round(idle[layer]) if layer in idle else None for layer in layers],
        )

    def update(self) -> None:
        # Both times the number of experts, so that they compare exactly.
        loads, mean = self._counts * self._counts.shape[1], self._counts.sum(1, keepdim=True)
        is_bias = self._arch.balance == "bias"
        values = (mean - loads).sign() * self._config.optimizer.balance_rate if is_bias else loads / mean
        own = [row[start : start + len(shard)] for row, (shard, start) in zip(values, self._shards, strict=True)]
        (torch._foreach_add_ if is_bias else torch._foreach_copy_)([shard for shard, _ in self._shards], own)
