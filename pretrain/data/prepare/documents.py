"""Streams the documents of one file."""

import glob
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pretrain.config.schema import DataConfig
from pretrain.data.prepare.sources import SourceFile
from pretrain.errors import UserError

MAX_DOCUMENT_BYTES = 32 * 2**20
# JSON may spell a two-byte character with six.
MAX_LINE_CHARACTERS = 4 * MAX_DOCUMENT_BYTES
PARQUET_BATCH_ROWS = 256


class Segment(NamedTuple):
    """A file, or some of a parquet file's row groups."""

    file: SourceFile
    size: int
    row_groups: range | None = None


class Document(NamedTuple):
    # UTF-8; empty where the source had nothing, null or only white space.
    text: bytes
    # How much of the segment's size has been read.
    progress: int


def segments_of(file: SourceFile, target_size: int) -> list[Segment]:
    """A large parquet file is cut between row groups, about every `target_size` bytes before compression."""
    if file.format != "parquet":
        return [Segment(file, file.path.stat().st_size)]
    try:
        metadata = pq.read_metadata(file.path)
    except pa.ArrowException as error:
        raise _unreadable(file, error) from None
    segments, first, size = [], 0, 0
    for group in range(metadata.num_row_groups):
        size += metadata.row_group(group).total_byte_size
        if size >= target_size or group == metadata.num_row_groups - 1:
            segments.append(Segment(file, size, range(first, group + 1)))
            first, size = group + 1, 0
    return segments


def read(segment: Segment, data: DataConfig) -> Iterator[Document]:
    file = segment.file
    try:
        if file.format == "parquet":
            yield from _parquet_documents(segment, data.text_field)
            return
        # `datasets`' readers give no line numbers, accept lines of any length, and end silently at a truncated .zst.
        with file.path.open("rb") as raw:
            stream = io.BufferedReader(pa.input_stream(raw, compression=file.compression)) if file.compression else raw
            with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as decoded:
                lines = _lines(decoded, file)
                texts = _json_texts(lines, data.text_field) if file.format == "jsonl" else _plain_texts(lines, data)
                for text, place in texts:
                    yield Document(_encoded(text, place), raw.tell())
    except (OSError, pa.ArrowException) as error:
        raise _unreadable(file, error) from None


def _parquet_documents(segment: Segment, field: str) -> Iterator[Document]:
    from datasets.packaged_modules.parquet.parquet import Parquet

    path, groups = segment.file.path, segment.row_groups
    assert groups is not None
    metadata = pq.read_metadata(path)
    _require_field(field, metadata.schema.to_arrow_schema().names, str(path))
    # One file a stream, since FineWeb's files differ in column type. Not `load_dataset`, which reports each call.
    builder = Parquet(data_files=glob.escape(str(path.absolute())), columns=[field], batch_size=PARQUET_BATCH_ROWS)
    by_group = builder.as_streaming_dataset("train").reshard()
    first_row = sum(metadata.row_group(group).num_rows for group in range(groups.start))
    rows = sum(metadata.row_group(group).num_rows for group in groups)
    streams = (by_group.shard(metadata.num_row_groups, group).with_format("arrow") for group in groups)
    tables = (table for stream in streams for table in stream.iter(PARQUET_BATCH_ROWS))
    for done, text in enumerate((text for table in tables for text in _column(table[field])), start=1):
        place = f"{path}, row {first_row + done}"
        if isinstance(text, str):
            _require_utf8(text, place)
        yield Document(_encoded(text, place), segment.size * done // rows)


def _column(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = column.cast(pa.large_binary())
    values = column.to_pylist()
    return [value.decode(errors="surrogateescape") if isinstance(value, bytes) else value for value in values]


def _lines(stream: io.TextIOWrapper, file: SourceFile) -> Iterator[tuple[str, str]]:
    name = str(file.path)
    for number in itertools.count(1):
        line = stream.readline(MAX_LINE_CHARACTERS)
        if not line:
            return
        place = f"{name}, line {number}"
        if len(line) == MAX_LINE_CHARACTERS:
            raise _too_long(place)
        _require_utf8(line, place)
        # Files joined with `cat` carry byte-order marks in the middle.
        yield line.removeprefix("\ufeff"), place


def _json_texts(lines: Iterator[tuple[str, str]], field: str) -> Iterator[tuple[Any, str]]:
    for line, place in lines:
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{place}: the JSON is invalid ({error.msg}, column {error.colno}). A JSON Lines file needs one whole "
                "object per line."
            ) from None
        if not isinstance(record, dict):
            raise UserError(
                f'{place} is not a JSON object. A JSON Lines file needs one per line, such as {{"{field}": "..."}}.'
            )
        _require_field(field, record, place)
        yield record[field], place


def _plain_texts(lines: Iterator[tuple[str, str]], data: DataConfig) -> Iterator[tuple[str, str]]:
    held: list[str] = []
    size, first_place = 0, ""
    for line, place in lines:
        if data.split_text == "file" or not line.isspace():
            first_place = first_place if held else place
            held.append(line)
            size += len(line)
            if size > MAX_DOCUMENT_BYTES:
                raise _too_long(first_place)
        if held and (data.split_text == "line" or (data.split_text == "paragraph" and line.isspace())):
            yield "".join(held).strip("\n"), first_place
            held, size = [], 0
    if held or data.split_text == "file":
        yield "".join(held).strip("\n"), first_place


def _require_field(field: str, fields: Any, place: str) -> None:
    if field not in fields:
        found = ", ".join(itertools.islice(fields, 30)) or "none"
        raise UserError(f"{place} has no field {field!r}. Its fields are {found}. Choose one with --text-field.")


def _encoded(text: Any, place: str) -> bytes:
    if text is None:
        return b""
    if not isinstance(text, str):
        raise UserError(
            f"{place}: the text field holds {type(text).__name__}, not text. Choose another field with --text-field."
        )
    try:
        encoded = b"" if text.isspace() else text.encode()
    except UnicodeEncodeError:  # JSON can spell half a surrogate pair, as where a scraper cut an emoji
        encoded = re.sub("[\ud800-\udfff]", "\ufffd", text).encode()
    if len(encoded) > MAX_DOCUMENT_BYTES:
        raise _too_long(place)
    return encoded


def _require_utf8(text: str, place: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place} is not valid UTF-8. Convert the file, for example with iconv.") from None


def _too_long(place: str) -> UserError:
    return UserError(
        f"{place}: the document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Split it into smaller documents. "
        "For a text file, use --split-text paragraph or --split-text line."
    )


def _unreadable(file: SourceFile, error: Exception) -> UserError:
    if isinstance(error, PermissionError | FileNotFoundError):
        return UserError(f"{file.path} cannot be read: {error.strerror}.")
    return UserError(f"{file.path} is truncated or damaged ({error}). Copy or download it again.")
