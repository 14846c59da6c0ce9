"""What checkpoints and initialisation need of an optimizer whose state is sharded over the data-parallel ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from pretrain.checkpoint.slices import KINDS, TensorSlice, slices_of
from pretrain.optim.weights import Weight


class ShardedOptimizer(ABC):
    weights: Sequence[Weight]

    @abstractmethod
    def shard(self, weight: Weight, kind: str) -> tuple[Tensor, int]:
        """A view of this rank's flat fp32 `weights`, `exp_avg` or `exp_avg_sq`, and where in the weight it starts."""

    @abstractmethod
    def set_update_count(self, updates: int) -> None:
        """Sets Adam's step count."""

    @abstractmethod
    def copy_master_weights(self) -> None:
        """Call this after writing to `slices("weights")`. It refreshes the weights that the model computes with."""

    def kinds_of(self, weight: Weight) -> Sequence[str]:
        """Which of KINDS the weight has."""
        return KINDS

    def load(self, fill: Callable[[Sequence[TensorSlice]], None], updates: int) -> None:
        fill([part for kind in KINDS for part in self.slices(kind)])
        self.set_update_count(updates)
        self.copy_master_weights()

    def slices(self, kind: str, *, primary_only: bool = False) -> Iterator[TensorSlice]:
        for weight in self.weights:
            if kind in self.kinds_of(weight) and (weight.placement.primary or not primary_only):
                yield from self.slices_of(weight, kind)

    def slices_of(self, weight: Weight, kind: str) -> Iterator[TensorSlice]:
        (flat, start), placement = self.shard(weight, kind), weight.placement
        return slices_of(f"{kind}/{weight.name}", flat, start, placement.local, placement.offset, placement.whole)
