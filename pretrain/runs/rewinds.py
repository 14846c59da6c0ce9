"""`train.on_spike`: when a spike calls for action, and where a rewind goes."""

from collections.abc import Sequence
from typing import NamedTuple

from pretrain.checkpoint.store import Rewind, TrainState
from pretrain.config.schema import RunConfig
from pretrain.data.place import next_batch, previous_batch
from pretrain.runs.spikes import LASTING_STEPS, SpikeFinder


class Trouble(NamedTuple):
    first_step: int
    last_sound_step: int
    # The step that has just ended, and its batch.
    step: int
    batch: int
    symptom: str


def trouble_of(config: RunConfig, finder: SpikeFinder, state: TrainState, batch: int, is_last: bool) -> Trouble | None:
    """Every rank has the same losses, and so comes to the same answer."""
    spike, streak = finder.ongoing, state.skipped_in_a_row
    if streak >= config.train.max_skipped_steps:
        first = spike.step if spike else state.step - streak + 1
        symptom = f"{streak} steps in a row had a gradient that is not finite"
        return Trouble(first, min(finder.last_sound_step, max(first - 2, 0)), state.step, batch, symptom)
    patience = LASTING_STEPS if is_last else config.train.spike_steps
    if spike and config.train.on_spike != "continue" and finder.steps_in_spike >= patience:
        symptom = f"the loss rose from {spike.before:.3f} to {spike.peak:.3f}, and was still up at step {state.step:,}"
        return Trouble(spike.step, spike.last_sound_step, state.step, batch, symptom)
    return None


def attempt_at(trouble: Trouble, earlier: Sequence[Rewind], config: RunConfig) -> int:
    """It is the same place unless the run has got well past the last rewind's."""
    is_same_place = earlier and trouble.first_step <= earlier[-1].noticed_at + config.train.rewind_batches
    return earlier[-1].attempt + 1 if is_same_place else 1


def plan_rewind(trouble: Trouble, to_step: int, attempt: int, config: RunConfig) -> Rewind:
    """The batches lie on both sides of the spike's first, but none before the checkpoint."""
    skipped, reach = config.data.skip_batches, config.train.rewind_batches * 2 ** (attempt - 1)
    first_step = max(trouble.first_step - reach, to_step + 1)
    first = last = trouble.batch
    for _ in range(trouble.step - first_step):
        first = previous_batch(first, skipped)
    for _ in range(trouble.first_step + reach - trouble.step):
        last = next_batch(last, skipped)
    return Rewind(
        spike_step=trouble.first_step, noticed_at=trouble.step, to_step=to_step, batches=[first, last], attempt=attempt
    )


def with_rewinds(config: RunConfig, rewinds: Sequence[Rewind]) -> RunConfig:
    """The config with which a fresh run gives the same result, and meets none of those spikes."""
    own = config.data.skip_batches
    return _skipping(config, [*own, *(rewind.batches for rewind in rewinds if rewind.batches not in own)])


def without_rewinds(config: RunConfig, rewinds: Sequence[Rewind]) -> RunConfig:
    """As the run was asked for."""
    passed = [rewind.batches for rewind in rewinds]
    return _skipping(config, [batches for batches in config.data.skip_batches if batches not in passed])


def _skipping(config: RunConfig, batches: list[list[int]]) -> RunConfig:
    return config.model_copy(update={"data": config.data.model_copy(update={"skip_batches": batches})})
