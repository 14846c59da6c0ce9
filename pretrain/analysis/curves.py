"""A run's loss against its tokens, from a run directory or another trainer's CSV."""

import csv
import json
import logging
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.analysis.flops import flops_per_token, muon_flops_per_step
from pretrain.config.load import load_config
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.json_files import read_json

log = logging.getLogger(__name__)

MAX_CURVE_BYTES = 2**30
LOSS_KEYS = {"test": "test_loss", "validation": "val_loss", "training": "loss"}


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
        if self.config is None:
            return None
        return flops_per_token(self.config) + muon_flops_per_step(self.config) / self.config.tokens_per_step

    def final_metric(self, name: str) -> Any:
        """`bits_per_byte` or `sources`, on the same text as the loss."""
        return self.final.get(LOSS_KEYS[self.metric].replace("loss", name))

    @property
    def setting(self) -> dict[str, Any]:
        """What two runs must share for their losses to compare."""
        if self.config is None:
            return {}
        held_out = self.config.validation.tokens, self.config.validation.test_split
        return {
            "data": self.status.get("data_fingerprint", self.config.data.path),
            "tokenizer": self.status.get("tokenizer_fingerprint"),
            "batch": self.config.train.global_batch_size,
            "context": self.config.data.seq_len,
            "validation tokens": None if self.metric == "training" else held_out,
        }


class NoValidation(UserError):
    """The run has a training loss, and too few validation points for a curve."""


def read_curve(path: Path, metric: str) -> Curve:
    file = path / "metrics.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} is neither a run with a metrics.jsonl nor a CSV file of tokens and loss.")
    if file.stat().st_size > MAX_CURVE_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_CURVE_BYTES >> 30} GiB for a loss curve. Keep fewer points.")
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if file.suffix.lower() != ".jsonl":
        return Curve(file.stem, metric, *_arrays(_csv_points(lines, file, metric), file))
    run, key = file.parent, LOSS_KEYS[metric]
    records = [record for record in _records(lines, file) if key in record]
    points = [(record["tokens"], record[key], record.get("train_seconds")) for record in records]
    if not points and metric == "test":
        raise UserError(f"{run} has no test loss. A run measures one if it has validation.test_split.")
    if len(points) < 2 and metric == "validation":
        raise NoValidation(f"{run} has {len(points)} validation points, too few for a curve. Try --metric training.")
    config = load_config(run / "config.json") if (run / "config.json").is_file() else None
    status = read_json(run / "status.json") if (run / "status.json").is_file() else {}
    if status.get("state", "finished") != "finished":
        log.warning("%s has not finished, so its learning rate has not fully decayed. Using its steps so far.", run)
    # A tuned run's final test loss is its result, even without a curve before it.
    arrays = _arrays(points, file, fewest=1 if metric == "test" else 2)
    return Curve(run.resolve().name, metric, *arrays, config, status, records[-1])


def has_test_loss(run: Path) -> bool:
    return (run / "config.json").is_file() and load_config(run / "config.json").validation.test_split


def last_record(run: Path) -> dict[str, Any]:
    file = run / "metrics.jsonl"
    return _records(file.read_text(encoding="utf-8").split("\n"), file)[-1]


def _records(lines: list[str], file: Path) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError:
            if number < len(lines):  # a last line without its newline is still being written
                raise UserError(f"{file}, line {number}: the JSON is invalid.") from None
        if records and not (isinstance(records[-1], dict) and "tokens" in records[-1]):
            raise UserError(f"{file}, line {number} has no `tokens` key, so this is not a run's metrics.jsonl.")
    return records


def _csv_points(lines: list[str], file: Path, metric: str) -> list[tuple[Any, ...]]:
    numbered = [
        (n, line) for n, line in enumerate(lines, start=1) if line.strip(" \t,;") and not line.startswith("sep=")
    ]
    delimiter = max(",;\t", key=numbered[0][1].count) if numbered else ","
    rows = [next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)) for _, line in numbered]
    header = [name.strip().lower() for name in rows[0]] if rows else []
    loss = LOSS_KEYS[metric] if LOSS_KEYS[metric] in header else "loss"
    if header.count("tokens") != 1 or header.count(loss) != 1:
        raise UserError(
            f"{file} needs one column called tokens and one called loss. Its columns are: {', '.join(header)[:200]}"
        )
    if loss != LOSS_KEYS[metric]:
        log.warning(
            "%s: the loss column is read as validation loss. If it is training loss, add --metric training.", file
        )
    points = []
    for (number, _), row in zip(numbered[1:], rows[1:], strict=True):
        if any(map(str.strip, row[len(header) :])):
            raise UserError(f"{file}, line {number} has more cells than the header. Check for a comma inside a number.")
        cells = dict(zip(header, row, strict=False))
        if cells.get(loss, "").strip():
            place = f"{file}, line {number}"
            tokens = _number(
                re.sub(r"^\d{1,3}(,\d{3})+$", lambda m: m[0].replace(",", ""), cells.get("tokens", "")), place
            )
            seconds = _number(cells["seconds"], place) if cells.get("seconds", "").strip() else None
            points.append((tokens, _number(cells[loss], place), seconds))
    return points


def _number(text: str, place: str) -> float:
    try:
        return math.nan if text.strip().lower() in ("na", "n/a", "#n/a", "null", "none") else float(text)
    except ValueError:
        raise UserError(f"{place}: {text[:40]!r} is not a number. Use a decimal point, and no units.") from None


def _arrays(
    points: list[tuple[Any, ...]], file: Path, fewest: int = 2
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    try:
        table = np.array(points, float).reshape(-1, 3)
    except ValueError:
        raise UserError(f"{file} has tokens or losses that are not numbers.") from None
    finite = np.isfinite(table[:, :2]).all(axis=1)
    if not finite.all():
        log.warning("%s: skipped %d points whose loss is not finite.", file, (~finite).sum())
    # Where a restart logged the same tokens again, the later row is the one that the run went on from.
    table = table[finite & (table[:, 0] > 0)][::-1]
    tokens, loss, seconds = table[np.unique(table[:, 0], return_index=True)[1]].T
    if len(tokens) < fewest:
        raise UserError(f"{file} has {'fewer than two points' if fewest == 2 else 'no point'} with a finite loss.")
    return tokens, loss, seconds if (seconds >= 0).all() else None
