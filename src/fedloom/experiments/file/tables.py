"""A file's TOML tables, and changes to them: by `--set`, a condition or an arm."""

import inspect
import json
import re
import tomllib
from pathlib import Path
from typing import Any, TypeAlias

from fedloom.errors import SettingError, quoted
from fedloom.experiments.file.catalogue import NAMESPACES, catalogue, is_code

Table: TypeAlias = dict[str, Any]

_TYPED = (*NAMESPACES, "networks", "data", "generators")


def read_tables(path: Path) -> Table:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SettingError(
            f"it cannot be read: {error.strerror}. `fedloom init` writes such a file."
        ) from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise SettingError(f"line {number} is not UTF-8, as TOML must be. Save the file as UTF-8.") from None
    text = re.sub(r"\r+\n?", "\n", text.removeprefix("\ufeff"))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip() if found else ""
        fix = "Write text in straight double quotes, true and false in small letters, and numbers as 0.5."
        if "\\" in line:
            fix = "Write a path with / between its folders, or in single quotes."
        shown = f" The line is {quoted(line[:100])}." if line else ""
        raise SettingError(f"this is not TOML: {error}.{shown} {fix}") from None


def read_assignment(assignment: str) -> tuple[list[str], Any]:
    """The keys and the value of `a.b=value`. A value that is not TOML is text, so it needs no quotes."""
    key, equals, text = assignment.partition("=")
    try:
        nested, keys = tomllib.loads(f"{key} = 0"), []
    except tomllib.TOMLDecodeError:
        equals = ""
    if not equals:
        raise SettingError(f"--set takes key=value, such as rounds=10, not {quoted(assignment)}.")
    while isinstance(nested, dict):
        ((name, nested),) = nested.items()
        keys.append(name)
    try:
        return keys, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return keys, text.strip()


def merged(base: Any, change: Any) -> Any:
    """Tables merge key by key, and all else is replaced. A new `type` drops the keys that only the old took."""
    if not (isinstance(change, dict) and isinstance(base := _spelled_out(base), dict)):
        return change
    dropped = set()
    if change.get("type", base.get("type")) != base.get("type"):
        dropped = _keys_of(base.get("type")) - _keys_of(change["type"])
    kept = {key: value for key, value in base.items() if key not in dropped}
    return kept | {key: merged(kept.get(key), value) for key, value in change.items()}


def assigned(base: Any, keys: list[str], value: Any) -> Any:
    """`base` with `value` at `keys`. In a list, a key is a position from 0."""
    key, rest = keys[0], keys[1:]
    if isinstance(base, list):
        if key not in map(str, range(len(base))):
            raise SettingError(f"{quoted(key)} is no position, from 0, in a list of {len(base)}.")
        new = assigned(base[int(key)], rest, value) if rest else merged(base[int(key)], value)
        return [*base[: int(key)], new, *base[int(key) + 1 :]]
    table: Table = base if isinstance(base := _spelled_out(base), dict) else {}
    return table | {key: assigned(table.get(key), rest, value)} if rest else merged(table, {key: value})


def _spelled_out(value: Any) -> Any:
    """A bare name is a table with only a type, which a change to another key must not lose."""
    is_name = isinstance(value, str) and (is_code(value) or value in catalogue(_TYPED))
    return {"type": value} if is_name else value


def _keys_of(kind: object) -> set[str]:
    maker = catalogue(_TYPED).get(str(kind))
    return set(inspect.signature(maker).parameters) if maker else set()
