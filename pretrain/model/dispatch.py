"""Takes a copy of each token to each of its experts, and brings the sum of their results back."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Dispatch(Protocol):
    @property
    def ends(self) -> Tensor:
        """Where each expert's rows end, in int32."""

    def send(self, x: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, width] and [tokens, k] to [rows, width] and [rows, 1], in the order of the experts."""

    def collect(self, rows: Tensor) -> Tensor:
        """[tokens, width]: the sum of each token's rows."""


class Sorted(NamedTuple):
    """A dispatch within one rank. Both directions only gather, so no pass needs atomic sums or waits for the host."""

    # Each row's place among the choices, which are flattened from [tokens, k], and each choice's row.
    order: Tensor
    inverse: Tensor
    k: int
    counts: Tensor

    @property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0).int()

    def send(self, x: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        rows = _Spread.apply(x, self.order, self.inverse, self.k)
        return rows, _Spread.apply(shares.reshape(-1, 1), self.order, self.inverse, 1)

    def collect(self, rows: Tensor) -> Tensor:
        return _Collect.apply(rows, self.order, self.inverse, self.k)


def sort_by_expert(chosen: Tensor, experts: int) -> Sorted:
    flat = chosen.flatten()
    order = flat.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return Sorted(order, inverse, chosen.shape[1], flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat)))


def _spread(x: Tensor, order: Tensor, k: int) -> Tensor:
    return x.index_select(0, order // k)


def _collected(rows: Tensor, inverse: Tensor, k: int) -> Tensor:
    by_token = rows.index_select(0, inverse)
    return by_token if k == 1 else by_token.unflatten(0, (-1, k)).sum(1)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, k: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.k = k
        return _spread(x, order, k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _collected(gradient, ctx.saved_tensors[0], ctx.k), None, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.k = k
        return _collected(rows, inverse, k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _spread(gradient, ctx.saved_tensors[0], ctx.k), None, None, None
