"""Warns before the disk is full, and waits for space once it is."""

import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pretrain.common.errors import PassingError, UserError, is_disk_full
from pretrain.config.schema import RunConfig
from pretrain.runs.events import Events

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SLURM_MINUTES = 120
# The pauses double up to this, since each try at a checkpoint fills what space there is.
LONGEST_PAUSE_SECONDS = 120
# A save needs room for one, before an older one is deleted.
SPARE_CHECKPOINTS = 2


def _keep_waiting() -> bool:
    return True


class Disk:
    def __init__(self, config: RunConfig, events: Events, while_waiting: Callable[[], bool] = _keep_waiting) -> None:
        """`while_waiting` is called every second. It returns False once the job has been told to stop."""
        minutes = config.train.full_disk_minutes
        self._minutes = (SLURM_MINUTES if "SLURM_JOB_ID" in os.environ else 0) if minutes is None else minutes
        self._events, self._while_waiting = events, while_waiting
        self._is_low = self._is_full = False

    def patiently(self, write: Callable[[], Result]) -> Result:
        """Calls it until it finds space."""
        start, pause = time.monotonic(), 1
        while True:
            try:
                result = write()
            except (UserError, OSError) as error:
                if not is_disk_full(error) or time.monotonic() - start >= 60 * self._minutes:
                    raise
                self._wait(error, pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            else:
                if pause > 1 and self._is_full:
                    self._is_full = False
                    log.info("The disk has space again.")
                    self._events.write()
                return result

    def check_space(self, checkpoint: Path) -> None:
        """After a save. A quota does not show in the free space of every file system."""
        size = sum(file.stat().st_size for file in checkpoint.iterdir() if file.is_file())
        free, was_low = shutil.disk_usage(checkpoint).free, self._is_low
        self._is_low = free < SPARE_CHECKPOINTS * size
        if self._is_low and not was_low:
            text = (
                f"The disk of {checkpoint.parent} is nearly full: it has {free / 2**20:,.1f} MiB left, and a "
                f"checkpoint takes {size / 2**20:,.1f} MiB."
            )
            log.warning("%s", text)
            self._events.add("disk", text, free_bytes=free, checkpoint_bytes=size)

    def _wait(self, error: Exception, seconds: int) -> None:
        if not self._is_full:
            self._is_full = True
            cause = str(error).partition(". ")[0]
            text = f"The disk is full. {cause}. The job waits up to {self._minutes:g} minutes for space."
            log.warning("%s", text)
            self._events.add("disk", text)
        for _ in range(seconds):
            if not self._while_waiting():
                raise PassingError(str(error)) from error
            time.sleep(1)
