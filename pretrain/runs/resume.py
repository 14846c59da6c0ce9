"""Whether a config still describes the run that it resumes."""

import json
import logging
from typing import Any

from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.runs.schedule import Schedule

log = logging.getLogger(__name__)


def _identity(config: RunConfig, data_fingerprint: str) -> dict[str, Any]:
    """The settings that can never change within a run."""
    model = {f"model.{key}": value for key, value in vars(config.model.architecture).items()}
    # Neither optimizer can continue from the other's state.
    return {
        "seed": config.seed,
        **model,
        "optimizer.name": config.optimizer.name,
        "data fingerprint": data_fingerprint[:16],
    }


def _recipe(config: RunConfig) -> dict[str, Any]:
    """The settings that can change with --allow-changes."""
    return {f"optimizer.{key}": value for key, value in config.optimizer.model_dump().items()} | {
        "train.global_batch_size": config.train.global_batch_size,
        "train.precision": config.train.precision,
        "data.seq_len": config.data.seq_len,
        "data.mask_documents": config.data.mask_documents,
    }


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> str:
    changed = [key for key in now if saved[key] != now[key]]
    return "".join(
        f"\n  {key}: {json.dumps(saved[key])} in the checkpoint, {json.dumps(now[key])} now" for key in changed
    )


def check_continuation(
    saved: CheckpointMetadata, config: RunConfig, data_fingerprint: str, allow_changes: bool
) -> None:
    run, train_state = config.run_path, saved.train_state
    if changes := _differences(_identity(saved.config, saved.data_fingerprint), _identity(config, data_fingerprint)):
        raise UserError(f"{run} holds a different run:{changes}\nFor a new run, add --set run_dir=ANOTHER_DIR.")
    if changes := _differences(_recipe(saved.config), _recipe(config)):
        if not allow_changes:
            raise UserError(
                f"{run} was trained with different settings:{changes}\nAdd --allow-changes to continue with the new "
                "ones, or --set run_dir=ANOTHER_DIR for a new run."
            )
        log.warning("Continuing from step %d with changed settings:%s", train_state.step, changes)
    if config.data.seq_len != saved.config.data.seq_len:
        log.warning(
            "A different sequence length splits and shuffles the data differently, so some text will repeat within "
            "this epoch."
        )

    before, after = Schedule(saved.config, train_state), Schedule(config, train_state)
    if after.last_step < train_state.step:
        raise UserError(
            f"{run} is at step {train_state.step}, but this config ends at step {after.last_step}. Raise train.steps "
            "or train.tokens, or add --set run_dir=ANOTHER_DIR for a new run."
        )
    if after.last_step != before.last_step and after.lr(train_state.step) == before.lr(train_state.step):
        log.info("The run now ends at step %d, not %d.", after.last_step, before.last_step)
    elif after.last_step != before.last_step:
        log.warning(
            "The run now ends at step %d, not %d. The schedule is recomputed for the new length, so the next "
            "step's learning rate is %.3g instead of %.3g. The result will differ from a run that had this length from "
            "the start.",
            *(after.last_step, before.last_step, after.lr(train_state.step + 1), before.lr(train_state.step + 1)),
        )


def with_saved_table_update(config: RunConfig, saved: RunConfig) -> RunConfig:
    """Under `auto`, a run that was set to the dense update keeps it. That includes all from format version 1."""
    keeps_dense = config.parallel.table_update == "auto" and saved.parallel.table_update == "dense"
    return with_overrides(config, ["parallel.table_update=dense"]) if keeps_dense else config
