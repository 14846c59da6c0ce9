"""The operators that run as a library's kernels, and their FLOPs. The compiler fuses all others."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor


def _product(left: Tensor, right: Tensor, *_: Any) -> int:
    return 2 * left.numel() * right.shape[-1]


def _added_product(_total: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    return _product(left, right)


def _attention(q: Tensor, k: Tensor, *_: Any) -> int:
    """Two products over every key, whatever the mask hides, as torch's own counter has it."""
    return 4 * q.numel() * k.shape[-2]


def _varlen_attention(q: Tensor, *others: Any) -> int:
    longest = next(value for value in others if isinstance(value, int))
    left, _ = next(value for value in others if isinstance(value, list | tuple))
    return 4 * q.numel() * (left + 1 if left >= 0 else longest)


def _backward(forward: Callable[..., int]) -> Callable[..., int]:
    """It computes the scores again, which makes five products."""
    return lambda _gradient, *arguments: math.ceil(2.5 * forward(*arguments))


FLOPS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_grouped_mm"), _product),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), _added_product),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _backward(_attention),
    "_varlen_attn": _varlen_attention,
    "_varlen_attn_backward": _backward(_varlen_attention),
}
