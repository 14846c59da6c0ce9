"""A table's update: how the rank that owns a shard turns the gradients of its rows into new values."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pretrain.parallel.device import Device
from pretrain.train.optim.engine import Engine
from pretrain.train.optim.weights import Weight


class TableUpdate(Protocol):
    """Rows are numbered within this rank's shard of a table, viewed as a matrix of the given width."""

    # The thread that the update runs on.
    worker: ThreadPoolExecutor

    def read(self, table: Weight, rows: Tensor, width: int) -> Tensor:
        """The current values of `rows`, on the device and in the dtype that the model computes with."""

    def set_gradient(self, table: Weight, rows: np.ndarray, gradient: Tensor) -> None:
        """This step's gradient, already reduced over the ranks. `rows` are distinct, and all other rows have none."""

    def start(self, lr: float, grad_norm: float) -> None:
        """Begins the optimizer step in the background."""

    def wait(self) -> None:
        """Returns when that step has finished, or raises its error."""


class DenseUpdate:
    """ZeRO-3 steps every row. Rows that the step did not read have a gradient of zero."""

    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device = engine, device
        self.worker = ThreadPoolExecutor(1, initializer=device.enter_thread)
        self._running: Future[None] | None = None
        self._rows_with_gradient: dict[str, Tensor] = {}

    def read(self, table: Weight, rows: Tensor, width: int) -> Tensor:
        return self._engine.zero.working_shard(table.parameter).view(-1, width).index_select(0, rows)

    def set_gradient(self, table: Weight, rows: np.ndarray, gradient: Tensor) -> None:
        shard = self._engine.zero.gradient_shard(table.parameter).view(-1, gradient.shape[1])
        if table.name in self._rows_with_gradient:
            shard.index_fill_(0, self._rows_with_gradient[table.name], 0)
        self._rows_with_gradient[table.name] = written = torch.from_numpy(rows).to(shard.device)
        shard.index_copy_(0, written, self._device.take(gradient) if shard.is_cpu else gradient)

    def start(self, lr: float, grad_norm: float) -> None:
        self._running = self.worker.submit(self._engine.step, lr, grad_norm)

    def wait(self) -> None:
        if self._running:
            self._running.result()
