"""What an export is made from: a checkpoint, or another model directory."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain.checkpoint import store
from pretrain.checkpoint.model_code import require_same_model_code
from pretrain.checkpoint.reader import StateReader
from pretrain.common.errors import UserError
from pretrain.common.provenance import Origin
from pretrain.config.plugin_files import Plugin, copies_in, exported_plugins, read_plugins
from pretrain.data import hub
from pretrain.hf.export.model_card import data_of, phases_of, recipe_of
from pretrain.hf.folder.companions import CHAT_TEMPLATE, inherited_folder
from pretrain.hf.folder.origin import recorded_model_code, verified_origin
from pretrain.hf.folder.plugins import use_stored_plugins
from pretrain.hf.folder.reader import ModelFolder
from pretrain.model.spec.architecture import Architecture
from pretrain.runs.divergence import require_not_ruined
from pretrain.runs.schedule import Schedule
from pretrain.runs.status import read_status, spike_notes, state_phrase

log = logging.getLogger(__name__)

KEPT_SETTINGS = (
    "recipe",
    "training_data",
    "initializer_range",
    "use_cache",
    "token_classes",
    "table_location",
    "cache_kind",
)


@dataclass(frozen=True)
class Source:
    path: Path
    arch: Architecture
    # Some rows of a weight, by its name.
    rows: Callable[[str, slice], Tensor]
    folded: bool
    dtype: str
    context: int
    tokenizer: Path | None
    # Where the weights come from, for config.json and the model card.
    training: dict[str, int | str]
    origin: Origin
    # Further keys of config.json.
    settings: dict[str, Any]
    # The directory with the stop tokens, templates and generation settings that it came with.
    companions: Path | None = None
    # All that it was trained with, and those of them that the model needs.
    plugins: Sequence[Plugin] = ()
    needed_plugins: Sequence[Plugin] = ()


def is_run_or_checkpoint(path: Path) -> bool:
    return any((path / name).exists() for name in ("checkpoints", "status.json", store.DESCRIPTION, ".metadata"))


def open_source(name: str) -> Source:
    path = hub.model_folder(name)
    return _checkpoint(checkpoint_of(path)) if is_run_or_checkpoint(path) else _folder(ModelFolder(path))


def checkpoint_of(path: Path) -> Path:
    if (path / store.DESCRIPTION).exists() or (path / ".metadata").exists():
        if problem := store.damage(path):
            raise UserError(
                f"The checkpoint {path} is damaged: {problem}. Use another checkpoint, or copy this one again."
            )
        return path
    status = read_status(path)
    if status.get("state") == "diverged":
        raise UserError(
            f"The run {path} {state_phrase(status)}. To export one of its checkpoints anyway, name that directory in "
            f"{path / 'checkpoints'}."
        )
    checkpoint, _ = store.newest_usable(path)
    if checkpoint is None:
        raise UserError(f"The run {path} has no usable checkpoint yet. Train it first.")
    if status.get("state") != "finished":
        require_not_ruined(path, store.read_metadata(checkpoint), "To export a checkpoint, name its directory.")
    for note in spike_notes(path, status):
        log.warning("%s", note)
    return checkpoint


def _checkpoint(path: Path) -> Source:
    saved, reader = store.read_metadata(path), StateReader(path)
    config, train_state = saved.config, saved.train_state
    plugins = read_plugins(copies_in(path, config.plugins))
    needed_plugins = use_stored_plugins(path, plugins, config.model.architecture)
    require_same_model_code(saved.origin, config.model.architecture, path)
    if train_state.step < (last_step := Schedule(config, train_state).last_step):
        log.warning("%s is at step %d of %d, so its training had not finished.", path, train_state.step, last_step)
    # Not its steps times its batch, which may have changed.
    budget = {"train.tokens": Schedule(config, train_state).tokens(last_step)}
    data = saved.origin["data fingerprint"]
    described = {"phases": phases_of(saved)} if saved.place.phase > 1 else data_of(config, data)
    described |= {"conversations": True} if (path / "tokenizer" / CHAT_TEMPLATE).is_file() else {}
    classes = {"token_classes": (path / store.TOKEN_CLASSES).read_text()} if config.model.merge_tokens else {}
    rope = {"rope_parameters": config.model.scaled_rope} if config.model.scaled_rope else {}
    return Source(
        path=path,
        arch=config.model.architecture,
        rows=lambda name, rows: reader.rows(f"weights/{name}", rows),
        folded=False,
        dtype=config.train.dtype,
        context=saved.phase_config.data.seq_len,
        tokenizer=path / "tokenizer" if (path / "tokenizer").is_dir() else None,
        training={"step": train_state.step, "tokens": train_state.tokens, "data_fingerprint": data},
        origin={"checkpoint": store.digest_of(path)},
        settings={"recipe": recipe_of(config) | budget, "training_data": described, **rope, **classes},
        companions=inherited_folder(path),
        plugins=plugins,
        needed_plugins=needed_plugins,
    )


def _folder(folder: ModelFolder) -> Source:
    require_same_model_code(recorded_model_code(folder.settings), folder.arch, folder.path)
    if folder.table_bits:
        raise UserError(f"{folder.path} has quantised tables. Export the run or the export that it was made from.")
    checkpoint = verified_origin(folder.path).get("checkpoint")
    has_tokenizer = any(folder.path.glob("tokenizer*"))
    kept = {key: folder.settings[key] for key in KEPT_SETTINGS if folder.settings.get(key) is not None}
    return Source(
        path=folder.path,
        arch=folder.arch,
        rows=folder.rows,
        folded=folder.folded,
        dtype="bf16" if folder.tensor("model.norm.weight").dtype == torch.bfloat16 else "fp32",
        context=folder.settings.get("max_position_embeddings") or 2048,
        tokenizer=folder.path if has_tokenizer else None,
        training=folder.settings.get("training_state") or {},
        origin={"checkpoint": checkpoint},
        settings=kept | folder.settings_beyond_training,
        companions=folder.path,
        plugins=exported_plugins(folder.path),
        needed_plugins=folder.needed_plugins,
    )
