"""Rank 0's use of a run directory, from the first check to the final status."""

import datetime
import json
import logging
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.checkpoint import store
from pretrain.checkpoint.store import TrainState
from pretrain.config.layout import Layout
from pretrain.config.schema import RUN_FORMAT_VERSION, RunConfig
from pretrain.data.run_data import RunData
from pretrain.errors import UserError
from pretrain.files import write_json, write_text
from pretrain.runs import resume
from pretrain.runs.lock import RunLock
from pretrain.runs.status import read_status
from pretrain.runtime.versions import versions

log = logging.getLogger(__name__)


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf


class RunDirectory:
    def __init__(self, config: RunConfig) -> None:
        self.path, self._config = config.run_path, config
        if (self.path / "config.json").exists() and not any((self.path / n).exists() for n in ("lock", "status.json")):
            raise UserError(f"{self.path} has a config.json but is not a run directory. Choose another run_dir.")
        self.lock = RunLock(self.path)
        self._status: dict[str, Any] | None = None

    def open(self, run_data: RunData, layout: Layout, allow_changes: bool) -> Path | None:
        """Returns the checkpoint to resume from. Nothing is changed before every check has passed."""
        status = read_status(self.path)
        checkpoint, damaged = store.newest_usable(self.path)
        if checkpoint is None and (damaged or status.get("checkpoint_step")):
            raise UserError(
                f"{self.path} has been trained but has no usable checkpoint. Restore one to its checkpoints directory, "
                "or start again in another run_dir."
            )
        train_state = TrainState()
        if checkpoint:
            saved = store.read_metadata(checkpoint)
            resume.check_continuation(saved, self._config, run_data.fingerprint, allow_changes)
            train_state = saved.train_state
        else:
            run_data.scan_ids()

        for folder in damaged:
            folder.rename(folder.with_name(f"damaged-{folder.name}-{os.getpid()}"))
        store.remove_unfinished(self.path)
        self._drop_metrics_after(train_state.step)
        self._status = {
            "format_version": RUN_FORMAT_VERSION,
            "id": status["id"] if checkpoint and status else os.urandom(6).hex(),
            "data_fingerprint": run_data.fingerprint,
            "tokenizer_fingerprint": run_data.tokenizer_fingerprint,
        }
        self.update_status(state="running", checkpoint_step=train_state.step)
        write_json(self.path / "config.json", self._config.model_dump())
        self._log_start(train_state, layout)
        return checkpoint

    @property
    def id(self) -> str:
        assert self._status is not None
        return str(self._status["id"])

    def update_status(self, **changes: Any) -> None:
        assert self._status is not None
        self._status |= changes
        write_json(self.path / "status.json", self._status)

    def close(self, exit_code: int) -> None:
        with suppress(OSError, UserError):
            self.lock.require_held()
            if exit_code and self._status is not None:
                self.update_status(state="failed")
        self.lock.release()

    def _drop_metrics_after(self, step: int) -> None:
        """Those steps are about to be run again. A kill may also have left half a line."""
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        # By each line's own step: a run that began from a copied checkpoint has none of the earlier lines.
        kept = [line for line in lines if _step_of(line) <= step]
        if lost := len(lines) - len(kept):
            log.info("Steps %d to %d were not saved and will be run again.", step + 1, step + lost)
            write_text(path, b"".join(kept).decode())

    def _log_start(self, train_state: TrainState, layout: Layout) -> None:
        found = versions()
        log.info("%s", ", ".join(f"{name} {version}" for name, version in found.items()))
        start = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "step": train_state.step,
            "tensor_ranks": layout.tensor,
            "data_ranks": layout.data,
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "versions": found,
            "config": self._config.model_dump(),
        }
        with (self.path / "starts.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(start) + "\n")
