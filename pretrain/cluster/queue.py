"""Asks Slurm about jobs. A question that fails is an error, and never an empty answer."""

import functools
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pretrain.common.errors import UserError

# Seconds before each further try. A busy controller often answers the next time.
RETRY_PAUSES = (1, 3)
JOB_ID, JOB_FOLDER = "job-id", "job-folder"
# Patterns of the jobs' directories.
TRAINING_JOBS, ALL_JOBS = "*-train-*", "*"


def ask(*command: str, pauses: tuple[float, ...] = RETRY_PAUSES) -> str:
    for pause in (*pauses, None):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 0:
            return done.stdout
        time.sleep(pause or 0)
    reason = " ".join(done.stderr.split()) or f"exit code {done.returncode}"
    raise UserError(f"{command[0]} failed{f' {len(pauses) + 1} times' * bool(pauses)}: {reason}.")


class Queue:
    """The user's jobs, as they are when first needed."""

    def jobs_of(self, parent: Path) -> list[str]:
        """Those that were submitted for this directory, and not for one that it was copied from."""
        numbers = {file.read_text() for file in _id_files(parent, ALL_JOBS)}
        return sorted(numbers & self._numbers, key=int) if numbers else []

    @functools.cached_property
    def _numbers(self) -> set[str]:
        if not (shutil.which("squeue") or shutil.which("sbatch")):  # a dry run away from the cluster
            return set()
        try:
            return set(ask("squeue", "--me", "--noheader", "--format=%F").split())
        except UserError as error:
            raise UserError(
                f"{error} Nothing was submitted, since jobs may be queued already. Try again later."
            ) from None


class QueuedJob(NamedTuple):
    number: str
    is_pending: bool
    folder: Path


def has_training_jobs(run: Path) -> bool:
    """Also ones that have ended."""
    return bool(_id_files(run, TRAINING_JOBS))


def queued_jobs(
    runs: Sequence[Path], kind: str, pauses: tuple[float, ...] = RETRY_PAUSES
) -> dict[Path, list[QueuedJob]]:
    """Those that are pending or running, whoever submitted them. It asks Slurm once."""
    files = {run: _id_files(run, kind) for run in runs}
    owners = {str(file.stat().st_uid) for of_run in files.values() for file in of_run}
    if not (owners and shutil.which("squeue")):
        return {}
    lines = ask("squeue", f"--user={','.join(sorted(owners))}", "--noheader", "--format=%F %T", pauses=pauses)
    states = dict(line.split() for line in lines.splitlines() if not line.endswith("COMPLETING"))
    return {
        run: [
            QueuedJob(number, states[number] != "RUNNING", file.parent)
            for file in of_run
            if (number := file.read_text()) in states
        ]
        for run, of_run in files.items()
    }


def _id_files(parent: Path, jobs: str) -> list[Path]:
    return sorted(file for file in (parent / "slurm").glob(f"{jobs}/{JOB_ID}") if not _is_copy(file.parent))


def _is_copy(job: Path) -> bool:
    original = Path((job / JOB_FOLDER).read_text()) if (job / JOB_FOLDER).is_file() else job
    return original.is_dir() and not original.samefile(job)
