"""Digests of the local text that an evaluation reads. A sweep needs them without loading lm-eval."""

from collections.abc import Sequence
from pathlib import Path

from pretrain.common.provenance import files_digest
from pretrain.config.schema import DataConfig
from pretrain.data.prepare import sources
from pretrain.data.prepare.formats import SourceFile

ESSAYS_FILE = Path("niah", "essays.jsonl")


def tasks_digest(data: Path | None, tasks: Sequence[str]) -> str | None:
    return files_digest(file for task in tasks for file in sorted((data / task).glob("*.jsonl"))) if data else None


def haystack_path(haystack: Path | None, data: Path | None) -> Path | None:
    """None stands for RULER's essays on the Hub."""
    return haystack or (data and data / ESSAYS_FILE)


def haystack_files(path: Path) -> list[SourceFile]:
    return sources.resolve(DataConfig(path="unused", source=[str(path)]), for_training=False).files


def haystack_digest(haystack: Path | None, data: Path | None) -> str | None:
    path = haystack_path(haystack, data)
    return files_digest(file.path for file in haystack_files(path)) if path and path.exists() else None
