"""A Keras network as a pure function of its variables."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedloom.engines.calling import by_head, explaining_loss, explaining_model, positions_of
from fedloom.engines.engine import Feed, Labels, RowSpec, Scores
from fedloom.engines.global_seeds import seeded_globals
from fedloom.engines.keras.duplicate import duplicate
from fedloom.engines.keras.losses import Loss, RowLoss
from fedloom.engines.keras.names import named_weights
from fedloom.engines.model import Model
from fedloom.errors import ModelError, warn
from fedloom.trees import Tree, read_only


class Pass(NamedTuple):
    """One call of the network, with nothing yet summed over rows."""

    outputs: list[Any]
    losses: list[RowLoss]
    penalties: list[Any]
    """What layers added with `add_loss`, activity regularisers among them."""
    assigned: Tree
    """The buffers that the call changed."""
    seeds: list[Any]
    real: Any = None
    """As `Feed.real`."""


class KerasNet:
    """Sorts a network's variables into parameters, other weights and seed state, and calls it on values."""

    def __init__(self, model: Model, net: Any, inputs: Sequence[RowSpec] | None, seed: int) -> None:
        self.model, self.net = model, net
        self.losses = [Loss(head.loss) for head in model.heads]
        if inputs is not None:
            self._build(inputs, seed)
        elif not net.built:
            raise ModelError(
                "The model has no weights yet, and the simulation has no clients to build it on. "
                "Begin it with keras.Input(shape), or call it once on a batch."
            )
        self.weights = named_weights(net)
        trainable = set(map(id, net.trainable_weights))
        self.parameters = tuple(name for name, variable in self.weights.items() if id(variable) in trainable)
        weights = set(map(id, self.weights.values()))
        self.seeds = [variable for variable in net.variables if id(variable) not in weights]
        for method in ("train_step", "compute_loss"):
            if not getattr(getattr(type(net), method, None), "__module__", "keras.").startswith("keras."):
                message = f"{type(net).__name__}.{method} is not used: fedloom trains on the loss given to fl.Model."
                warn(message)

    def values(self) -> Tree:
        return {name: read_only(np.array(variable.numpy())) for name, variable in self.weights.items()}

    def labels(self) -> tuple[Labels, ...]:
        activation = _last_activation(self.net) if len(self.losses) == 1 else None
        return tuple(loss.labels._replace(activation=activation) for loss in self.losses)

    def seed_states(self, seed: int) -> list[Any]:
        """A fresh state for each layer that draws random numbers."""
        if not self.seeds:
            return []
        words = np.random.SeedSequence(seed).generate_state(2 * len(self.seeds)).reshape(-1, 2) >> 2
        return [state.astype(variable.dtype) for state, variable in zip(words, self.seeds, strict=True)]

    def call(self, weights: Tree, seeds: Sequence[Any], rows: Feed, *, training: bool) -> Pass:
        pairs = [(self.weights[name], value) for name, value in weights.items()]
        pairs += zip(self.seeds, seeds, strict=True)
        # Not `stateless_call`: it skips the `__call__` that hands `training` down to nested layers.
        with keras.StatelessScope(pairs, collect_losses=True) as scope:
            before = {name: scope.get_current_value(variable) for name, variable in self.weights.items()}
            with self._explained([(column.shape[1:], column.dtype) for column in rows.inputs]):
                outputs = self._by_head(self.net(self.model.arrange(rows.inputs), training=training))
            losses = [
                self._loss(loss, target, output, rows)
                for loss, target, output in zip(self.losses, rows.targets, outputs, strict=False)
            ]
        after = {name: scope.get_current_value(variable) for name, variable in self.weights.items()}
        assigned = {n: v for n, v in after.items() if v is not before[n] and n not in self.parameters}
        seeds = [scope.get_current_value(variable) for variable in self.seeds]
        return Pass(outputs, losses, list(scope.losses), assigned, seeds, rows.real)

    def objective(self, done: Pass, parameters: Tree, real: Any) -> Any:
        """The loss with its penalties, as `fit` takes it. `real` is 0 for a row of padding, or None."""
        heads = zip(self.model.heads, self.losses, done.losses, strict=True)
        terms = [head.loss_weight * loss.reduced(by_row, real) for head, loss, by_row in heads]
        regularizers = ((self.weights[name].regularizer, value) for name, value in parameters.items())
        penalties = [*done.penalties, *(regularizer(v) for regularizer, v in regularizers if regularizer)]
        return sum(terms) + sum(ops.sum(ops.cast(penalty, "float32")) for penalty in penalties)

    def constrained(self, parameters: Tree) -> Tree:
        constraints = {name: self.weights[name].constraint for name in parameters}
        return {name: constraints[name](v) if constraints[name] else v for name, v in parameters.items()}

    def scores(self, done: Pass, *, training: bool) -> list[Scores]:
        scores = []
        for index, (head, output) in enumerate(zip(self.model.heads, done.outputs, strict=True)):
            kept = ops.cast(output, "float32") if head.metrics or not training else None
            loss = (
                done.losses[index]
                if done.losses
                else RowLoss(None, None, positions_of(output, done.real), None)
            )
            scores.append(Scores(loss.reported, kept, loss.mask))
        return scores

    def export(self, weights: Tree) -> Any:
        try:
            with seeded_globals(0):
                twin = duplicate(self.net)
        except Exception as error:
            raise ModelError(
                f"The model cannot be copied ({error}). Build another, and call its "
                "set_weights(list(state.weights.values()))."
            ) from error
        twin.set_weights([weights[name] for name in self.weights])
        return twin

    def _build(self, inputs: Sequence[RowSpec], seed: int) -> None:
        if all(layer.built for layer in self.net._flatten_layers()):
            return
        tensors = [keras.KerasTensor((2, *shape), dtype.name) for shape, dtype in inputs]
        # A symbolic call leaves buffers and seed state alone, and training mode may reach more layers.
        with seeded_globals(seed), self._explained(inputs):
            self.net(self.model.arrange(tensors), training=True)

    def _by_head(self, outputs: Any) -> list[Any]:
        found = by_head(self.model, outputs, getattr(self.net, "output_names", None) or ())
        # With one number a row, Keras's losses would average over the batch in place of the row.
        return [output if len(output.shape) > 1 else ops.expand_dims(output, -1) for output in found]

    def _loss(self, loss: Loss, target: Any, output: Any, rows: Feed) -> RowLoss:
        with explaining_loss(target, output):
            return loss.by_row(target, output, rows.weights, positions_of(output, rows.real))

    def _explained(self, inputs: Sequence[RowSpec]) -> AbstractContextManager[None]:
        declared = [tuple(tensor.shape[1:]) for tensor in getattr(self.net, "inputs", None) or ()]
        return explaining_model(self.model, [shape for shape, _ in inputs], declared)


def _last_activation(layer: Any) -> str | None:
    while isinstance(layer, keras.Model) and len(getattr(layer, "outputs", None) or ()) == 1:
        layer = layer.outputs[0]._keras_history.operation
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    if type(layer) in (keras.layers.Dense, keras.layers.Activation, keras.layers.Conv1D, keras.layers.Conv2D):
        name = getattr(layer.activation, "__name__", None)
        # A linear Activation only passes on what came before it.
        if name in ("softmax", "sigmoid") or (name == "linear" and layer.weights):
            return str(name)
    return None
