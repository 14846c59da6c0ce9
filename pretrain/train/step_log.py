"""What the ranks report with each step, and the line of metrics that comes of it."""

import logging
import time
from typing import Any, NamedTuple

import numpy as np

from pretrain.checkpoint.store import TrainState
from pretrain.data.phases import StepData
from pretrain.parallel.timer import OTHER
from pretrain.plan.flops import flops_per_token
from pretrain.plan.hardware import peak_flops
from pretrain.runs.slow_ranks import SlowRanks
from pretrain.runs.status import slow_phrase
from pretrain.runtime.waiting import OwnTime
from pretrain.train.job import Job
from pretrain.train.trainer import StepResult, Trainer

log = logging.getLogger(__name__)

PHASES = ("data", "rows", "backbone", "table_update", "saving", OTHER)
BLOCKS = "blocks"
# A backward pass has twice the forward pass's work.
PASSES = 3


class Report(NamedTuple):
    signal_number: float
    save_overdue: float
    has_request: float
    peak_device_bytes: float
    peak_host_bytes: float
    # Without waits for other ranks: the host's since its last report, as OwnTime gives them, and a GPU's last step's.
    host_seconds: float
    held_up_seconds: float
    device_seconds: float


class StepLog:
    def __init__(self, job: Job, trainer: Trainer, own_time: OwnTime) -> None:
        self._job, self._trainer, self._own_time = job, trainer, own_time
        self._flops_per_token = {number: flops_per_token(phase) for number, phase in job.config.by_phase.items()}
        # The count of FLOPs has gradients that a frozen backbone never computes.
        self._peak_flops = None if job.config.train.freeze_backbone else peak_flops(job.config, trainer.device.name)
        self._slow_ranks, self._device_seconds = (
            SlowRanks(trainer.device.is_cuda and job.config.data.mask_documents),
            0.0,
        )
        trainer.blocks_phase = BLOCKS
        self.restart_clocks()

    def restart_clocks(self) -> None:
        """Leaves the time since the last step out of the next one's."""
        self._trainer.device.synchronize()
        self._trainer.timer.take()
        self._own_time.take()
        self._step_started = time.perf_counter()

    def report(self, save_overdue: bool) -> Report:
        directory = self._job.directory
        flags = self._job.stop.signal_number, save_overdue, bool(directory and directory.requests.first)
        return Report(*flags, *self._trainer.device.peak_bytes(), *self._own_time.take(), self._device_seconds)

    def lap(self) -> float:
        """The seconds since the last step ended."""
        started, self._step_started = self._step_started, time.perf_counter()
        return self._step_started - started

    def record(
        self, data: StepData, result: StepResult, state: TrainState, lr: float, seconds: float
    ) -> dict[str, Any]:
        config, layout = self._job.config, self._job.layouts[data.place.phase]
        reports, speed = Report(*result.reports.T), data.data.config.tokens_per_step / seconds
        phases = dict.fromkeys(PHASES, 0.0) | self._trainer.timer.take()
        phases["backbone"] += (in_blocks := phases.pop(BLOCKS, 0.0))
        self._device_seconds = in_blocks * PASSES * layout.accumulation * self._trainer.device.is_cuda
        if self._job.directory and layout.ranks > 1:
            times = np.stack([reports.host_seconds, reports.held_up_seconds, reports.device_seconds], axis=1)
            phases = self._watch_ranks(times, seconds, phases)
        flops = speed * self._flops_per_token[data.place.phase]
        record = {
            "step": state.step,
            "tokens": state.tokens,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens_per_second": round(speed, 1),
            "table_grad_norm": result.table_grad_norm if self._trainer.model.tables else None,
            "skipped": result.skipped,
            "mfu": round(flops / (self._peak_flops * layout.ranks), 4) if self._peak_flops else None,
            "peak_device_bytes": int(np.max(reports.peak_device_bytes)),
            "peak_host_bytes": int(np.max(reports.peak_host_bytes)),
            "seconds": {name: round(value, 5) for name, value in phases.items()},
            "train_seconds": round(state.train_seconds, 3),
        }
        if config.optimizer.name == "muon":
            record["muon_lr"] = lr * config.optimizer.muon_lr / config.optimizer.lr
        if config.data.phases:
            record["phase"] = data.place.phase
        if data.batch != data.step:
            record["batch"] = data.batch
        if result.is_outlier and not result.has_overflowed:
            record["outlier"] = True
        if result.auxiliary_loss:
            record["auxiliary_loss"] = result.auxiliary_loss
        return record | (result.loads._asdict() if result.loads else {})

    def _watch_ranks(self, times: np.ndarray, seconds: float, phases: dict[str, float]) -> dict[str, float]:
        directory, known = self._job.directory, set(self._slow_ranks.slow)
        if directory and self._slow_ranks.add(times, seconds):
            nodes = self._job.watchdog.nodes
            slow = [
                {"rank": rank, "node": nodes[rank], "share": share} for rank, share in self._slow_ranks.slow.items()
            ]
            directory.update_status(slow_ranks=slow)
            if new := [rank for rank in self._slow_ranks.slow if rank not in known]:
                text = " ".join(slow_phrase(rank, nodes[rank], self._slow_ranks.slow[rank]) for rank in new)
                log.warning("%s", text)
                directory.events.add("slow_node", text, ranks=new, nodes=sorted({nodes[rank] for rank in new}))
            elif not slow:
                log.info("No rank is slow any more.")
        return self._slow_ranks.blame(phases, times)
