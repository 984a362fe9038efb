"""Train and evaluate a Keras network on TensorFlow."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from fedloom.data.examples import Array
from fedloom.engines.cache import Same
from fedloom.engines.device import CPU, Device, require_present
from fedloom.engines.engine import Batches, ClippedSum, Feed, Job, Scores, join_scores
from fedloom.engines.keras.engine import Function, KerasEngine
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.keras.rows import fixed_for, of_row, one_by_one
from fedloom.engines.keras.scope import read_directly
from fedloom.engines.keras.step import (
    Carry,
    Differentiable,
    Start,
    Step,
    first_forward,
    form_of,
    signature,
    start_of,
)
from fedloom.engines.padding import spans
from fedloom.optim import Optimizer
from fedloom.trees import Tree, each

_FIX = 'For an NVIDIA GPU, install TensorFlow with its CUDA support: pip install "tensorflow[and-cuda]".'


class TensorFlowEngine(KerasEngine):
    """One call of one graph takes all of a client's steps. Its row counts are left open, so nothing is padded.

    An objective may ask for a batch's length, and so has a graph for each.
    """

    def __init__(self, net: KerasNet, device: Device | None = None) -> None:
        gpus = [Device("gpu", number) for number in range(len(tf.config.list_logical_devices("GPU")))]
        self.device = device or (gpus[0] if gpus else CPU)
        require_present(self.device, [CPU, *gpus], "TensorFlow", _FIX)
        self._on_device = partial(tf.device, f"/{self.device.kind.upper()}:{self.device.number}")
        super().__init__(net, tf.constant)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        step, carry = Step(self._net, _differentiate, optimizer, job.objective), None
        with self._on_device():
            for batches in self._parts(job):
                if carry is None:
                    start, seeds = self._start(job, batches)
                    carry, form = (
                        step.begin(start, seeds),
                        (Same(optimizer), form_of(job), tuple(start.buffers)),
                    )
                parts = []
                for width, *steps in _runs(batches, static=job.objective is not None):
                    key, run = (
                        ("train", signature(batches.rows), width, form),
                        partial(_run_steps, step, width),
                    )
                    carry, scores = self._call(key, run, (start, carry), (batches.rows, *steps))
                    parts.append([head.map(np.asarray) for head in scores])
                job.record(batches, join_scores(parts))
        assert carry is not None, "a job has at least one batch"
        return {name: np.asarray(array) for name, array in (carry.parameters | carry.buffers).items()}

    @contextmanager
    def clipping(self, job: Job, rows: Feed) -> Iterator[ClippedSum]:
        def of_one(parameters: Tree, seeds: list[Any], row: Feed) -> tuple[Tree, list[Scores]]:
            function = partial(of_row, self._net, _differentiate, job.objective)
            key = "row", signature(row), form_of(job)
            gradients, scores = self._call(key, function, (start, parameters, seeds, row), ())
            return each(np.asarray, gradients), [head.map(np.asarray) for head in scores]

        with self._on_device():
            start = _tensors(fixed_for(self._net, job, self._place(job.weights)))
            yield lambda parameters, *others: one_by_one(
                self._net, job, partial(of_one, _tensors(parameters)), *others
            )

    def _run(self, key: Hashable, function: Function, weights: Tree, seed: int, rows: Feed) -> Any:
        with self._on_device():
            fixed = self._place(weights), _tensors(self._seeds(key, seed))
            if key == "evaluate":
                results = self._call((key, signature(rows)), function, fixed, (rows,))
            else:
                results = self._call(
                    (key, signature(rows), len(rows.inputs[0])), function, (*fixed, rows), ()
                )
        return _refilled(results, list(map(np.asarray, _leaves(results))))

    def _start(self, job: Job, batches: Batches) -> tuple[Start, list[Any]]:
        net, weights = self._net, self._place(job.weights)
        seeds = _tensors(net.seed_states(job.seed, job.objective))

        def buffers() -> tuple[str, ...]:
            """The weights, other than parameters, that a step assigns to."""
            fixed = _tensors(start_of(net, job, weights)), seeds
            rows = batches.rows.map(lambda column: column[batches.order[: batches.lengths[0]]])
            arguments = (fixed, (rows,)) if job.objective is None else ((*fixed, rows), ())
            graph = _Graph(lambda *values: first_forward(net, job.objective, *values).assigned, *arguments)
            return tuple(name for name in graph.form if name not in self.parameters)

        names = self._cache.get(("buffers", signature(batches.rows), form_of(job)), buffers)
        return _tensors(start_of(net, job, weights, names)), seeds

    def _call(self, key: Hashable, function: Callable[..., Any], fixed: Any, by_row: Any) -> Any:
        def trace() -> _Graph:
            graph = _Graph(function, fixed, by_row)
            read = set(map(id, graph.concrete.variables))
            for name in self.parameters:
                if id(self._net.weights[name].value) in read:
                    raise read_directly(name, "TensorFlow")
            return graph

        return self._cache.get(key, trace)(fixed, by_row)


class _Graph:
    """`function(*fixed, *by_row)`, traced once. The arrays of `by_row` may later have any length."""

    def __init__(self, function: Callable[..., Any], fixed: Any, by_row: Any) -> None:
        specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in _leaves(fixed)]
        specs += [tf.TensorSpec((None, *leaf.shape[1:]), leaf.dtype) for leaf in _leaves(by_row)]
        arguments = _refilled((*fixed, *by_row), specs)

        def flat(*values: Any) -> list[Any]:
            self.form = function(*_refilled(arguments, list(values)))
            return _leaves(self.form)

        self.concrete = tf.function(flat, autograph=False).get_concrete_function(*specs)

    def __call__(self, fixed: Any, by_row: Any) -> Any:
        return _refilled(self.form, self.concrete(*map(tf.convert_to_tensor, _leaves((fixed, by_row)))))


def _runs(batches: Batches, *, static: bool) -> Iterator[tuple[int | None, Array, Array]]:
    """The length that consecutive batches all have, if it is to be static; their order; and their lengths."""
    runs: Any = [(None, batches.order, batches.lengths)]
    if static:
        runs = [
            (span.rows.shape[1], span.rows.ravel(), span.lengths) for span in spans(batches, may_pad=False)
        ]
    return ((width, order.astype(np.int32), lengths.astype(np.int32)) for width, order, lengths in runs)


def _run_steps(
    step: Step, width: int | None, start: Start, carry: Carry, rows: Feed, order: Any, lengths: Any
) -> tuple[Carry, list[Scores]]:
    """The carry after some `Batches`, and each head's scores, end to end."""
    starts, count = tf.cumsum(lengths, exclusive=True), tf.size(lengths)

    def take(carry: Carry, at: Any) -> tuple[Carry, list[Scores]]:
        picks = tf.slice(order, [starts[at]], [width or lengths[at]])
        with step.net.left_unchanged():
            moved, scores = step.take(start, carry, rows.map(lambda column: tf.gather(column, picks)))
        return tf.nest.map_structure(_like, moved, carry), scores

    def body(at: Any, carry: Carry, kept: list[Any]) -> tuple[Any, Carry, list[Any]]:
        carry, scores = take(carry, at)
        return (
            at + 1,
            carry,
            [each.write(at, score) for each, score in zip(kept, _leaves(scores), strict=True)],
        )

    # A trace that is never run, for the form of the scores.
    shapes = (
        tf.function(lambda: take(carry, 0)[1], autograph=False).get_concrete_function().structured_outputs
    )
    kept = [tf.TensorArray(score.dtype, count, infer_shape=False) for score in _leaves(shapes)]
    _, carry, kept = tf.while_loop(lambda at, *_: at < count, body, (0, carry, kept), parallel_iterations=1)
    return carry, _refilled(shapes, [each.concat() for each in kept])


def _differentiate(function: Differentiable, parameters: Tree) -> tuple[Tree, Any]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(parameters)
        value, kept = function(parameters)
    found = tape.gradient(value, parameters).items()
    return {name: tf.convert_to_tensor(array) for name, array in found if array is not None}, kept


def _tensors(nest: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: leaf if tf.is_tensor(leaf) else tf.constant(leaf), nest)


def _leaves(nest: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def _refilled(nest: Any, values: list[Any]) -> Any:
    """`nest`, with `values` in the place of its leaves."""
    rest = iter(values)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(rest), nest)


def _like(new: Any, old: Any) -> Any:
    new = tf.cast(new, old.dtype)
    new.set_shape(old.shape)
    return new
