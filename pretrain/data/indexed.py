"""Megatron's indexed dataset: a `.bin` of token IDs and an `.idx` that says where each document lies."""

import bisect
import hashlib
import mmap
import struct
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.errors import UserError
from pretrain.files import sync

MAGIC = b"MMIDIDX\x00\x00"
# Magic, version, dtype code, number of entries, number of document boundaries.
HEADER = struct.Struct("<9sQBQQ")
DTYPE_OF_CODE = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


def id_dtype(vocab_size: int) -> np.dtype:
    return np.dtype(np.uint16 if vocab_size <= 2**16 else np.int32)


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

    def publish(self) -> dict[str, Any]:
        """Returns the shard's manifest entry. An empty shard leaves no files, as Megatron cannot map one."""
        self._file.close()
        lengths = np.concatenate(self._lengths).astype(np.int32)
        if len(lengths):
            self._move_to(".bin")
            self._staged.write_bytes(index_bytes(lengths, self._dtype))
            self._move_to(".idx")
        self.discard()
        counts = {"documents": len(lengths), "tokens": int(lengths.sum(dtype=np.int64))}
        return {"name": self._prefix.name, **counts, "sha256": self._digest.hexdigest()}

    def discard(self) -> None:
        self._staged.unlink(missing_ok=True)
        self._file.close()

    def _move_to(self, suffix: str) -> None:
        sync(self._staged)
        self._staged.replace(f"{self._prefix}{suffix}")


def index_bytes(lengths: np.ndarray, dtype: np.dtype) -> bytes:
    code = next(code for code, name in DTYPE_OF_CODE.items() if name == dtype.name)
    pointers = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
    boundaries = np.arange(len(lengths) + 1, dtype=np.int64)
    header = HEADER.pack(MAGIC, 1, code, len(lengths), len(boundaries))
    return header + lengths.astype(np.int32).tobytes() + pointers.tobytes() + boundaries.tobytes()


class Shard:
    """A memory-mapped pair. Opening it reads a few bytes, whatever its size."""

    def __init__(self, prefix: Path) -> None:
        self.path = Path(f"{prefix}.bin")
        index_path = Path(f"{prefix}.idx")
        index = _map(index_path)
        if len(index) < HEADER.size or index[: len(MAGIC)] != MAGIC:
            raise UserError(f"{index_path} is truncated or is not a Megatron index. Copy or prepare it again.")
        _, version, code, entries, boundaries = HEADER.unpack_from(index)
        if version != 1 or code not in DTYPE_OF_CODE:
            raise UserError(
                f"{index_path} has version {version} and dtype code {code}, so it is not an index of token IDs."
            )
        if len(index) < HEADER.size + 12 * entries + 8 * boundaries or not entries:
            raise UserError(f"{index_path} is truncated or empty. Copy or prepare it again.")
        lengths = np.frombuffer(index, np.int32, entries, HEADER.size)
        self._pointers = np.frombuffer(index, np.int64, entries, HEADER.size + 4 * entries)
        self._first_entries = np.frombuffer(index, np.int64, boundaries, HEADER.size + 12 * entries)[:-1]

        dtype = np.dtype(DTYPE_OF_CODE[code])
        self._map = _map(self.path)
        expected = int(self._pointers[-1]) + int(lengths[-1]) * dtype.itemsize
        if len(self._map) != expected:
            raise UserError(
                f"{self.path} has {len(self._map):,} bytes, but its index expects {expected:,}. It is truncated or "
                "belongs to another index. Copy or prepare it again."
            )
        # To serve those few bytes, the kernel may have mapped megabytes of a cached index.
        index.madvise(mmap.MADV_DONTNEED)
        self.tokens = np.frombuffer(self._map, dtype)

    def read_ahead(self, start: int, stop: int) -> None:
        """Reads a range ahead, before a scan that would otherwise fetch it page by page."""
        first = start * self.tokens.itemsize // mmap.PAGESIZE * mmap.PAGESIZE
        self._map.madvise(mmap.MADV_WILLNEED, first, stop * self.tokens.itemsize - first)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """Positions in [start, stop) at which a document begins."""
        size = self.tokens.itemsize
        # bisect, because np.searchsorted would copy these unaligned arrays whole.
        first, last = (
            bisect.bisect_left(self._first_entries, position * size, key=self._pointer) for position in (start, stop)
        )
        return self._pointers[self._first_entries[first:last]] // size

    def _pointer(self, entry: int) -> int:
        # Megatron's preprocessing can end a file with documents that have no entries.
        return int(self._pointers[entry]) if entry < len(self._pointers) else len(self._map)


def _map(path: Path) -> mmap.mmap:
    if not path.is_file() or not path.stat().st_size:
        raise UserError(f"{path} is missing or empty. Copy or prepare it again.")
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Sequences are read in shuffled order, so read-ahead would only fill memory.
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping
