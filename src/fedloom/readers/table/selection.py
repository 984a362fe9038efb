"""Which of a table's columns play which part, and which only tell the rows apart."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.examples import Array
from fedloom.errors import DataError, SettingError, quoted, warn
from fedloom.readers.table.encoding import Column
from fedloom.readers.table.notation import fold
from fedloom.readers.table.sheet import Key, Sheet, listed

_FEW_ROWS = 20
_ID = re.compile(r"(?i:^(id|uuid|guid|rowid|rownames|unnamed: 0\.\d+)$|[ _.-]id$|^id[ _.-])|[a-z0-9]I[dD]$")
# These may also be measurements, so their values have to count up or never repeat.
_COUNTER = re.compile(
    r"(?i)(^|[ _.])(index|idx|row|no|nr|nbr|mrn|num|number|key|obs|record|case|serial|sample|subject|patient|n°|#)\.?$"
    r"|^(level_0|\.\.\.1|sno|(?!.*(acid|lipid|fluid|solid|liquid|paid|roid)$|bid$)[a-z]+id)$"
    r"|(?-i:[a-z](No|Number)$)"
)


def as_keys(keys: Key | Iterable[Key] | None) -> list[Key]:
    if keys is None:
        return []
    if isinstance(keys, set | frozenset):
        return sorted(keys, key=str)  # A set's order differs from one process to the next.
    return [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)


@dataclass(frozen=True)
class Selection:
    label: Key | None
    client: Key | None
    features: Sequence[Key] | None
    dropped: Sequence[Key]
    categorical: Sequence[Key]
    kept: Sequence[Key]
    learned: Mapping[str, Any] | None
    reserved: Sequence[Key] = ()
    """Columns with a part of their own, which are not features by default."""

    def __post_init__(self) -> None:
        for key in [
            *self._roles(),
            *(self.features or ()),
            *self.dropped,
            *self.categorical,
            *self.kept,
            *self.reserved,
        ]:
            if isinstance(key, bool) or not isinstance(key, str | numbers.Integral):
                raise SettingError(f"A column is given by its name or its position, not by {key!r}.")
        if self.dropped and self.features is not None:
            raise SettingError("features= and drop= each choose the features. Give only one of them.")

    def _roles(self) -> list[Key]:
        return [key for key in (self.label, self.client) if key is not None]

    def names(self) -> list[str]:
        """The names that a header must have. A number in quotes may be that of a nameless column."""
        if self.learned is not None and not self.learned["has_header"]:
            return []
        keys = [*self._roles(), *self.kept, *self.reserved, *(self.features or ())]
        keys += [feature["name"] for feature in self.learned["features"]] if self.learned else []
        names = [key for key in keys if isinstance(key, str) and not key.isdecimal()]
        # The header lacks the names that were made up for a repeated or a nameless column.
        return [name for name in names if not re.search(r"^Unnamed: |\.[0-9]+$", name)]

    def text_columns(self, has_classes: bool) -> list[Key] | None:
        """The columns to keep as they are spelled, or None for all."""
        keys = [
            *self.categorical,
            *self.kept,
            *self.reserved,
            *([] if self.client is None else [self.client]),
        ]
        if self.learned is not None:
            if not self.learned["has_header"]:
                return None
            keys += [feature["name"] for feature in self.learned["features"] if "categories" in feature]
            has_classes = self.learned["classes"] is not None
        return keys + ([self.label] if has_classes and self.label is not None else [])

    def align(self, sheets: dict[str, Sheet]) -> dict[str, Sheet]:
        """The sheets, with those that have no header brought to one width, or to the training table's."""
        bare = {key: sheet for key, sheet in sheets.items() if not sheet.has_header}
        if self.learned is not None:
            return sheets | {key: self._named_like(sheet, self.learned) for key, sheet in bare.items()}
        if bare and (headed := [sheet for sheet in sheets.values() if sheet.has_header]):
            raise DataError(
                f"{headed[0].where} has a header, but {next(iter(bare.values())).where} has none. "
                "If all have one, pass header=True. Otherwise name the columns with header=[...]."
            )
        width = max((sheet.used_width for sheet in bare.values()), default=0)
        return sheets | {key: sheet.trim(width) for key, sheet in bare.items()}

    def _named_like(self, sheet: Sheet, learned: Mapping[str, Any]) -> Sheet:
        names = learned["names"]
        unlabelled = [name for name in names if name not in as_keys(learned["label"])]
        if self.label is None and sheet.used_width <= len(unlabelled):
            if len(sheet.names) > len(unlabelled) and unlabelled != names[: len(unlabelled)]:
                raise DataError(
                    f"{sheet.where} has no header and an empty last column, so it is unclear whether one of "
                    "the others is the label. Name its columns with header=[...]."
                )
            names = unlabelled
        sheet = sheet.trim(len(names))
        _check_width(sheet, len(names), "the training table")
        return replace(sheet, names=names)

    def declared(self, sheet: Sheet) -> set[str]:
        """The columns that the user, or their type, declares to be categories."""
        typed = {i for i, cells in enumerate(sheet.columns) if pa.types.is_dictionary(cells.type)}
        typed -= {sheet.find(key) for key in self._roles()}
        return {sheet.names[i] for i in typed | set(map(sheet.find, self.categorical))}

    def feature_columns(self, sheets: Sequence[Sheet]) -> list[Column]:
        first = sheets[0]
        roles = [first.find(key) for key in self._roles()]
        if len(set(roles)) < len(roles):
            raise SettingError(f"label and client are both column {quoted(first.names[roles[0]])}.")
        given = None if self.features is None else list(map(first.find, self.features))
        # A column to drop need not be in every table.
        ignored = {fold(key if isinstance(key, str) else first.name(key)): key for key in self.dropped}
        if self.learned is not None:
            names = [feature["name"] for feature in self.learned["features"]]
            plain = [feature["name"] for feature in self.learned["features"] if "date" not in feature]
            if given is not None and given != list(map(first.find, plain)):
                raise SettingError(f"like= was read with the features {listed(names)}. Leave features= out.")
            if used := [key for name, key in ignored.items() if name in map(fold, names)]:
                raise SettingError(f"like= was read with the feature {quoted(used[0])}. Leave drop= out.")
            return [Column.find(name, sheets) for name in names]

        for sheet in sheets[1:]:
            if not sheet.has_header:
                _check_width(sheet, len(first.names), first.where)
            elif given is None:
                _check_same_columns(sheet, first, set(ignored))
        if given is None:
            given = self._all_others(sheets, roles)
        elif self.label is not None and roles[0] in given:
            raise SettingError(
                f"The label, {quoted(first.name(self.label))}, is among features=. Take it out."
            )
        if not (given or self.reserved):
            raise first.error(f" has no column left for features. It has {listed(first.names)}.")
        return [Column.find(first.names[i], sheets) for i in given]

    def _all_others(self, sheets: Sequence[Sheet], roles: Sequence[int]) -> list[int]:
        first = sheets[0]
        names = [key for key in self.dropped if isinstance(key, str)]
        by_name = {first.find(n) for n in names if first.has(n) or not any(sheet.has(n) for sheet in sheets)}
        positions = [key for key in self.dropped if not isinstance(key, str)]
        taken = {*roles, *first.index, *by_name, *map(first.find, [*self.kept, *self.reserved, *positions])}
        others = [
            i for i in range(len(first.names)) if i not in taken and first.repeats.get(i) not in by_name
        ]
        # A feature with the label's name may be the label again.
        named_after = {first.repeats.get(i, i) for i in roles}
        for i in others:
            if (original := first.repeats.get(i, i)) in named_after:
                raise DataError(
                    f"{first.where} has several columns named {quoted(first.names[original])}. Give the position "
                    f"of the one that you mean, and leave the others out, as in drop=[{i}]."
                )
        return others


def _check_width(sheet: Sheet, width: int, other: str) -> None:
    if len(sheet.names) != width:
        raise DataError(
            f"{sheet.where} has {len(sheet.names)} columns, but {other} has {width}. "
            "Without a header, every table needs the same columns in the same order."
        )


def _check_same_columns(sheet: Sheet, first: Sheet, ignored: set[str]) -> None:
    def wanted(table: Sheet) -> dict[int, str]:
        return {
            i: name
            for i, name in enumerate(table.names)
            if i not in table.index and fold(name) not in ignored
        }

    shared = set(map(sheet.find, wanted(first).values()))
    if extra := [name for i, name in wanted(sheet).items() if i not in shared]:
        raise DataError(
            f"{sheet.where} has {listed(extra)}, which {first.where} lacks. "
            "Leave them out with drop=, or list the columns that the tables share in features=."
        )


def without_ids(columns: Sequence[Column], declared: set[str], labels: Array | None) -> list[Column]:
    """The columns that are features by default. An id would teach a model the file's order, and often the label."""
    ids = {column.name: column for column in columns if column.name not in declared and _is_id(column)}
    kept = [column for column in columns if column.name not in ids]
    if columns and not kept:
        raise DataError(
            f"{columns[0].first.where} has no features but {listed(list(ids))}, which only tells the rows "
            "apart. To use it all the same, list it in features=."
        )
    if ids:
        warn(
            f"Left out {listed(list(ids))}, which only tells the rows apart. To use it, list it in features=."
        )
    if len(kept) > 1 and labels is not None and _is_sorted(labels):
        for column in kept:
            if column.name not in declared and _counts_rows(column, _FEW_ROWS):
                raise DataError(
                    f"{column.first.where}: column {quoted(column.name)} counts the rows, which are sorted by "
                    f"label, so it gives the label away. Leave it out with drop=[{quoted(column.name)}], "
                    "or list the features in features=."
                )
    return kept


def _is_id(column: Column) -> bool:
    sheet, position = column.parts[0]
    if not sheet.has_header:
        return position == 0 and len(sheet.names) > 2 and _counts_rows(column, _FEW_ROWS)
    if _ID.search(column.name):
        words, rows = column.words(numerals=True)
        if any(re.fullmatch(r"-?[0-9]*[.,][0-9]+", word) for word in words[:100]):
            return False
        ends = np.cumsum(column.sizes)
        distinct = sum(len(np.unique(part)) for part in np.split(rows, ends[:-1]))
        return len(words) > 1 and (distinct == len(rows) or 2 * distinct > max(len(rows), _FEW_ROWS))
    if not _COUNTER.search(column.name):
        return False
    words, rows = column.words(numerals=True)
    never_repeats = len(words) == len(rows) >= _FEW_ROWS and all(map(str.isdecimal, words))
    return never_repeats or _counts_rows(column, 5, in_any_order=True)


def _counts_rows(column: Column, least: int, *, in_any_order: bool = False) -> bool:
    """Whether each table's values go up by one from row to row. `in_any_order`, also with some left out."""
    if sum(column.sizes) < least:
        return False
    for sheet, position in column.parts:
        try:
            values = np.asarray(pc.cast(sheet.columns[position], "float64"))
        except (ValueError, NotImplementedError):
            return False
        steps = np.diff(np.sort(values) if in_any_order else values)
        may_skip = in_any_order and np.all((steps >= 1) & (steps % 1 == 0))
        if np.sum(steps == 1) < len(steps) * (0.5 if may_skip else 1):
            return False
    return True


def _is_sorted(labels: Array) -> bool:
    """Whether the rows come class by class."""
    runs = 1 + np.count_nonzero(labels[1:] != labels[:-1])
    return bool(1 < runs <= len(labels) / 5 and runs == len(np.unique(labels)))
