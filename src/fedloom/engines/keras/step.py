"""One training step of a Keras network, on any back end."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedloom.engines.cache import Same
from fedloom.engines.engine import Feed, Job, Scores, row_specs
from fedloom.engines.keras.net import KerasNet, Pass
from fedloom.engines.keras.network import KerasNetwork
from fedloom.errors import ModelError, name_of
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree, each, map_leaves, zeros_like

Differentiable = Callable[[Tree], tuple[Any, Any]]
Differentiate = Callable[[Differentiable, Tree], tuple[Tree, Any]]
"""The gradients of a function's first result, for the parameters that it reaches; and its second result."""

# The first is `fit`'s. Under the last, no gradient that float16 can hold would overflow.
_LARGEST_SCALE, _SMALLEST_SCALE = 2.0**15, 2.0**-24
_SCALE_GROWTH = 1.01


class Start(NamedTuple):
    """What is the same in all of a client's steps."""

    parameters: Tree
    buffers: Tree
    frozen: Tree
    extras: Nest
    round: Any = ()
    """Empty, unless there is an objective."""


class Carry(NamedTuple):
    """What changes from step to step."""

    parameters: Tree
    buffers: Tree
    seeds: list[Any]
    optimizer: Nest
    loss_scale: Any = ()
    """Empty, unless the network computes in float16."""


def start_of(net: KerasNet, job: Job, weights: Tree, buffers: Iterable[str] = ()) -> Start:
    """`weights` are the job's, as the back end holds them. The rest is NumPy's, with floats of the network's type."""

    def typed(leaf: Any) -> Any:
        return np.asarray(leaf, net.float_type) if np.asarray(leaf).dtype.kind == "f" else leaf

    frozen = dict(weights)
    parameters, moving = ({name: frozen.pop(name) for name in names} for names in (net.parameters, buffers))
    round = () if job.objective is None else typed(float(job.round))
    return Start(parameters, moving, frozen, map_leaves(typed, job.extras), round)


def signature(rows: Feed) -> Hashable:
    """All that a program for these rows depends on, but their number."""
    return row_specs(rows.columns()), len(rows.targets), tuple(rows.others)


def form_of(job: Job) -> Hashable:
    """All that a program depends on in a job, but its rows."""

    def form(nest: Any) -> object:
        if isinstance(nest, Mapping):
            return tuple((name, form(part)) for name, part in nest.items())
        return (nest.shape, nest.dtype) if isinstance(nest, np.ndarray) else type(nest)

    return Same(job.objective), form(job.extras)


def forward(
    net: KerasNet, objective: Any, start: Start, weights: Tree, seeds: list[Any], batch: Feed
) -> Pass:
    """A step's calls of the network. To be called within `net.left_unchanged`."""
    with net.calling(objective):
        if objective is None:
            return net.run(weights, seeds, batch, training=True)
        network = KerasNetwork(net, weights, seeds, batch, training=True)
        first = start.frozen | start.buffers | start.parameters
        return network.run(objective, network.local(first, start.round, start.extras))


def first_forward(net: KerasNet, objective: Any, start: Start, seeds: list[Any], batch: Feed) -> Pass:
    """To be traced, for what a step does and which weights it assigns to."""
    with net.left_unchanged():
        return forward(net, objective, start, start.frozen | start.buffers | start.parameters, seeds, batch)


@dataclass(frozen=True)
class Step:
    net: KerasNet
    differentiate: Differentiate
    optimizer: Optimizer
    objective: Callable[..., Any] | None

    def begin(self, start: Start, seeds: list[Any]) -> Carry:
        net = self.net
        state = _widened(net, self.optimizer.init(_widened(net, start.parameters)))
        scale = ops.full((), _LARGEST_SCALE, "float32") if net.scales_loss else ()
        return Carry(start.parameters, start.buffers, seeds, state, scale)

    def take(self, start: Start, carry: Carry, batch: Feed, real: Any = None) -> tuple[Carry, list[Scores]]:
        """To be called within `net.left_unchanged`. `real` is 0 for a row of padding.

        The new parameters may be of a wider type than the old.
        """
        net, scale, scaled = self.net, carry.loss_scale, partial(self.gradients, start, carry, batch, real)
        found, (value, assigned, seeds, scores) = scaled(scale if net.scales_loss else None)
        if net.scales_loss:
            scale, found = _unscaled(lambda scale: scaled(scale)[0], scale, found, value)

        assigned = each(ops.stop_gradient, assigned)
        # Frameworks hand dicts back sorted, and an optimizer may count on the model's order.
        before = {name: assigned.pop(name, carry.parameters[name]) for name in net.parameters}
        unreached = zeros_like({name: array for name, array in before.items() if name not in found})
        gradients = {name: unreached[name] if name in unreached else found[name] for name in before}
        gradients, before, extras = (_widened(net, nest) for nest in (gradients, before, start.extras))
        parameters, state = self.optimizer.step(gradients, carry.optimizer, before, extras)
        parameters = net.constrained(parameters)
        if unreached:
            parameters, state = _left(unreached, parameters, before), _left(unreached, state, carry.optimizer)
        return Carry(parameters, carry.buffers | assigned, seeds, state, scale), scores

    def gradients(
        self, start: Start, carry: Carry, batch: Feed, real: Any = None, scale: Any = None
    ) -> tuple[Tree, Any]:
        """Beside them are the value, the weights that were assigned to, the seeds and the scores."""
        reached = list[bool]()
        with ExitStack() as backward:
            minimised = self._minimising(start, carry, batch, real, scale, reached, backward)
            found = self.differentiate(minimised, carry.parameters)
        if self.objective is not None and not reached:
            raise ModelError(
                f"the objective {name_of(self.objective)} does not depend on the weights that train. Work it out "
                "from net(...) or net.weights, and not only through weights=local.start, stop_gradient or argmax."
            )
        return found

    def _minimising(
        self,
        start: Start,
        carry: Carry,
        batch: Feed,
        real: Any,
        scale: Any,
        reached: list[bool],
        backward: ExitStack,
    ) -> Differentiable:
        """What the step minimises, as a function of the parameters."""
        net, objective = self.net, self.objective

        def minimised(parameters: Tree) -> tuple[Any, Any]:
            weights = start.frozen | carry.buffers | parameters
            done = forward(net, objective, start, weights, carry.seeds, batch)
            if objective is not None:
                done = done._replace(objective=_noting_gradient(done.objective, reached))
            value, scores = net.minimised(done, real), net.scores(done, training=True)
            if objective is not None:
                scores.append(Scores(ops.broadcast_to(value, batch.inputs[0].shape[:1]), None, None))
            if net.in_place and not net.is_known:
                # A custom gradient, or a layer that is run again to save memory, reads weights after the call.
                backward.enter_context(net.scope(weights, carry.seeds))
            kept = value, done.assigned, done.seeds, scores
            return value if scale is None else value * ops.cast(scale, value.dtype), kept

        return minimised


def _noting_gradient(value: Any, reached: list[bool]) -> Any:
    """`value`. Something is added to the list if a gradient passes through it."""

    def gradient(*arguments: Any, upstream: Any = None) -> Any:
        reached.append(True)
        return arguments[0] if upstream is None else upstream

    return ops.custom_gradient(lambda value: (value * 1, gradient))(value)


def _unscaled(gradients_at: Callable[[Any], Tree], scale: Any, found: Tree, loss: Any) -> tuple[Any, Tree]:
    """The next step's scale, and the gradients. Where they overflow, they are taken again at half the scale.

    `fit` would drop the batch. A client starts afresh in each round, and might then never take a step.
    """

    def overflows(scale: Any, gradients: Tree) -> Any:
        finite = ops.all(ops.stack([ops.all(ops.isfinite(array)) for array in gradients.values()]))
        return ops.all(ops.stack([ops.logical_not(finite), ops.isfinite(loss), scale > _SMALLEST_SCALE]))

    scale, found = ops.while_loop(overflows, lambda old, _: (old / 2, gradients_at(old / 2)), (scale, found))
    gradients = each(lambda array: array / ops.cast(scale, array.dtype), found)
    return ops.minimum(scale * _SCALE_GROWTH, _LARGEST_SCALE), gradients


def _left(names: Tree, new: Nest, old: Nest) -> Nest:
    """`new`, with the old value of whatever has one of these names: `fit` skips a variable with no gradient."""
    nested = {
        key: _left(names, new[key], old[key]) for key in new if isinstance(new[key], dict) and key in old
    }
    return new | nested | {key: old[key] for key in new if key in names and key in old}


def _widened(net: KerasNet, nest: Nest) -> Nest:
    """An optimizer works in one type, which TensorFlow needs and half-precision weights gain by."""

    def widen(leaf: Any) -> Any:
        is_float = ops.is_tensor(leaf) and keras.backend.is_float_dtype(leaf.dtype)
        return ops.cast(leaf, net.float_type) if is_float else leaf

    return nest if net.is_float32 else map_leaves(widen, nest)
