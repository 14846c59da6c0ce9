"""A branch that is submitted before its parent has saved the checkpoint waits for the parent's job."""

import logging
import re

from pretrain.checkpoint import store
from pretrain.checkpoint.store import TrainState
from pretrain.cluster.queue import TRAINING_JOBS, queued_jobs
from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.config.load import read_config
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData
from pretrain.runs.branch import require_same_kind, require_steps_left
from pretrain.runs.schedule import Schedule

log = logging.getLogger(__name__)


def parent_dependency(config: RunConfig, data: PhasedData) -> str | None:
    """For sbatch. None if the checkpoint is there, or no job is on its way to it."""
    path = user_path(config.train.branch_from or "")
    named = re.fullmatch(r"step-([0-9]{8})", path.name) if path.parent.name == "checkpoints" else None
    run = path.parent.parent if named else path
    newest = next(iter(store.checkpoints_in(run).items()), None)
    if (newest and (not named or newest[0] >= int(named[1]))) or not (
        jobs := queued_jobs([run], TRAINING_JOBS).get(run)
    ):
        return None
    parent = read_config(jobs[-1].folder / "config.json")
    schedule = Schedule(parent, store.read_metadata(newest[1]).train_state if newest else TrainState())
    step = int(named[1]) if named else schedule.stop_step
    is_kept = step == schedule.stop_step or (step < schedule.stop_step and parent.checkpoint.is_milestone(step))
    if not (is_kept and parent.checkpoint.keep):
        raise UserError(
            f"Job {jobs[-1].number} will not keep a checkpoint of step {step} in {run}. Branch from one of its "
            f"checkpoint.milestones, or from its last step, {schedule.stop_step}."
        )
    require_same_kind(config, data, parent, PhasedData(parent).origin, path)
    require_steps_left(config, TrainState(step, schedule.tokens(step)), path)
    log.info("%s has not reached step %d, so this branch waits for job %s to end.", run, step, jobs[-1].number)
    # A milestone outlasts a later failure of its run.
    return f"{'afterany' if named else 'afterok'}:{jobs[-1].number}"
