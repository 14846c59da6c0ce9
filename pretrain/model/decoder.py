"""The Llama-style decoder around the attention. Attribute names are the tensor names of checkpoints and exports."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .architecture import Architecture
from .attention import Attend, Attention, Context, Rows, across_query_groups
from .engram import Engram
from .kernels import AttentionMask
from .latent_attention import LatentAttention
from .layers import Layers
from .lookback import Lookback, WithinBatch, recent_tokens
from .norm import RMSNorm
from .per_layer import PerLayerEmbedding
from .residual import Stream, residual_for
from .roles import INPUT_EMBEDDING, LM_HEAD, MATRIX, ZERO_TABLE, declare
from .rope import Rotation, rotation_at
from .table_sets import ENGRAM, MEMORY, PER_LAYER, TableSet

# Gives a layer its rows for the tokens in hand.
RowSource = Callable[[int], Rows]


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
        self.engram = Engram(arch, layers, layer) if ENGRAM in arch.tables_of(layer) else None
        self.attn_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        is_latent = arch.attention == "latent"
        self.attn = LatentAttention(arch, layers) if is_latent else Attention(arch, layers, layer, folded)
        self.mlp_res = residual_for(arch, 2 * layer + 1)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.mlp = MLP(arch, layers)
        self.per_layer = PerLayerEmbedding(arch, layers, arch.per_layer_size) if arch.per_layer_size else None

    def row_norm(self, kind: str) -> nn.Module | None:
        """The norm that depends on one row alone, and so may be applied once to each distinct row."""
        is_alone = kind == MEMORY and not self.attn.has_ngrams
        return self.attn.m_norm if is_alone and not isinstance(self.attn.m_norm, nn.Identity) else None

    def finished_rows(self, tables: TableSet, looked_up: Tensor) -> Tensor:
        """What a table returned, as `Rows` holds it."""
        rows, norm = looked_up.unflatten(-1, (-1, tables.head_dim)), self.row_norm(tables.kind)
        return rows if norm is None else norm(rows)

    def forward(self, stream: Stream, rows: Rows, context: Context, through: Attend | None) -> Stream:
        hidden = self.attn_res(stream)
        if self.engram is not None:
            stream = self.attn_res.add(stream, self.engram(hidden, rows[ENGRAM], context.lookback))
            hidden = stream[-1]
        stream = self.attn_res.add(stream, self._attention(hidden, self.attn.memory(rows), context, through))
        stream = self.mlp_res.add(stream, self.mlp(self.mlp_norm(self.mlp_res(stream))))
        return stream if self.per_layer is None else self.mlp_res.add(stream, self.per_layer(*stream, rows[PER_LAYER]))

    def _attention(self, hidden: Tensor, memory: Tensor | None, context: Context, through: Attend | None) -> Tensor:
        if memory is None or self.attn.memory_target != "hidden":
            return self.attn(self.attn_norm(hidden), memory, context, through)
        added = across_query_groups(memory, hidden.shape[-1] // self.attn.head_dim).flatten(-2)
        added = self.attn.layers.scatter_tokens(added)
        return added + self.attn(self.attn_norm(hidden + added), None, context, through)


class Decoder(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, folded: bool = False, **for_other_bases: Any) -> None:
        super().__init__(**for_other_bases)
        self.arch, self._sharding = arch, layers
        embedding = layers.tied_embedding if arch.tie_embeddings else layers.embedding
        self.embeddings = declare(embedding(arch.vocab_size, arch.hidden_size), INPUT_EMBEDDING)
        for tables in arch.table_sets:
            if tables.shared:
                self.add_module(tables.module_names[0], declare(layers.embedding(*tables.shape), ZERO_TABLE))
        self.layers = nn.ModuleList(self.new_block(layer, folded) for layer in range(arch.num_layers))
        self.final_res = residual_for(arch, 2 * arch.num_layers)
        self.norm = RMSNorm(arch.hidden_size, arch.norm_eps)

    def new_block(self, layer: int, folded: bool) -> Block:
        return Block(self.arch, self._sharding, layer, folded)

    @property
    def blocks(self) -> Sequence[Block]:
        return cast(Sequence[Block], self.layers)

    def first_stream(self, embedded: Tensor) -> Stream:
        return (embedded, embedded) if self.arch.per_layer_size else (embedded,)

    def with_resident_tables(
        self, token_ids: Tensor, mask: AttentionMask, depth: Tensor | None = None, recompute: bool = False
    ) -> Tensor:
        """Final hidden states, with rows from the model's own tables. `depth` is that of `WithinBatch`."""
        positions = torch.arange(token_ids.shape[1], device=token_ids.device)[None]
        lookback = WithinBatch(positions if depth is None else depth)
        recent = recent_tokens(token_ids, lookback, self.arch.longest_ngram)

        def rows(layer: int) -> Rows:
            return {
                kind: self.blocks[layer].finished_rows(
                    tables, self.get_submodule(tables.module_name(layer))(tables.row_ids(recent))
                )
                for kind, tables in self.arch.tables_of(layer).items()
            }

        return Decoder.forward(self, self.embeddings(token_ids), rows, positions, mask, lookback, recompute)

    def forward(
        self,
        embedded: Tensor,
        rows: RowSource,
        positions: Tensor,
        mask: AttentionMask,
        lookback: Lookback | None = None,
        recompute: bool = False,
        scaled_rotation: Rotation | None = None,
    ) -> Tensor:
        """Final hidden states. With `recompute`, the backward pass reruns each block instead of storing its insides."""
        arch = self.arch
        rotation = scaled_rotation or rotation_at(positions, arch.rope_size, arch.rope_theta, embedded.dtype)
        context = Context(rotation, mask, lookback)

        def run(layer: int, *stream: Tensor) -> Stream:
            return self.blocks[layer](stream, rows(layer), context, None)

        stream = self.first_stream(self._sharding.scatter_tokens(embedded))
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
