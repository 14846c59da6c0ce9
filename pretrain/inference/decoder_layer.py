"""A block as transformers and vLLM run it: with their attention kernels, caches and gradient checkpointing."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from pretrain.inference.host_tables import Arrivals
from pretrain.inference.recall import unpaired
from pretrain.inference.recall_attention import TableRows, attend_without_values, bare_table, needs_no_values
from pretrain.model.architecture import Architecture
from pretrain.model.attention import Context
from pretrain.model.decoder import Block
from pretrain.model.latent_attention import LatentAttention
from pretrain.model.layers import Layers
from pretrain.model.residual import Stream
from pretrain.model.rope import Rotation
from pretrain.model.table_sets import MEMORY, NGRAMS, TableSet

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


class Pass(NamedTuple):
    """What all layers share in one forward pass."""

    context: Context
    # One for each set of tables.
    lookups: list[Lookup]
    cache: Any
    # With MA-Recall, the rotation of every cached position.
    recalled_rotation: Rotation | None
    # For the attention kernel.
    options: dict[str, Any]


class AttentionInterface(nn.Module):
    """The kernel that the config names. vLLM finds it by this `forward`'s source, and its attributes are Llama's."""

    def __init__(self, config: Any, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal = config, layer, True
        self.scaling = arch.score_size**-0.5
        self.num_key_value_groups = 1 if arch.attention == "latent" else arch.num_heads // arch.num_kv_heads

    @property
    def dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        """It takes [batch, heads, tokens, head_dim], and returns the output and, if it has them, the weights."""
        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        window = self.config.window_size
        return kernel(self, q, k, v, mask, dropout=self.dropout, scaling=self.scaling, sliding_window=window, **options)


class MemoryAttentionDecoderLayer(Block, GradientCheckpointingLayer):
    def __init__(self, config: Any, arch: Architecture, layer: int, folded: bool) -> None:
        super().__init__(arch, Layers(), layer, folded)
        self.arch, self.layer_idx = arch, layer
        self.kernel = AttentionInterface(config, arch, layer)
        self._tables_read = [(number, own) for number, own in enumerate(arch.table_sets) if layer in own.layers]

    def forward(self, *stream: Tensor, shared: Pass) -> Stream:  # type: ignore[override]
        """Tables are read in here, because offloading and FSDP bring a layer's weights only while it runs."""
        if self.arch.memory_gate == "hidden" and getattr(self.attn.o_proj, "tp_size", 1) > 1:
            raise ValueError("memory_gate hidden is not split by head here, so use one tensor rank.")
        read = {own.kind: self._rows(own, shared.lookups[number]) for number, own in self._tables_read}
        rows = {kind: own.at(slice(-stream[0].shape[1], None)) for kind, own in read.items()}
        return Block.forward(self, stream, rows, shared.context, functools.partial(self._attend, shared, read))

    def _rows(self, tables: TableSet, lookup: Lookup) -> TableRows:
        if tables.kind == MEMORY and lookup.places is not None and (bare := bare_table(self.attn)) is not None:
            return TableRows(bare, lookup.row_ids[lookup.places])
        table = self.get_submodule(tables.kind) if lookup.table is None else lookup.table
        looked_up = table(lookup.row_ids, *[lookup.arrivals] * (lookup.arrivals is not None))
        rows = self.finished_rows(tables, looked_up.to(lookup.row_ids.device))
        return TableRows(self._own_heads(rows) if tables.split_by_head else rows, lookup.places)

    def _attend(
        self, shared: Pass, read: dict[str, TableRows], q: Tensor, k: Tensor, v: Tensor | None, memory: Tensor | None
    ) -> Tensor:
        cache, mask, options = shared.cache, shared.context.mask.dense, dict(shared.options)
        self._require_known_split(q)
        k, v = self._own_heads(k), None if v is None else self._own_heads(v)
        if isinstance(self.attn, LatentAttention):
            held = [x.transpose(1, 2) for x in (k, v) if x is not None]
            held, cache = held if cache is None else cache.update(*held, self.layer_idx), None
            pair = self.attn.expand(*(x.transpose(1, 2) for x in held))
        elif shared.recalled_rotation is not None and MEMORY in read and v is None:
            history = cache.append_keys(k, self.layer_idx)
            plain = self.kernel.config._attn_implementation != "eager" and not self.kernel.dropout
            if plain and needs_no_values(self.attn, q, read[MEMORY], mask):
                return attend_without_values(self.attn, q, history, read[MEMORY], shared.recalled_rotation, mask)
            if self.attn.memory_target in ("key", "value"):
                memory = self.attn.memory(
                    {kind: read[kind].at(slice(history.shape[2])) for kind in (MEMORY, NGRAMS) if kind in read}
                )
            k, cache = unpaired(history).transpose(1, 2), None
            pair = self.attn.keys_and_values(k, None, memory, shared.recalled_rotation)
        else:
            pair = self.attn.keys_and_values(k, v, memory, shared.context.rotation)
        # Under autocast the memory is wider than the projections.
        keys, values = (x.transpose(1, 2).to(q.dtype) for x in pair)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx, kwargs=options)
        is_growing = q.is_cuda and shared.cache is not None and not torch.compiler.is_compiling()
        with sdpa_kernel(CUDA_ATTENTION) if is_growing else nullcontext():
            return self.kernel(q.transpose(1, 2), keys, values, mask, **options)[0].reshape(q.shape)

    def _own_heads(self, x: Tensor) -> Tensor:
        """vLLM gives each tensor rank whole rows and, with grouped heads, whole keys. It keeps its own heads."""
        ranks, kv_heads = getattr(self.attn.o_proj, "tp_size", 1), self.arch.num_kv_heads
        if ranks == 1 or x.shape[-2] != kv_heads:
            return x
        copies = max(ranks // kv_heads, 1)
        return x.chunk(ranks // copies, dim=-2)[self.attn.o_proj.tp_rank // copies]  # type: ignore[operator]

    def _require_known_split(self, q: Tensor) -> None:
        if q.shape[2] * getattr(self.attn.o_proj, "tp_size", 1) != self.arch.num_heads:
            raise ValueError(
                "transformers' tensor parallelism (tp_plan) cannot split the tables by head. Use device_map, or vLLM."
            )


def tensor_parallel_plan(arch: Architecture) -> dict[str, str]:
    """Grouped keys stay whole, since there may be more ranks than KV heads."""
    keys = ("attn.k_proj", "attn.v_proj") if arch.num_kv_heads == arch.num_heads else ()
    columns = ("attn.q_proj", *keys, "attn.gate", "mlp.gate_proj", "mlp.up_proj")
    styles = dict.fromkeys(columns, "colwise") | dict.fromkeys(("attn.o_proj", "mlp.down_proj"), "rowwise")
    return {f"layers.*.{name}": style for name, style in styles.items()}
