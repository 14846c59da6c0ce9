"""What an export was made from, and whether it is still as it was written."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.json_files import read_json
from pretrain.common.ownership import files_in, own_files
from pretrain.common.provenance import (
    CONTEXT_CODE,
    MODEL_CODE,
    RECORD,
    Origin,
    changed_files,
    checksums_in,
    differences,
    digest,
    indented,
    read_record,
    write_record,
)
from pretrain.data import tokenizer
from pretrain.hf.folder.reader import architecture_of

log = logging.getLogger(__name__)

# In config.json, so that it outlasts fine-tuning and `save_pretrained`.
MODEL_CODE_KEYS = {MODEL_CODE: "model_code", CONTEXT_CODE: "context_code"}
MODEL_CARD = "README.md"


def record_export(folder: Path, origin: Origin) -> None:
    """The model card is there to be edited."""
    files = checksums_in(folder, files_in(folder))
    card = {MODEL_CARD: files.pop(MODEL_CARD)}
    write_record(folder / RECORD, "export", origin, files, card, _computation(folder))


def is_as_exported(folder: Path) -> bool:
    """Nothing has been edited, damaged or added, apart from the model card."""
    return RECORD in (own := own_files(folder)) and files_in(folder) - {MODEL_CARD} <= own


def recorded_model_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {entry: settings[key] for entry, key in MODEL_CODE_KEYS.items() if settings.get(key)}


def origin_and_changes(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Reads every file. Both are empty for a model that `pretrain export` did not write, or wrote without a record."""
    if (record := read_record(folder)) is None:
        return {}, {}
    return record["made_from"] | {"model": digest(record["files"])}, changed_files(folder, record["files"])


def verified_origin(folder: Path) -> dict[str, Any]:
    """Empty unless the export is as it was written. It is refused if its weights would compute something else."""
    origin, changes = origin_and_changes(folder)
    weights = [change for name, change in changes.items() if name.endswith(".safetensors")]
    if weights and "transformers_version" in read_json(folder / "config.json"):  # `save_pretrained` wrote over it
        return {}
    deliberately = f"If you changed it deliberately, delete {folder / RECORD}."
    if weights:
        raise UserError(f"{folder} is damaged: {weights[0]}. Copy or export the model again. {deliberately}")
    if not changes:
        return origin
    # An earlier release's record has no such entry, so only the model's code and the tensors' shapes are checked.
    recorded = (read_record(folder) or {}).get("computes")
    if recorded and (lines := differences(recorded, _computation(folder))):
        raise UserError(
            f"{folder} has been edited, and no longer matches its weights:{indented(lines)}\nUndo the edit. "
            + deliberately
        )
    log.info("%s has been edited (%s), so its scores do not count as its run's.", folder, ", ".join(changes))
    return {}


def _computation(folder: Path) -> dict[str, Any]:
    """Without RoPE's scaling, which users add for a longer context."""
    settings = read_json(folder / "config.json")
    fields = dataclasses.asdict(architecture_of(settings, folder / "config.json"))
    fields |= {"tie_embeddings": bool(settings.get("tie_word_embeddings"))}
    if (folder / tokenizer.DEFINITION).exists():
        fields |= {"vocabulary": tokenizer.vocabulary_digest(folder, settings.get("tokenizer_size"))}
    return dict(json.loads(json.dumps(fields)))
