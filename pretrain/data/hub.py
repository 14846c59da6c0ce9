"""Everything that comes from the Hugging Face hub: fetched once, then found with the network off."""

import hashlib
import json
import logging
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import validate_repo_id

from pretrain.common.deepspeed_env import lost_variables_advice
from pretrain.common.errors import UserError
from pretrain.common.files import user_path, write_json
from pretrain.common.json_files import read_json
from pretrain.config.plugin_files import EXPORTED_PREFIX

log = logging.getLogger(__name__)

Result = TypeVar("Result")

PROBE_SECONDS = 5
# The Hub's client does not wrap these errors of a dropped connection.
DOWNLOAD_ERRORS = (httpx2.HTTPError, LocalEntryNotFoundError, ConnectionError)
RETRY_PAUSES = (1, 4, 15)
TOKENIZER_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"]
TEMPLATE_FILES = ["chat_template.*", "additional_chat_templates/*.jinja"]
COMPANION_FILES = [*TOKENIZER_FILES, "sentencepiece.model", "generation_config.json", *TEMPLATE_FILES]
MODEL_FILES = [*COMPANION_FILES, "model*.safetensors*"]


def is_hub_name(name: str) -> bool:
    """Whether a name that is no local path could be a repository."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    looks_like_a_file = Path(name).suffix.lower() in (".json", ".jsonl", ".model", ".txt", ".parquet", ".gz", ".zst")
    return not looks_like_a_file and not ("/" in name and Path(name).parent.is_dir())


def require_network(missing: str, fix: str = "pretrain fetch --config CONFIG") -> None:
    """Fail within seconds where the hub's own clients would retry for minutes."""
    answered = threading.Event()

    def probe() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(constants.ENDPOINT, method="HEAD"), timeout=PROBE_SECONDS)
        except urllib.error.HTTPError:
            pass
        except OSError:
            return
        answered.set()

    if not (constants.HF_HUB_OFFLINE or os.environ.get("HF_DATASETS_OFFLINE") == "1"):
        # A thread, because no timeout covers a name look-up that hangs.
        thread = threading.Thread(target=probe, daemon=True)
        thread.start()
        thread.join(PROBE_SECONDS)
    if not answered.is_set():
        raise UserError(
            f"{missing} is neither a local path nor cached in {constants.HF_HOME}, and the Hugging Face Hub cannot be "
            f"reached from this machine. On a node with internet access and the same HF_HOME, run: {fix}"
            + lost_variables_advice("HF_HOME")
        )


def with_retries(download: Callable[[], Result]) -> Result:
    """hf_xet raises a plain RuntimeError for a busy server or a short read, which the Hub's client does not retry."""
    for pause in RETRY_PAUSES:
        try:
            return download()
        except RuntimeError as error:
            log.info("A download failed, and is tried again in %d s: %s", pause, str(error)[:200])
            time.sleep(pause)
    try:
        return download()
    except RuntimeError as error:
        raise ConnectionError(error) from None


def snapshot(
    name: str, patterns: Sequence[str], needed: str, what: str, fix: str = "pretrain fetch --config CONFIG"
) -> Path:
    """The directory of a model repository's files, downloaded if this is the first time.

    Without a network, what another program has cached will do if it has a file that matches `needed`.
    """
    record = record_path("model", name, *patterns)
    if (known := recorded(record)) is None:
        try:
            require_network(f"The {what} {name}", fix)
        except UserError:
            if cached := _cached_by_others(name, needed):
                return cached
            raise
        try:
            folder = Path(with_retries(lambda: huggingface_hub.snapshot_download(name, allow_patterns=list(patterns))))
        except DOWNLOAD_ERRORS as error:
            raise UserError(refusal(what, name, error)) from None
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        if not files:
            raise UserError(f"The Hub repository {name} has no {what} files.")
        known = write_record(record, folder.name, files)
    return cache_folder() / f"models--{name.replace('/', '--')}" / "snapshots" / known["commit"]


def _cached_by_others(name: str, needed: str) -> Path | None:
    with suppress(LocalEntryNotFoundError):
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=needed, local_files_only=True))
        return folder if any(folder.glob(needed)) else None
    return None


def model_folder(name: str) -> Path:
    path = user_path(name)
    if path.is_dir():
        return path
    if path.exists() or not is_hub_name(name):
        raise UserError(f"There is no model directory {name}.")
    folder = snapshot(name, MODEL_FILES, "*.safetensors", "model", "this command again")
    if (folder / "config.json").is_file() and read_json(folder / "config.json").get("plugins"):
        return snapshot(name, [*MODEL_FILES, f"{EXPORTED_PREFIX}*.py"], "*.safetensors", "model", "this command again")
    return folder


def refusal(what: str, name: str, error: Exception) -> str:
    reason = " ".join(str(error).split())[:400]
    return (
        f"Could not download the {what} {name}: {reason}\nCheck the path or name. Running the command again resumes "
        "the download."
    )


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def record_path(*key: str | None) -> Path:
    folder = Path(constants.HF_HOME) / "pretrain"
    return folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"


def recorded(record: Path) -> dict[str, Any] | None:
    """What a complete fetch left, if it is all still there."""
    known = read_json(record) if record.exists() else None
    return known if known and all((cache_folder() / file).exists() for file in known["files"]) else None


def write_record(record: Path, commit: str, files: Sequence[Path]) -> dict[str, Any]:
    known = {"format_version": 1, "commit": commit, "files": [str(file.relative_to(cache_folder())) for file in files]}
    record.parent.mkdir(parents=True, exist_ok=True)
    write_json(record, known)
    return known
