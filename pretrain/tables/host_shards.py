"""`parallel.table_weights: host`: a rank's shards are made on the host, so no table is ever on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pretrain.checkpoint.slices import KINDS
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight


class HostShards(ShardedOptimizer):
    """The same shards as ZeRO-3's, which can only cut a table that is already on the device."""

    def __init__(self, weights: Sequence[Weight], data_rank: int, data_ranks: int) -> None:
        self.weights, self._data_rank, self._data_ranks = weights, data_rank, data_ranks
        rows, width = weights[0].placement.local
        self._state = {
            (weight.name, kind): torch.zeros(rows // data_ranks * width) for weight in weights for kind in KINDS
        }

    def shard(self, weight: Weight, kind: str) -> tuple[Tensor, int]:
        flat = self._state[weight.name, kind]
        return flat, (self._data_rank + weight.shard_shift) % self._data_ranks * len(flat)

    def set_update_count(self, updates: int) -> None:
        """The touched update keeps the count."""

    def copy_master_weights(self) -> None:
        """There is no other copy."""
