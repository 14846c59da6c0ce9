"""One job at a time in a run directory.

It is a lease, since flock does not work across nodes on every NFS and Lustre mount. It needs only what both provide:
a hard link that fails if its name exists, and modification times from the file server's clock.
"""

import json
import os
import socket
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pretrain.errors import UserError

RENEW_SECONDS = 10
LEASE_SECONDS = 180


def _this_process() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        # A process ID is meaningful only within one boot and one container.
        "pid_space": Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        + str(Path("/proc/self/ns/pid").readlink()),
        "pid": os.getpid(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "slurm_restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
        "token": uuid.uuid4().hex,
    }


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


class RunLock:
    """The holder is the highest-numbered file in `lock/`. If two jobs find it dead, only one can create the next."""

    def __init__(self, run: Path) -> None:
        self._run, self._me = run, _this_process()
        folder = run / "lock"
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{self._me['token']}"
        try:
            draft.write_text(json.dumps(self._me))
            earlier = self._claims()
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
        for claim in earlier:
            claim.unlink(missing_ok=True)
        self._released = threading.Event()
        threading.Thread(target=self._renew, daemon=True).start()

    def require_held(self) -> None:
        """A job that was suspended past its lease may have been replaced."""
        if not self._held():
            raise UserError(f"Another job has taken over {self._run}. This one stops without saving.")

    def release(self) -> None:
        self._released.set()
        if self._held():
            self._claim.unlink()

    def _held(self) -> bool:
        try:
            return json.loads(self._claim.read_text()) == self._me
        except FileNotFoundError:
            return False

    def _claims(self) -> list[Path]:
        return sorted((self._run / "lock").glob("[0-9]*"), key=lambda path: int(path.name))

    def _require_dead(self, claim: Path, now: float) -> None:
        # Read first: opening a file is what makes NFS refresh its times.
        text, age = claim.read_text(), now - claim.stat().st_mtime
        if age > LEASE_SECONDS:
            return
        holder, me = json.loads(text), self._me
        requeued = me["slurm_job"] == holder["slurm_job"] and me["slurm_restarts"] > holder["slurm_restarts"]
        if requeued or (me["pid_space"] == holder["pid_space"] and not _is_running(holder["pid"])):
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
