"""Reads YAML 1.2 settings as the JSON that they stand for."""

import json
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.json_files import JSON_ERRORS, bounded_int, is_too_deep, json_error, read_json

MAX_YAML_BYTES = 2**19
# An alias can stand for a value that is made of aliases, so a small file can stand for a huge one.
MAX_EXPANDED_BYTES = 2**22


def read_settings(path: Path) -> dict[str, Any]:
    """A file that a user wrote: YAML if its name says so, and otherwise JSON."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_YAML_BYTES >> 10} KiB for YAML. Use JSON for larger files.")
    # Only here, so that a node without it still trains from JSON.
    from ruamel.yaml import YAML, SafeConstructor, YAMLError

    class DatesAsText(SafeConstructor):
        pass

    DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = DatesAsText
    try:
        content = _as_json(reader.load(path), path)
    except RecursionError as error:
        raise json_error(path, error) from None
    except (YAMLError, TypeError, LookupError, OverflowError, AssertionError, *JSON_ERRORS) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{place}: the YAML is invalid ({' '.join(cause.split())[:200]}).") from None
    if is_too_deep(content):
        raise json_error(path, RecursionError())
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold keys and values, as in `seed: 1`.")
    return content


def _as_json(content: Any, path: Path) -> Any:
    text = bytearray()
    for piece in json.JSONEncoder().iterencode(content):
        text += piece.encode()
        if len(text) > MAX_EXPANDED_BYTES:
            raise UserError(f"With its aliases filled in, {path} is over the limit of {MAX_EXPANDED_BYTES >> 20} MiB.")
    return json.loads(text, parse_int=bounded_int)
