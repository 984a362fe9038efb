"""A download takes its place only once it is complete and checked."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from fedloom.errors import DataError, quoted
from fedloom.formats import cache

Folder: TypeAlias = str | os.PathLike[str] | None
Digest: TypeAlias = Callable[[Path], str | None]


def download(url: str, target: Path, sha256: str | None, home: Path, digest: Digest = cache.sha256) -> None:
    """Write all of `url` to `target`, or raise. An error tells the user to put the file in `home` by hand."""
    from pooch import HTTPDownloader

    fix = f"Try again, or fetch it another way and put it at {quoted(home / url.rpartition('/')[2])}."
    try:
        HTTPDownloader(progressbar=True, chunk_size=2**20)(url, target, None)
    except OSError as error:
        raise DataError(f"Could not download {url}: {quoted(error)}. {fix}") from error
    if sha256 is not None and digest(target) != sha256:
        raise DataError(f"The download of {url} does not have the published SHA-256, {sha256}. {fix}")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    try:
        with cache.writing(path) as pending:
            yield pending
    except OSError as error:
        raise DataError(
            f"Could not write to {quoted(path.parent)}: {error}. Free some space, or choose another cache_dir."
        ) from error
