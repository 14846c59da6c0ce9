"""Muon, with the update of `torch.optim.Muon` at its defaults, for matrices that are sharded over the ranks.

DeepSpeed's Muon orthogonalises each tensor-parallel shard alone, so its result would depend on the layout.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from pretrain.config.schema import OptimizerConfig
from pretrain.optim.whole_matrices import MatrixShard, WholeMatrices

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
SMALLEST_NORM = 1e-7


def orthogonalize(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of [count, rows, columns] near 1. It computes in their dtype."""
    (a, b, c), tall = NEWTON_SCHULZ_COEFFICIENTS, matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    # Row by row first, because one long fp32 sum drifts on a CPU.
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    x = x / torch.linalg.vector_norm(norms, dim=1, keepdim=True).to(x.dtype).clamp(min=SMALLEST_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """The momentum is sharded like the weights. It is a moving average of the gradient, so it is kept as `exp_avg`."""

    def __init__(
        self, masters: Sequence[Tensor], shards: Sequence[MatrixShard], config: OptimizerConfig, dtype: torch.dtype
    ) -> None:
        """`masters` are this rank's flat fp32 `shards`, some of them empty. The iteration runs in `dtype`."""
        settings = {"lr": config.muon_lr, "lr_scale": config.muon_lr / config.lr, "weight_decay": config.weight_decay}
        super().__init__(masters, settings)
        self._matrices, self._dtype = WholeMatrices(shards), dtype
        self._by_shape_factor: dict[float, list[int]] = defaultdict(list)
        for index, shard in enumerate(shards):
            rows, columns = shard.placement.whole[-2:]
            self._by_shape_factor[math.sqrt(max(1, rows / columns))].append(index)
        for master in masters:
            self.state[master] = {"exp_avg": torch.zeros_like(master)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Collective over all ranks. It overwrites the gradients.

        A rank holds a part of every matrix, so each operation takes all of them in one launch.
        """
        (group,) = self.param_groups
        lr, masters = group["lr"], group["params"]
        sizes = [len(master) for master in masters]
        updates = masters[0].new_empty(sum(sizes), dtype=self._dtype).split(sizes)
        gradients = [master.grad if len(master) else master for master in masters]
        momenta = [self.state[master]["exp_avg"] for master in masters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        torch._foreach_copy_(updates, gradients)
        self._matrices.apply(orthogonalize, updates)
        torch._foreach_copy_(gradients, updates)  # a sum of two dtypes would take a launch for each tensor
        torch._foreach_mul_(masters, 1 - lr * group["weight_decay"])
        for factor, members in self._by_shape_factor.items():
            torch._foreach_add_([masters[m] for m in members], [gradients[m] for m in members], alpha=-lr * factor)
