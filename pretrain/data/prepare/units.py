"""Cuts the sources into units of work, and units into shards and chunks. Only the input decides where."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pretrain.config.schema import DataConfig
from pretrain.data.prepare import documents
from pretrain.data.prepare.documents import Segment
from pretrain.data.prepare.formats import SourceFile

SHARD_BYTES = 256 * 2**20
CHUNK_BYTES = 2**19


@dataclass(frozen=True)
class Unit:
    """What one machine reads from start to end."""

    index: int
    segments: Sequence[Segment]

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    def shard_name(self, shard: int) -> str:
        return f"{self.index:05d}-{shard:05d}"


@dataclass
class Chunk:
    """What one worker encodes at a time."""

    shard: int
    progress: int = 0
    texts: list[bytes] = field(default_factory=list)
    held_out: list[bool] = field(default_factory=list)
    empty: int = 0
    # On a shard's last chunk, the hash of all its texts.
    text_hash: str | None = None


def plan_units(files: Sequence[SourceFile], shard_bytes: int) -> list[Unit]:
    groups: list[list[Segment]] = []
    size = shard_bytes
    for segment in (segment for file in files for segment in documents.segments_of(file, shard_bytes)):
        if size >= shard_bytes:
            groups.append([])
            size = 0
        groups[-1].append(segment)
        size += segment.size
    return [Unit(index, segments) for index, segments in enumerate(groups)]


def chunks_of(unit: Unit, data: DataConfig, shard_bytes: int) -> Iterator[Chunk]:
    threshold = data.validation_fraction * 2**64
    chunk, chunk_size = Chunk(shard=0), 0
    shard_hash, shard_size = hashlib.sha256(), 0
    offsets = itertools.accumulate((segment.size for segment in unit.segments), initial=0)
    for segment, offset in zip(unit.segments, offsets, strict=False):
        for text, progress in documents.read(segment, data):
            chunk.progress = offset + progress
            if not text:
                chunk.empty += 1
                continue
            digest = hashlib.sha256(text).digest()
            shard_hash.update(digest)
            chunk.texts.append(text)
            # Chosen by the text alone, so that duplicates land on one side.
            chunk.held_out.append(int.from_bytes(digest[:8], "big") < threshold)
            chunk_size, shard_size = chunk_size + len(text), shard_size + len(text)
            if shard_size >= shard_bytes:
                chunk.text_hash = shard_hash.hexdigest()
                yield chunk
                chunk, chunk_size = Chunk(chunk.shard + 1), 0
                shard_hash, shard_size = hashlib.sha256(), 0
            elif chunk_size >= CHUNK_BYTES:
                yield chunk
                chunk, chunk_size = Chunk(chunk.shard), 0
    chunk.progress, chunk.text_hash = unit.size, shard_hash.hexdigest()
    yield chunk


def sample_texts(units: Sequence[Unit], data: DataConfig, budget: int) -> Iterator[str]:
    """About `budget` bytes of training text, from the starts of up to 1,000 segments spread over the sources."""
    segments = [segment for unit in units for segment in unit.segments]
    segments = segments[:: -(-len(segments) // 1000)] if segments else []
    for done, segment in enumerate(segments):
        share = budget // (len(segments) - done)
        for chunk in chunks_of(Unit(0, [segment]), data, SHARD_BYTES):
            for text in itertools.compress(chunk.texts, (not held for held in chunk.held_out)):
                if data.chat_template:
                    text = "\n".join(message["content"] for message in json.loads(text)).encode()
                taken = text[: max(share, 0)]
                share, budget = share - len(taken), budget - len(taken)
                yield taken.decode(errors="ignore")  # the cut may split a character
            if share <= 0:
                break
