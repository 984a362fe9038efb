"""The manifest, which says what a store holds and which of the folder's files are current.

A save writes files under new names, and then replaces the manifest. Until that moment the earlier save is
untouched; after it, whoever has the earlier files mapped can go on reading them.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from fedloom.errors import DataError, quoted
from fedloom.storage import atomic, locks, versioned
from fedloom.storage.versioned import DamagedError, damaged

Manifest: TypeAlias = dict[str, Any]

NAME = "manifest.json"
_WITH_FILLS = 2
"""The version of a store whose missing numbers are NaN in its files. A reader of version 1 would not fill them."""
_LOCK = ".fedloom.lock"
_OWN_FILE = re.compile(r"(index|rows\d+)-[0-9a-f]{16}\.arrow|manifest-[0-9a-f]{16}\.tmp")
"""Every name that a save writes, but for the manifest and the lock. A manifest may name no other."""


def encode(contents: Manifest) -> bytes:
    # Through JSON first, so that the checksum is of what a reader will see.
    whole = json.loads(
        json.dumps(_document(contents, _WITH_FILLS if "fills" in contents else versioned.VERSION))
    )
    return (
        json.dumps({**whole, "checksum": versioned.checksum(whole, sort_keys=True)}, indent=1).encode()
        + b"\n"
    )


def read(folder: Path) -> Manifest:
    if not (path := folder / NAME).exists():
        raise DamagedError(
            f"{quoted(folder)} has no {NAME}: it was never saved whole, or has been moved. Save it again."
        )
    try:
        contents = versioned.read_document(path, "store", _WITH_FILLS)
        stated, names = contents.pop("checksum"), _files(contents)
    except (versioned.ForeignError, KeyError, TypeError) as error:
        raise damaged(path, "it is not the manifest of a fedloom store") from error
    versions = versioned.VERSION, _WITH_FILLS
    if stated not in (versioned.checksum(_document(contents, each), sort_keys=True) for each in versions):
        raise damaged(path, "it does not match its checksum")
    if others := [name for name in names if not _OWN_FILE.fullmatch(str(name))]:
        raise damaged(path, f"it names {quoted(others[0])}, which is not a file of the store")
    return contents


def _document(contents: Manifest, version: int) -> Manifest:
    return versioned.document("store", contents) | {"version": version}


def _files(contents: Manifest) -> list[str]:
    return [contents["index"]["file"], *(part["file"] for part in contents.get("parts", ()) if part["file"])]


def identity(contents: Manifest) -> str:
    # The index holds every client's checksum, so this stands for all the data, and for no file name.
    columns = [part["columns"] for part in contents["parts"]]
    return versioned.checksum([contents["index"]["sha256"], columns], sort_keys=True)


def read_unchanged(folder: Path, expected: str) -> Manifest:
    """The manifest, if the store still has the identity that is `expected`."""
    contents = read(folder)
    if "parts" not in contents or identity(contents) != expected:
        raise DataError(f"{quoted(folder)} has changed: other clients have been saved over it.")
    return contents


def is_store(folder: Path) -> bool:
    """Whether a save has written here, even one that was killed or has been damaged since."""
    with suppress(OSError), (folder / NAME).open("rb") as file:
        if b'"fedloom-store"' in file.read(100):
            return True
    # Without the manifest's word for it, a stray copy of one of our files does not make a folder ours.
    names = {path.name for path in folder.iterdir()} - locks.LITTER
    others = {name for name in names if not _OWN_FILE.fullmatch(name)}
    has_begun = _LOCK in names or any(name.startswith("index-") for name in names - others)
    return has_begun and others <= {_LOCK, NAME}


class Draft:
    """The files of a save in progress."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._token, self._written = folder, secrets.token_hex(8), list[Path]()

    def new_file(self, stem: str, suffix: str = ".arrow") -> Path:
        self._written.append(self._folder / f"{stem}-{self._token}{suffix}")
        return self._written[-1]

    def commit(self, contents: Manifest) -> None:
        (pending := self.new_file("manifest", ".tmp")).write_bytes(encode(contents))
        for path in self._written:
            atomic.sync(path)
        atomic.sync_names(self._folder)
        atomic.replace(pending, self._folder / NAME)
        atomic.sync_names(self._folder)

    def sweep(self) -> None:
        """Remove our files that the manifest does not name: of this save, an earlier one or a killed one."""
        try:
            current = _files(read(self._folder)) if (self._folder / NAME).exists() else []
            stale = [
                p for p in self._folder.iterdir() if _OWN_FILE.fullmatch(p.name) and p.name not in current
            ]
        except DataError:
            stale = self._written  # The others may be all that is left of someone's data.
        for path in stale:
            with suppress(OSError):  # Windows keeps a file that is mapped. A later save removes it.
                path.unlink()


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Hold the folder for one save. Whatever is not committed is removed again."""
    is_new, draft = not folder.exists(), Draft(folder)
    if not (is_new or folder.is_dir()):
        raise DataError(f"{quoted(folder)} is a file, and a store is a folder. Choose another name.")
    if not (is_new or is_store(folder) or all(path.name in locks.LITTER for path in folder.iterdir())):
        raise DataError(
            f"{quoted(folder)} holds other files and is not a fedloom store, so nothing was written. "
            "Choose a new or empty folder."
        )
    with suppress(DamagedError):  # A damaged store may be saved again, but not a newer one.
        read(folder)
    try:
        with locks.locked(folder / _LOCK, "save"):
            try:
                draft.sweep()
                yield draft
            finally:
                draft.sweep()
    finally:
        with suppress(OSError):
            if is_new and all(path.name == _LOCK for path in folder.iterdir()):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()
