"""The metrics that are asked for by name."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import ModelError
from fedloom.metrics.metric import Metric, Seen


def ratio(total: Array) -> float:
    return float(total[0] / total[1]) if total[1] else float("nan")


def decisions(seen: Seen) -> tuple[Array, Array]:
    """The true and the predicted class of each position, or yes and no for each binary output."""
    labels, outputs = seen.flat()
    if seen.kind == "classes":
        return labels, outputs.argmax(-1)
    if seen.kind == "one_hot":
        return labels.argmax(-1), outputs.argmax(-1)
    if seen.kind == "values" and not np.isin(labels, (-1, 0, 1)).all():
        raise ModelError("it needs classes, but under this loss the labels are quantities")
    if seen.kind == "values" and outputs.shape[-1] > 1:
        return labels.argmax(-1), outputs.argmax(-1)
    return labels > 0.5, outputs > (0.0 if seen.logits else 0.5)


@dataclass(frozen=True)
class Accuracy(Metric):
    name: str = "accuracy"

    def measure(self, seen: Seen) -> Array:
        true, predicted = decisions(seen)
        return np.array([np.count_nonzero(true == predicted), true.size])

    def result(self, total: Array) -> float:
        return ratio(total)


NAMED: dict[str, Callable[[str], Metric]] = {"accuracy": Accuracy, "acc": Accuracy}
