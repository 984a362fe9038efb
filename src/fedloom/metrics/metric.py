"""The interface of a metric. Metrics see NumPy arrays, so each one serves every engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from fedloom.data.examples import Array

Kind: TypeAlias = Literal["classes", "one_hot", "binary", "values"]
"""What labels are: class ids, distributions over classes, yes or no for each output, or quantities."""


@dataclass(frozen=True)
class Seen:
    """Some batches' labels and one model output, end to end, with `lengths[i]` rows in batch i.

    The outputs have a last axis of classes or quantities. The labels have the same shape, or are class ids.
    """

    labels: Array
    outputs: Array
    mask: Array | None
    """Which positions of each row count, where the model or the loss masks some."""
    lengths: Array
    kind: Kind
    logits: bool | None
    """Whether the outputs are logits, as log-probabilities also are. None where the loss does not say."""
    given: tuple[Array, Array] | None = field(default=None, kw_only=True)
    """The labels as the user gave them and the outputs as the network did. None for sequences of uneven length."""
    knows_axis: bool = field(default=True, kw_only=True)
    """False if the last axis of the outputs may be one of positions."""
    threshold: float | None = field(default=None, kw_only=True)
    """The probability from which the second of two classes is predicted, if one was chosen."""

    def flat(self) -> tuple[Array, Array]:
        """Labels and outputs with one row for each position that counts."""
        lead = self.outputs.shape[:-1] if self.mask is None else self.mask.shape
        labels, outputs = (a.reshape(-1, *a.shape[len(lead) :]) for a in (self.labels, self.outputs))
        if self.mask is None:
            return labels, outputs
        return labels[self.mask.ravel()], outputs[self.mask.ravel()]

    def split(self) -> Iterator["Seen"]:
        """Each batch by itself."""
        for stop, length in zip(np.cumsum(self.lengths).tolist(), self.lengths.tolist(), strict=True):
            rows = slice(stop - length, stop)
            mask = None if self.mask is None else self.mask[rows]
            given = None if self.given is None else (self.given[0][rows], self.given[1][rows])
            labels, outputs, lengths = self.labels[rows], self.outputs[rows], np.array([length])
            yield replace(self, labels=labels, outputs=outputs, mask=mask, lengths=lengths, given=given)

    def batches(self) -> list[tuple[Array, Array]]:
        """Labels and outputs batch by batch. Under a mask, a batch is its positions that count."""
        return [
            (part.labels, part.outputs) if part.mask is None else part.flat()
            for part in self.split()
            if part.mask is None or part.mask.any()
        ]


class Metric(ABC):
    """`measure` runs on any thread; the other methods run on one, in the cohort's order.

    Attributes:
        name: Its key among a round's or an evaluation's metrics. A subclass sets it.
    """

    name: str

    @property
    def higher_is_better(self) -> bool | None:
        """Which end of a table of clients is the worst. None is "not known"."""
        return None

    @abstractmethod
    def measure(self, seen: Seen) -> Any:
        """The state for these rows: by default, an array of 64-bit sums."""

    def merge(self, total: Any, state: Any) -> Any:
        """`total`, which is None at first, with one more state in it."""
        return state if total is None else total + state

    @abstractmethod
    def result(self, total: Any) -> Any:
        """A number, an array, or a dict of them by name."""

    def result_of_each(self, seen: Seen) -> list[Any]:
        """The result for each batch by itself. In a table of clients, each batch is a whole client."""
        return [self.result(self.merge(None, self.measure(part))) for part in seen.split()]


def ratio(part: Any, whole: Any) -> Array:
    """`part / whole`, and NaN where the whole is 0."""
    return np.asarray(part / np.where(whole == 0, np.nan, whole))
