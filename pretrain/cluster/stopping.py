"""`pretrain stop`: ends a run's job after a last save, and keeps Slurm from starting it again."""

import logging
import time
from pathlib import Path

from pretrain.cluster.queue import ALL_JOBS, ask, has_training_jobs, queued_jobs
from pretrain.common.errors import UserError
from pretrain.config.stored import is_run
from pretrain.runs.lock import is_locked, request_stop, request_stop_of_launches
from pretrain.runs.status import read_status, state_phrase

log = logging.getLogger(__name__)

POLL_SECONDS, LAUNCH_SECONDS = 0.2, 2


def stop_run(run: Path) -> str:
    """Waits until the job has ended. Returns what became of the run."""
    if not (is_run(run) or has_training_jobs(run)):
        raise UserError(f"{run} is not a run directory. `pretrain status {run}` lists any runs inside it.")
    was_running = request_stop(run) or (is_run(run) and _stop_launch(run))
    # A second job, or a sweep's evaluation, would start as soon as the first has ended.
    cancelled = _cancel_jobs(run, only_pending=was_running)
    if was_running:
        log.info("Waiting for %s to finish its step and save.", run)
        while is_locked(run):
            time.sleep(POLL_SECONDS)
            request_stop(run)  # of a requeued launch too
    status = read_status(run)
    if was_running and status.get("state") not in ("stopped", "finished"):  # its job may be requeued
        cancelled += _cancel_jobs(run, only_pending=False)
    jobs = f"Cancelled Slurm job {', '.join(cancelled)}. " if cancelled else ""
    if not was_running:
        return f"{jobs}{run} was not training. A launch that is still starting will stop after one step."
    saved = (
        f"Its last checkpoint is at step {step}." if (step := status.get("checkpoint_step")) else "It saved nothing."
    )
    return f"{jobs}{run} {state_phrase(status)}. {saved}"


def _stop_launch(run: Path) -> bool:
    """Whether one soon takes the lock. The wait also makes any later launch clearly later than the request."""
    request_stop_of_launches(run)
    deadline = time.monotonic() + LAUNCH_SECONDS
    while not is_locked(run) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return request_stop(run)


def _cancel_jobs(run: Path, only_pending: bool) -> list[str]:
    jobs = queued_jobs([run], ALL_JOBS).get(run, [])
    if numbers := [job.number for job in jobs if job.is_pending or not only_pending]:
        ask("scancel", *numbers)
    return numbers
