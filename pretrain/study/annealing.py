"""A sweep's `anneal`: a size's shorter budgets branch from its longest, the trunk, where their decay begins.

Under `wsd` that gives exactly the run that would have started from nothing. So it only saves time, and a run whose
trunk cannot serve it is trained in the usual way.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.runs.status import read_status


def last_stable_step(config: RunConfig) -> int:
    """Up to this step, a longer budget gives the same rates."""
    if config.optimizer.schedule != "wsd" or config.train.branch_from or not config.checkpoint.keep:
        raise UserError("A sweep with anneal needs optimizer.schedule wsd, checkpoints, and no train.branch_from.")
    return config.total_steps - max(math.ceil(config.optimizer.decay_fraction * config.total_steps), 1)


def with_milestones(config: RunConfig, steps: Sequence[int]) -> RunConfig:
    kept = sorted({*config.checkpoint.milestones, *(step for step in steps if step > 0)})
    return config.model_copy(update={"checkpoint": config.checkpoint.model_copy(update={"milestones": kept})})


def branching_if_possible(config: RunConfig, trunk: RunConfig) -> RunConfig:
    """What the trunk's directory holds must have been made with the trunk's present settings."""
    step, run_status, status = last_stable_step(config), read_status(config.run_path), read_status(trunk.run_path)
    saved = store.checkpoints_in(trunk.run_path)
    is_to_come = max(saved, default=0) < step and status.get("state") not in ("finished", "diverged")
    has_begun = run_status.get("checkpoint_step") or run_status.get("state") == "finished"
    if not step or has_begun or not (step in saved or is_to_come):
        return config
    train = config.train.model_copy(update={"branch_from": str(store.step_folder(trunk.run_path, step))})
    return config.model_copy(update={"train": train})


def awaited_run(config: RunConfig) -> Path | None:
    """The run that has yet to save the checkpoint which this one branches from."""
    checkpoint = Path(config.train.branch_from or ".")
    return None if checkpoint.exists() or store.checkpoints_in(config.run_path) else checkpoint.parent.parent
