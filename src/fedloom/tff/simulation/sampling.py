"""Draw a round's clients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedloom.errors import SettingError

# Park and Miller's generator gives each round its seed, so a study keeps the cohorts that it had in TFF.
_MODULUS, _MULTIPLIER = 2**31 - 1, 16807


def build_uniform_sampling_fn(
    sample_range: Sequence[Any], replace: bool = False, random_seed: int | None = None
) -> Callable[[int, int], list[Any]]:
    """A function `(round_num, size) -> ids`. With a seed, the same round always gives the same ids."""
    first = None if random_seed is None else np.random.RandomState(random_seed).randint(1, _MODULUS - 1)

    def sample(round_num: int, size: int) -> list[Any]:
        if size > len(sample_range) and not replace:
            raise SettingError(
                f"Cannot draw {size} distinct clients from {len(sample_range)}. Ask for fewer."
            )
        seed = None if first is None else first * pow(_MULTIPLIER, int(round_num), _MODULUS) % _MODULUS
        drawn = np.random.RandomState(seed).choice(len(sample_range), size, replace)
        return [sample_range[index] for index in drawn.tolist()]

    return sample
