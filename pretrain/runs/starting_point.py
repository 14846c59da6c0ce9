"""The checkpoint that a launch starts from, and whether the run directory allows that. Nothing here writes."""

import logging
import os
from pathlib import Path
from typing import Any

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.provenance import Origin, indented
from pretrain.config.schema import RunConfig
from pretrain.config.stored import starts_of
from pretrain.runs.identity import identity_differences, identity_of
from pretrain.runs.resume import START_AGAIN
from pretrain.runs.status import requested_config

log = logging.getLogger(__name__)


def is_requeued(run: Path) -> bool:
    """Whether this Slurm job has started in the run before. It must not go back to --from-step a second time."""
    restarts, job = int(os.environ.get("SLURM_RESTART_COUNT", 0)), os.environ.get("SLURM_JOB_ID")
    return restarts > 0 and any(start.get("slurm_job") == job for start in starts_of(run))


def chosen_checkpoint(run: Path, step: int) -> Path | None:
    """It is not checked for damage. None is the start."""
    found = store.checkpoints_in(run)
    if step and step not in found:
        steps = ", ".join(map(str, [0, *reversed(found)]))
        raise UserError(f"{run} has no checkpoint at step {step}. Give --from-step one of these: {steps}")
    return found.get(step) if step else None


def find_checkpoint(run: Path, status: dict[str, Any], from_step: int | None) -> tuple[Path | None, list[Path]]:
    """Also returns the damaged checkpoints that are passed over."""
    if from_step is not None:
        checkpoint = chosen_checkpoint(run, from_step)
        if checkpoint and (problem := store.damage(checkpoint)):
            raise UserError(f"The checkpoint {checkpoint} is damaged: {problem}. Give --from-step another step.")
        return checkpoint, []
    checkpoint, damaged = store.newest_usable(run)
    if checkpoint is None and (damaged or status.get("checkpoint_step")):
        raise UserError(
            f"{run} has been trained but has no usable checkpoint. Restore one to its checkpoints directory. "
            f"{START_AGAIN}"
        )
    return checkpoint, damaged


def is_plain_retry(config: RunConfig, origin: Origin, status: dict[str, Any]) -> bool:
    """For a run without a checkpoint: whether this launch would only write the same metrics again."""
    before, has_ended = requested_config(config.run_path), status.get("state") in ("finished", "stopped", "interrupted")
    if before is None:
        return False
    lines = identity_differences(identity_of(before, status.get("made_from", {})), identity_of(config, origin))
    if lines and has_ended:
        raise UserError(f"{config.run_path} holds the metrics of a different run:{indented(lines)}\n{START_AGAIN}")
    return bool(status) and not (lines or has_ended)


def is_copy(run: Path, original: Path) -> bool:
    if not original.is_dir() or original.samefile(run):
        return False
    folder, other = run / "checkpoints", original / "checkpoints"
    if folder.is_symlink() and folder.is_dir() and other.is_dir() and folder.samefile(other):
        raise UserError(
            f"{run} is a copy of {original}, and its checkpoints directory links to the same place, so it would delete "
            "the original's. Replace the link with a copy, as `cp -rL` makes."
        )
    return True
