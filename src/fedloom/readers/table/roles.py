"""Columns with a part of their own: several labels, positive labels, the time, dates, and ids for embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples
from fedloom.data.labels import class_name
from fedloom.data.times import TIME
from fedloom.errors import DataError, SettingError, quoted, warn
from fedloom.readers.table.dates import calendar, compact_format, has_clock, read_dates
from fedloom.readers.table.encoding import Column, Feature, encode_labels, number_feature
from fedloom.readers.table.notation import MISSING, is_number, respelled
from fedloom.readers.table.sheet import Key, Sheet, listed, replacing

MAX_IDS = 1_000_000
_ANSWERS = dict.fromkeys(["no", "n", "f", "absent", "negative"], 0)
_ANSWERS |= dict.fromkeys(["yes", "y", "t", "present", "positive"], 1)


def several_labels(keys: Sequence[Key], tables: Sequence[Sheet], *, are_flags: bool | None) -> Array:
    """A column of `y` for each: int64 if all are a yes or no, and float64 otherwise."""
    values = []
    for column in (Column.find(key, tables) for key in keys):
        numbers, names = encode_labels(column, None, declared=False, is_learned=False)
        if other := [name for name in names or () if name.lower() not in _ANSWERS]:
            raise DataError(
                f"{column.first_with(other[0])}: {quoted(other[0])} is no number, yes or no, as each of several "
                f"labels must be. Give it one with {replacing(column.name, other[0], 1)}."
            )
        values.append(np.array([_ANSWERS[name.lower()] for name in names])[numbers] if names else numbers)
        if are_flags and (wrong := ~np.isin(values[-1], (0, 1))).any():
            raise DataError(
                f"{column.at(int(wrong.argmax()))} is not 0 or 1, as the training table's labels are."
            )
    y = np.stack(values, 1)
    return y.astype(np.int64 if are_flags is not False and np.isin(y, (0, 1)).all() else np.float64)


def as_two_classes(
    column: Column, positive: Any, renamed: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """What replaces each label, after those that the user `renamed`; and the two classes, negative first."""
    wanted = list(
        map(class_name, positive if isinstance(positive, list | tuple | set | range) else [positive])
    )
    words, _ = column.words(numerals=False)
    meant = respelled(words, renamed)
    labels = {word: renamed.get(word if word in renamed else meant[word] or word, word) for word in words}
    labels = {old: new for old, new in labels.items() if new.lower() not in MISSING}
    labels = {old: new for old, new in labels.items() if not column.first.reading.is_missing(new)}
    matches = {
        new: new if new in wanted else like for new, like in respelled(labels.values(), wanted).items()
    }
    if absent := [name for name in wanted if name not in matches.values()]:
        raise SettingError(
            f"positive lists {quoted(absent[0])}, but column {quoted(column.name)} has {listed(sorted(matches))}."
        )
    if all(matches.values()):
        raise SettingError(
            f"positive lists every label of column {quoted(column.name)}, so none is negative."
        )
    classes = (
        sorted(matches, key=lambda name: bool(matches[name]))
        if len(matches) == 2
        else ["negative", "positive"]
    )
    return dict(renamed) | {old: classes[bool(matches[new])] for old, new in labels.items()}, classes


def refuse_shifted(learned: Mapping[str, Any], tables: Sequence[Sheet]) -> None:
    """With no header, rows that have an id and no label are as wide as the training table's."""
    if not (isinstance(label := learned["label"], str) and learned["classes"]):
        return
    known = [*learned["classes"], *learned.get("replace", {}).get(label, ())]
    for table in (each for each in tables if not each.has_header and each.has(label)):
        column = Column.find(label, [table])
        for word, meant in respelled(column.words(numerals=True)[0], known).items():
            if not (meant or word in known or word.lower() in MISSING or table.reading.is_missing(word)):
                raise DataError(
                    f"{table.where} has no header, and {quoted(word)} where the training table had its labels. So "
                    "its columns may be other ones. Name them with header=[...]."
                )


def time_column(keys: Sequence[Key], tables: Sequence[Sheet], format: str | None) -> Examples:
    """Numbers as they are, and dates as datetime64, in UTC where they name a zone."""
    columns = [Column.find(key, tables) for key in keys]
    words = [word for word in columns[0].categories[0] if word.lower() not in MISSING]
    is_plain = len(columns) == 1 and not format and not compact_format(words)
    are_numbers = is_plain and all(is_number(word.replace(",", ".")) for word in words)
    times = columns[0].numbers() if are_numbers else read_dates(columns, format).instants
    if (missing := times != times).any():
        sheet, row, _ = columns[0].locate(first := int(missing.argmax()))
        raise DataError(
            f"{columns[0].at(first)}: the time is missing. Leave the row out with {sheet.skipping(row)}."
        )
    return {TIME: times}


def date_features(
    keys: Sequence[Key], tables: Sequence[Sheet], format: str | None, fill: float | None
) -> list[tuple[Feature, Array]]:
    columns = [Column.find(key, tables) for key in keys]
    dates = read_dates(columns, format)
    about = {"columns": [column.name for column in columns], "format": dates.format}
    return [
        (number_feature(columns[0].name, values, fill) | about | {"date": part}, values)
        for part, values in calendar(dates.local).items()
        if has_clock(dates.local) or not part.startswith("day")
    ]


def learned_dates(
    features: Sequence[Feature], tables: Sequence[Sheet], format: str | None
) -> dict[int, Array]:
    """The values of the features that are parts of dates, by their places."""
    read: dict[tuple[str, ...], dict[str, Array]] = {}
    for feature in (each for each in features if "date" in each):
        if (names := tuple(feature["columns"])) not in read:
            columns = [Column.find(name, tables) for name in names]
            try:
                dates = read_dates(columns, format or feature["format"])
            except DataError:
                # The training table's form only settles a doubt. New rows may come in another.
                dates = read_dates(columns, format)
            read[names] = calendar(dates.local)
    return {at: read[tuple(f["columns"])][f["date"]] for at, f in enumerate(features) if "date" in f}


def learn_ids(key: Key, tables: Sequence[Sheet]) -> tuple[str, list[str]]:
    """A column's name, and its sorted values."""
    column = Column.find(key, tables)
    words = sorted(word for word in column.categories[0] if word.lower() not in MISSING)
    if column.name in ("x", "y", TIME) or len(words) > MAX_IDS:
        raise SettingError(
            f"embed= cannot hold column {quoted(column.name)}: it takes up to {MAX_IDS:,} values, and the names x, "
            "y and time are taken."
        )
    return column.name, words


def id_columns(embedded: Mapping[str, Sequence[str]], tables: Sequence[Sheet]) -> Examples:
    """Each value's place from 1, and 0 for one that is missing or new."""
    found = {}
    for name, values in embedded.items():
        column, places = Column.find(name, tables), {value: place for place, value in enumerate(values, 1)}
        words, rows = column.categories
        if new := [word for word in words if word not in places and word.lower() not in MISSING]:
            warn(f"{column.first_with(new[0])}: the training table had no {listed(new, 5)}, which becomes 0.")
        found[name] = np.array([places.get(word, 0) for word in words], np.int64)[rows]
    return found
