"""JSON that carries its format's version, and the errors for a file that cannot be trusted.

A document says what it is, as `{"format": "fedloom-KIND", "version": 1, ...}`. A record is part of something
that is already known, and has a checksum instead: `{"version": 1, ..., "sha256": ...}`.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.errors import DataError, quoted
from fedloom.storage import atomic

VERSION = 1


class DamagedError(DataError):
    """A file of ours is missing or is not as it was written, and so may be written again."""


class NewerError(DataError):
    """Only a later release can read it, and so it must be left alone."""


class ForeignError(DataError):
    """The file is another program's."""


def damaged(
    path: Path, how: str = "", fix: str = "Restore it from a copy, or make it again."
) -> DamagedError:
    state = "damaged" if path.exists() else "missing"
    return DamagedError(f"{quoted(path)} is {state}{how and f': {how}'}. {fix}".rstrip())


def unreadable(path: Path, error: OSError) -> DataError:
    """Not damage: the file may be readable in a moment, so nothing falls back from it."""
    return DataError(f"Cannot read {quoted(path)}: {error.strerror or error}. Check the path.")


def read_bytes(path: Path) -> bytes:
    """Of a file that should be there."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise damaged(path, fix="") from None
    except OSError as error:
        raise unreadable(path, error) from error


def check_version(version: object, what: str, newest: int | None = None) -> None:
    """`what` begins the message. `newest` is for a format that has gone beyond `VERSION`."""
    if type(version) is not int or version < 1:
        raise DamagedError(f"{what} is damaged: its version is {version!r}. Restore it, or make it again.")
    if version > (newest or VERSION):
        raise NewerError(
            f"{what} was written by a newer fedloom, in version {version} of its format, and was left alone. "
            "Upgrade fedloom."
        )


def checksum(value: object, *, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys, separators=(",", ":")).encode()).hexdigest()


def document(kind: str, contents: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"fedloom-{kind}", "version": VERSION, **contents}


def write_document(path: Path, kind: str, contents: Mapping[str, Any], *, indent: int | None = None) -> None:
    atomic.save(path, json.dumps(document(kind, contents), indent=indent, allow_nan=False).encode() + b"\n")


def read_document(path: Path, kind: str, newest: int | None = None) -> dict[str, Any]:
    """The contents, without the format and the version."""
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not JSON") from error
    if not isinstance(contents, dict) or contents.pop("format", None) != f"fedloom-{kind}":
        raise ForeignError(f"{quoted(path)} is not fedloom's, and was left alone. Choose another folder.")
    check_version(contents.pop("version", None), quoted(path), newest)
    return contents


def encode_record(contents: Mapping[str, Any]) -> str:
    contents = {"version": VERSION, **contents}
    return json.dumps(contents | {"sha256": checksum(contents)}, allow_nan=False)


def decode_record(text: str | bytes, path: Path) -> dict[str, Any]:
    """The contents of a record that was found in the file at `path`."""
    try:
        contents: dict[str, Any] = dict(json.loads(text))
        is_intact = contents.pop("sha256") == checksum(contents)
    except (KeyError, TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise damaged(path, fix="")
    check_version(contents.pop("version", None), quoted(path))
    return contents


def read_record(path: Path) -> dict[str, Any]:
    return decode_record(read_bytes(path), path)
