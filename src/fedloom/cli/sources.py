"""Open whatever a command was given as its source."""

import os
from pathlib import Path
from typing import Any

from fedloom.data import loaders
from fedloom.data.federation import Federation
from fedloom.data.files import from_files
from fedloom.data.images import from_image_folder
from fedloom.data.listing import is_clutter, list_files, split_name
from fedloom.data.table import from_table
from fedloom.data.table import read as tables
from fedloom.errors import SettingError, quoted
from fedloom.formats.load import format_of, load, split_names
from fedloom.partition import IID, Dirichlet

_DEALING = {"like", "clients", "alpha", "seed"}
_READING = {"header", "decimal", "charset", "sheet"}
_KINDS = {
    "format": ("a store or in another tool's format", {"split", "feature"}),
    "files": ("one file a client", {"classes"}),
    "images": ("an image folder", {"size", *_DEALING}),
    "table": ("a table", {"label", "client", "classes", "feature", "categorical", *_READING, *_DEALING}),
}


def kind_of(source: str) -> str:
    """Which way to read a path or a pattern: "format", "files", "images" or "table"."""
    path = Path(source).expanduser()
    found = format_of(path) if os.path.exists(path) else None  # noqa: PTH110  (a pattern can be too long)
    if found is not None and not (found == "leaf" and path.is_dir() and not split_names(path)):
        return "format"
    if os.path.isdir(path):  # noqa: PTH112
        files = [file for file in path.iterdir() if file.is_file() and not is_clutter(file.name)]
        has_folders = any(file.is_dir() and not is_clutter(file.name) for file in path.iterdir())
        suffixes = {split_name(file)[1] for file in files} & loaders.SUFFIXES
        if suffixes <= {".txt"} and (found or has_folders):
            return "format" if found else "images"
    else:
        suffixes = {split_name(file)[1] for file in list_files(source).values()}
    return "files" if suffixes & (loaders.SUFFIXES - tables.SUFFIXES) else "table"


def splits_of(source: str) -> list[str]:
    return split_names(Path(source).expanduser())


def open_source(source: str, kind: str, **options: Any) -> Federation:
    """The clients. `options` are the command's, by name; one that would have no effect is refused."""
    given = {name: value for name, value in options.items() if value is not None and value != []}
    what, accepted = _KINDS[kind]
    if unused := sorted(given.keys() - accepted):
        raise SettingError(f"{quoted(source)} is {what}, so --{unused[0]} does not apply. Leave it out.")
    if kind == "format":
        return load(source, given.get("split"), features=dict(map(_feature, given.get("feature", ()))))
    if "classes" in given:
        given["classes"] = [name.strip() for name in given["classes"].split(",")]
    if kind == "files":
        return from_files(source, **given)

    if "like" in given:
        given["like"] = load(given["like"])
    if "clients" in given:
        count, alpha = given.pop("clients"), given.pop("alpha", None)
        given["partition"] = IID(count) if alpha is None else Dirichlet(count, alpha)
    elif "alpha" in given:
        raise SettingError("--alpha needs --clients, the number of clients to deal the rows to.")
    if kind == "images":
        return from_image_folder(source, **given)
    for name in given.keys() & {"label", "client"}:
        given[name] = _key(given[name])
    for option, name in ("feature", "features"), ("categorical", "categorical"):
        if option in given:
            given[name] = list(map(_key, given.pop(option)))
    if "like" not in given:
        given.setdefault("label", None)
    return from_table(source, **given)


def _key(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _feature(text: str) -> tuple[str, tuple[str, list[int] | None]]:
    try:
        name, dtype, shape = text.rsplit(":", 2)
        return name, (dtype, None if shape == "uneven" else [int(side) for side in shape.split(",") if side])
    except ValueError:
        raise SettingError(
            f"--feature takes NAME:TYPE:SHAPE, such as pixels:float32:28,28 or label:int32: or "
            f"words:str:uneven, not {quoted(text)}."
        ) from None
