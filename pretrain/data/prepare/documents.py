"""Streams the documents of one file."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pretrain.common.errors import UserError
from pretrain.config.schema import DataConfig
from pretrain.data.prepare.chat import TOKENIZERS
from pretrain.data.prepare.conversations import MESSAGES, conversation_text
from pretrain.data.prepare.formats import READ_ERRORS, SourceFile
from pretrain.data.prepare.records import MAX_DOCUMENT_BYTES, MissingField, require_field, texts_of, too_long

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
    for value, place, progress in _values(segment, data):
        yield Document(_encoded(conversation_text(value, place) if data.chat_template else value, place), progress)


def as_its_records_are(data: DataConfig, segments: Sequence[Segment]) -> DataConfig:
    """With the settings for conversations, if the first record is one."""
    for field in dict.fromkeys([data.text_field, MESSAGES if data.text_field == "text" else data.text_field]):
        tried = data.model_copy(update={"text_field": field})
        with suppress(MissingField):
            values = (value for segment in segments for value, _, _ in _values(segment, tried) if value is not None)
            first = next(values, None)
            is_spelt = isinstance(first, str) and field == MESSAGES and re.match(r'\s*\[\s*\{\s*"', first)
            if is_spelt or (isinstance(first, list) and all(isinstance(message, dict) for message in first)):
                return tried.model_copy(update={"chat_template": data.chat_template or TOKENIZERS})
            if not data.chat_template:
                break
    if data.chat_template:
        raise UserError(f"A chat template needs conversations, but the first record has no list of {MESSAGES}.")
    return data


def _values(segment: Segment, data: DataConfig) -> Iterator[tuple[Any, str, int]]:
    """Each with its place for messages, and the progress."""
    file = segment.file
    try:
        if file.format == "parquet":
            yield from _parquet_documents(segment, data.text_field)
        elif file.format == "arrow":
            yield from _arrow_documents(file, data.text_field)
        else:
            with file.path.open("rb") as raw:
                for text, place in texts_of(file, raw, data):
                    yield text, place, raw.tell()
    except READ_ERRORS as error:
        raise file.unreadable(error) from None


def _arrow_documents(file: SourceFile, field: str) -> Iterator[tuple[Any, str, int]]:
    with pa.OSFile(str(file.path)) as raw:
        # Arrow would read a stream that is cut between two batches as a whole one.
        if raw.read_at(len(END_OF_ARROW_STREAM), max(raw.size() - len(END_OF_ARROW_STREAM), 0)) != END_OF_ARROW_STREAM:
            raise EOFError("it does not end as an Arrow stream does")
        raw.seek(0)
        batches = pa.ipc.open_stream(raw)
        require_field(field, batches.schema.names, str(file.path))
        for row, text in enumerate((text for batch in batches for text in _column(batch[field])), start=1):
            yield text, f"{file.path}, row {row}", raw.tell()


def _parquet_documents(segment: Segment, field: str) -> Iterator[tuple[Any, str, int]]:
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
        yield text, f"{path}, row {first_row + done}", segment.size * done // rows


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
