"""Read CSV and its relatives. The first rows are studied in Python, and Arrow parses the rest."""

import csv
import itertools
import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedloom.data.table.layout import HEAD, Layout, Rows, find_layout, make_sheet
from fedloom.data.table.notation import evident_decimal, is_number, plain_number
from fedloom.data.table.sheet import Reading, Sheet, fold
from fedloom.errors import DataError, SettingError, quoted

MAX_COLUMNS = 200_000
# Where several fit equally well the comma comes last, since it may be the decimal mark.
_SEPARATORS = "\t;|,"
_HEAD_CELLS = 5_000
_LINE = re.compile(rb"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")


def read_delimited(raw: bytes, path: Path | None, reading: Reading, where: str) -> Sheet:
    """`path` is a file of just these bytes, if there is one."""
    data, separator = _find_separator(_as_utf8(raw, reading.charset, where))
    path = path if data is raw else None
    rows, ends = _first_rows(data, separator)
    if (widest := max(map(len, rows), default=0)) > MAX_COLUMNS:
        raise DataError(f"{where} has {widest:,} columns, and the limit is {MAX_COLUMNS:,}. Save it as npy.")
    layout = find_layout(rows, reading, where)
    body = [row for row in rows[layout.start :] if any(row)]
    width = _width(body, layout)

    body = body[: 2 + _HEAD_CELLS // width]
    text = _text_columns(layout, reading, width)
    sample = {i: [row[i] for row in body if i < len(row)] for i in range(width) if i not in text}
    decimal = reading.decimal or evident_decimal(sample.values())
    mark = decimal or ("." if separator == "," else None)
    plain = re.compile(f"{plain_number(mark or '.')}|nan|", re.IGNORECASE)
    numeric = [i for i, cells in sample.items() if all(plain.fullmatch(cell[:400]) for cell in cells)]
    if mark is None or reading.as_text is None:
        numeric = []

    start = ends[layout.start - 1] if layout.start else 0
    parser = _Parser(separator, width, layout.start + 1, where)
    table = parser.quickly(data, path, start, numeric, mark or ".")
    if table is None:
        table = parser.carefully(data[start:])
    sheet = make_sheet(table, layout, parser.first_row, where)
    return replace(sheet, decimal=decimal, doubt_points=separator != ",")


def _as_utf8(data: bytes, charset: str | None, where: str) -> bytes:
    name = charset or json.detect_encoding(data)  # By the byte-order mark, or else by the zero bytes.
    if name == "utf-8" and data.isascii():
        return data
    try:
        return data.decode(name).removeprefix("\ufeff").encode()
    except LookupError:
        raise SettingError(f"charset={charset!r} is not an encoding that Python knows.") from None
    except UnicodeError as error:
        # Western text has its accents one or two at a time. Other scripts, and damaged UTF-8, do not.
        if not charset and name == "utf-8" and not re.search(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]", data):
            return _as_utf8(data, "cp1252", where)
        raise DataError(
            f"{where} is not a table of text in {name} ({error}). Save it as UTF-8, or name its encoding, "
            'as in from_table(..., charset="cp1251").'
        ) from error


def _first_rows(data: bytes, separator: str) -> tuple[list[list[str]], list[int]]:
    """The first rows with their cells stripped, and the offset at which each ends."""
    lines, end = _LINE.finditer(data), 0

    def next_line() -> str:
        nonlocal end
        end = (line := next(lines)).end()
        return line[0].decode()

    rows, ends = [], []
    reader = csv.reader(iter(next_line, None), delimiter=separator, skipinitialspace=True)
    try:
        for row in itertools.islice(reader, HEAD):
            rows.append([cell.strip(" \t\0\xa0") for cell in row])
            ends.append(end)
    except csv.Error:
        pass  # A cell too long for the csv module. The rows before it will do.
    return rows, ends


def _find_separator(data: bytes) -> tuple[bytes, str]:
    """The separator, and the text to which it applies."""
    if told := re.match(rb'"?sep=([ -!#-~\t])"?[,;\t ]*(?=[\r\n])', data, re.IGNORECASE):
        return data[told.end() :], told[1].decode()

    def steadiness(separator: str) -> float:
        widths = [len(row) for row in _first_rows(data, separator)[0] if any(row)]
        counts = Counter(width for width in widths if width > 1)
        return max(counts.values()) / len(widths) if counts else 0

    head = b"".join(line[0] for line in itertools.islice(_LINE.finditer(data), HEAD))
    present = [separator for separator in _SEPARATORS if separator.encode() in head]
    if present:
        return data, present[0] if len(present) == 1 else max(present, key=steadiness)
    last = head.decode().strip().rpartition("\n")[2].split()
    if len(last) > 1 and sum(map(is_number, last)) * 2 >= len(last):
        # Numbers set apart by spaces, as NumPy's savetxt and many old data sets have them.
        return re.sub(rb" +", b",", re.sub(rb"(?m)^#? +|(?<! ) ++(?=\r|$)", b"", data)), ","
    return data, ","


def _width(body: Rows, layout: Layout) -> int:
    named = max((i + 1 for i, name in enumerate(layout.names or ()) if name), default=1)
    return max(named, Counter(map(len, body)).most_common(1)[0][0] if body else 1)


def _text_columns(layout: Layout, reading: Reading, width: int) -> set[int]:
    """Where the columns of `reading.as_text` are, or every column if that cannot be told yet."""
    names = list(map(fold, layout.names or map(str, range(width))))
    found = set()
    for key in reading.as_text or ():
        # Under a header a position means the first table's column, and from the end it skips empty ones.
        if fold(str(key)) not in names or not (isinstance(key, str) or layout.names is None):
            return set(range(width))
        found |= {i for i, name in enumerate(names) if name == fold(str(key))}
    return found


def _stream(data: bytes, path: Path | None = None) -> pa.NativeFile:
    """The bytes from their file, or else from a copy in Arrow's own memory.

    Arrow's threads outlive a read. One that let go of a Python object while Python exits would abort it.
    """
    if path is not None:
        return pa.OSFile(os.fsencode(path))
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)


class _Parser:
    """Arrow's parser, for rows of `width` fields. Empty lines are kept, so that rows keep their numbers."""

    def __init__(self, separator: str, width: int, first_row: int, where: str) -> None:
        self.separator, self.width, self.first_row, self.where = separator, width, first_row, where

    def quickly(
        self, data: bytes, path: Path | None, start: int, numeric: list[int], decimal: str
    ) -> pa.Table | None:
        """The table, if it is well formed and the `numeric` columns hold only plain numbers."""
        try:
            # Without newlines_in_values, Arrow can deal the text out to its threads unread.
            with _stream(data, path) as stream:
                stream.seek(start)
                table = self._parse(stream, len(data), numeric, decimal)
        except pa.ArrowInvalid:
            return None
        for cells in table.columns:
            if cells.type == pa.string() and pc.any(pc.match_substring_regex(cells, r'[\r\n]|^ +"')).as_py():
                return None
        # A file cut inside its last pair of quotes parses without complaint.
        last_line = data[max(start, data.rfind(b"\n")) :]
        return None if last_line.count(b'"') % 2 else table

    def carefully(self, data: bytes) -> pa.Table:
        """The table as text, or an error that names the row at fault."""
        data = self._tidy(data) + b"\n"
        ragged = []

        def note(row: Any) -> str:
            ragged.append(row)
            return "error"

        try:
            return self._parse(_stream(data), len(data), [], ".", on_ragged=note)
        except pa.ArrowInvalid as error:
            if not ragged:
                raise DataError(f"{self.where} cannot be read as a table: {quoted(error)}.") from error
            row = ragged[0]
            raise DataError(
                f"{self.where}, row {self.first_row + row.number - 1} has {row.actual_columns} fields, not "
                f"{self.width}: {quoted(row.text[:80])}. If the file is not cut short, mend or delete the "
                f"row; a value that holds {quoted(self.separator)} needs quotes."
            ) from None

    def _tidy(self, data: bytes) -> bytes:
        """Empty the lines with no value, drop spaces around quoted values, and see that quotes close."""
        separator = re.escape(self.separator.encode())
        pattern = (
            rb'(?<![^%b\r\n]) *+(?P<field>"(?:[^"]++|"")*+)(?P<closed>" *+(?![^%b\r\n]))?'
            rb"|(?<![^\r\n])[ \t\0\x1a%b]++(?![^\r\n])"
        ) % (separator, separator, separator)

        def tidy(match: re.Match[bytes]) -> bytes:
            if match["field"] is None:
                return b""
            if match["closed"] is None:
                line = self.first_row + len(data[: match.start() + 1].splitlines()) - 1
                raise DataError(
                    f"{self.where}, line {line}: the quote that opens {quoted(match['field'].decode()[:40])} "
                    'does not close at the end of a value. Close it, and write a quote inside it as "".'
                )
            return match["field"] + b'"'

        return re.sub(pattern, tidy, data)

    def _parse(
        self, stream: pa.NativeFile, size: int, numeric: list[int], decimal: str, on_ragged: Any = None
    ) -> pa.Table:
        names = [str(i) for i in range(self.width)]
        careful = on_ragged is not None
        return pyarrow.csv.read_csv(
            stream,
            # Arrow numbers rows only on one thread, and a row must fit in a block.
            pyarrow.csv.ReadOptions(
                column_names=names,
                use_threads=not careful,
                block_size=min(size + 1, 1 << 28) if careful else max(1 << 20, self.width << 12),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=careful,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()) | {str(i): pa.float64() for i in numeric},
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=decimal,
            ),
        )
