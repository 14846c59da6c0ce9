"""Stands in for flash-linear-attention's kernels. It allocates and keeps the large tensors that fla 0.6 does."""

import math
from typing import Any

import torch
from torch import Tensor

from pretrain.model.spec.linear_attention import CHUNK


def delta_kernel(q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    return _Kernel.apply(q, k, v, g, beta), None


def _states(v: Tensor) -> Tensor:
    batch, tokens, heads, size = v.shape
    return v.new_zeros(batch, math.ceil(tokens / CHUNK), heads, size, size)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v, g, beta, v.new_zeros(*v.shape[:3], CHUNK))
        # The two sides of the triangular system, the writes, and the state before each chunk.
        _held = [torch.zeros_like(v) for _ in range(3)], _states(v)
        return torch.zeros_like(v)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        *inputs, _ = ctx.saved_tensors
        # Those again, and their gradients.
        _held = [torch.zeros_like(gradient) for _ in range(6)], _states(gradient), _states(gradient)
        return tuple(map(torch.zeros_like, inputs))
