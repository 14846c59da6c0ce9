"""Streams the texts of a JSON, CSV or plain text file, each with its place for messages."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pretrain.common.errors import UserError
from pretrain.common.json_files import JSON_ERRORS, json_error
from pretrain.config.schema import DataConfig
from pretrain.data.prepare.formats import READ_ERRORS, SourceFile

MAX_DOCUMENT_BYTES = 32 * 2**20
# JSON may spell a two-byte character with six.
MAX_RECORD_CHARACTERS = 4 * MAX_DOCUMENT_BYTES
READ_CHARACTERS = 2**20
# Files joined with `cat` carry byte-order marks in the middle.
JSON_SPACE = re.compile("[ \t\r\n\ufeff]*")
DELIMITERS = ",;\t"


class MissingField(UserError):
    pass


def texts_of(file: SourceFile, raw: IO[bytes], data: DataConfig) -> Iterator[tuple[Any, str]]:
    with _decoded(file, raw) as stream:
        if file.format == "json":
            yield from _JsonRecords(stream, str(file.path)).texts(data.text_field)
        elif file.format == "csv":
            yield from _csv_texts(_lines(stream, file), data.text_field, str(file.path))
        else:
            yield from _plain_texts(_lines(stream, file), data.split_text)


def is_table_without(file: SourceFile, field: str) -> bool:
    if file.format != "csv":
        return False
    try:
        with file.path.open("rb") as raw, _decoded(file, raw) as stream:
            return field not in stream.read(READ_CHARACTERS).lstrip().partition("\n")[0].replace("\0", "")
    except READ_ERRORS as error:
        raise file.unreadable(error) from None


def _decoded(file: SourceFile, raw: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(file.decompressed(raw), encoding="utf-8-sig")


class _JsonRecords:
    """Objects one after another, as in JSON Lines, or in arrays. It holds only the one that it is reading."""

    def __init__(self, stream: io.TextIOWrapper, name: str) -> None:
        self._stream, self._name, self._decoder = stream, name, json.JSONDecoder()
        # What has been read, how much of that is used up, and the line at that point.
        self._text, self._position, self._line = "", 0, 1

    def texts(self, field: str) -> Iterator[tuple[Any, str]]:
        while self._next_character():
            if not self._take("["):
                yield self._field_of_record(field)
            elif not self._take("]"):
                yield self._field_of_record(field)
                while self._take(","):
                    yield self._field_of_record(field)
                if not self._take("]"):
                    raise UserError(f"{self._place}: the JSON array is cut off, or lacks a comma.")

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _field_of_record(self, field: str) -> tuple[Any, str]:
        self._next_character()
        place, record = self._place, self._value()
        if not isinstance(record, dict):
            raise UserError(f'{place} is not a JSON object. Each document needs one, such as {{"{field}": "..."}}.')
        require_field(field, record, place)
        return record[field], place

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except JSON_ERRORS as error:
                # No token spans lines, so an error with a line after it does not come from stopping too early.
                is_final = not isinstance(error, json.JSONDecodeError) or "\n" in self._text[error.pos :]
                problem = self._problem(error)
                if is_final or not self._read_more():
                    raise problem from None
            else:
                self._advance_to(end)
                return value

    def _problem(self, error: Exception) -> UserError:
        if isinstance(error, json.JSONDecodeError):
            error = json.JSONDecodeError(error.msg, self._text[self._position :], error.pos - self._position)
        return json_error(self._name, error, self._line)

    def _take(self, character: str) -> bool:
        if found := self._next_character() == character:
            self._advance_to(self._position + 1)
        return found

    def _next_character(self) -> str:
        """Passes over white space. It is empty at the end of the file."""
        while True:
            space = JSON_SPACE.match(self._text, self._position)
            self._advance_to(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _advance_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least as much again as is held, so that a long record is parsed only a few times."""
        held = self._text[self._position :]
        if len(held) >= MAX_RECORD_CHARACTERS:
            raise too_long(self._place)
        more = self._stream.read(max(READ_CHARACTERS, len(held)))
        self._text, self._position = held + more, 0
        return bool(more)


def _lines(stream: io.TextIOWrapper, file: SourceFile) -> Iterator[tuple[str, str]]:
    name = str(file.path)
    for number in itertools.count(1):
        line = stream.readline(MAX_RECORD_CHARACTERS)
        if not line:
            return
        place = f"{name}, line {number}"
        if len(line) == MAX_RECORD_CHARACTERS:
            raise too_long(place)
        # UTF-16 without a byte-order mark is valid UTF-8 in which every other character is NUL.
        if 4 * line.count("\0") >= len(line):
            raise UserError(f"{place} is not valid UTF-8 text: it is full of NUL characters. Convert it with iconv.")
        yield line.removeprefix("\ufeff"), place


def _csv_texts(lines: Iterator[tuple[str, str]], field: str, name: str) -> Iterator[tuple[str, str]]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    texts, skipped = (line for line, _ in lines), 1
    while (first := next(texts, "")).isspace() or first.strip().strip('"').startswith("sep="):
        skipped += 1
    try:
        headers = {
            mark: [cell.strip() for cell in next(csv.reader([first], delimiter=mark), [])] for mark in DELIMITERS
        }
    except csv.Error:
        raise too_long(f"{name}, line {skipped}") from None
    delimiter = max(DELIMITERS, key=lambda mark: (field in headers[mark], len(headers[mark]), mark == _usual(name)))
    header, place = headers[delimiter], f"{name}, line {skipped + 1}"
    require_field(field, header, name)
    if header.count(field) > 1:
        raise UserError(f"{name} has two columns called {field!r}. Rename one.")
    rows, column = csv.reader(texts, delimiter=delimiter, strict=True), header.index(field)
    try:
        for row in rows:
            if any(map(str.strip, row)) and row != header:  # files joined with `cat` repeat their header
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} cells and the header {len(header)}")
                if delimiter == "\t":
                    _require_no_swallowed_rows(row, place)
                yield row[column], place
            elif len(row) == len(header):
                yield "", place
            place = f"{name}, line {skipped + rows.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(place) from None
        raise UserError(
            f"{place}: the CSV is invalid ({error}). A cell with {delimiter!r}, a quote or a line break must be quoted."
        ) from None


def _require_no_swallowed_rows(row: list[str], place: str) -> None:
    """Many TSV files quote nothing, so a text that opens with a quote would take in the rows up to the next quote."""
    lines = [line.split("\t") for line in "\t".join(row).split("\n") if line]
    if len(row) > 1 and len(lines) > 1 and all(len(cells) == len(row) and cells[0] for cells in lines):
        raise UserError(
            f"{place}: a quote opens a cell that spans {len(lines)} lines, each of which could be a row of its own. "
            "If quotes are plain text in this file, convert it to JSON Lines, or save it with its cells quoted."
        )


def _usual(name: str) -> str:
    """The delimiter of a file with only one column, whose header shows none."""
    return "\t" if re.search(r"\.tsv(\.\w+)?$", name.lower()) else ","


def _plain_texts(lines: Iterator[tuple[str, str]], split: str) -> Iterator[tuple[str, str]]:
    held: list[str] = []
    size, first_place = 0, ""
    for line, place in lines:
        if split == "file" or not line.isspace():
            first_place = first_place if held else place
            held.append(line)
            size += len(line)
            if size > MAX_DOCUMENT_BYTES:
                raise too_long(first_place)
        if held and (split == "line" or (split == "paragraph" and line.isspace())):
            yield "".join(held).strip("\n"), first_place
            held, size = [], 0
    if held or split == "file":
        yield "".join(held).strip("\n"), first_place


def require_field(field: str, fields: Any, place: str) -> None:
    if field not in fields:
        found = ", ".join(name[:40] for name in itertools.islice(fields, 30)) or "none"
        raise MissingField(f"{place} has no field {field!r}. Its fields are {found}. Choose one with --text-field.")


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: the document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Split it into smaller documents. "
        "For a text file, use --split-text paragraph or --split-text line."
    )
