"""New values in the place of a table's own, as `labels=` and `replace=` ask."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedloom.data.examples import Array
from fedloom.data.labels import class_name
from fedloom.errors import SettingError, quoted, warn
from fedloom.readers.table.cells import as_words, is_text
from fedloom.readers.table.notation import MISSING, is_number, respelled
from fedloom.readers.table.selection import Selection
from fedloom.readers.table.sheet import Cells, Key, Sheet


def as_replacements(keys: Sequence[Key], labels: object, replace: object) -> dict[Key, dict[str, str]]:
    """The user's `labels=` and `replace=` as `{column: {old: new}}`, in text, with "" for a missing value."""

    def as_text(argument: str, given: object) -> dict[str, str]:
        if not isinstance(given, Mapping):
            raise SettingError(
                f'{argument} must map old values to new ones, as in {{"Yes": "yes"}}, not {given!r}.'
            )
        return {word(old): word(new) for old, new in given.items()}

    def word(value: object) -> str:
        return "" if value is None or value != value else class_name(value).strip()

    if not isinstance(replace, Mapping | None) or not all(isinstance(k, str | int) for k in replace or ()):
        raise SettingError(f"replace must be {{column: {{old: new}}}}, not {replace!r}.")
    found = {key: as_text(f"replace[{key!r}]", new) for key, new in (replace or {}).items()}
    if labels is not None:
        if not keys:
            raise SettingError("labels= renames the labels. Name their column with label=.")
        found |= {key: found.get(key, {}) | as_text("labels", labels) for key in keys}
    return found


def replace_values(
    sheets: dict[str, Sheet], given: Mapping[Key, Mapping[str, str]], chosen: Selection, several: list[str]
) -> tuple[dict[str, Sheet], dict[str, dict[str, str]]]:
    """The sheets with new values, those of `like` included, and the replacements by their columns' names."""
    first, by_name = next(iter(sheets.values())), dict[str, dict[str, str]]()
    kept = (chosen.learned or {}).get("replace", {})
    for key, new in [*((name, new) for name, new in kept.items() if first.has(name)), *given.items()]:
        by_name.setdefault(first.name(key), {}).update(new)
    if not by_name:
        return sheets, by_name
    label, client = (None if key is None else first.name(key) for key in (chosen.label, chosen.client))
    results, met = {}, set[tuple[str, str]]()
    for table, sheet in sheets.items():
        columns, stays = list(sheet.columns), np.ones(len(sheet.rows), bool)
        for name, new in by_name.items():
            column = sheet.find(name)
            columns[column], olds, is_emptied = _replaced(sheet, column, new, is_id=name == client)
            met |= {(name, old) for old in olds}
            if name in (label, client) or name in several:
                stays &= ~is_emptied
        sheet = dataclasses.replace(sheet, columns=columns)
        results[table] = sheet if stays.all() else sheet.keep(stays)
    unmet = [(name, old) for name, new in by_name.items() for old in new if old and (name, old) not in met]
    if unmet and chosen.learned is None:
        warn(f"Column {quoted(unmet[0][0])} has no value {quoted(unmet[0][1])} to replace.")
    return results, by_name


def _replaced(
    sheet: Sheet, column: int, new: dict[str, str], *, is_id: bool
) -> tuple[Cells, list[Any], Array]:
    """A column's new cells, the old values that it had, and the rows whose value became a missing one."""
    cells, (words, rows) = sheet.columns[column], as_words(sheet, column)
    meant = {} if is_id else respelled(words, new)  # 7.0 and NA are ids like any other.
    meant |= {word: "" for word in meant if word.lower() in MISSING or sheet.reading.is_missing(word)}
    olds: list[Any] = [word if word in new else meant.get(word) for word in words]
    for place, old in enumerate(olds):
        words[place] = word = new.get(old, words[place])
        if sheet.decimal == "," and (old in new or not is_text(cells)) and is_number(word):
            words[place] = word.replace(".", ",")
    texts = pa.array(words, pa.string()).take(rows)
    texts = texts.dictionary_encode() if pa.types.is_dictionary(cells.type) else texts
    return pa.chunked_array([texts]), olds, np.array([new.get(old) == "" for old in olds], bool)[rows]
