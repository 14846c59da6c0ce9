"""Block checksums for shards that came without: another tool's, or those of the first release.

They are made once, and kept under HF_HOME, which every node sees. The data's own directory may be read-only.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import constants

from pretrain.common.errors import UserError
from pretrain.common.files import write_bytes
from pretrain.common.provenance import digest
from pretrain.data.block_sums import SUM, block_sums, blocks_in

log = logging.getLogger(__name__)

SHA256_BYTES, SLOW_BYTES = 32, 2**30


class MadeSums(NamedTuple):
    # Of the tokens, as a manifest has it.
    sha256: str
    sums: np.ndarray


def sums_for(tokens: Path, index: Path, check: Callable[[str], None]) -> MadeSums:
    """They are made again if either file has been written to. `check` then gets the SHA-256 first."""
    stats = [tokens.stat(), index.stat()]
    # A copy can keep a file's size and modification time, but not its time of change.
    stamp = digest([str(tokens.resolve()), [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]])
    path = Path(constants.HF_HOME) / "pretrain" / "checksums" / stamp[:32]
    size = SHA256_BYTES + SUM.itemsize * sum(blocks_in(stat.st_size) for stat in stats)
    if path.is_file() and path.stat().st_size == size:
        stored = np.memmap(path, np.uint8, "r")
        return MadeSums(stored[:SHA256_BYTES].tobytes().hex(), stored[SHA256_BYTES:].view(SUM))
    if stats[0].st_size > SLOW_BYTES:
        log.info("Making checksums for %s. Later commands will use them again.", tokens)
    with tokens.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256")
    check(sha256.hexdigest())
    sums = block_sums([tokens, index], sha256.hexdigest())
    with suppress(OSError, UserError):  # the next command then makes them again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, sha256.digest() + sums)
    return MadeSums(sha256.hexdigest(), np.frombuffer(sums, SUM))
