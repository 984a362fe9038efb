"""Keras's metric objects, pooled as Keras itself would over all the rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import ModelError
from fedloom.metrics.functions import LOCK, as_given, is_large
from fedloom.metrics.metric import Metric, Seen
from fedloom.metrics.positions import probabilities, require_axis

_SLAB_VALUES, _SLAB_ROWS, _SMALL_SLAB_ROWS = 2**20, 2**14, 2**8


def from_keras(metric: Any) -> Metric:
    """Keras's own metrics are sums over rows, bar those that wrap a user's function or look across rows."""
    kind = type(metric)
    is_keras = kind.__module__.startswith("keras.src.metrics.")
    by_row = is_keras and kind.__name__ not in ("MeanMetricWrapper", "R2Score")
    return Summed(metric) if by_row and metric.get_config().get("axis", -1) == -1 else Threaded(metric)


def automatic_stem(thing: Any) -> str | None:
    """`conv2d` for a Conv2D that Keras called `conv2d_7`, and None for a name of the user's."""
    stem = re.sub(r"_\d+$", "", thing.name)
    return stem if stem.replace("_", "") == type(thing).__name__.replace("_", "").lower() else None


class _FromKeras(Metric):
    """The Keras object only does the arithmetic. A total holds its variables, so totals never mix."""

    def __init__(self, metric: Any) -> None:
        self.metric, self.name = metric, metric.name
        # A MeanMetricWrapper is the user's own if its function is.
        code = type(metric).update_state, getattr(metric, "_fn", None)
        self._is_keras = all(str(getattr(each, "__module__", "keras.")).startswith("keras.") for each in code)
        self._takes_probabilities = self._is_keras and _takes_probabilities(metric)

    @property
    def higher_is_better(self) -> bool | None:
        stated = {"up": True, "down": False}.get(getattr(self.metric, "_direction", ""))
        return getattr(self.metric, "higher_is_better", stated)

    def _update(self, *columns: Array, mask: Array | None = None) -> None:
        from keras import ops

        from fedloom.keras_private import set_keras_mask

        narrow = (each.astype(columns[1].dtype) if each.dtype == np.float64 else each for each in columns)
        tensors = list(map(ops.convert_to_tensor, narrow))
        if mask is not None and not mask.all():
            set_keras_mask(tensors[1], ops.convert_to_tensor(mask))
        self.metric.update_state(*tensors)

    def _read(self) -> list[Array]:
        return [np.array(variable.numpy()) for variable in self.metric.variables]

    def _assign(self, values: list[Array]) -> None:
        for variable, value in zip(self.metric.variables, values, strict=True):
            variable.assign(value.astype(variable.dtype))

    def result(self, total: Any) -> Any:
        from keras import ops, tree

        def as_logged(value: Any) -> Any:
            array = np.asarray(ops.convert_to_numpy(value))
            return array.item() if array.size == 1 else array

        if total is None:
            return float("nan")
        with LOCK:
            self._assign(total)
            return tree.map_structure(as_logged, self.metric.result())


class Threaded(_FromKeras):
    """A Keras metric whose state may not be a sum. One state sees every batch in turn, as in `fit`."""

    def measure(self, seen: Seen) -> Seen | list[Array]:
        """Large outputs become what they add to each variable, if a second sight of them adds the same."""
        if not (is_large(seen.outputs) and self.metric.variables):
            return seen
        start, once = self._after(None, None), self._after(None, seen)
        minus = partial(np.subtract, dtype=float)
        gain, again = list(map(minus, once, start)), map(minus, self._after(once, seen), once)
        adds = all(np.allclose(a, b, rtol=1e-3, atol=0) for a, b in zip(gain, again, strict=True))
        return gain if adds and any(map(np.any, gain)) else seen

    def merge(self, total: list[Array] | None, state: Seen | list[Array]) -> list[Array] | None:
        if isinstance(state, list):
            return list(map(np.add, self._after(None, None) if total is None else total, state))
        return total if state.mask is not None and not state.mask.any() else self._after(total, state)

    def _after(self, values: list[Array] | None, seen: Seen | None) -> list[Array]:
        with LOCK:
            if values is None:
                self.metric.reset_state()
            else:
                self._assign(values)
            for labels, outputs, mask in () if seen is None else self._batches(seen):
                self._update(labels, outputs, mask=mask)
            return self._read()

    def _batches(self, seen: Seen) -> Iterator[tuple[Array, Array, Array | None]]:
        if not self._is_keras:
            yield from as_given(seen)
            return
        for labels, outputs in seen.batches():
            yield labels, probabilities(seen, outputs) if self._takes_probabilities else outputs, None


@dataclass
class _Sums:
    waiting: list[tuple[Array, Array]] = field(default_factory=list)
    rows: int = 0
    state: list[Array] | None = None

    def add(self, state: list[Array] | None) -> None:
        if state is not None:
            self.state = state if self.state is None else list(map(np.add, self.state, state))


class Summed(_FromKeras):
    """One of Keras's own metrics. Rows reach it in slabs of two sizes, whose states add up in 64 bits."""

    def __init__(self, metric: Any) -> None:
        super().__init__(metric)
        family = type(metric).__module__.rpartition(".")[2]
        self._is_f_score = family == "f_score_metrics"
        self._decides = family in ("accuracy_metrics", "confusion_metrics", "f_score_metrics", "iou_metrics")
        self._weight_type = np.int32 if family == "iou_metrics" else np.float32
        kind = type(metric).__name__
        self._wants_one_hot = self._is_f_score or ("Categorical" in kind and "Sparse" not in kind)

    def measure(self, seen: Seen) -> tuple[Array, Array] | _Sums:
        if seen.kind == "classes":
            require_axis(seen)
        labels, outputs = seen.flat()
        if self._is_f_score and outputs.shape[-1] == 1 and self.metric.threshold is None:
            raise ModelError(
                "with one output and no threshold it calls every row positive. Pass threshold=0.5"
            )
        if self._takes_probabilities:
            outputs = probabilities(seen, outputs)
        if seen.kind == "classes" and self._wants_one_hot:
            labels = labels[:, None] == np.arange(outputs.shape[-1])
        elif seen.kind == "binary" and self._decides:
            labels = labels > 0.5
        state = labels.astype(np.float32), outputs
        if not is_large(outputs):
            return state
        sums = _Sums([state], len(outputs))
        self._drain(sums, keep_rest=False)
        return sums

    def merge(self, total: _Sums | None, state: tuple[Array, Array] | _Sums) -> _Sums:
        total = total or _Sums()
        if isinstance(state, _Sums):
            total.add(state.state)
            return total
        total.waiting.append(state)
        total.rows += len(state[1])
        if total.rows >= _slab_rows(state[1]):
            self._drain(total, keep_rest=True)
        return total

    def result(self, total: _Sums) -> Any:
        self._drain(total, keep_rest=False)
        return super().result(total.state)

    def _drain(self, total: _Sums, *, keep_rest: bool) -> None:
        if not total.rows:
            return
        labels, outputs = (np.concatenate(column) for column in zip(*total.waiting, strict=True))
        slab = _slab_rows(outputs)
        if total.rows <= _SMALL_SLAB_ROWS:
            slab = min(slab, _SMALL_SLAB_ROWS)
        stop = total.rows - total.rows % slab if keep_rest else total.rows
        for start in range(0, stop, slab):
            rows = np.arange(start, start + slab)
            # Padding is copies of a real row, at weight 0.
            real, rows = (rows < stop).astype(self._weight_type), np.minimum(rows, stop - 1)
            with LOCK:
                self.metric.reset_state()
                self._update(labels[rows], outputs[rows], real)
                total.add([value.astype(np.float64) for value in self._read()])
        total.waiting, total.rows = [(labels[stop:].copy(), outputs[stop:].copy())], total.rows - stop


def _takes_probabilities(metric: Any) -> bool:
    """A threshold outside 0 to 1, such as the 0 that Keras suggests, is meant for logits."""
    config = metric.get_config()
    if config.get("from_logits") or getattr(metric, "_from_logits", False):
        return False
    chosen = config.get("threshold", config.get("thresholds"))
    if chosen is not None and "num_thresholds" not in config:
        return bool(np.all((np.asarray(chosen) > 0) & (np.asarray(chosen) < 1)))
    family = {kind.__module__.rpartition(".")[2] for kind in type(metric).__mro__}
    return (
        bool(family & {"confusion_metrics", "probabilistic_metrics"}) and type(metric).__name__ != "Poisson"
    )


def _slab_rows(outputs: Array) -> int:
    return int(np.clip(_SLAB_VALUES // np.prod(outputs.shape[1:]), 1, _SLAB_ROWS))
