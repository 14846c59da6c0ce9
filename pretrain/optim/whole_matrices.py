"""Applies a function to whole matrices of which each rank holds only a flat range of one tensor-parallel block.

Each matrix has one owner among all ranks. One all-to-all takes the ranges to their owners, and one brings the results
back, so every matrix is computed once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.parallel.layers import Placement

# In elements. Matrices of one shape are computed together up to this size, which bounds the temporaries.
BATCH = 2**25


class MatrixShard(NamedTuple):
    placement: Placement
    # This rank's range of the flattened block.
    start: int
    size: int

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """The numbers of blocks down and across, and one block's rows and columns."""
        whole, local = self.placement.whole, self.placement.local
        # A stack of matrices is split only by its first axis, and travels as one tall matrix.
        height, width = math.prod(local[:-1]), local[-1]
        return math.prod(whole[:-1]) // height, whole[-1] // width, height, width

    def within(self, blocks: Tensor) -> Tensor:
        """This range of a matrix that is laid out as `grid`."""
        offset, local = self.placement.offset, self.placement.local
        return blocks[offset[0] // local[0], offset[-1] // local[-1]].view(-1)[self.start : self.start + self.size]


def choose_owners(shapes: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """The costliest matrix goes first, each to the rank with the least work so far."""
    costs = [math.prod(stack) * min(a, b) ** 2 * (2 * max(a, b) + min(a, b)) for *stack, a, b in shapes]
    owners, loads = [0] * len(shapes), [0] * ranks
    for matrix in sorted(range(len(shapes)), key=lambda matrix: -costs[matrix]):
        owners[matrix] = loads.index(min(loads))
        loads[owners[matrix]] += costs[matrix]
    return owners


class WholeMatrices:
    def __init__(self, shards: Sequence[MatrixShard]) -> None:
        """Collective. Every rank lists the same matrices in the same order."""
        ranks, self._shards = dist.get_world_size(), shards
        self._shards_of: list[Sequence[MatrixShard]] = [()] * ranks
        dist.all_gather_object(self._shards_of, list(shards))
        owners = choose_owners([shard.placement.whole for shard in shards], ranks)
        self._owned_by = [[matrix for matrix, owner in enumerate(owners) if owner == rank] for rank in range(ranks)]
        self._owned = self._owned_by[dist.get_rank()]
        alike = defaultdict(list)
        for matrix in self._owned:
            alike[shards[matrix].grid, shards[matrix].placement.whole].append(matrix)
        self._batches: list[list[int]] = []
        for (grid, _), matrices in alike.items():
            count = max(BATCH // math.prod(grid), 1)
            self._batches += [matrices[first : first + count] for first in range(0, len(matrices), count)]

    def apply(self, function: Callable[[Tensor], Tensor], values: Sequence[Tensor]) -> Sequence[Tensor]:
        """Collective. Overwrites each shard's `values` with its part of `function([count, rows, columns])`."""
        stacks = [values[0].new_empty(len(batch), *self._shards[batch[0]].grid) for batch in self._batches]
        blocks = {
            m: x for batch, stack in zip(self._batches, stacks, strict=True) for m, x in zip(batch, stack, strict=True)
        }

        def at_holder(primary_only: bool) -> list[list[Tensor]]:
            wanted = [shard.placement.primary or not primary_only for shard in self._shards]
            return [[values[matrix] for matrix in owned if wanted[matrix]] for owned in self._owned_by]

        def at_owner(primary_only: bool) -> list[list[Tensor]]:
            return [
                [held[m].within(blocks[m]) for m in self._owned if held[m].placement.primary or not primary_only]
                for held in self._shards_of
            ]

        # Of the ranks that hold copies of a KV head, one sends it and all receive it.
        _exchange(at_holder(primary_only=True), at_owner(primary_only=True), values[0])
        for batch, stack in zip(self._batches, stacks, strict=True):
            in_order, shape = stack.transpose(2, 3), self._shards[batch[0]].placement.whole[-2:]
            in_order.copy_(function(in_order.reshape(-1, *shape)).reshape(in_order.shape))
        _exchange(at_owner(primary_only=False), at_holder(primary_only=False), values[0])
        return values


def _exchange(outgoing: list[list[Tensor]], incoming: list[list[Tensor]], like: Tensor) -> None:
    """Sends `outgoing[rank]` to each rank, and fills `incoming[rank]` from it."""
    sent = received = torch.cat([like[:0], *(part for parts in outgoing for part in parts)])
    if len(outgoing) > 1:
        sent_sizes, received_sizes = ([sum(map(len, parts)) for parts in side] for side in (outgoing, incoming))
        received = like.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
    if targets := [part for parts in incoming for part in parts if len(part)]:
        torch.split_with_sizes_copy(received, [len(part) for part in targets], out=targets)
