"""`parallel.sequence`: between sublayers, each tensor-parallel rank holds only its share of the tokens.

A sublayer all-gathers its input and reduce-scatters its output. Both are done in chunks, so that one chunk travels
while another is multiplied. Megatron's own allocates on a CUDA device, and torch's needs DTensors in place of
Megatron's layers.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

CHUNKS = 2


class SequenceParallel:
    """The batch's tokens, flattened, are [chunks, ranks, tokens]. A share is shaped [batch, seq_len / ranks, width]."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._size = group, group.size()

    def scatter(self, whole: Tensor) -> Tensor:
        """This rank's share of a tensor that every rank has."""
        return _Move.apply(whole, self._own_share, self._all_shares)

    def gather(self, share: Tensor) -> Tensor:
        """All tokens, for a reader that gives every rank the whole gradient."""
        return _Move.apply(share, self._all_shares, self._own_share)

    def gather_for_columns(self, share: Tensor) -> Tensor:
        """All tokens, for a reader that gives each rank its own term of the gradient."""
        return _Move.apply(share, self._all_shares, self._summed_share)

    def sum_of_rows(self, term: Tensor) -> Tensor:
        """This rank's share of the sum of all ranks' terms."""
        return _Move.apply(term, self._summed_share, self._all_shares)

    def column_product(self, share: Tensor, weight: Tensor) -> Tensor:
        return _ColumnProduct.apply(share, weight, self)

    def row_product(self, whole: Tensor, weight: Tensor) -> Tensor:
        return _RowProduct.apply(whole, weight, self)

    def start_gathering(self, share: Tensor) -> tuple[Tensor, list[dist.Work]]:
        whole = self._new_whole(share, share.shape[-1])
        pairs = zip(self._chunks(whole, share), self._chunks(share.contiguous(), share), strict=True)
        return whole, [dist.all_gather_into_tensor(out, own, self._group, async_op=True) for out, own in pairs]

    def gather_and_multiply(self, share: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """All tokens, and their product with `matrix`."""
        (whole, arrivals), product = self.start_gathering(share), self._new_whole(share, matrix.shape[1])
        for arrival, chunk, out in zip(arrivals, self._chunks(whole, share), self._chunks(product, share), strict=True):
            arrival.wait()
            torch.mm(chunk, matrix, out=out)
        return whole, product

    def multiply_and_start_reducing(self, whole: Tensor, matrix: Tensor) -> tuple[Tensor, list[dist.Work]]:
        share = whole.new_empty(len(whole), whole.shape[1] // self._size, matrix.shape[1])
        pairs = zip(self._chunks(share, share), self._chunks(whole.contiguous(), share), strict=True)
        return share, [
            dist.reduce_scatter_tensor(out, chunk @ matrix, group=self._group, async_op=True) for out, chunk in pairs
        ]

    def _all_shares(self, share: Tensor) -> Tensor:
        whole, arrivals = self.start_gathering(share)
        _wait_for(arrivals)
        return whole

    def _summed_share(self, term: Tensor) -> Tensor:
        share = term.new_empty(len(term), term.shape[1] // self._size, term.shape[2])
        for out, chunk in zip(self._chunks(share, share), self._chunks(term.contiguous(), share), strict=True):
            dist.reduce_scatter_tensor(out, chunk, group=self._group)
        return share

    def _own_share(self, whole: Tensor) -> Tensor:
        batch, tokens, width = len(whole), whole.shape[1] // self._size, whole.shape[2]
        own = whole.reshape(_chunk_count(batch * tokens), self._size, -1)[:, self._group.rank()]
        return own.clone(memory_format=torch.contiguous_format).view(batch, tokens, width)

    def _new_whole(self, share: Tensor, width: int) -> Tensor:
        return share.new_empty(len(share), share.shape[1] * self._size, width)

    def _chunks(self, x: Tensor, share: Tensor) -> tuple[Tensor, ...]:
        return x.flatten(0, 1).chunk(_chunk_count(len(share) * share.shape[1]))


def _chunk_count(tokens_per_rank: int) -> int:
    return math.gcd(tokens_per_rank, CHUNKS)


def _wait_for(collectives: list[dist.Work]) -> None:
    for collective in collectives:
        collective.wait()


def _weight_gradient(output_gradient: Tensor, inputs: Tensor) -> Tensor:
    return output_gradient.flatten(0, 1).T @ inputs.flatten(0, 1)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable[[Tensor], Tensor], move_back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.move_back = move_back
        return move(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move_back(gradient), None, None


class _ColumnProduct(torch.autograd.Function):
    """It keeps only this rank's share of the input, and gathers the rest again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, weight: Tensor, ranks: SequenceParallel) -> Tensor:
        ctx.save_for_backward(share, weight)
        ctx.ranks = ranks
        return ranks.gather_and_multiply(share, weight.T)[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        share, weight = ctx.saved_tensors
        whole, arrivals = ctx.ranks.start_gathering(share)
        share_gradient, reductions = ctx.ranks.multiply_and_start_reducing(gradient, weight)
        _wait_for(arrivals)
        weight_gradient = _weight_gradient(gradient, whole)
        _wait_for(reductions)
        return share_gradient, weight_gradient, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, weight: Tensor, ranks: SequenceParallel) -> Tensor:
        ctx.save_for_backward(whole, weight)
        ctx.ranks = ranks
        share, reductions = ranks.multiply_and_start_reducing(whole, weight.T)
        _wait_for(reductions)
        return share

    @staticmethod
    def backward(ctx: Any, share_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        whole, weight = ctx.saved_tensors
        gradient, whole_gradient = ctx.ranks.gather_and_multiply(share_gradient, weight)
        return whole_gradient, _weight_gradient(gradient, whole), None
