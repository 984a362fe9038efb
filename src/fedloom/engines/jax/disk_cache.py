"""JAX's cache of compiled programs on disk, so that a second process need not compile them again."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from fedloom.formats.cache import cache_folder

_MOST_BYTES = 2**28
_LEAST_SECONDS = 0.15


@cache
def keep_programs_on_disk() -> None:
    """Switch it on, unless the user has set it up or switched it off, or the folder cannot be written."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled"
    with suppress(OSError):
        # Its files are machine code, so they are for their owner alone.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            prune(folder, _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
            compilation_cache.set_cache_dir(str(folder))
            compilation_cache.reset_cache()


def prune(folder: Path, most_bytes: int) -> None:
    """Drop the oldest files beyond a size, and any that a killed process left empty, which JAX would keep."""
    files = []
    for path in folder.glob("*-cache"):
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    held = 0
    for _, size, path in sorted(files, reverse=True):
        held += size
        if held > most_bytes or not size:
            with suppress(OSError):
                path.unlink()
