"""The decoder: an embedding, a list of blocks, and a final norm."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.block import Block, BlockOutput, in_turn
from pretrain.model.context import Context, Rows, training_contexts
from pretrain.model.layers import Layers
from pretrain.model.lookback import recent_tokens
from pretrain.model.part import Routing
from pretrain.model.residual import Stream, residual_for
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.roles import INPUT_EMBEDDING, LM_HEAD
from pretrain.model.spec.tables import TableSet
from pretrain.model.token_classes import TokenClasses
from pretrain.model.weights import declare, declared_weights


class Decoded(NamedTuple):
    hidden: Tensor
    # [batch, tokens], or None if no part has one.
    auxiliary_loss: Tensor | None
    # One for each layer with experts.
    routings: tuple[Routing, ...]


class BlockGroup(NamedTuple):
    """Consecutive blocks, which run within `call(function, *stream)`. It may first fetch their weights."""

    layers: range
    call: Callable[..., BlockOutput] = operator.call


class Decoder(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, folded: bool = False, **for_other_bases: Any) -> None:
        super().__init__(**for_other_bases)
        # Whoever loads a model that merges tokens sets its own.
        self.token_classes = TokenClasses()
        self.arch, self.specs, self._sharding = arch, arch.blocks, layers
        self._keeps_embedding = any(part.reads_embedding for part in arch.parts)
        embedding = layers.tied_embedding if arch.tie_embeddings else layers.embedding
        self.embeddings = declare(embedding(arch.vocab_size, arch.hidden_size), INPUT_EMBEDDING)
        for tables in arch.table_sets:
            if tables.shared:
                self.add_module(tables.module_names[0], layers.table(tables))
        self.layers = nn.ModuleList(self.new_block(layer, folded) for layer in range(arch.num_layers))
        self.final_res = residual_for(self.specs[-1].residual, 2 * arch.num_layers)
        self.norm = layers.build(self.specs[-1].residual.norm)

    def new_block(self, layer: int, folded: bool) -> Block:
        return Block(self.specs[layer], self._sharding, layer, folded)

    @property
    def blocks(self) -> Sequence[Block]:
        return cast(Sequence[Block], self.layers)

    def indexed_tokens(self, tables: TableSet, recent: Tensor) -> Tensor:
        return self.token_classes.of(recent) if tables.merges_tokens else recent

    def row_ids(self, tables: TableSet, recent: Tensor) -> Tensor:
        return tables.row_ids(self.indexed_tokens(tables, recent))

    def first_stream(self, embedded: Tensor) -> Stream:
        return (embedded, embedded) if self._keeps_embedding else (embedded,)

    def forward(
        self,
        embedded: Tensor,
        rows_of: Callable[[int], Rows],
        contexts: Sequence[Context],
        recompute: bool = False,
        groups: Sequence[BlockGroup] = (),
    ) -> Decoded:
        """With `recompute`, the backward pass reruns each block instead of storing its insides."""

        def run(layer: int, *stream: Tensor) -> BlockOutput:
            return self.blocks[layer](stream, rows_of(layer), contexts[layer])

        def run_group(layers: range, *stream: Tensor) -> BlockOutput:
            run_one = functools.partial(checkpoint, run, use_reentrant=False) if recompute else run
            return in_turn(stream, (functools.partial(run_one, layer) for layer in layers))

        calls = (
            functools.partial(group.call, functools.partial(run_group, group.layers))
            for group in groups or [BlockGroup(range(len(self.layers)))]
        )
        stream, loss, routings = in_turn(self.first_stream(self._sharding.scatter_tokens(embedded)), calls)
        return Decoded(self._sharding.gather_tokens(self.norm(self.final_res(stream))), loss, routings)

    def with_resident_tables(self, token_ids: Tensor, recompute: bool = False, **masking: Any) -> Decoded:
        """With rows from the model's own tables. `masking` is passed to `training_contexts`."""
        embedded = self.embeddings(token_ids)
        contexts = training_contexts(self.specs, embedded, **masking)
        recent = recent_tokens(token_ids, contexts[0].lookback, self.arch.longest_ngram)

        def rows_of(layer: int) -> Rows:
            return {
                kind: self.blocks[layer].finished_rows(
                    tables, self.get_submodule(tables.module_name(layer))(self.row_ids(tables, recent))
                )
                for kind, tables in self.arch.tables_of(layer).items()
            }

        return Decoder.forward(self, embedded, rows_of, contexts, recompute)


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
    return {weight.name: tuple(weight.tensor.shape) for weight in declared_weights(meta_model(arch, folded))}
