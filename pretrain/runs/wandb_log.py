"""Copies metrics to Weights & Biases from a thread of its own, so that it can neither stop nor slow training."""

import itertools
import logging
import queue
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import Stored, read_stored
from pretrain.config.schema import RunConfig
from pretrain.runs.events import Event
from pretrain.runs.records import Record

log = logging.getLogger(__name__)

FINISH_SECONDS, FAILING_SECONDS = 30, 8
ALERT_LEVELS = {"crash": "ERROR", "not_requeued": "ERROR", "end": "INFO"}
MAX_ALERT_CHARACTERS = 4000
LOGGED = "logged.json"


class _Logged(Stored):
    id: str
    step: int
    folders: list[str]


class OfflineProgress:
    """How far the launches that ended cleanly have logged. A killed one's file lacks what W&B still had in memory."""

    def __init__(self, run: Path, run_id: str, resumed_step: int) -> None:
        self._folder, self._id = run / "wandb", run_id
        try:
            logged = read_stored(self._folder / LOGGED, 1, _Logged)
        except (UserError, FileNotFoundError):
            logged = {}
        # Without a record, the launches are an earlier release's, and are taken to be whole.
        known = logged.get("id") == run_id
        self.step: int = logged["step"] if known else resumed_step * bool(self._launches())
        self._whole = logged["folders"] if known else self._launches()

    def begin(self) -> None:
        """Renames a killed launch so that `wandb sync` passes over it. Its steps are logged again."""
        self._folder.mkdir(exist_ok=True)
        for name in set(self._launches()) - set(self._whole):
            (self._folder / name).rename(self._folder / f"killed-{uuid.uuid4().hex[:4]}-{name}")
        self.note(self.step)

    def note(self, step: int) -> None:
        content = {"format_version": 1, "id": self._id, "step": step, "folders": self._launches()}
        write_json(self._folder / LOGGED, content)

    def _launches(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("offline-run-*") if path.name.endswith(f"-{self._id}"))


class WandbLog:
    def __init__(
        self,
        config: RunConfig,
        run_id: str,
        earlier: Sequence[Record],
        branch: dict[str, Any] | None = None,
        after: "WandbLog | None" = None,
    ) -> None:
        """`earlier` has the steps so far, of which W&B gets those that it lacks. A branch's include its parent's.

        `after` is this process's last log, which may still be uploading. Its end would end this one too.
        """
        self._branch, self._last_thread = branch, after._thread if after else None
        self._records: queue.Queue[Record | None] = queue.Queue()
        self._exit_code = 0
        self._thread: threading.Thread = threading.Thread(
            target=self._forward, args=(config, run_id, earlier), daemon=True
        )
        if config.wandb.mode != "disabled":
            self._thread.start()

    def log(self, record: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def alert(self, event: Event) -> None:
        self.log({"event": event})

    def finish(self, exit_code: int = 0) -> None:
        if self._thread.is_alive():
            self._exit_code = exit_code
            self._records.put(None)
            self._thread.join(FAILING_SECONDS if exit_code else FINISH_SECONDS)

    def _forward(self, config: RunConfig, run_id: str, earlier: Sequence[Record]) -> None:
        if self._last_thread and self._last_thread.is_alive():
            self._last_thread.join()
        try:
            import wandb

            offline = _offline_progress(config, run_id, earlier)
            if offline:
                offline.begin()

            run = wandb.init(
                id=run_id,
                # Offline, `wandb sync` joins the starts by their ID.
                resume="allow" if config.wandb.mode == "online" else None,
                mode=config.wandb.mode,
                project=config.wandb.project,
                entity=config.wandb.entity,
                name=config.wandb.name or config.run_path.resolve().name,
                dir=config.run_path,
                config=config.model_dump() | ({"branch": self._branch} if self._branch else {}),
                notes="Branched from {parent} at step {step}.".format(**self._branch) if self._branch else None,
                settings=wandb.Settings(console="off", silent=True, login_timeout=1),
            )
            # After a resume, `run.step` starts from 0, but the server's summary has the last step that it got.
            step = offline.step if offline else run.summary.get("_step", 0)
            for record in itertools.chain(earlier, iter(self._records.get, None)):
                if event := record.get("event"):
                    # W&B drops an alert whose title it has seen within a minute.
                    title = f"{event['kind']} at {event['time']}"
                    level = "ERROR" if event.get("failed") else ALERT_LEVELS.get(event["kind"], "WARN")
                    run.alert(title, event["text"][:MAX_ALERT_CHARACTERS], level)
                elif record["step"] > step:
                    run.log(_flattened(record), step=(step := record["step"]), commit=True)
            run.finish(self._exit_code)
            wandb.teardown()
            # The steps since the last checkpoint will be run again after a failure.
            if offline and not self._exit_code:
                offline.note(step)
        except Exception as error:
            log.warning(
                "W&B failed, so training continues without it. All metrics are still written to metrics.jsonl. (%s)",
                str(error) or type(error).__name__,
            )


def catch_up(config: RunConfig, run_id: str, records: Sequence[Record]) -> None:
    """For a run with no step left, whose last launch may have been killed after its last save."""
    offline = _offline_progress(config, run_id, records)
    if offline and records and offline.step < records[-1]["step"]:
        WandbLog(config, run_id, records).finish()


def _offline_progress(config: RunConfig, run_id: str, earlier: Sequence[Record]) -> OfflineProgress | None:
    step = earlier[-1]["step"] if earlier else 0
    return OfflineProgress(config.run_path, run_id, step) if config.wandb.mode == "offline" else None


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, list):
            flat |= {f"{key}/layer_{layer:02d}": item for layer, item in enumerate(value) if item is not None}
        elif isinstance(value, dict):
            flat |= _flattened({f"{key}/{name}": item for name, item in value.items()})
        elif value is not None:
            flat[key] = value
    return flat
