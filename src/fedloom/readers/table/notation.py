"""How people spell numbers, missing values and words. The patterns suit both `re` and Arrow."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")
# Among words these may be values, as in none, mild, severe.
MISSING_NUMBER = (*MISSING, "none", "-", "--", ".", "-nan")
SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
NO_RESULT = "#FORMULA!"
"""Stands for a workbook's formula that was saved without its result."""
THOUSANDS = {".": "[, '\u2019]", ",": "[. '\u2019]"}


def plain_number(decimal: str) -> str:
    return rf"(?:[+-]?(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)(?:e[+-]?[0-9]+)?|[+-]?inf(?:inity)?)"


def number(decimal: str) -> str:
    """A number in lower case with this decimal mark, perhaps with its thousands set apart."""
    grouped = rf"[+-]?[1-9][0-9]{{0,2}}(?:{THOUSANDS[decimal]}[0-9]{{3}})+(?:[{decimal}][0-9]*)?"
    return rf"(?:{plain_number(decimal)}|{grouped}|true|false)"


_NUMBERS = {decimal: re.compile(number(decimal)) for decimal in ".,"}
_LONGEST = 400
_EXACT = re.compile(r"[+-]?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]{0,30})?(?:e[+-]?[0-9]{1,3})?")


def marks_that_fit(cell: str) -> list[str]:
    cell = re.sub(r"\s", " ", cell.lower().replace("\u2212", "-"))
    return [mark for mark, pattern in _NUMBERS.items() if len(cell) < _LONGEST and pattern.fullmatch(cell)]


def is_number(cell: str) -> bool:
    return bool(marks_that_fit(cell))


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_NUMBER and not is_number(cell)


def evident_decimal(columns: Iterable[Iterable[str]]) -> str | None:
    """The decimal mark, if columns of numbers hold some that only one mark explains, and agree on it."""
    marks = set()
    for column in columns:
        fits = [marks_that_fit(cell.strip(" $€£%")) for cell in column if cell.lower() not in MISSING_NUMBER]
        if 2 * sum(map(bool, fits)) > len(fits):
            marks |= {fit[0] for fit in fits if len(fit) == 1}
    return marks.pop() if len(marks) == 1 else None


def fold(text: str) -> str:
    """Text without the differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _normal_form(word: str) -> str | Decimal:
    if len(word) == 1 and word.isalpha():
        return word  # As codes, a and A do differ.
    word = fold(word)
    word = {"true": "1", "false": "0"}.get(word, word)
    return Decimal(word) if _EXACT.fullmatch(word) else word.rstrip(".") or word


def respelled(words: Iterable[str], known: Iterable[str]) -> dict[str, str | None]:
    """For each word, the one known word that differs only in how it is written, as `Low.` and `low` do."""
    by_form: dict[str | Decimal, str | None] = {}
    for word in known:
        form = _normal_form(word)
        by_form[form] = None if form in by_form else word
    return {word: by_form.get(_normal_form(word)) for word in words}


def two_spellings(words: Iterable[str], *, are_ids: bool = False) -> tuple[str, str] | None:
    """A word, and an earlier one that differs from it only in letter case, spacing, or a final stop or `.0`."""
    seen: dict[str, str] = {}
    for word in words:
        is_whole = word.endswith(".0") and word[:-2].isdecimal()
        plain = word[:-2] if is_whole else word if are_ids and len(word) == 1 else fold(word).rstrip(".")
        if (other := seen.setdefault(plain, word)) != word:
            return word, other
    return None
