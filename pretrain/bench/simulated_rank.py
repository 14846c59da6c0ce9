"""One rank's real table work on the host, with sleeps standing in for a GPU's work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from pretrain.bench.batches import random_batch
from pretrain.config.layout import Layout, table_groups
from pretrain.config.schema import RunConfig
from pretrain.data.prefetch import prefetch
from pretrain.model.roles import TABLE
from pretrain.parallel.device import Device
from pretrain.parallel.layers import Placement
from pretrain.train.optim.weights import Weight
from pretrain.train.preflight import compute_dtype
from pretrain.train.tables.exchange import ExchangePlan
from pretrain.train.tables.host_shards import HostShards
from pretrain.train.tables.routing import Requests, Router
from pretrain.train.tables.selection import select_rows
from pretrain.train.tables.touched_update import TouchedUpdate

# The update takes the same time for any gradient that is far above Adam's epsilon.
GRADIENT_SIZE = 1e-5


class SimulatedRank:
    def __init__(self, config: RunConfig, layout: Layout, device_seconds: float, threads: int) -> None:
        self._config, self._layout, self._arch = config, layout, config.model.architecture
        (own,) = self._arch.table_sets
        tables, rows = len(own.layers), -(-own.index.num_rows // layout.ranks)
        self._router = Router(
            0, layout.tensor, layout.data, rows, tables, own.row_slices(layout.tensor), table_groups(own)
        )
        placement = Placement((rows, own.width), (rows, own.width), (0, 0))
        shards = HostShards([Weight(name, nn.Parameter(), TABLE, placement) for name in own.module_names], 0, 1)
        self._update = TouchedUpdate(shards, config.optimizer, compute_dtype(config), Device(0), threads)
        # On a GPU, gradients reach the host without the CPU's help.
        self._gradients = torch.empty(tables * rows, own.width).normal_(0, GRADIENT_SIZE)
        passes = 3 + config.train.activation_checkpointing
        self._forward = device_seconds / layout.accumulation / passes
        self._backward, self._tables, self._waited = self._forward * (passes - 1), tables, 0.0

    def steps(self, count: int, overlapped: bool) -> list[tuple[float, float]]:
        """Each step's seconds, and how many of them it waited. Without overlap, it waits for its update to finish."""
        batches = [self._batches(step) for step in range(count)]
        results, started = [], time.perf_counter()
        for plan in prefetch(self._plan, batches, workers=1, depth=2):
            self._step(plan)
            if not overlapped:
                with self._waiting():
                    self._update.wait()
            ended = time.perf_counter()
            results.append((ended - started, self._waited))
            started, self._waited = ended, 0.0
        self._update.wait()
        return results

    def _batches(self, step: int) -> tuple[np.ndarray, Requests]:
        """This rank's token IDs, and the requests that it would receive from all data ranks."""
        ids = [random_batch(self._config, self._layout, [step, rank]).input_ids for rank in range(self._layout.data)]
        everyone = [self._router.requests(select_rows(own, self._arch.vocab_size)) for own in ids]
        counts = np.stack([own.counts[0] for own in everyone])
        return ids[0], Requests(counts, np.concatenate([own.rows[: own.counts[0].sum()] for own in everyone]))

    def _plan(self, batches: tuple[np.ndarray, Requests]) -> ExchangePlan:
        selection = select_rows(batches[0], self._arch.vocab_size)
        self._router.requests(selection)  # a real loader spends this time too
        return self._router.plan(selection, batches[1])

    def _step(self, plan: ExchangePlan) -> None:
        requests = list(zip(plan.reads, self._update.read([read.route.rows for read in plan.reads]), strict=True))
        for micro_batch in range(self._layout.accumulation):
            for group in plan.returns:
                while requests and requests[0][0].first_use <= (micro_batch, group.tables.start):
                    with self._waiting():
                        requests.pop(0)[1].result()
                time.sleep(self._forward * len(group.tables) / self._tables)
            time.sleep(self._backward)
        start = 0
        for transfer in plan.returns:
            rows = transfer.route.rows
            self._update.add_gradient(rows, self._gradients[start : start + len(rows)])
            start += len(rows)
        self._update.start(self._config.optimizer.lr, grad_norm=1.0)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start
