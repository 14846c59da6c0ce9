"""Saves a checkpoint in the background while training continues."""

import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from pretrain.checkpoint import store
from pretrain.checkpoint.slices import TensorSlice
from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.checkpoint.tensors import write_slices
from pretrain.common.errors import UserError, is_disk_full
from pretrain.common.files import writing
from pretrain.common.provenance import checksum
from pretrain.config.plugin_files import write_copies
from pretrain.data import tokenizer
from pretrain.runs.directory import RunDirectory
from pretrain.train.job import Job

log = logging.getLogger(__name__)


class AsyncSaver:
    def __init__(self, job: Job, carried: dict[int, dict[str, bytes]], group: dist.ProcessGroup) -> None:
        """Every checkpoint gets its phase's `carried` files."""
        self._run, self._directory, self._watchdog = job.config.run_path, job.directory, job.watchdog
        self._carried, self._group = carried, group
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def start(
        self, copy_state: Callable[[ExitStack], list[TensorSlice]], metadata: CheckpointMetadata, is_last: bool
    ) -> None:
        """Waits for the previous save first, so that there is never more than one copy of the state."""
        self.wait()
        slices = copy_state(until_written := ExitStack())
        # A failure ends the job at once, since the steps may be waiting for this save.
        self._saving = self._thread.submit(
            self._watchdog.guard, lambda: self._save(slices, until_written, metadata, is_last)
        )

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.result()
            self._saving = None

    def _save(
        self, slices: list[TensorSlice], until_written: ExitStack, metadata: CheckpointMetadata, is_last: bool
    ) -> None:
        staging = store.staging_folder(self._run, step := metadata.train_state.step)
        self._prune(metadata)  # the last checkpoint may have proved sound since it was saved
        self._write_patiently(slices, staging)
        until_written.close()
        slices.clear()
        with self._explaining(staging):
            own = {file.name: checksum(file) for file in staging.glob(f"__{self._group.rank()}_*")}
        gathered: list[dict[str, str]] = [{}] * self._group.size()
        dist.all_gather_object(gathered, own, group=self._group)
        if directory := self._directory:
            checksums = {name: value for part in gathered for name, value in part.items()}
            with self._explaining(staging):
                folder = directory.disk.patiently(lambda: self._publish(directory, staging, metadata, checksums))
            directory.note_checkpoint(step)
            log.info("Saved %s", folder)
            self._prune(metadata, step if is_last else None)
            directory.disk.check_space(folder)

    def _write_patiently(self, slices: list[TensorSlice], staging: Path) -> None:
        """All ranks get the same error. The others then wait for rank 0, which tries again or ends the job."""
        if self._directory is None:
            while True:
                dist.barrier(self._group)
                with suppress(CheckpointException):
                    return write_slices(slices, staging, self._group)

        def write() -> None:
            dist.barrier(self._group)
            with self._explaining(staging):
                write_slices(slices, staging, self._group)

        return self._directory.disk.patiently(write)

    def _publish(
        self, directory: RunDirectory, staging: Path, metadata: CheckpointMetadata, checksums: dict[str, str]
    ) -> Path:
        directory.lock.require_held()
        with writing(staging):
            tokenizer.write_files(self._carried[metadata.place.phase], staging)
            write_copies(staging, directory.plugins)
            return store.publish(staging, self._run, metadata, checksums)

    def _prune(self, metadata: CheckpointMetadata, ends_at: int | None = None) -> None:
        # A run whose last gradients were not finite may have diverged, so no older checkpoint is deleted.
        if self._directory and not metadata.train_state.skipped_in_a_row:
            self._directory.lock.require_held()
            self._directory.prune(metadata.config.checkpoint, ends_at)

    @contextmanager
    def _explaining(self, staging: Path) -> Iterator[None]:
        """It also frees what the failed save has taken."""
        try:
            yield
        except (CheckpointException, OSError, UserError) as error:
            if isinstance(error, UserError) and not is_disk_full(error):
                raise
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            free = shutil.disk_usage(self._run).free
            if self._directory:
                shutil.rmtree(staging, ignore_errors=True)
            raise UserError(
                f"Could not write a checkpoint to {staging.parent} ({str(cause).splitlines()[0]}). The disk had "
                f"{free / 2**20:,.0f} MiB left. Earlier checkpoints are intact. If the disk or quota is full, free "
                "some space or lower checkpoint.keep, then run the same command again."
            ) from cause
