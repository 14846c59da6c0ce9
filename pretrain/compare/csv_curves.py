"""A loss curve from a CSV file: another trainer's, or a chart that was exported from W&B or TensorBoard."""

import csv
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pretrain.common.errors import UserError
from pretrain.runs.records import MAX_METRICS_BYTES

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 100_000
# The words in a column's name that say which loss it holds.
KINDS = {"test": {"test"}, "validation": {"val", "valid", "validation", "eval"}, "training": {"train", "training"}}
STEP_NAMES = ("global_step", "step", "_step", "steps", "iteration")
RUN_NAMES = ("run", "run_name", "run name", "run_id", "name", "seed", "model", "variant", "experiment")


class NoValidation(UserError):
    """The curve has a training loss, and no validation loss or too little of it."""


class Point(NamedTuple):
    tokens: float
    loss: float | None
    seconds: float | None


def csv_points(file: Path, metric: str, tokens_per_step: int | None) -> list[Point]:
    rows = _rows(file)
    header = [name.strip().lower() for name in next(rows, (0, []))[1]]
    loss = _loss_column(header, metric, file)
    position, scale = _position_column(header, tokens_per_step, file)
    points, runs = [], set()
    for number, row in rows:
        place, cells = f"{file}, line {number}", dict(zip(header, map(str.strip, row), strict=False))
        if any(map(str.strip, row[len(header) :])):
            raise UserError(f"{place} has more cells than the header. Check for a comma inside a number.")
        if cells.get(loss):
            runs.add(tuple(cells.get(name) for name in RUN_NAMES))
            seconds = _number(cells["seconds"], place) if cells.get("seconds") else None
            points.append(Point(_count(cells.get(position, ""), place) * scale, _number(cells[loss], place), seconds))
    counts = Counter(point.tokens for point in points)
    # A restart repeats the steps since a checkpoint, and another run repeats the first one too.
    if len(runs) > 1 or (counts and counts[min(counts)] > 1):
        raise UserError(f"{file} holds several runs. Put each in a file of its own, and give them all.")
    if repeats := len(points) - len(counts):
        log.info("%s repeats %d rows, as after a restart. The later ones are used.", file, repeats)
    return points


def _rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    if file.stat().st_size > MAX_METRICS_BYTES:
        raise UserError(
            f"{file} is over the limit of {MAX_METRICS_BYTES >> 30} GiB for a loss curve. Keep fewer points."
        )
    delimiter = ""
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE_CHARACTERS), ""), start=1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(f"{file}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if line.strip(" \t\n,;") and not line.startswith("sep="):
                delimiter = delimiter or max(",;\t", key=line.count)
                yield number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _metric_of(column: str) -> str:
    """W&B calls a column `RUN - METRIC`."""
    return column.rpartition(" - ")[2]


def _loss_column(header: list[str], metric: str, file: Path) -> str:
    kinds: dict[str | None, list[str]] = {kind: [] for kind in (*KINDS, None)}
    for column in header:
        words = set(re.split(r"[^a-z]+", _metric_of(column)))
        is_tensorboards = column == "value" and "wall time" in header
        if ("loss" in words and not column.endswith(("__min", "__max"))) or is_tensorboards:
            kinds[next((kind for kind in KINDS if KINDS[kind] & words), None)].append(column)
    found = kinds[metric] or kinds[None]
    found = [column for column in found if column in ("loss", "val_loss", "test_loss")] or found
    columns = ", ".join(header)[:300]
    if not found and kinds["training"]:
        raise NoValidation(f"{file} has only a training loss. Try --metric training.")
    if not found:
        raise UserError(f"{file} needs a column called loss, or one for the {metric} loss. Its columns are: {columns}")
    if len(found) > 1:
        raise UserError(f"{file} has several losses. Keep one run and one loss in a file. Its columns are: {columns}")
    if not kinds[metric] and metric != "training":
        log.warning(
            "%s: the %s column is read as %s loss. If it is training loss, add --metric training.",
            file,
            found[0],
            metric,
        )
    return found[0]


def _position_column(header: list[str], tokens_per_step: int | None, file: Path) -> tuple[str, int]:
    """With the number of tokens that 1 in it stands for."""
    names = [_metric_of(column).rpartition("/")[2] for column in header]
    for name in ("tokens", *STEP_NAMES):
        if names.count(name) > 1 and name == "tokens":
            raise UserError(f"{file} has several columns called tokens. Keep one run in a file.")
        if name in names and (name == "tokens" or tokens_per_step):
            return header[names.index(name)], 1 if name == "tokens" else tokens_per_step or 1
    steps = " Since it counts steps, add --tokens-per-step N." if set(STEP_NAMES) & set(names) else ""
    raise UserError(f"{file} has no column called tokens.{steps} Its columns are: {', '.join(header)[:300]}")


def _count(text: str, place: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise UserError(
            f"{place}: {text} is ambiguous, since the dot may separate thousands or decimals. Write it without dots."
        )
    count = _number(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text, place)
    if not 0 <= count < 2**63:
        raise UserError(f"{place}: {text[:40]!r} is not a count of tokens or steps.")
    return count


def _number(text: str, place: str) -> float:
    try:
        return math.nan if text.lower() in ("na", "n/a", "#n/a", "null", "none") else float(text)
    except ValueError:
        raise UserError(f"{place}: {text[:40]!r} is not a number. Use a decimal point, and no units.") from None
