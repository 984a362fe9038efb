"""Train and evaluate a Keras network on its torch back end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import keras
import numpy as np
import torch

from fedloom import seeds
from fedloom.engines.bounded import BoundedCache
from fedloom.engines.device import CPU, Device
from fedloom.engines.engine import Change, Engine, Feed, J, Job, RowSpec, Scores, join_scores
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.placing import Placer
from fedloom.engines.torch.hardware import Hardware
from fedloom.engines.torch.tensors import as_array
from fedloom.errors import ModelError, quoted
from fedloom.optim import Optimizer
from fedloom.trees import Tree, each, map_leaves


class KerasTorchEngine(Engine):
    """Clients train one at a time: on this back end, Keras's dropout draws from torch's one global generator."""

    compiles = False

    def __init__(self, net: KerasNet, device: Device | None) -> None:
        for layer in net.net._flatten_layers():
            if isinstance(layer, keras.layers.TorchModuleWrapper):
                raise ModelError(
                    f"The layer {quoted(layer.name)} is a torch module, whose weights Keras cannot swap. "
                    "Use Keras layers alone, or pass a plain torch.nn.Module to fl.Model."
                )
        home = next((each.value.device for each in net.weights.values()), torch.device("cpu"))
        # Keras picks Apple's and Intel's GPUs unasked, so being on one is not the user's mistake.
        self._hardware = Hardware(device or (None if home.type == "cuda" else CPU), home)
        self._net = net
        self.model, self.parameters, self.device = net.model, net.parameters, self._hardware.device
        self.initial_weights = net.values()
        self.labels = net.labels()
        self._cache = BoundedCache()
        self._place = Placer(self._tensor)

    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        def run() -> tuple[tuple[int, ...], ...]:
            rows = Feed(tuple(np.ones((2, *shape), dtype) for shape, dtype in inputs), (), None)
            return tuple(
                np.asarray(head.outputs).shape[1:] for head in self.evaluate(self.initial_weights, rows, 0)
            )

        return self._cache.get(inputs, run)

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        return super().train(jobs, optimizer, 1)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        weights, seed_states = self._place(job.weights), self._net.seed_states(job.seed)
        parameters = {name: weights.pop(name) for name in self.parameters}
        state, extras = optimizer.init(parameters), map_leaves(self._extra, job.extras)
        buffers: Tree = {}
        for number, batches in enumerate(job.batches):
            parts = []
            with self._running(seeds.integer(job.seed, "torch", number)), torch.enable_grad():
                for picks in np.split(batches.order, batches.lengths.cumsum()[:-1]):
                    batch = batches.rows.map(itemgetter(picks)).map(self._tensor)
                    watched = each(lambda value: value.detach().requires_grad_(), parameters)
                    done = self._net.call(weights | buffers | watched, seed_states, batch, training=True)
                    objective = self._net.objective(done, watched, None)
                    gradients = torch.autograd.grad(objective, watched, materialize_grads=True)
                    moved, state = optimizer.step(dict(gradients), state, parameters, extras)
                    parameters = self._net.constrained(moved)
                    buffers, seed_states = buffers | each(torch.detach, done.assigned), done.seeds
                    parts.append([head.map(as_array) for head in self._net.scores(done, training=True)])
            job.record(batches, join_scores(parts))
        return each(as_array, parameters | buffers)

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        with self._running(seed), torch.no_grad():
            values = self._place(weights), self._net.seed_states(seed), rows.map(self._tensor)
            done = self._net.call(*values, training=False)
            return [head.map(as_array) for head in self._net.scores(done, training=False)]

    def export(self, weights: Tree) -> Any:
        return self._net.export(weights)

    @contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        with self._on_device(), self._hardware.in_use(), self._hardware.seeded(seed):
            yield

    def _on_device(self) -> Any:
        return keras.device(str(self._hardware.place))

    def _tensor(self, array: Any) -> Any:
        with self._on_device():
            return keras.ops.convert_to_tensor(np.array(array))

    def _extra(self, leaf: Any) -> Any:
        return self._tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
