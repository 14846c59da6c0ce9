"""Whether a config still describes the run that it resumes."""

import dataclasses
import logging
from typing import Any, NamedTuple

from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.common.provenance import CONTEXT_CODE, MODEL_CODE, SOURCE_SUFFIX, Origin, differences, indented
from pretrain.config.effects import fixed_settings, phase_settings, recipe_settings
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.data.phases import up_to_phase
from pretrain.data.place import merged
from pretrain.model.spec.plugins import OPTIMIZER, SCHEDULE
from pretrain.runs.schedule import Schedule

log = logging.getLogger(__name__)

START_AGAIN = (
    "For a new run, add --set run_dir=ANOTHER_DIR. To start this one again and set its files aside, add --from-step 0."
)


class ResumeOptions(NamedTuple):
    allow_changes: bool = False
    from_step: int | None = None

    def arguments(self) -> list[str]:
        return (["--allow-changes"] if self.allow_changes else []) + (
            [f"--from-step={self.from_step}"] if self.from_step is not None else []
        )


def check_continuation(saved: CheckpointMetadata, config: RunConfig, origin: Origin, allow_changes: bool) -> list[str]:
    """Returns a sentence for each change that makes the result differ from a fresh run's with this config."""
    run, step = config.run_path, saved.train_state.step
    _require_same_run(saved, config, up_to_phase(origin, saved.place.phase))
    require_same_past(saved, config)
    earlier, current = recipe_of(saved.config, saved.origin), recipe_of(config, origin)
    changes = differences(earlier, current, "in the checkpoint")
    if changes and not allow_changes:
        raise UserError(
            f"{run} was trained with different settings:{indented(changes)}\nTo continue with the new ones, add "
            f"--allow-changes. {START_AGAIN}"
        )
    before, after = Schedule(saved.config, saved.train_state), Schedule(config, continued_state(saved, config))
    if after.last_step < step:
        raise UserError(
            f"{run} is at step {step}, but this config ends at step {after.last_step}. Raise train.steps or "
            f"train.tokens. {START_AGAIN}"
        )
    if after.stop_step <= step:
        if changes or (after.last_step != before.last_step and after.last_step == step):
            log.warning("No step is left to take, so the changed settings have no effect. %s", START_AGAIN)
        return []
    if changes:
        log.warning("Continuing from step %d with changed settings:%s", step, indented(changes))
    if config.by_phase[saved.place.phase].data.seq_len != saved.phase_config.data.seq_len:
        log.warning(
            "A different sequence length splits and shuffles the data differently, so some text will repeat within "
            "this epoch."
        )
    changes = differences(earlier, current, "before", "after")
    if budget_bends_schedule(saved, config):
        changes.append(f"the last step: {before.last_step} before, {after.last_step} after")
        instead = f" instead of {before.lr(step + 1):.3g}" if _has_its_schedule(saved, config) else ""
        log.warning(
            "The run now ends at step %d, not %d. The schedule is recomputed for the new length, so the next "
            "step's learning rate is %.3g%s. The result will differ from a run that had this length from the start.",
            *(after.last_step, before.last_step, after.lr(step + 1), instead),
        )
    elif after.last_step != before.last_step:
        log.info("The run now ends at step %d, not %d.", after.last_step, before.last_step)
    return [f"after step {step}, {change}" for change in changes]


def require_same_past(saved: CheckpointMetadata, config: RunConfig) -> None:
    """Phases and skipped batches may be edited freely, as long as the steps so far stay as they were."""
    state, phase = saved.train_state, saved.place.phase
    before_last_step, last_batch = (
        state.tokens - saved.phase_config.tokens_per_step,
        state.step + saved.place.skipped_batches,
    )

    def past(run: RunConfig) -> dict[str, Any]:
        phases = phase_settings(run)[: max(phase, run.pace.phase_after(before_last_step)) - 1]
        return {"data.phases": phases, "data.skip_batches": merged(run.data.skip_batches, last_batch)}

    if lines := differences(past(saved.config), past(config), "so far", "by this config"):
        raise UserError(
            f"{config.run_path} is at step {state.step}, after {state.tokens:,} tokens and {last_batch} batches, and "
            f"this config changes what it has trained on:{indented(lines)}\nChange only what comes later, or go back "
            "to a checkpoint from before the change with --from-step."
        )


def changeable_code(origin: Origin) -> dict[str, Any]:
    """The entries about plugins that --allow-changes covers. The model itself must go on computing the same."""
    is_recipe = (f"{SCHEDULE} ", f"{OPTIMIZER} ")
    return {key: value for key, value in origin.items() if key.endswith(SOURCE_SUFFIX) or key.startswith(is_recipe)}


def recipe_of(config: RunConfig, origin: Origin) -> dict[str, Any]:
    return recipe_settings(config) | changeable_code(origin)


def budget_bends_schedule(saved: CheckpointMetadata, config: RunConfig) -> bool:
    """Whether the steps so far would have had other learning rates under this config's budget."""
    budget = config.train.model_dump(include={"tokens", "steps"})
    rebudgeted = saved.config.model_copy(update={"train": saved.config.train.model_copy(update=budget)})
    before, after = (Schedule(variant, saved.train_state) for variant in (saved.config, rebudgeted))
    if not _has_its_schedule(saved, config):
        return before.last_step != after.last_step
    # A built-in schedule that is the same at one step was the same before it.
    step = saved.train_state.step
    steps = range(1, step + 1) if SCHEDULE in saved.config.plugin_parts else [step]
    return saved.config.train != rebudgeted.train and any(before.lr(done) != after.lr(done) for done in steps)


def _has_its_schedule(saved: CheckpointMetadata, config: RunConfig) -> bool:
    """A plugin's schedule is loaded only if the config still uses it."""
    return saved.config.plugin_parts.get(SCHEDULE) in (None, config.optimizer.schedule)


def continued_state(saved: CheckpointMetadata, config: RunConfig) -> TrainState:
    """A warm-up that is given anew counts in steps of the new batch."""
    if config.optimizer.warmup_steps == saved.config.optimizer.warmup_steps:
        return saved.train_state
    return dataclasses.replace(saved.train_state, schedule_tokens_per_step=config.tokens_per_step)


def with_saved_table_update(config: RunConfig, saved: RunConfig) -> RunConfig:
    """Under `auto`, a run that was set to the dense update keeps it. That includes all from format version 1."""
    is_open = config.parallel.table_update == "auto" and config.parallel.table_weights != "host"
    keeps_dense = is_open and saved.parallel.table_update == "dense"
    return with_overrides(config, ["parallel.table_update=dense"]) if keeps_dense else config


def _require_same_run(saved: CheckpointMetadata, config: RunConfig, origin: Origin) -> None:
    # The same tokens need no same tokenizer files, and a run that has begun no longer needs train.init_from.
    ignored = {"tokenizer", *changeable_code(origin)}
    current = {key: value for key, value in origin.items() if key not in ignored and value is not None}
    if settings := differences(fixed_settings(saved.config), fixed_settings(config), "in the checkpoint"):
        for key in (MODEL_CODE, CONTEXT_CODE):  # they differ with the model
            current.pop(key, None)
    if lines := settings + differences(saved.origin, current, "in the checkpoint"):
        lines += differences(saved.origin, changeable_code(origin), "in the checkpoint")
        raise UserError(f"{config.run_path} holds a different run:{indented(lines)}\n{START_AGAIN}")
