"""RMSNorm, computed in at least fp32 whatever the weights' dtype."""

import torch
from torch import Tensor, nn

from pretrain.model.spec.part import Weight
from pretrain.model.weights import OneWeight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return nn.functional.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype)


class RMSNorm(OneWeight):
    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        self.eps = weight.eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
