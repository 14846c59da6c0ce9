"""`parallel.table_exchange: whole`: ZeRO-3 gathers each table and reduce-scatters its dense gradient, once a step."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.parallel.device import Device
from pretrain.train.optim.engine import Engine


class TableLookup(nn.Module):
    """Shares the attention layers' tables, so that ZeRO-3 hooks these and none of the backbone's modules."""

    def __init__(self, tables: Sequence[nn.Module], own_heads: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.tables, self._own_heads = nn.ModuleList(tables), own_heads

    def forward(self, row_ids: Tensor) -> list[Tensor]:
        return [self._own_heads(table(row_ids)) for table in self.tables]


class WholeExchange:
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device = engine, device
        self._fetched: list[Tensor] = []

    def fetch(self, row_ids: np.ndarray) -> list[Tensor]:
        rows = self._engine.deepspeed(self._device.put(row_ids))
        self._fetched = rows if torch.is_grad_enabled() else []
        return rows

    def send_back(self, gradients: Iterator[Tensor]) -> Tensor:
        pairs, self._fetched = zip(self._fetched, list(gradients), strict=True), []
        # DeepSpeed averages over the data ranks, but each has its term of a mean over all their tokens.
        ranks = self._engine.deepspeed.dp_world_size
        self._engine.deepspeed.backward(sum((rows * gradient).sum() for rows, gradient in pairs) * ranks)
        return self._engine.squared_gradient_norm()
