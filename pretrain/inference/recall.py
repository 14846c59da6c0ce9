"""MA-Recall: a cache of keys and token IDs, from which values are rebuilt."""

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag
from transformers import DynamicCache

from pretrain.model.architecture import Architecture
from pretrain.model.attention import Attention, across_query_groups
from pretrain.model.kernels import AttentionMask, attend
from pretrain.model.rope import Rotation

# A decode step works in chunks of about this many key elements, which fit in a CPU's cache.
CPU_BLOCK = 2**19
# Rows are summed in bags of this many tokens, so that a long history gives a GPU many short sums and not a few long.
BAG_TOKENS = 128


def why_no_recall(arch: Architecture) -> str | None:
    if not arch.has_tables:
        return "this model has no tables"
    if arch.value_source == "projection":
        return "this model's values need the hidden state (value_source is projection), which the cache does not store"
    return None


class RecallCache(DynamicCache):
    """Keys are kept before QK-norm and RoPE, as values take them. Layers whose values are projected keep both."""

    def __init__(self, config: Any) -> None:
        if reason := why_no_recall(config.architecture()):
            raise ValueError(f"The recall cache cannot be used: {reason}.")
        super().__init__(config=config)
        # IDs and positions are one more layer, so that beams, cropping and the window treat them as they do keys.
        self.layers.append(copy.deepcopy(self.layers[0]))

    def append_tokens(self, token_ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens. Returns the IDs and positions of all that the layers will see."""
        new = [x.expand_as(token_ids)[:, None, :, None].int() for x in (token_ids, positions)]
        token_ids, positions = (x[:, 0, :, 0] for x in self.update(*new, len(self.layers) - 1))
        return token_ids, positions


class TableRows(NamedTuple):
    """A layer's memory before it is gathered: normalised rows [rows, kv_size], and each token's place among them."""

    rows: Tensor
    indices: Tensor

    def gather(self, head_dim: int) -> Tensor:
        return embedding(self.indices, self.rows).unflatten(-1, (-1, head_dim))


def attend_recalled(
    attention: Attention, q: Tensor, keys: Tensor, memory: TableRows, rotation: Rotation, mask: AttentionMask
) -> Tensor:
    """`keys` [batch, kv_heads, tokens, head_dim], `memory` and `rotation` cover the whole history."""
    weighted_sum = attention.memory_target == "value" and attention.m_mix.rule.linear
    if q.shape[1] == 1 and weighted_sum and attention.value_source != "rotated_key":
        return _decode(attention, q, keys, memory, rotation, mask)
    rows = memory.gather(attention.head_dim) if attention.memory_target in ("key", "value") else None
    return attend(q, *attention.keys_and_values(keys.transpose(1, 2), None, rows, rotation), mask)


def _decode(
    attention: Attention, q: Tensor, keys: Tensor, memory: TableRows, rotation: Rotation, mask: AttentionMask
) -> Tensor:
    """O = A·K + A·Ē[ids], with no values built."""
    batch, kv_heads, _, head_dim = keys.shape
    queries = q.view(batch, kv_heads, -1, head_dim) * head_dim**-0.5
    scores = _scores(attention, queries, keys, rotation).float()
    if mask.dense is not None:
        scores = scores.masked_fill(~mask.dense, -torch.inf)
    probabilities = scores.softmax(-1).to(keys.dtype)
    recalled = _weighted_rows(memory, probabilities, head_dim).view(q.shape)
    context = (probabilities @ keys).view(q.shape) if attention.value_source == "key" else torch.zeros_like(q)
    return attention.m_mix(context, across_query_groups(recalled, q.shape[2]))


def _weighted_rows(memory: TableRows, probabilities: Tensor, head_dim: int) -> Tensor:
    """A·Ē[ids] for `shares` [batch, kv_heads, group, tokens], read straight from the table."""
    _, kv_heads, _, tokens = probabilities.shape
    arange = functools.partial(torch.arange, device=probabilities.device, dtype=memory.indices.dtype)
    slots = (
        (memory.indices[:, None, None, :] * kv_heads + arange(kv_heads)[:, None, None])
        .expand_as(probabilities)
        .flatten()
    )
    starts = arange(0, len(slots), tokens)[:, None] + arange(0, tokens, BAG_TOKENS)
    table = memory.rows.reshape(-1, head_dim)
    sums = embedding_bag(slots, table, starts.flatten(), per_sample_weights=probabilities.flatten(), mode="sum")
    return sums.view(*starts.shape, head_dim).sum(1)


def _scores(attention: Attention, queries: Tensor, keys: Tensor, rotation: Rotation) -> Tensor:
    """q·RoPE(k) = q·(k cos) + q'·(k sin), where q' is q turned back a quarter, so the keys are never rotated."""
    first, second = queries.chunk(2, dim=-1)
    turned = torch.cat([second, -first], dim=-1)
    cos, sin = (x.transpose(1, 2).tile(2).to(keys.dtype).expand(len(keys), -1, -1, -1) for x in rotation)

    def part(rows: slice, heads: slice) -> Tensor:
        normed = attention.k_norm(keys[rows, heads])
        return queries[rows, heads] @ (normed * cos[rows]).mT + turned[rows, heads] @ (normed * sin[rows]).mT

    if not keys.is_cpu or keys.numel() <= CPU_BLOCK:
        return part(slice(None), slice(None))
    step = max(CPU_BLOCK // keys[0, 0].numel(), 1)
    head_slices = [slice(head, head + step) for head in range(0, keys.shape[1], step)]
    return torch.cat([torch.cat([part(slice(b, b + 1), h) for h in head_slices], dim=1) for b in range(len(keys))])
