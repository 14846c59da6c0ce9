"""sweep-index.json, which tells a report how a sweep's runs belong together."""

from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import NewerFormat, Stored, read_stored
from pretrain.config.fields import Text

INDEX = "sweep-index.json"
INDEX_FORMAT_VERSION = 2


class _Trial(Stored):
    point: dict[str, Any]
    run: Text


class _Entry(Stored):
    variant: str = ""
    size: str | None = None
    baseline: str | None
    runs: list[Text]
    tuned_on: str | None = None
    trials: list[_Trial] = []


class _Index(Stored):
    variants: dict[str, _Entry]


def read_index(folder: Path) -> dict[str, dict[str, Any]]:
    """An entry for each rung, by its name. Version 1 had no ladders and no grids."""
    try:
        index = read_stored(folder / INDEX, INDEX_FORMAT_VERSION, _Index)
        entries = {
            name: {"variant": name, "size": None, "tuned_on": None, "trials": []} | entry
            for name, entry in index["variants"].items()
        }
        for name, entry in entries.items():
            if entry["tuned_on"] not in (None, *entries) or len({tuple(t["point"]) for t in entry["trials"]}) > 1:
                raise UserError(f"{folder / INDEX} is damaged: the grid of {name} does not add up.")
    except NewerFormat:
        raise
    except UserError as error:
        raise UserError(f"{error} Delete it and run the sweep again, which repeats no finished work.") from None
    return entries


def update_index(folder: Path, entries: dict[str, dict[str, Any]]) -> None:
    """Variants that only an earlier sweep in this directory had are kept."""
    current = {entry["variant"] for entry in entries.values()}
    earlier = read_index(folder) if (folder / INDEX).exists() else {}
    kept = {name: entry for name, entry in earlier.items() if entry["variant"] not in current}
    write_json(folder / INDEX, {"format_version": INDEX_FORMAT_VERSION, "variants": kept | entries})
