"""The Llama-style decoder around the attention. Attribute names are the tensor names of checkpoints and exports."""

from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .architecture import Architecture
from .attention import Attention, Context, History
from .kernels import Visibility
from .layers import Layers
from .norm import RMSNorm
from .rope import rotation_at

# Gives a layer its Norm(E[token]) for the tokens in hand, as [batch, tokens, kv_heads, head_dim].
Memory = Callable[[int], Tensor]


class MLP(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers) -> None:
        super().__init__()
        self.layers = layers
        self.gate_proj = layers.column(arch.hidden_size, arch.intermediate_size)
        self.up_proj = layers.column(arch.hidden_size, arch.intermediate_size)
        self.down_proj = layers.row(arch.intermediate_size, arch.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers.fan_out(x)
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return nn.functional.silu(gate) * up


class Block(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, folded: bool) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.attn = Attention(arch, layers, folded)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.mlp = MLP(arch, layers)

    def forward(self, hidden: Tensor, memory: Tensor | None, context: Context, history: History | None) -> Tensor:
        hidden = hidden + self.attn(self.attn_norm(hidden), memory, context, history)
        return hidden + self.mlp(self.mlp_norm(hidden))


class Decoder(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, folded: bool = False) -> None:
        super().__init__()
        self.arch = arch
        self.embeddings = layers.embedding(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList(Block(arch, layers, folded) for _ in range(arch.num_layers))
        self.norm = RMSNorm(arch.hidden_size, arch.norm_eps)

    @property
    def blocks(self) -> Sequence[Block]:
        return cast(Sequence[Block], self.layers)

    def resident_memory(self, token_ids: Tensor) -> Memory:
        return lambda layer: self.blocks[layer].attn.look_up(token_ids)

    def forward(
        self,
        embedded: Tensor,
        memory: Memory,
        positions: Tensor,
        visible: Visibility,
        histories: Sequence[History] | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """Final hidden states. With `recompute`, the backward pass reruns each block instead of storing its insides."""
        arch = self.arch
        context = Context(rotation_at(positions, arch.head_dim, arch.rope_theta, embedded.dtype), visible)

        def run(layer: int, hidden: Tensor) -> Tensor:
            rows = memory(layer) if arch.has_tables else None
            return self.blocks[layer](hidden, rows, context, histories[layer] if histories else None)

        hidden = embedded
        for layer in range(arch.num_layers):
            hidden = checkpoint(run, layer, hidden, use_reentrant=False) if recompute else run(layer, hidden)
        return self.norm(hidden)


class LanguageModel(nn.Module):
    """The decoder and its output projection. Training applies the latter inside the loss, a chunk at a time."""

    def __init__(self, arch: Architecture, layers: Layers) -> None:
        super().__init__()
        self.model = Decoder(arch, layers)
        self.lm_head = layers.logits(arch.hidden_size, arch.vocab_size)
