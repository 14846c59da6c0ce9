"""What comes with a model beside its weights: its tokenizer, stop tokens, chat templates and generation settings.

A run that starts from a model keeps those files in every checkpoint, so that its export has them too.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.files import json_bytes, text_bytes
from pretrain.common.json_files import read_json
from pretrain.config.schema import RunConfig
from pretrain.data import hub, tokenizer
from pretrain.data.leading_space import only_at_the_start
from pretrain.data.tokenizer import TokenizerFiles
from pretrain.hf.folder.reader import weights_digest

INITIAL_MODEL, CHAT_TEMPLATE = "initial-model", "chat_template.jinja"
# transformers reads this after tokenizer_config.json, which therefore stays as the data has it.
SPECIAL_TOKENS = "special_tokens_map.json"


def inherited_folder(checkpoint: Path) -> Path | None:
    """Earlier releases kept no copy, so for their checkpoints it is the initial model itself, if that is unchanged."""
    if (checkpoint / INITIAL_MODEL).is_dir():
        return checkpoint / INITIAL_MODEL
    saved = store.read_metadata(checkpoint)
    with suppress(UserError):
        if name := saved.config.train.init_from:
            folder = hub.model_folder(name)
            return folder if saved.origin.get("initial weights") == weights_digest(folder) else None
    return None


def inherited_files(config: RunConfig, checkpoint: Path | None) -> dict[str, bytes]:
    """By their names in a checkpoint."""
    if checkpoint:
        folder = inherited_folder(checkpoint)
    else:
        folder = hub.model_folder(config.train.init_from) if config.train.init_from else None
    return {f"{INITIAL_MODEL}/{name}": content for name, content in _files(folder, hub.COMPANION_FILES).items()}


def settings_in(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).is_file() else {}


def has_tokenizer(folder: Path | None) -> bool:
    return bool(folder and any(any(folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*")))


def has_space_after_special_tokens(folder: Path | None) -> bool:
    """As the exports of earlier releases have."""
    definition = _files(folder, [tokenizer.DEFINITION]).get(tokenizer.DEFINITION)
    return definition is not None and only_at_the_start(definition) != definition


def chat_templates(folder: Path | None) -> dict[str, bytes]:
    """As files. Older models keep them in the tokenizer's settings."""
    inline = settings_in(folder, tokenizer.SETTINGS).get("chat_template") or {}
    if isinstance(inline, list):
        inline = {entry["name"]: entry["template"] for entry in inline}
    files = {}
    for name, template in ({"default": inline} if isinstance(inline, str) else inline).items():
        named = "additional_chat_templates/{}.jinja".format(re.sub(r"[^\w-]", "_", name))
        files[CHAT_TEMPLATE if name == "default" else named] = text_bytes(template)
    return files | _files(folder, hub.TEMPLATE_FILES)


def special_tokens(folder: Path | None, files: TokenizerFiles) -> dict[str, bytes]:
    """A file with the roles that the folder gives to tokens, where those differ from the roles in `files`."""
    known, current = Tokenizer.from_str(files[tokenizer.DEFINITION].decode()), tokenizer.settings_of(files)
    roles: dict[str, Any] = {}
    for key, value in (settings_in(folder, tokenizer.SETTINGS) | settings_in(folder, SPECIAL_TOKENS)).items():
        # The BOS token is part of how the training text was encoded.
        if key == "bos_token" or not key.endswith(("_token", "_special_tokens")) or value == current.get(key):
            continue
        if isinstance(value, list) and (tokens := [_text(token) for token in value if _has(known, token)]):
            roles["additional_special_tokens"] = tokens
        elif _has(known, value) and _text(value) != current.get(key):
            roles[key] = _text(value)
    return {SPECIAL_TOKENS: json_bytes(roles)} if roles else {}


def stop_tokens(given: int | list[int] | None, end_of_text: int) -> int | list[int]:
    """The model's own, and the one that ended its training documents."""
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if given is not None and end_of_text in ids:
        return given
    return [*ids, end_of_text] if ids else end_of_text


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _has(known: Tokenizer, token: Any) -> bool:
    return isinstance(_text(token), str) and known.token_to_id(_text(token)) is not None


def _files(folder: Path | None, patterns: list[str]) -> dict[str, bytes]:
    if folder is None:
        return {}
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
