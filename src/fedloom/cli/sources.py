"""The options that say how to read a source, and the clients that it then gives."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

import fedloom as fl
from fedloom.errors import SettingError, quoted

_Command = TypeVar("_Command", bound=Callable[..., None])


class _Option(NamedTuple):
    type: Any
    help: str
    kinds: str = "table"
    """The kinds of source to which it applies."""


_KINDS = {
    "format": "a store or in another tool's format",
    "files": "one file a client",
    "images": "an image folder",
    "table": "a table",
}
READING = {
    "split": _Option(str, "One of the source's splits.", "format"),
    "label": _Option(str, "The column of labels; in a table, also its position."),
    "client": _Option(str, "The table's column that names each row's client."),
    "classes": _Option(str, "The text labels in order, with commas between them.", "table files"),
    "feature": _Option(
        list[str],
        "A table's column to use, or a type and row shape that the source lacks, as pixels:float32:28,28 "
        "or words:str:uneven. Give it once for each.",
        "table format",
    ),
    "categorical": _Option(list[str], "A table's column whose values are names."),
    "size": _Option(int, "The side to stretch every image to.", "images"),
    "first_frame": _Option(bool, "Read only the first frame or page of each image.", "images"),
    "header": _Option(bool, "Whether the table has a header, if that is unclear."),
    "decimal": _Option(str, "The table's decimal mark, if that is unclear."),
    "charset": _Option(str, "The table's text encoding, if it is not UTF-8."),
    "sheet": _Option(str, "The workbook's sheet."),
    "separator": _Option(str, "What stands between the table's cells, if that is unclear."),
    "skip": _Option(str, "How many of the first lines to pass over, or which, as [2,-1]."),
    "relabel": _Option(list[str], "OLD=NEW, to read one label as another."),
    "replace": _Option(list[str], "COLUMN:OLD=NEW, to read one value as another."),
    "missing": _Option(list[str], "What else marks a missing value in the table."),
    "drop": _Option(list[str], "A table's column to leave out."),
    "keep": _Option(list[str], "A table's column to carry as text beside x and y."),
    "positive": _Option(list[str], "A label that counts as positive. All others are negative."),
    "dates": _Option(list[str], "A table's column of dates, to make features of."),
    "date_format": _Option(str, "How the table writes dates, as in %d/%m/%Y, if that is unclear."),
    "fill": _Option(float, "What stands for a missing number in the table."),
}
OPTIONS = READING | {
    "like": _Option(Path, "The training store, whose codes to use again.", "table images"),
    "clients": _Option(int, "Partition a table or images among this many.", "table images"),
    "alpha": _Option(float, "Give the partition Dirichlet label skew.", "table images"),
    "seed": _Option(int, "The seed of the partition.", "table images"),
}
_COLUMNS = {
    "feature": "features",
    "categorical": "categorical",
    "drop": "drop",
    "keep": "keep",
    "dates": "dates",
}


def with_options(names: Iterable[str]) -> Callable[[_Command], _Command]:
    """Give a command these of `OPTIONS`, which it takes as `**options`. One that is left out is None."""

    def parameter(name: str) -> inspect.Parameter:
        hint = Annotated[OPTIONS[name].type | None, typer.Option(help=OPTIONS[name].help)]  # type: ignore[valid-type]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)

    def add(command: _Command) -> _Command:
        *own, _options = inspect.signature(command).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*own, *map(parameter, names)])
        return command

    return add


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, [])}


def flag(name: str) -> str:
    """An option as it is typed."""
    return f"--{name.replace('_', '-')}"


def kind_of(source: str) -> str:
    """Which way to read a path or a pattern: "format", "files", "images" or "table"."""
    from fedloom.readers.files import SUFFIXES
    from fedloom.readers.listing import is_clutter, list_files, split_name
    from fedloom.readers.load import format_of, split_names
    from fedloom.readers.table.read import TABLE_SUFFIXES

    path = Path(source).expanduser()
    found = format_of(path) if os.path.exists(path) else None  # noqa: PTH110  (a pattern can be too long)
    if found is not None and not (found == "leaf" and path.is_dir() and not split_names(path)):
        return "format"
    if os.path.isdir(path):  # noqa: PTH112
        entries = [entry for entry in path.iterdir() if not is_clutter(entry.name)]
        suffixes = {split_name(entry)[1] for entry in entries if entry.is_file()} & SUFFIXES
        if suffixes <= {".txt"} and (found or any(map(Path.is_dir, entries))):
            return "format" if found else "images"
    else:
        suffixes = {split_name(file)[1] for file in list_files(source).values()}
    return "files" if suffixes & (SUFFIXES - TABLE_SUFFIXES) else "table"


def open_source(source: str, kind: str, **options: Any) -> "fl.Federation":
    """The clients. `options` are the command's, by name; one that would have no effect is refused."""
    given = given_options(options)
    if unused := sorted(name for name in given if kind not in OPTIONS[name].kinds):
        raise SettingError(
            f"{quoted(source)} is {_KINDS[kind]}, so {flag(unused[0])} does not apply. Leave it out."
        )
    if kind == "format":
        return fl.load(source, given.get("split"), features=dict(map(_feature, given.get("feature", ()))))
    if "classes" in given:
        given["classes"] = [name.strip() for name in given["classes"].split(",")]
    if kind == "files":
        return fl.from_files(source, **given)

    if "like" in given:
        given["like"] = fl.load(given["like"])
    if "clients" in given:
        count, alpha = given.pop("clients"), given.pop("alpha", None)
        given["partition"] = (
            fl.partition.IID(count) if alpha is None else fl.partition.Dirichlet(count, alpha)
        )
    elif "alpha" in given:
        raise SettingError("--alpha needs --clients, the number of clients to partition the rows among.")
    if kind == "images":
        return fl.from_image_folder(source, **given)
    if "like" not in given:
        given.setdefault("label", None)
    return fl.from_table(source, **table_arguments(given))


def table_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The command's options as `from_table` takes them."""
    options = {name: value for name, value in given.items() if name not in ("relabel", "replace", *_COLUMNS)}
    options |= {name: _key(given[name]) for name in ("label", "client") if given.get(name) is not None}
    options |= {name: list(map(_key, given[option])) for option, name in _COLUMNS.items() if option in given}
    if given.get("separator") == "\\t":
        options["separator"] = "\t"
    if isinstance(skip := given.get("skip"), str):
        if not re.fullmatch(r"\d+|\[-?\d+(, *-?\d+)*\]", skip):
            raise SettingError(f'--skip takes a count, or rows\' numbers as in "[2,-1]", not {quoted(skip)}.')
        rows = list(map(int, re.findall(r"-?\d+", skip)))
        options["skip"] = rows if skip.startswith("[") else rows[0]
    if given.get("relabel"):
        options["labels"] = dict(_old_and_new("--relabel takes OLD=NEW", text) for text in given["relabel"])
    for text in given.get("replace") or ():
        column, _, change = text.partition(":")
        old, new = _old_and_new("--replace takes COLUMN:OLD=NEW", change)
        options.setdefault("replace", {}).setdefault(_key(column), {})[old] = new
    return options


def _old_and_new(usage: str, text: str) -> tuple[str, str]:
    old, found, new = text.rpartition("=")  # The last one, since a label may be <=50K.
    if old.endswith(("<", ">")) and "=" in old:
        old, found, new = text[: (cut := old.rindex("="))], "=", text[cut + 1 :]
    if not found:
        raise SettingError(f"{usage}, not {quoted(text)}.")
    return old, new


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
