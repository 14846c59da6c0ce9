"""A step's rows: looked up once, read by every micro-batch, with their gradients accumulated in fp32."""

from typing import Any

import torch
from torch import Tensor


class RowBuffer:
    def __init__(self, values: Tensor, inverse: Tensor) -> None:
        """`values` has the rows of a `RowSelection`, and `inverse` is that selection's."""
        self._inverse = inverse
        training = torch.is_grad_enabled()
        self._values = values.detach().contiguous().requires_grad_(training)
        self.gradient = torch.zeros(values.shape if training else 0, dtype=torch.float32, device=values.device)

    def read(self, micro_batch: int) -> Tensor:
        return _Read.apply(self._values, self._inverse[micro_batch], self.gradient)


class _Read(torch.autograd.Function):
    """Indexing whose backward pass adds into a buffer, where autograd's would allocate one for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, buffer: Tensor) -> Tensor:
        ctx.indices, ctx.buffer = indices.flatten(), buffer
        return values.index_select(0, ctx.indices).unflatten(0, indices.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.buffer.flatten(1).index_add_(0, ctx.indices, gradient.float().reshape(len(ctx.indices), -1))
        return None, None, None
