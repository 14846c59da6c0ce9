"""`parallel.context`: each rank of a group holds one stretch of every sequence.

Around a mixer the ranks trade tokens for heads, as in DeepSpeed-Ulysses (arXiv 2309.14509). The kernel then sees
whole sequences, so masks and windows are exact and every rank has the same work.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pretrain.model.context import AttentionBackend, Context, Recurrence, WithinDocuments
from pretrain.model.delta_rule import Writes
from pretrain.model.lookback import Lookback
from pretrain.model.rope import Rotation


class _Swap(torch.autograd.Function):
    """Of [ranks, ...], sends each rank its part, and returns what each has sent."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _swapped(parts, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _swapped(gradient, ctx.group), None


def _swapped(parts: Tensor, group: ProcessGroup) -> Tensor:
    sent = parts.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received


class SplitAttention(NamedTuple):
    whole: AttentionBackend
    group: ProcessGroup
    ranks: int
    recall: None = None

    def own_heads(self, x: Tensor) -> Tensor:
        return x

    def extend(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return first, second

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _to_tokens(self.whole.attend(*_to_heads(q, [k, v], self.group, self.ranks)), self.group, self.ranks)


class SplitRecurrence(NamedTuple):
    whole: Recurrence
    lookback: Lookback
    group: ProcessGroup
    ranks: int

    def earlier(self, x: Tensor, count: int) -> list[Tensor]:
        return WithinDocuments(self.lookback).earlier(x, count)

    def scan(self, writes: Writes) -> Tensor:
        v, q, k = _to_heads(writes.v, [writes.q, writes.k], self.group, self.ranks)
        # Apart from those, since they are wider numbers.
        (gates,) = _to_heads(torch.stack([writes.decay, writes.beta], dim=-1), [], self.group, self.ranks)
        return _to_tokens(self.whole.scan(Writes(q, k, v, *gates.unbind(-1))), self.group, self.ranks)


def _to_heads(x: Tensor, grouped: list[Tensor], group: ProcessGroup, ranks: int) -> Sequence[Tensor]:
    """`x` and then `grouped`, as [batch, all tokens, own heads, width]. Ranks that share a grouped head each get it."""
    if grouped and (copies := ranks // math.gcd(grouped[0].shape[2], ranks)) > 1:
        grouped = [shared.repeat_interleave(copies, dim=2) for shared in grouped]
    by_rank = [own.unflatten(2, (ranks, -1)).movedim(2, 0) for own in (x, *grouped)]
    joined = _Swap.apply(torch.cat(by_rank, dim=3), group).transpose(0, 1).flatten(1, 2)
    return joined.split([own.shape[3] for own in by_rank], dim=2)


def _to_tokens(x: Tensor, group: ProcessGroup, ranks: int) -> Tensor:
    return _Swap.apply(x.unflatten(1, (ranks, -1)).transpose(0, 1), group).movedim(0, 2).flatten(2, 3)


class AcrossTheCut(NamedTuple):
    """A `Lookback` that gets the tokens before its stretch from the rank that has them."""

    depth: Tensor
    group: ProcessGroup
    ranks: int
    rank: int

    def earlier(self, x: Tensor, distances: Sequence[int], owner: str) -> list[Tensor]:
        farthest, tokens = max(distances), x.shape[1]
        ends = _Swap.apply(x[:, -farthest:].expand(self.ranks, -1, -1, -1), self.group)
        # The first rank gets the last one's end, which its depth hides.
        joined = torch.cat([ends[self.rank - 1], x], dim=1)
        return [joined.narrow(1, farthest - back, tokens).where(self.depth[..., None] >= back, 0) for back in distances]


def own_stretch(length: int, group: ProcessGroup) -> slice:
    tokens = length // group.size()
    return slice(group.rank() * tokens, (group.rank() + 1) * tokens)


def split_contexts(contexts: Sequence[Context], length: int, group: ProcessGroup) -> Sequence[Context]:
    """From those of whole sequences."""
    if group.size() == 1:
        return contexts
    stretch = own_stretch(length, group)
    lookback = AcrossTheCut(contexts[0].lookback.depth[:, stretch], group, group.size(), group.rank())
    return [
        context._replace(
            rotation=Rotation(context.rotation.cos[:, stretch], context.rotation.sin[:, stretch]),
            attention=SplitAttention(context.attention, group, group.size()),
            lookback=lookback,
            recurrence=context.recurrence and SplitRecurrence(context.recurrence, lookback, group, group.size()),
        )
        for context in contexts
    ]
