"""Replace a file all at once or not at all, even if the power fails."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

UNFINISHED = ".partial"
"""The suffix of what a killed write leaves behind."""


def write(path: Path, content: bytes) -> None:
    pending = path.parent / f".{secrets.token_hex(8)}{UNFINISHED}"
    try:
        pending.write_bytes(content)
        sync(pending)
        replace(pending, path)
    finally:
        with suppress(OSError):
            pending.unlink()
    sync_names(path.parent)


def replace(new: Path, old: Path) -> None:
    # On Windows a reader or a virus scanner holds a file for a moment.
    for pause in (0.01, 0.1, 0.5):
        try:
            new.replace(old)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    new.replace(old)


def sync(path: Path) -> None:
    """See that a closed file's content is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_names(folder: Path) -> None:
    # Windows cannot open a folder, and some network file systems cannot sync one.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
