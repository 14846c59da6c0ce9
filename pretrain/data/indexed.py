"""Megatron's indexed dataset: a `.bin` of token IDs and an `.idx` that says where each document lies."""

import bisect
import hashlib
import mmap
import struct
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.common.errors import UserError
from pretrain.common.files import sync, write_bytes
from pretrain.common.provenance import checksum_of_bytes, digest
from pretrain.data.block_sums import BLOCK_BYTES, SUM, block_sums, blocks_in, first_mismatch, sums_path
from pretrain.data.made_sums import sums_for

MAGIC = b"MMIDIDX\x00\x00"
# Magic, version, dtype code, number of entries, number of document boundaries.
HEADER = struct.Struct("<9sQBQQ")
DTYPE_OF_CODE = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
AGAIN = "Copy it again, or repeat the `pretrain prepare` command that made it, which remakes only what is damaged."


def id_dtype(vocab_size: int, has_marks: bool = False) -> np.dtype:
    return np.dtype(np.uint16 if vocab_size <= 2**16 and not has_marks else np.int32)


def unmarked(tokens: np.ndarray) -> np.ndarray:
    """In conversations, a token that is not learnt is stored as `-1 - ID`, so the shard's checksums cover that too."""
    return np.where(tokens < 0, ~tokens, tokens)


class ShardWriter:
    """Writes under temporary names. The pair appears at `prefix` only on `publish`."""

    def __init__(self, prefix: Path, staging: Path, dtype: np.dtype) -> None:
        self._prefix = prefix
        self._staged = staging / f"{prefix.name}.{uuid.uuid4().hex[:8]}.partial"
        self._dtype = dtype
        self._file = self._staged.open("wb")
        self._digest = hashlib.sha256()
        self._lengths = [np.zeros(0, np.int32)]

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self._file.write(tokens.data)
        self._digest.update(tokens.data)
        self._lengths.append(lengths)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def publish(self) -> dict[str, Any]:
        """Returns the shard's manifest entry. An empty shard leaves no files, as Megatron cannot map one."""
        self._file.close()
        lengths = np.concatenate(self._lengths).astype(np.int32)
        if len(lengths):
            self._move_to(".bin")
            self._staged.write_bytes(index_bytes(lengths, self._dtype))
            self._move_to(".idx")
            write_sums(self._prefix, self.sha256)
        self.discard()
        counts = {"documents": len(lengths), "tokens": int(lengths.sum(dtype=np.int64))}
        return {"name": self._prefix.name, **counts, "sha256": self.sha256}

    def discard(self) -> None:
        self._staged.unlink(missing_ok=True)
        with suppress(OSError):  # closing flushes, and the disk may be full
            self._file.close()

    def _move_to(self, suffix: str) -> None:
        sync(self._staged)
        self._staged.replace(f"{self._prefix}{suffix}")


def write_sums(prefix: Path, sha256: str) -> None:
    write_bytes(sums_path(prefix), block_sums([Path(f"{prefix}.bin"), Path(f"{prefix}.idx")], sha256))


def index_bytes(lengths: np.ndarray, dtype: np.dtype) -> bytes:
    code = next(code for code, name in DTYPE_OF_CODE.items() if name == dtype.name)
    pointers = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
    boundaries = np.arange(len(lengths) + 1, dtype=np.int64)
    header = HEADER.pack(MAGIC, 1, code, len(lengths), len(boundaries))
    return header + lengths.astype(np.int32).tobytes() + pointers.tobytes() + boundaries.tobytes()


class Shard:
    """A memory-mapped pair. Opening it reads a few bytes, whatever its size."""

    def __init__(
        self, prefix: Path, sha256: str | None = None, eos_id: int | None = None, has_marks: bool = False
    ) -> None:
        """The last three are the manifest's. Megatron files from elsewhere have none."""
        self.has_marks = has_marks
        self.path, self._sha256, self._eos_id = Path(f"{prefix}.bin"), sha256, eos_id
        self._index_path = index_path = Path(f"{prefix}.idx")
        self._index = index = _map(index_path)
        if len(index) < HEADER.size or index[: len(MAGIC)] != MAGIC:
            raise UserError(f"{index_path} is truncated or is not a Megatron index. {AGAIN}")
        _, version, code, entries, boundaries = HEADER.unpack_from(index)
        if version != 1 or code not in DTYPE_OF_CODE:
            raise UserError(
                f"{index_path} has version {version} and dtype code {code}, so it is not an index of token IDs."
            )
        if len(index) < HEADER.size + 12 * entries + 8 * boundaries or not entries:
            raise UserError(f"{index_path} is truncated or empty. {AGAIN}")
        lengths = np.frombuffer(index, np.int32, entries, HEADER.size)
        self._pointers = np.frombuffer(index, np.int64, entries, HEADER.size + 4 * entries)
        self._first_entries = np.frombuffer(index, np.int64, boundaries, HEADER.size + 12 * entries)[:-1]

        dtype = np.dtype(DTYPE_OF_CODE[code])
        self._map = _map(self.path)
        expected = int(self._pointers[-1]) + int(lengths[-1]) * dtype.itemsize
        if len(self._map) != expected:
            raise UserError(
                f"{self.path} has {len(self._map):,} bytes, but its index expects {expected:,}. It is "
                f"{'too long' if len(self._map) > expected else 'truncated'}, or belongs to another index. {AGAIN}"
            )
        # To serve those few bytes, the kernel may have mapped megabytes of a cached index.
        index.madvise(mmap.MADV_DONTNEED)
        self.tokens = np.frombuffer(self._map, dtype, expected // dtype.itemsize)
        self._sums: np.ndarray | None = None
        self._index_verified = False
        if sha256 and sums_path(prefix).exists():
            sums = _map(sums_path(prefix))
            if len(sums) != SUM.itemsize * (blocks_in(expected) + blocks_in(len(index))):
                raise UserError(f"{sums_path(prefix)} is truncated or belongs to another shard. {AGAIN}")
            self._sums = np.frombuffer(sums, SUM)

    def checksum(self) -> str:
        """Of the tokens and the index. A shard that came without checksums gets them here, or when it is first read."""
        if self._sums is None:
            made = sums_for(self.path, self._index_path, self._require_as_prepared)
            if self._sha256 not in (None, made.sha256):
                raise UserError(f"{self.path} is not the shard that its manifest lists. {AGAIN}")
            self._sha256, self._sums = made
        return digest([self._sha256, checksum_of_bytes(self._sums[blocks_in(len(self._map)) :].tobytes())])

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.tokens.itemsize
        self._verify_blocks(self._map, range(start * size // BLOCK_BYTES, blocks_in(stop * size)))
        return self.tokens[start:stop]

    def verify_samples(self, count: int) -> None:
        """Evenly spread blocks, with the first and the last."""
        self._verify_blocks(self._map, set(np.linspace(0, blocks_in(len(self._map)) - 1, count, dtype=int).tolist()))

    def verify_whole(self) -> None:
        """Reads the files and not their mappings, which would stay in memory."""
        with self.path.open("rb") as file:
            self._require_as_prepared(sha256 := hashlib.file_digest(file, "sha256").hexdigest())
        if self._sums is not None and block_sums([self.path, self._index_path], sha256) != self._sums.tobytes():
            raise UserError(f"{self._index_path} or its .sums file has changed since it was prepared. {AGAIN}")

    def _require_as_prepared(self, sha256: str) -> None:
        if self._sha256 not in (None, sha256):
            raise UserError(f"{self.path} has changed since it was prepared. {AGAIN}")
        if self._sums is not None or self._eos_id is None:
            return
        # The first release stored no checksum of an index, but each document ends at an EOS token.
        ends = np.flatnonzero(np.isin(self.tokens, [self._eos_id, ~self._eos_id])) + 1
        self._map.madvise(mmap.MADV_DONTNEED)
        # A tokenizer whose unknown token is its EOS also has that ID inside documents.
        lengths = np.frombuffer(self._index, np.int32, len(self._pointers), HEADER.size)
        if not np.isin(np.cumsum(lengths), ends).all() or index_bytes(lengths, self.tokens.dtype) != self._index[:]:
            raise UserError(f"{self._index_path} has changed since it was prepared. {AGAIN}")

    def _verify_blocks(self, content: mmap.mmap, blocks: Iterable[int]) -> None:
        if self._sums is None:
            self.checksum()
        assert self._sums is not None and self._sha256
        path, first = (self.path, 0) if content is self._map else (self._index_path, blocks_in(len(self._map)))
        if (offset := first_mismatch(content, blocks, self._sums, first, self._sha256)) is not None:
            raise UserError(f"{path} has changed since it was prepared, in the 4 KiB from byte {offset:,}. {AGAIN}")

    def read_ahead(self, start: int, stop: int) -> None:
        """Reads a range ahead, before a scan that would otherwise fetch it page by page."""
        first = start * self.tokens.itemsize // mmap.PAGESIZE * mmap.PAGESIZE
        self._map.madvise(mmap.MADV_WILLNEED, first, stop * self.tokens.itemsize - first)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """Positions in [start, stop) at which a document begins."""
        if self._sums is not None and not self._index_verified:
            self._index.madvise(mmap.MADV_WILLNEED)
            self._verify_blocks(self._index, range(blocks_in(len(self._index))))
            self._index.madvise(mmap.MADV_DONTNEED)
            self._index_verified = True
        size = self.tokens.itemsize
        # bisect, because np.searchsorted would copy these unaligned arrays whole.
        first, last = (
            bisect.bisect_left(self._first_entries, position * size, key=self._pointer) for position in (start, stop)
        )
        return self._pointers[self._first_entries[first:last]] // size

    def _pointer(self, entry: int) -> int:
        # Megatron's preprocessing can end a file with documents that have no entries.
        return int(self._pointers[entry]) if 0 <= entry < len(self._pointers) else len(self._map)


def _map(path: Path) -> mmap.mmap:
    if not path.is_file() or not path.stat().st_size:
        raise UserError(f"{path} is missing or empty. {AGAIN}")
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Sequences are read in shuffled order, so read-ahead would only fill memory.
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping
