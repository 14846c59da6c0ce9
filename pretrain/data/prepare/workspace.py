"""The output directory while `prepare` is at work: its settings, its tokenizer and receipts for finished shards."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from pretrain.data import tokenizer
from pretrain.data.corpus import DATA_FORMAT_VERSION, MANIFEST, SPLITS, UNFINISHED
from pretrain.data.prepare.units import Unit
from pretrain.errors import UserError
from pretrain.files import check_format_version, read_json, write_json

Receipt = dict[str, Any]


def require_same_settings(folder: Path, made_with: dict[str, Any], asked: dict[str, Any]) -> None:
    changed = [key for key in asked if made_with.get(key) != asked[key]]
    if changed:
        shown = "; ".join(f"{key}: {_brief(made_with.get(key))} before, {_brief(asked[key])} now" for key in changed)
        raise UserError(
            f"{folder} was prepared with different settings ({shown}). Choose another directory, or delete this one."
        )


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} ({', '.join(value[:3])}{', ...' if len(value) > 3 else ''})"
    return str(value)[:40]


class Workspace:
    """Several machines may share one, each with its own units: every file appears by rename."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.staging = folder / UNFINISHED
        self._settings = settings
        self._claim = self.staging / "settings.json"
        if self._claim.exists():
            claim = read_json(self._claim)
            check_format_version(claim, DATA_FORMAT_VERSION, self._claim)
            require_same_settings(folder, claim["settings"], settings)
        elif folder.exists() and not self.staging.exists() and any(folder.iterdir()):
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
        return tokenizer.read_files(self.folder / "tokenizer")

    def remove_if_no_shards(self) -> None:
        """A first attempt that failed before its first shard must not bind the next one to its settings."""
        if [path.name for path in self.staging.glob("*.json")] == [self._claim.name]:
            for name in ("tokenizer", *SPLITS, UNFINISHED):
                shutil.rmtree(self.folder / name, ignore_errors=True)

    def receipt(self, name: str) -> Receipt | None:
        path = self.staging / f"{name}.json"
        return read_json(path) if path.exists() else None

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
                if file.stem not in listed:
                    file.unlink()
        write_json(self.folder / MANIFEST, manifest)
        shutil.rmtree(self.staging)


def stamps(unit: Unit) -> list[list[Any]]:
    stats = [(segment, segment.file.path.stat()) for segment in unit.segments]
    return [
        [segment.file.path.name, str(segment.row_groups), stat.st_size, stat.st_mtime_ns] for segment, stat in stats
    ]
