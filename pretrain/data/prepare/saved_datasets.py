"""The files of a directory that `datasets` wrote with `save_to_disk`."""

import logging
from pathlib import Path

from pretrain.common.errors import UserError
from pretrain.common.json_files import Stored, check_shape, read_json

log = logging.getLogger(__name__)

SPLIT_LIST, FILE_LIST = "dataset_dict.json", "state.json"


class _Splits(Stored):
    splits: list[str]


class _File(Stored):
    filename: str


class _Files(Stored):
    files: list[_File]


def is_saved_dataset(folder: Path) -> bool:
    return (folder / SPLIT_LIST).is_file() or all((folder / n).is_file() for n in (FILE_LIST, "dataset_info.json"))


def training_files(folder: Path) -> list[Path]:
    """Only those that are listed. The directory may also hold the cached results of `map` and `filter`."""
    if (folder / SPLIT_LIST).is_file():
        check_shape(listed := read_json(folder / SPLIT_LIST), _Splits, folder / SPLIT_LIST)
        require_training_split(folder, listed["splits"])
        folder /= "train"
    files = read_json(folder / FILE_LIST).get("_data_files")
    check_shape({"files": files}, _Files, folder / FILE_LIST)
    return [folder / file["filename"] for file in files or ()]


def require_training_split(dataset: object, splits: list[str]) -> None:
    """Also says what is left out."""
    others = ", ".join(split for split in splits if split != "train")
    if "train" not in splits:
        raise UserError(
            f"The dataset {dataset} has no train split, only {others}. Name the files of one as the source."
        )
    if others:
        log.info("Reading the train split of %s, and leaving out: %s.", dataset, others)
