"""Publishes the project's files, so that a reader never sees half of one and a failure leaves nothing behind."""

import glob
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError, could_not_write

# Several machines may write the same small file at once, so a draft counts as left by a kill only after this long.
ABANDONED_SECONDS = 600


def bundled(folder: str) -> Path:
    """A top-level directory of the checkout, which a wheel carries inside the package."""
    package = Path(__file__).parents[1]
    in_wheel = package / "bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


def user_path(text: str | Path) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def sync(path: Path) -> None:
    """Make a file, or a directory's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write to a full disk raises an error that names no file."""
    try:
        yield
    except OSError as error:
        raise could_not_write(path, error) from error
    except UserError as error:
        # A file inside a draft has a name that the user does not know.
        if isinstance(error.__cause__, OSError) and ".partial" in str(error):
            raise could_not_write(path, error.__cause__) from error.__cause__
        raise


def write_bytes(path: Path, content: bytes) -> None:
    draft = new_draft(path)
    try:
        with writing(path):
            draft.write_bytes(content)
            sync(draft)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    for other in drafts_of(path):
        with suppress(OSError):
            if path.stat().st_mtime - other.stat().st_mtime > ABANDONED_SECONDS:
                other.unlink()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text_bytes(text))


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json_bytes(content))


def text_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def json_bytes(content: Any) -> bytes:
    return text_bytes(json.dumps(content, indent=2, allow_nan=False) + "\n")


def new_draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def drafts_of(path: Path) -> list[Path]:
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"))
