"""The steps of a stack of clients: each weight that moves has a first axis of clients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fedloom.data.examples import Array
from fedloom.engines.engine import Batches, Feed, Job, Scores
from fedloom.engines.torch.dense import as_gradients
from fedloom.engines.torch.descent import InPlace, completed
from fedloom.engines.torch.losses import Kept, joined
from fedloom.engines.torch.net import TorchNet
from fedloom.engines.torch.network import Instance
from fedloom.engines.torch.replica import Replica
from fedloom.engines.torch.shortcuts import Product
from fedloom.engines.torch.step import forward, gradients, local_data
from fedloom.engines.torch.tensors import Stacked, viewed
from fedloom.errors import ModelError
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree, each, leaves, map_leaves

R = TypeVar("R")


class Stride(NamedTuple):
    """One step of several clients. A batch that is shorter than `length` is padded."""

    clients: Array
    steps: Array
    """Which step it is for each, counted through all the clients' steps, end to end."""
    length: int


def strides(jobs: Sequence[Job], *, pads: bool = False) -> Iterator[Stride]:
    """Each client's steps in its own order. Unless it `pads`, a short batch waits until no longer one is left."""
    own = [np.concatenate([batches.lengths for batches in job.batches]) for job in jobs]
    counts, lengths = np.array([len(each) for each in own]), np.concatenate(own)
    ends = counts.cumsum()
    steps, length = ends - counts, 0
    while (waiting := np.flatnonzero(steps < ends)).size:
        due = lengths[steps[waiting]]
        length = int((0 if pads else due[due <= length].max(initial=0)) or due.max())
        clients = waiting if pads else waiting[due == length]
        yield Stride(clients, steps[clients], length)
        steps[clients] += 1


def stacked_forward(
    on: Instance, replica: Replica, clients: Sequence[int], weights: Tree, rows: Feed, data: Nest
) -> tuple[Any, Kept, Tree]:
    """`forward` for each of `clients`, and the buffers after it."""

    def of_one(own: Tree, columns: Tree, own_data: Nest) -> tuple[Any, Kept, Tree]:
        replica.load(own)
        batch = _with_columns(rows, columns.values())
        on.draws.choose(clients, batch.inputs[0])
        value, kept = forward(on, batch, own_data)
        return value, kept, {name: replica[name].detach() for name in on.buffers}

    columns = {str(at): Stacked(column) for at, column in enumerate(rows.columns())}
    return _for_each(of_one, each(Stacked, weights), columns, data)


def _for_each(function: Callable[..., R], *nests: Nest) -> R:
    """vmap over the `Stacked` leaves. It is given those alone, since it is slow to take a nest apart."""

    def of_one(*own: Any) -> R:
        rest = iter(own)
        filled = partial(map_leaves, lambda leaf: next(rest) if isinstance(leaf, Stacked) else leaf)
        return function(*map(filled, nests))

    stacked = [leaf.values for nest in nests for leaf in leaves(nest) if isinstance(leaf, Stacked)]
    result: R = torch.vmap(of_one)(*stacked)
    return result


def train_stacked(
    on: Instance, replica: Replica, optimizer: Optimizer, start: Tree, jobs: Sequence[Job]
) -> tuple[Tree, list[list[Scores]]]:
    """The stacked weights at the end, and the scores of each job's `Batches` in turn.

    `start` has the first job's weights. Everything goes to the device before the first step, and the scores come
    back after the last.
    """
    net, blocks = on.net, [batches for job in jobs for batches in job.batches]
    rows, order = _end_to_end(blocks)
    lengths = np.concatenate([block.lengths for block in blocks])
    starts, schedule = lengths.cumsum() - lengths, list(strides(jobs, pads=replica.dense is not None))
    # Padding repeats a batch's last row.
    places = [
        (starts[steps, None] + np.minimum(np.arange(length), lengths[steps, None] - 1)).ravel()
        for _, steps, length in schedule
    ]
    all_picks = _on_device(net, [order[each] for each in places])
    all_clients = _on_device(net, [stride.clients for stride in schedule])
    masks = [(np.arange(length) < lengths[steps, None]).ravel() for _, steps, length in schedule]
    all_counted = net.tensor(np.concatenate(masks)).split(list(map(len, masks)))

    replica.load(start)
    rows, stack, steps = rows.map(net.tensor), _Stack(on, replica, optimizer, start, jobs), []
    for stride, picks, clients, counted in zip(schedule, all_picks, all_clients, all_counted, strict=True):
        batch = rows.map(partial(torch.index_select, dim=0, index=picks))
        chosen = _Chosen(stride.clients.tolist(), clients, lengths[stride.steps].tolist(), counted)
        steps.append(stack.step(chosen, batch))
    # An idle replica must not keep the stack's memory.
    replica.load(start)

    heads = joined(steps, torch.cat, lambda outputs: torch.cat([each.flatten(0, 1) for each in outputs]))
    step_ends = np.cumsum([len(block.lengths) for block in blocks])
    row_ends = np.cumsum([len(block.order) for block in blocks])
    by_step = np.split(np.argsort(np.concatenate([stride.steps for stride in schedule])), step_ends[:-1])
    by_row = np.split(np.unique(np.concatenate(places), return_index=True)[1], row_ends[:-1])
    scores = []
    for block, at, own in zip(blocks, by_step, by_row, strict=True):
        kept = [[losses[at], *(output[own] for output in outputs)] for losses, *outputs in heads]
        scores.append(net.losses.training_scores(block, kept))
    return stack.weights, scores


def summed_change(start: Tree, ends: Tree, weights: Sequence[float]) -> tuple[Tree, list[bool]]:
    """The sum of each finite change times its weight, and which are finite. It writes over `ends`."""
    changes = {}
    for name, end in ends.items():
        # Counters and flags go through float64, in which they are exact and cannot wrap.
        wide = torch.promote_types(end.dtype, torch.float32 if end.is_floating_point() else torch.float64)
        changes[name] = end.to(wide).sub_(start[name].to(wide)).reshape(len(weights), -1)
    scales = viewed(-np.array(weights, np.float64), next(iter(ends.values())).device)

    def summed() -> list[Any]:
        return [x[0] * -weights[0] if len(x) == 1 else scales.to(x.dtype) @ x for x in changes.values()]

    sums, finite = summed(), [True] * len(weights)
    # A finite sum has only finite terms, and takes less to find. A product may skip a term whose weight is 0.
    if not (all(weights) and torch.stack([total.sum() for total in sums]).isfinite().all().tolist()):
        counts = torch.stack([change.isfinite().all(1) for change in changes.values()]).all(0)
        for change in changes.values():
            change.masked_fill_(~counts[:, None], 0)
        sums, finite = summed(), counts.tolist()
    return {name: total.view(start[name].shape) for name, total in zip(changes, sums, strict=True)}, finite


class _Chosen(NamedTuple):
    """Some clients of a stack, and the lengths of their batches."""

    clients: list[int]
    index: Any
    """`clients` on the device."""
    lengths: list[int]
    counted: Any
    """On the device: which of their rows are not padding."""


class _Stack:
    """The clients' weights, optimizer states and extras, and the data of their objective."""

    def __init__(
        self, on: Instance, replica: Replica, optimizer: Optimizer, start: Tree, jobs: Sequence[Job]
    ) -> None:
        net, place = on.net, on.net.hardware.place
        self._on, self._replica, self._optimizer, self._count = on, replica, optimizer, len(jobs)
        self._given = {"extras": net.extras(jobs), "data": local_data(on, jobs, start)}
        self._generators, self._lengths, self.weights = on.generators, set[int](), {}
        for name in on.moving:
            arrays, first = [job.weights[name] for job in jobs], start[name]
            if all(array is arrays[0] for array in arrays):
                self.weights[name] = _unshared(first.expand(len(jobs), *first.shape))
            else:
                self.weights[name] = viewed(np.stack(arrays), place)
        has_one_rate = not isinstance(self._given["extras"]["learning_rate"], Stacked)
        self._in_place = InPlace.of(optimizer) if has_one_rate else None
        values = {name: self.weights[name] for name in net.parameters}
        if self._in_place:
            self._state = self._in_place.init(values)
        else:
            state = torch.vmap(optimizer.init)(values)
            self._state = map_leaves(lambda leaf: _unshared(leaf.to(place)), state)

    def step(self, chosen: _Chosen, batch: Feed) -> Kept:
        """One step for some of the clients, whose batches are end to end."""
        on, given, count = self._on, self._given, len(chosen.clients)
        held = {"weights": self.weights, "state": self._state}
        is_first_part = chosen.clients[-1] == count - 1
        part = slice(count) if is_first_part else chosen.index
        if count < self._count:
            given = map_leaves(lambda x: Stacked(x.values[part]) if isinstance(x, Stacked) else x, given)
        # A step in place for the first clients of the stack needs no copies.
        if has_views := self._in_place and not on.buffers and is_first_part:
            own = held if count == self._count else map_leaves(itemgetter(part), held)
        else:
            own = map_leaves(lambda leaf: leaf.index_select(0, chosen.index), held)
        values, state = {name: own["weights"][name] for name in on.net.parameters}, own["state"]
        buffers, products = Tree(), list[Product]()
        if dense := self._replica.dense:
            on.draws.choose(chosen.clients, None, chosen.lengths)
            found, products, kept = dense.step(on, values, batch, chosen.counted.view(count, -1))
        else:
            batch = batch.map(lambda column: torch.unflatten(column, 0, (count, -1)))
            found, buffers, kept = self._mapped(chosen, own["weights"], batch, given["data"])
        if self._in_place:
            extras = map_leaves(lambda x: x.values if isinstance(x, Stacked) else x, given["extras"])
            self._in_place.step(found, state, values, extras, products)
        elif on.objective and len(found) < len(values):
            raise ModelError("a stack's optimizer cannot skip the parameters that have no gradient.")
        else:
            found = completed(found | as_gradients(products), values)
            stacked = (map_leaves(Stacked, nest) for nest in (found, state, values))
            values, state = _for_each(self._optimizer.step, *stacked, given["extras"])
        if not has_views:
            _put(held, chosen.index, {"weights": values | buffers, "state": state})
        return kept

    def _mapped(self, chosen: _Chosen, weights: Tree, batch: Feed, data: Nest) -> tuple[Tree, Tree, Kept]:
        """The gradients, the buffers and what the step reports, under vmap."""
        on = self._on
        watched = {name: weights[name].data.requires_grad_() for name in on.net.parameters}
        # vmap refuses to branch on values, so an objective that draws nothing for one length of batch never will.
        on.generators = None if chosen.lengths[0] in self._lengths else self._generators
        self._lengths.add(chosen.lengths[0])
        losses, kept, buffers = stacked_forward(
            on, self._replica, chosen.clients, weights | watched, batch, data
        )
        if on.generators and on.generators.were_used():
            raise ModelError("the clients of a stack would share the objective's draws.")
        return gradients(on, losses.sum(), watched), buffers, kept


def _unshared(tensor: Any) -> Any:
    return tensor.clone(memory_format=torch.contiguous_format)


def _put(whole: Nest, index: Any, part: Mapping[str, Any]) -> None:
    for key, value in part.items():
        if isinstance(value, Mapping):
            _put(whole[key], index, value)
        else:
            whole[key].index_copy_(0, index, value)


def _with_columns(rows: Feed, columns: Iterable[Any]) -> Feed:
    """A feed of the same form as `rows`, from columns in the order of `Feed.columns`."""
    rest = iter(columns)
    inputs, targets = (tuple(next(rest) for _ in part) for part in (rows.inputs, rows.targets))
    weights, real = (None if part is None else next(rest) for part in (rows.weights, rows.real))
    return Feed(inputs, targets, weights, real, dict(zip(rows.others, rest, strict=True)))


def _end_to_end(blocks: Sequence[Batches]) -> tuple[Feed, Array]:
    """All the blocks' rows, and their orders as places in those."""
    columns = map(np.concatenate, zip(*(block.rows.columns() for block in blocks), strict=True))
    starts = np.cumsum([0, *(len(block.rows.inputs[0]) for block in blocks[:-1])])
    order = np.concatenate([block.order + start for block, start in zip(blocks, starts, strict=True)])
    return _with_columns(blocks[0].rows, columns), order


def _on_device(net: TorchNet, indices: Sequence[Array]) -> Sequence[Any]:
    """In one transfer, since a transfer waits for the device."""
    parts: Sequence[Any] = net.tensor(np.concatenate(indices, dtype=np.int64)).split(list(map(len, indices)))
    return parts
