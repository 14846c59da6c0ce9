"""`parallel.table_exchange: whole`: ZeRO-3 gathers each table and reduce-scatters its dense gradient, once a step."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pretrain.parallel.device import Device
from pretrain.tables.exchange import ExchangePlan, Transfer
from pretrain.tables.selection import RowSelection
from pretrain.tables.update import TableUpdate
from pretrain.tables.zero3.engine import Engine


class TableLookup(nn.Module):
    """Shares the attention layers' tables, so that ZeRO-3 hooks these and none of the backbone's modules."""

    def __init__(self, tables: Sequence[nn.Module], own_heads: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.tables, self._own_heads = nn.ModuleList(tables), own_heads

    def forward(self, row_ids: Tensor) -> list[Tensor]:
        return [self._own_heads(table(row_ids)) for table in self.tables]


class WholeExchange:
    # DeepSpeed runs a backward pass of its own.
    returns_during_backward = False

    def __init__(self, engine: Engine, update: TableUpdate, device: Device) -> None:
        self._engine, self._update, self._device = engine, update, device
        self._fetched: list[Tensor] = []

    def plan(self, selection: RowSelection, ranks: ProcessGroup) -> ExchangePlan:
        everything = Transfer(range(len(self._engine.weights)), slice(None), 0, selection.row_ids)
        return ExchangePlan([everything], [everything])

    def request(self, plan: ExchangePlan) -> Sequence[Future[bool]]:
        """The result says whether the fetch is for training."""
        return [self._update.worker.submit(bool, torch.is_grad_enabled())]

    def fetch(self, transfer: Transfer, requested: bool) -> Sequence[Tensor]:
        with torch.set_grad_enabled(requested):
            rows = self._engine.deepspeed(self._device.put(transfer.route))
        self._fetched = rows if requested else []
        return rows

    def send_back(self, transfer: Transfer, gradient: Tensor) -> None:
        pairs, self._fetched = zip(self._fetched, gradient, strict=True), []
        # DeepSpeed averages over the data ranks, but each has its term of a mean over all their tokens.
        ranks = self._engine.deepspeed.dp_world_size
        self._engine.deepspeed.backward(sum((rows * own).sum() for rows, own in pairs) * ranks)

    def finish(self) -> Tensor:
        return self._engine.squared_gradient_norm()
