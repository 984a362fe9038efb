"""How a module may be trained, found by trying steps on copies of it."""

import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fedloom.engines.engine import Feed
from fedloom.engines.global_seeds import seeded_globals
from fedloom.engines.torch.net import TorchNet
from fedloom.engines.torch.replica import Replica
from fedloom.engines.torch.steps import stacked_objective
from fedloom.errors import ModelError
from fedloom.trees import Tree

# Stacking saves Python's time, and pays only while the whole stack stays in the processor's cache.
_STACK_BYTES = 9 * 2**20
_FEWEST_STACKED, _MOST_STACKED = 4, 32


class Plan(NamedTuple):
    buffers: tuple[str, ...]
    """Those that training changes."""
    draws_globally: bool
    """Whether it draws from a generator that all threads share."""
    takes_one_row: bool
    channels_last: bool
    stack: int
    """How many clients can train as one, under vmap."""


class _Trial(NamedTuple):
    loss: Any
    changed: tuple[str, ...]
    draws_globally: bool
    drops_out: bool
    held_bytes: int


def make_plan(net: TorchNet, weights: Tree, batch: Feed) -> Plan:
    """`batch` has at least two real rows, as tensors."""
    with seeded_globals(0):
        trial = _try(net, weights, batch)
        takes_one_row = _works(lambda: _try(net, weights, batch.map(lambda column: column[:1])))
        has_images = any(weights[name].ndim == 4 for name in weights)
        channels_last = has_images and _works(lambda: _try(net, laid_out(weights), batch))
        stack = min(_MOST_STACKED, _STACK_BYTES // max(1, trial.held_bytes))
        is_pure = not (trial.changed or trial.draws_globally or trial.drops_out or has_images)
        stacks = (
            is_pure and stack >= _FEWEST_STACKED and _works(lambda: _try_stack(net, weights, batch, trial))
        )
    return Plan(trial.changed, trial.draws_globally, takes_one_row, channels_last, stack if stacks else 1)


def laid_out(weights: Tree) -> Tree:
    """Kernels with their channels last, which the processor's convolutions are faster on."""
    return {n: w.to(memory_format=torch.channels_last) if w.ndim == 4 else w for n, w in weights.items()}


def global_draws() -> Any:
    """A value that changes when anything is drawn from a global generator."""
    _, words, *rest = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(words).tobytes(), rest


def _try(net: TorchNet, weights: Tree, batch: Feed) -> _Trial:
    replica, before = Replica(net.module, training=True, own_dropout=True), global_draws()
    replica.load(weights | {name: weights[name].clone() for name in (*net.parameters, *net.buffers)})
    marks = {name: (replica[name], replica[name]._version) for name in net.buffers}
    parameters = [replica[name] for name in net.parameters]
    held = [each.nbytes for each in parameters]

    def count(tensor: Any) -> Any:
        held.append(tensor.nbytes)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss, _ = net.objective(net.call(replica.module, list(map(torch.clone, batch.inputs))), batch)
    if not loss.requires_grad:
        raise ModelError(
            "the loss does not depend on the model's parameters. Look for detach() or no_grad()."
        )
    drawn = replica.masks.drawn
    loss.backward()
    # Checkpointing replays dropout in the backward pass, and can rewind only torch's own generator.
    draws_globally = replica.masks.drawn > drawn or global_draws() != before

    def is_changed(name: str) -> bool:
        tensor, version = marks[name]
        return replica[name] is not tensor or tensor._version != version or not same(tensor, weights[name])

    changed = set(filter(is_changed, net.buffers))
    # A running mean may happen to stay as it was on one batch.
    owners = {name.rpartition(".")[0] for name in changed if name.endswith("num_batches_tracked")}
    buffers = tuple(name for name in net.buffers if name in changed or name.rpartition(".")[0] in owners)
    return _Trial(loss.detach(), buffers, draws_globally, drawn > 0, sum(held))


def same(tensor: Any, other: Any) -> bool:
    return tensor.shape == other.shape and np.array_equal(tensor.detach(), other, equal_nan=True)


def _try_stack(net: TorchNet, weights: Tree, batch: Feed, alone: _Trial) -> None:
    replica = Replica(net.module, training=True)
    replica.load(weights)
    parameters = {name: torch.stack([weights[name]] * 2).requires_grad_() for name in net.parameters}
    with warnings.catch_warnings(), torch.enable_grad():
        # vmap warns where it has to loop over an operation, which is slower than not stacking.
        warnings.simplefilter("error")
        losses, _ = stacked_objective(net, replica, parameters, batch.map(lambda c: torch.stack([c, c])))
        losses.sum().backward()
    if not torch.allclose(losses, alone.loss, rtol=1e-4, atol=1e-6):
        raise ModelError("the loss is not the same under vmap.")


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except Exception:
        return False
    return True
