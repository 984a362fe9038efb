"""The secrets that a private run draws its cohorts and its noise from."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

_BITS = 256
_BLOCK = 2**18


def fresh() -> int:
    return secrets.randbits(_BITS)


@dataclass(frozen=True)
class Secrets:
    """Whoever has `noise` can subtract it, and whoever has `cohorts` loses a client the cover of sampling."""

    cohorts: int = field(repr=False)
    noise: int | None = field(default=None, repr=False)
    """None draws a new one for each use, so two steps from one state never share their noise."""

    def to_json(self) -> dict[str, Any]:
        return {name: None if value is None else f"{value:x}" for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        noise = values["noise"]
        return cls(int(values["cohorts"], 16), None if noise is None else int(noise, 16))


class Gaussian:
    """Standard normal draws from SHAKE-128, since some draws of a NumPy generator can give away the rest."""

    def __init__(self, secret: int | None, purpose: str) -> None:
        self._key = f"{fresh() if secret is None else secret:x}/{purpose}"
        self._blocks = 0

    def __call__(self, shape: tuple[int, ...] = (), dtype: Any = np.float64) -> np.ndarray:
        from scipy.special import ndtri

        draws = np.empty(shape, dtype)
        flat = draws.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block, self._blocks = flat[start : start + _BLOCK], self._blocks + 1
            stream = hashlib.shake_128(f"{self._key}/{self._blocks}".encode()).digest(8 * block.size)
            block[:] = ndtri(((np.frombuffer(stream, "<u8") >> 12) + 0.5) * 2.0**-52)
        return draws

    def single(self, count: int) -> np.ndarray:
        """So many in float32, four times as fast, by Box and Muller's method. They reach 7.5 deviations."""
        self._blocks, pairs = self._blocks + 1, (count + 1) // 2
        words = np.frombuffer(
            hashlib.shake_128(f"{self._key}/{self._blocks}".encode()).digest(8 * pairs), "<u8"
        )
        radius = (words >> 24).view(np.int64).astype(np.float32)
        radius = np.sqrt(-2 * np.log((radius + 0.5) * np.float32(2.0**-40)))
        angle = (words.astype(np.uint32) << 8).view(np.int32).astype(np.float32) * np.float32(
            np.pi * 2.0**-31
        )
        return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]
