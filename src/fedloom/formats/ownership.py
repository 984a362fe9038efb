"""A folder that fedloom writes to has one writer at a time, and nothing of anyone else's in it."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from fedloom.errors import DataError, quoted

LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"})
"""What a file browser or a notebook leaves in a folder, which is as good as empty with it."""


def lock(folder: Path, name: str, writer: str) -> BaseFileLock:
    """The lock `name` in the folder, held. The system lets go of it if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / name)
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise DataError(
            f"Another {writer} is writing to {quoted(folder)}. Wait for it, or choose another folder."
        ) from None
    return held
