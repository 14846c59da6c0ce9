"""Reads YAML settings as the JSON that they stand for.

PyYAML's own loaders follow YAML 1.1, where 3e-4 is text, 010 is 8, `no` is false and a repeated key wins silently.
So it only parses, and the values are read here by YAML 1.2's rules.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from pretrain.errors import UserError
from pretrain.json_files import MAX_DIGITS, MAX_NESTING, read_json

MAX_YAML_BYTES = 2**19
# An alias can stand for a value that is made of aliases, so a small file can stand for a huge one.
MAX_VALUES = 10**6
WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
PLAIN_TAGS = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map"))
MERGE_KEY = "<<"


def read_settings(path: Path) -> dict[str, Any]:
    """A file that a user wrote: YAML if its name says so, and otherwise JSON."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    with path.open("rb") as file:
        stored = file.read(MAX_YAML_BYTES + 1)
    if len(stored) > MAX_YAML_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_YAML_BYTES >> 10} KiB for YAML. Use JSON for larger files.")
    try:
        root = yaml.compose(stored, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{path}, line {line}: the YAML is invalid ({cause}).{_pasted_space_hint(stored)}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested more than {MAX_NESTING} levels deep.") from None
    except (ValueError, OverflowError):
        raise UserError(f"{path} has a \\U escape or a %YAML version that is out of range.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold keys and values, as in `seed: 1`.")
    return dict(_Values(path).of(root, 0))


def _pasted_space_hint(stored: bytes) -> str:
    """Web pages leave no-break spaces. They cannot be seen, and the parser stumbles only on a later line."""
    for number, line in enumerate(stored.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line:
            return f" Line {number} has a no-break space, which YAML does not count as a space."
    return ""


class _Values:
    def __init__(self, path: Path) -> None:
        self._path, self._count = path, 0

    def of(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if depth > MAX_NESTING:
            raise self._error(node, f"it is nested more than {MAX_NESTING} levels deep")
        if self._count > MAX_VALUES:
            raise self._error(node, f"with its aliases, the file has more than {MAX_VALUES:,} values")
        if node.tag not in PLAIN_TAGS:
            raise self._error(node, "tags are not supported. Write the value without one")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else self._unquoted(node)
        return [self.of(item, depth + 1) for item in node.value]

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text")
            if key.value in members:
                raise self._error(key, f"the key {key.value!r} comes twice. Remove one of them")
            members[key.value] = self.of(value, depth + 1)
        merged = members.pop(MERGE_KEY, [])
        for inherited in merged if isinstance(merged, list) else [merged]:
            if not isinstance(inherited, dict):
                raise self._error(node, f"{MERGE_KEY} takes keys and values, or a list of such")
            members = inherited | members
        return members

    def _unquoted(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if len(text) > MAX_DIGITS:
            return text
        if WHOLE_NUMBER.fullmatch(text):
            return int(text)
        return float(text) if NUMBER.fullmatch(text) else WORDS.get(text.lower(), text)

    def _error(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self._path}, line {node.start_mark.line + 1}: {problem}.")
