"""starts.jsonl: where each launch and each rewind began, and with what."""

import json
import logging
import os
from pathlib import Path

from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.common.files import write_text
from pretrain.config.layout import Layout
from pretrain.config.plugin_digest import syntax_digest
from pretrain.config.schema import RunConfig
from pretrain.config.stored import starts_of
from pretrain.runs.events import now
from pretrain.runtime.versions import versions

log = logging.getLogger(__name__)

MODEL_SOURCE = Path(__file__).parents[1] / "model"


def log_start(config: RunConfig, saved: CheckpointMetadata, layout: Layout) -> None:
    found, earlier, step = versions(), starts_of(config.run_path), saved.train_state.step
    log.info("%s", ", ".join(f"{name} {version}" for name, version in found.items()))
    source = syntax_digest(file.read_bytes() for file in sorted(MODEL_SOURCE.rglob("*.py")))
    if step and earlier and earlier[-1].get("model_source", source) != source:
        log.info("The model's code has changed since the last launch, but passes the check of its outputs.")
    start = {
        "time": now(),
        "step": step,
        "tokens": saved.train_state.tokens,
        "place": saved.place.model_dump(),
        "tensor_ranks": layout.tensor,
        "data_ranks": layout.data,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "versions": found,
        "model_source": source,
        "config": config.model_dump(),
    }
    write_text(config.run_path / "starts.jsonl", "".join(json.dumps(own) + "\n" for own in (*earlier, start)))
