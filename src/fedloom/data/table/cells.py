"""Read one column as numbers or as words, and refuse one that could be misread."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.examples import Array
from fedloom.data.table.notation import MISSING_NUMBER, THOUSANDS, number
from fedloom.data.table.sheet import Cells, Sheet
from fedloom.errors import DataError, quoted

# Digits with no letter but a unit's, such as $5, (12), 3%, 12 kg or a date.
_NEARLY_A_NUMBER = (
    r"^[^\pL\pN<>]*\pN[\pN.,' ]*(?:[^\pL\pN+]*|[kcm]?[gml]| \pL[\pL/]*|(?:[-/.]\pN+){2}(?:[ t].*)?)$"
)


def is_text(cells: Cells) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def as_words(sheet: Sheet, column: int) -> tuple[list[str], Array]:
    """The distinct values as text, in order of first appearance, and each row's place among them.

    Spaces around a value are dropped, accents are composed, and an empty cell is "".
    """
    cells = sheet.columns[column]
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    encoded = _as_text(sheet, column, cells).combine_chunks().dictionary_encode()
    spellings = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    places = {word: place for place, word in enumerate(dict.fromkeys(spellings))}
    return list(places), np.array([places[word] for word in spellings], np.intp)[encoded.indices.to_numpy()]


def _as_text(sheet: Sheet, column: int, cells: Cells) -> Cells:
    try:
        if pa.types.is_dictionary(cells.type):
            cells = pa.chunked_array(
                [chunk.dictionary.cast(pa.large_string()).take(chunk.indices) for chunk in cells.chunks],
                pa.large_string(),
            )
        return pc.utf8_trim(cells.cast(pa.large_string()).fill_null(""), " \t\r\n\0\xa0\u3000")
    except pa.ArrowException:
        raise _unusable(sheet, column) from None


def _unusable(sheet: Sheet, column: int) -> DataError:
    return DataError(
        f"{sheet.where}: column {quoted(sheet.names[column])} holds {sheet.columns[column].type}, not "
        "numbers or words. Turn it into numbers, leave it out with drop=, or keep it with from_files."
    )


def as_numbers(sheet: Sheet, column: int, *, insist: bool = False) -> Array | None:
    """The column as float64, with NaN where a value is missing, or None if it is a column of words.

    A column whose cells or distinct values are mostly numbers, or any if `insist`, must hold nothing else.
    """
    cells = sheet.columns[column]
    kind = cells.type
    if not (is_text(cells) or pa.types.is_dictionary(kind)):
        tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
        if not (kind == pa.null() or any(test(kind) for test in tests)):
            raise _unusable(sheet, column)
        return np.asarray(cells.cast(pa.float64(), safe=False))

    typed = _as_text(sheet, column, cells)
    text = pc.utf8_lower(typed)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring_regex(pc.replace_substring(text, "\u2212", "-"), r"\p{Zs}", " ")
    text = pc.if_else(pc.is_in(text, pa.array(MISSING_NUMBER, text.type)), None, text)
    fits = {mark: _matches(text, f"^{number(mark)}$") for mark in ".,"}
    present = text.is_valid().to_numpy()
    marks = [mark for mark in (sheet.decimal or ".,") if np.array_equal(fits[mark], present)]
    if len(marks) == 2:
        _refuse_ambiguous(sheet, column, text)
    if marks:
        return _parse(text, marks[0])

    numeric = fits["."] | fits[","] | _matches(text, _NEARLY_A_NUMBER)
    distinct = pc.count_distinct(text.filter(numeric)).as_py()
    has_most_values = distinct > 1 and 2 * distinct > pc.count_distinct(text).as_py()
    if not (insist or has_most_values or 2 * numeric.sum() >= present.sum()):
        return None
    mark = sheet.decimal or max(".,", key=lambda mark: int(fits[mark].sum()))
    row = int(np.argmax(present & ~fits[mark]))
    like = "1234.5" if mark == "." else "1234,5"
    raise DataError(
        f"{sheet.at(row, column)}: {quoted(typed[row].as_py()[:60])} is not a plain number like {like}. Mend "
        "or empty such cells, leave the column out with drop=, or, if its values are names, list it in "
        "from_table's categorical=."
    )


def _matches(text: Cells, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def _refuse_ambiguous(sheet: Sheet, column: int, text: Cells) -> None:
    doubtful = _matches(text, "[.,]" if sheet.doubt_points else ",")
    if doubtful.any():
        row = int(np.argmax(doubtful))
        raise DataError(
            f"{sheet.at(row, column)}: the mark in {quoted(text[row].as_py())} may set apart decimals or "
            'thousands. Pass decimal="." or decimal="," to from_table.'
        )


def _parse(text: Cells, mark: str) -> Array:
    text = pc.replace_substring_regex(text, THOUSANDS[mark], "")
    for old, new in ((",", "."), ("true", "1"), ("false", "0")):
        text = pc.replace_substring(text, old, new)
    return np.asarray(text.cast(pa.float64()))
