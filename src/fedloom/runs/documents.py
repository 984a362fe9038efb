"""The versioned JSON files of experiments, studies and exported models, and the folders that hold them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.errors import DataError, quoted
from fedloom.readers.listing import is_clutter
from fedloom.storage.versioned import DamagedError, damaged, read_document, write_document


def write_json(path: Path, kind: str, contents: Mapping[str, Any]) -> None:
    """Arrays become lists, and a number that is not finite becomes null."""
    text = json.dumps(
        contents, default=lambda each: dict(each) if isinstance(each, Mapping) else each.tolist()
    )
    write_document(path, kind, json.loads(text, parse_constant=lambda _: None))


def read_json(path: Path, kind: str, keys: Iterable[str], newest: int | None = None) -> dict[str, Any]:
    """The contents, which must have these keys."""
    if not (contents := read_document(path, kind, newest)).keys() >= set(keys):
        raise damaged(path)
    return contents


def check_ours(
    folder: Path, what: str, mark: str, kind: str | None = None, newest: int | None = None
) -> None:
    """Refuse a folder that has things in it, unless `mark` is among them.

    If the mark is a document of some `kind`, also refuse another program's, or a newer fedloom's.
    """
    if folder.is_file():
        raise DataError(f"{quoted(folder)} is a file, and {what} is kept in a folder. Choose another name.")
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    if mark not in names and not all(map(is_clutter, names)):
        raise DataError(
            f"{quoted(folder)} holds something other than {what}, so nothing was written. "
            "Choose a new or empty folder."
        )
    if kind and mark in names:
        with suppress(DamagedError):
            read_document(folder / mark, kind, newest)
