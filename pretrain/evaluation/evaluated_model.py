"""The model under evaluation, and the result file about it."""

import importlib.metadata
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pretrain
from pretrain.common.errors import UserError
from pretrain.common.files import json_bytes, user_path
from pretrain.common.json_files import read_json
from pretrain.common.ownership import Outputs
from pretrain.common.provenance import files_digest
from pretrain.hf.export.replacing import make_room
from pretrain.hf.export.sources import is_run_or_checkpoint
from pretrain.hf.export.writer import export
from pretrain.hf.load import Loaded, load_model
from pretrain.report.results import RESULT_FILES, RESULT_FORMAT_VERSION

log = logging.getLogger(__name__)

# Each evaluation replaces it, so it must not be a name that users give their own exports.
OWN_EXPORT = "last-scored-export"


def outputs_for(out: Path, kind: str) -> Outputs:
    """Call it before the work, so that a file in the way is found early."""
    return Outputs(out, kind, RESULT_FILES[kind])


def load_for_evaluation(name: str, out: Path, dtype: str | None) -> Loaded:
    """A run is exported first, into `out`."""
    out.mkdir(parents=True, exist_ok=True)
    if is_run_or_checkpoint(user_path(name)):
        log.info("Exporting %s to %s.", name, out / OWN_EXPORT)
        make_room(out / OWN_EXPORT, [user_path(name), *_scored_earlier(out)])
        export(name, out / OWN_EXPORT, overwrite=True)
        name = str(out / OWN_EXPORT)
    return _load(name, dtype, gpu=0)


def copy_for_evaluation(loaded: Loaded, dtype: str | None, gpu: int) -> Loaded:
    return _load(str(loaded.folder), dtype, gpu)


def _load(name: str, dtype: str | None, gpu: int) -> Loaded:
    loaded = load_model(name, dtype=dtype, gpu=gpu)
    if hasattr(loaded.model.config, "pretrain_version"):  # a benchmark's text is text, as a training document's is
        loaded.tokenizer.split_special_tokens = True
    return loaded


def _scored_earlier(out: Path) -> Iterator[Path]:
    for kind in RESULT_FILES:
        with suppress(UserError, FileNotFoundError):
            yield user_path(str(read_json(out / f"{kind}.json").get("model")))


def result_about(name: str, loaded: Loaded, content: dict[str, Any], text: str | None) -> dict[str, Any]:
    """`text` is a digest of the local files that were scored."""
    origin = loaded.origin or {"checkpoint": None, "model": files_digest(sorted(loaded.folder.glob("*.safetensors")))}
    libraries = {library: importlib.metadata.version(library) for library in ("lm_eval", "transformers", "torch")}
    result = {
        "format_version": RESULT_FORMAT_VERSION,
        "model": name,
        "made_from": {**origin, "text": text},
        "training_state": getattr(loaded.model.config, "training_state", None),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "versions": {"pretrain": pretrain.__version__, **libraries},
        **content,
    }
    # lm-eval's results hold NumPy numbers and may hold NaN, and JSON has neither.
    return dict(json.loads(json.dumps(result, default=lambda value: value.item()), parse_constant=lambda _: None))


def write_result(outputs: Outputs, result: dict[str, Any], beside: Mapping[str, bytes] | None = None) -> None:
    """The score of other weights or text is set aside, since they may be gone."""
    files = {f"{outputs.kind}.json": json_bytes(result), **(beside or {})}
    outputs.publish(files, result["made_from"], lambda earlier: earlier == result["made_from"])
