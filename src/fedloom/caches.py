"""Where fedloom keeps what it can make again."""

import os
from pathlib import Path

from platformdirs import user_cache_path

_JAX_FOLDER, _JAX_SECONDS = "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
_OURS = "FEDLOOM_DEFAULT_JAX_CACHE"
"""Holds the folder that was chosen here, and not by the user. A child process inherits it with the choice."""


def cache_folder() -> Path:
    return Path(os.environ.get("FEDLOOM_CACHE") or user_cache_path("fedloom", appauthor=False))


def offer_jax_a_cache() -> None:
    """JAX reads these when it is imported, so they also serve what Keras compiles to draw its first weights."""
    if os.environ.get(_JAX_FOLDER) not in (None, os.environ.get(_OURS)):
        return
    folder = cache_folder().absolute() / "compiled"
    nearest = next((each for each in (folder, *folder.parents) if os.access(each, os.F_OK)), folder)
    if os.access(nearest, os.W_OK) and nearest.is_dir():
        os.environ[_JAX_FOLDER] = os.environ[_OURS] = str(folder)
        os.environ.setdefault(_JAX_SECONDS, "0.15")
    else:
        os.environ.pop(_JAX_FOLDER, None)


def offered_to_jax() -> tuple[str, float] | None:
    """Our folder, and the seconds from which a compilation is kept; None if the user has a folder of their own."""
    folder = os.environ.get(_JAX_FOLDER)
    return (folder, float(os.environ[_JAX_SECONDS])) if folder and folder == os.environ.get(_OURS) else None
