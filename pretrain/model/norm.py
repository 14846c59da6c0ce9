"""RMSNorm, computed in at least fp32 whatever the weights' dtype."""

import torch
from torch import Tensor, nn

from .roles import SumOver, declare, vector


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return nn.functional.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, sum_over: SumOver = SumOver.SEQUENCE) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        declare(self, vector(1.0, sum_over))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
