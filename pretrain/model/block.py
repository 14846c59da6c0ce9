"""A block, built from its spec. Its modules' names are the tensor names of checkpoints and exports."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.feed_forward.experts import MixtureOfExperts
from pretrain.model.feed_forward.mlp import MLP
from pretrain.model.from_plugin import PluginModule
from pretrain.model.layers import Layers
from pretrain.model.memory.engram import Engram
from pretrain.model.memory.per_layer import PerLayerEmbedding
from pretrain.model.mixers.attention import Attention
from pretrain.model.mixers.latent_attention import LatentAttention
from pretrain.model.mixers.linear_attention import LinearAttention
from pretrain.model.part import PartModule, Place, Routing
from pretrain.model.residual import Stream, residual_for
from pretrain.model.spec.attention import AttentionSpec
from pretrain.model.spec.block import BlockSpec
from pretrain.model.spec.experts import ExpertsSpec
from pretrain.model.spec.latent_attention import LatentAttentionSpec
from pretrain.model.spec.linear_attention import LinearAttentionSpec
from pretrain.model.spec.mlp import MLPSpec
from pretrain.model.spec.plugin_parts import PluginMixer, PluginPart
from pretrain.model.spec.table_parts import EngramSpec, PerLayerSpec
from pretrain.model.spec.tables import EMBEDDING, TableSet

MODULES: dict[type, Callable[[Any, Layers, Place], PartModule]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    LinearAttentionSpec: LinearAttention,
    MLPSpec: MLP,
    ExpertsSpec: MixtureOfExperts,
    EngramSpec: Engram,
    PerLayerSpec: PerLayerEmbedding,
    PluginMixer: PluginModule,
    PluginPart: PluginModule,
}


class BlockOutput(NamedTuple):
    stream: Stream
    # [batch, tokens], or None if no part has one.
    auxiliary_loss: Tensor | None
    # One for each part with experts.
    routings: tuple[Routing, ...]


class Block(nn.Module):
    def __init__(self, spec: BlockSpec, layers: Layers, layer: int, folded: bool) -> None:
        super().__init__()
        self.before, self.after = ([name for name, _ in parts] for parts in (spec.before, spec.after))
        self.reads_embedding = any(part.reads_embedding for part in spec.parts.values())

        def build(name: str) -> PartModule:
            return MODULES[type(spec.parts[name])](spec.parts[name], layers, Place(f"layers.{layer}.{name}", folded))

        self.attn_res = residual_for(spec.residual, 2 * layer)
        for name in self.before:
            self.add_module(name, build(name))
        self.attn_norm, self.attn = layers.build(spec.residual.norm), build("attn")
        self.mlp_res = residual_for(spec.residual, 2 * layer + 1)
        self.mlp_norm, self.mlp = layers.build(spec.residual.norm), build("mlp")
        for name in self.after:
            self.add_module(name, build(name))

    def forward(self, stream: Stream, rows: Rows, context: Context) -> BlockOutput:
        losses: list[Tensor] = []
        routings: list[Routing] = []
        if self.reads_embedding:
            rows = {**rows, EMBEDDING: stream[0]}

        def run(part: nn.Module, x: Tensor) -> Tensor:
            output = part(x, rows, context)
            if isinstance(output, tuple):
                output, beside = output
                if isinstance(beside, Routing):
                    routings.append(beside)
                else:
                    losses.append(beside)
            return output

        def normalised(norm: nn.Module, x: Tensor) -> Tensor:
            return context.cheaply(lambda: norm(x))

        hidden = self.attn_res(stream)  # [batch, tokens, hidden_size]
        for name in self.before:
            stream = self.attn_res.add(stream, run(getattr(self, name), hidden))
            hidden = stream[-1]
        added = self.attn.before_norm(rows)
        if added is None:
            mixed = run(self.attn, normalised(self.attn_norm, hidden))
        else:
            mixed = added + run(self.attn, normalised(self.attn_norm, hidden + added))
        stream = self.attn_res.add(stream, mixed)
        stream = self.mlp_res.add(stream, run(self.mlp, normalised(self.mlp_norm, self.mlp_res(stream))))
        for name in self.after:
            stream = self.mlp_res.add(stream, run(getattr(self, name), stream[-1]))
        return BlockOutput(stream, total_of(losses), tuple(routings))

    def row_norm(self, kind: str) -> nn.Module | None:
        return getattr(self, kind.partition(".")[0]).row_norm(kind)

    def finished_rows(self, tables: TableSet, looked_up: Tensor) -> Tensor:
        """What a table returned, as `Rows` holds it."""
        rows, norm = looked_up.unflatten(-1, (-1, tables.head_dim)), self.row_norm(tables.kind)
        return rows if norm is None else norm(rows)


def in_turn(stream: Stream, steps: Iterable[Callable[..., BlockOutput]]) -> BlockOutput:
    """Passes the stream through each, and joins what else they return."""
    losses, routings = [], list[Routing]()
    for step in steps:
        stream, loss, own_routings = step(*stream)
        losses.append(loss)
        routings += own_routings
    return BlockOutput(stream, total_of(losses), tuple(routings))


def total_of(losses: Sequence[Tensor | None]) -> Tensor | None:
    given = [loss for loss in losses if loss is not None]
    return sum(given[1:], given[0]) if given else None
