"""MA-Recall: a cache of keys and token IDs, from which values are rebuilt."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from pretrain.model.architecture import Architecture
from pretrain.model.attention import Attention
from pretrain.model.keys import rope_parameters
from pretrain.model.rope import Rotation

# A decode step works in chunks of about this many key elements, which fit in a CPU's cache.
CPU_BLOCK = 2**19


def why_no_recall(arch: Architecture) -> str | None:
    if not arch.has_tables:
        return "this model has no tables"
    if arch.value_source == "projection":
        return "this model's values need the hidden state (value_source is projection), which the cache does not store"
    return None


def require_recall(config: Any) -> None:
    reason, rope_type = why_no_recall(config.architecture()), rope_parameters(vars(config))["rope_type"]
    if rope_type in ("dynamic", "longrope"):
        reason = f"{rope_type} RoPE turns a key by the length at which it was cached, which the cache does not store"
    if reason:
        raise ValueError(f"The recall cache cannot be used: {reason}.")


class RecallCache(Cache):
    """Keys are kept before QK-norm and RoPE, as values take them. Layers whose values are projected keep both."""

    def __init__(self, config: Any, max_cache_len: int | None = None) -> None:
        """With a length it is a static cache."""
        require_recall(config)
        layers = (StaticCache(config, max_cache_len) if max_cache_len else DynamicCache(config=config)).layers
        # IDs and positions are one more layer, so that beams, cropping and the window treat them as they do keys.
        super().__init__(layers=[*layers, copy.deepcopy(layers[0])])

    def append_tokens(self, token_ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens. Returns the IDs and positions of all that the layers will see."""
        new = [x.expand_as(token_ids)[:, None, :, None].int() for x in (token_ids, positions)]
        token_ids, positions = (x[:, 0, :, 0] for x in self.update(*new, len(self.layers) - 1))
        return token_ids, positions


class TableRows(NamedTuple):
    """A layer's memory: [batch, tokens, kv_heads, head_dim]; or the distinct rows, and each token's place there."""

    rows: Tensor
    places: Tensor | None

    def at(self, tokens: slice) -> Tensor:
        return self.rows[:, tokens] if self.places is None else self.rows[self.places[:, tokens]]


def needs_no_values(attention: Attention, q: Tensor, memory: TableRows, mask: Any) -> bool:
    """Whether `attend_without_values` can take this step."""
    weighted_sum = attention.memory_target == "value" and attention.m_mix.rule.linear
    is_readable = mask is None or (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    is_decoding = q.shape[1] == 1 and memory.places is not None
    return is_decoding and is_readable and weighted_sum and attention.value_source != "rotated_key"


def attend_without_values(
    attention: Attention, q: Tensor, keys: Tensor, memory: TableRows, rotation: Rotation, mask: Tensor | None
) -> Tensor:
    """O = A·K + A·Ē[ids]. `keys` [batch, kv_heads, tokens, head_dim] and `rotation` cover the whole history."""
    batch, kv_heads, _, head_dim = keys.shape
    scores = _scores(attention, q.view(batch, kv_heads, -1, head_dim), keys, rotation) * head_dim**-0.5
    weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
    recalled = _weighted_rows(memory, weights).reshape(q.shape)
    if attention.value_source != "key":
        return attention.m_mix(torch.zeros_like(q), recalled).to(q.dtype)
    return attention.m_mix((weights.to(keys.dtype) @ keys).view(q.shape), recalled).to(q.dtype)


def _weighted_rows(memory: TableRows, weights: Tensor) -> Tensor:
    """A·Ē[ids] for `weights` [batch, kv_heads, group, tokens]. Positions that hold the same token share one row."""
    (rows, places), (batch, kv_heads, group, tokens) = memory, weights.shape
    assert places is not None
    by_head = weights.transpose(0, 1)
    shares = weights.new_zeros(kv_heads, batch, group, len(rows))
    shares.scatter_add_(3, places[:, None, :tokens].expand_as(by_head), by_head)
    return (shares.flatten(1, 2).to(rows.dtype) @ rows.transpose(0, 1)).unflatten(1, (batch, group)).transpose(0, 1)


def _scores(attention: Attention, queries: Tensor, keys: Tensor, rotation: Rotation) -> Tensor:
    """q·RoPE(k) = q·(k cos) + q'·(k sin), where q' is q turned back a quarter, so the keys are never rotated."""
    queries = queries.to(rotation.cos.dtype)
    first, second = queries.chunk(2, dim=-1)
    turned = torch.cat([second, -first], dim=-1)
    cos, sin = (x.transpose(1, 2).tile(2).expand(len(keys), -1, -1, -1) for x in rotation)

    def part(rows: slice, heads: slice) -> Tensor:
        normed = attention.k_norm(keys[rows, heads])
        return queries[rows, heads] @ (normed * cos[rows]).mT + turned[rows, heads] @ (normed * sin[rows]).mT

    if not keys.is_cpu or keys.numel() <= CPU_BLOCK:
        return part(slice(None), slice(None))
    step = max(CPU_BLOCK // keys[0, 0].numel(), 1)
    head_slices = [slice(head, head + step) for head in range(0, keys.shape[1], step)]
    return torch.cat([torch.cat([part(slice(b, b + 1), h) for h in head_slices], dim=1) for b in range(len(keys))])
