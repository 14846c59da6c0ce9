"""A block as transformers and vLLM run it: with their attention kernels, caches and gradient checkpointing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from pretrain.hf.model.host_tables import Arrivals
from pretrain.hf.model.recall import unpaired
from pretrain.hf.model.recall_attention import TableRows, attend_without_values, bare_table, needs_no_values
from pretrain.hf.model.recurrent_state import CachedRecurrence
from pretrain.model.block import Block
from pretrain.model.context import Context
from pretrain.model.layers import Layers
from pretrain.model.mixers.attention import Attention
from pretrain.model.rope import Rotation
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.part import Mixer, Rope
from pretrain.model.spec.tables import MEMORY, NGRAMS, TableSet

# cuDNN builds a plan for every new shape, which a growing cache would pay for with each token.
CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Lookup(NamedTuple):
    """What every table of a set is asked for."""

    # As `TableSet.row_ids` gives them; or the distinct rows, and then each read's place among them. With MA-Recall,
    # the tokens are all that the cache holds, and then the new ones.
    row_ids: Tensor
    places: Tensor | None = None
    # The rows on their way from tables on the host.
    arrivals: Arrivals | None = None
    # Reads a table that the layers share. Not the module itself, which `device_map` would move to each layer's device.
    table: Callable[..., Tensor] | None = None
    # Whether every layer reads its `bare_table` by `row_ids`.
    is_in_place: bool = False


class History(NamedTuple):
    """With MA-Recall, the cached tokens that a window shows: where they are among those looked up, and their angles."""

    tokens: slice
    rotations: dict[Rope, Rotation]


class Pass(NamedTuple):
    """What all layers share in one forward pass."""

    # By each layer's RoPE and window.
    rotations: dict[Rope, Rotation]
    masks: dict[int | None, Any]
    lookback: Any
    # One for each set of tables.
    lookups: list[Lookup]
    cache: Any
    # By the window. Empty without MA-Recall.
    histories: dict[int | None, History]
    # For the attention kernel.
    options: dict[str, Any]


class AttentionInterface(nn.Module):
    """The kernel that the config names. vLLM finds it by this `forward`'s source, and its attributes are Llama's."""

    def __init__(self, config: Any, mixer: Mixer, layer: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal, self.window = config, layer, True, mixer.window
        self.scaling, self.num_key_value_groups = mixer.score_size**-0.5, mixer.query_groups

    @property
    def dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        """It takes [batch, heads, tokens, head_dim], and returns the output and, if it has them, the weights."""
        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        return kernel(
            self, q, k, v, mask, dropout=self.dropout, scaling=self.scaling, sliding_window=self.window, **options
        )


class CachedAttention:
    """One layer's `AttentionBackend` for one forward pass."""

    def __init__(self, layer: "MemoryAttentionDecoderLayer", shared: Pass, read: dict[str, TableRows]) -> None:
        self._layer, self._shared, self._read = layer, shared, read
        self._mask, self._options = shared.masks.get(layer.mixer.window), dict(shared.options)
        self.recall = self._attend_recalled if shared.histories else None

    def own_heads(self, x: Tensor) -> Tensor:
        return self._layer.own_heads(x)

    def extend(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        if (cache := self._shared.cache) is None:
            return first, second
        first, second = cache.update(
            first.transpose(1, 2), second.transpose(1, 2), self._layer.layer_idx, kwargs=self._options
        )
        return first.transpose(1, 2), second.transpose(1, 2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.shape[2] * self._layer.tensor_ranks != self._layer.mixer.num_heads:
            raise ValueError(
                "transformers' tensor parallelism (tp_plan) cannot split the tables by head. Use device_map, or vLLM."
            )
        is_growing = q.is_cuda and self._shared.cache is not None and not torch.compiler.is_compiling()
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        with sdpa_kernel(CUDA_ATTENTION) if is_growing else nullcontext():
            return self._layer.kernel(*by_head, self._mask, **self._options)[0].reshape(q.shape)

    def _attend_recalled(self, attention: Attention, q: Tensor, k: Tensor) -> Tensor:
        tokens, rotations = self._shared.histories[self._layer.mixer.window]
        kernel, rotation, table = self._layer.kernel, rotations[self._layer.mixer.rope], self._read[MEMORY]
        history, memory = self._shared.cache.append_keys(k, self._layer.layer_idx), None
        is_plain = kernel.config._attn_implementation != "eager" and not kernel.dropout
        if is_plain and needs_no_values(attention, q, table, self._mask):
            assert table.places is not None
            table = table._replace(places=table.places[:, tokens])
            return attend_without_values(attention, q, history, table, rotation, self._mask)
        if attention.memory_target in ("key", "value"):
            kinds = self._read.keys() & {MEMORY, NGRAMS}
            memory = attention.memory({kind: self._read[kind].at(tokens) for kind in kinds})
        keys, values = attention.keys_and_values(unpaired(history).transpose(1, 2), None, memory, rotation)
        return self.attend(q, keys.to(q.dtype), values.to(q.dtype))


class MemoryAttentionDecoderLayer(Block, GradientCheckpointingLayer):
    def __init__(self, config: Any, arch: Architecture, layer: int, folded: bool) -> None:
        super().__init__(arch.blocks[layer], Layers(), layer, folded)
        self.mixer, self.layer_idx = arch.blocks[layer].mixer, layer
        self.kernel = AttentionInterface(config, self.mixer, layer)
        self.has_auxiliary_loss = any(part.has_auxiliary_loss for part in arch.blocks[layer].parts.values())
        self._tables_read = [
            (number, tables) for number, tables in enumerate(arch.table_sets) if layer in tables.layers
        ]

    def forward(self, *stream: Tensor, shared: Pass) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Returns the stream, and then any auxiliary loss. Gradient checkpointing follows only a flat tuple.

        Tables are read in here, because offloading and FSDP bring a layer's weights only while it runs.
        """
        if self.tensor_ranks > 1 and self.attn.memory_gate == "hidden":
            raise ValueError("memory_gate hidden is not split by head here, so use one tensor rank.")
        read = {tables.kind: self._rows(tables, shared.lookups[number]) for number, tables in self._tables_read}
        rows = {kind: tables.at(slice(-stream[0].shape[1], None)) for kind, tables in read.items()}
        context = Context(shared.rotations[self.mixer.rope], CachedAttention(self, shared, read), shared.lookback)
        if self.mixer.keeps_state:
            kept = None if shared.cache is None else shared.cache.layers[self.layer_idx]
            context = context._replace(
                recurrence=CachedRecurrence(shared.lookback.is_real, shared.lookback.depth, kept)
            )
        stream, loss, _ = Block.forward(self, stream, rows, context)
        return stream if loss is None else (*stream, loss)

    @property
    def tensor_ranks(self) -> int:
        """vLLM marks the projections that it has split."""
        return getattr(getattr(self.attn, "o_proj", None), "tp_size", 1)

    def _rows(self, tables: TableSet, lookup: Lookup) -> TableRows:
        if lookup.is_in_place:
            attention: Any = self.attn
            return TableRows(attention.split_heads(attention.m_proj.weight), lookup.row_ids)
        if tables.kind == MEMORY and lookup.places is not None and (bare := bare_table(self.attn)) is not None:
            return TableRows(bare, lookup.row_ids[lookup.places])
        table = self.get_submodule(tables.kind) if lookup.table is None else lookup.table
        looked_up = table(lookup.row_ids, *([lookup.arrivals] if lookup.arrivals is not None else []))
        rows = self.finished_rows(tables, looked_up.to(lookup.row_ids.device))
        return TableRows(self.own_heads(rows) if tables.split_by_head else rows, lookup.places)

    def own_heads(self, x: Tensor) -> Tensor:
        """vLLM gives each tensor rank whole rows and, with grouped heads, whole keys. It keeps its own heads."""
        ranks, kv_heads = self.tensor_ranks, self.mixer.num_kv_heads
        if ranks == 1 or x.shape[-2] != kv_heads:
            return x
        copies = max(ranks // kv_heads, 1)
        return x.chunk(ranks // copies, dim=-2)[self.attn.get_submodule("o_proj").tp_rank // copies]  # type: ignore[operator]


def tensor_parallel_plan(arch: Architecture) -> dict[str, str]:
    """Grouped keys stay whole, since there may be more ranks than KV heads."""
    keys = ("attn.k_proj", "attn.v_proj") if arch.num_kv_heads == arch.num_heads else ()
    columns = ("attn.q_proj", *keys, "attn.gate", "mlp.gate_proj", "mlp.up_proj")
    styles = dict.fromkeys(columns, "colwise") | dict.fromkeys(("attn.o_proj", "mlp.down_proj"), "rowwise")
    return {f"layers.*.{name}": style for name, style in styles.items()}
