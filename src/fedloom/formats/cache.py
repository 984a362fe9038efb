"""Files that fedloom derives from the user's, such as an unpacked database. Any of them can be deleted."""

import hashlib
import lzma
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.caches import cache_folder
from fedloom.errors import DataError, quoted
from fedloom.progress import progress
from fedloom.storage import atomic


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derived_from(path: Path, suffix: str) -> Path:
    """Where to keep something made from this file. The name changes when the file does."""
    status = path.stat()
    key = f"{path.resolve()}/{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}"
    return cache_folder() / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}{suffix}"


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`atomic.replacing`, for a file that another process may be making too, in a folder that may be new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_written = False
    try:
        with atomic.replacing(path) as pending:
            yield pending
            is_written = True
    except PermissionError:
        if not (is_written and path.exists()):  # On Windows, where the other has the file open already.
            raise


def unpack(packed: Path, target: Path) -> None:
    """Decompress an .lzma or .xz file."""
    try:
        with lzma.open(packed) as stream, target.open("wb") as file, progress("Unpacking", None):
            shutil.copyfileobj(stream, file, 2**20)
    except (lzma.LZMAError, EOFError) as error:
        raise DataError(f"{quoted(packed)} is cut short or damaged ({error}). Fetch it again.") from error


def unpacked(packed: Path) -> Path:
    """The decompressed copy of a file, made in the cache unless it is there and untouched."""
    path = derived_from(packed, ".sqlite")
    # The copy is dated just before its source, in FAT's steps of two seconds. Any change gives another date.
    date = int(packed.stat().st_mtime) // 2 * 2 - 2
    if not path.exists() or path.stat().st_mtime != date:
        try:
            with writing(path) as pending:
                unpack(packed, pending)
                os.utime(pending, (date, date))
        except OSError as error:
            raise DataError(
                f"Could not unpack {quoted(packed)} into {quoted(path.parent)}: {error}. Free some space, "
                "or set FEDLOOM_CACHE to another folder."
            ) from error
    return path
