"""NLTK's sentence splitter, which RULER needs. NLTK refuses any copy of it that another account could have changed."""

import io
import logging
import shlex
import stat
import warnings
from pathlib import Path

import nltk

from pretrain.common.errors import UserError
from pretrain.common.ownership import published_folder

log = logging.getLogger(__name__)

SPLITTER_FOLDER = "nltk_data"
RESOURCE = "tokenizers/punkt_tab"


def fetch_splitter(data: Path) -> None:
    """A failure is only a warning, since nothing but `pretrain niah` needs it."""
    folder = data / SPLITTER_FOLDER
    if (folder / RESOURCE).is_dir():
        return
    try:
        with published_folder(folder) as draft:
            _make_private(draft)
            try:
                options = {"quiet": True, "raise_on_error": True, "print_error_to": io.StringIO()}
                nltk.download("punkt_tab", download_dir=str(draft), **options)
            except (OSError, ValueError) as error:
                raise UserError(" ".join(str(error).split())) from None
            for path in draft.rglob("*"):
                _make_private(path)
    except UserError as error:
        log.warning(
            "NLTK could not download its sentence splitter, which only `pretrain niah` needs. Its reason: %s\nFix that "
            "and run this command again, or copy punkt_tab from another machine to %s.",
            *(error, folder / RESOURCE),
        )


def find_splitter(data: Path | None, haystack: Path | None) -> None:
    """Before RULER's code is imported, which would try to download it with no time limit."""
    near = [
        *([data, data.parent] if data else []),
        *(haystack.resolve().parents[:2] if haystack else []),
        Path("data/eval"),
    ]
    nltk.data.path += [
        str((folder / SPLITTER_FOLDER).resolve()) for folder in near if (folder / SPLITTER_FOLDER).is_dir()
    ]
    with warnings.catch_warnings(record=True) as reasons:
        warnings.simplefilter("always")
        try:
            nltk.data.find(RESOURCE)
            return
        except LookupError:
            copies = [Path(root) for root in nltk.data.path if Path(root, RESOURCE).is_dir()]
    if copies and reasons:
        raise UserError(
            f"{reasons[-1].message}\nIf you trust that copy of the sentence splitter, make one of your own with:\n"
            f"  (umask 022; mkdir -p ~/nltk_data && cp -r {shlex.quote(str(copies[-1]))}/. ~/nltk_data)"
        )
    raise UserError(
        "RULER needs NLTK's sentence splitter, punkt_tab. Run `pretrain fetch --config CONFIG` on a node with "
        "internet access, then add --data data/eval to this command. Or set NLTK_DATA to a directory that has it."
    )


def _make_private(path: Path) -> None:
    """Shared clusters often have a umask of 002."""
    path.chmod(path.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))
