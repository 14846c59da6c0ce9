"""We delete or replace only what we wrote, unchanged since, and can make again.

A file is ours while it matches the checksum that was recorded when it was written. One that is in the way and is not
ours stops the command. One that is ours but cannot be made again is set aside.
"""

import datetime
import glob
import itertools
import logging
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import drafts_of, new_draft, sync, write_bytes, writing
from pretrain.common.json_files import NewerFormat, read_json
from pretrain.common.provenance import RECORD, Origin, changed_files, checksum_of_bytes, read_record, write_record

log = logging.getLogger(__name__)

SET_ASIDE = "set-aside"


def files_in(folder: Path) -> set[str]:
    """At any depth, without what Python leaves when it imports a file."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {str(path.relative_to(folder)) for path in paths if path.parent.name != "__pycache__"}


def own_files(folder: Path, record_name: str = RECORD) -> set[str]:
    """Those that the folder's record lists and that are still as they were written, and the record itself."""
    if (record := _readable_record(folder, record_name)) is None:
        return set()
    own = {record_name}
    for listed in (record["files"], record.get("replaceable", {})):
        inside = {name: value for name, value in listed.items() if not {"..", "/"} & set(Path(name).parts)}
        own |= inside.keys() - changed_files(folder, inside).keys()
    return own


def is_untouched(folder: Path, checksums_name: str) -> bool:
    """For a large folder whose list of checksums was written last. Only files that are newer than it are read."""
    try:
        listed, written = read_json(folder / checksums_name), (folder / checksums_name).stat().st_mtime_ns
    except (UserError, FileNotFoundError):
        return False
    present = files_in(folder) - {checksums_name}
    if not present <= listed.keys():
        return False
    newer = {name: listed[name] for name in present if (folder / name).lstat().st_mtime_ns > written}
    return not changed_files(folder, newer)


def require_ours(folder: Path, names: Iterable[str], own: set[str]) -> None:
    for name in names:
        if name not in own and _exists(folder / name):
            raise UserError(
                f"{folder / name} would be replaced, but pretrain did not write it, or it has been changed since. Move "
                "or delete it, or choose another --out."
            )


def new_aside_folder(parent: Path) -> Path:
    """Nothing ever deletes what is put there."""
    time = f"{datetime.datetime.now():%Y%m%d-%H%M%S}"
    names = itertools.chain([time], (f"{time}-{number}" for number in itertools.count(2)))
    folder = next(path for name in names if not (path := parent / SET_ASIDE / name).exists())
    with writing(folder):
        folder.mkdir(parents=True)
    return folder


def set_aside(parent: Path, names: Iterable[str], reason: str, within: Path | None = None) -> None:
    if present := [name for name in names if _exists(parent / name)]:
        aside = new_aside_folder(within or parent)
        for name in present:
            _move(parent / name, aside / name)
        log.info("%s is now in %s, because %s.", parent / present[0], aside, reason)


def all_exist(paths: Iterable[str]) -> bool:
    """For an origin that names its inputs by their paths."""
    return all(Path(path).exists() for path in paths)


class Outputs:
    """The files that one command writes into a directory that may hold anything else too."""

    def __init__(self, folder: Path, kind: str, names: Iterable[str] = (), record_name: str | None = None) -> None:
        """Giving the `names` refuses a clash before the work is done."""
        self.folder, self.kind, self._record_name = folder, kind, record_name or self.record_name(kind)
        if (record := self._record) and record["kind"] != kind:
            raise UserError(f"{folder} holds an {record['kind']}. Choose another --out.")
        if not self._is_unrecorded_result():
            require_ours(folder, names, own_files(folder, self._record_name))

    @staticmethod
    def record_name(kind: str) -> str:
        return f".{kind}.{RECORD}"

    @classmethod
    def make_room(cls, folder: Path, kind: str, names: Iterable[str]) -> None:
        """For a command that the user did not type, and so cannot give another --out."""
        own = own_files(folder, cls.record_name(kind))
        set_aside(folder, [name for name in names if name not in own], "it is not as pretrain wrote it")

    def publish(
        self,
        files: Mapping[str, bytes],
        origin: Origin | None = None,
        can_make_again: Callable[[Origin], bool] = lambda earlier: True,
    ) -> None:
        """`can_make_again` gets the origin of the files that these replace."""
        folder, record = self.folder, self._record
        if self._is_unrecorded_result():
            set_aside(folder, files, "an earlier release wrote it")
        own = own_files(folder, self._record_name)
        require_ours(folder, [*files, self._record_name] if self._record_name == RECORD else files, own)
        if record and not can_make_again(record["made_from"]):
            set_aside(folder, sorted(own, reverse=True), "what it was made from has changed or is gone")
        earlier = [name for name in own - {self._record_name} if _exists(folder / name)]
        listed = {name: checksum_of_bytes(content) for name, content in files.items()}
        # The record comes first and lists both versions, so that after a kill every file is still known to be ours.
        replaced = {name: checksum_of_bytes((folder / name).read_bytes()) for name in earlier}
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            write_record(folder / self._record_name, self.kind, origin or {}, listed, replaced)
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_bytes(folder / name, content)
            for name in replaced.keys() - files.keys():
                (folder / name).unlink()
            write_record(folder / self._record_name, self.kind, origin or {}, listed)

    @property
    def _record(self) -> dict[str, Any] | None:
        return _readable_record(self.folder, self._record_name)

    def _is_unrecorded_result(self) -> bool:
        """Earlier releases kept no record of their results, so an edit to one cannot be ruled out."""
        with suppress(UserError, OSError):
            return self._record is None and "format_version" in read_json(self.folder / f"{self.kind}.json")
        return False


@contextmanager
def published_folder(path: Path) -> Iterator[Path]:
    """Yields an empty directory that becomes `path` if the block completes. What was there and is not ours stays."""
    target = path.resolve()
    draft = new_draft(target)
    with writing(path), _unwinding_on_sigterm(f"{path} was not written, because the command was told to stop."):
        for abandoned in drafts_of(target):
            # Renamed first, so that a writer that is still alive fails, and does not publish what is left.
            shutil.rmtree(abandoned.rename(new_draft(target)), ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            yield draft
            for written in (*draft.rglob("*"), draft):
                sync(written)
            if target.exists():
                target.rename(target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.replaced"))
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        # Also those that a killed command left.
        for replaced in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.replaced"):
            _keep_what_is_not_ours(replaced, target)


def _keep_what_is_not_ours(replaced: Path, target: Path) -> None:
    own, aside = own_files(replaced), None
    # We write no empty directories, and git needs its own.
    for folder in replaced.rglob("*"):
        if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
            with suppress(FileExistsError, NotADirectoryError):
                (target / folder.relative_to(replaced)).mkdir(parents=True)
    for name in sorted(files_in(replaced) - own):
        if _exists(target / name):
            aside = aside or new_aside_folder(target)
            log.info("%s was not as pretrain wrote it, so it is kept in %s.", target / name, aside)
            _move(replaced / name, aside / name)
        else:
            _move(replaced / name, target / name)
    shutil.rmtree(replaced, ignore_errors=True)


def _readable_record(folder: Path, name: str) -> dict[str, Any] | None:
    try:
        return read_record(folder, name)
    except NewerFormat:
        raise
    except UserError:
        return None


def _exists(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, destination)


@contextmanager
def _unwinding_on_sigterm(message: str) -> Iterator[None]:
    """Slurm ends a job with this signal, on which Python would exit without cleaning up."""

    def stop(*_: object) -> None:
        raise UserError(message)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
