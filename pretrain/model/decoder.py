"""The Llama-style decoder around the attention. Attribute names are the tensor names of checkpoints and exports."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .architecture import Architecture
from .attention import Attend, Attention, Context, across_query_groups
from .kernels import AttentionMask
from .layers import Layers
from .norm import RMSNorm
from .residual import Stream, residual_for
from .roles import INPUT_EMBEDDING, LM_HEAD, MATRIX, declare
from .rope import rotation_at
from .table_index import table_index

# Gives a layer its Norm(E[token]) for the tokens in hand, as [batch, tokens, kv_heads, head_dim].
Memory = Callable[[int], Tensor]


class MLP(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers) -> None:
        super().__init__()
        self.layers = layers
        self.gate_proj = declare(layers.column(arch.hidden_size, arch.intermediate_size), MATRIX)
        self.up_proj = declare(layers.column(arch.hidden_size, arch.intermediate_size), MATRIX)
        self.down_proj = declare(layers.row(arch.intermediate_size, arch.hidden_size), MATRIX)
        layers.fuse([self.gate_proj, self.up_proj])

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.swiglu(self.layers.project(x, [self.gate_proj, self.up_proj])))

    def swiglu(self, inputs: Iterable[Tensor]) -> Tensor:
        gate, up = inputs
        return nn.functional.silu(gate) * up


class Block(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, layer: int, folded: bool) -> None:
        super().__init__()
        self.attn_res = residual_for(arch, 2 * layer)
        self.attn_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.attn = Attention(arch, layers, layer, folded)
        self.mlp_res = residual_for(arch, 2 * layer + 1)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.mlp = MLP(arch, layers)

    def forward(self, stream: Stream, memory: Tensor | None, context: Context, through: Attend | None) -> Stream:
        stream = self.attn_res.add(stream, self._attention(self.attn_res(stream), memory, context, through))
        return self.mlp_res.add(stream, self.mlp(self.mlp_norm(self.mlp_res(stream))))

    def _attention(self, hidden: Tensor, memory: Tensor | None, context: Context, through: Attend | None) -> Tensor:
        if memory is None or self.attn.memory_target != "hidden":
            return self.attn(self.attn_norm(hidden), memory, context, through)
        added = across_query_groups(memory, hidden.shape[-1] // self.attn.head_dim).flatten(-2)
        added = self.attn.layers.scatter_tokens(added)
        return added + self.attn(self.attn_norm(hidden + added), None, context, through)


class Decoder(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, folded: bool = False, **for_other_bases: Any) -> None:
        super().__init__(**for_other_bases)
        self.arch, self.table_index, self._sharding = arch, table_index(arch), layers
        embedding = layers.tied_embedding if arch.tie_embeddings else layers.embedding
        self.embeddings = declare(embedding(arch.vocab_size, arch.hidden_size), INPUT_EMBEDDING)
        self.layers = nn.ModuleList(self.new_block(layer, folded) for layer in range(arch.num_layers))
        self.final_res = residual_for(arch, 2 * arch.num_layers)
        self.norm = RMSNorm(arch.hidden_size, arch.norm_eps)

    def new_block(self, layer: int, folded: bool) -> Block:
        return Block(self.arch, self._sharding, layer, folded)

    @property
    def blocks(self) -> Sequence[Block]:
        return cast(Sequence[Block], self.layers)

    def resident_memory(self, token_ids: Tensor) -> Memory:
        row_ids = self.table_index.row_ids(token_ids)
        return lambda layer: self.blocks[layer].attn.look_up(row_ids)

    def forward(
        self,
        embedded: Tensor,
        memory: Memory,
        positions: Tensor,
        mask: AttentionMask,
        recompute: bool = False,
    ) -> Tensor:
        """Final hidden states. With `recompute`, the backward pass reruns each block instead of storing its insides."""
        arch = self.arch
        context = Context(rotation_at(positions, arch.head_dim, arch.rope_theta, embedded.dtype), mask)

        def run(layer: int, *stream: Tensor) -> Stream:
            block = self.blocks[layer]
            rows = memory(layer) if block.attn.memory_target else None
            return block(stream, rows, context, None)

        stream: Stream = (self._sharding.scatter_tokens(embedded),)
        for layer in range(arch.num_layers):
            stream = checkpoint(run, layer, *stream, use_reentrant=False) if recompute else run(layer, *stream)
        return self._sharding.gather_tokens(self.norm(self.final_res(stream)))


class LanguageModel(nn.Module):
    """The decoder and its output projection. Training applies the latter inside the loss, a chunk at a time."""

    def __init__(self, arch: Architecture, layers: Layers, folded: bool = False) -> None:
        super().__init__()
        self.model = Decoder(arch, layers, folded)
        if not arch.tie_embeddings:
            self.lm_head = declare(layers.logits(arch.hidden_size, arch.vocab_size), LM_HEAD)

    @property
    def head(self) -> nn.Module:
        """The module whose weight gives the logits."""
        return self.model.embeddings if self.model.arch.tie_embeddings else self.lm_head


def meta_model(arch: Architecture, folded: bool = False) -> LanguageModel:
    """A model with no storage, from which to read names, shapes and roles."""
    with torch.device("meta"):
        return LanguageModel(arch, Layers(), folded)


def tensor_shapes(arch: Architecture, folded: bool = False) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in meta_model(arch, folded).named_parameters()}
