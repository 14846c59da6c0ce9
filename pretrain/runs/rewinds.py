"""`train.on_spike`: when a spike calls for action, and where a rewind goes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pretrain.checkpoint.store import Rewind, TrainState
from pretrain.config.schema import RunConfig
from pretrain.data.place import next_batch, previous_batch
from pretrain.runs.spikes import LASTING_STEPS, NOISE_STEPS, SpikeFinder

# A further try goes back by one more checkpoint, if that costs at most so many steps or checkpoint.every_steps.
FURTHER_STEPS = 1000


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
    patience = LASTING_STEPS if is_last else config.train.spike_steps
    if streak >= config.train.max_skipped_steps:
        symptom = f"{streak} steps in a row had a gradient that is not finite"
    elif spike and config.train.on_spike != "continue" and finder.steps_in_spike >= patience:
        symptom = f"the loss rose from {spike.before:.3f} to {spike.peak:.3f}, and was still up at step {state.step:,}"
    else:
        return None
    jumped_at = finder.jumped_at if spike else state.step - streak + 1
    first = spike.step if spike else state.step - streak + 1
    last_sound = min(finder.last_sound_step, max(first - 2, 0))
    if jumped_at and jumped_at - last_sound > max(config.train.rewind_batches, NOISE_STEPS):
        # The loss has lain a little above its lowest for long, which is not worth all the steps since.
        first, last_sound = jumped_at, jumped_at - 2
    return Trouble(first, last_sound, state.step, batch, symptom)


def attempt_at(trouble: Trouble, earlier: Sequence[Rewind], config: RunConfig) -> int:
    """It is the same place unless the run has got well past the last rewind's."""
    is_same_place = earlier and trouble.first_step <= earlier[-1].noticed_at + config.train.rewind_batches
    return earlier[-1].attempt + 1 if is_same_place else 1


def steps_to_go_back_to(trouble: Trouble, saved: Iterable[int], attempt: int, config: RunConfig) -> list[int]:
    """The best first. If a try has failed from a checkpoint just before the spike, the cause may lie before that."""
    steps = sorted((step for step in saved if step <= trouble.last_sound_step), reverse=True)
    is_too_near = attempt > 1 and len(steps) > 1 and steps[0] >= trouble.first_step - config.train.rewind_batches
    if is_too_near and steps[0] - steps[1] <= max(config.checkpoint.every_steps or 0, FURTHER_STEPS):
        steps[:2] = steps[1], steps[0]
    return steps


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
