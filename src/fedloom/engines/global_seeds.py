"""Frameworks draw starting weights from global generators. This seeds them for a while, and puts them back."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fedloom.global_generators import SEEDING, keras_generator, seeded_numpy, seeded_python, seeded_torch


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    with ExitStack() as restore:
        restore.enter_context(seeded_python(seed))
        restore.enter_context(seeded_numpy(seed))
        if "torch" in sys.modules:
            restore.enter_context(seeded_torch(seed))
        if "keras" in sys.modules:
            restore.enter_context(keras_generator(None))
        yield


@contextmanager
def seeded_alone(seed: int) -> Iterator[None]:
    """`seeded_globals`, for code that several threads may reach at once."""
    with SEEDING, seeded_globals(seed):
        yield
