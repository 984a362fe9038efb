"""What the engines for Keras have in common, on any back end."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from keras import ops

from fedloom.data.examples import Array
from fedloom.engines.cache import BoundedCache, Placer, Same
from fedloom.engines.engine import Batches, Engine, Feed, Job, Labels, RowSpec, Scores, row_specs
from fedloom.engines.keras.copies import trained_copy
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.keras.network import KerasNetwork
from fedloom.engines.objective import called
from fedloom.engines.padding import in_parts, output_bytes
from fedloom.trees import Tree, each, read_only

Function = Callable[[Tree, list[Any], Feed], Any]
"""Of the weights, the seeds and some rows, all as the back end holds them."""


class KerasEngine(Engine):
    """A back end adds the gradient and the loop around the shared step, and `_run` for all that is not training."""

    def __init__(self, net: KerasNet, place: Callable[[Array], Any]) -> None:
        self._net, self._place = net, Placer(place)
        self._cache = BoundedCache(512)  # Enough for an unpadded batch of each length.
        self.model, self.parameters, self.may_mask = net.model, net.parameters, net.may_mask
        self.initial_weights = {name: read_only(np.array(each.numpy())) for name, each in net.weights.items()}

    @property
    def labels(self) -> tuple[Labels, ...]:
        """The net holds them, so that an objective sees what the checks find out."""
        return self._net.labels

    @labels.setter
    def labels(self, labels: tuple[Labels, ...]) -> None:
        self._net.labels = labels

    @abstractmethod
    def _run(self, key: Hashable, function: Function, weights: Tree, seed: int, rows: Feed) -> Any:
        """The function's results for exactly these rows, as NumPy's arrays. `key` stands for the function."""

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        return list(self._run("evaluate", self._net.infer, weights, seed, rows))

    def apply(self, function: Callable[..., Any], weights: Tree, rows: Feed, seed: int) -> Any:
        def applied(weights: Tree, seeds: list[Any], rows: Feed) -> Any:
            with self._network(weights, seeds, rows) as network:
                return called(
                    function, network, network.local(weights, ops.zeros((), self._net.float_type), {})
                )

        return self._run(Same(function), applied, weights, seed, rows)

    def constrained(self, parameters: Tree) -> Tree:
        if all(self._net.weights[name].constraint is None for name in parameters):
            return parameters
        return each(ops.convert_to_numpy, self._net.constrained(each(ops.convert_to_tensor, parameters)))

    def head_weights(self) -> tuple[str, ...]:
        def cut(weights: Tree, seeds: list[Any], rows: Feed) -> Any:
            with self._network(weights, seeds, rows) as network:
                network.cut(training=False)
            return rows.inputs

        net = self._net
        if False not in net.cuts:
            self._run("cut", cut, self.initial_weights, 0, _ones(net.inputs or ()))
        head = {id(each) for call in net.cuts[False].calls for each in getattr(call.operation, "weights", ())}
        return tuple(name for name, variable in net.weights.items() if id(variable) in head)

    def keeps_rows_apart(self, rows: Feed) -> bool:
        return self._net.keeps_rows_apart

    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        def find() -> tuple[tuple[int, ...], ...]:
            return tuple(head.outputs.shape[1:] for head in self._tried(_ones(inputs)))

        return self._cache.get(("outputs", inputs), find) if self.model.heads else ()

    def penalties(self, weights: Tree, rows: Feed) -> list[float]:
        if not self._net.unknown_layers:
            return []
        inputs = Feed(tuple(map(ops.convert_to_tensor, rows.inputs)), (), None)
        done = self._net.call(weights, self._net.seed_states(0), inputs, training=False)
        return [float(np.sum(ops.convert_to_numpy(each))) for each in done.penalties]

    def export(self, weights: Tree) -> object:
        def trial(twin: Any) -> None:
            twin(
                self.model.arrange(_ones(net.inputs or ()).map(ops.convert_to_tensor).inputs), training=False
            )

        net = self._net
        may_stray = net.inputs and net.unknown_layers and self.model.heads
        return trained_copy(net.net, net.weights, weights, trial if may_stray else None)

    def _seeds(self, key: Hashable, seed: int) -> list[Any]:
        return self._net.seed_states(seed, None if key == "evaluate" else key)

    def _tried(self, rows: Feed) -> Any:
        """Scores of the right shapes. A graph does not always know those, so this is a real call."""
        return self.evaluate(self.initial_weights, rows, 0)

    def _parts(self, job: Job) -> Iterator[Batches]:
        for batches in job.batches:
            yield from in_parts(batches, output_bytes(self.output_shapes(row_specs(batches.rows.inputs))))

    @contextmanager
    def _network(self, weights: Tree, seeds: list[Any], rows: Feed) -> Iterator[KerasNetwork]:
        network = KerasNetwork(self._net, weights, seeds, rows, training=False)
        with self._net.left_unchanged(), self._net.calling(network), network.scope:
            yield network


def _ones(inputs: Sequence[RowSpec]) -> Feed:
    return Feed(tuple(np.ones((2, *shape), dtype) for shape, dtype in inputs), (), None)
