"""Gates on each head's memory. Both start at 1, so a gated model starts as an ungated one."""

import torch
from torch import Tensor, nn

from .roles import OptimizerGroup, Role, SumOver, declare, vector

# For the projection that gives a logit for each KV head from the hidden state.
HIDDEN_GATE = Role(OptimizerGroup.BLOCK_MATRIX, initial_value=0.0, sum_over=SumOver.KV_REPLICAS)


def gated(memory: Tensor, logits: Tensor) -> Tensor:
    """`memory` is [..., kv_heads, head_dim], and `logits` is [..., kv_heads]."""
    return 2 * logits.sigmoid()[..., None] * memory


class KeyGate(nn.Module):
    """It needs only the key, so MA-Recall can apply it again."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(head_dim))
        declare(self, vector(0.0, SumOver.ALL))

    def forward(self, memory: Tensor, k: Tensor) -> Tensor:
        return gated(memory, (k * self.weight).sum(-1))
