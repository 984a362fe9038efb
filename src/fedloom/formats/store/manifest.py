"""The manifest, which says what a store holds and which of the folder's files are current."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, TypeAlias

from fedloom.errors import DataError, quoted

Manifest: TypeAlias = dict[str, Any]

NAME = "manifest.json"
FORMAT = "fedloom-store"
VERSION = 1
OWN_FILE = re.compile(r"(index|rows\d+)-[0-9a-f]{16}\.arrow|manifest-[0-9a-f]{16}\.tmp")
"""Every name that a save writes, but for the manifest and the lock. A manifest may name no other."""


class NewerFormatError(DataError):
    """A store that only a later release can read."""


def damaged(path: Path, how: str) -> DataError:
    return DataError(f"{quoted(path)} is damaged: {how}. Restore it from a copy, or save the clients again.")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def files(manifest: Manifest) -> list[str]:
    return [manifest["index"]["file"], *(part["file"] for part in manifest.get("parts", ()) if part["file"])]


def encode(contents: Manifest) -> bytes:
    # Through JSON first, so that the checksum is of what a reader will see.
    manifest = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **contents}))
    return json.dumps({**manifest, "checksum": digest(manifest)}, indent=1).encode() + b"\n"


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DataError(
            f"{quoted(folder)} has no {NAME}: it was never saved whole, or has been moved. Save it again."
        ) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not JSON") from error
    match manifest:
        case {"format": "fedloom-store", "version": int(version)} if version > VERSION:
            raise NewerFormatError(
                f"{quoted(folder)} is in version {version} of the store format, and this fedloom reads up "
                f"to version {VERSION}. Upgrade fedloom."
            )
        case {"format": "fedloom-store", "version": 1, "checksum": checksum, **rest}:
            if checksum != digest({"format": FORMAT, "version": 1, **rest}):
                raise damaged(path, "it does not match its checksum")
        case _:
            raise damaged(path, "it is not the manifest of a fedloom store")
    try:
        strangers = [name for name in files(manifest) if not OWN_FILE.fullmatch(name)]
    except (KeyError, TypeError) as error:
        raise damaged(path, "it does not list its files") from error
    if strangers:
        raise damaged(path, f"it names {quoted(strangers[0])}, which is not a file of the store")
    return dict(manifest)


def identity(manifest: Manifest) -> str:
    # The index holds every client's checksum, so this stands for all the data, and for no file name.
    return digest([manifest["index"]["sha256"], [part["columns"] for part in manifest["parts"]]])


def read_unchanged(folder: Path, expected: str) -> Manifest:
    """The manifest, if the store still has the identity that is `expected`."""
    manifest = read(folder)
    if "parts" not in manifest or identity(manifest) != expected:
        raise DataError(f"{quoted(folder)} has changed: other clients have been saved over it.")
    return manifest
