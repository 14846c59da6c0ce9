"""Multi-head latent attention (MLA; DeepSeek-V2): keys and values come from one small latent for each token."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .attention import Attend, Attention, Context
from .kernels import attend
from .layers import Layers
from .norm import RMSNorm
from .roles import KV_MATRIX, MATRIX, SumOver, declare
from .rope import rotate


class LatentAttention(Attention):
    """Tensor parallelism treats the latent as one KV head, of which every rank has a copy."""

    def __init__(self, arch: Architecture, layers: Layers) -> None:
        nn.Module.__init__(self)
        hidden, self.head_dim, self.rope_size = arch.hidden_size, arch.head_dim, arch.latent_rope_size
        self.layers, self.memory_target, self.has_ngrams = layers, None, False
        self.q_proj = declare(layers.column(hidden, arch.num_heads * (self.head_dim + self.rope_size)), MATRIX)
        self.kv_a_proj = declare(layers.kv_heads(hidden, 1, arch.latent_size + self.rope_size), KV_MATRIX)
        self.kv_a_norm = RMSNorm(arch.latent_size, arch.norm_eps, SumOver.ALL)
        self.kv_b_proj = declare(layers.column(arch.latent_size, 2 * arch.query_size), MATRIX)
        self.o_proj = declare(layers.row(arch.query_size, hidden), MATRIX)
        layers.fuse(self.input_projections())

    def input_projections(self) -> list[nn.Module]:
        return [self.q_proj, self.kv_a_proj]

    def mix(self, inputs: Iterable[Tensor], memory: Tensor | None, context: Context, through: Attend | None) -> Tensor:
        """`through` gets what a cache would hold in place of keys and values: the latent and the shared rotary key."""
        q, compressed = iter(inputs)
        q, q_rotary = q.unflatten(-1, (-1, self.head_dim + self.rope_size)).split([self.head_dim, self.rope_size], -1)
        q = torch.cat([q, rotate(q_rotary, context.rotation)], dim=-1)
        latent, k_rotary = compressed[:, :, None, : -self.rope_size], compressed[:, :, None, -self.rope_size :]
        held = self.kv_a_norm(latent), rotate(k_rotary, context.rotation)
        mixed = attend(q, *self.expand(*held), context.mask) if through is None else through(q, *held, None)
        return mixed[..., : self.head_dim].flatten(-2)

    def expand(self, latent: Tensor, k_rotary: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of every head. Fused kernels need them equally wide, so the values are padded."""
        k, v = self.layers.project_own(latent[:, :, 0], self.kv_b_proj).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        keys = torch.cat([k, k_rotary.expand(-1, -1, k.shape[2], -1)], dim=-1)
        return keys, nn.functional.pad(v, (0, self.rope_size))
