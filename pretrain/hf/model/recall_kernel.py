"""MA-Recall's decode step as one Triton kernel. It reads each key once, for both the scores and the values.

A program takes one KV head's queries through one stretch of the history, and the stretches' softmaxes are then joined.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

KEYS_AT_ONCE, WARPS = 32, 4
# Tensor cores take matrices of at least this size.
SMALLEST_TILE = 16
LARGEST_HEAD, LARGEST_GROUP = 128, 16
# Enough programs for several on each of an H100's 132 multiprocessors, with at least this many keys each.
PROGRAMS, SHORTEST_STRETCH = 1024, 128


class Step(NamedTuple):
    # [batch, kv_heads, group, head_dim], rotated.
    queries: Tensor
    # [batch, kv_heads, tokens, head_dim], `paired`.
    keys: Tensor
    # [batch or 1, tokens, 1, head_dim / 2], in fp32.
    cos: Tensor
    sin: Tensor
    # [rows, kv_heads, head_dim], and [batch, at least tokens].
    rows: Tensor
    places: Tensor
    # [batch or 1, 1, 1, tokens]
    mask: Tensor | None
    # Of QK-norm.
    norm_weight: Tensor | None
    norm_eps: float


def can_take(step: Step) -> bool:
    *_, group, head_dim = step.queries.shape
    dtypes = {step.queries.dtype, step.keys.dtype, step.rows.dtype}
    is_dense = step.keys.stride(3) == 1 and step.rows.is_contiguous() and step.rows.device == step.keys.device
    # In fp32 the products would not fit in the registers of wide heads.
    fits = head_dim <= LARGEST_HEAD // (step.keys.element_size() // 2) and group <= LARGEST_GROUP
    return triton is not None and len(dtypes) == 1 and step.cos.dtype == torch.float32 and is_dense and fits


def weighted_keys_and_rows(step: Step) -> tuple[Tensor, Tensor]:
    """A·K, `paired`, and A·Ē[ids]. Both have the queries' shape, in fp32."""
    (batch, heads, tokens, head_dim), group = step.keys.shape, step.queries.shape[2]
    stretch = max(triton.cdiv(tokens * batch * heads, PROGRAMS * KEYS_AT_ONCE) * KEYS_AT_ONCE, SHORTEST_STRETCH)
    stretches = triton.cdiv(tokens, stretch)
    sums = step.keys.new_empty(batch, heads, stretches, group, 2, head_dim, dtype=torch.float32)
    log_totals = sums.new_empty(batch, heads, stretches, group)
    cos, sin = (angles.contiguous().expand(batch, -1, -1, -1) for angles in (step.cos, step.sin))
    mask = None if step.mask is None else step.mask.contiguous().expand(batch, -1, -1, -1)
    compiled()[batch * heads, stretches](
        *(step.queries.contiguous(), step.keys, cos, sin, step.rows, step.places, mask, step.norm_weight),
        *(sums, log_totals, heads, tokens, stretch, head_dim**-0.5, step.norm_eps, *step.keys.stride()[:3]),
        *(cos.stride(0), *step.places.stride(), 0 if mask is None else mask.stride(0)),
        GROUP=group,
        HEAD=head_dim,
        PADDED_HALF=max(triton.next_power_of_2(head_dim // 2), SMALLEST_TILE),
        PADDED_GROUP=SMALLEST_TILE,
        KEYS=KEYS_AT_ONCE,
        num_warps=WARPS,
    )
    keys, rows = (log_totals.softmax(2)[..., None, None] * sums).sum(2).unbind(3)
    return keys, rows


@functools.cache
def compiled() -> Any:
    """The lengths change with every token, and must not cause a new compilation."""
    return triton.jit(_decode, do_not_specialize=["tokens", "stretch", "place_row", "place_step", "mask_row"])


def _decode(  # type: ignore[no-untyped-def]
    queries, keys, cosines, sines, rows, places, mask, norm_weight, sums, log_totals,
    heads, tokens, stretch, scale, norm_eps, key_row, key_head, key_step, angle_row, place_row, place_step, mask_row,
    GROUP: tl.constexpr, HEAD: tl.constexpr, PADDED_HALF: tl.constexpr, PADDED_GROUP: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    program, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, head = program // heads, program % heads
    members, pairs, channels = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_HALF), tl.arange(0, 2 * PADDED_HALF)
    is_member, is_pair, is_channel = members < GROUP, pairs < HEAD // 2, channels < HEAD

    own_queries = queries + (program * GROUP + members[:, None]) * HEAD + pairs[None, :]
    q_first = tl.load(own_queries, is_member[:, None] & is_pair[None, :], 0.0)
    q_second = tl.load(own_queries + HEAD // 2, is_member[:, None] & is_pair[None, :], 0.0)
    # Finite, so that a stretch which is all masked gives no NaN.
    highest = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    of_keys = tl.zeros([PADDED_GROUP, 2 * PADDED_HALF], tl.float32)
    of_rows = tl.zeros([PADDED_GROUP, 2 * PADDED_HALF], tl.float32)
    own_keys = keys + sequence * key_row + head * key_head

    for start in range(part * stretch, tl.minimum((part + 1) * stretch, tokens), KEYS):
        at = start + tl.arange(0, KEYS)
        is_seen = at < tokens
        if mask is not None:
            is_seen &= tl.load(mask + sequence * mask_row + at, is_seen, 0) != 0
        k = tl.load(own_keys + at[:, None] * key_step + channels[None, :], is_seen[:, None] & is_channel[None, :], 0.0)
        first, second = tl.split(tl.reshape(k.to(tl.float32), [KEYS, PADDED_HALF, 2]))
        if norm_weight is not None:
            factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD + norm_eps)[:, None]
            first *= factor * tl.load(norm_weight + pairs, is_pair, 0.0)[None, :]
            second *= factor * tl.load(norm_weight + HEAD // 2 + pairs, is_pair, 0.0)[None, :]
        angles = sequence * angle_row + at[:, None] * (HEAD // 2) + pairs[None, :]
        cos = tl.load(cosines + angles, is_seen[:, None] & is_pair[None, :], 0.0)
        sin = tl.load(sines + angles, is_seen[:, None] & is_pair[None, :], 0.0)
        scores = tl.dot(q_first, tl.trans((first * cos - second * sin).to(k.dtype)), input_precision="ieee")
        scores = tl.dot(q_second, tl.trans((second * cos + first * sin).to(k.dtype)), scores, input_precision="ieee")
        scores = tl.where(is_seen[None, :], scores * scale, -float("inf"))

        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        highest, total = raised, total * fading + tl.sum(weights, 1)
        place = tl.load(places + sequence * place_row + at * place_step, is_seen, 0).to(tl.int64)
        own_rows = rows + (place[:, None] * heads + head) * HEAD + channels[None, :]
        row = tl.load(own_rows, is_seen[:, None] & is_channel[None, :], 0.0)
        of_keys = tl.dot(weights.to(k.dtype), k, of_keys * fading[:, None], input_precision="ieee")
        of_rows = tl.dot(weights.to(k.dtype), row, of_rows * fading[:, None], input_precision="ieee")

    results = (program * tl.num_programs(1) + part) * GROUP + members
    total = tl.maximum(total, 1e-30)
    tl.store(log_totals + results, highest + tl.log(total), is_member)
    own_sums = sums + results[:, None] * (2 * HEAD) + channels[None, :]
    tl.store(own_sums, of_keys / total[:, None], is_member[:, None] & is_channel[None, :])
    tl.store(own_sums + HEAD, of_rows / total[:, None], is_member[:, None] & is_channel[None, :])
