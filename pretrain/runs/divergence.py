"""Whether a run has diverged, and where it can go back to."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.runs.records import METRICS, Record, read_records
from pretrain.runs.retention import checkpoint_before
from pretrain.runs.spikes import RUINED, SpikeFinder

# A loss can blow up without overflowing. It has done so at this multiple of the loss of a uniform guess, or of
# the lowest level that it had reached.
BLOWN_UP = 2.0


def diverged_at(records: Sequence[Record], vocab_size: int, changes: Sequence[str] = ()) -> int | None:
    """The first of the unsound steps that the records end with. One skipped step of a sound model does not count."""
    limit = _limit(records, vocab_size)
    streak = list(itertools.takewhile(lambda record: not _is_sound(record, limit), reversed(records)))
    finder = SpikeFinder(records, changes)
    if not streak or (len(streak) == 1 and _is_below(streak[0].get("val_loss", streak[0].get("loss")), limit)):
        return finder.ongoing.step if finder.ongoing and finder.times_its_best() > BLOWN_UP else None
    first = int(streak[-1].get("step", 0))
    return min(first, finder.ongoing.step) if finder.ongoing else first


def require_not_ruined(run: Path, saved: CheckpointMetadata, advice: str) -> None:
    """For one of the run's checkpoints. The next step's loss is that of its weights."""
    step, records = saved.train_state.step, read_records(run / METRICS).sound

    def up_to(last: int) -> list[Record]:
        return [record for record in records if record.get("step", 0) <= last]

    def looks_ruined(known: list[Record]) -> bool:
        has_risen = SpikeFinder(known, saved.changes).times_its_best() > RUINED
        return has_risen or diverged_at(known, saved.config.model.vocab_size, saved.changes) is not None

    # One hard batch raises the loss too, but only for a step.
    if looks_ruined(up_to(step + 1)) and looks_ruined(up_to(step + 3)):
        finder = SpikeFinder(up_to(step + 1), saved.changes)
        sound = checkpoint_before(min(finder.last_sound_step, step - 1), store.checkpoints_in(run))
        cure = f"The last one before that is {store.step_folder(run, sound)}." if sound else "None is from before that."
        raise UserError(
            f"The checkpoint {store.step_folder(run, step)} is ruined, because the loss had blown up. {cure} {advice}"
        )


def recovery_advice(
    run: Path, config: RunConfig, records: Sequence[Record], checkpoints: Iterable[int], last_sound_step: int
) -> str:
    """The last update before the gradients overflowed is the one that broke the weights, and it may have been saved."""
    # The loss of a step is that of the weights before it. Sound ones do no worse than an untrained model.
    start = _limit(records, config.model.vocab_size) / BLOWN_UP
    sound = {record.get("step", 0) - 1 for record in records if "loss" in record and _is_sound(record, start)}
    step = max((saved for saved in sound.intersection(checkpoints) if saved <= last_sound_step), default=0)
    rates = "optimizer.muon_lr or optimizer.lr" if config.optimizer.name == "muon" else "optimizer.lr"
    where = (
        "the last checkpoint that is known to be sound" if step else "the start, as no checkpoint is known to be sound"
    )
    return f"To take {run} back to {where}, lower {rates} and add: --from-step {step} --allow-changes"


def _limit(records: Sequence[Record], vocab_size: int) -> float:
    first = records[0].get("loss") if records and records[0].get("step") == 1 else None
    return BLOWN_UP * max(math.log(vocab_size), first or 0)


def has_overflowed(record: Record) -> bool:
    return bool(record.get("skipped") and not record.get("outlier"))


def _is_sound(record: Record, limit: float) -> bool:
    losses = [record[key] for key in ("loss", "val_loss") if key in record]
    return not has_overflowed(record) and all(_is_below(loss, limit) for loss in losses)


def _is_below(loss: float | None, limit: float) -> bool:
    return loss is not None and loss <= limit
