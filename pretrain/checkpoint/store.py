"""Checkpoint directories: their names, their description, and their checksums."""

import dataclasses
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.checkpoint.tensor_index import TENSOR_INDEX, why_unreadable
from pretrain.common.errors import UserError
from pretrain.common.files import sync, write_json
from pretrain.common.json_files import Stored, read_json, read_stored
from pretrain.common.provenance import Origin, changed_files, checksum, digest
from pretrain.config.load import validate
from pretrain.config.plugin_digest import stored_plugin_origin
from pretrain.config.schema import RunConfig
from pretrain.data.place import DataPlace

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT_VERSION = 6
DESCRIPTION = "checkpoint.json"
CHECKSUMS = "checksums.json"
TOKEN_CLASSES = "token_classes.txt"


@dataclass(frozen=True)
class TrainState:
    """How far a run has come."""

    step: int = 0
    tokens: int = 0
    # Steps that were not skipped, which is Adam's own count.
    updates: int = 0
    # Because their gradient was not finite.
    skipped_in_a_row: int = 0
    # Spent in the steps themselves, over all starts. Each start's first step compiles, and is left out.
    train_seconds: float = 0.0
    # The size of the steps in which the learning-rate schedule counts. It outlasts a change of batch.
    # 0 stands for the config's.
    schedule_tokens_per_step: int = 0
    # The step of its parent that it went on from.
    branched_at: int = 0


class Branch(Stored):
    """Where a run branched off."""

    parent: str
    # The parent's in W&B.
    parent_id: str | None
    step: int
    # The `state_digest` of the checkpoint.
    state: str


class Rewind(Stored):
    """A spike that the run has left behind, by going back and passing over some batches."""

    spike_step: int
    noticed_at: int
    to_step: int
    batches: list[int]
    # Counted from 1 in each place.
    attempt: int


@dataclass(frozen=True)
class CheckpointMetadata:
    train_state: TrainState
    config: RunConfig
    origin: Origin
    # A sentence for each change that makes the run differ from one that had this config from the start.
    changes: Sequence[str] = ()
    branch: Branch | None = None
    # The fingerprint of each corpus of the last step's phase. Empty before format version 5.
    corpora: Sequence[str] = ()
    place: DataPlace = dataclasses.field(default_factory=DataPlace)
    # Their batches are among the config's data.skip_batches.
    rewinds: Sequence[Rewind] = ()
    # The loss and gradient norm of the last steps, for optimizer.skip_spikes.
    recent: Sequence[Sequence[float]] = ()

    @property
    def phase_config(self) -> RunConfig:
        """Of the last step."""
        return self.config.by_phase[self.place.phase]


class _Description(Stored):
    position: dict[str, int | float]
    data_fingerprint: str
    config: dict[str, Any]
    made_from: dict[str, Any] = {}
    changes: list[str] = []
    branch: Branch | None = None
    corpora: list[str] = []
    place: DataPlace = DataPlace()
    rewinds: list[Rewind] = []
    recent: list[list[float]] = []


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def staging_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f".step-{step:08d}.partial"


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Published checkpoints by step, newest first."""
    matches = [(re.fullmatch(r"step-([0-9]+)", path.name), path) for path in (run / "checkpoints").glob("step-*")]
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint's files, if anything. torch itself would load a flipped bit silently."""
    try:
        expected = read_json(folder / CHECKSUMS)
    except (UserError, FileNotFoundError):
        return f"{CHECKSUMS} is missing or invalid"
    changes = changed_files(folder, dict.fromkeys((DESCRIPTION, TENSOR_INDEX), "") | expected)
    return next(iter(changes.values())) if changes else why_unreadable(folder)


def has_sound_description(folder: Path) -> bool:
    try:
        return not changed_files(folder, {DESCRIPTION: read_json(folder / CHECKSUMS).get(DESCRIPTION, "")})
    except (UserError, FileNotFoundError):
        return False


def digest_of(folder: Path) -> str | None:
    """Identifies a checkpoint by its contents, without reading them. None if it has no checksums."""
    try:
        return digest(read_json(folder / CHECKSUMS))
    except (UserError, FileNotFoundError):
        return None


def state_digest(folder: Path) -> str:
    """Identifies its weights and optimizer state alone, as this layout stores them."""
    return digest(
        sorted(checksum for name, checksum in read_json(folder / CHECKSUMS).items() if name.endswith(".distcp"))
    )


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
    content = read_stored(folder / DESCRIPTION, CHECKPOINT_FORMAT_VERSION, _Description)
    if content["format_version"] == 1:
        content["config"]["parallel"]["table_update"] = "dense"  # the only kind that it had
    if content["format_version"] == 5 and (branch := content.get("branch")):
        content["place"], content["position"]["branched_at"] = {"history": branch["data"]}, branch["step"]
    saved = described_by(content, str(folder / DESCRIPTION))
    return dataclasses.replace(saved, origin=stored_plugin_origin(folder, saved.config) | dict(saved.origin))


def described_by(content: dict[str, Any], source: str) -> CheckpointMetadata:
    config = validate(content["config"], source)
    position = {"schedule_tokens_per_step": config.tokens_per_step} | content["position"]
    origin = content.get("made_from", {"initial weights": None} if config.train.init_from is None else {})
    origin |= {"data fingerprint": content["data_fingerprint"]}
    stored = _Description.model_validate(content)
    course = stored.changes, stored.branch, stored.corpora, stored.place, stored.rewinds, stored.recent
    return CheckpointMetadata(TrainState(**position), config, origin, *course)


def description_of(metadata: CheckpointMetadata) -> dict[str, Any]:
    return {
        "format_version": CHECKPOINT_FORMAT_VERSION,
        "position": dataclasses.asdict(metadata.train_state),
        "data_fingerprint": metadata.origin["data fingerprint"],
        "made_from": metadata.origin,
        "changes": list(metadata.changes),
        "branch": metadata.branch and metadata.branch.model_dump(),
        "corpora": list(metadata.corpora),
        "place": metadata.place.model_dump(),
        "rewinds": [rewind.model_dump() for rewind in metadata.rewinds],
        "config": metadata.config.model_dump(),
        "recent": list(metadata.recent),
    }


def publish(staging: Path, run: Path, metadata: CheckpointMetadata, known_checksums: dict[str, str]) -> Path:
    """Add the description and the checksums, then give the directory its name in one step."""
    write_json(staging / DESCRIPTION, description_of(metadata))
    checksums = dict(known_checksums)
    for path in staging.rglob("*"):
        # An earlier try may have left the file of checksums.
        if (name := str(path.relative_to(staging))) not in (*known_checksums, CHECKSUMS):
            sync(path)
            if path.is_file():
                checksums[name] = checksum(path)
    write_json(staging / CHECKSUMS, dict(sorted(checksums.items())))
    sync(staging)
    folder = staging.rename(step_folder(run, metadata.train_state.step))
    sync(folder.parent)
    return folder


def remove_unfinished(run: Path) -> None:
    for folder in (run / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(folder)
