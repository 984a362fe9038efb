"""The version in what is handed out as JSON values, to be kept beside a model."""

from collections.abc import Mapping
from typing import Any

from fedloom.errors import DataError

VERSION = 1


def check_version(values: Mapping[str, Any], what: str) -> None:
    version = values.get("version", 1)
    if type(version) is not int or version < 1:
        raise DataError(f"{what} is damaged: its version is {version!r}. Save it again.")
    if version > VERSION:
        raise DataError(f"{what} was made by a newer fedloom. Upgrade fedloom to read it.")
