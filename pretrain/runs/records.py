"""Reads a run's metrics.jsonl."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from pretrain.common.errors import UserError
from pretrain.common.files import write_text
from pretrain.common.json_files import JSON_ERRORS, Stored, check_shape

METRICS = "metrics.jsonl"
MAX_METRICS_BYTES = 2**30
# Longer than any line, which has two numbers for each of at most 1,024 layers.
TAIL_BYTES = 2**17

Record = dict[str, Any]
Counter = Annotated[int, Field(ge=0, lt=2**63)]


class _Record(Stored):
    tokens: Annotated[float, Field(ge=0, lt=2**63)]
    step: Counter = 0
    loss: float | None = None
    val_loss: float | None = None
    test_loss: float | None = None
    val_bits_per_byte: float | None = None
    test_bits_per_byte: float | None = None
    val_sources: dict[str, float | None] = {}
    test_sources: dict[str, float | None] = {}
    val_text: str = ""
    tasks: dict[str, dict[str, float | None]] = {}
    phase: Counter = 1
    train_seconds: float | None = None
    tokens_per_second: float | None = None
    seconds_left: Counter | None = None


class Records(NamedTuple):
    sound: list[Record]
    # A message for each line that cannot be read.
    problems: list[str]


def read_records(file: Path) -> Records:
    if not file.is_file():
        return Records([], [])
    if file.stat().st_size > MAX_METRICS_BYTES:
        raise UserError(
            f"{file} is over the limit of {MAX_METRICS_BYTES >> 30} GiB for a loss curve. Keep fewer points."
        )
    with file.open("rb") as lines:
        return _parsed(lines, file)


def last_record(run: Path) -> Record:
    """Empty if there is none. It reads only the end of the file."""
    if not (run / METRICS).is_file():
        return {}
    with (run / METRICS).open("rb") as lines:
        lines.seek(max((run / METRICS).stat().st_size - TAIL_BYTES, 0))
        return next(reversed(_parsed(lines.readlines()[-2:], run / METRICS).sound), {})


def write_records(run: Path, records: Iterable[Record]) -> None:
    write_text(run / METRICS, "".join(json.dumps(finite(record)) + "\n" for record in records))


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parsed(lines: Iterable[bytes], file: Path) -> Records:
    found = Records([], [])
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                check_shape(record := json.loads(line), _Record, f"{file}, line {number}")
                found.sound.append(record)
        except UserError as error:
            found.problems.append(str(error))
        except JSON_ERRORS:
            if line.endswith(b"\n"):  # a last line without its newline is still being written
                found.problems.append(f"{file}, line {number}: the JSON is invalid.")
    return found
