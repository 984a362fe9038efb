"""Lossy compression of what clients send. The loss is real; the bytes are counted, and not packed."""

import math
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.aggregate.aggregator import CONTROL, COUNTS, Aggregator, Channel, Cohort, Reply, Turn
from fedloom.aggregate.mean import MEAN
from fedloom.aggregate.wrapper import Changed, Wrapper
from fedloom.errors import SettingError, real_number, whole_number
from fedloom.trees import Nest, Tree, count_bytes, each

# A variance that arrives late or rounded up could turn negative, and these are small.
_SENT_WHOLE = ("buffers", COUNTS)
_INDEX_BITS = 32


class _Compressor(Wrapper):
    error_feedback: bool

    @abstractmethod
    def _compress(self, value: Tree, rng: np.random.Generator) -> tuple[Tree, int]:
        """What the server decodes, and the bytes that it took."""

    @property
    def is_mean(self) -> bool:
        return self.inner.is_mean

    @property
    @abstractmethod
    def _share(self) -> float: ...

    def upload_share(self, cohort: Cohort) -> float:
        # A secure sum sends every value at its own width.
        return self._share if (inner := self.inner.upload_share(cohort)) == 1 else inner

    def leak(self) -> None:
        return None

    def change(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> Changed:
        rng = seeds.rng(turn.seed, "compression", turn.round, client_id)
        sent, errors, size = dict(reply), {}, 0
        for name, (value, weight) in reply.items():
            if name in _SENT_WHOLE or not value or (name == CONTROL and not self.error_feedback):
                size += count_bytes(value)
                continue
            if "error" in memory:
                value = each(np.add, value, memory["error"][name])
            decoded, used = self._compress(value, rng)
            sent[name], size = Channel(decoded, weight), size + used
            if self.error_feedback:
                errors[name] = each(np.subtract, value, decoded)
        whole = sum(count_bytes(channel.value) for channel in reply.values())
        return Changed(sent, {"error": errors} if errors else {}, {"sent": size, "whole": whole})

    def conclude(self, counts: Counter[str], turn: Turn) -> tuple[Nest, dict[str, Any]]:
        return {}, {"bytes_sent": counts["sent"], "bytes_uncompressed": counts["whole"]}


@dataclass(frozen=True)
class Quantize(_Compressor):
    """Sends each number in `bits` bits, as a multiple of `max(abs(array)) / (2**(bits - 1) - 1)`.

    Rounding is random and unbiased (Alistarh et al., 2017). With `error_feedback` it is to the nearest, and
    the client adds what was lost to its next update. The metrics gain `bytes_sent` and `bytes_uncompressed`.

    `bits` is from 2 to 16. Buffers are not compressed, and SCAFFOLD's control variate only with `error_feedback`.
    """

    bits: int = 8
    inner: Aggregator = MEAN
    error_feedback: bool = False

    def __post_init__(self) -> None:
        if whole_number("bits", self.bits, 2) > 16:
            raise SettingError(f"bits must be from 2 to 16, not {self.bits}.")
        super().__post_init__()

    @property
    def _share(self) -> float:
        return self.bits / 32

    def _compress(self, value: Tree, rng: np.random.Generator) -> tuple[Tree, int]:
        top = 2 ** (int(self.bits) - 1) - 1

        def rounded(array: Any) -> Any:
            step = np.abs(array).max(initial=0) / top
            if not step:
                return array
            offset = 0.5 if self.error_feedback else rng.random(array.shape, np.float32)
            return np.clip(np.floor(array / step + offset), -top, top) * step

        # Each array also sends its step.
        return each(rounded, value), sum(_size(array, self.bits) + array.itemsize for array in value.values())


@dataclass(frozen=True)
class TopK(_Compressor):
    """Sends the `fraction` of an update's numbers that are largest in magnitude, over all layers together.

    With `error_feedback` (Stich et al., 2018) the client adds what it left out to its next update. The
    metrics gain `bytes_sent` and `bytes_uncompressed`.

    Each index counts as 4 bytes. Buffers are not compressed.
    """

    fraction: float
    inner: Aggregator = MEAN
    error_feedback: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", real_number("fraction", self.fraction, 0, 1, ends="(]"))
        super().__post_init__()

    @property
    def _share(self) -> float:
        return min(1.0, self.fraction * (1 + _INDEX_BITS / 32))

    def _compress(self, value: Tree, rng: np.random.Generator) -> tuple[Tree, int]:
        sizes = np.concatenate([np.abs(array).ravel() for array in value.values()])
        count = max(1, round(self.fraction * sizes.size))
        least = np.partition(sizes, -count)[-count]
        chosen = sizes > least
        chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
        masks = np.split(chosen, np.cumsum([array.size for array in value.values()])[:-1])
        sparse = {
            name: array * mask.reshape(array.shape)
            for (name, array), mask in zip(value.items(), masks, strict=True)
        }
        return sparse, sum(_size(array, 8 * array.itemsize) for array in sparse.values())


def _size(array: Any, bits: int) -> int:
    """The bytes for all values, or for those that are not zero with their indices, whichever is less."""
    return math.ceil(min(array.size * bits, np.count_nonzero(array) * (bits + _INDEX_BITS)) / 8)
