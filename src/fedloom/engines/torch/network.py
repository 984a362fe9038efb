"""What an objective is given for a torch module."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fedloom.engines.calling import by_head, chosen
from fedloom.engines.engine import Feed, Labels
from fedloom.engines.objective import Network, Objective, Section
from fedloom.engines.torch.cut import Cut, Head, submodule
from fedloom.engines.torch.draws import Draws, GlobalGenerators
from fedloom.engines.torch.losses import Kept
from fedloom.engines.torch.net import TorchNet, on_row_twice
from fedloom.engines.torch.snapshot import Snapshot, is_dense, reachable
from fedloom.engines.torch.tensors import copied, laid_out, same, unwrapped, version
from fedloom.engines.torch.weights import all_tensors, memory_of, replace
from fedloom.errors import ModelError, quoted
from fedloom.trees import Tree, each


@dataclass
class Instance:
    """The user's module or a replica, as one client or one stack of clients runs it."""

    net: TorchNet
    module: Any
    draws: Draws
    takes_one_row: bool = True
    buffers: Collection[str] = ()
    """The weights, other than parameters, that a call may write to."""
    objective: Objective | None = None
    labels: tuple[Labels, ...] = ()
    generators: GlobalGenerators | None = None
    """For an objective on a replica, which may run beside others."""
    channels_last: bool = False
    """Whether an objective's calls lay out the kernels so. It never sees that, since `view` would fail."""
    heads: dict[bool, Head] = field(default_factory=dict)
    """The latest, by whether it was in training mode."""

    @property
    def is_replica(self) -> bool:
        return self.module is not self.net.module

    @property
    def moving(self) -> tuple[str, ...]:
        return (*self.net.parameters, *self.buffers)

    def drawing(self) -> AbstractContextManager[None]:
        """For the user's code, which may draw from the global generators."""
        return self.generators.held() if self.generators else nullcontext()


class _Seen:
    """Some values as they are now. It holds them, so that their ids pass to no others."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = list(values)
        self._state = [(id(x), torch.is_tensor(x) and (version(x), x.requires_grad)) for x in self._values]

    def matches(self, values: Iterable[Any]) -> bool:
        return _Seen(values)._state == self._state


class _Rest(NamedTuple):
    """The call that gives features runs to its end. This is what it did after them, for `net.head` to take up."""

    arguments: _Seen
    outputs: Any
    buffers: Tree


class TorchNetwork(Network):
    """The step's first call in training mode runs on the module's own buffers, and every other call on copies.

    Attributes:
        kept: What the step reports.
    """

    def __init__(self, on: Instance, rows: Feed, *, training: bool = True) -> None:
        # The objective may write to its batch, and the scores are of the rows as they came.
        self._on, self._rows, self._given = on, rows, rows.map(torch.clone)
        weights = on.net.parameters_of(on.module)
        super().__init__(on.net.model, on.labels, weights, self._given, training=training)
        self._is_scored |= not training
        self.kept: Kept = []
        self._inputs, self._targets = _Seen(self._given.inputs), _Seen(self._given.targets)
        self._scored: tuple[_Seen, Any] | None = None
        self._rests: dict[int, _Rest] = {}
        self._first_buffers: Tree | None = None
        self._first_masks: Callable[[], None] | None = None
        self._later_masks: Callable[[], None] | None = None
        self._attributes: Snapshot | None = None
        self._features_changed = self._is_over = False

    def close(self) -> None:
        self._put_attributes_back()
        self._is_over = True

    @contextmanager
    def intercept(self, layers: Iterable[str], function: Callable[[Any], Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            for part in dict.fromkeys(submodule(self._on.module, name) for name in layers):
                hooks.enter_context(part.register_forward_hook(lambda _, inputs, output: function(output)))
            yield

    def _call(
        self,
        section: Section,
        inputs: tuple[Any, ...],
        named: dict[str, Any],
        weights: Tree | None,
        training: bool,
    ) -> Any:
        on, (kind, name) = self._on, section
        if self._is_over and on.draws.for_masks:
            raise ModelError("dropout cannot be repeated in the backward pass. Leave out checkpoint().")
        with on.generators.released() if on.generators else nullcontext():
            if kind == "named":
                return self._invoke(submodule(on.module, name), inputs, named, weights, training)
            if kind == "head":
                return chosen(self._model, self._head(inputs[0], weights, training))
            inputs, by_name = on.net.arguments(inputs)
            if kind == "features":
                return self._cut(inputs, by_name | named, weights, training)
            return chosen(self._model, self._invoke(on.module, inputs, by_name | named, weights, training))

    def _score(self, outputs: Any) -> None:
        net, rows = self._on.net, self._rows
        if self._features_changed or not _intact(self._inputs, self._given.inputs, rows.inputs):
            outputs = self._call(("whole", ""), rows.inputs, {}, {}, True)
        found = net.by_head(outputs, len(rows.inputs[0]))
        value, self.kept = net.losses(found, rows)
        self._scored = _Seen(found), value

    def _loss(self, outputs: Any, labels: Any, weights: Any) -> Any:
        net, scored, found = self._on.net, self._scored, by_head(self._model, outputs)
        targets = [x if torch.is_tensor(x) else net.tensor(np.array(x)) for x in by_head(self._model, labels)]
        if scored and scored[0].matches(found) and _intact(self._targets, targets, self._rows.targets):
            # Once only, since the objective may write to it, or use up its graph.
            self._scored = None
            return scored[1].clone()
        return net.losses.of_others(found, targets, self._rows._replace(weights=weights))

    def _plain_loss(self, weights: Tree) -> Any:
        net, rows = self._on.net, self._rows
        outputs = self._call(("whole", ""), rows.inputs, {}, weights, True)
        return net.losses(net.by_head(outputs, len(rows.inputs[0])), rows)[0]

    def _cut(
        self, inputs: tuple[Any, ...], named: dict[str, Any], weights: Tree | None, training: bool
    ) -> Any:
        on = self._on
        cut = Cut(on.module, self._model.head)
        before = self._buffers() if training and weights is None else {}
        features, outputs = self._invoke(cut, inputs, named, weights, training)
        on.heads[training] = cut.head
        # The head's buffers wait until it is called.
        now = all_tensors(on.module) if before else {}
        moved = {n: now[n] for n in cut.head.weights if n in before and not same(now[n], before[n])}
        replace(on.module, {name: before[name] for name in moved}, aliases=not on.is_replica)
        # A gradient has to flow from the outputs through the very array that the objective has.
        outputs = outputs if features is cut.features or cut.head.obstacle else None
        self._rests[id(features)] = _Rest(_Seen(tree_leaves([features, weights, training])), outputs, moved)
        return features

    def _head(self, features: Any, weights: Tree | None, training: bool) -> Any:
        on = self._on
        if rest := self._rests.pop(id(features), None):
            is_same = rest.arguments.matches(tree_leaves([features, weights, training]))
            self._features_changed |= features is self._features and not is_same
            if is_same and rest.outputs is not None:
                if weights is None:
                    self._put_attributes_back()
                self._move_buffers(rest.buffers)
                return rest.outputs
        if training not in on.heads:
            with torch.no_grad():
                self._cut(*on.net.arguments([column[:2] for column in self._rows.inputs]), {}, training)
        if isinstance(features, np.ndarray):
            features = on.net.tensor(features)
        return self._invoke(on.heads[training], (features,), {}, weights, training)

    def _invoke(
        self, part: Any, inputs: tuple[Any, ...], named: dict[str, Any], weights: Tree | None, training: bool
    ) -> Any:
        """Call the module, a part of it, a `Cut` or a `Head`."""
        on, counts = self._on, weights is None and training
        self._put_attributes_back()
        if training:
            self._first_masks = self._first_masks or self._position()
        own = all_tensors(on.module) if on.channels_last or not counts else {}
        others = self._buffers()
        if counts and self._first_buffers is None:
            self._first_buffers, others = others, {}
        others |= {name: self._checked(name, value, own) for name, value in (weights or {}).items()}
        if on.channels_last:
            others |= {name: laid_out(x) for name, x in (own | others).items() if x.ndim == 4}
        with ExitStack() as undo:
            if not counts:
                undo.enter_context(self._without_trace(own, continues=isinstance(part, Head)))
            undo.callback(replace(on.module, others, aliases=not on.is_replica))
            if training != self._training:
                on.net.set_mode(on.module, training=training)
                undo.callback(on.net.set_mode, on.module, training=self._training)
            outputs = on.net.hardware.autocast(self._on_copies, part, inputs, named)
            if weights and not on.is_replica:
                used = {name: own[name] for name in part.weights} if isinstance(part, Head) else own
                _require_no_views(part if isinstance(part, torch.nn.Module) else on.module, used, weights)
            after = all_tensors(on.module) if counts and others else {}
        if not training:
            self._put_attributes_back()
        self._move_buffers({name: after[name] for name in on.buffers if name in others and name in after})
        return tree_map_only(torch.Tensor, torch.Tensor.contiguous, outputs) if on.channels_last else outputs

    def _on_copies(self, part: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """A module may write to its inputs, which the objective may use again."""

        def call(arguments: Any) -> Any:
            return part(*arguments[0], **arguments[1])

        arguments = inputs, named
        if not self._on.takes_one_row:
            rows = {x.shape[0] for x in tree_leaves(arguments) if torch.is_tensor(x) and x.ndim}
            if rows == {1}:
                return on_row_twice(self._on.module, call, arguments)
        return part(*map(_copy, inputs), **each(_copy, named))

    def _checked(self, name: str, value: Any, own: Tree) -> Any:
        if name not in own:
            raise ModelError(f"weights= has {quoted(name)}, but the model's weights are {list(own)}.")
        like: Any = own[name]
        on = self._on
        value = value if torch.is_tensor(value) else copied(value, like.device)
        # A cache may have grown since the start.
        if value.shape not in (like.shape, on.net.initial_weights.get(name, like).shape):
            raise ModelError(
                f"weights= has the shape {tuple(value.shape)} for {quoted(name)}, not {tuple(like.shape)}."
            )
        may_be_written = name in on.buffers or (not on.is_replica and name in on.net.parameters)
        return value.to(like.dtype, copy=may_be_written)

    def _buffers(self) -> Tree:
        found = all_tensors(self._on.module) if self._on.buffers else {}
        return {name: found[name].clone() for name in self._on.buffers if name in found}

    def _move_buffers(self, buffers: Tree) -> None:
        """Those that no call has moved yet. They are replaced, since a backward pass may need the old values."""
        own, first = all_tensors(self._on.module) if buffers else {}, self._first_buffers or {}
        moved = {
            name: new
            for name, new in buffers.items()
            if name in first and same(own[name], first[name]) and (new._version or not same(new, own[name]))
        }
        replace(self._on.module, moved, aliases=not self._on.is_replica)

    @contextmanager
    def _without_trace(self, own: Tree, *, continues: bool) -> Iterator[None]:
        """A head `continues` with the masks that follow those of its features."""
        with ExitStack() as undo:
            undo.callback(self._position())
            if not self._on.is_replica:
                undo.callback(random.setstate, random.getstate())
                undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
                # After a call in training mode they stay until the next, since the loss may read them.
                self._attributes = Snapshot([self._on.module], skipped=own.values())
            if rewind := (continues and self._later_masks) or self._first_masks:
                rewind()
            yield
            self._later_masks = self._position() if not continues else self._later_masks

    def _position(self) -> Callable[[], None]:
        return self._on.draws.position() if self._on.is_replica else self._on.net.hardware.position()

    def _put_attributes_back(self) -> None:
        if self._attributes:
            self._attributes.restore()
            self._attributes = None


def _copy(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value


def _intact(seen: _Seen, columns: Sequence[Any], originals: Sequence[Any]) -> bool:
    """Compared too where they may have been written to through NumPy, which leaves no other trace."""
    pairs = zip(columns, originals, strict=True)
    return seen.matches(columns) and all(same(x, y) for x, y in pairs if x.is_cpu and unwrapped(x) is x)


def _require_no_views(part: Any, own: Tree, weights: Tree) -> None:
    replaced = {name: x for name, x in own.items() if weights.get(name, x) is not x and x.numel()}
    held = memory_of(filter(is_dense, reachable([part])))
    if viewed := [name for name, tensor in replaced.items() if memory_of([tensor]) <= held]:
        raise ModelError(
            f"weights= cannot replace {quoted(viewed[0])}, since the model keeps a view of it. Take the view in "
            "forward instead."
        )
