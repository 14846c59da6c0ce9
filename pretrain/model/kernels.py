"""Causal attention through FlashAttention or PyTorch's fused SDPA, in memory that is linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from pretrain.model.spec.architecture import MASKED_QUERIES

try:
    import flash_attn
except ImportError:
    flash_attn = None


class AttentionMask(NamedTuple):
    """Which keys each query sees, in the form that the chosen kernel takes."""

    # Whether the kernel is FlashAttention: flash-attn's if that is installed, or else the copy inside torch.
    flash: bool
    # It counts the query.
    window: int | None = None
    # For FlashAttention: each document's start in the flattened batch, and then the batch's size, in int32.
    boundaries: Tensor | None = None
    # For SDPA: each token's document, as [batch, tokens].
    documents: Tensor | None = None
    # For SDPA, in place of the above: true where a query may attend to a key.
    dense: Tensor | None = None


def causal_mask(
    like: Tensor, *, flash: bool = False, window: int | None = None, boundaries: Tensor | None = None
) -> AttentionMask:
    """Only the device and [batch, tokens] of `like` matter. With `boundaries`, documents are kept apart."""
    (batch, tokens), device = like.shape[:2], like.device
    if window is not None and window >= tokens:
        window = None
    if flash or (window is None and boundaries is None):
        return AttentionMask(flash, window, boundaries)
    documents = None
    if boundaries is not None:
        places = torch.arange(batch * tokens, device=device, dtype=boundaries.dtype)
        documents = torch.bucketize(places, boundaries, right=True).view(batch, tokens)
    if tokens > MASKED_QUERIES:
        return AttentionMask(flash, window, documents=documents)
    return AttentionMask(flash, dense=_visible(tokens, tokens, window, documents, device))


def _visible(queries: int, keys: int, window: int | None, documents: Tensor | None, device: torch.device) -> Tensor:
    """The queries are the last of the keys, and `documents` are those of the keys."""
    places = torch.arange(keys, device=device)
    own_place = places[-queries:, None]
    visible = (places <= own_place) & (places > own_place - (window or keys))
    if documents is None:
        return visible
    return visible & (documents[:, None, -queries:, None] == documents[:, None, None, :])


def attend(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    """Every tensor is [batch, tokens, heads, head_dim]; `k` and `v` may have fewer heads."""
    if mask.flash:
        return _flash_in_torch(q, k, v, mask) if flash_attn is None else _flash_attn(q, k, v, mask)
    if mask.window is None and mask.documents is None:
        return _sdpa(q, k, v, mask.dense)
    return _sdpa_in_blocks(q, k, v, mask)


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    options = {
        "causal": True,
        "window_size": (-1, -1) if mask.window is None else (mask.window - 1, 0),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if mask.boundaries is None:
        return flash_attn.flash_attn_func(q, k, v, **options)
    flat, longest = [x.flatten(0, 1) for x in (q, k, v)], q.shape[1]
    # A view, because the compiler breaks its graph at an autograd function that is given one tensor twice.
    boundaries = mask.boundaries, mask.boundaries.view(-1)
    return flash_attn.flash_attn_varlen_func(*flat, *boundaries, longest, longest, **options).view(q.shape)


def _flash_in_torch(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    # Not at the top, since exports carry this file to versions of torch that lack it.
    from torch.nn.attention.varlen import varlen_attn

    (batch, tokens), boundaries = q.shape[:2], mask.boundaries
    if boundaries is None:
        boundaries = torch.arange(batch + 1, device=q.device, dtype=torch.int32) * tokens
    # torch 2.11 documents no grouped heads.
    flat = [x.flatten(0, 1).contiguous() for x in (q, _ungrouped(k, q), _ungrouped(v, q))]
    window = (-1 if mask.window is None else mask.window - 1, 0)
    mixed = varlen_attn(flat[0], flat[1], flat[2], boundaries, boundaries, tokens, tokens, window_size=window)
    assert isinstance(mixed, Tensor)
    return mixed.view(q.shape)


def _sdpa_in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    """SDPA keeps its mask for the backward pass, so each block of queries is recomputed there instead."""

    def block(q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None) -> Tensor:
        return _sdpa(q, k, v, _visible(q.shape[1], k.shape[1], mask.window, documents, q.device))

    blocks = []
    for start in range(0, q.shape[1], MASKED_QUERIES):
        stop = start + MASKED_QUERIES
        seen = slice(max(start - mask.window + 1, 0) if mask.window else 0, stop)
        documents = None if mask.documents is None else mask.documents[:, seen]
        blocks.append(checkpoint(block, q[:, start:stop], k[:, seen], v[:, seen], documents, use_reentrant=False))
    return torch.cat(blocks, dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    if q.is_cuda and (visible is not None or q.dtype == torch.float32):
        # These cases need CUDA's memory-efficient kernel, which takes no grouped heads.
        k, v = _ungrouped(k, q), _ungrouped(v, q)
    return scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=visible,
        is_causal=visible is None and q.shape[1] > 1,
        enable_gqa=k.shape[2] < q.shape[2],
    ).transpose(1, 2)


def _ungrouped(x: Tensor, q: Tensor) -> Tensor:
    group = q.shape[2] // x.shape[2]
    return x.repeat_interleave(group, dim=2) if group > 1 else x
