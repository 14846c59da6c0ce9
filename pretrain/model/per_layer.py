"""Per-layer embeddings (PLE; Gemma): a narrow row for each token and layer, which joins the stream after the MLP."""

from torch import Tensor, nn

from .architecture import Architecture
from .layers import Layers
from .norm import RMSNorm
from .roles import STREAM_MATRIX, TABLE, declare


class PerLayerEmbedding(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, size: int) -> None:
        super().__init__()
        hidden, self.layers = arch.hidden_size, layers
        self.table = declare(layers.embedding(arch.vocab_size, size), TABLE)
        self.input_proj = declare(nn.Linear(hidden, size, bias=False), STREAM_MATRIX)
        self.input_norm = RMSNorm(size, arch.norm_eps)
        self.input_gate = declare(nn.Linear(hidden, size, bias=False), STREAM_MATRIX)
        self.output_proj = declare(nn.Linear(size, hidden, bias=False), STREAM_MATRIX)
        self.output_norm = RMSNorm(hidden, arch.norm_eps)

    def forward(self, embedded: Tensor, hidden: Tensor, rows: Tensor) -> Tensor:
        row = self.layers.scatter_tokens(rows.flatten(2)) * rows.shape[-1] ** 0.5
        projected = self.input_norm(self.input_proj(embedded) * embedded.shape[-1] ** -0.5)
        gate = nn.functional.gelu(self.input_gate(hidden), approximate="tanh")
        return self.output_norm(self.output_proj(gate * (row + projected) * 0.5**0.5))
