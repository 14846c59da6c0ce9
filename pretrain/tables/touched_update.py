"""`parallel.table_update: touched`: only rows with a gradient are stepped, behind the next training step.

One thread does all reads and updates, and a read first applies its rows' pending gradients. So no row is read stale,
and the rows that the next step needs first are updated first.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.checkpoint.idle_rows import AdamConstants, UpdateHistory
from pretrain.checkpoint.reader import LAST_UPDATE, StateSource, history_slices
from pretrain.checkpoint.slices import KINDS, TensorSlice, slices_of
from pretrain.config.schema import OptimizerConfig
from pretrain.model.spec.roles import OptimizerGroup
from pretrain.optim.norms import clip_factor
from pretrain.optim.optimizers import group_settings
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.parallel.device import Device
from pretrain.tables.snapshot import Snapshot
from pretrain.tables.touched_adamw import TouchedAdamW
from pretrain.tables.worker import Worker


class TouchedUpdate:
    def __init__(
        self, tables: ShardedOptimizer, config: OptimizerConfig, dtype: torch.dtype, device: Device, threads: int
    ) -> None:
        """It works in place on the fp32 shards that `tables` holds on the host."""
        self._tables, self._clip, self._dtype, self._device = tables, config.clip, dtype, device
        settings = group_settings(config)[OptimizerGroup.TABLE]
        self._lr_scale, self._weight_decay = settings.lr_scale, settings.weight_decay
        rows = len(tables.shard(tables.weights[0], "weights")[0]) // tables.weights[0].placement.local[1]
        self._state = state = {
            kind: [tables.shard(table, kind)[0].view(rows, -1) for table in tables.weights]
            for kind in tables.kinds_of(tables.weights[0])
        }
        beta1, beta2 = settings.betas
        self._constants = AdamConstants(beta1 if "exp_avg" in state else 0.0, beta2, config.eps)
        self._snapshot: Snapshot | None = None
        self._adam = TouchedAdamW(state, UpdateHistory.starting_at(0, self._constants), threads)
        self.worker = Worker(device.enter_thread)
        self._gradients: list[tuple[np.ndarray, Tensor]] = []

    def read(self, requests: Sequence[np.ndarray]) -> list[Future[Tensor]]:
        results = [self.worker.submit(self._read, rows) for rows in requests]
        self.worker.submit(self._adam.flush)
        return results

    def add_gradient(self, rows: np.ndarray, gradient: Tensor) -> None:
        self._gradients.append((rows, self._device.start_taking(gradient)))

    def start(self, lr: float, grad_norm: float) -> None:
        gradients, self._gradients = self._gradients, []
        if math.isfinite(grad_norm):
            scale = clip_factor(grad_norm, self._clip)
            self.worker.submit(self._step, gradients, lr * self._lr_scale, scale)

    def wait(self) -> None:
        self.worker.submit(self._adam.flush).result()

    def load(self, reader: StateSource, updates: int) -> None:
        if reader.history and reader.history.adam == self._constants:
            self._tables.load(reader.fill_as_stored, updates)
            self._adam.restart(reader.history)
            reader.fill_as_stored(list(self._last_update_slices()))
        else:
            # The history holds only for the betas and epsilon that it was made with.
            self._tables.load(reader.fill, updates)
            self._adam.restart(UpdateHistory.starting_at(updates, self._constants))

    def extra_slices(self) -> Iterator[TensorSlice]:
        """Idle rows are saved as they are, because catching them up for a save would change the run's rounding."""
        yield from self._last_update_slices()
        if dist.get_rank() == 0:
            yield from history_slices(self._adam.history)

    def snapshot(self) -> tuple[list[TensorSlice], Callable[[], None]]:
        """All that a checkpoint needs, without a copy, and what to call once it is written. Call `wait` first."""
        last_update, history = self._adam.last_update, self._adam.history
        matrices = list(zip(*self._state.values(), last_update, strict=True))
        self._snapshot = Snapshot(matrices, last_update, history.updates)
        live = [part for kind in KINDS for part in self._tables.slices(kind)]
        blocks = list(self._snapshot.blocks([*live, *self._last_update_slices()]))
        return blocks + list(history_slices(history) if dist.get_rank() == 0 else ()), self._snapshot.release

    def _step(self, gradients: list[tuple[np.ndarray, Tensor]], lr: float, scale: float) -> None:
        self._adam.flush()
        if self._snapshot:
            for rows, _ in gradients:
                self._snapshot.before_changing(rows)
        self._adam.step(gradients, lr, self._weight_decay, scale)

    def _read(self, rows: np.ndarray) -> Tensor:
        return self._adam.read(rows, self._device.host_buffer((len(rows), self._adam.width), self._dtype))

    def _last_update_slices(self) -> Iterator[TensorSlice]:
        for table, last_update in zip(self._tables.weights, self._adam.last_update, strict=True):
            first_row, placement = self._tables.shard(table, "weights")[1] // self._adam.width, table.placement
            rows = placement.local[:1], placement.offset[:1], placement.whole[:1]
            yield from slices_of(f"{LAST_UPDATE}/{table.name}", last_update, first_row, *rows)
