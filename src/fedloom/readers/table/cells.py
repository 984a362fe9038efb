"""Read one column as numbers or as words, and refuse one that could be misread."""

import re
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.examples import Array
from fedloom.errors import DataError, quoted
from fedloom.readers.table.notation import MISSING_NUMBER, NO_RESULT, THOUSANDS, number
from fedloom.readers.table.sheet import HEAD, TEXT_TYPES, Cells, Sheet, replacing

# Digits with no letter but a unit's, such as $5, (12), 3%, 12 kg or a date.
_NEARLY_A_NUMBER = (
    r"^[^\pL\pN<>]*\pN[\pN.,' ]*(?:[^\pL\pN+]*|[kcm]?[gml]| \pL[\pL/]*|(?:[-/.]\pN+){2}(?:[ t].*)?)$"
)
_WITH_UNIT = re.compile(
    r"[+-]?([$€£¥₹]) ?[-0-9., ]+|[-+0-9., ]*[0-9](?: ?([$€£¥₹%]|[kcm]?[gml])| ([^\W\d_][^\s\d]*))"
)


def is_text(cells: Cells) -> bool:
    return (cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type) in TEXT_TYPES


def as_words(sheet: Sheet, column: int) -> tuple[list[str], Array]:
    """The distinct values as text, in order of first appearance, and each row's place among them.

    Spaces around a value are dropped, accents are composed, and an empty cell is "".
    """
    cells = sheet.columns[column]
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float32()) if cells.type == pa.float16() else cells
        cells = pc.if_else(pc.is_nan(cells), None, cells)
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())  # Or a long id would be written with an exponent.
    encoded = _as_text(sheet, column, cells).combine_chunks().dictionary_encode()
    spellings = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    if NO_RESULT in spellings and not sheet.reading.is_missing(NO_RESULT):
        row = np.argmax(encoded.indices.to_numpy() == spellings.index(NO_RESULT))
        raise _no_result(sheet, int(row), column)
    places = {word: place for place, word in enumerate(dict.fromkeys(spellings))}
    return list(places), np.array([places[word] for word in spellings], np.intp)[encoded.indices.to_numpy()]


def _as_text(sheet: Sheet, column: int, cells: Cells) -> Cells:
    try:
        if pa.types.is_dictionary(cells.type):
            chunks = [_cast_to_text(chunk.dictionary).take(chunk.indices) for chunk in cells.chunks]
            cells = pa.chunked_array(chunks, pa.large_string())
        return pc.utf8_trim(_cast_to_text(cells).fill_null(""), " \t\r\n\0\xa0\u200b\u3000\ufeff")
    except pa.ArrowException:
        raise _unusable(sheet, column) from None


def _cast_to_text(cells: Any) -> Any:
    if not isinstance(cells.type, pa.BaseExtensionType):
        return cells.cast(pa.large_string())
    # Such as a UUID, or one of pandas's intervals.
    texts = pa.array([None if v is None else str(v) for v in cells.to_pylist()], pa.large_string())
    return pa.chunked_array([texts]) if isinstance(cells, pa.ChunkedArray) else texts


def _no_result(sheet: Sheet, row: int, column: int) -> DataError:
    return DataError(
        f"{sheet.at(row, column)} is a formula that was saved without its result, as programs other than "
        "spreadsheets save them. Leave the column out with drop=, or open the workbook in a spreadsheet and save it."
    )


def unit_of(sheet: Sheet, column: int) -> str | None:
    """The unit of the column's first value, such as $ or kg, "" if it has none, or None if there is no value."""
    cells = sheet.columns[column]
    if not is_text(cells):
        return ""
    for cell in cells[:HEAD]:
        text = " ".join((cell.as_py() or "").split())
        if text.lower() not in MISSING_NUMBER and not sheet.reading.is_missing(text):
            found = _WITH_UNIT.fullmatch(text[:60].lower())
            return "".join(found.groups("")) if found else ""
    return None


def _unusable(sheet: Sheet, column: int) -> DataError:
    return DataError(
        f"{sheet.where}: column {quoted(sheet.names[column])} holds {sheet.columns[column].type}, not "
        "numbers or words. Leave it out with drop=, list it in dates= or, if its values are names, in categorical=, "
        "or read it with from_files."
    )


def as_numbers(sheet: Sheet, column: int, *, insist: bool = False, unit: str = "") -> Array | None:
    """The column as float64, with NaN where a value is missing, or None if it is a column of words.

    A column whose cells or distinct values are mostly numbers, or any if `insist`, must hold nothing else.
    They may have the `unit` before or after them. Percentages become fractions, as a workbook holds them.
    """
    if (values := _as_numbers(sheet, column, insist, unit)) is None:
        return None
    if sheet.reading.infinity_is_missing and (is_infinite := np.isinf(values)).any():
        values = np.where(is_infinite, np.nan, values)
    if missing := sheet.reading.missing_numbers:
        as_stored = np.array(missing, np.float32 if sheet.columns[column].type == pa.float32() else float)
        values = np.where(np.isin(values, as_stored), np.nan, values)
    return values / 100 if unit == "%" else values


def _as_numbers(sheet: Sheet, column: int, insist: bool, unit: str) -> Array | None:
    cells = sheet.columns[column]
    kind = cells.type
    is_bytes = kind in (pa.binary(), pa.large_binary())
    if not (is_text(cells) or is_bytes or pa.types.is_dictionary(kind) or unit == "%"):
        tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
        if not (kind == pa.null() or any(test(kind) for test in tests)):
            raise _unusable(sheet, column)
        return np.asarray(cells.cast(pa.float64(), safe=False))

    typed = _as_text(sheet, column, cells)
    if not unit and pc.all(pc.ascii_is_decimal(typed)).as_py():
        return np.asarray(typed.cast(pa.float64()))
    text = pc.utf8_lower(typed)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring_regex(pc.replace_substring(text, "\u2212", "-"), r"\p{Zs}", " ")
    text = pc.if_else(
        pc.is_in(text, pa.array([*MISSING_NUMBER, *sheet.reading.missing], text.type)), None, text
    )
    if unit:
        if unit == "%" and (is_bare := ~_matches(text, "%$") & _matches(text, "^[-+0-9.,e]+$")).any():
            row = int(is_bare.argmax())
            raise DataError(
                f"{sheet.at(row, column)}: {quoted(typed[row].as_py())} has no %, as the column's other values have. "
                f"Give it one with {replacing(sheet.names[column], typed[row].as_py(), '5%')}."
            )
        around = rf"^([+-]?)\Q{unit}\E ?| ?\Q{unit}\E$"
        text = pc.replace_substring_regex(text, around, r"\1", max_replacements=1)
    fits = {mark: _matches(text, f"^{number(mark)}$") for mark in ".,"}
    present = text.is_valid().to_numpy()
    marks = [mark for mark in (sheet.decimal or ".,") if np.array_equal(fits[mark], present)]
    if len(marks) == 2 and (doubtful := _matches(text, "[.,]" if sheet.doubt_points else ",")).any():
        row = int(np.argmax(doubtful))
        raise DataError(
            f"{sheet.at(row, column)}: the mark in {quoted(text[row].as_py())} may set apart decimals or "
            'thousands. Pass decimal="." or decimal="," to from_table.'
        )
    if marks:
        text = pc.replace_substring_regex(text, THOUSANDS[marks[0]], "")
        for old, new in ((",", "."), ("true", "1"), ("false", "0")):
            text = pc.replace_substring(text, old, new)
        return np.asarray(text.cast(pa.float64()))

    numeric = fits["."] | fits[","]
    if _matches(text, "^[^a-z]*[0-9]|^[^a-z]*$").any():  # The pattern below is slow to compile.
        numeric |= _matches(text, _NEARLY_A_NUMBER)
    distinct = pc.count_distinct(text.filter(numeric)).as_py()
    has_most_values = distinct > 1 and 2 * distinct > pc.count_distinct(text).as_py()
    if not (insist or has_most_values or 2 * numeric.sum() >= present.sum()):
        return None
    mark = sheet.decimal or max(".,", key=lambda mark: int(fits[mark].sum()))
    row = int(np.argmax(present & ~fits[mark]))
    raise _no_number(sheet, row, column, typed[row].as_py(), mark)


def _no_number(sheet: Sheet, row: int, column: int, text: str, mark: str) -> DataError:
    if text == NO_RESULT:
        return _no_result(sheet, row, column)
    fault = f"{sheet.at(row, column)}: {quoted(text[:60])} is not a plain number like 1234{mark}5"
    if re.match(r"\d+([-/.])\w+\1\d+\b", text):
        return DataError(
            f"{fault}, but a date. Make features of it with from_table's dates=, name it as time=, or leave it "
            "out with drop=."
        )
    return DataError(
        f"{fault}. Tell from_table what it is: no value (missing=[{quoted(text[:60])}]), a number "
        f"({replacing(sheet.names[column], text[:60], 1)}), a row that is no example ({sheet.skipping(row)}), "
        f"or in a column of names (categorical=) or one to leave out (drop=).{sheet.separator_hint}"
    )


def _matches(text: Cells, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def has_padded_numbers(sheet: Sheet, column: int) -> bool:
    """Whether a value begins with a zero that its number would lose, as 007 does."""
    cells = sheet.columns[column]
    return is_text(cells) and bool(_matches(_as_text(sheet, column, cells), "^0[0-9]+$").any())
