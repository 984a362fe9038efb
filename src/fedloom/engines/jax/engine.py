"""Train and evaluate a Keras network on JAX."""

import math
import time
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from fedloom.engines.bounded import BoundedCache
from fedloom.engines.device import CPU, Device, require_present
from fedloom.engines.engine import Change, Engine, Feed, J, Job, RowSpec, Scores, row_specs
from fedloom.engines.jax.launch import Launch, Loop
from fedloom.engines.jax.programs import compiled
from fedloom.engines.jax.reading import has_convolution, keeps_rows_apart
from fedloom.engines.jax.staging import Stage
from fedloom.engines.jax.steps import Carry, run_steps
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.padding import Span, padded_width, spans
from fedloom.engines.placing import Placer
from fedloom.engines.threads import ordered_map
from fedloom.optim import Optimizer
from fedloom.trees import Tree

_STAGE_BYTES = 4 * 2**20
_MOST_STEPS = 64
_GROUP_SECONDS = 0.016
_LARGEST_GROUP = 12


class _Plan(NamedTuple):
    """What a trace says about training the network on one kind of rows."""

    may_pad: bool
    loops: bool
    buffers: tuple[str, ...]


class JaxEngine(Engine):
    """One compiled program serves every client: it takes the number of steps and their lengths as data."""

    def __init__(self, net: KerasNet, device: Device | None = None) -> None:
        require_present(device or CPU, [CPU], "JAX", "Leave out device.")
        self._net = net
        self.model, self.parameters = net.model, net.parameters
        self.initial_weights = net.values()
        self.labels = net.labels()
        self._shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype), self.initial_weights)
        self._cache = BoundedCache()
        self._place = Placer(jax.device_put)
        self._seconds_a_step = math.inf

    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        def trace() -> tuple[tuple[int, ...], ...]:
            rows = Feed(tuple(np.empty((2, *shape), dtype) for shape, dtype in inputs), (), None)
            scores = jax.eval_shape(self._infer, self._shapes, self._net.seed_states(0), rows)
            return tuple(head.outputs.shape[1:] for head in scores)

        return self._cache.get(("outputs", inputs), trace)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        return self._launch(job, optimizer).end()

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        def train_group(group: list[J]) -> list[tuple[J, Change]]:
            began = time.perf_counter()
            launches = [self._launch(job, optimizer) for job in group]
            ends = [launch.end() for launch in launches]
            if steps := sum(map(_known_steps, group)):
                self._seconds_a_step = (time.perf_counter() - began) / steps
            return [(job, self._change(job, end)) for job, end in zip(group, ends, strict=True)]

        return chain.from_iterable(ordered_map(train_group, self._groups(jobs), workers))

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        count, signature = len(rows.inputs[0]), _signature(rows)
        may_pad = self._cache.get(("may pad", signature), lambda: self._may_pad(rows, training=False))
        width = padded_width(count, None) if may_pad else count
        if width > count:
            rows = rows.map(lambda column: column[np.minimum(np.arange(width), count - 1)])
        arguments = self._place(weights), self._net.seed_states(seed), rows
        program = self._cache.get(("evaluate", signature, width), lambda: compiled(self._infer, *arguments))
        return [head.map(lambda score: np.asarray(score)[:count]) for head in program(*arguments)]

    def export(self, weights: Tree) -> Any:
        return self._net.export(weights)

    def _groups(self, jobs: Iterable[J]) -> Iterator[list[J]]:
        """Quick clients go a few at a time: Python is far slower when XLA has just emptied the CPU's caches.

        Each client still runs by itself, so the grouping, which follows the clock, changes no result.
        """
        group: list[J] = []
        seconds = 0.0
        for job in jobs:
            group.append(job)
            seconds += (_known_steps(job) or math.inf) * self._seconds_a_step
            if seconds >= _GROUP_SECONDS or len(group) == _LARGEST_GROUP:
                yield group
                group, seconds = [], 0.0
        if group:
            yield group

    def _launch(self, job: Job, optimizer: Optimizer) -> Launch:
        launch = None
        for batches in job.batches:
            rows, signature = batches.rows, _signature(batches.rows)
            plan = self._cache.get(("plan", signature), partial(self._plan, rows))
            launch = launch or self._begin(job, optimizer, plan)
            for span in spans(batches, may_pad=plan.may_pad):
                key = "train", signature, span.rows.shape[1], id(optimizer), jax.tree.structure(launch.extras)
                loop, _ = self._cache.get(key, partial(self._loop, launch, optimizer, plan, rows, span))
                launch.run(loop, batches, span)
            launch.record(batches)
        assert launch is not None, "a job has at least one batch"
        return launch

    def _begin(self, job: Job, optimizer: Optimizer, plan: _Plan) -> Launch:
        frozen = self._place(job.weights)
        parameters = {name: frozen.pop(name) for name in self.parameters}
        buffers = {name: frozen.pop(name) for name in plan.buffers}

        def starter() -> tuple[Any, Optimizer]:
            shapes = jax.eval_shape(optimizer.init, parameters)
            stateless = not jax.tree.leaves(shapes)
            return (lambda _: shapes) if stateless else compiled(optimizer.init, parameters), optimizer

        # An entry holds the optimizer, so that its id cannot pass to another.
        init, _ = self._cache.get(("init", id(optimizer)), starter)
        extras = jax.tree.map(lambda v: np.float32(v) if isinstance(v, float) else v, job.extras)
        carry = Carry(parameters, buffers, self._net.seed_states(job.seed), init(parameters))
        return Launch(job, carry, frozen, extras)

    def _loop(
        self, launch: Launch, optimizer: Optimizer, plan: _Plan, rows: Feed, span: Span
    ) -> tuple[Loop, Optimizer]:
        width = span.rows.shape[1]
        outputs = sum(4 * math.prod(shape) for shape in self.output_shapes(row_specs(rows.inputs)))
        batch_bytes = width * (outputs + sum(column[:1].nbytes for column in rows.columns()))
        room = int(np.clip(_STAGE_BYTES // batch_bytes, 1, _MOST_STEPS)) if plan.loops else 1
        steps = Stage(rows, room, width).load(rows, Span(span.rows[:1], span.lengths[:1]))
        function = partial(run_steps, self._net, optimizer, plan.may_pad)
        return Loop(room, compiled(function, launch.carry, launch.frozen, launch.extras, steps)), optimizer

    def _infer(self, weights: Tree, seeds: list[Any], rows: Feed) -> list[Scores]:
        return self._net.scores(self._net.call(weights, seeds, rows, training=False), training=False)

    def _may_pad(self, rows: Feed, *, training: bool) -> bool:
        def call(rows: Feed, weights: Tree, seeds: list[Any]) -> Any:
            return self._net.call(weights, seeds, rows, training=training)

        return keeps_rows_apart(call, rows, self._shapes, self._net.seed_states(0))

    def _plan(self, rows: Feed) -> _Plan:
        trace = jax.make_jaxpr(partial(self._net.call, training=True), return_shape=True)
        traced, done = trace(self._shapes, self._net.seed_states(0), rows.map(lambda column: column[[0, 0]]))
        # Inside a loop, XLA's CPU convolutions are many times slower.
        loops = jax.default_backend() != "cpu" or not has_convolution(traced.jaxpr)
        return _Plan(self._may_pad(rows, training=True), loops, tuple(done.assigned))


def _known_steps(job: Job) -> int:
    """A job's steps, or 0 if its batches are still to be made."""
    return sum(len(batches.lengths) for batches in job.batches) if isinstance(job.batches, list) else 0


def _signature(rows: Feed) -> Hashable:
    return row_specs(rows.columns()), len(rows.targets)
