"""How a module may be trained, found by trying steps on copies of it."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fedloom.engines.engine import Feed
from fedloom.engines.torch.net import TorchNet
from fedloom.engines.torch.replica import Replica, Role
from fedloom.engines.torch.tensors import as_array, same
from fedloom.errors import ModelError
from fedloom.trees import Tree

# On the CPU, stacking saves Python's time, and pays only while the whole stack stays in the processor's cache.
_CACHE_BYTES = 9 * 2**20
# On a GPU, a client takes about this many times what its forward pass holds, with gradients and optimizer state.
_GPU_HEADROOM = 6


class Stacking(NamedTuple):
    """The bounds on a stack of clients."""

    whole_step: int
    """A step of the whole stack pays if it stands for at least this many clients' own steps."""
    part_step: int
    """Likewise for a step of some of its clients, whose weights are taken out and put back."""
    most: int
    most_bytes: int
    """Of their rows and weights."""


class Plan(NamedTuple):
    buffers: tuple[str, ...]
    """Those that training changes."""
    draws_globally: bool
    """Whether it draws from a generator that all threads share."""
    takes_one_row: bool
    channels_last: bool
    shortcuts: bool
    stacking: Stacking | None


class _Trial(NamedTuple):
    loss: Any
    buffers: Tree
    """Those that it changed."""
    draws_globally: bool
    held_bytes: int


def make_plan(net: TorchNet, weights: Tree, batch: Feed) -> Plan:
    """`batch` has at least two real rows, as tensors. The global generators are drawn from."""
    trial, on_cpu = _try(net, weights, batch), not net.hardware.accelerated
    takes_one_row = _works(lambda: _try(net, weights, batch.map(lambda column: column[:1])))
    has_kernels = any(weight.ndim == 4 for weight in weights.values())
    laid = {name: laid_out(weight) for name, weight in weights.items()} if on_cpu else weights
    channels_last = on_cpu and has_kernels and _works(lambda: _try(net, laid, batch))
    shortcuts = on_cpu and _works(
        lambda: _try(net, laid if channels_last else weights, batch, shortcuts=True)
    )
    if on_cpu:
        stacking = Stacking(4, 8, 0 if has_kernels else min(32, _CACHE_BYTES // trial.held_bytes), 2**26)
    else:
        room = net.hardware.free_bytes() // (_GPU_HEADROOM * trial.held_bytes)
        # A power of two, so that a little more or less free memory leaves the stacks, and their rounding, alone.
        stacking = Stacking(2, 3, min(512, (1 << room.bit_length()) // 2), 2**30)
    may_stack = stacking.most >= stacking.whole_step and not trial.draws_globally
    stacks = may_stack and _works(lambda: _try_stack(net, weights, batch, trial))
    return Plan(
        tuple(trial.buffers),
        trial.draws_globally,
        takes_one_row,
        channels_last,
        shortcuts,
        stacking if stacks else None,
    )


def laid_out(weight: Any) -> Any:
    """A kernel with its channels last, which the CPU's convolutions are faster on."""
    return weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def _try(net: TorchNet, weights: Tree, batch: Feed, *, shortcuts: bool = False) -> _Trial:
    replica = Replica(net.module, net.hardware, Role(training=True, own_dropout=True, shortcuts=shortcuts))
    before = net.hardware.global_draws()
    replica.load(weights | {name: weights[name].clone() for name in (*net.parameters, *net.buffers)})
    marks = {name: (replica[name], replica[name]._version) for name in net.buffers}
    held = [replica[name].nbytes for name in net.parameters]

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
    draws_globally = replica.masks.drawn > drawn or net.hardware.global_draws() != before

    def is_changed(name: str) -> bool:
        tensor, version = marks[name]
        return replica[name] is not tensor or tensor._version != version or not same(tensor, weights[name])

    changed = set(filter(is_changed, net.buffers))
    # A running mean may happen to stay as it was on one batch.
    owners = {name.rpartition(".")[0] for name in changed if name.endswith("num_batches_tracked")}
    moving = (name for name in net.buffers if name in changed or name.rpartition(".")[0] in owners)
    return _Trial(
        loss.detach(), {name: replica[name].data for name in moving}, draws_globally, max(1, sum(held))
    )


def _try_stack(net: TorchNet, weights: Tree, batch: Feed, alone: _Trial) -> None:
    """Raises unless two copies of the client, stacked, each do as it did alone."""
    replica = Replica(net.module, net.hardware, Role(training=True, own_dropout=True, stacked=True))
    replica.load(weights | {name: weights[name].clone() for name in net.buffers})
    replica.masks.seed([0, 0])
    stacked = {
        name: torch.stack([weights[name]] * 2).requires_grad_(name in net.parameters)
        for name in (*net.parameters, *alone.buffers)
    }
    with warnings.catch_warnings(), torch.enable_grad():
        # vmap warns where it has to loop over an operation, which is slower than not stacking.
        warnings.simplefilter("error")
        rows = batch.map(lambda column: torch.stack([column, column]))
        losses, _, buffers = net.stacked_objective(replica, [0, 1], stacked, rows, twice=False)
        losses.sum().backward()
    # By default, a GPU's convolutions round to ten bits.
    rtol, atol = (1e-2, 1e-3) if net.hardware.accelerated else (1e-4, 1e-6)
    for found, expected in [(losses, alone.loss), *((buffers[n], alone.buffers[n]) for n in buffers)]:
        if not np.allclose(as_array(found), as_array(expected), rtol, atol):
            raise ModelError("the model is not the same under vmap.")


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except Exception:
        return False
    return True
