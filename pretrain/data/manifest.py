"""manifest.json, which says what a prepared directory holds and what it was made from."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pretrain.common.errors import UserError
from pretrain.common.json_files import Stored, read_stored
from pretrain.common.provenance import digest

# Version 2 has conversations. Plain text is still written as version 1.
DATA_FORMAT_VERSION, TEXT_FORMAT_VERSION = 2, 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
SPLITS = ("train", "validation")

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class ShardEntry(Stored):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    documents: int
    tokens: int
    sha256: Sha256


class _Split(Stored):
    documents: int
    tokens: int
    shards: list[ShardEntry]


class _Tokenizer(Stored):
    vocab_size: int
    eos_id: int
    sha256: Sha256


class _Manifest(Stored):
    fingerprint: Sha256
    text_sha256: Sha256
    settings: dict[str, Any]
    tokenizer: _Tokenizer
    skipped_empty: int
    bytes_ratio: Annotated[float, Field(gt=0)] | None = None
    train: _Split
    validation: _Split


def shard_digests(splits: dict[str, Any], split: str) -> list[str]:
    return [entry["sha256"] for entry in splits[split]["shards"]]


def fingerprint_of(splits: dict[str, Any]) -> str:
    return digest([shard_digests(splits, split) for split in SPLITS])


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_stored(folder / MANIFEST, DATA_FORMAT_VERSION, _Manifest)
    if fingerprint_of(manifest) != manifest["fingerprint"]:
        raise UserError(
            f"{folder / MANIFEST} lists other shards than it was written with. Copy it again, or prepare the data in "
            "another directory."
        )
    return manifest
