"""`parallel.table_weights: host`: a rank's shards are made on the host, so no table is ever on the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pretrain.checkpoint.slices import KINDS, TensorSlice, slices_of
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight


class HostShards(ShardedOptimizer):
    """The same shards as ZeRO-3's, which can only cut a table that is already on the device."""

    def __init__(self, weights: Sequence[Weight], data_rank: int, data_ranks: int, is_rowwise: bool) -> None:
        self.weights, self._data_rank, self._data_ranks = weights, data_rank, data_ranks
        rows, width = weights[0].placement.local
        self._widths = {"weights": width, "exp_avg_sq": 1} if is_rowwise else dict.fromkeys(KINDS, width)
        self._state = {
            (weight.name, kind): torch.zeros(rows // data_ranks * own_width)
            for weight in weights
            for kind, own_width in self._widths.items()
        }

    def kinds_of(self, weight: Weight) -> Sequence[str]:
        return list(self._widths)

    def shard(self, weight: Weight, kind: str) -> tuple[Tensor, int]:
        flat = self._state[weight.name, kind]
        return flat, (self._data_rank + weight.shard_shift) % self._data_ranks * len(flat)

    def slices_of(self, weight: Weight, kind: str) -> Iterator[TensorSlice]:
        placement = weight.placement
        local, whole = ((shape[0], self._widths[kind]) for shape in (placement.local, placement.whole))
        return slices_of(f"{kind}/{weight.name}", *self.shard(weight, kind), local, placement.offset, whole)

    def set_update_count(self, updates: int) -> None:
        """The touched update keeps the count."""

    def copy_master_weights(self) -> None:
        """There is no other copy."""
