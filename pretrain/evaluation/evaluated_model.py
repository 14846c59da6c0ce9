"""The model under evaluation, and the result file about it."""

import importlib.metadata
import json
import logging
from pathlib import Path
from typing import Any

import pretrain
from pretrain.analysis.results import RESULT_FORMAT_VERSION
from pretrain.export.sources import is_run_or_checkpoint
from pretrain.export.writer import export
from pretrain.files import user_path, write_json
from pretrain.inference.load import Loaded, load_model
from pretrain.provenance import files_digest

log = logging.getLogger(__name__)

# Each evaluation replaces it, so it must not be a name that users give their own exports.
OWN_EXPORT = "last-scored-export"


def load_for_evaluation(name: str, out: Path, dtype: str | None) -> Loaded:
    """A run is exported first, into `out`."""
    out.mkdir(parents=True, exist_ok=True)
    if is_run_or_checkpoint(user_path(name)):
        log.info("Exporting %s to %s.", name, out / OWN_EXPORT)
        export(name, out / OWN_EXPORT, overwrite=True)
        name = str(out / OWN_EXPORT)
    loaded = load_model(name, dtype=dtype)
    if hasattr(loaded.model.config, "pretrain_version"):  # a benchmark's text is text, as a training document's is
        loaded.tokenizer.split_special_tokens = True
    return loaded


def write_result(path: Path, name: str, loaded: Loaded, content: dict[str, Any], text: str | None) -> dict[str, Any]:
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
    plain = json.loads(json.dumps(result, default=lambda value: value.item()), parse_constant=lambda _: None)
    write_json(path, plain)
    return dict(plain)
