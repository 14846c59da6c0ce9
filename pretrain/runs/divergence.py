"""Whether a run has diverged, and where it can go back to."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from pretrain.config.schema import RunConfig
from pretrain.runs.records import Record

# A loss can blow up without overflowing. It has done so at this multiple of the loss of a uniform guess.
BLOWN_UP = 2.0


def diverged_at(records: Sequence[Record], vocab_size: int) -> int | None:
    """The first of the unsound steps that the records end with. One skipped step of a sound model does not count."""
    limit = _limit(records, vocab_size)
    streak = list(itertools.takewhile(lambda record: not _is_sound(record, limit), reversed(records)))
    if not streak or (len(streak) == 1 and _is_below(streak[0].get("val_loss", streak[0].get("loss")), limit)):
        return None
    return int(streak[-1].get("step", 0))


def recovery_advice(run: Path, config: RunConfig, records: Sequence[Record], checkpoints: Iterable[int]) -> str:
    """The last update before the gradients overflowed is the one that broke the weights, and it may have been saved."""
    # The loss of a step is that of the weights before it. Sound ones do no worse than an untrained model.
    start = _limit(records, config.model.vocab_size) / BLOWN_UP
    sound = {record.get("step", 0) - 1 for record in records if "loss" in record and _is_sound(record, start)}
    step = max(sound.intersection(checkpoints), default=0)
    rates = "optimizer.muon_lr or optimizer.lr" if config.optimizer.name == "muon" else "optimizer.lr"
    where = (
        "the last checkpoint that is known to be sound" if step else "the start, as no checkpoint is known to be sound"
    )
    return f"To take {run} back to {where}, lower {rates} and add: --from-step {step} --allow-changes"


def _limit(records: Sequence[Record], vocab_size: int) -> float:
    first = records[0].get("loss") if records and records[0].get("step") == 1 else None
    return BLOWN_UP * max(math.log(vocab_size), first or 0)


def _is_sound(record: Record, limit: float) -> bool:
    losses = [record[key] for key in ("loss", "val_loss") if key in record]
    return not record.get("skipped") and all(_is_below(loss, limit) for loss in losses)


def _is_below(loss: float | None, limit: float) -> bool:
    return loss is not None and loss <= limit
