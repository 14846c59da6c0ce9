"""Fills the directory that `eval --data` and `niah --data` read."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import datasets

from pretrain.common.errors import UserError
from pretrain.common.files import write_text
from pretrain.data import hub
from pretrain.evaluation.splitter import fetch_splitter
from pretrain.evaluation.tasks import example_split, scored_split, stock_settings, task_manager
from pretrain.evaluation.text_digests import ESSAYS_FILE
from pretrain.report.results import PAPER_SUITE

log = logging.getLogger(__name__)

ESSAYS = "baber/paul_graham_essays"


def fetch_evaluation_data(folder: Path, tasks: Sequence[str] = PAPER_SUITE, few_shot: bool = False) -> None:
    """Each file appears whole, and one that is there is not fetched again."""
    manager = task_manager()
    for task in tasks:
        settings = stock_settings(manager, task)
        for split in filter(None, [scored_split(settings), example_split(settings) if few_shot else None]):
            fetch_split(settings["dataset_path"], settings.get("dataset_name"), split, folder / task / f"{split}.jsonl")
    fetch_split(ESSAYS, None, "train", folder / ESSAYS_FILE)
    fetch_splitter(folder)


def fetch_split(name: str, subset: str | None, split: str, file: Path) -> None:
    if file.exists():
        return
    if not Path(name).is_dir():
        hub.require_network(f"The dataset {name}")
    log.info("Fetching %s.", name)
    try:
        rows = hub.with_retries(lambda: datasets.load_dataset(name, subset, split=split))
    except (OSError, ValueError, *hub.DOWNLOAD_ERRORS) as error:
        raise UserError(hub.refusal("dataset", name, error)) from None
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, "".join(json.dumps(row) + "\n" for row in rows))
