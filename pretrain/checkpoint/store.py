"""Checkpoint directories: their names, their description, their checksums, and which to keep."""

import dataclasses
import hashlib
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from pretrain.config.load import validate
from pretrain.config.schema import CheckpointConfig, RunConfig
from pretrain.errors import UserError
from pretrain.files import sync, write_json
from pretrain.json_files import check_format_version, read_json

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT_VERSION = 3
DESCRIPTION = "checkpoint.json"
CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class TrainState:
    """How far a run has come. The position in the data follows from `tokens`."""

    step: int = 0
    tokens: int = 0
    # Steps that were not skipped, which is Adam's own count.
    updates: int = 0
    skipped_in_a_row: int = 0
    # Spent in the steps themselves, over all starts. Each start's first step compiles, and is left out.
    train_seconds: float = 0.0


@dataclass(frozen=True)
class CheckpointMetadata:
    train_state: TrainState
    config: RunConfig
    data_fingerprint: str


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def staging_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f".step-{step:08d}.partial"


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Published checkpoints by step, newest first."""
    matches = [(re.fullmatch(r"step-(\d+)", path.name), path) for path in (run / "checkpoints").glob("step-*")]
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint's files, if anything. torch itself would load a flipped bit silently."""
    try:
        expected = read_json(folder / CHECKSUMS)
    except (UserError, FileNotFoundError):
        return f"{CHECKSUMS} is missing or invalid"
    if missing := [name for name in {DESCRIPTION, ".metadata", *expected} if not _listed_file(folder, name, expected)]:
        return f"{missing[0]} is missing"
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(expected, pool.map(checksum, [folder / name for name in expected]), strict=True))
    return next((f"{name} does not match its checksum" for name in expected if found[name] != expected[name]), None)


def _listed_file(folder: Path, name: str, listed: dict[str, Any]) -> bool:
    return name in listed and (folder / name).is_file()


def newest_usable(run: Path) -> tuple[Path | None, list[Path]]:
    """The newest checkpoint that matches its checksums, and the damaged ones after it."""
    damaged: list[Path] = []
    for folder in checkpoints_in(run).values():
        if (problem := damage(folder)) is None:
            return folder, damaged
        log.warning("The checkpoint %s is damaged: %s.", folder, problem)
        damaged.append(folder)
    return None, damaged


def read_metadata(folder: Path) -> CheckpointMetadata:
    content = read_json(folder / DESCRIPTION)
    check_format_version(content, CHECKPOINT_FORMAT_VERSION, folder / DESCRIPTION)
    if content["format_version"] == 1:
        content["config"]["parallel"]["table_update"] = "dense"  # the only kind that it had
    config = validate(content["config"], str(folder / DESCRIPTION))
    return CheckpointMetadata(TrainState(**content["position"]), config, content["data_fingerprint"])


def publish(staging: Path, run: Path, metadata: CheckpointMetadata, known_checksums: dict[str, str]) -> Path:
    """Add the description and the checksums, then give the directory its name in one step."""
    content = {
        "format_version": CHECKPOINT_FORMAT_VERSION,
        "position": dataclasses.asdict(metadata.train_state),
        "data_fingerprint": metadata.data_fingerprint,
        "config": metadata.config.model_dump(),
    }
    write_json(staging / DESCRIPTION, content)
    checksums = dict(known_checksums)
    for path in staging.rglob("*"):
        if (name := str(path.relative_to(staging))) not in checksums:
            sync(path)
            if path.is_file():
                checksums[name] = checksum(path)
    write_json(staging / CHECKSUMS, dict(sorted(checksums.items())))
    sync(staging)
    folder = staging.rename(step_folder(run, metadata.train_state.step))
    sync(folder.parent)
    return folder


def prune(run: Path, settings: CheckpointConfig) -> None:
    for step, folder in list(checkpoints_in(run).items())[settings.keep :]:
        if not (settings.is_milestone(step) or _saved_as_milestone(folder, step)):
            # Renamed first, so that a kill never leaves half a checkpoint under a good name.
            shutil.rmtree(folder.rename(staging_folder(run, step)))


def _saved_as_milestone(folder: Path, step: int) -> bool:
    """A checkpoint saved as a milestone stays one, even if a later launch sets another interval."""
    try:
        return read_metadata(folder).config.checkpoint.is_milestone(step)
    except (UserError, FileNotFoundError, KeyError, TypeError):  # damaged, and so of no use
        return False


def remove_unfinished(run: Path) -> None:
    for folder in (run / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(folder)
