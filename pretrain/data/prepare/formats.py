"""The kinds of source file. Only a file's name says which kind it is."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from backports import zstd

from pretrain.common.errors import UserError, not_utf8

FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
# The largest window that `zstd --long` writes. The library's default refuses those above 128 MiB.
ANY_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), lambda file: zstd.open(file, options=ANY_WINDOW)),
}
READ_ERRORS = (OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException)
READABLE = ".parquet or .arrow, or else .jsonl, .json, .csv, .tsv or .txt (plain, .gz, .zst, .xz or .bz2)"


@dataclass(frozen=True)
class SourceFile:
    path: Path
    format: str
    # A key of DECOMPRESSORS.
    compression: str | None

    def decompressed(self, raw: IO[bytes]) -> Any:
        return DECOMPRESSORS[self.compression](raw) if self.compression else raw

    def unreadable(self, error: Exception) -> UserError:
        if isinstance(error, UnicodeDecodeError):
            return not_utf8(self.path, error)
        if isinstance(error, PermissionError | FileNotFoundError):
            return UserError(f"{self.path} cannot be read: {error.strerror}.")
        return UserError(f"{self.path} is truncated or damaged ({error}). Copy or download it again.")


def classify(path: Path) -> SourceFile | None:
    name = Path(path.name.lower())
    compression = name.suffix if name.suffix in DECOMPRESSORS else None
    kind = FORMATS.get((name.with_suffix("") if compression else name).suffix)
    return SourceFile(path, kind, compression) if kind and not (compression and kind in ("parquet", "arrow")) else None
