"""One rank of one trainer in a benchmark. It works only on request, so that trainers can be interleaved."""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
import torch.distributed as dist

from pretrain.bench.batches import random_batch
from pretrain.bench.llama_twin import with_tables, without_tables
from pretrain.bench.speeds import measure_speeds
from pretrain.bench.timing import summary
from pretrain.bench.traffic import Traffic
from pretrain.config.layout import layout_for
from pretrain.config.load import load_config, with_overrides
from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch
from pretrain.data.prefetch import prefetch
from pretrain.parallel.device import Device, compute_dtype
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.timer import OTHER
from pretrain.runtime import toolchain
from pretrain.train import state
from pretrain.train.distributed import join
from pretrain.train.trainer import Trainer

# The first step compiles, and the second is the first to follow an update.
WARMUP_STEPS = 2
# The lines that our own trainer runs, and what each changes in the config.
OUR_LINES: dict[str, Callable[[RunConfig], RunConfig]] = {
    "ma": with_tables,
    "standard": without_tables,
    "as_configured": lambda config: config,
}
DATA_PARALLEL = ["parallel.tensor=1", "parallel.context=1", "parallel.expert=1"]


class Worker:
    def __init__(self, line: str, config: RunConfig, device: Device) -> None:
        """The line "peak" has no trainer, and only times kernels."""
        ours, self._device, self._steps = line in OUR_LINES, device, 0
        self._config = (
            OUR_LINES[line](config) if ours else with_overrides(config, [] if line == "peak" else DATA_PARALLEL)
        )
        self._layout = layout_for(self._config, dist.get_world_size())
        self._batch_share = dist.get_rank() // (self._layout.tensor * self._layout.context)
        self._trainer, self._traffic = None, Traffic()
        self._step: Callable[[Batch], Any] = lambda batch: None
        device.prepare_for(compute_dtype(config))
        if ours:
            groups = ProcessGroups(self._layout, config.model.architecture.num_kv_heads)
            self._trainer = trainer = Trainer(self._config, groups, device)
            state.initialize_weights(trainer.model, config.seed)
            self._step = self._own_step
            self._traffic = Traffic(lambda: trainer.timer.current)
        elif line != "peak":
            from pretrain.bench.baselines import StockLlama

            memory, compiled = line == "stock_ma", line == "llama_compiled"
            self._step = StockLlama(self._config, self._layout, device, memory=memory, compiled=compiled).step

    def _own_step(self, batch: Batch) -> float:
        """With all that a real run leaves to other threads, since on a CPU they take the same cores."""
        assert self._trainer
        indexed = self._trainer.index(batch, self._trainer.groups.host)
        loss = self._trainer.step(indexed, self._config.optimizer.lr).loss
        with self._trainer.timer.phase("table_update"):
            self._trainer.model.wait()
        return loss

    def step(self) -> dict[str, Any]:
        self._steps += 1
        batch = random_batch(self._config, self._layout, [self._steps, self._batch_share])
        seconds, loss = self._timed(lambda: self._step(batch))
        phases = self._trainer.timer.take() if self._trainer else {}
        phases.pop(OTHER, None)  # mostly the other trainers' turns
        return {"seconds": seconds, "loss": loss, "phases": phases}

    def run(self, steps: int) -> dict[str, Any]:
        ends, phases = zip(*self._back_to_back(WARMUP_STEPS + steps), strict=True)
        timed = phases[WARMUP_STEPS:]
        return {
            "seconds": summary(np.diff(ends[WARMUP_STEPS - 1 :]).tolist()),
            "phase_seconds": {name: statistics.median(step.get(name, 0) for step in timed) for name in timed[-1]},
        }

    def _back_to_back(self, steps: int) -> list[tuple[float, dict[str, float]]]:
        """Steps as the training loop takes them. Returns when each ended, and its phases."""
        assert self._trainer
        trainer, rank, records = self._trainer, self._batch_share, []
        batches = [random_batch(self._config, self._layout, [step, rank]) for step in range(steps)]
        index = functools.partial(trainer.index, ranks=trainer.groups.loading)
        for indexed in prefetch(index, batches, workers=1, depth=2):
            trainer.step(indexed, self._config.optimizer.lr)
            records.append((time.perf_counter(), trainer.timer.take()))
        trainer.model.wait()
        return records

    def trace(self, path: str) -> dict[str, Any]:
        """Rank 0 profiles two steps, since the first one's table update runs behind the second."""
        with torch.profiler.profile() as profile:
            self._back_to_back(2)
            self._device.synchronize()
        if dist.get_rank() == 0:
            profile.export_chrome_trace(path)
        return {}

    def multiply(self) -> dict[str, Any]:
        """All ranks at once, as in a step."""
        size, repeats = (8192, 20) if self._device.is_cuda else (2048, 3)
        matrix = torch.randn(size, size, device=self._device.torch, dtype=compute_dtype(self._config))
        seconds, _ = self._timed(lambda: [(matrix @ matrix.T).shape for _ in range(repeats)])
        return {"flops": 2 * size**3 * repeats * dist.get_world_size() / seconds}

    def speeds(self) -> dict[str, Any]:
        return {"speeds": measure_speeds(self._config, self._layout, self._device)}

    def count(self) -> dict[str, Any]:
        """Peak memory so far, then the traffic of one more step, as sums over the ranks."""
        peaks, traffic = self._device.peak_bytes(), self._traffic
        batch = random_batch(self._config, self._layout, [0, self._batch_share])
        for tables in self._trainer.model.tables if self._trainer else ():
            tables.update.worker.submit(traffic.__enter__).result()  # a dispatch mode sees only its own thread
        if self._device.is_cuda or dist.get_world_size() > 1:  # one CPU rank has nowhere to send anything
            with torch.compiler.set_stance("force_eager"), traffic:
                self._step(batch)
        counts = {
            "peak_device_bytes": peaks[0],
            "peak_host_bytes": peaks[1],
            "collective_bytes": sum(traffic.sent.values()),
            "table_collective_bytes": traffic.sent["rows"],
            "host_device_bytes": traffic.host_device,
        }
        totals = torch.tensor(list(counts.values()), device=self._device.torch)
        dist.all_reduce(totals)
        return dict(zip(counts, totals.tolist(), strict=True)) | {"distinct_ids": len(np.unique(batch.input_ids))}

    def _timed(self, work: Callable[[], Any]) -> tuple[float, Any]:
        self._meet()
        start = time.perf_counter()
        result = work()
        self._meet()
        return time.perf_counter() - start, result

    def _meet(self) -> None:
        dist.barrier()
        self._device.synchronize()


def serve(line: str, folder: Path, answers: TextIO) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = Device(rank)
    device.bind_to_numa_node(ranks)
    config = load_config(folder / "config.json")
    if config.train.deterministic:
        device.make_deterministic()
    if line == "stock_ma" or (line in OUR_LINES and toolchain.needs_host_adam(OUR_LINES[line](config))):
        toolchain.build_host_adam()
    join(dist.FileStore(str(folder / f"{line}.store"), ranks), rank, ranks, device)
    worker = Worker(line, config, device)
    for request in sys.stdin:
        method, *arguments = json.loads(request)
        print(json.dumps(getattr(worker, method)(*arguments) | {"device": device.name}), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), os.fdopen(int(sys.argv[3]), "w"))
