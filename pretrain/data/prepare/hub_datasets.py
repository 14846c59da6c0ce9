"""The training files of a Hub dataset at a pinned commit, or of a local copy of one."""

import glob
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub import DatasetCardData
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.repocard import metadata_load
from tqdm import tqdm

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import read_json
from pretrain.data import hub
from pretrain.data.prepare.formats import classify
from pretrain.data.prepare.saved_datasets import require_training_split

log = logging.getLogger(__name__)

CARD = "README.md"
# The Hub writes at least one of these into a dataset's card. Other Markdown files have front matter too.
CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name", "license", "language"}
CARD_ERRORS = (OSError, ValueError, TypeError, yaml.YAMLError)


def dataset_files(name: str, subset: str | None, revision: str | None) -> tuple[list[Path], str]:
    """A Hub dataset's training files and their commit. The first fetch pins the commit for all later commands."""
    record = hub.record_path("dataset", name, subset, revision)
    if (known := hub.recorded(record)) is None:
        hub.require_network(f"The dataset {name}")
        pin = record.with_suffix(".pin")
        try:
            # An interrupted fetch goes on at the commit it began with.
            revision = read_json(pin)["commit"] if pin.exists() else revision
            commit = str(huggingface_hub.dataset_info(name, revision=revision).sha)
            root = f"hf://datasets/{name}@{commit}"
            urls = _training_files(name, root, _subsets(_remote_card(name, commit)), subset)
            pin.parent.mkdir(parents=True, exist_ok=True)
            write_json(pin, {"commit": commit})
            files = [
                _download(name, commit, url.removeprefix(f"{root}/"))
                for url in tqdm(urls, desc=f"fetching {name}", unit="file", disable=None)
            ]
        except (*CARD_ERRORS, *hub.DOWNLOAD_ERRORS) as error:
            raise UserError(hub.refusal("dataset", name, error)) from None
        known = hub.write_record(record, commit, files)
    return [hub.cache_folder() / file for file in known["files"]], known["commit"]


def is_copy(folder: Path) -> bool:
    """Whether it has a dataset's card, or the file names that `push_to_hub` gives."""
    with suppress(*CARD_ERRORS):
        if CARD_KEYS & set(metadata_load(folder / CARD) or ()):
            return True
    return any(folder.glob("data/train-[0-9]*-of-[0-9]*"))


def files_of_copy(folder: Path, subset: str | None) -> list[Path]:
    root = glob.escape(str(folder.resolve()))
    try:
        subsets = _subsets(metadata_load(folder / CARD) if (folder / CARD).is_file() else None)
        if subset is None and len(subsets) > 1:
            # Often only one subset has been copied.
            copied = [
                name for name in subsets if _matches(root, subsets[name], _patterns(root, subsets[name]), "train")
            ]
            subset = copied[0] if len(copied) == 1 else None
        return [Path(file) for file in _training_files(str(folder), root, subsets, subset)]
    except CARD_ERRORS as error:
        raise UserError(f"{folder} cannot be read as a copy of a Hub dataset ({error}). Name its files.") from None


def _remote_card(name: str, commit: str) -> dict[str, Any] | None:
    try:
        return metadata_load(_download(name, commit, CARD))
    except RemoteEntryNotFoundError:
        return None


def _download(name: str, commit: str, file: str) -> Path:
    return Path(
        hub.with_retries(lambda: huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=commit))
    )


def _subsets(card: dict[str, Any] | None) -> Any:
    from datasets.utils.metadata import MetadataConfigs

    listed = DatasetCardData(configs=(card or {}).get("configs"))
    return MetadataConfigs.from_dataset_card_data(listed) or MetadataConfigs({"default": {}})


def _training_files(name: str, root: str, subsets: Any, subset: str | None) -> list[str]:
    """Not through `load_dataset_builder`, which first lists the card's first subset: for FineWeb, all of it."""
    chosen = subset or subsets.get_default_config_name()
    if chosen not in subsets:
        problem = f"has no subset {subset}" if subset else "has several subsets"
        raise UserError(f"The dataset {name} {problem}. Choose one with --subset: {', '.join(subsets)[:500]}")
    if len(subsets) > 1:
        log.info("Reading the subset %s of %s, and leaving out %d others.", chosen, name, len(subsets) - 1)
    patterns = _patterns(root, subsets[chosen])
    require_training_split(name, list(patterns))
    if not (files := _matches(root, subsets[chosen], patterns, "train")):
        raise UserError(f"The dataset {name} has no supported files at {', '.join(patterns['train'])[:200]}.")
    return files


def _base(root: str, subset: dict[str, Any]) -> str:
    return f"{root}/{subset['data_dir']}" if subset.get("data_dir") else root


def _patterns(root: str, subset: dict[str, Any]) -> dict[str, list[str]]:
    """For each split. Where the card names no files, `datasets` infers the splits from their names."""
    from datasets.data_files import EmptyDatasetError, get_data_patterns, sanitize_patterns

    try:
        return dict(sanitize_patterns(subset.get("data_files") or get_data_patterns(_base(root, subset))))
    except EmptyDatasetError:
        return {"train": ["**"]}


def _matches(root: str, subset: dict[str, Any], patterns: dict[str, list[str]], split: str) -> list[str]:
    from datasets.data_files import resolve_pattern

    files = []
    for pattern in patterns.get(split, ()):
        try:
            files += resolve_pattern(pattern, _base(root, subset))
        except FileNotFoundError:
            # A file that the card names outright must be there if the rest of its split is.
            if files and not glob.has_magic(pattern):
                raise
    return [file for file in dict.fromkeys(files) if classify(Path(file))]
