"""Keep a program's states and metrics. As in TFF, the methods are coroutines."""

import logging
import re
from collections import OrderedDict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fedloom.errors import DataError, SettingError, quoted
from fedloom.tff.learning.process import load_structure, save_structure
from fedloom.tff.missing import explain_missing
from fedloom.tff.structure import by_path

__all__ = [
    "FileProgramStateManager",
    "LoggingReleaseManager",
    "MemoryReleaseManager",
    "TensorBoardReleaseManager",
]
__getattr__ = explain_missing(__name__)


class FileProgramStateManager:
    """A file for each version of a state. It keeps `keep_total` of them, or all with 0, and cannot read TFF's."""

    def __init__(
        self,
        root_dir: str | PathLike[str],
        prefix: str = "program_state_",
        keep_total: int = 5,
        keep_first: bool = True,
    ) -> None:
        self._folder, self._prefix = Path(root_dir), prefix
        self._total, self._keep_first = keep_total, keep_first
        self._folder.mkdir(parents=True, exist_ok=True)

    async def get_versions(self) -> list[int] | None:
        """Those that are kept, or None."""
        return self._versions() or None

    async def save(self, program_state: Any, version: int) -> None:
        """Write a new version, and delete the oldest beyond `keep_total`."""
        if self._path(version).exists():
            raise SettingError(f"Version {version} is in {quoted(self._folder)} already.")
        save_structure(program_state, self._path(version))
        versions = self._versions()
        excess = len(versions) - self._total if self._total > 0 else 0
        for old in versions[int(self._keep_first) : -1][: max(excess, 0)]:
            self._path(old).unlink()

    async def load(self, version: int, structure: Any) -> Any:
        """That version, in the containers of `structure`, such as `process.initialize()`."""
        return load_structure(structure, self._path(version))

    async def load_latest(self, structure: Any) -> tuple[Any, int]:
        """The last state and its version, or `(None, 0)`."""
        versions = self._versions()
        return (await self.load(versions[-1], structure), versions[-1]) if versions else (None, 0)

    def _path(self, version: int) -> Path:
        return self._folder / f"{self._prefix}{int(version)}.safetensors"

    def _versions(self) -> list[int]:
        pattern = re.compile(rf"{re.escape(self._prefix)}(\d+)(\.safetensors)?")
        found = [match for path in self._folder.iterdir() if (match := pattern.fullmatch(path.name))]
        if theirs := [match[0] for match in found if not match[2]]:
            raise DataError(
                f"{quoted(self._folder / theirs[0])} is TFF's own, and cannot be read. Use a new folder."
            )
        return sorted(int(match[1]) for match in found)


class LoggingReleaseManager:
    """Logs each value at the level INFO."""

    async def release(self, value: Any, *others: Any, key: Any = None, **named: Any) -> None:
        """Log it."""
        logging.getLogger(__name__).info("%s: %s", _key(others, key), value)


class MemoryReleaseManager:
    """Keeps each value."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = OrderedDict()

    async def release(self, value: Any, *others: Any, key: Any = None, **named: Any) -> None:
        """Keep it."""
        self._values[_key(others, key)] = value

    def values(self) -> dict[Any, Any]:
        """By key."""
        return OrderedDict(self._values)


class TensorBoardReleaseManager:
    """Writes each number, or an array's histogram, under its path. It needs the package `tensorboard`."""

    def __init__(self, summary_dir: str | PathLike[str]) -> None:
        self._writer = tf.summary.create_file_writer(str(summary_dir))

    async def release(self, value: Any, *others: Any, key: Any = None, **named: Any) -> None:
        """Write it, with the key as the step."""
        with self._writer.as_default(step=_key(others, key)):
            for name, leaf in by_path(value).items():
                if np.asarray(leaf).dtype.kind in "iuf":
                    (tf.summary.histogram if np.ndim(leaf) else tf.summary.scalar)(name, leaf)
        self._writer.flush()


def _key(others: tuple[Any, ...], key: Any) -> Any:
    # Some versions took the value's type before the key.
    return others[-1] if key is None and others else key
