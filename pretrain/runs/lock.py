"""One job at a time in a run directory.

It is a lease, since flock does not work across nodes on every NFS and Lustre mount. It needs only what both provide:
a hard link that fails if its name exists, and modification times from the file server's clock.
"""

import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import psutil
from pydantic import Field

from pretrain.common.errors import UserError
from pretrain.common.files import writing
from pretrain.common.json_files import Stored, check_shape, read_json
from pretrain.common.provenance import digest
from pretrain.runtime.ancestry import seconds_since_launch

log = logging.getLogger(__name__)

RENEW_SECONDS = 10
STOP_POLL_SECONDS = 1
LEASE_SECONDS = 180
EARLY_STOP = "stop-launches"


class _Holder(Stored):
    host: str
    pid_space: str
    pid: Annotated[int, Field(ge=0, lt=2**31)]
    slurm_job: str | None
    slurm_restarts: int


def _this_process(folder: Path) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        # A process ID is meaningful only within one boot and one container.
        "pid_space": Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        + str(Path("/proc/self/ns/pid").readlink()),
        "pid": os.getpid(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "slurm_restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
        "folder": str(folder.resolve()),
        "inode": folder.stat().st_ino,
        "token": uuid.uuid4().hex,
    }


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _claims(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("*") if re.fullmatch("[0-9]+", path.name)), key=lambda p: int(p.name))


def _holder(claim: Path) -> dict[str, Any] | None:
    try:
        check_shape(holder := read_json(claim), _Holder, claim)
    except (UserError, FileNotFoundError):
        return None
    return holder


def _is_alive(holder: dict[str, Any], age: float, me: dict[str, Any]) -> bool:
    # Nodes may mount a directory at different paths, and some file systems renumber inodes. A copy differs in both.
    was_copied = all(holder.get(key, me[key]) != me[key] for key in ("folder", "inode"))
    has_exited = me["pid_space"] == holder["pid_space"] and not _is_running(holder["pid"])
    return not (age > LEASE_SECONDS or was_copied or has_exited)


def _live_holder(run: Path) -> dict[str, Any] | None:
    """It writes nothing, so it goes by this machine's clock."""
    with suppress(FileNotFoundError):
        for claim in _claims(run / "lock")[-1:]:
            holder = _holder(claim)
            if holder and _is_alive(holder, time.time() - claim.stat().st_mtime, _this_process(claim.parent)):
                return holder
    return None


def is_locked(run: Path) -> bool:
    return _live_holder(run) is not None


def request_stop(run: Path) -> bool:
    """False if no job holds the run. The request names the holder, so it cannot stop a later launch."""
    if holder := _live_holder(run):
        with writing(run / "lock"):
            (run / "lock" / _stop_request(holder)).touch()
    return holder is not None


def request_stop_of_launches(run: Path) -> None:
    """For those that have begun by now, and have yet to take the lock."""
    with writing(run / "lock"):
        (run / "lock").mkdir(exist_ok=True)
        (run / "lock" / EARLY_STOP).touch()


def _stop_request(holder: dict[str, Any]) -> str:
    return f"stop-{digest(holder)[:16]}"


class RunLock:
    """The holder is the highest-numbered file in `lock/`. If two jobs find it dead, only one can create the next."""

    def __init__(self, run: Path) -> None:
        folder = run / "lock"
        folder.mkdir(parents=True, exist_ok=True)
        self._run, self._me = run, _this_process(folder)
        draft = folder / f".{self._me['token']}"
        try:
            with writing(folder):
                draft.write_text(json.dumps(self._me))
            earlier = _claims(folder)
            self._was_asked_to_stop = False
            with suppress(FileNotFoundError):
                age = draft.stat().st_mtime - (folder / EARLY_STOP).stat().st_mtime
                self._was_asked_to_stop = age < seconds_since_launch()
            if earlier:
                with suppress(FileNotFoundError):
                    self._require_dead(earlier[-1], now=draft.stat().st_mtime)
            self._claim = folder / str(int(earlier[-1].name) + 1 if earlier else 1)
            # NFS can report a failure for a link that it made, so the link count decides.
            with suppress(FileExistsError):
                self._claim.hardlink_to(draft)
            if draft.stat().st_nlink != 2:
                raise UserError(f"Another job has just started in {run}. Choose another run_dir, or let it finish.")
        finally:
            draft.unlink(missing_ok=True)
        for claim in (*earlier, *set(folder.glob("stop-*")) - {folder / _stop_request(self._me)}):
            claim.unlink(missing_ok=True)
        self._released = threading.Event()
        threading.Thread(target=self._renew, daemon=True).start()

    def require_held(self) -> None:
        """A job that was suspended past its lease may have been replaced."""
        if not self._held():
            raise UserError(f"{self._run} has been moved, or taken over by another job. This job stops without saving.")

    def on_stop_request(self, react: Callable[[], None]) -> None:
        if self._was_asked_to_stop:
            react()

        def watch() -> None:
            while not self._released.wait(STOP_POLL_SECONDS):
                # NFS remembers for a minute that a name does not exist, but lists a directory afresh.
                with suppress(OSError):
                    if _stop_request(self._me) in (path.name for path in self._claim.parent.iterdir()):
                        react()

        threading.Thread(target=watch, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        if self._held():
            self._claim.unlink()

    def _held(self) -> bool:
        return _holder(self._claim) == self._me

    def _require_dead(self, claim: Path, now: float) -> None:
        # Read first: opening a file is what makes NFS refresh its times.
        holder, me, age = _holder(claim), self._me, now - claim.stat().st_mtime
        if holder is None:
            log.warning("The lock %s is damaged, so it is taken over.", claim)
            return
        requeued = me["slurm_job"] == holder["slurm_job"] and me["slurm_restarts"] > holder["slurm_restarts"]
        if requeued or not _is_alive(holder, age, me):
            return
        job = f", Slurm job {holder['slurm_job']}" if holder["slurm_job"] else ""
        raise UserError(
            f"{self._run} is in use by process {holder['pid']} on {holder['host']}{job}. Choose another run_dir or "
            f"stop that job. If its node is down, the lock expires in {LEASE_SECONDS - age:.0f} seconds."
        )

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):
                os.utime(self._claim)
