"""The files of a Hub dataset, at a pinned commit."""

from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm import tqdm

from pretrain.data import hub
from pretrain.errors import UserError
from pretrain.files import read_json, write_json


def dataset_files(name: str, subset: str | None, revision: str | None) -> tuple[list[Path], str]:
    """A Hub dataset's training files and their commit. The first fetch pins the commit for all later commands."""
    record = hub.record_path("dataset", name, subset, revision)
    if (known := hub.recorded(record)) is None:
        hub.require_network(f"The dataset {name}")
        pin = record.with_suffix(".pin")
        # An interrupted fetch goes on at the commit it began with.
        urls = listed_files(name, subset, read_json(pin)["commit"] if pin.exists() else revision)
        remote: list[Any] = [huggingface_hub.HfFileSystem().resolve_path(url) for url in urls]
        commit = remote[0].revision
        write_json(pin, {"commit": commit})
        try:
            files = [
                Path(huggingface_hub.hf_hub_download(name, file.path_in_repo, repo_type="dataset", revision=commit))
                for file in tqdm(remote, desc=f"fetching {name}", unit="file", disable=None)
            ]
        except hub.DOWNLOAD_ERRORS as error:
            raise UserError(hub.refusal("dataset", name, error)) from None
        known = hub.write_record(record, commit, files)
    return [hub.cache_folder() / file for file in known["files"]], known["commit"]


def listed_files(name: str, subset: str | None, revision: str | None) -> list[str]:
    """The training files that a dataset's card names, for a Hub name or a directory laid out like one."""
    import datasets

    try:
        splits = datasets.load_dataset_builder(name, subset, revision=revision).config.data_files
    except (OSError, ValueError, RuntimeError, *hub.DOWNLOAD_ERRORS) as error:
        raise UserError(hub.refusal("dataset", name, error)) from None
    if "train" not in splits:
        raise UserError(f"The dataset {name} has no train split, only {', '.join(map(str, splits))}.")
    return list(splits["train"])
