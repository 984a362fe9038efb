"""Keras fixes its back end when it is first imported; this makes JAX the default."""

import os
import sys


def prefer_jax() -> None:
    """Choose JAX, unless the user has chosen, or Keras is already loaded."""
    if "keras" not in sys.modules and not os.environ.get("KERAS_BACKEND"):
        os.environ["KERAS_BACKEND"] = "jax"
