"""sweep-index.json, which tells a report how a sweep's runs belong together."""

from pathlib import Path
from typing import Any

from pretrain.files import write_json
from pretrain.json_files import check_format_version, read_json

INDEX = "sweep-index.json"
INDEX_FORMAT_VERSION = 2


def read_index(folder: Path) -> dict[str, dict[str, Any]]:
    """An entry for each rung, by its name. Version 1 had no ladders and no grids."""
    index = read_json(folder / INDEX)
    check_format_version(index, INDEX_FORMAT_VERSION, folder / INDEX)
    return {
        name: {"variant": name, "size": None, "tuned_on": None, "trials": []} | entry
        for name, entry in index["variants"].items()
    }


def update_index(folder: Path, entries: dict[str, dict[str, Any]]) -> None:
    """Variants that only an earlier sweep in this directory had are kept."""
    current = {entry["variant"] for entry in entries.values()}
    earlier = read_index(folder) if (folder / INDEX).exists() else {}
    kept = {name: entry for name, entry in earlier.items() if entry["variant"] not in current}
    write_json(folder / INDEX, {"format_version": INDEX_FORMAT_VERSION, "variants": kept | entries})
