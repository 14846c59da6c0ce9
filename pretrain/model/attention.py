"""Standard attention, V = X·Wv, and Memory Attention, V = K + Norm(E[token])."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from .architecture import Architecture
from .kernels import Visibility, attend
from .layers import Layers
from .norm import RMSNorm
from .rope import Rotation, rotate

# Takes a layer's new keys and values, and returns them with the earlier ones in front.
History = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Context(NamedTuple):
    """What all layers share in one forward pass."""

    rotation: Rotation
    visible: Visibility


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, folded: bool) -> None:
        super().__init__()
        hidden = arch.hidden_size
        self.head_dim = arch.head_dim
        self.layers = layers
        self.q_proj = layers.column(hidden, hidden)
        self.k_proj = layers.kv_heads(hidden, arch.num_kv_heads, arch.head_dim)
        self.v_proj = None if arch.has_tables else layers.kv_heads(hidden, arch.num_kv_heads, arch.head_dim)
        if arch.has_tables:
            self.m_proj = layers.embedding(arch.vocab_size, arch.kv_size)
            self.m_norm = nn.Identity() if folded else RMSNorm(arch.head_dim, arch.memory_norm_eps)
        self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.gate = layers.column(hidden, hidden) if arch.gate else None
        self.o_proj = layers.row(hidden, hidden)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def look_up(self, token_ids: Tensor) -> Tensor:
        """Norm(E[token]) from this layer's own table."""
        return self.m_norm(self.split_heads(self.m_proj(token_ids)))

    def forward(self, x: Tensor, memory: Tensor | None, context: Context, history: History | None) -> Tensor:
        """`memory` is Norm(E[token]), wherever it came from."""
        x = self.layers.fan_out(x)
        q, k = self.split_heads(self.q_proj(x)), self.split_heads(self.k_proj(x))
        v = None if self.v_proj is None else self.split_heads(self.v_proj(x))
        gate = None if self.gate is None else self.gate(x)
        return self.o_proj(self.mix(q, k, v, memory, gate, context, history))

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        memory: Tensor | None,
        gate: Tensor | None,
        context: Context,
        history: History | None,
    ) -> Tensor:
        """All between the projections. It never communicates, so it compiles whole under tensor parallelism."""
        if v is None:
            assert memory is not None
            v = k + memory
        q, k = rotate(self.q_norm(q), context.rotation), rotate(self.k_norm(k), context.rotation)
        if history is not None:
            k, v = history(k, v)
        mixed = attend(q, k, v, context.visible).flatten(-2)
        return mixed if gate is None else mixed * gate.sigmoid()
