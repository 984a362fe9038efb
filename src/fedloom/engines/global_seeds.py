"""Frameworks draw starting weights from global generators. This seeds them for a while, and puts them back."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from fedloom.augment.processes import SEEDING


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        if "keras" in sys.modules:
            from keras.src.backend.common import global_state

            # Keras makes this one afresh from Python's generator when it finds none.
            key = "global_seed_generator"
            restore.callback(global_state.set_global_attribute, key, global_state.get_global_attribute(key))
            global_state.set_global_attribute(key, None)
        yield


@contextmanager
def seeded_alone(seed: int) -> Iterator[None]:
    """`seeded_globals`, for code that several threads may reach at once."""
    with SEEDING, seeded_globals(seed):
        yield
