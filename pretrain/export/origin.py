"""What an export was made from, and whether it is still as it was written."""

import logging
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.json_files import read_json
from pretrain.provenance import MODEL_CODE, RECORD, Origin, changed_files, digest, read_record, write_record

log = logging.getLogger(__name__)

# In config.json, so that it outlasts fine-tuning and `save_pretrained`.
MODEL_CODE_KEY = "model_code"


def record_export(folder: Path, origin: Origin) -> None:
    """The model card is there to be edited."""
    write_record(folder, "export", origin, (file for file in folder.iterdir() if file.name != "README.md"))


def recorded_model_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {MODEL_CODE: settings[MODEL_CODE_KEY]} if settings.get(MODEL_CODE_KEY) else {}


def origin_and_changes(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Reads every file. Both are empty for a model that `pretrain export` did not write, or wrote without a record."""
    if (record := read_record(folder)) is None:
        return {}, {}
    return record["made_from"] | {"model": digest(record["files"])}, changed_files(folder, record["files"])


def verified_origin(folder: Path) -> dict[str, Any]:
    """Empty unless the export is as it was written. Damaged weights are refused."""
    if "transformers_version" in read_json(folder / "config.json"):  # `save_pretrained` has written over it
        return {}
    origin, changes = origin_and_changes(folder)
    if weights := [change for name, change in changes.items() if name.endswith(".safetensors")]:
        raise UserError(
            f"{folder} is damaged: {weights[0]}. Copy or export the model again. If you changed the weights "
            f"deliberately, delete {folder / RECORD}."
        )
    if changes:
        log.warning("%s has been edited since it was exported: %s.", folder, ", ".join(changes))
    return {} if changes else origin
