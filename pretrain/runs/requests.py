"""Asks a running job for something through its run directory, which works from any machine that sees it."""

import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import write_json, writing
from pretrain.common.json_files import read_json
from pretrain.runs.lock import is_locked

POLL_SECONDS = 0.5


def _folder(run: Path) -> Path:
    return run / "lock" / "requests"


def _listed(folder: Path) -> list[Path]:
    """NFS remembers for a minute that a name does not exist, but lists a directory afresh."""
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def ask(run: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Waits for the job's answer, which comes at the end of a step."""
    if not is_locked(run):
        raise UserError(f"No job is running in {run}.")
    question = _folder(run) / f"{uuid.uuid4().hex}.request"
    answer = question.with_suffix(".answer")
    with writing(question.parent):
        question.parent.mkdir(exist_ok=True)
    write_json(question, request)
    try:
        while True:
            is_running, files = is_locked(run), _listed(question.parent)
            if answer in files:
                break
            if not is_running or question not in files:
                raise UserError(f"The job in {run} ended before it could answer.")
            time.sleep(POLL_SECONDS)
        if error := (content := read_json(answer)).get("error"):
            raise UserError(error)
        return content
    finally:
        question.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


def wait_for_files(run: Path, files: Sequence[Path]) -> None:
    """Of one directory, which the job is about to write."""
    while True:
        is_running = is_locked(run)
        if not (missing := set(files) - set(_listed(files[0].parent))):
            return
        if not is_running:
            raise UserError(f"The job in {run} ended before it wrote {min(missing)}.")
        time.sleep(POLL_SECONDS)


class Requests:
    """Rank 0's side. A thread of its own looks for them, so that a step never waits for the file system."""

    def __init__(self, run: Path) -> None:
        self._folder, self._seen = _folder(run), set[Path]()
        shutil.rmtree(self._folder, ignore_errors=True)  # those were meant for an earlier job
        self._waiting: list[tuple[Path, dict[str, Any]]] = []
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def first(self) -> dict[str, Any] | None:
        return self._waiting[0][1] if self._waiting else None

    def answer(self, **content: Any) -> None:
        """To the first."""
        question, _ = self._waiting.pop(0)
        with suppress(UserError):
            if question.exists():
                write_json(question.with_suffix(".answer"), content)

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            for question in _listed(self._folder):
                if question.suffix == ".request" and question not in self._seen:
                    self._seen.add(question)
                    with suppress(UserError, OSError):
                        self._waiting.append((question, read_json(question)))
