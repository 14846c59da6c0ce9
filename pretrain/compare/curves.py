"""A run's loss against its tokens, from a run directory or another trainer's CSV."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.common.errors import UserError, not_utf8
from pretrain.compare.csv_curves import NoValidation, Point, csv_points
from pretrain.config.load import read_config
from pretrain.config.schema import RunConfig
from pretrain.plan.flops import Size, size_of
from pretrain.runs.records import METRICS, Record, read_records
from pretrain.runs.status import read_status, state_phrase, stored_config

log = logging.getLogger(__name__)

LOSS_KEYS = {"test": "test_loss", "validation": "val_loss", "training": "loss"}
# Larger losses count as not finite, since sums of them would overflow.
MAX_LOSS = 1e30


@dataclass(frozen=True)
class Curve:
    name: str
    metric: str
    tokens: np.ndarray
    loss: np.ndarray
    seconds: np.ndarray | None = None
    config: RunConfig | None = None
    status: dict[str, Any] = field(default_factory=dict)
    # The last line of metrics.jsonl that has this loss.
    final: dict[str, Any] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.status.get("state") == "finished"

    @property
    def flops_per_token(self) -> float | None:
        """Unknown if the sequence length changed on the way, or with a frozen backbone, which costs less."""
        if self.config is None or self.config.train.freeze_backbone:
            return None
        if any("data.seq_len" in change for change in self.status.get("changes", ())):
            return None
        if len({phase.data.seq_len for phase in self.config.by_phase.values()}) > 1:
            return None
        return self.size.flops_per_token

    @property
    def size(self) -> Size:
        assert self.config
        is_recorded = self.config.model.architecture.plugin_parts and self.status.get("size")
        return Size(**self.status["size"]) if is_recorded else size_of(self.config)

    def final_metric(self, name: str) -> Any:
        """`bits_per_byte` or `sources`, on the same text as the loss."""
        return self.final.get(LOSS_KEYS[self.metric].replace("loss", name))


def read_curve(path: Path, metric: str, tokens_per_step: int | None = None) -> Curve:
    """`tokens_per_step` is for a CSV file that counts steps."""
    file = path / METRICS if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} is neither a run with a metrics.jsonl nor a CSV file of tokens and loss.")
    if file.suffix.lower() != ".jsonl":
        try:
            return Curve(file.stem, metric, *_arrays(csv_points(file, metric, tokens_per_step), file))
        except UnicodeDecodeError as error:
            raise not_utf8(file, error) from None
    run, key = file.parent, LOSS_KEYS[metric]
    status = read_status(run)
    if status.get("state") == "diverged":
        raise UserError(f"{run} {state_phrase(status)}, so it cannot be compared. Leave it out, and report that.")
    records = [record for record in _whole_records(file, status) if key in record]
    records = records if metric == "training" else _on_the_last_text(records, run)
    points = [Point(record["tokens"], record[key], record.get("train_seconds")) for record in records]
    if not points and metric == "test":
        raise UserError(f"{run} has no test loss. A run measures one if it has validation.test_split.")
    if len(points) < 2 and metric == "validation":
        raise NoValidation(f"{run} has {len(points)} validation points, too few for a curve. Try --metric training.")
    config = read_config(run / "config.json") if (run / "config.json").is_file() else None
    if status.get("state", "finished") != "finished":
        log.warning(
            "%s has not finished (it %s), so its learning rate has not fully decayed. Using its steps so far.",
            *(run, state_phrase(status)),
        )
    # A tuned run's final test loss is its result, even without a curve before it.
    arrays = _arrays(points, file, fewest=1 if metric == "test" else 2)
    return Curve(run.resolve().name, metric, *arrays, config, status, records[-1])


def has_test_loss(run: Path) -> bool:
    config = stored_config(run) if run.is_dir() else None
    return bool(config and config.validation.test_split)


def _whole_records(file: Path, status: dict[str, Any]) -> list[Record]:
    records, problems = read_records(file)
    mend = f"To mend it, run: pretrain train --config {file.parent / 'config.json'}"
    if problems:
        raise UserError(f"{problems[0]} {mend * bool(status)}".strip())
    last = records[-1].get("step") if records else 0
    if status.get("state") == "finished" and last is not None and last < status.get("step", 0):
        raise UserError(f"{file} ends at step {last}, but the run finished at step {status['step']}. {mend}")
    return records


def _on_the_last_text(records: list[Record], run: Path) -> list[Record]:
    """A run may have been resumed with other validation settings. Earlier releases did not record the text."""
    last = records[-1].get("val_text") if records else None
    kept = [record for record in records if record.get("val_text", last) == last]
    if len(kept) < len(records):
        log.warning("%s: left out %d points that were validated on other text.", run, len(records) - len(kept))
    return kept


def _arrays(points: Sequence[Point], file: Path, fewest: int = 2) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    table = np.array(points, float).reshape(-1, 3)
    finite = np.abs(table[:, 1]) < MAX_LOSS
    if not finite.all():
        log.warning("%s: skipped %d points whose loss is not finite.", file, (~finite).sum())
    # Where a restart logged the same tokens again, the later row is the one that the run went on from.
    table = table[finite & (table[:, 0] > 0)][::-1]
    tokens, loss, seconds = table[np.unique(table[:, 0], return_index=True)[1]].T
    if len(tokens) < fewest:
        raise UserError(f"{file} has {'fewer than two points' if fewest == 2 else 'no point'} with a finite loss.")
    return tokens, loss, seconds if ((seconds >= 0) & (seconds < 2**63)).all() else None
