"""A table's update: how the rank that owns a shard turns the gradients of its rows into new values."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from torch import Tensor

from pretrain.checkpoint.reader import StateSource
from pretrain.checkpoint.slices import TensorSlice
from pretrain.tables.worker import Worker


class TableUpdate(Protocol):
    """Rows are numbered through this rank's shards, table after table. A list has distinct rows, table by table."""

    worker: Worker

    def read(self, requests: Sequence[np.ndarray]) -> list[Future[Tensor]]:
        """Each request's rows after all steps so far, in the model's dtype. They become ready in order."""

    def add_gradient(self, rows: np.ndarray, gradient: Tensor) -> None:
        """Part of this step's gradient, already summed over the ranks. Rows that no part lists have none."""

    def start(self, lr: float, grad_norm: float) -> None:
        """Begins the optimizer step, or skips it if the norm is not finite. The gradients must have been computed."""

    def wait(self) -> None:
        """Returns when every step has been applied, or raises its error."""

    def load(self, reader: StateSource, updates: int) -> None:
        """Fills the tables and their optimizer state from a checkpoint."""

    def extra_slices(self) -> Iterator[TensorSlice]:
        """What a checkpoint needs from this rank besides weights and moments."""
