"""Train and evaluate a Keras network on JAX."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedloom.engines.bounded import BoundedCache
from fedloom.engines.engine import Batches, Engine, Feed, Job, RowSpec, Scores, join_scores, row_specs
from fedloom.engines.jax.reading import has_convolution, keeps_rows_apart
from fedloom.engines.jax.staging import Stage
from fedloom.engines.jax.steps import Carry, run_steps
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.padding import padded_width, spans
from fedloom.optim import Optimizer
from fedloom.trees import Tree

_STAGE_BYTES = 4 * 2**20
_MOST_STEPS = 64


class _Plan(NamedTuple):
    """What one trace says about running the network on one kind of rows."""

    may_pad: bool
    loops: bool
    buffers: tuple[str, ...]


class JaxEngine(Engine):
    """One compiled program serves every client: it takes the number of steps and their lengths as data."""

    def __init__(self, net: KerasNet) -> None:
        self._net = net
        self.model, self.parameters = net.model, net.parameters
        self.initial_weights = net.values()
        self.labels = net.labels()
        self._shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype), self.initial_weights)
        self._cache = BoundedCache()
        self._idle_stages = BoundedCache(8)
        self._placed: dict[str, tuple[Any, Any]] = {}

    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        def trace() -> tuple[tuple[int, ...], ...]:
            rows = Feed(tuple(np.empty((2, *shape), dtype) for shape, dtype in inputs), (), None)
            scores = jax.eval_shape(self._infer, self._shapes, self._net.seed_states(0), rows)
            return tuple(head.outputs.shape[1:] for head in scores)

        return self._cache.get(("outputs", inputs), trace)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        weights = self._place(job.weights)
        extras = jax.tree.map(
            lambda value: np.float32(value) if isinstance(value, float) else value, job.extras
        )
        carry = None
        for batches in job.batches:
            plan = self._plan(batches.rows, training=True)
            if carry is None:
                parameters = {name: weights.pop(name) for name in self.parameters}
                buffers = {name: weights.pop(name) for name in plan.buffers}
                init = self._compiled(("init", id(optimizer)), optimizer.init, (parameters,))
                carry = Carry(parameters, buffers, self._net.seed_states(job.seed), init(parameters))
            carry, scores = self._train_on(batches, plan, optimizer, carry, weights, extras)
            job.record(batches, scores)
        assert carry is not None, "a job has at least one batch"
        return {name: np.asarray(array) for name, array in (carry.parameters | carry.buffers).items()}

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        count = len(rows.inputs[0])
        width = padded_width(count, None) if self._plan(rows, training=False).may_pad else count
        if width > count:
            rows = rows.map(lambda column: column[np.minimum(np.arange(width), count - 1)])
        arguments = self._place(weights), self._net.seed_states(seed), rows
        program = self._compiled(("evaluate", _signature(rows), width), self._infer, arguments)
        scores: list[Scores] = jax.tree.map(lambda score: np.asarray(score)[:count], program(*arguments))
        return scores

    def export(self, weights: Tree) -> Any:
        return self._net.export(weights)

    def _train_on(
        self, batches: Batches, plan: _Plan, optimizer: Optimizer, carry: Carry, frozen: Tree, extras: Any
    ) -> tuple[Carry, list[Scores]]:
        rows, parts = batches.rows, []
        for span in spans(batches, may_pad=plan.may_pad):
            width = span.rows.shape[1]
            function = partial(run_steps, self._net, optimizer, plan.may_pad)
            with self._stage(rows, width, plan) as stage:
                for steps, piece in stage.load(rows, span):
                    key = ("train", _signature(rows), width, id(optimizer), jax.tree.structure(extras))
                    program = self._compiled(key, function, (carry, frozen, extras, steps))
                    carry, scores = program(carry, frozen, extras, steps)
                    parts.append([head.map(piece.unpadded) for head in scores])
        return carry, join_scores(parts)

    def _infer(self, weights: Tree, seeds: list[Any], rows: Feed) -> list[Scores]:
        return self._net.scores(self._net.call(weights, seeds, rows, training=False), training=False)

    def _compiled(self, key: Hashable, function: Any, arguments: tuple[Any, ...]) -> Any:
        # A function of its own for each program, so that JAX's caches let go of it when ours does. The
        # cache holds `function`, and with it any object whose id is in the key.
        def compile() -> tuple[Any, Any]:
            return jax.jit(lambda *values: function(*values)).lower(*arguments).compile(), function

        return self._cache.get(key, compile)[0]

    def _plan(self, rows: Feed, *, training: bool) -> _Plan:
        def call(rows: Feed, weights: Tree, seeds: list[Any]) -> Any:
            return self._net.call(weights, seeds, rows, training=training)

        def trace() -> _Plan:
            others = self._shapes, self._net.seed_states(0)
            may_pad = keeps_rows_apart(call, rows, *others)
            if not training:
                return _Plan(may_pad, False, ())
            traced, done = jax.make_jaxpr(call, return_shape=True)(rows.map(lambda c: c[[0, 0]]), *others)
            # Inside a loop, XLA's CPU convolutions are many times slower.
            loops = jax.default_backend() != "cpu" or not has_convolution(traced.jaxpr)
            return _Plan(may_pad, loops, tuple(done.assigned))

        return self._cache.get(("plan", _signature(rows), training), trace)

    @contextmanager
    def _stage(self, rows: Feed, width: int, plan: _Plan) -> Iterator[Stage]:
        idle: list[Stage] = self._idle_stages.get((_signature(rows), width), list)
        try:
            stage = idle.pop()
        except IndexError:
            outputs = sum(4 * math.prod(shape) for shape in self.output_shapes(row_specs(rows.inputs)))
            batch_bytes = width * (outputs + sum(column[:1].nbytes for column in rows.columns()))
            steps = int(np.clip(_STAGE_BYTES // batch_bytes, 1, _MOST_STEPS)) if plan.loops else 1
            stage = Stage(rows, steps, width)
        yield stage
        idle.append(stage)

    def _place(self, weights: Tree) -> Tree:
        """The weights on the device. An array that cannot change is sent once, for all clients and rounds."""
        placed = {}
        for name, array in weights.items():
            source, copy = self._placed.get(name, (None, None))
            if source is not array or array.flags.writeable:
                copy = jax.device_put(array)
                self._placed[name] = array, copy
            placed[name] = copy
        return placed


def _signature(rows: Feed) -> Hashable:
    return row_specs(rows.columns()), len(rows.targets)
