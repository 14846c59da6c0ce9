"""The config that a run keeps in its own directory. A run is where it lies, whatever run_dir it was started with."""

import filecmp
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.json_files import JSON_ERRORS, NewerFormat, read_json
from pretrain.config.plugin_files import copies_in

log = logging.getLogger(__name__)

# The second is what a sweep asked for.
OWN_CONFIGS = ("config.json", "requested.json")


def is_run(folder: Path) -> bool:
    return (folder / "status.json").exists() or has_been_launched(folder)


def has_been_launched(folder: Path) -> bool:
    has_own_file = (folder / "starts.jsonl").exists() or (folder / "lock").exists()
    return has_own_file or any(folder.glob("checkpoints/step-*/checkpoint.json"))


def keeps_plugin_copies(folder: Path) -> bool:
    """Whether it is a run, a checkpoint or a job, or what is left of one that was sent with only some of its files."""
    if is_run(folder) or any((folder / name).exists() for name in ("job.sbatch", "checkpoint.json")):
        return True
    if (folder / "metrics.jsonl").exists():
        return any((folder / name).exists() for name in OWN_CONFIGS)
    return any(_is_beside_its_copies(folder / name) for name in OWN_CONFIGS)


def _is_beside_its_copies(config: Path) -> bool:
    """A user's own project may have a config.json and a plugins directory too."""
    with suppress(UserError, OSError, TypeError):
        settings = read_json(config)
        entries = [settings["plugins"]] if isinstance(settings.get("plugins"), str) else settings.get("plugins", [])
        pairs = zip(map(user_path, entries), map(Path, copies_in(config.parent, entries)), strict=True)
        are_copies = [copy.is_file() and (not named.is_file() or filecmp.cmp(named, copy)) for named, copy in pairs]
        return "format_version" in settings and any(are_copies)
    return False


def is_own_config(path: Path) -> bool:
    return path.name in OWN_CONFIGS and is_run(path.parent)


def read_own_config(path: Path) -> dict[str, Any]:
    try:
        settings = read_json(path)
    except NewerFormat:
        raise
    except (UserError, FileNotFoundError):
        # A file that still ends as it was written has been edited, and its author needs the error.
        last_line = path.read_bytes().rstrip().rpartition(b"\n")[2] if path.exists() else b""
        is_cut = last_line.startswith(b" ") or not last_line.endswith(b"}")
        if not is_cut or (saved := _config_of_newest_checkpoint(path.parent)) is None:
            raise
        log.warning("%s is missing or cut off, so the config of the newest checkpoint is used.", path)
        return saved | {"run_dir": str(path.parent)}
    used = [
        config.get("run_dir") for start in starts_of(path.parent) if isinstance(config := start.get("config"), dict)
    ]
    # A run writes both keys, so a file without them is the user's own, and so is a run_dir that no launch has used.
    is_users = not {"format_version", "run_dir"} <= settings.keys() or (used and settings["run_dir"] not in used)
    return settings if is_users else settings | {"run_dir": str(path.parent)}


def starts_of(run: Path) -> list[dict[str, Any]]:
    """The lines of starts.jsonl that can be read."""
    path, starts = run / "starts.jsonl", []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(*JSON_ERRORS):
            starts.append(json.loads(line))
    return [start for start in starts if isinstance(start, dict)]


def _config_of_newest_checkpoint(run: Path) -> dict[str, Any] | None:
    for path in sorted(run.glob("checkpoints/step-*/checkpoint.json"), reverse=True):
        with suppress(UserError):
            if isinstance(config := read_json(path).get("config"), dict):
                return config
    return None
