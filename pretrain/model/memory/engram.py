"""Engram (arXiv 2601.07372): hashed n-gram rows, gated by the hidden state and added to it before attention."""

from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.part import PartModule, Place
from pretrain.model.spec.table_parts import ENGRAM_TAPS, EngramSpec
from pretrain.model.spec.tables import ENGRAM
from pretrain.model.weights import OneWeight

SMALLEST_SCORE = 1e-6
# The root's slope is unbounded at zero, where it would magnify rounding until runs in two layouts part.
SLOPE_FLOOR = 0.25


def signed_root(score: Tensor) -> Tensor:
    """sign(s)·√|s|. In the backward pass, its slope is at most that at SLOPE_FLOOR."""
    fixed = score.detach()
    slope = 0.5 * fixed.abs().clamp(min=SLOPE_FLOOR).rsqrt()
    return fixed.sign() * fixed.abs().clamp(min=SMALLEST_SCORE).sqrt() + (score - fixed) * slope


class Engram(PartModule):
    def __init__(self, spec: EngramSpec, layers: Layers, place: Place) -> None:
        super().__init__()
        weights, self.layers, self.distances, self.name = spec.weights, layers, spec.distances, place.name
        self.table = layers.table(spec.table)
        self.key_proj, self.value_proj = layers.build(weights["key_proj"]), layers.build(weights["value_proj"])
        self.query_norm, self.key_norm = layers.build(weights["query_norm"]), layers.build(weights["key_norm"])
        self.conv_norm, self.conv = layers.build(weights["conv_norm"]), Convolution(weights["conv"])

    def forward(self, hidden: Tensor, rows: Rows, context: Context) -> Tensor:
        joined = self.layers.scatter_tokens(rows[ENGRAM].flatten(2))
        score = (self.query_norm(hidden) * self.key_norm(self.key_proj(joined))).sum(-1, keepdim=True)
        value = signed_root(score * hidden.shape[-1] ** -0.5).sigmoid() * self.value_proj(joined)
        normalised = self.layers.gather_tokens(self.conv_norm(value))
        mixed = self.conv(normalised, context.lookback.earlier(normalised, self.distances, self.name))
        return value + nn.functional.silu(self.layers.scatter_tokens(mixed))


class Convolution(OneWeight):
    """Depthwise, over a token and those that it is given from before it."""

    def forward(self, x: Tensor, earlier: list[Tensor]) -> Tensor:
        first_tap, *taps = self.weight.view(ENGRAM_TAPS, -1)
        mixed = first_tap * x
        for tap, values in zip(taps, earlier, strict=True):
            mixed = mixed.addcmul(tap, values)
        return mixed
