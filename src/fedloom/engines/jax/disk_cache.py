"""JAX's cache of compiled programs on disk, so that a second process need not compile them again."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from fedloom.caches import offered_to_jax

_MOST_BYTES = 2**28


@cache
def keep_programs_on_disk() -> None:
    """Unless the user has set it up. It is on already, if fedloom was imported before JAX."""
    if not (offered := offered_to_jax()):
        return
    folder, seconds = offered
    prune(Path(folder), _MOST_BYTES)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
        compilation_cache.set_cache_dir(folder)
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
