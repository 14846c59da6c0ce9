"""Copies metrics to Weights & Biases from a thread of its own, so that it can neither stop nor slow training."""

import logging
import queue
import threading
from typing import Any

from pretrain.config.schema import RunConfig

log = logging.getLogger(__name__)

FINISH_SECONDS = 30


class WandbLog:
    def __init__(self, config: RunConfig, run_id: str) -> None:
        self._records: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._forward, args=(config, run_id), daemon=True)
        if config.wandb.mode != "disabled":
            self._thread.start()

    def log(self, record: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def finish(self) -> None:
        if self._thread.is_alive():
            self._records.put(None)
            self._thread.join(FINISH_SECONDS)

    def _forward(self, config: RunConfig, run_id: str) -> None:
        try:
            import wandb

            run = wandb.init(
                id=run_id,
                # Offline, `wandb sync` joins the starts by their ID.
                resume="allow" if config.wandb.mode == "online" else None,
                mode=config.wandb.mode,
                project=config.wandb.project,
                entity=config.wandb.entity,
                name=config.wandb.name or config.run_path.resolve().name,
                dir=config.run_path,
                config=config.model_dump(),
                settings=wandb.Settings(console="off", silent=True, login_timeout=1),
            )
            while (record := self._records.get()) is not None:
                run.log(_flattened(record), step=record["step"], commit=True)
            run.finish()
            wandb.teardown()
        except Exception as error:
            log.warning(
                "W&B failed, so training continues without it. All metrics are still written to metrics.jsonl. (%s)",
                error,
            )


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, list):
            flat |= {f"{key}/layer_{layer:02d}": item for layer, item in enumerate(value)}
        elif isinstance(value, dict):
            flat |= {f"{key}/{name}": item for name, item in value.items()}
        elif value is not None:
            flat[key] = value
    return flat
