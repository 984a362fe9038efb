"""Which of a table's columns play which part."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from fedloom.data.table.encoding import Column
from fedloom.data.table.sheet import Key, Sheet, fold, listed
from fedloom.errors import DataError, SettingError, quoted


def as_keys(keys: Iterable[Key] | None) -> list[Key]:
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

    def __post_init__(self) -> None:
        for key in [*self._roles(), *(self.features or ()), *self.dropped, *self.categorical, *self.kept]:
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
        keys = [*self._roles(), *self.kept, *(self.features or ())]
        keys += [feature["name"] for feature in self.learned["features"]] if self.learned else []
        return [key for key in keys if isinstance(key, str) and not key.isdecimal()]

    def text_columns(self, has_classes: bool) -> list[Key] | None:
        """The columns to keep as they are spelled, or None for all."""
        keys = [*self.categorical, *self.kept, *([] if self.client is None else [self.client])]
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
                "Give every table one, or none."
            )
        width = max((sheet.used_width for sheet in bare.values()), default=0)
        return sheets | {key: sheet.trim(width) for key, sheet in bare.items()}

    def _named_like(self, sheet: Sheet, learned: Mapping[str, Any]) -> Sheet:
        names = learned["names"]
        unlabelled = [name for name in names if name != learned["label"]]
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
        if self.learned is not None:
            names = [feature["name"] for feature in self.learned["features"]]
            if given is not None and given != list(map(first.find, names)):
                raise SettingError(f"like= was read with the features {listed(names)}. Leave features= out.")
            if used := [key for key in self.dropped if _has(first, key, among=names)]:
                raise SettingError(f"like= was read with the feature {quoted(used[0])}. Leave drop= out.")
            return [Column.find(name, sheets) for name in names]

        for sheet in sheets[1:]:
            if given is None or not sheet.has_header:
                _check_same_columns(sheet, first)
        if given is None:
            others = {*roles, *first.index, *map(first.find, [*self.kept, *self.dropped])}
            given = [i for i in range(len(first.names)) if i not in others]
        elif self.label is not None and roles[0] in given:
            raise SettingError(
                f"The label, {quoted(first.names[roles[0]])}, is among features=. Take it out."
            )
        if not given:
            raise DataError(f"{first.where} has no column left for features. It has {listed(first.names)}.")
        return [Column.find(first.names[i], sheets, by_default=self.features is None) for i in given]


def _has(sheet: Sheet, key: Key, *, among: Sequence[str]) -> bool:
    """Whether `key` is one of these names. The sheet need not have a column that is named."""
    return fold(key if isinstance(key, str) else sheet.names[sheet.find(key)]) in map(fold, among)


def _check_same_columns(sheet: Sheet, first: Sheet) -> None:
    if sheet.has_header:
        shared = {sheet.find(name) for i, name in enumerate(first.names) if i not in first.index}
        if extra := [name for i, name in enumerate(sheet.names) if i not in shared and i not in sheet.index]:
            raise DataError(
                f"{sheet.where} has {listed(extra)}, which {first.where} lacks. "
                "List the columns that they share in features=."
            )
    else:
        _check_width(sheet, len(first.names), first.where)


def _check_width(sheet: Sheet, width: int, other: str) -> None:
    if len(sheet.names) != width:
        raise DataError(
            f"{sheet.where} has {len(sheet.names)} columns, but {other} has {width}. "
            "Without a header, every table needs the same columns in the same order."
        )
