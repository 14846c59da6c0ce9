"""Fills the directory that `eval --data` and `niah --data` read."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import datasets
import nltk
from lm_eval.tasks import TaskManager

from pretrain.analysis.results import PAPER_SUITE
from pretrain.data import hub
from pretrain.errors import UserError
from pretrain.evaluation.tasks import scored_split, stock_settings
from pretrain.files import published_folder, write_text

log = logging.getLogger(__name__)

ESSAYS = "baber/paul_graham_essays"
ESSAYS_FILE = Path("niah", "essays.jsonl")
SPLITTER_FOLDER = "nltk_data"


def fetch_evaluation_data(folder: Path, tasks: Sequence[str] = PAPER_SUITE) -> None:
    """Each file appears whole, and one that is there is not fetched again."""
    manager = TaskManager()
    for task in tasks:
        settings = stock_settings(manager, task)
        split = scored_split(settings)
        fetch_split(settings["dataset_path"], settings.get("dataset_name"), split, folder / task / f"{split}.jsonl")
    fetch_split(ESSAYS, None, "train", folder / ESSAYS_FILE)
    if not (folder / SPLITTER_FOLDER).is_dir():
        with published_folder(folder / SPLITTER_FOLDER) as staging:
            if not nltk.download("punkt_tab", download_dir=str(staging), quiet=True):
                raise UserError(
                    "NLTK's sentence splitter, punkt_tab, could not be downloaded. Run this again to retry."
                )


def fetch_split(name: str, subset: str | None, split: str, file: Path) -> None:
    if file.exists():
        return
    if not Path(name).is_dir():
        hub.require_network(f"The dataset {name}")
    log.info("Fetching %s.", name)
    try:
        rows = datasets.load_dataset(name, subset, split=split)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(hub.refusal("dataset", name, error)) from None
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, "".join(json.dumps(row) + "\n" for row in rows))
