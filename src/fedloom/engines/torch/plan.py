"""Which of the fast paths suit a known module, found by trying a step on copies of it; and who is stacked."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from fedloom.engines.engine import Batches, Feed, J, Job, row_specs
from fedloom.engines.padding import packed
from fedloom.engines.torch.dense import trains_only_linear
from fedloom.engines.torch.known import BATCH_NORMS
from fedloom.engines.torch.net import TorchNet, works
from fedloom.engines.torch.network import Instance
from fedloom.engines.torch.replica import Replica
from fedloom.engines.torch.stacked import stacked_forward, strides
from fedloom.engines.torch.step import forward
from fedloom.engines.torch.tensors import as_array
from fedloom.engines.torch.weights import memory_of
from fedloom.errors import ModelError
from fedloom.trees import Tree, leaves, map_leaves

# On the CPU, stacking saves Python's time, and pays only while the whole stack stays in the processor's cache.
_CACHE_BYTES = 9 * 2**20
# A stack is about this much work, as its steps times what each holds, so that long clients spread over the cores.
_WORK_BYTES = 2**28
# On the CPU, clients are sorted by their steps among so many neighbours.
_NEIGHBOURS = 64
_USUAL_ROWS = 32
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
    """Of their rows, their weights, and the outputs that wait for the metrics."""
    batch_rows: int
    """`most` allows for batches of this length."""
    row_bytes: int
    """What a step holds for each further row."""
    for_objective: float = 1.0
    """What `most` is multiplied by under an objective, whose steps have more Python to share."""
    most_steps: float = math.inf
    """About how many the clients of a padded stack take together. On a GPU, there are no cores to share."""

    @property
    def most_padded(self) -> int:
        """Such a stack makes no gradients of its weights, so on the CPU it pays beyond the cache."""
        return self.most if self.most_steps == math.inf else 4 * self.most

    def pays(self, jobs: Sequence[Job]) -> bool:
        if len(jobs) < self.whole_step:
            return False
        widths = np.array([len(stride.clients) for stride in strides(jobs)])
        return bool(widths.sum() >= np.where(widths == len(jobs), self.whole_step, self.part_step).sum())

    def by_length(self, jobs: Sequence[J]) -> Iterator[list[J]]:
        """Padded stacks, longest client first. So those that have steps left are always the first of a stack."""
        for _, of_width in groupby(sorted(jobs, key=lambda job: (-_width(job), -_steps(job))), _width):
            steps = np.array(list(map(_steps, alike := list(of_width))))
            count = math.ceil(max(len(alike) / self.most_padded, steps.sum() / self.most_steps))
            # An even number of stacks with equal work, so that the cores finish together.
            count += count % 2 if self.most_steps < math.inf else 0
            count = min(count, max(1, len(alike) // self.whole_step))
            shares = (steps.cumsum() - steps / 2) * count // steps.sum()
            for _, share in groupby(zip(shares.tolist(), alike, strict=True), itemgetter(0)):
                stack = [job for _, job in share]
                size = math.ceil(len(stack) / math.ceil(len(stack) / self.most_padded))
                yield from (stack[first : first + size] for first in range(0, len(stack), size))


class Sizes(NamedTuple):
    """What a client's step holds, and on a GPU the memory that was free."""

    weight_bytes: int
    row_bytes: int
    free_bytes: int | None

    def stacking(self, rows: int) -> Stacking | None:
        """For batches of about this length."""
        held = max(1, self.weight_bytes + rows * self.row_bytes)
        if self.free_bytes is None:
            most = min(32, _CACHE_BYTES // held)
            found = Stacking(4, 8, most, 2**26, rows, self.row_bytes, 1.5, _WORK_BYTES / held)
        else:
            room = self.free_bytes // (_GPU_HEADROOM * held)
            # A power of two, so that a little more or less free memory leaves the stacks, and their rounding, alone.
            found = Stacking(2, 3, min(512, (1 << room.bit_length()) // 2), 2**30, rows, self.row_bytes)
        return found if found.most >= found.whole_step else None


class Plan(NamedTuple):
    buffers: tuple[str, ...]
    """Those that training changes."""
    takes_one_row: bool
    channels_last: bool
    sizes: Sizes | None
    """None if clients cannot be stacked."""
    is_dense: bool
    """Whether a stack may be padded, and do without vmap, unless it has an objective."""

    def groups(
        self, jobs: Iterable[J], moving: Collection[str], kept_bytes: Callable[[Batches], int]
    ) -> Iterator[list[J]]:
        """The jobs alone, or in stacks of neighbours that are alike. Only padded stacks are out of order.

        `moving` names the weights that move, and `kept_bytes` gives the size of the outputs that metrics wait for.
        """
        # By these jobs alone, so that the stacks, and their rounding, do not depend on what was trained before.
        first = list(islice(jobs := iter(jobs), 1))
        rows = _longest(first[0]) if first and isinstance(first[0].batches, list) else _USUAL_ROWS
        jobs = chain(first, jobs)
        if (bounds := self.sizes and self.sizes.stacking(rows)) is None:
            yield from ([job] for job in jobs)
            return

        def size(job: Job) -> int:
            rows = sum(column.nbytes for batches in job.batches for column in batches.rows.columns())
            further = max(0, _longest(job) - bounds.batch_rows)
            held = further * bounds.row_bytes + sum(map(kept_bytes, job.batches))
            extras = sum(np.asarray(leaf).nbytes for leaf in leaves(job.extras)) if job.objective else 0
            return int(rows + held + extras + sum(job.weights[name].nbytes for name in moving))

        for (objective, _), alike in groupby(jobs, key=lambda job: (job.objective, _likeness(job, moving))):
            if self.is_dense and objective is None:
                for near in packed(alike, size, max(bounds.most_padded, _NEIGHBOURS), bounds.most_bytes):
                    yield from bounds.by_length(near) if len(near) > 1 else [near]
                continue
            most = int(bounds.most * bounds.for_objective) if objective else bounds.most
            for group in packed(alike, size, most, bounds.most_bytes):
                yield from [group] if bounds.pays(group) else ([job] for job in group)


class _Trial(NamedTuple):
    loss: Any
    buffers: Tree
    weight_bytes: int
    row_bytes: int


def make_plan(net: TorchNet, module: Any, weights: Tree, batch: Feed) -> Plan:
    """`module` is in training mode. `batch` has at least two real rows, as tensors."""
    trial, on_cpu = _try(net, module, weights, batch), not net.hardware.accelerated
    takes_one_row = works(lambda: _try(net, module, weights, batch.map(lambda column: column[:1])))
    has_kernels = any(weight.ndim == 4 for weight in weights.values())
    pair = _try(net, module, weights, batch.map(lambda column: column[:2]))
    sizes = Sizes(pair.weight_bytes, pair.row_bytes, None if on_cpu else net.hardware.free_bytes())
    may_stack = sizes.stacking(1) and not (on_cpu and has_kernels)
    stacks = may_stack and works(lambda: _try_stack(net, module, weights, batch, trial))
    dense = trains_only_linear(module) and net.losses.may_pad
    return Plan(tuple(trial.buffers), takes_one_row, on_cpu and has_kernels, sizes if stacks else None, dense)


def _steps(job: Job) -> int:
    return sum(len(batches.lengths) for batches in job.batches)


def _longest(job: Job) -> int:
    return max(int(batches.lengths.max()) for batches in job.batches)


def _width(job: Job) -> int:
    """Equal for clients whose longest batches are short, or within a factor of two, so that padding costs little."""
    return (max(_USUAL_ROWS, _longest(job)) - 1).bit_length()


def _running(module: Any) -> list[str]:
    """The statistics of the BatchNorm layers that train. No other known layer writes to a buffer."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, part in module.named_modules()
        if isinstance(part, BATCH_NORMS) and (part.training and part.track_running_stats)
        for name in ("running_mean", "running_var", "num_batches_tracked")
        if getattr(part, name) is not None
    ]


def _try(net: TorchNet, module: Any, weights: Tree, batch: Feed) -> _Trial:
    replica = Replica(net, module, "trial")
    buffers = {name: weights[name].clone() for name in _running(module)}
    replica.load(weights | buffers | {name: weights[name].data.requires_grad_() for name in net.parameters})
    held, of_rows = [weights[name].nbytes for name in net.parameters], list[int]()
    of_weights = memory_of(weights.values())

    def count(tensor: Any) -> Any:
        (held if memory_of([tensor]) <= of_weights else of_rows).append(tensor.nbytes)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss, _ = forward(Instance(net, replica.module, replica.draws), batch.map(torch.clone), {})
    return _Trial(loss.detach(), buffers, sum(held), sum(of_rows) // len(batch.inputs[0]))


def _try_stack(net: TorchNet, module: Any, weights: Tree, batch: Feed, alone: _Trial) -> None:
    """Raises unless two copies of the client, stacked, each do as it did alone."""
    replica = Replica(net, module, "stacked")
    replica.load(weights)
    replica.draws.seed([0, 0])
    on = Instance(net, replica.module, replica.draws, buffers=tuple(alone.buffers))
    stacked = {
        name: torch.stack([weights[name]] * 2).requires_grad_(name in net.parameters)
        for name in (*net.parameters, *alone.buffers)
    }
    with warnings.catch_warnings(), torch.enable_grad():
        # vmap warns where it has to loop over an operation, which is slower than not stacking.
        warnings.simplefilter("error")
        rows = batch.map(lambda column: torch.stack([column, column]))
        losses, _, buffers = stacked_forward(on, replica, [0, 1], stacked, rows, {})
        losses.sum().backward()
    # By default, a GPU's convolutions round to ten bits.
    rtol, atol = (1e-2, 1e-3) if net.hardware.accelerated else (1e-4, 1e-6)
    for found, expected in [(losses, alone.loss), *((buffers[n], alone.buffers[n]) for n in buffers)]:
        if not np.allclose(as_array(found), as_array(expected), rtol, atol):
            raise ModelError("the model is not the same under vmap.")


def _likeness(job: Job, moving: Collection[str]) -> object:
    """Equal for clients that can be stacked. Weights that do not move have to be the very same arrays."""
    if not isinstance(job.batches, list):
        return object()
    specs = {(row_specs(x.rows.columns()), x.rows.weights is None, *x.rows.others) for x in job.batches}
    if len(specs) != 1:
        return object()
    fixed = tuple(id(array) for name, array in job.weights.items() if name not in moving)
    return specs.pop(), fixed, map_leaves(np.shape, job.extras)
