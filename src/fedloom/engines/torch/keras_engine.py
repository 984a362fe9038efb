"""Train and evaluate a Keras network on its torch back end."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import keras
import numpy as np
import torch

from fedloom import seeds
from fedloom.engines.device import CPU, Device
from fedloom.engines.engine import Change, ClippedSum, Feed, J, Job, Scores, join_scores
from fedloom.engines.keras.engine import Function, KerasEngine
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.keras.rows import fixed_for, of_row, one_by_one
from fedloom.engines.keras.scope import read_directly
from fedloom.engines.keras.step import Differentiable, Step, start_of
from fedloom.engines.torch.hardware import Hardware
from fedloom.engines.torch.tensors import as_array
from fedloom.errors import ModelError, quoted
from fedloom.keras_private import layers_in
from fedloom.optim import Optimizer
from fedloom.trees import Tree, each, map_leaves


class KerasTorchNet(KerasNet):
    def mark_draws(self, rows: Feed) -> Callable[[], AbstractContextManager[None]]:
        place: Any = rows.inputs[0].device
        generator = (
            torch.cuda.default_generators[place.index] if place.type == "cuda" else torch.default_generator
        )
        marked = generator.get_state()

        @contextmanager
        def repeated() -> Iterator[None]:
            state = generator.get_state()
            generator.set_state(marked)
            try:
                yield
            finally:
                generator.set_state(state)

        return repeated


class KerasTorchEngine(KerasEngine):
    """Clients train one at a time: on this back end, Keras's dropout draws from torch's one global generator."""

    compiles = side_by_side = False

    def __init__(self, net: KerasNet, device: Device | None) -> None:
        for layer in layers_in(net.net):
            if isinstance(layer, keras.layers.TorchModuleWrapper):
                raise ModelError(
                    f"The layer {quoted(layer.name)} is a torch module, whose weights Keras cannot swap. "
                    "Use Keras layers alone, or pass a plain torch.nn.Module to fl.Model."
                )
        home = next((each.value.device for each in net.weights.values()), torch.device("cpu"))
        # Keras picks Apple's and Intel's GPUs unasked, so being on one is not the user's mistake.
        self._hardware = Hardware(device or (None if home.type == "cuda" else CPU), home)
        self.device = self._hardware.device
        super().__init__(net, self._tensor)

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        return super().train(jobs, optimizer, 1)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        net, step = self._net, Step(self._net, self._differentiate, optimizer, job.objective)
        start = start_of(net, job, self._place(job.weights))
        start = start._replace(extras=map_leaves(self._extra, job.extras), round=self._extra(start.round))
        with self._on_device():
            carry = step.begin(start, net.seed_states(job.seed, job.objective))
        with net.left_unchanged():
            for number, batches in enumerate(self._parts(job)):
                parts = []
                with self._running(seeds.integer(job.seed, "torch", number)), torch.enable_grad():
                    for picks in np.split(batches.order, batches.lengths.cumsum()[:-1]):
                        carry, scores = step.take(
                            start, carry, batches.rows.map(itemgetter(picks)).map(self._tensor)
                        )
                        if not net.is_float32:
                            moved = each(
                                lambda new, old: new.to(old.dtype), carry.parameters, start.parameters
                            )
                            carry = carry._replace(parameters=moved)
                        parts.append([head.map(as_array) for head in scores])
                job.record(batches, join_scores(parts))
        return each(keras.ops.convert_to_numpy, carry.parameters | carry.buffers)

    @contextmanager
    def clipping(self, job: Job, rows: Feed) -> Iterator[ClippedSum]:
        start = fixed_for(self._net, job, self._place(job.weights))
        start = start._replace(extras=map_leaves(self._extra, start.extras), round=self._extra(start.round))

        def of_one(parameters: Tree, seeds: list[Any], row: Feed) -> tuple[Tree, list[Scores]]:
            arguments = start, parameters, seeds, row.map(self._tensor)
            gradients, scores = of_row(self._net, self._differentiate, job.objective, *arguments)
            return each(as_array, gradients), [head.map(as_array) for head in scores]

        def clipped_sum(parameters: Tree, rows: Feed, norm: float, seed: int) -> tuple[Tree, list[Scores]]:
            with self._running(seed % 2**31), torch.enable_grad():
                return one_by_one(
                    self._net, job, partial(of_one, each(self._tensor, parameters)), rows, norm, seed
                )

        yield clipped_sum

    def _run(self, key: Hashable, function: Function, weights: Tree, seed: int, rows: Feed) -> Any:
        with self._running(seed), torch.no_grad():
            results = function(self._place(weights), self._seeds(key, seed), rows.map(self._tensor))
            return keras.tree.map_structure(
                lambda leaf: as_array(leaf) if torch.is_tensor(leaf) else leaf, results
            )

    def _differentiate(self, function: Differentiable, parameters: Tree) -> tuple[Tree, Any]:
        watched = each(lambda value: value.detach().requires_grad_(), parameters)
        originals = {name: self._net.weights[name].value for name in watched}
        value, kept = function(watched)
        if not value.requires_grad:
            return {}, kept
        # On a GPU, the backward pass would be on a thread that has none of the client's weights.
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(value, [*watched.values(), *originals.values()], allow_unused=True)
        for name, gradient in zip(originals, found[len(watched) :], strict=True):
            if gradient is not None:
                raise read_directly(name, "torch")
        return {name: each for name, each in zip(watched, found, strict=False) if each is not None}, kept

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
        """Python's numbers stay as they are, since torch takes them beside any tensor."""
        if isinstance(leaf, float) or not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        return self._tensor(leaf.astype(self._net.float_type) if leaf.dtype.kind == "f" else leaf)
