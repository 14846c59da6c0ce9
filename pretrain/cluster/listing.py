"""The runs under some directories, and how each is doing."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pretrain.cluster.queue import TRAINING_JOBS, QueuedJob, has_training_jobs, queued_jobs
from pretrain.common.errors import UserError
from pretrain.config.stored import is_run
from pretrain.runs.events import read_events
from pretrain.runs.records import last_record
from pretrain.runs.status import read_status

log = logging.getLogger(__name__)

MAX_DEPTH = 3
# status.json tells apart more ways to end, because requeueing depends on them.
STATES_WITH_CAUSE = {"interrupted": ("stopped", "by a signal"), "failed": ("dead", "after an error")}


def list_runs(folders: Sequence[Path]) -> list[dict[str, Any]]:
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not (found := list(_runs_under(folder, MAX_DEPTH))):
            raise UserError(f"There is no run in {folder}.")
        # A link to a run that is listed anyway gives way to the run itself.
        for run in sorted(found, key=Path.is_symlink):
            runs.setdefault(run.resolve(), run)
    try:
        jobs = queued_jobs(list(runs.values()), TRAINING_JOBS, pauses=())
    except UserError as error:
        log.warning("%s Queued runs are not shown as such.", error)
        jobs = {}
    return [_summary(run, jobs.get(run, [])) for run in runs.values()]


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder) or has_training_jobs(folder):
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.glob("[!.]*")):
            yield from _runs_under(child, depth - 1) if child.is_dir() else ()


def _summary(run: Path, jobs: Sequence[QueuedJob]) -> dict[str, Any]:
    status, last = read_status(run), last_record(run)
    state, cause = _state(run, status, jobs)
    is_running = state == "running"
    return {
        "run": str(run),
        "state": state,
        "cause": cause,
        "step": last.get("step", status.get("checkpoint_step", 0)),
        "last_step": status.get("last_step"),
        "loss": last.get("loss"),
        "tokens_per_second": last.get("tokens_per_second"),
        "seconds_left": last.get("seconds_left") if is_running else None,
        "slurm_job": status.get("slurm_job") if is_running or not jobs else jobs[0].number,
        "checkpoint_step": status.get("checkpoint_step"),
        "diverged_at": status.get("diverged_at"),
        "spikes": status.get("spikes", []),
        "rewinds": status.get("rewinds", []),
        "slow_ranks": status.get("slow_ranks", []) if is_running else [],
        "last_event": next(reversed(read_events(run)), None),
    }


def _state(run: Path, status: dict[str, Any], jobs: Sequence[QueuedJob]) -> tuple[str, str | None]:
    state = status.get("state")
    # The job that ended the run may still be in the queue for a moment.
    ended_by = status.get("slurm_job") if state in ("finished", "stopped", "diverged") else None
    coming = [job for job in jobs if job.is_pending or job.number != ended_by]
    if state != "running" and coming:
        return ("queued", None) if all(job.is_pending for job in coming) else ("running", "starting")
    if state is None:
        return ("unknown", None) if is_run(run) else ("dead", "before it started")
    if state == "diverged" and status.get("diverged_at"):
        return state, f"at step {status['diverged_at']}"
    return STATES_WITH_CAUSE.get(state, (state, None))
