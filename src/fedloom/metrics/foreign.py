"""Keras metric objects and plain functions as metrics."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import ModelError, SettingError, name_of, quoted
from fedloom.metrics.metric import Metric, Seen
from fedloom.metrics.named import NAMED, ratio

_SLAB_VALUES = 2**20
_SLAB_ROWS = 2**14


def as_metric(metric: Any) -> Metric:
    """A name, a Keras metric or a function `(labels, outputs) -> values` as a `Metric`."""
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        return NAMED[metric](metric) if metric in NAMED else _keras_metric_named(metric)
    if isinstance(metric, type):
        raise SettingError(f"metrics: {metric.__name__} is a class. Pass {metric.__name__}().")
    if hasattr(metric, "update_state"):
        return Summed(metric) if _state_is_a_sum(metric) else Threaded(metric)
    if callable(metric):
        return MeanOf(metric, name_of(metric).strip("<>"))
    raise SettingError(f"metrics: expected a name, a Keras metric or a function, not {metric!r}.")


class MeanOf(Metric):
    """The mean of a function's values, in which each batch counts by its rows."""

    def __init__(self, function: Callable[[Array, Array], Any], name: str) -> None:
        self.function, self.name = function, name

    def measure(self, seen: Seen) -> Seen:
        return seen

    def merge(self, total: Array | None, state: Seen) -> Array:
        total = np.zeros(2) if total is None else total
        for labels, outputs in state.batches():
            mean = np.asarray(self.function(labels, outputs), np.float64).mean()
            total += mean * len(labels), len(labels)
        return total

    def result(self, total: Array) -> float:
        return ratio(total)


class Threaded(Metric):
    """A Keras metric whose state may not be a sum. One state sees every batch in turn, as in `fit`."""

    def __init__(self, metric: Any) -> None:
        self.metric, self.name = metric, metric.name

    def measure(self, seen: Seen) -> Seen:
        return seen

    def merge(self, total: bool | None, state: Seen) -> bool:
        from keras import ops

        if total is None:
            self.metric.reset_state()
        for labels, outputs in state.batches():
            self.metric.update_state(ops.convert_to_tensor(labels), ops.convert_to_tensor(outputs))
        return True

    def result(self, total: bool) -> Any:
        return _to_numpy(self.metric.result())


@dataclass
class _Sums:
    waiting: list[tuple[Array, Array]] = field(default_factory=list)
    rows: int = 0
    state: list[Array] | None = None


class Summed(Metric):
    """One of Keras's own metrics. Rows reach it in slabs of one size, whose states add up in 64 bits."""

    def __init__(self, metric: Any) -> None:
        self.metric, self.name = metric, metric.name
        family = type(metric).__module__.rpartition(".")[2]
        self._is_f_score = family == "f_score_metrics"
        self._decides = family in ("accuracy_metrics", "confusion_metrics", "f_score_metrics", "iou_metrics")
        kind = type(metric).__name__
        self._wants_one_hot = self._is_f_score or ("Categorical" in kind and "Sparse" not in kind)

    def measure(self, seen: Seen) -> tuple[Array, Array]:
        labels, outputs = seen.flat()
        if self._is_f_score and outputs.shape[-1] == 1 and self.metric.threshold is None:
            raise ModelError(
                "with one output and no threshold it calls every row positive. Pass threshold=0.5"
            )
        if seen.kind == "classes" and self._wants_one_hot:
            labels = labels[:, None] == np.arange(outputs.shape[-1])
        elif seen.kind == "binary" and self._decides:
            labels = labels > 0.5
        return labels.astype(np.float32), outputs

    def merge(self, total: _Sums | None, state: tuple[Array, Array]) -> _Sums:
        total = total or _Sums()
        total.waiting.append(state)
        total.rows += len(state[1])
        if total.rows >= _slab_rows(state[1]):
            self._drain(total, keep_rest=True)
        return total

    def result(self, total: _Sums) -> Any:
        self._drain(total, keep_rest=False)
        if total.state is None:
            return float("nan")
        for variable, value in zip(self.metric.variables, total.state, strict=True):
            variable.assign(value.astype(variable.dtype))
        return _to_numpy(self.metric.result())

    def _drain(self, total: _Sums, *, keep_rest: bool) -> None:
        from keras import ops

        labels, outputs = (np.concatenate(column) for column in zip(*total.waiting, strict=True))
        slab = _slab_rows(outputs)
        stop = total.rows - total.rows % slab if keep_rest else total.rows
        for start in range(0, stop, slab):
            rows = np.arange(start, start + slab)
            # Padding is copies of a real row, at weight 0.
            real, rows = (rows < stop).astype(np.float32), np.minimum(rows, stop - 1)
            self.metric.reset_state()
            self.metric.update_state(*map(ops.convert_to_tensor, (labels[rows], outputs[rows], real)))
            state = [np.asarray(variable.numpy(), np.float64) for variable in self.metric.variables]
            total.state = state if total.state is None else list(map(np.add, total.state, state))
        total.waiting, total.rows = [(labels[stop:], outputs[stop:])], total.rows - stop


def _slab_rows(outputs: Array) -> int:
    return int(np.clip(_SLAB_VALUES // np.prod(outputs.shape[1:]), 1, _SLAB_ROWS))


def _state_is_a_sum(metric: Any) -> bool:
    """Keras's own metrics are sums over rows, bar those that wrap a user's function or look across rows."""
    kind = type(metric)
    return (
        kind.__module__.startswith("keras.src.metrics.")
        and kind.__name__ not in ("MeanMetricWrapper", "R2Score")
        and metric.get_config().get("axis", -1) == -1
    )


def _keras_metric_named(name: str) -> Metric:
    import keras

    try:
        found = keras.metrics.get(name)
    except ValueError:
        raise SettingError(
            f"metrics: there is no metric {quoted(name)}. Use one of {', '.join(NAMED)}, "
            "a name that Keras knows, a Keras metric or a function."
        ) from None
    metric = as_metric(found)
    metric.name = name
    return metric


def _to_numpy(result: Any) -> Any:
    import keras

    return keras.tree.map_structure(keras.ops.convert_to_numpy, result)
