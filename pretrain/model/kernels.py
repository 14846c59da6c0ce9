"""Causal attention through flash-attn or PyTorch's fused SDPA."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

try:
    import flash_attn
except ImportError:
    flash_attn = None


class AttentionMask(NamedTuple):
    """Which keys each query sees, in the form that the chosen kernel takes."""

    flash: bool
    window: int | None = None
    # True where a query may attend to a key. None stands for plain causal attention.
    dense: Tensor | None = None
    boundaries: Tensor | None = None


def why_no_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why flash-attn cannot be used here, or None if it can."""
    if device.type != "cuda":
        return "it needs a CUDA device"
    if flash_attn is None:
        return "it is not installed, or was built for another version of torch"
    if dtype not in (torch.bfloat16, torch.float16):
        return "it needs bf16"
    if head_dim > 256:
        return "it needs a head dimension of at most 256"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "it needs an Ampere or newer GPU"
    return None


def causal_mask(
    queries: int,
    keys: int,
    device: torch.device,
    *,
    flash: bool,
    window: int | None,
    present: Tensor | None = None,
) -> AttentionMask:
    """The queries are the last of the keys. `present` [batch, keys] is false at padding; `window` counts the query."""
    if window is not None and window >= keys:
        window = None
    if flash and present is None:
        return AttentionMask(flash=True, window=window)
    if window is None and present is None and queries in (1, keys):
        return AttentionMask(flash=False)
    distance = _distance(queries, keys, device)
    mask = (distance >= 0) & (distance < (window or keys))
    if present is not None:
        # A padding token still sees itself: an empty row is NaN in some kernels.
        mask = mask & (present[:, None, None, :] | (distance == 0))
    return AttentionMask(flash=False, dense=mask)


def document_mask(boundaries: Tensor, batch: int, tokens: int, *, flash: bool, window: int | None) -> AttentionMask:
    """`boundaries` (int32) has each document's start in the flattened batch, and then the batch's size."""
    if flash:
        return AttentionMask(flash=True, window=window, boundaries=boundaries)
    places = torch.arange(batch * tokens, device=boundaries.device, dtype=boundaries.dtype)
    document = torch.bucketize(places, boundaries, right=True).view(batch, 1, tokens)
    distance = _distance(tokens, tokens, boundaries.device)
    same_document = document[..., :, None] == document[..., None, :]
    return AttentionMask(flash=False, dense=same_document & (distance >= 0) & (distance < (window or tokens)))


def _distance(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    """Every tensor is [batch, tokens, heads, head_dim]; `k` and `v` may have fewer heads."""
    return _flash(q, k, v, mask) if mask.flash else _sdpa(q, k, v, mask)


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    options = {
        "causal": True,
        "window_size": (-1, -1) if mask.window is None else (mask.window - 1, 0),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if mask.boundaries is None:
        return flash_attn.flash_attn_func(q, k, v, **options)
    flat, longest = [x.flatten(0, 1) for x in (q, k, v)], q.shape[1]
    mixed = flash_attn.flash_attn_varlen_func(*flat, mask.boundaries, mask.boundaries, longest, longest, **options)
    return mixed.view(q.shape)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    group = q.shape[2] // k.shape[2]
    if group > 1 and q.is_cuda and (mask.dense is not None or q.dtype == torch.float32):
        # These cases need CUDA's memory-efficient kernel, which takes no grouped heads.
        k, v, group = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2), 1
    return scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask.dense,
        is_causal=mask.dense is None and q.shape[1] > 1,
        enable_gqa=group > 1,
    ).transpose(1, 2)
