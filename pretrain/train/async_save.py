"""Saves a checkpoint in the background while training continues."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from pretrain.checkpoint import store
from pretrain.checkpoint.slices import TensorSlice
from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.checkpoint.tensors import write_slices
from pretrain.common.errors import UserError, is_disk_full
from pretrain.common.provenance import checksum
from pretrain.config.plugin_files import write_copies
from pretrain.data import tokenizer
from pretrain.runs.directory import RunDirectory

log = logging.getLogger(__name__)


class AsyncSaver:
    def __init__(
        self, run: Path, directory: RunDirectory | None, carried: dict[int, dict[str, bytes]], group: dist.ProcessGroup
    ) -> None:
        """`directory` is None except on rank 0. Every checkpoint gets its phase's `carried` files."""
        self._run, self._directory, self._carried, self._group = run, directory, carried, group
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._has_failed = False

    def start(
        self, copy_state: Callable[[ExitStack], list[TensorSlice]], metadata: CheckpointMetadata, is_last: bool
    ) -> None:
        """Waits for the previous save first, so that there is never more than one copy of the state."""
        self.wait()
        until_written = ExitStack()
        self._saving = self._thread.submit(self._save, copy_state(until_written), until_written, metadata, is_last)

    def raise_if_failed(self) -> None:
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.result()
            self._saving = None

    def _save(
        self, slices: list[TensorSlice], until_written: ExitStack, metadata: CheckpointMetadata, is_last: bool
    ) -> None:
        staging = store.staging_folder(self._run, metadata.train_state.step)
        try:
            with until_written:
                self._write_patiently(slices, staging, metadata)
        except OSError as error:
            raise self._explained(error, staging) from error
        slices.clear()
        self._prune(metadata, metadata.train_state.step if is_last else None)

    def _write_patiently(self, slices: list[TensorSlice], staging: Path, metadata: CheckpointMetadata) -> None:
        """Rank 0 decides whether all try again, and otherwise ends the job once it has cleaned up."""
        if (directory := self._directory) is None:
            while not self._follow(slices, staging):
                pass
            return
        self._prune(metadata)  # the last checkpoint may have proved sound since it was saved
        try:
            directory.disk.patiently(lambda: self._lead(directory, slices, staging, metadata))
        finally:  # the others' tables may be waiting for the save to end
            dist.broadcast_object_list([True], src=0, group=self._group)
        directory.note_checkpoint(metadata.train_state.step)
        folder = store.step_folder(self._run, metadata.train_state.step)
        log.info("Saved %s", folder)
        directory.disk.check_space(folder)

    def _lead(
        self, directory: RunDirectory, slices: list[TensorSlice], staging: Path, metadata: CheckpointMetadata
    ) -> None:
        if self._has_failed:
            dist.broadcast_object_list([False], src=0, group=self._group)
        self._has_failed = True
        try:
            self._publish(directory, staging, metadata, self._write(slices, staging))
        except (CheckpointException, OSError, UserError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            if isinstance(error, UserError) and not is_disk_full(error):
                raise
            raise self._explained(cause, staging) from cause
        self._has_failed = False

    def _follow(self, slices: list[TensorSlice], staging: Path) -> bool:
        with suppress(CheckpointException):  # rank 0 has the same exception
            self._write(slices, staging)
        dist.broadcast_object_list(is_over := [False], src=0, group=self._group)
        return is_over[0]

    def _write(self, slices: list[TensorSlice], staging: Path) -> dict[str, str]:
        """Returns the checksums of all ranks' files."""
        write_slices(slices, staging, self._group)
        own = {file.name: checksum(file) for file in staging.glob(f"__{self._group.rank()}_*")}
        gathered: list[dict[str, str]] = [{}] * self._group.size()
        dist.all_gather_object(gathered, own, group=self._group)
        return {name: value for part in gathered for name, value in part.items()}

    def _publish(
        self, directory: RunDirectory, staging: Path, metadata: CheckpointMetadata, checksums: dict[str, str]
    ) -> None:
        directory.lock.require_held()
        tokenizer.write_files(self._carried[metadata.place.phase], staging)
        write_copies(staging, directory.plugins)
        store.publish(staging, self._run, metadata, checksums)

    def _prune(self, metadata: CheckpointMetadata, ends_at: int | None = None) -> None:
        # A run whose last gradients were not finite may have diverged, so no older checkpoint is deleted.
        if self._directory and not metadata.train_state.skipped_in_a_row:
            self._directory.lock.require_held()
            self._directory.prune(metadata.config.checkpoint, ends_at)

    def _explained(self, cause: BaseException, staging: Path) -> UserError:
        free = shutil.disk_usage(self._run).free
        if self._directory:
            shutil.rmtree(staging, ignore_errors=True)
        return UserError(
            f"Could not write a checkpoint to {staging.parent} ({str(cause).splitlines()[0]}). The disk had "
            f"{free / 2**20:,.0f} MiB left. Earlier checkpoints are intact. If the disk or quota is full, free some "
            "space or lower checkpoint.keep, then run the same command again."
        )
