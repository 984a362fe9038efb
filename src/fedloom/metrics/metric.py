"""The interface of a metric. Metrics see NumPy arrays, so each one serves every engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from fedloom.data.examples import Array

Kind: TypeAlias = Literal["classes", "one_hot", "binary", "values"]
"""What labels are: class ids, distributions over classes, yes or no for each output, or quantities."""


@dataclass(frozen=True)
class Seen:
    """Some batches' labels and one model output, end to end, with `lengths[i]` rows in batch i."""

    labels: Array
    outputs: Array
    mask: Array | None
    """Which positions of each row count, where the model or the loss masks some."""
    lengths: Array
    kind: Kind
    logits: bool

    def flat(self) -> tuple[Array, Array]:
        """Labels and outputs with one row for each position that counts."""
        lead = self.outputs.shape[:-1] if self.mask is None else self.mask.shape
        labels, outputs = (a.reshape(-1, *a.shape[len(lead) :]) for a in (self.labels, self.outputs))
        if self.mask is None:
            return labels, outputs
        return labels[self.mask.ravel()], outputs[self.mask.ravel()]

    def batches(self) -> list[tuple[Array, Array]]:
        """Labels and outputs batch by batch. Under a mask, a batch is its positions that count."""
        ends = np.cumsum(self.lengths)[:-1]
        pairs = zip(np.split(self.labels, ends), np.split(self.outputs, ends), strict=True)
        if self.mask is None:
            return list(pairs)
        masks = np.split(self.mask, ends)
        return [(y[mask], out[mask]) for (y, out), mask in zip(pairs, masks, strict=True) if mask.any()]


class Metric(ABC):
    """`measure` runs on any thread; `merge` and `result` run on one, in the cohort's order."""

    name: str

    @abstractmethod
    def measure(self, seen: Seen) -> Any:
        """The state for these rows: by default, an array of 64-bit sums."""

    def merge(self, total: Any, state: Any) -> Any:
        """`total`, which is None at first, with one more state in it."""
        return state if total is None else total + state

    @abstractmethod
    def result(self, total: Any) -> Any:
        """A number, an array, or a dict of them by name."""
