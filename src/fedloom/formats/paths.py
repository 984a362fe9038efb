"""Paths as the user gives them."""

import os
from pathlib import Path

from fedloom.errors import DataError, SettingError, quoted


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"Expected the path of a file or a folder, not {type(path).__name__}.")
    return Path(path).expanduser()


def existing(path: object) -> Path:
    found = as_path(path)
    if not found.exists():
        raise DataError(f"There is no file {quoted(found)}. Check the path and the working folder.")
    return found


def existing_folder(path: object) -> Path:
    """Absolute, since its files are read later, perhaps from another working folder."""
    found = as_path(path).absolute()
    if not found.is_dir():
        raise DataError(f"There is no folder {quoted(found)}. Check the path and the working folder.")
    return found
