"""A checksum for each 4 KiB of a shard, so that a batch can be verified without reading the rest.

`NAME.sums` holds the checksums of `NAME.bin` and then those of `NAME.idx`. Each is seeded with the block's number and
the shard's SHA-256 in the manifest, so blocks that were moved, or copied with their checksums from other data, fail.
"""

import math
import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

# One page, so that verifying a sequence reads no more than using it does.
BLOCK_BYTES = 4096
SUM = np.dtype("<u4")


def sums_path(prefix: Path) -> Path:
    return Path(f"{prefix}.sums")


def blocks_in(size: int) -> int:
    return math.ceil(size / BLOCK_BYTES)


def block_sums(files: Iterable[Path], sha256: str) -> bytes:
    sums: list[int] = []
    for path in files:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                sums.append(_block_sum(block, len(sums), sha256))
    return np.array(sums, SUM).tobytes()


def first_mismatch(content: mmap.mmap, blocks: Iterable[int], sums: np.ndarray, first: int, sha256: str) -> int | None:
    """The offset of the first of these blocks that has changed. `first` is where the file's checksums begin."""
    for block in blocks:
        start = block * BLOCK_BYTES
        if _block_sum(content[start : start + BLOCK_BYTES], first + block, sha256) != sums[first + block]:
            return start
    return None


def _block_sum(block: bytes, number: int, sha256: str) -> int:
    return xxhash.xxh3_64_intdigest(block, int(sha256[:15], 16) + number) & 0xFFFFFFFF
