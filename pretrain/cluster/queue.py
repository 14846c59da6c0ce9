"""Asks Slurm about jobs. A question that fails is an error, and never an empty answer."""

import functools
import shutil
import subprocess
import time
from pathlib import Path

from pretrain.errors import UserError

# Seconds before each further try. A busy controller often answers the next time.
RETRY_PAUSES = (1, 3)
JOB_ID, JOB_FOLDER = "job-id", "job-folder"


def ask(*command: str, pauses: tuple[float, ...] = RETRY_PAUSES) -> str:
    for pause in (*pauses, None):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 0:
            return done.stdout
        time.sleep(pause or 0)
    reason = " ".join(done.stderr.split()) or f"exit code {done.returncode}"
    raise UserError(f"{command[0]} failed {len(pauses) + 1} times: {reason}.")


class Queue:
    """The user's jobs, as they are when first needed."""

    def jobs_of(self, parent: Path) -> list[str]:
        """Those that were submitted for this directory, and not for one that it was copied from."""
        numbers = {file.read_text() for file in (parent / "slurm").glob(f"*/{JOB_ID}") if not _is_copy(file.parent)}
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


def _is_copy(job: Path) -> bool:
    original = Path((job / JOB_FOLDER).read_text()) if (job / JOB_FOLDER).is_file() else job
    return original.is_dir() and not original.samefile(job)
