"""One step's rows of a set of tables. They arrive just before a layer needs them, and gradients leave early."""

import functools
from collections import Counter, deque

import torch
from torch import Tensor

from pretrain.parallel.timer import PhaseTimer
from pretrain.tables.build import Tables
from pretrain.tables.exchange import ExchangePlan, Transfer
from pretrain.tables.row_buffer import RowBuffer
from pretrain.tables.row_norms import backward_through


class StepMemory:
    def __init__(self, tables: Tables, plan: ExchangePlan, inverse: Tensor, row_count: int, timer: PhaseTimer) -> None:
        self.set, self._norms, exchange = tables.set, tables.norms, tables.exchange
        self._table_of = {layer: 0 if self.set.shared else table for table, layer in enumerate(self.set.layers)}
        self._exchange, self._inverse, self._row_count, self._timed = exchange, inverse, row_count, timer.phase
        self._training = torch.is_grad_enabled()
        with self._timed("table_update"):
            self._to_fetch = deque(zip(plan.reads, exchange.request(plan), strict=True))
        self._to_return = list(plan.returns)
        self._buffers: dict[int, RowBuffer] = {}
        # By table: its rows before Norm, in the parts that they arrived in.
        self._raw_rows: dict[int, list[Tensor]] = {table: [] for table in self._table_of.values()}
        # By the first table of each return: the gradients of all its tables, in one tensor.
        self._gradients: dict[int, Tensor] = {}
        # By table: how many of the layers that read it have yet to finish their last backward pass.
        self._unfinished_readers = Counter(self._table_of.values())

    def read(self, layer: int, micro_batch: int) -> Tensor:
        table = self._table_of[layer]
        while self._to_fetch and self._to_fetch[0][0].first_use <= (micro_batch, table):
            self._fetch_next()
        if micro_batch == len(self._inverse) - 1 and self._exchange.returns_during_backward:
            return self._buffers[table].read(micro_batch, functools.partial(self._reader_is_finished, table))
        return self._buffers[table].read(micro_batch)

    def finish(self) -> Tensor:
        """Call it after the last backward pass. It returns this rank's term of the tables' squared gradient norm."""
        while self._to_return:
            self._send_back(self._to_return.pop())
        with self._timed("rows"):
            return self._exchange.finish()

    def _fetch_next(self) -> None:
        transfer, request = self._to_fetch.popleft()
        with self._timed("table_update"):
            requested = request.result()
        with self._timed("rows"), torch.no_grad():
            for table, raw in zip(transfer.tables, self._exchange.fetch(transfer, requested), strict=True):
                if table not in self._buffers:
                    self._allocate(table, raw)
                norm = self._norms[table]
                self._buffers[table].values[transfer.rows] = raw if norm is None else norm(raw)
                self._raw_rows[table] += [raw.detach()] if self._training and norm is not None else []

    def _allocate(self, table: int, raw: Tensor) -> None:
        tables = next(transfer.tables for transfer in self._to_return if table in transfer.tables)
        shape = (len(tables), self._row_count, *raw.shape[1:])
        gradients = raw.new_zeros(shape if self._training else shape[:1], dtype=torch.float32)
        self._gradients[tables.start] = gradients
        for number, gradient in zip(tables, gradients, strict=True):
            self._buffers[number] = RowBuffer(raw.new_empty(shape[1:]), gradient, self._inverse)

    def _reader_is_finished(self, table: int) -> None:
        self._unfinished_readers[table] -= 1
        while self._to_return and not any(
            self._unfinished_readers[table_number] for table_number in self._to_return[-1].tables
        ):
            self._send_back(self._to_return.pop())

    def _send_back(self, transfer: Transfer) -> None:
        with self._timed("rows"), torch.enable_grad():
            gradients = {table: self._buffers.pop(table).gradient for table in transfer.tables}
            if normalised := [table for table in transfer.tables if self._norms[table] is not None]:
                backward_through(
                    [self._norms[table] for table in normalised],
                    [self._raw_rows.pop(table) for table in normalised],
                    [gradients[table] for table in normalised],
                )
            self._exchange.send_back(transfer, self._gradients.pop(transfer.tables.start))
