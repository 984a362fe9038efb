"""The loops over steps: for one client, and for a stack of clients that step together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fedloom.engines.engine import Batches, Feed, Job
from fedloom.engines.torch.net import Kept, TorchNet
from fedloom.engines.torch.replica import Replica
from fedloom.engines.torch.tensors import as_array, with_tensors
from fedloom.errors import ModelError
from fedloom.optim import SGD, Optimizer
from fedloom.trees import Nest, Tree, each


class Descent:
    """Moves parameters in place. One that the loss does not reach has a gradient of zero."""

    def __init__(self, optimizer: Optimizer, parameters: Tree, extras: Nest) -> None:
        self._optimizer, self._extras = optimizer, with_tensors(extras)
        self._parameters = list(parameters.values())
        self._values = {name: parameter.data for name, parameter in parameters.items()}
        self._state = None if _is_plain(optimizer) else optimizer.init(each(torch.clone, self._values))

    def step(self, loss: Any) -> None:
        gradients = self._gradients(loss)
        values = list(self._values.values())
        if self._state is None:
            torch._foreach_add_(values, gradients, alpha=-float(self._extras["learning_rate"]))
            return
        named = dict(zip(self._values, gradients, strict=True))
        moved, self._state = self._optimizer.step(named, self._state, self._values, self._extras)
        torch._foreach_copy_(values, [moved[name] for name in self._values])

    def _gradients(self, loss: Any) -> list[Any]:
        try:
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        except RuntimeError as error:
            if "use_reentrant" not in str(error):
                raise
            raise ModelError("the model's checkpoint(...) needs use_reentrant=False.") from error
        return [each.to_dense() if each.is_sparse else each for each in gradients]


def run_steps(net: TorchNet, module: Any, descent: Descent, batches: Batches, one_row: bool) -> list[Any]:
    """Each head's `Kept`, as arrays over the steps. `one_row` says that the module can take a single row."""
    steps = []
    for picks in np.split(batches.order, batches.lengths.cumsum()[:-1]):
        batch = batches.rows.map(lambda column: net.tensor(column[picks]))  # noqa: B023
        call = net.call if one_row or len(picks) > 1 else net.call_twice
        loss, kept = net.objective(call(module, batch.inputs), batch)
        descent.step(loss)
        steps.append(kept)
    return _joined(steps, 0)


def run_stacked(net: TorchNet, replica: Replica, optimizer: Optimizer, jobs: Sequence[Job]) -> list[Tree]:
    """Train clients whose batches have the same lengths, with each parameter stacked along a first axis."""
    batches = [next(iter(job.batches)) for job in jobs]
    parameters = {
        name: torch.from_numpy(np.stack([job.weights[name] for job in jobs])).requires_grad_()
        for name in net.parameters
    }
    columns = iter(map(np.concatenate, zip(*(each.rows.columns() for each in batches), strict=True)))
    rows = batches[0].rows.map(lambda _: net.tensor(next(columns)))
    starts = np.cumsum([0, *(len(each.rows.inputs[0]) for each in batches[:-1])])
    order = np.stack([each.order for each in batches]) + starts[:, None]
    descent, steps = Descent(optimizer, parameters, jobs[0].extras), []
    for picks in torch.from_numpy(order.astype(np.int64)).split(batches[0].lengths.tolist(), 1):
        losses, kept = stacked_objective(net, replica, parameters, rows.map(partial(_picked, picks)))
        descent.step(losses.sum())
        steps.append(kept)
    heads, ends = _joined(steps, 1), {name: as_array(value) for name, value in parameters.items()}
    for index, (job, own) in enumerate(zip(jobs, batches, strict=True)):
        job.record(own, net.training_scores(own, [[each[index] for each in head] for head in heads]))
    return [{name: value[index] for name, value in ends.items()} for index in range(len(jobs))]


def stacked_objective(net: TorchNet, replica: Replica, parameters: Tree, rows: Feed) -> tuple[Any, Kept]:
    def objective(own: Tree, columns: list[Any]) -> tuple[Any, Kept]:
        def module(*inputs: Any, **named: Any) -> Any:
            return torch.func.functional_call(replica.module, own, inputs, named)

        rest = iter(columns)
        batch = rows.map(lambda _: next(rest))
        return net.objective(net.call(module, batch.inputs), batch)

    result: tuple[Any, Kept] = torch.vmap(objective)(parameters, rows.columns())
    return result


def _is_plain(optimizer: Optimizer) -> bool:
    """Whether a step is `w -= rate * g`, which needs no new arrays."""
    return type(optimizer) is SGD and optimizer == SGD(optimizer.learning_rate)


def _picked(picks: Any, column: Any) -> Any:
    return column.index_select(0, picks.reshape(-1)).unflatten(0, picks.shape)


def _joined(steps: Sequence[Kept], axis: int) -> list[Any]:
    heads = []
    for head in zip(*steps, strict=True):
        losses, *outputs = zip(*head, strict=True)
        parts = torch.stack(losses, axis), *(torch.cat(each, axis) for each in outputs)
        heads.append([as_array(part.float()) for part in parts])
    return heads
