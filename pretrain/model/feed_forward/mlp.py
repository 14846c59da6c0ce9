"""The SwiGLU feed-forward."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.part import PartModule, Place
from pretrain.model.spec.mlp import MLPSpec


class MLP(PartModule):
    def __init__(self, spec: MLPSpec, layers: Layers, place: Place) -> None:
        super().__init__()
        weights, self.layers = spec.weights, layers
        self.gate_proj, self.up_proj = layers.build(weights["gate_proj"]), layers.build(weights["up_proj"])
        self.down_proj = layers.build(weights["down_proj"])
        layers.fuse([self.gate_proj, self.up_proj])

    def forward(self, x: Tensor, rows: Rows, context: Context) -> Tensor:
        outputs = self.layers.project(x, [self.gate_proj, self.up_proj])
        return self.down_proj(context.cheaply(lambda: self.swiglu(outputs)))

    def swiglu(self, outputs: Iterable[Tensor]) -> Tensor:
        gate, up = outputs
        return nn.functional.silu(gate) * up

    def compile_pieces(self, compile: Callable) -> None:
        self.swiglu = compile(self.swiglu)  # type: ignore[method-assign]
