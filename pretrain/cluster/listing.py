"""The runs under some directories, and how each is doing."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pretrain.config.stored import is_run
from pretrain.errors import UserError
from pretrain.runs.records import last_record
from pretrain.runs.status import read_status

MAX_DEPTH = 3


def list_runs(folders: Sequence[Path]) -> list[dict[str, Any]]:
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not (found := list(_runs_under(folder, MAX_DEPTH))):
            raise UserError(f"There is no run in {folder}.")
        # A link to a run that is listed anyway gives way to the run itself.
        for run in sorted(found, key=Path.is_symlink):
            runs.setdefault(run.resolve(), run)
    return [_summary(run) for run in runs.values()]


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.glob("[!.]*")):
            yield from _runs_under(child, depth - 1) if child.is_dir() else ()


def _summary(run: Path) -> dict[str, Any]:
    status, last = read_status(run), last_record(run)
    return {
        "run": str(run),
        "state": status.get("state", "unknown"),
        "step": last.get("step", status.get("checkpoint_step", 0)),
        "loss": last.get("loss"),
        "checkpoint_step": status.get("checkpoint_step"),
        "diverged_at": status.get("diverged_at"),
    }
