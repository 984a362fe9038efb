"""Train and evaluate a Keras network on its torch back end."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from fedloom import seeds
from fedloom.engines.bounded import BoundedCache
from fedloom.engines.device import CPU, Device, require_present
from fedloom.engines.engine import Change, Engine, Feed, J, Job, RowSpec, Scores, join_scores
from fedloom.engines.global_seeds import seeded_alone
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.placing import Placer
from fedloom.errors import ModelError, quoted
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree, each, map_leaves


class KerasTorchEngine(Engine):
    """Clients train one at a time: on this back end, Keras's dropout draws from torch's one global generator."""

    compiles = False

    def __init__(self, net: KerasNet, device: Device | None = None) -> None:
        require_present(device or CPU, [CPU], "torch", "Leave out device.")
        for layer in net.net._flatten_layers():
            if isinstance(layer, keras.layers.TorchModuleWrapper):
                raise ModelError(
                    f"The layer {quoted(layer.name)} is a torch module, whose weights Keras cannot swap. "
                    "Use Keras layers alone, or pass a plain torch.nn.Module to fl.Model."
                )
        self._net = net
        self.model, self.parameters = net.model, net.parameters
        self.initial_weights = net.values()
        self.labels = net.labels()
        self._cache = BoundedCache()
        self._place = Placer(_tensor)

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
        state, extras = optimizer.init(parameters), _on_device(job.extras)
        buffers: Tree = {}
        for number, batches in enumerate(job.batches):
            parts = []
            with seeded_alone(seeds.integer(job.seed, "torch", number)), torch.enable_grad():
                for picks in np.split(batches.order, batches.lengths.cumsum()[:-1]):
                    batch = batches.rows.map(lambda column: _tensor(column[picks]))  # noqa: B023
                    watched = each(lambda value: value.detach().requires_grad_(), parameters)
                    done = self._net.call(weights | buffers | watched, seed_states, batch, training=True)
                    objective = self._net.objective(done, watched, None)
                    gradients = torch.autograd.grad(objective, watched, materialize_grads=True)
                    moved, state = optimizer.step(dict(gradients), state, parameters, extras)
                    parameters = self._net.constrained(moved)
                    buffers, seed_states = buffers | each(torch.detach, done.assigned), done.seeds
                    parts.append([head.map(_array) for head in self._net.scores(done, training=True)])
            job.record(batches, join_scores(parts))
        return each(_array, parameters | buffers)

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        with seeded_alone(seed), torch.no_grad():
            values = self._place(weights), self._net.seed_states(seed), rows.map(_tensor)
            done = self._net.call(*values, training=False)
            return [head.map(_array) for head in self._net.scores(done, training=False)]

    def export(self, weights: Tree) -> Any:
        return self._net.export(weights)


def _tensor(array: Any) -> Any:
    return keras.ops.convert_to_tensor(np.array(array))


def _array(tensor: Any) -> Any:
    return tensor.detach().cpu().numpy()


def _on_device(extras: Nest) -> Nest:
    return map_leaves(lambda leaf: _tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, extras)
