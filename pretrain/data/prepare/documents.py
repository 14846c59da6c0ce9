"""Streams the documents of one file."""

import glob
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pretrain.common.errors import UserError
from pretrain.config.schema import DataConfig
from pretrain.data.prepare.formats import READ_ERRORS, SourceFile
from pretrain.data.prepare.records import MAX_DOCUMENT_BYTES, require_field, texts_of, too_long

PARQUET_BATCH_ROWS = 256
END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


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
    except READ_ERRORS as error:
        raise file.unreadable(error) from None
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
        elif file.format == "arrow":
            yield from _arrow_documents(file, data.text_field)
        else:
            with file.path.open("rb") as raw:
                for text, place in texts_of(file, raw, data):
                    yield Document(_encoded(text, place), raw.tell())
    except READ_ERRORS as error:
        raise file.unreadable(error) from None


def _arrow_documents(file: SourceFile, field: str) -> Iterator[Document]:
    with pa.OSFile(str(file.path)) as raw:
        # Arrow would read a stream that is cut between two batches as a whole one.
        if raw.read_at(len(END_OF_ARROW_STREAM), max(raw.size() - len(END_OF_ARROW_STREAM), 0)) != END_OF_ARROW_STREAM:
            raise EOFError("it does not end as an Arrow stream does")
        raw.seek(0)
        batches = pa.ipc.open_stream(raw)
        require_field(field, batches.schema.names, str(file.path))
        for row, text in enumerate((text for batch in batches for text in _column(batch[field])), start=1):
            yield Document(_encoded(text, f"{file.path}, row {row}"), raw.tell())


def _parquet_documents(segment: Segment, field: str) -> Iterator[Document]:
    from datasets.packaged_modules.parquet.parquet import Parquet

    path, groups = segment.file.path, segment.row_groups
    assert groups is not None
    metadata = pq.read_metadata(path)
    require_field(field, metadata.schema.to_arrow_schema().names, str(path))
    # One file a stream, since FineWeb's files differ in column type. Not `load_dataset`, which reports each call.
    builder = Parquet(data_files=glob.escape(str(path.absolute())), columns=[field], batch_size=PARQUET_BATCH_ROWS)
    by_group = builder.as_streaming_dataset("train").reshard()
    first_row = sum(metadata.row_group(group).num_rows for group in range(groups.start))
    rows = sum(metadata.row_group(group).num_rows for group in groups)
    streams = (by_group.shard(metadata.num_row_groups, group).with_format("arrow") for group in groups)
    tables = (table for stream in streams for table in stream.iter(PARQUET_BATCH_ROWS))
    for done, text in enumerate((text for table in tables for text in _column(table[field])), start=1):
        yield Document(_encoded(text, f"{path}, row {first_row + done}"), segment.size * done // rows)


def _column(column: pa.ChunkedArray) -> list[Any]:
    return [value.decode() if isinstance(value, bytes) else value for value in column.to_pylist()]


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
        raise too_long(place)
    return encoded
