"""`parallel.table_update: dense`: ZeRO-3 steps every row. Rows that the step did not read have a gradient of zero."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from pretrain.checkpoint.reader import StateSource
from pretrain.checkpoint.slices import TensorSlice
from pretrain.optim.weights import Weight
from pretrain.parallel.device import Device
from pretrain.tables.worker import Worker
from pretrain.tables.zero3.engine import Engine


class DenseUpdate:
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device = engine, device
        self._shard_rows, self._width = engine.shard_shape
        self.worker = Worker(device.enter_thread)
        self._gradients: list[tuple[np.ndarray, Tensor]] = []
        self._written: list[tuple[Tensor, Tensor]] = []

    def read(self, requests: Sequence[np.ndarray]) -> list[Future[Tensor]]:
        self.wait()
        results = [Future[Tensor]() for _ in requests]
        for result, rows in zip(results, requests, strict=True):
            parts = [
                self._engine.zero.working_shard(table.parameter).view(-1, self._width)[self._device.put(shard_rows)]
                for table, shard_rows, _ in self._by_table(rows)
            ]
            result.set_result(torch.cat(parts))
        return results

    def add_gradient(self, rows: np.ndarray, gradient: Tensor) -> None:
        self._gradients.append((rows, self._device.start_taking(gradient) if self._engine.on_host else gradient))

    def start(self, lr: float, grad_norm: float) -> None:
        gradients, self._gradients = self._gradients, []
        self.worker.submit(self._step, gradients, lr, grad_norm)

    def wait(self) -> None:
        self.worker.wait()

    def load(self, reader: StateSource, updates: int) -> None:
        self._engine.load(reader.fill, updates)

    def extra_slices(self) -> Iterator[TensorSlice]:
        return iter(())

    def _step(self, gradients: list[tuple[np.ndarray, Tensor]], lr: float, grad_norm: float) -> None:
        for shard, written in self._written:
            shard.index_fill_(0, written, 0)
        self._written = []
        while gradients:
            rows, gradient = gradients.pop()
            for table, shard_rows, part in self._by_table(rows):
                shard = self._engine.zero.gradient_shard(table.parameter).view(-1, self._width)
                written = torch.from_numpy(shard_rows) if shard.is_cpu else self._device.put(shard_rows)
                self._written.append((shard.index_copy_(0, written, gradient[part]), written))
        self._engine.step(lr, grad_norm)

    def _by_table(self, rows: np.ndarray) -> Iterator[tuple[Weight, np.ndarray, slice]]:
        """Each table, its rows' numbers within its shard, and where they are in `rows`."""
        tables, shard_rows = np.divmod(rows, self._shard_rows)
        bounds = np.searchsorted(tables, np.arange(len(self._engine.weights) + 1))
        for table, start, stop in zip(self._engine.weights, bounds, bounds[1:], strict=False):
            yield table, shard_rows[start:stop], slice(start, stop)
