"""The output directory while `prepare` is at work: its settings, its tokenizer and receipts for finished shards."""

import re
import shutil
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import Stored, read_json, read_stored
from pretrain.common.ownership import files_in
from pretrain.common.provenance import require_same
from pretrain.data import tokenizer
from pretrain.data.manifest import DATA_FORMAT_VERSION, MANIFEST, SPLITS, UNFINISHED
from pretrain.data.prepare.units import Unit

Receipt = dict[str, Any]
ELSEWHERE = "Choose another directory, or delete this one."
# Until the manifest is written, nothing lists what `prepare` has made, so it is known by its names.
WORKING_FILES = re.compile(
    r"(train|validation)/\d{5}-\d{5}\.(bin|idx|sums)|.*\.[0-9a-f]{8}\.partial|unfinished/(settings|\d{5}(-\d{5})?)\.json"
    r"|(tokenizer|unfinished/tokenizer\.[0-9a-f]{32})/(tokenizer(_config)?\.json|sentencepiece\.model)"
)


def require_same_settings(folder: Path, made_with: dict[str, Any], asked: dict[str, Any]) -> None:
    has_more_files = Counter(made_with.get("files", ())) > Counter(asked["files"])
    advice = f"If it is meant to have held-out files or packed copies, add --all-files. {ELSEWHERE}"
    require_same(
        made_with, asked, f"{folder} was prepared with different settings", advice if has_more_files else ELSEWHERE
    )


class _Claim(Stored):
    settings: dict[str, Any]


class Workspace:
    """Several machines may share one, each with its own units: every file appears by rename."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.staging = folder / UNFINISHED
        self._settings = settings
        self._claim = self.staging / "settings.json"
        if self._claim.exists():
            require_same_settings(folder, read_stored(self._claim, DATA_FORMAT_VERSION, _Claim)["settings"], settings)
        elif (present := files_in(folder)) and not (self.staging.exists() and all(map(_is_working_file, present))):
            raise UserError(
                f"{folder} has files that `prepare` did not finish or did not write. Choose a new directory."
            )

    def tokenizer_files(self) -> tokenizer.TokenizerFiles | None:
        return tokenizer.read_files(self.folder / "tokenizer") if (self.folder / "tokenizer").is_dir() else None

    def begin(self, files: tokenizer.TokenizerFiles) -> tokenizer.TokenizerFiles:
        """Claim the directory. Returns the tokenizer that is in it, which is the first one to arrive."""
        self.staging.mkdir(parents=True, exist_ok=True)
        write_json(self._claim, {"format_version": DATA_FORMAT_VERSION, "settings": self._settings})
        for split in SPLITS:
            (self.folder / split).mkdir(exist_ok=True)
        staged = self.staging / f"tokenizer.{uuid.uuid4().hex}"
        tokenizer.write_files(files, staged)
        try:
            staged.rename(self.folder / "tokenizer")
        except OSError:
            shutil.rmtree(staged)
        found = tokenizer.read_files(self.folder / "tokenizer")
        if tokenizer.fingerprint(files) == self._settings["tokenizer"] != tokenizer.fingerprint(found):
            raise UserError(f"{self.folder / 'tokenizer'} has changed since it was copied there. Delete it.")
        return found

    def remove_if_no_shards(self) -> None:
        """A first attempt that failed before its first shard must not bind the next one to its settings."""
        if [path.name for path in self.staging.glob("*.json")] == [self._claim.name]:
            remove_working_files(self.folder, ["tokenizer", *SPLITS, UNFINISHED])

    def receipt(self, name: str) -> Receipt | None:
        path = self.staging / f"{name}.json"
        try:
            return read_json(path)
        except (FileNotFoundError, UserError):  # the shard is then made again
            return None

    def add_receipt(self, name: str, receipt: Receipt) -> None:
        write_json(self.staging / f"{name}.json", receipt)

    def drop_receipt(self, name: str) -> None:
        (self.staging / f"{name}.json").unlink(missing_ok=True)

    def finished_shards(self, unit: Unit) -> list[Receipt] | None:
        """The receipts of a unit that is complete and whose files have not been touched since."""
        done = self.receipt(f"{unit.index:05d}")
        return done["shards"] if done and done["stamps"] == stamps(unit) else None

    def finish_unit(self, unit: Unit, unit_stamps: list[list[Any]], shards: list[Receipt]) -> None:
        self.add_receipt(f"{unit.index:05d}", {"stamps": unit_stamps, "shards": shards})

    def publish(self, manifest: dict[str, Any]) -> None:
        for split in SPLITS:
            # A source that was mended and became shorter leaves shards behind.
            listed = {entry["name"] for entry in manifest[split]["shards"]}
            for file in (self.folder / split).iterdir():
                if file.stem not in listed and _is_working_file(f"{split}/{file.name}"):
                    file.unlink()
        write_json(self.folder / MANIFEST, manifest)
        remove_working_files(self.folder, [UNFINISHED])


def remove_working_files(folder: Path, subfolders: Sequence[str]) -> None:
    for subfolder in subfolders:
        for name in files_in(folder / subfolder):
            if _is_working_file(f"{subfolder}/{name}"):
                (folder / subfolder / name).unlink(missing_ok=True)
        for emptied in (*(folder / subfolder).glob("tokenizer.*/"), folder / subfolder):
            with suppress(OSError):
                emptied.rmdir()


def _is_working_file(name: str) -> bool:
    return WORKING_FILES.fullmatch(name) is not None


def stamps(unit: Unit) -> list[list[Any]]:
    stats = [(segment, segment.file.path.stat()) for segment in unit.segments]
    return [
        # A copy can keep a file's size and modification time, but not its time of change.
        [segment.file.path.name, str(segment.row_groups), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        for segment, stat in stats
    ]
