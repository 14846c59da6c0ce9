"""Multi-head latent attention. It caches a latent and a rotary key for each token, and expands them in every step."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.part import PartModule, Place
from pretrain.model.rope import rotate
from pretrain.model.spec.latent_attention import LatentAttentionSpec


class LatentAttention(PartModule):
    def __init__(self, spec: LatentAttentionSpec, layers: Layers, place: Place) -> None:
        super().__init__()
        weights, self.layers, self.head_dim, self.rope_size = spec.weights, layers, spec.head_dim, spec.rope.size
        self.q_proj, self.kv_a_proj = layers.build(weights["q_proj"]), layers.build(weights["kv_a_proj"])
        self.kv_a_norm = layers.build(weights["kv_a_norm"])
        self.kv_b_proj, self.o_proj = layers.build(weights["kv_b_proj"]), layers.build(weights["o_proj"])
        layers.fuse([self.q_proj, self.kv_a_proj])

    def forward(self, x: Tensor, rows: Rows, context: Context) -> Tensor:
        return self.o_proj(self.mix(self.layers.project(x, [self.q_proj, self.kv_a_proj]), context))

    def mix(self, outputs: Iterable[Tensor], context: Context) -> Tensor:
        q, compressed = iter(outputs)
        q, q_rotary = q.unflatten(-1, (-1, self.head_dim + self.rope_size)).split([self.head_dim, self.rope_size], -1)
        q = torch.cat([q, rotate(q_rotary, context.rotation)], dim=-1)
        latent, k_rotary = compressed[:, :, None, : -self.rope_size], compressed[:, :, None, -self.rope_size :]
        latent, k_rotary = context.attention.extend(self.kv_a_norm(latent), rotate(k_rotary, context.rotation))
        k, v = self.layers.project_own(latent[:, :, 0], self.kv_b_proj).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        keys = torch.cat([k, k_rotary.expand(-1, -1, k.shape[2], -1)], dim=-1)
        # Fused kernels need keys and values to be equally wide.
        values = nn.functional.pad(v, (0, self.rope_size))
        return context.attention.attend(q, keys.to(q.dtype), values.to(q.dtype))[..., : self.head_dim].flatten(-2)

    def compile_pieces(self, compile: Callable) -> None:
        self.mix = compile(self.mix)  # type: ignore[method-assign]
