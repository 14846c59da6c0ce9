"""events.jsonl: what has happened to a run that its owner should know. No failure here reaches the caller."""

import datetime
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pretrain.common.errors import UserError
from pretrain.common.files import write_bytes
from pretrain.common.json_files import JSON_ERRORS, Stored, check_shape
from pretrain.config.stored import starts_of
from pretrain.runs.alerts import start_alert
from pretrain.runtime.watchdog import Ending

EVENTS, EVENT_FORMAT_VERSION = "events.jsonl", 1
# How long a process that is ending waits for its alerts.
FINISH_SECONDS = 8

Kind = Literal["spike", "rewind", "slow_node", "disk", "crash", "node_left_out", "not_requeued", "interruption", "end"]
Event = dict[str, Any]


class _Event(Stored):
    time: str
    kind: str
    text: str
    slurm_job: str | None = None
    nodes: list[str] = []


def read_events(run: Path) -> list[Event]:
    """The lines that can be read."""
    events = []
    for line in _content(run).splitlines():
        with suppress(UserError, *JSON_ERRORS):
            check_shape(event := json.loads(line), _Event, EVENTS)
            events.append(event)
    return events


def events_of_last_launch(run: Path) -> list[Event]:
    began = next((str(start.get("time")) for start in reversed(starts_of(run))), "")
    return [event for event in read_events(run) if event["time"] > began]


def _content(run: Path) -> bytes:
    return (run / EVENTS).read_bytes() if (run / EVENTS).is_file() else b""


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def report_failure(events: "Events", ending: Ending, **details: Any) -> None:
    text = ending.message.removeprefix("Error: ")
    events.add("crash" if ending.code == 1 else "end", text, failed=True, nodes=list(ending.nodes), **details)


class Events:
    """One process writes at a time: rank 0, its deputy once that is lost, or the job script between launches."""

    def __init__(self, run: Path) -> None:
        self._run, self._lock = run, threading.Lock()
        self._unwritten: list[Event] = []
        self._alerts: list[threading.Thread] = []
        self._listener: Callable[[Event], None] | None = None
        self._unheard: list[Event] = []

    def add(self, kind: Kind, text: str, **details: Any) -> None:
        about = {"run": str(self._run.absolute()), "slurm_job": os.environ.get("SLURM_JOB_ID")}
        event = {"format_version": EVENT_FORMAT_VERSION, "time": now(), "kind": kind, "text": text, **about, **details}
        self._unwritten.append(event)
        self.write()
        if kind != "interruption":  # which Slurm mends by itself
            self._alerts = [alert for alert in (*self._alerts, start_alert(event)) if alert and alert.is_alive()]
            (self._listener or self._unheard.append)(event)

    def pass_on_to(self, listener: Callable[[Event], None] | None) -> None:
        """It also gets those that came while there was none."""
        self._listener = listener
        while listener and self._unheard:
            listener(self._unheard.pop(0))

    def recall(self, events: list[Event]) -> None:
        """For the listener alone."""
        self._unheard[:0] = events

    def write(self) -> None:
        """What a full disk refuses is kept for the next call."""
        with self._lock, suppress(OSError, UserError):
            if events := list(self._unwritten):
                lines = [*_content(self._run).splitlines(), *(json.dumps(event).encode() for event in events)]
                # Replaced and not appended to, in case it is a hard link to another run's.
                write_bytes(self._run / EVENTS, b"".join(line + b"\n" for line in lines))
                del self._unwritten[: len(events)]

    def finish(self) -> None:
        self.write()
        deadline = time.monotonic() + FINISH_SECONDS
        for alert in self._alerts:
            alert.join(max(deadline - time.monotonic(), 0))
