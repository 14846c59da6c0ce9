"""Which of a run's checkpoints are kept."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.ownership import is_untouched
from pretrain.config.schema import CheckpointConfig
from pretrain.runs.schedule import Schedule
from pretrain.runs.spikes import Spike

RECENT_SPIKES = 2


def checkpoint_before(step: int, saved: Collection[int]) -> int | None:
    """The newest that is not after `step`."""
    return max((saved_at for saved_at in saved if saved_at <= step), default=None)


def guarded_spikes(spikes: Sequence[Spike]) -> list[Spike]:
    """Those whose last sound checkpoint is kept."""
    worst = max(spikes, key=lambda spike: spike.peak - spike.before, default=None)
    # A slow blow-up is a row of spikes with no new low between them, and only the first began from sound weights.
    first = next((spike for spike in spikes if spike.before == spikes[-1].before), None)
    return [spike for spike in spikes if spike in (worst, first, *spikes[-RECENT_SPIKES:])]


def prune(run: Path, settings: CheckpointConfig, spikes: Sequence[Spike], last_sound_step: int) -> None:
    saved = store.checkpoints_in(run)
    sound_steps = [last_sound_step, *(spike.last_sound_step for spike in guarded_spikes(spikes))]
    kept = {*list(saved)[: settings.keep], *(checkpoint_before(step, saved) for step in sound_steps)}
    for step, folder in saved.items():
        if step in kept or settings.is_milestone(step) or _was_saved_to_stay(folder, step):
            continue
        if folder.is_symlink():  # what it points to is another run's
            folder.unlink()
        elif is_untouched(folder, store.CHECKSUMS):
            # Renamed first, so that a kill never leaves half a checkpoint under a good name.
            shutil.rmtree(folder.rename(store.staging_folder(run, step)))


def _was_saved_to_stay(folder: Path, step: int) -> bool:
    """A milestone or a finished model stays, even if a later launch sets another interval or budget."""
    try:
        saved = store.read_metadata(folder)
    except (UserError, FileNotFoundError, KeyError, TypeError):
        return False
    return saved.config.checkpoint.is_milestone(step) or step == Schedule(saved.config, saved.train_state).last_step
