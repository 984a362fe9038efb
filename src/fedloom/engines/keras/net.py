"""A Keras network as a pure function of its variables."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import zip_longest
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedloom.engines.calling import by_head, explaining_loss, explaining_model, positions_of
from fedloom.engines.engine import Feed, RowSpec, Scores
from fedloom.engines.global_seeds import seeded_globals
from fedloom.engines.keras.cut import Cut
from fedloom.engines.keras.known import infers_by_row, is_keras_code, is_known_layer
from fedloom.engines.keras.losses import Loss, RowLoss
from fedloom.engines.keras.names import named_weights
from fedloom.engines.keras.scope import InPlaceScope, attributes_restored, refresh_statistics
from fedloom.engines.model import Model
from fedloom.errors import ModelError, quoted, user_code
from fedloom.global_generators import keras_generator
from fedloom.keras_private import (
    as_if_compiled,
    children_of,
    get_keras_mask,
    layers_in,
    no_earlier_masks,
    producer_of,
)
from fedloom.trees import Tree


class Pass(NamedTuple):
    """What the network made of a batch, with nothing yet summed over rows."""

    outputs: list[Any]
    losses: list[RowLoss]
    penalties: list[Any]
    """What regularisers and `add_loss` add to the loss in training."""
    assigned: Tree
    """The weights that it changed."""
    seeds: list[Any]
    real: Any
    """As `Feed.real`."""
    computed: Any = None
    """What the model's own `compute_loss` gave, which stands for the losses and the penalties."""
    mask: Any = None
    """Keras's mask of the first output, for that loss."""
    objective: Any = None
    """What an objective gave, which is minimised in place of the losses."""


class KerasNet:
    """Sorts a network's variables into parameters, other weights and seed state, and calls it on values."""

    def __init__(self, model: Model, net: Any, inputs: Sequence[RowSpec] | None, seed: int) -> None:
        _refuse_what_needs_fit(net)
        self.model, self.net, self.inputs = model, net, inputs
        self.losses = [Loss(head.loss, model) for head in model.heads]
        self.computes_loss = _overrides(net, "compute_loss")
        self._build(seed)
        self.weights = named_weights(net)
        trainable = set(map(id, net.trainable_weights))
        self.parameters = tuple(name for name, variable in self.weights.items() if id(variable) in trainable)

        activation = _last_activation(net) if len(self.losses) == 1 else None
        own: dict[str, Any] = {"as_given": True, "call": None} if self.computes_loss else {}
        self.labels = tuple(loss.labels._replace(activation=activation, **own) for loss in self.losses)

        layers = layers_in(net)
        self.unknown_layers = [layer for layer in layers if not is_known_layer(layer)]
        self.is_known = not self.unknown_layers and all(loss.is_known for loss in self.losses)
        self.keeps_rows_apart = self.is_known and infers_by_row(layers)
        self.may_mask = bool(self.unknown_layers) or any(
            isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False) for layer in layers
        )
        self._normalizations = [layer for layer in layers if isinstance(layer, keras.layers.Normalization)]
        self.cuts: dict[bool, Cut] = {}
        """For training and for inference, once an objective has asked."""

        self.in_place = keras.backend.backend() != "jax"
        # The first is for draws that name no seed, which JAX refuses. The second is an objective's `local`.
        self.generator = keras.random.SeedGenerator(0, name="unseeded") if self.in_place else None
        self.local_generator = keras.random.SeedGenerator(0, name="local")
        weights = set(map(id, self.weights.values()))
        self.seeds = [variable for variable in net.variables if id(variable) not in weights]
        self._plain_seeds = len(self.seeds) + (self.in_place and not self.is_known)
        self.seeds += [each.state for each in (self.generator, self.local_generator) if each]

        types = {keras.backend.standardize_dtype(self.weights[name].value.dtype) for name in self.parameters}
        self.is_float32 = types == {"float32"}
        self.float_type = "float64" if "float64" in types else "float32"
        self.scales_loss = net.dtype_policy.name == "mixed_float16" or isinstance(
            getattr(net, "optimizer", None), keras.optimizers.LossScaleOptimizer
        )

    def seed_states(self, seed: int, objective: object = None) -> list[Any]:
        """A fresh state for each layer that draws random numbers; and for an objective's draws, if there is one."""
        variables = self.seeds[: self._plain_seeds] if objective is None else self.seeds
        if not variables:
            return []
        words = np.random.SeedSequence(seed).generate_state(2 * len(variables)).reshape(-1, 2) >> 2
        return [state.astype(variable.dtype) for state, variable in zip(words, variables, strict=True)]

    def scope(self, weights: Tree, seeds: Sequence[Any]) -> Any:
        """Within it, and on this thread, the variables have these values."""
        pairs = [(self.weights[name], value) for name, value in weights.items()]
        pairs += zip(self.seeds, seeds, strict=False)
        if self.in_place:
            return InPlaceScope(pairs, self.generator)
        return keras.StatelessScope(pairs, collect_losses=True)

    def held_by(self, scope: Any) -> tuple[Tree, list[Any]]:
        """The weights and the seeds that a scope has by now."""
        values = scope.state_mapping
        seeds = [values[id(variable)] for variable in self.seeds if id(variable) in values]
        return {name: values[id(variable)] for name, variable in self.weights.items()}, seeds

    def changed(self, before: Tree, scope: Any) -> tuple[Tree, list[Any]]:
        """The weights that have been assigned to in a scope, and its seeds."""
        after, seeds = self.held_by(scope)
        # On JAX, `fit` drops what a call assigns to a parameter.
        dropped = () if self.in_place else self.parameters
        return {name: v for name, v in after.items() if v is not before[name] and name not in dropped}, seeds

    def left_unchanged(self) -> AbstractContextManager[None]:
        """What calls store on the layers lasts until this ends."""
        return attributes_restored([*self.unknown_layers, *self._normalizations])

    @contextmanager
    def calling(self, objective: object = None) -> Iterator[None]:
        """Around all the calls for one batch, and the objective that makes them."""
        with keras_generator(self.generator), no_earlier_masks():
            yield
        if self.unknown_layers and len(self.net.weights) != len(self.weights):
            raise ModelError(
                "the model has gained weights since it was built, and they would not be trained. "
                "Build all its layers before the simulation begins, in the model's build() or by calling them."
            )

    def mark_draws(self, rows: Feed) -> Callable[[], AbstractContextManager[None]]:
        """Gives contexts that repeat the draws from here on, of any generator that is not among `seeds`."""
        return nullcontext

    def refresh(self) -> None:
        """To be called in each new scope."""
        refresh_statistics(self._normalizations)

    def call(self, weights: Tree, seeds: Sequence[Any], rows: Feed, *, training: bool) -> Pass:
        """For one thread at a time."""
        with self.left_unchanged(), self.calling():
            return self.run(weights, seeds, rows, training=training)

    def infer(self, weights: Tree, seeds: Sequence[Any], rows: Feed) -> list[Scores]:
        return self.scores(self.call(weights, seeds, rows, training=False), training=False)

    def run(self, weights: Tree, seeds: Sequence[Any], rows: Feed, *, training: bool) -> Pass:
        """`call`, for one who has entered its contexts."""
        specs = [
            (tuple(c.shape[1:]), np.dtype(keras.backend.standardize_dtype(c.dtype))) for c in rows.inputs
        ]
        self.inputs = self.inputs or specs
        # Not `stateless_call`: it skips the `__call__` that hands `training` down to nested layers.
        with self.scope(weights, seeds) as scope:
            before, inputs = self.held_by(scope)[0], self.model.arrange(rows.inputs)
            self.refresh()
            with self._explained(specs):
                given = self.net(inputs, training=training)
                penalties = list(self.net.losses) if training or self.unknown_layers else []
            outputs, computed, mask = self.by_head(given), None, None
            if self.computes_loss and rows.targets:
                mask, computed = get_keras_mask(outputs[0]), self._compute_loss(inputs, given, rows, training)
            # With several outputs, each reports the loss that it was given.
            losses = [] if computed is not None and len(outputs) == 1 else self.row_losses(rows, outputs)
        return Pass(outputs, losses, penalties, *self.changed(before, scope), rows.real, computed, mask)

    def by_head(self, outputs: Any) -> list[Any]:
        if not self.model.heads:
            return []
        if self.computes_loss and isinstance(self.model.target, str) and isinstance(outputs, list | tuple):
            outputs = outputs[0]  # The rest are for `compute_loss`, as a VAE's mean and variance are.
        return by_head(self.model, outputs, getattr(self.net, "output_names", None) or ())

    def row_losses(self, rows: Feed, outputs: Sequence[Any]) -> list[RowLoss]:
        losses = []
        for loss, target, output in zip(self.losses, rows.targets, outputs, strict=False):
            with explaining_loss(target, output):
                losses.append(loss.by_row(target, output, rows.weights, rows.real))
        return losses

    def total(self, losses: Sequence[RowLoss], real: Any = None) -> Any:
        """`real` is 0 for a row of padding."""
        heads = zip(self.model.heads, self.losses, losses, strict=True)
        return sum(head.loss_weight * loss.reduced(by_row, real) for head, loss, by_row in heads)

    def minimised(self, done: Pass, real: Any = None) -> Any:
        """The loss or the objective, with the penalties, as `fit` takes it."""
        if done.computed is not None:
            return ops.sum(done.computed)
        loss = self.total(done.losses, real) if done.objective is None else done.objective
        return loss + sum(ops.sum(ops.cast(penalty, loss.dtype)) for penalty in done.penalties)

    def constrained(self, parameters: Tree) -> Tree:
        pairs = [(self.weights[name], value) for name, value in parameters.items()]
        if all(variable.constraint is None for variable, _ in pairs):
            return parameters
        # A constraint may read other parameters.
        with keras.StatelessScope(pairs):
            for variable, _ in pairs:
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable.value))
            return {name: self.weights[name].value for name in parameters}

    def scores(self, done: Pass, *, training: bool) -> list[Scores]:
        heads = zip_longest(self.model.heads, self.losses, done.losses, done.outputs)
        scores = [
            loss.scores(by_row, output, done.real, keep=bool(head.metrics) or not training)
            for head, loss, by_row, output in heads
        ]
        if done.computed is None:
            return scores
        output, weight = done.outputs[0], self.model.heads[0].loss_weight
        ones, mask = ops.ones(ops.shape(output)[:1], self.float_type), positions_of(output, done.real)
        if done.losses:
            return [scores[0]._replace(own_loss=ones * ops.sum(done.computed)), *scores[1:]]
        if done.mask is not None:
            mask = done.mask if mask is None else ops.logical_and(mask, done.mask)
        # Whoever pools the losses multiplies by the head's weight, which this one has in it already.
        losses = ones * ops.mean(done.computed) / (weight or 1)
        return [scores[0]._replace(losses=losses, counts=ones, mask=mask)]

    def _build(self, seed: int) -> None:
        net = self.net
        if all(layer.built for layer in layers_in(net)):
            return
        if getattr(net.call, "__func__", None) in (keras.Model.call, keras.Layer.call):
            for part in children_of(net):  # With no call of its own, it only holds them.
                require_built(part)
        elif self.inputs is not None:
            tensors = [keras.KerasTensor((2, *shape), dtype.name) for shape, dtype in self.inputs]
            # A symbolic call leaves buffers and seed state alone, and training mode may reach more layers.
            with seeded_globals(seed), self._explained(self.inputs):
                net(self.model.arrange(tensors), training=True)
        elif not net.built:
            raise ModelError(
                "The model has no weights yet, and the simulation has no clients to build it on. "
                "Begin it with keras.Input(shape), or call it once on a batch."
            )

    def _compute_loss(self, inputs: Any, outputs: Any, rows: Feed, training: bool) -> Any:
        """The model's own method, as if the model were compiled with the `Model`'s loss."""

        def compiled_loss(labels: Any, outputs: Any, weights: Any = None) -> Any:
            given = rows._replace(targets=tuple(by_head(self.model, labels)), weights=weights)
            return self.total(self.row_losses(given, self.by_head(outputs)))

        as_if_compiled(self.net, self.model.loss, compiled_loss)
        method, labels = self.net.compute_loss, self.model.arrange_outputs(rows.targets)
        mode = {"training": training} if "training" in inspect.signature(method).parameters else {}
        with user_code(f"{type(self.net).__name__}.compute_loss", or_ours=True):
            return ops.cast(method(inputs, labels, outputs, rows.weights, **mode), self.float_type)

    def _explained(self, inputs: Sequence[RowSpec]) -> AbstractContextManager[None]:
        declared = [tuple(tensor.shape[1:]) for tensor in getattr(self.net, "inputs", None) or ()]
        return explaining_model(self.model, [shape for shape, _ in inputs], declared)


def require_built(part: Any) -> None:
    def is_built(layer: Any) -> bool:
        return bool(layer.built or (layer.weights and all(map(is_built, children_of(layer)))))

    if not is_built(part):
        raise ModelError(
            f"the model's part {quoted(part.name)} is not built, so its weights would not be trained. "
            "Begin it with keras.Input(shape), or call it once in the model's __init__."
        )


def _overrides(net: Any, method: str) -> bool:
    return hasattr(net, method) and not is_keras_code(getattr(net, method))


def _refuse_what_needs_fit(net: Any) -> None:
    for method in ("train_step", "compute_loss_and_updates"):
        if _overrides(net, method):
            raise ModelError(
                f"{type(net).__name__} has a {method} of its own, which only Keras's fit can run. Remove the "
                "method, and put what it minimises in compute_loss, add_loss or the algorithm's objective."
            )
    for layer in layers_in(net):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise ModelError(
                f"The layer {quoted(layer.name)} is stateful: each batch would have to continue the sequences of "
                "the last, in training and in evaluation. Set stateful=False, and give it longer sequences."
            )
        if layer.quantization_mode == "float8":
            raise ModelError(
                f"The layer {quoted(layer.name)} trains in float8, whose scales only Keras's own optimizers can "
                'update. Use the "mixed_bfloat16" policy.'
            )


def _last_activation(layer: Any) -> str | None:
    while isinstance(layer, keras.Model) and len(getattr(layer, "outputs", None) or ()) == 1:
        layer = producer_of(layer.outputs[0])
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    if type(layer) in (keras.layers.Dense, keras.layers.Activation, keras.layers.Conv1D, keras.layers.Conv2D):
        name = getattr(layer.activation, "__name__", None)
        # A linear Activation only passes on what came before it.
        if name in ("softmax", "sigmoid") or (name == "linear" and layer.weights):
            return str(name)
    return None
