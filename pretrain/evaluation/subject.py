"""The model under evaluation, and the result file about it."""

import importlib.metadata
import json
import logging
from pathlib import Path
from typing import Any

import pretrain
from pretrain.analysis.results import RESULT_FORMAT_VERSION
from pretrain.files import write_json
from pretrain.inference.export import export
from pretrain.inference.load import Loaded, load_model
from pretrain.inference.sources import is_run_or_checkpoint

log = logging.getLogger(__name__)


def open_subject(name: str, out: Path, dtype: str | None) -> Loaded:
    """A run is exported first, to `out`/export."""
    out.mkdir(parents=True, exist_ok=True)
    if is_run_or_checkpoint(Path(name).expanduser()):
        log.info("Exporting %s to %s.", name, out / "export")
        export(name, out / "export", overwrite=True)
        name = str(out / "export")
    return load_model(name, dtype=dtype)


def harness_model(loaded: Loaded, batch_size: int, max_length: int) -> Any:
    """The tokenizer adds the special tokens that training saw."""
    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    return HFLM(
        loaded.model, tokenizer=loaded.tokenizer, backend="causal", batch_size=batch_size, max_length=max_length
    )


def write_result(path: Path, name: str, loaded: Loaded, content: dict[str, Any]) -> dict[str, Any]:
    libraries = {library: importlib.metadata.version(library) for library in ("lm_eval", "transformers", "torch")}
    result = {
        "format_version": RESULT_FORMAT_VERSION,
        "model": name,
        "training_state": getattr(loaded.model.config, "training_state", None),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "versions": {"pretrain": pretrain.__version__, **libraries},
        **content,
    }
    # lm-eval's results hold NumPy numbers and may hold NaN, and JSON has neither.
    plain = json.loads(json.dumps(result, default=lambda value: value.item()), parse_constant=lambda _: None)
    write_json(path, plain)
    return dict(plain)
