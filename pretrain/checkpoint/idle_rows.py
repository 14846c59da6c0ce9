"""What AdamW does to a table row that has no gradient, in closed form.

Such a row still moves: weight decay shrinks it, and its momentum runs out. After k updates, its moments are β₁ᵏm and
β₂ᵏv, and its weight is `keep·w − Σⱼ uⱼ·m / (√v + cⱼ)`. Neither `keep`, uⱼ nor cⱼ depends on the row's values, and each
cⱼ is proportional to Adam's epsilon. So one mean offset can stand for all of the cⱼ wherever √v is far larger than they
are. Elsewhere the updates are replayed one by one.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Row s of a history has what update s did, and then what all later updates do to a row that they leave idle:
# `keep`, Σu, Σuc and Σuc². touched_adamw.cpp has the same columns.
DECAY, STEP_SIZE, ROOT_CORRECTION, KEEP, DRIFT, OFFSET, SQUARED_OFFSET = range(7)
NO_UPDATE = np.array([1.0, 0, 1, 1, 0, 0, 0])
# The mean offset is used where √v is this many times the offsets' root mean square. Its relative error is then 1e-6.
CLOSED_FORM_MARGIN = 1000.0
# Momentum counts as spent once it moves a weight by this fraction of what it did at first.
SPENT = 1e-12


class AdamConstants(NamedTuple):
    beta1: float
    beta2: float
    eps: float

    @property
    def horizon(self) -> int:
        """The number of updates after which an idle row only decays."""
        return math.ceil(math.log(SPENT) / math.log(self.beta1 / math.sqrt(self.beta2))) if self.beta1 else 0


@dataclass(frozen=True)
class UpdateHistory:
    """It is never changed in place, so a background save can hold it."""

    adam: AdamConstants
    table: np.ndarray

    @classmethod
    def starting_at(cls, updates: int, adam: AdamConstants) -> "UpdateHistory":
        """For rows that are all up to date."""
        return cls(adam, np.tile(NO_UPDATE, (updates + 1, 1)))

    @property
    def updates(self) -> int:
        return len(self.table) - 1

    def extended(self, lr: float, weight_decay: float) -> "UpdateHistory":
        (beta1, beta2, eps), update = self.adam, self.updates + 1
        decay, step_size, correction = 1 - lr * weight_decay, lr / (1 - beta1**update), (1 - beta2**update) ** -0.5
        table = np.concatenate([self.table, NO_UPDATE[None]])
        table[update, :KEEP] = decay, step_size, correction
        table[:update, KEEP:] *= decay
        idle = np.arange(1, min(update, self.adam.horizon) + 1)
        root_scale = correction * beta2 ** (idle / 2)
        drift, offset = step_size * beta1**idle / root_scale, eps / root_scale
        table[update - idle, DRIFT:] += np.stack([drift, drift * offset, drift * offset**2], axis=1)
        return UpdateHistory(self.adam, table)

    def catch_up(self, kind: str, state: dict[str, Tensor], last_update: Tensor) -> Tensor:
        """The current `weights`, `exp_avg` or `exp_avg_sq` of rows whose `state` dates from their `last_update`."""
        last = last_update.long()
        if kind != "weights":
            beta = self.adam.beta1 if kind == "exp_avg" else self.adam.beta2
            return (state[kind] * beta ** (self.updates - last[:, None]).double()).float()
        if "exp_avg" not in state:  # under the row-wise rule, an idle row only decays
            return (torch.from_numpy(self.table)[last, KEEP, None] * state["weights"]).float()
        weights, moment, root = (
            state["weights"].double(),
            state["exp_avg"].double(),
            state["exp_avg_sq"].double().sqrt(),
        )
        keep, drift, offset, squared_offset = torch.from_numpy(self.table)[last, KEEP:, None].unbind(1)
        mean, mean_square = (total / drift.where(drift != 0, 1) for total in (offset, squared_offset))
        current = keep * weights - torch.where(drift * moment != 0, drift * moment / (root + mean), 0)
        near_epsilon = ((moment != 0) & (root < CLOSED_FORM_MARGIN * mean_square.sqrt())).any(1)
        if near_epsilon.any():
            current[near_epsilon] = self._replay(*(x[near_epsilon] for x in (weights, moment, root, last)))
        return current.float()

    def _replay(self, weights: Tensor, moment: Tensor, root: Tensor, last: Tensor) -> Tensor:
        (beta1, beta2, eps), replayed = self.adam, min(self.adam.horizon, self.updates - int(last.min()))
        table = torch.from_numpy(np.concatenate([self.table, NO_UPDATE[None]]))
        for idle in range(1, replayed + 1):
            decay, step_size, correction = table[(last + idle).clamp(max=self.updates + 1), :KEEP, None].unbind(1)
            step = step_size * beta1**idle * moment / (root * (correction * beta2 ** (idle / 2)) + eps)
            weights = decay * weights - step
        return weights * table[(last + replayed).clamp(max=self.updates), KEEP, None]
