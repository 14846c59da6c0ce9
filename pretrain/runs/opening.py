"""Where a launch takes a run up, after every check that could refuse it. Nothing here writes."""

from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoint import store
from pretrain.checkpoint.store import CheckpointMetadata, Rewind, TrainState
from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.provenance import Origin
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData
from pretrain.runs import resume, starting_point
from pretrain.runs.branch import BranchStart, open_branch, require_same_parent
from pretrain.runs.resume import ResumeOptions
from pretrain.runs.rewinds import with_rewinds
from pretrain.runs.status import rewinds_of


class Opening(NamedTuple):
    # With the batches that the rewinds pass over.
    config: RunConfig
    rewinds: list[Rewind]
    # The run's own. Without one it starts from its parent's, or else from nothing.
    checkpoint: Path | None
    parent: BranchStart | None
    saved: CheckpointMetadata
    # Newer checkpoints, which are passed over.
    damaged: list[Path]
    # What the user has allowed this launch to change.
    changes: list[str]
    # Whether later steps are abandoned on purpose, and whether that is for a spike.
    goes_back: bool
    is_rewinding: bool
    is_copy: bool

    @property
    def step(self) -> int:
        return self.saved.train_state.step


def check_opening(
    run: Path, status: dict[str, Any], config: RunConfig, data: PhasedData, origin: Origin, options: ResumeOptions
) -> Opening:
    """`status` is the run's last, or empty."""
    from_step = None if starting_point.is_requeued(run) else options.from_step
    rewinds, is_by_hand = rewinds_of(status), from_step is not None
    if is_rewinding := bool(status.get("is_rewinding") and not is_by_hand):
        is_parents = rewinds[-1].to_step == (status.get("branch") or {}).get("step")
        from_step = 0 if is_parents else rewinds[-1].to_step
    checkpoint, damaged = starting_point.find_checkpoint(run, status, from_step)
    saved = store.read_metadata(checkpoint) if checkpoint else CheckpointMetadata(TrainState(), config, {})
    again = status.get("branch") if is_rewinding else None
    parent = open_branch(config, data, origin, again) if config.train.branch_from and not checkpoint else None
    saved = parent.metadata if parent else saved

    goes_back, changes = from_step is not None, []
    if not (checkpoint or goes_back):
        goes_back = not starting_point.is_plain_retry(config, origin, status)
    if not status or (goes_back and not is_rewinding):
        rewinds = list(saved.rewinds)
    config = with_rewinds(config, rewinds)
    if checkpoint:
        require_same_parent(config, saved)
        changes = resume.check_continuation(saved, config, origin, options.allow_changes or is_rewinding)
    if config.optimizer.rewarm_steps and not saved.branch:
        raise UserError("optimizer.rewarm_steps is for a branch, and this run is none. Set it to 0.")
    is_copy = starting_point.is_copy(run, user_path(status.get("path") or saved.config.run_dir))
    return Opening(config, rewinds, checkpoint, parent, saved, damaged, changes, goes_back, is_rewinding, is_copy)
