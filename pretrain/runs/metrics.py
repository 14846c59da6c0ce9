"""Rank 0's record of each step: metrics.jsonl, the progress display and W&B."""

import functools
import json
import logging
import os
from collections import deque
from datetime import timedelta
from typing import Any

from pretrain.common.files import writing
from pretrain.common.progress import Progress
from pretrain.config.schema import RunConfig
from pretrain.runs.disk import Disk
from pretrain.runs.records import METRICS, finite
from pretrain.runs.wandb_log import WandbLog

log = logging.getLogger(__name__)

LOG_EVERY_STEPS = 10
PACE_STEPS = 50


class Metrics:
    def __init__(self, config: RunConfig, wandb: WandbLog, disk: Disk, first_step: int, last_step: int) -> None:
        self._path = config.run_path / METRICS
        self._file = self._path.open("ab", buffering=0)
        self._first_step, self._last_step = first_step, last_step
        self._progress = Progress("training", last_step, "step", done=first_step - 1)
        self._wandb, self._disk = wandb, disk
        self._recent_seconds: deque[float] = deque(maxlen=PACE_STEPS)
        self._val_loss = ""

    def add(self, record: dict[str, Any], is_complete: bool = True) -> None:
        """W&B cannot add to a step later, so it gets a step that awaits its validation only at the next launch."""
        step = record["step"]
        if step == self._first_step + 1:
            self._recent_seconds.clear()  # the first step compiles
        self._recent_seconds.append(sum(record["seconds"].values()))
        left = (self._last_step - step) * sum(self._recent_seconds) / len(self._recent_seconds)
        status = f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
        if "val_loss" in record:
            self._val_loss = f"  val_loss {record['val_loss']:.4f}"
        status += self._val_loss if self._progress.is_bar or "val_loss" in record else ""
        if not self._progress.is_bar:
            status += "".join(f"  {key} {record[key]:.2e}" for key in ("lr", "muon_lr") if key in record)
            status += f"  {timedelta(seconds=round(left))} left"

        record = finite(record | {"seconds_left": round(left)})
        line = json.dumps(record).encode() + b"\n"
        while line:
            line = line[self._disk.patiently(functools.partial(self._write, line)) :]
        if is_complete:
            self._wandb.log(record)
        notable = step % LOG_EVERY_STEPS == 0 or step in (self._first_step, self._last_step) or "val_loss" in record
        self._progress.reach(step, status, always_log=notable)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the metrics."""
        self._disk.patiently(lambda: os.fsync(self._file.fileno()))

    def close(self) -> None:
        self._progress.close()
        self._file.close()

    def _write(self, content: bytes) -> int:
        with writing(self._path):
            return self._file.write(content)
