"""A block as transformers and vLLM run it: with their attention kernels, caches and gradient checkpointing."""

import functools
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
from pretrain.model.layers import Layers
from pretrain.model.residual import Stream
from pretrain.model.rope import Rotation

# cuDNN builds a plan for every new shape, which a growing cache would pay for with each token.
CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Lookup(NamedTuple):
    """What every table is asked for."""

    # [batch, tokens]; or the distinct rows, and then each token's place among them. With MA-Recall, the tokens are
    # all that the cache holds, and then the new ones.
    row_ids: Tensor
    places: Tensor | None = None
    # The rows on their way from tables on the host.
    arrivals: Arrivals | None = None


class Pass(NamedTuple):
    """What all layers share in one forward pass."""

    context: Context
    lookup: Lookup | None
    cache: Any
    # With MA-Recall, the rotation of every cached position.
    recalled_rotation: Rotation | None
    # For the attention kernel.
    options: dict[str, Any]


class AttentionInterface(nn.Module):
    """The kernel that the config names. vLLM finds it by this `forward`'s source, and its attributes are Llama's."""

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal = config, layer, True
        self.scaling, self.num_key_value_groups = config.head_dim**-0.5, config.num_heads // config.num_kv_heads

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
        self.kernel = AttentionInterface(config, layer)

    def forward(self, *stream: Tensor, shared: Pass) -> Stream:  # type: ignore[override]
        """The table is read in here, because offloading and FSDP bring a layer's weights only while it runs."""
        rows = self._rows(shared.lookup) if shared.lookup and self.attn.memory_target else None
        memory = None if rows is None else rows.at(slice(-stream[0].shape[1], None))
        return Block.forward(self, stream, memory, shared.context, functools.partial(self._attend, shared, rows))

    def _rows(self, lookup: Lookup) -> TableRows:
        if lookup.places is not None and (table := bare_table(self.attn)) is not None:
            return TableRows(table, lookup.row_ids[lookup.places])
        rows = self.attn.look_up(lookup.row_ids, *[lookup.arrivals] * (lookup.arrivals is not None))
        return TableRows(rows if self.attn.memory_target == "hidden" else self._own_heads(rows), lookup.places)

    def _attend(
        self, shared: Pass, rows: TableRows | None, q: Tensor, k: Tensor, v: Tensor | None, memory: Tensor | None
    ) -> Tensor:
        cache, mask, options = shared.cache, shared.context.mask.dense, dict(shared.options)
        self._require_known_split(q)
        k, v = self._own_heads(k), None if v is None else self._own_heads(v)
        if shared.recalled_rotation is not None and rows is not None and v is None:
            history = cache.append_keys(k, self.layer_idx)
            plain = self.kernel.config._attn_implementation != "eager" and not self.kernel.dropout
            if plain and needs_no_values(self.attn, q, rows, mask):
                return attend_without_values(self.attn, q, history, rows, shared.recalled_rotation, mask)
            memory = rows.at(slice(history.shape[2])) if self.attn.memory_target in ("key", "value") else None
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
