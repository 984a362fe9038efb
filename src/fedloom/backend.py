"""Keras fixes its back end when it is first imported; this chooses the default."""

import os
import sys

_default: str | None = None
"""The back end that was chosen here, and not by the user."""


def prefer_jax() -> None:
    """Choose JAX, unless the user has chosen, or Keras is already loaded."""
    if not os.environ.get("KERAS_BACKEND"):
        _choose("jax")


def prefer_tensorflow() -> None:
    """Choose TensorFlow in place of our own default, unless Keras is already loaded."""
    if (os.environ.get("KERAS_BACKEND") or None) in (None, _default):
        _choose("tensorflow")


def _choose(backend: str) -> None:
    global _default
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = _default = backend
