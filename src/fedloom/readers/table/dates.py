"""Dates in a table: as the time of each row, and as features."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import DataError, quoted
from fedloom.readers.table.encoding import Column
from fedloom.readers.table.notation import MISSING

ISO = "iso"
_DAYS = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"]
_DAYS += ["%Y/%m/%d", "%Y-%m-%d", "%d-%b-%Y", "%d %b %Y", "%Y-%m"]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_PARTS = ("year", "month", "day", "hour", "minute", "second")
_SECOND = np.timedelta64(1, "s")


class Dates(NamedTuple):
    """NaT stands for a missing one."""

    local: Array
    """As the clock on the wall showed them."""
    instants: Array
    format: str


def read_dates(columns: Sequence[Column], format: str | None) -> Dates:
    """From one column; from a date and a time of day; or from a year, a month, a day and so on."""
    parts = [column.words(numerals=True) for column in columns]
    distinct, rows = np.unique(np.stack([codes for _, codes in parts], 1), axis=0, return_inverse=True)
    cells = [
        [words[code] for (words, _), code in zip(parts, codes, strict=True)] for codes in distinct.tolist()
    ]
    texts = ["" if any(word.lower() in MISSING for word in each) else _joined(each, format) for each in cells]
    if format is None and len(columns) > 1 and any(all(map(str.isdecimal, each)) for each in cells):
        _check_parts(columns)
    format = format or compact_format([text for text in texts if text])

    def at(place: int) -> str:
        return f"{columns[0].at(int(np.argmax(rows.ravel() == place)))}: {quoted(texts[place][:60])}"

    readings, furthest = dict[str, list[datetime | None]](), 0
    for candidate in [format] if format else [ISO, *_DAYS]:
        parse, found = _parser(candidate), list[datetime | None]()
        with suppress(ValueError):
            for text in texts:
                found.append(parse(text) if text else None)
            readings[candidate] = found
        furthest = max(furthest, len(found))
        if ISO in readings:
            break
    if not readings:
        like = "written as the others are" if format in (None, ISO) else f"of the form {quoted(format)}"
        raise DataError(
            f'{at(furthest)} is no date {like}. Give their form, as in date_format="%d/%m/%y", or take it for a '
            "missing value with missing=."
        )
    (format, dates), *others = readings.items()
    for other, theirs in others:
        if doubts := [place for place, date in enumerate(dates) if date != theirs[place]]:
            raise DataError(
                f"{at(doubts[0])} may have the day or the month first. Pass date_format={quoted(format)} or "
                f"date_format={quoted(other)}."
            )
    local = np.array([date and date.replace(tzinfo=None) for date in dates], "datetime64[us]")
    offsets = np.array([(date and date.utcoffset()) or timedelta() for date in dates], "timedelta64[us]")
    return Dates(local[rows.ravel()], (local - offsets)[rows.ravel()], format)


def calendar(dates: Array) -> dict[str, Array]:
    """The years since 1970; and the place in the year, the week and the day, each as a point on a circle."""
    days = (dates - np.datetime64("1970-01-05")) / _SECOND / 86_400  # It was a Monday.
    year = dates.astype("datetime64[Y]")
    start, end = (each.astype(dates.dtype) for each in (year, year + np.timedelta64(1, "Y")))
    turns = {"year": (dates - start) / (end - start), "week": np.floor(days) % 7 / 7, "day": days % 1}
    features = {"years": (days + 4) / 365.2425}
    for name, turn in turns.items():
        features |= {f"{name}_sin": np.sin(2 * np.pi * turn), f"{name}_cos": np.cos(2 * np.pi * turn)}
    return features


def has_clock(dates: Array) -> bool:
    known = dates[dates == dates]
    return bool((known != known.astype("datetime64[D]")).any())


def compact_format(words: Sequence[str]) -> str | None:
    """The form of dates that look like numbers, such as 20240131 and 202401."""
    if len(sizes := set(map(len, words))) != 1 or (size := sizes.pop()) not in range(6, 15, 2):
        return None
    if not all(word.isdecimal() and word[:2] in ("19", "20") for word in words):
        return None
    with suppress(ValueError):
        format = "%Y%m%d%H%M%S"[: size - 2]
        return format if all(f"{_with_any_clock(format, word):{format}}" == word for word in words) else None
    return None


def _check_parts(columns: Sequence[Column]) -> None:
    for column, expected in zip(columns, _PARTS, strict=False):
        name = column.name.lower()
        if expected not in name and any(unit in name for unit in (*_PARTS, "week", "quarter")):
            raise DataError(
                f"Column {quoted(column.name)} stands where a date's {expected} does. List the parts as year, month, "
                'day and so on; or give their form with spaces between, as in date_format="%d %m %y".'
            )


def _joined(words: Sequence[str], format: str | None) -> str:
    is_hour = len(words) == 2 and not words[0].isdecimal() and words[1].isdecimal() and len(words[1]) <= 2
    if is_hour and "%H" not in (format or ""):
        return f"{words[0]} {words[1]:0>2}:00"
    are_parts = 1 < len(words) <= len(_PARTS) and len(words[0]) == 4 and all(map(str.isdecimal, words))
    if format not in (None, ISO) or not are_parts:
        return " ".join(words)
    numbers = [*map(int, words), *(1, 1, 1, 0, 0, 0)[len(words) :]]
    return "{:04}-{:02}-{:02} {:02}:{:02}:{:02}".format(*numbers)


def _parser(format: str) -> Callable[[str], datetime]:
    return datetime.fromisoformat if format == ISO else partial(_with_any_clock, format)


def _with_any_clock(format: str, text: str) -> datetime:
    for clock in _CLOCKS[: len(_CLOCKS) if ":" in text and ":" not in format else 1]:
        with suppress(ValueError):
            return datetime.strptime(text, format + clock)
    raise ValueError(text)
