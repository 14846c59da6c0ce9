"""A prepared directory, or Megatron files from elsewhere, seen as two long streams of tokens."""

import bisect
import hashlib
import itertools
import json
import resource
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrain.common.errors import UserError
from pretrain.common.provenance import HASHING_THREADS, digest
from pretrain.data import tokenizer
from pretrain.data.indexed import AGAIN, Shard
from pretrain.data.manifest import MANIFEST, SPLITS, UNFINISHED, read_manifest, shard_digests

# For each corpus. Every shard gets at least two.
SAMPLED_BLOCKS = 1024


class Span(NamedTuple):
    shard: Shard
    start: int
    stop: int


class TokenStream:
    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self._offsets = [0, *itertools.accumulate(span.stop - span.start for span in spans)]

    @classmethod
    def of(cls, shards: Iterable[Shard]) -> "TokenStream":
        return cls([Span(shard, 0, len(shard.tokens)) for shard in shards])

    def __len__(self) -> int:
        return self._offsets[-1]

    def cut(self, start: int, stop: int) -> Iterator[Span]:
        index = bisect.bisect_right(self._offsets, start) - 1
        while start < stop:
            span, offset = self.spans[index], self._offsets[index]
            end = min(stop, self._offsets[index + 1])
            yield Span(span.shard, span.start + start - offset, span.start + end - offset)
            start, index = end, index + 1

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """Offsets from `start` at which a document begins."""
        found, offset = [np.zeros(0, np.int64)], 0
        for shard, first, last in self.cut(start, stop):
            found.append(shard.document_starts(first, last) - first + offset)
            offset += last - first
        return np.concatenate(found)

    def split_at(self, position: int) -> tuple["TokenStream", "TokenStream"]:
        return TokenStream(list(self.cut(0, position))), TokenStream(list(self.cut(position, len(self))))

    def halves(self) -> tuple["TokenStream", "TokenStream"]:
        """Split between the two documents that are nearest to the middle."""
        starts = np.append(self.document_starts(0, len(self)), len(self))
        return self.split_at(int(starts[np.abs(2 * starts - len(self)).argmin()]))


@dataclass(frozen=True)
class Corpus:
    path: Path
    train: TokenStream
    validation: TokenStream
    fingerprint: str
    validation_fingerprint: str
    # None for Megatron files from elsewhere, whose tokenizer is unknown.
    tokenizer: dict[str, Any] | None
    # The held-out text's real bytes for each that `TokenBytes` counts, if `prepare` has measured that.
    bytes_ratio: float | None = None
    # Of conversations.
    chat_template: str | None = None

    @property
    def shards(self) -> list[Shard]:
        return list(dict.fromkeys(span.shard for stream in (self.train, self.validation) for span in stream.spans))

    def verify_samples(self) -> None:
        """Finds most damage before the first step. The rest is found when a batch reads it."""
        blocks = max(SAMPLED_BLOCKS // len(self.shards), 2)
        with ThreadPoolExecutor(HASHING_THREADS) as pool:  # each sample may wait for the disk
            list(pool.map(lambda shard: shard.verify_samples(blocks), self.shards))


class MissingData(UserError):
    """There is no complete prepared data at the path. Callers that know how to prepare it add the command."""


def open_corpus(path: Path, validation_fraction: float = 0.0) -> Corpus:
    """`validation_fraction` applies only to Megatron files that come with no validation directory."""
    # Every mapping holds a file descriptor, and a large corpus has more shards than the usual soft limit.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if (path / MANIFEST).is_file():
        return _open_prepared(path)
    if (path / UNFINISHED).is_dir() or ((path / "tokenizer").is_dir() and (path / "train").is_dir()):
        raise MissingData(f"{path} is only partly prepared or partly copied: it has no {MANIFEST}.")
    return _open_foreign(path, validation_fraction)


def damage(path: Path) -> dict[Path, str]:
    """Reads a whole prepared directory. Returns what is wrong with its tokenizer, and with each shard by its prefix."""
    manifest = read_manifest(path)
    entries = {path / split / entry["name"]: entry for split in SPLITS for entry in manifest[split]["shards"]}

    def problem(part: Path) -> str | None:
        try:
            if part in entries:
                open_listed_shard(part, entries[part], manifest["tokenizer"]["eos_id"]).verify_whole()
            else:
                _verify_tokenizer(path, manifest)
        except UserError as error:
            return str(error)
        return None

    parts = [path / "tokenizer", *entries]
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return {part: found for part, found in zip(parts, pool.map(problem, parts), strict=True) if found}


def open_listed_shard(prefix: Path, entry: dict[str, Any], eos_id: int) -> Shard:
    shard = Shard(prefix, entry["sha256"], eos_id, has_marks="learnt_tokens" in entry)
    if len(shard.tokens) != entry["tokens"]:
        raise UserError(f"{shard.path} is not the shard that {MANIFEST} lists. {AGAIN}")
    return shard


def _open_prepared(path: Path) -> Corpus:
    manifest = read_manifest(path)
    _verify_tokenizer(path, manifest)
    eos_id = manifest["tokenizer"]["eos_id"]
    train, validation = (
        TokenStream.of(
            open_listed_shard(path / split / entry["name"], entry, eos_id) for entry in manifest[split]["shards"]
        )
        for split in SPLITS
    )
    held_out = digest(shard_digests(manifest, "validation"))
    about_text = manifest["tokenizer"], manifest.get("bytes_ratio"), manifest["settings"].get("chat_template")
    return Corpus(path, train, validation, manifest["fingerprint"], held_out, *about_text)


def _verify_tokenizer(path: Path, manifest: dict[str, Any]) -> None:
    if not (path / "tokenizer").is_dir():
        raise UserError(f"{path} has no tokenizer directory, and checkpoints need it. {AGAIN}")
    if tokenizer.fingerprint(tokenizer.read_files(path / "tokenizer")) != manifest["tokenizer"]["sha256"]:
        raise UserError(f"{path / 'tokenizer'} is not the tokenizer that the shards were made with. {AGAIN}")


def _open_foreign(path: Path, validation_fraction: float) -> Corpus:
    train = TokenStream.of(map(Shard, _prefixes(path / "train") or _prefixes(path)))
    if not train.spans:
        raise MissingData(f"There is no prepared data at {path}.")
    validation = TokenStream.of(map(Shard, _prefixes(path / "validation")))
    if not validation.spans:
        wanted = len(train) - int(len(train) * validation_fraction)
        later_starts = train.document_starts(wanted, len(train))
        cut = wanted + int(later_starts[0]) if len(later_starts) else len(train)
        train, validation = train.split_at(cut)
    return Corpus(path, train, validation, _sampled_fingerprint(train), _sampled_fingerprint(validation), None)


def _prefixes(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted({file.with_suffix("") for file in path.glob("[!.]*") if file.suffix in (".bin", ".idx")})
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    return [prefix] if any(Path(f"{prefix}{suffix}").is_file() for suffix in (".bin", ".idx")) else []


def _sampled_fingerprint(stream: TokenStream) -> str:
    """Hashes each file's length and 64 samples of it. It names the corpus, and `RunData.origin` covers the rest."""
    hashed = hashlib.sha256(json.dumps([span.stop - span.start for span in stream.spans]).encode())
    for shard, start, stop in stream.spans:
        for position in np.linspace(start, stop, 64, endpoint=False, dtype=np.int64):
            hashed.update(shard.tokens[position : min(position + 1024, stop)].tobytes())
    return hashed.hexdigest()
