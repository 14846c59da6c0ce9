"""Per-layer embeddings (PLE; Gemma): a narrow row for each token and layer, which joins the stream after the MLP."""

from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.part import PartModule, Place
from pretrain.model.spec.table_parts import PerLayerSpec
from pretrain.model.spec.tables import EMBEDDING, PER_LAYER


class PerLayerEmbedding(PartModule):
    def __init__(self, spec: PerLayerSpec, layers: Layers, place: Place) -> None:
        super().__init__()
        weights, self.layers, self.table = spec.weights, layers, layers.table(spec.table)
        self.input_proj, self.input_norm = layers.build(weights["input_proj"]), layers.build(weights["input_norm"])
        self.input_gate = layers.build(weights["input_gate"])
        self.output_proj, self.output_norm = layers.build(weights["output_proj"]), layers.build(weights["output_norm"])

    def forward(self, hidden: Tensor, rows: Rows, context: Context) -> Tensor:
        row = self.layers.scatter_tokens(rows[PER_LAYER].flatten(2)) * rows[PER_LAYER].shape[-1] ** 0.5
        projected = self.input_norm(self.input_proj(rows[EMBEDDING]) * hidden.shape[-1] ** -0.5)
        gate = nn.functional.gelu(self.input_gate(hidden), approximate="tanh")
        return self.output_norm(self.output_proj(gate * (row + projected) * 0.5**0.5))
