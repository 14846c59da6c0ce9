"""Reads JSON within limits, and names the file and line of whatever is wrong with it."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from pretrain.common.errors import UserError, not_utf8

MAX_JSON_BYTES = 64 * 2**20
MAX_NESTING = 100
# A longer whole number cannot be turned into a float.
MAX_DIGITS = 300
# What `json` raises for text that it cannot read.
JSON_ERRORS = (ValueError, RecursionError)


class NewerFormat(UserError):
    """A later release wrote the file. It is not damaged, so it must not be replaced."""


class Stored(BaseModel):
    """The keys that a reader needs in a file that pretrain wrote."""

    model_config = ConfigDict(strict=True)


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise UserError(f"{path} has the key {key!r} twice in one object. Remove one of them.")
            members[key] = value
        return members

    with path.open("rb") as file:
        stored = file.read(MAX_JSON_BYTES + 1)
    if len(stored) > MAX_JSON_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB for a settings file. Check that it is the right "
            "file."
        )
    try:
        content = json.loads(stored, object_pairs_hook=without_repeats, parse_int=bounded_int)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    except JSON_ERRORS as error:
        raise json_error(path, error) from None
    if is_too_deep(content):
        raise json_error(path, RecursionError())
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, {{...}}.")
    return content


def read_stored(path: Path, newest: int, shape: type[Stored]) -> dict[str, Any]:
    content = read_json(path)
    check_format_version(content, newest, path)
    check_shape(content, shape, path)
    return content


def check_format_version(content: dict[str, Any], newest: int, path: Path) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so pretrain did not write it.")
    if version > newest:
        raise NewerFormat(
            f"{path} has format version {version}, but this release reads only versions up to {newest}. Upgrade "
            "pretrain."
        )


def check_shape(content: Any, shape: type[Stored], place: object) -> None:
    try:
        shape.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = "is missing" if detail["type"] == "missing" else "has a value that pretrain does not write"
        raise UserError(f"{place} is damaged: {'.'.join(map(str, detail['loc'])) or 'it'} {problem}.") from None


def bounded_int(digits: str) -> int:
    if len(digits.lstrip("-")) > MAX_DIGITS:
        raise ValueError("too many digits")
    return int(digits)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [inner for items in nested for inner in items]
    return any(isinstance(item, dict | list) for item in level)


def json_error(path: object, error: Exception, first_line: int | None = None) -> UserError:
    """`first_line` is where the text that was parsed begins, if that is only a part of the file."""
    if isinstance(error, json.JSONDecodeError):
        line = (first_line or 1) + error.lineno - 1
        return UserError(f"{path}, line {line}: the JSON is invalid ({error.msg}, column {error.colno}).")
    place = f"{path}, line {first_line}" if first_line else path
    if isinstance(error, RecursionError):
        return UserError(f"{place} is nested more than {MAX_NESTING} levels deep.")
    return UserError(f"{place} has a number of over {MAX_DIGITS} digits.")
