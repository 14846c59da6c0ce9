"""A step's rows: looked up once, read by every micro-batch, with their gradients accumulated in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class RowBuffer:
    def __init__(self, values: Tensor, gradient: Tensor, inverse: Tensor) -> None:
        """`values` has the rows of a `RowSelection`, and `inverse` is that selection's."""
        self.values, self.gradient, self._inverse = values, gradient, inverse
        # Autograd calls a function's backward only if one of its inputs needs a gradient.
        self._anchor = torch.empty(0, requires_grad=True)

    @classmethod
    def over(cls, values: Tensor, inverse: Tensor) -> "RowBuffer":
        shape = values.shape if torch.is_grad_enabled() else (0,)
        return cls(values.detach(), values.new_zeros(shape, dtype=torch.float32), inverse)

    def read(self, micro_batch: int, after_backward: Callable[[], None] = lambda: None) -> Tensor:
        return _Read.apply(self._anchor, self, self._inverse[micro_batch], after_backward)


class _Read(torch.autograd.Function):
    """Indexing whose backward pass adds into a buffer, where autograd's would allocate one for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, buffer: RowBuffer, indices: Tensor, after: Callable[[], None]) -> Tensor:
        ctx.indices, ctx.total, ctx.after = indices.flatten(), buffer.gradient, after
        return buffer.values.index_select(0, ctx.indices).unflatten(0, indices.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        ctx.total.flatten(1).index_add_(0, ctx.indices, gradient.float().reshape(len(ctx.indices), -1))
        ctx.after()
        return None, None, None, None
