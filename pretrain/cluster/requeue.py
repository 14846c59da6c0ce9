"""Whether a training job should run, and run again. launch/train.sbatch asks before and after each start."""

import logging
import os
from pathlib import Path

from pretrain.cluster.queue import ask
from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import read_json
from pretrain.config.load import read_config
from pretrain.runs.status import read_status

log = logging.getLogger(__name__)

# A run stands still until someone notices that it was not requeued, so this tries for longer than a command does.
RETRY_PAUSES = (1, 3, 6, 20)


def before(job: Path, max_idle_starts: int) -> int:
    """Counts here, since Slurm requeues a job whose node failed without letting its script end."""
    (job / "exit-code").unlink(missing_ok=True)
    step, idle = _progress(job)
    if idle >= max_idle_starts:
        return _give_up(idle)
    write_json(job / "progress.json", {"format_version": 1, "checkpoint_step": step, "idle_starts": idle})
    log.info(
        "This is launch %d of job %s.", int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1, os.environ["SLURM_JOB_ID"]
    )
    return 0


def after(job: Path, max_idle_starts: int) -> int:
    """Returns the job's exit code."""
    code = int((job / "exit-code").read_text()) if (job / "exit-code").exists() else 1
    if code == 0 and _status(job).get("state") in ("finished", "stopped"):
        return 0
    if code == 2:
        log.error("The job is not requeued, because the error above would happen again. Fix it, then submit again.")
        return 2
    number = os.environ["SLURM_JOB_ID"]
    try:
        state = ask("squeue", "--noheader", "--format=%T", "--job", number, pauses=RETRY_PAUSES)
        if state.split() != ["RUNNING"]:
            # scancel also sends TERM, and a cancelled job must stay so.
            log.info("Slurm is ending this job, and will decide whether to requeue it.")
            return 1
        if (idle := _progress(job)[1]) >= max_idle_starts:
            return _give_up(idle)
        log.info("Requeueing job %s.", number)
        ask("scontrol", "requeue", number, pauses=RETRY_PAUSES)
    except UserError as error:
        log.error("The job is not requeued, because %s To resume the run, submit it again.", error)
    return 1


def _status(job: Path) -> dict[str, object]:
    return read_status(read_config(job / "config.json").run_path)


def _progress(job: Path) -> tuple[object, int]:
    """The newest checkpoint's step, and how many starts in a row have ended without a new one."""
    step = _status(job).get("checkpoint_step", 0)
    earlier = read_json(job / "progress.json") if (job / "progress.json").exists() else {}
    return step, earlier["idle_starts"] + 1 if earlier.get("checkpoint_step") == step else 0


def _give_up(idle: int) -> int:
    log.error(
        "The job is not requeued, because %d launches in a row saved no new checkpoint. Fix the cause above, then "
        "submit again.",
        idle,
    )
    return 1
