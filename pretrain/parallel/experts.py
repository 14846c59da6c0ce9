"""A dispatch to experts that are spread over ranks.

Each tensor rank has all tokens and a run of the experts, which the ranks of `parallel.expert` divide between them. The
host must know how many rows go where, so it waits for the device once in each layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pretrain.model.dispatch import sort_by_expert
from pretrain.parallel.groups import ProcessGroups

Take = Callable[[Tensor], np.ndarray]


class RowCounts(NamedTuple):
    # The rows for the experts of earlier tensor ranks.
    before: int
    # By the rank in `parallel.expert`.
    sent: list[int]
    received: list[int]


def row_counts(counts: Tensor, arriving: Tensor, tensor_rank: int, choices: int, take: Take) -> RowCounts:
    """`counts` is [tensor ranks, expert ranks, a rank's experts], and `arriving` lacks its first axis."""
    taken = take(torch.cat([counts, arriving[None]]).sum(-1))
    assert taken[:-1].sum() == choices
    return RowCounts(int(taken[:tensor_rank].sum()), taken[tensor_rank].tolist(), taken[-1].tolist())


class SpreadDispatch:
    def __init__(self, chosen: Tensor, experts: int, groups: ProcessGroups, take: Take) -> None:
        self._group, self._by_choice = groups.experts, sort_by_expert(chosen, experts)
        counts = self._by_choice.counts.view(groups.tensor.size(), self._group.size() if self._group else 1, -1)
        arriving = leaving = counts[groups.tensor.rank()]
        if self._group:
            arriving = torch.empty_like(leaving)
            dist.all_to_all_single(arriving, leaving, group=self._group)
        self._rows = row_counts(counts, arriving, groups.tensor.rank(), chosen.numel(), take)
        self._has_other_terms = groups.tensor.size() > 1
        self._own = slice(self._rows.before, self._rows.before + sum(self._rows.sent))
        # Rows arrive rank by rank, and the products take them expert by expert.
        ranks, own_experts = arriving.shape
        of_rows = torch.arange(own_experts, device=chosen.device).repeat(ranks)
        of_rows = of_rows.repeat_interleave(arriving.flatten(), output_size=sum(self._rows.received))
        self._by_arrival = sort_by_expert(of_rows[:, None], own_experts)
        self.ends = self._by_arrival.ends

    def send(self, x: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        leaving = self._by_choice.send(x, shares)
        if self._has_other_terms:
            leaving = leaving[0][self._own], leaving[1][self._own]
        rows, row_shares = (self._exchanged(values, self._rows.sent, self._rows.received) for values in leaving)
        return self._by_arrival.send(rows, row_shares)

    def collect(self, rows: Tensor) -> Tensor:
        returned = self._exchanged(self._by_arrival.collect(rows), self._rows.received, self._rows.sent)
        if self._has_other_terms:
            returned = nn.functional.pad(returned, (0, 0, self._own.start, len(self._by_choice.order) - self._own.stop))
        return self._by_choice.collect(returned)

    def _exchanged(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return _Exchange.apply(rows, sent, received, self._group) if self._group else rows


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
