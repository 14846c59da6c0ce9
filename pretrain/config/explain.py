"""Turns the schema's validation errors into one message."""

import difflib
import functools
import json
import re
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from pretrain.config.fields import Section
from pretrain.config.schema import RunConfig

MAX_PROBLEMS = 10


def known_keys(section: type[Section] = RunConfig, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, sections included, with its type."""
    keys: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for inner in sections_in(field.annotation):
            keys |= known_keys(inner, f"{prefix}{name}.")
    return keys


def sections_in(annotation: Any) -> list[type[Section]]:
    if inner := get_args(annotation):
        return [section for part in inner for section in sections_in(part)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, Section) else []


@functools.cache
def takes_text(key: str) -> bool:
    try:
        TypeAdapter(known_keys()[key]).validate_python("any text", strict=True)
    except (KeyError, ValidationError):
        return False
    return True


def explain(error: ValidationError, schema: type[Section], origin: str) -> str:
    # A misspelt key also leaves the right one missing, so unknown keys come first.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    problems = [_problem(detail, schema) for detail in details[:MAX_PROBLEMS]]
    return f"{origin}: " + ("" if len(problems) == 1 else "\n  ") + "\n  ".join(problems)


def _problem(detail: ErrorDetails, schema: type[Section]) -> str:
    key = ".".join(map(str, detail["loc"]))
    match detail["type"]:
        case "extra_forbidden":
            return f"unknown key {key}. {_suggestion(key, detail['input'], schema)}"
        case "missing":
            return f"{key} is missing."
        case "value_error":
            return f"{key}: {detail['ctx']['error']}.".removeprefix(": ")
        case "model_type":
            return f"{key} must be a section, written {{...}}, but is {json.dumps(detail['input'])[:80]}."
    return f"{key} {detail['msg'].removeprefix('Input ')}, not {json.dumps(detail['input'])[:80]}."


def _suggestion(key: str, value: Any, schema: type[Section]) -> str:
    known = [*known_keys(schema), *(["extends"] if schema is RunConfig else [])]
    if key in known:
        return "Write it as a key within its section, without the dot."
    section, _, name = re.sub(r"\.\d+\.", ".", key).rpartition(".")
    if name in known and isinstance(value, dict):
        return f"Did you mean {name}?"
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    nearby = [f"{section}.{match}".lstrip(".") for match in difflib.get_close_matches(name, siblings, n=1)]
    if candidates := elsewhere or nearby:
        return f"Did you mean {' or '.join(candidates)}?"
    return f"The valid keys in that section are {', '.join(siblings)}."
