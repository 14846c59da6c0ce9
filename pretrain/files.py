"""Reading and publishing the project's files, so that a reader never sees half of one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrain.errors import UserError

MAX_JSON_BYTES = 64 * 2**20


def bundled(folder: str) -> Path:
    """A top-level directory of the checkout, which a wheel carries inside the package."""
    package = Path(__file__).parent
    in_wheel = package / "bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise UserError(f"{path} has the key {key!r} twice in one object. Remove one of them.")
            members[key] = value
        return members

    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB for a settings file. Check that it is the right "
            "file."
        )
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: the JSON is invalid ({error.msg})."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, {{...}}.")
    return content


def check_format_version(content: dict[str, Any], newest: int, path: Path) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so pretrain did not write it.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, but this release reads only versions up to {newest}. Upgrade "
            "pretrain."
        )


def sync(path: Path) -> None:
    """Make a file, or a directory's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_text(path: Path, text: str) -> None:
    staging = _hidden_sibling(path)
    try:
        staging.write_text(text, encoding="utf-8")
        sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def published_folder(path: Path) -> Iterator[Path]:
    """Yield an empty directory that takes the place of `path` only if the block completes."""
    path = path.resolve()
    staging = _hidden_sibling(path)
    staging.mkdir(parents=True)
    try:
        yield staging
        replaced = _hidden_sibling(path)
        if path.exists():
            path.rename(replaced)
        staging.rename(path)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
