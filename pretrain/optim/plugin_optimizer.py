"""Steps the blocks' matrices by a plugin's rule, with the same result in every layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pretrain.checkpoint.slices import KINDS
from pretrain.config.schema import OptimizerConfig
from pretrain.model.spec.plugins import OPTIMIZER, OptimizerState, UpdateRule, loaded_part
from pretrain.optim.whole_matrices import MatrixShard, WholeMatrices


class PluginOptimizer(torch.optim.Optimizer):
    def __init__(self, masters: Sequence[Tensor], shards: Sequence[MatrixShard], config: OptimizerConfig) -> None:
        """`masters` are this rank's flat fp32 `shards`, some of them empty."""
        settings = {"lr": config.lr, "lr_scale": config.matrix_lr_scale, "weight_decay": config.weight_decay}
        super().__init__(masters, settings)
        self._rule: UpdateRule = loaded_part(OPTIMIZER, config.name)
        self._config, self._matrices, self.updates = config, WholeMatrices(shards), 0
        for master in masters:
            self.state[master] = {kind: torch.zeros_like(master) for kind in KINDS[1:]}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Collective over all ranks."""
        (group,) = self.param_groups
        lr, masters = group["lr"], group["params"]
        self.updates += 1
        updates: Sequence[Tensor] = [self._elementwise(master) for master in masters]
        if self._rule.whole_matrices:
            updates = self._matrices.apply(self._rule.whole_matrices, updates)
        for master, update in zip(masters, updates, strict=True):
            master.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-lr)

    def _elementwise(self, master: Tensor) -> Tensor:
        """The update takes the gradient's memory. The rule may return one of its moments, which must stay as it is."""
        if master.grad is None:
            return torch.empty_like(master)
        betas = self._config.beta1, self._config.beta2
        state = OptimizerState(**self.state[master], step=self.updates, betas=betas, eps=self._config.eps)
        return master.grad.copy_(self._rule.elementwise(master.grad, state))
