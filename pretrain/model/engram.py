"""Engram (arXiv 2601.07372): hashed n-gram rows, gated by the hidden state and added to it before attention."""

import torch
from torch import Tensor, nn

from .architecture import ENGRAM_KERNEL, Architecture
from .layers import Layers
from .lookback import Lookback
from .norm import RMSNorm
from .roles import STREAM_MATRIX, TABLE, SumOver, declare, vector
from .table_sets import ENGRAM

SMALLEST_SCORE = 1e-6
# The root's slope is unbounded at zero, where it would magnify rounding until runs in two layouts part.
SLOPE_FLOOR = 0.25


def signed_root(score: Tensor) -> Tensor:
    """sign(s)·√|s|. In the backward pass, its slope is at most that at SLOPE_FLOOR."""
    fixed = score.detach()
    slope = 0.5 * fixed.abs().clamp(min=SLOPE_FLOOR).rsqrt()
    return fixed.sign() * fixed.abs().clamp(min=SMALLEST_SCORE).sqrt() + (score - fixed) * slope


class Engram(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, layer: int) -> None:
        super().__init__()
        hidden, tables, self.layers = arch.hidden_size, arch.tables_of(layer)[ENGRAM], layers
        joined = len(tables.index.read_orders) * tables.width
        self.table = declare(layers.embedding(*tables.shape), TABLE)
        self.key_proj = declare(nn.Linear(joined, hidden, bias=False), STREAM_MATRIX)
        self.value_proj = declare(nn.Linear(joined, hidden, bias=False), STREAM_MATRIX)
        self.query_norm, self.key_norm, self.conv_norm = (RMSNorm(hidden, arch.norm_eps) for _ in range(3))
        self.conv = CausalConvolution(hidden, max(arch.engram_orders), layer)

    def forward(self, hidden: Tensor, rows: Tensor, lookback: Lookback) -> Tensor:
        joined = self.layers.scatter_tokens(rows.flatten(2))
        score = (self.query_norm(hidden) * self.key_norm(self.key_proj(joined))).sum(-1, keepdim=True)
        score = score * hidden.shape[-1] ** -0.5
        value = signed_root(score).sigmoid() * self.value_proj(joined)
        mixed = self.conv(self.layers.gather_tokens(self.conv_norm(value)), lookback)
        return value + nn.functional.silu(self.layers.scatter_tokens(mixed))


class CausalConvolution(nn.Module):
    """Depthwise and dilated. The weight is flat, nearest tap first, because it trains as the norms' vectors do."""

    def __init__(self, channels: int, dilation: int, layer: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(ENGRAM_KERNEL * channels))
        declare(self, vector(0.0, SumOver.NONE))
        self.distances, self.layer = [tap * dilation for tap in range(1, ENGRAM_KERNEL)], layer

    def forward(self, x: Tensor, lookback: Lookback) -> Tensor:
        own, *taps = self.weight.view(ENGRAM_KERNEL, -1)
        mixed = own * x
        for tap, earlier in zip(taps, lookback.earlier(x, self.distances, self.layer), strict=True):
            mixed = mixed.addcmul(tap, earlier)
        return mixed
