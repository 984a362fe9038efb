"""The plain path: the user's own module, one client at a time, and put back as it was after each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_map_only

from fedloom import seeds
from fedloom.engines.cache import BoundedCache, Placer, Same
from fedloom.engines.device import Device
from fedloom.engines.engine import (
    Batches,
    Change,
    ClippedSum,
    Engine,
    Feed,
    J,
    Job,
    Labels,
    RowSpec,
    Scores,
    Sum,
    refusal_of_buffer,
    row_specs,
)
from fedloom.engines.feed import naming
from fedloom.engines.model import Model
from fedloom.engines.objective import called
from fedloom.engines.torch.clipping import mapped, one_by_one
from fedloom.engines.torch.cut import Cut
from fedloom.engines.torch.draws import Draws
from fedloom.engines.torch.hugging_face import is_causal
from fedloom.engines.torch.net import TorchNet, works
from fedloom.engines.torch.network import Instance, TorchNetwork
from fedloom.engines.torch.shortcuts import Products
from fedloom.engines.torch.snapshot import Snapshot
from fedloom.engines.torch.step import Steps, as_local, forward, gradients, local_data, where
from fedloom.engines.torch.tensors import as_array, same, viewed
from fedloom.engines.torch.weights import all_tensors, duplicate
from fedloom.errors import ModelError, quoted
from fedloom.optim import Optimizer
from fedloom.trees import Nest, Tree, each


class _Trial(NamedTuple):
    """What a module was seen to do in training, on the first batch."""

    writes: tuple[str, ...]
    """The buffers and frozen weights that it changes."""
    takes_one_row: bool


class PlainEngine(Engine):
    """Nothing is copied, so hooks, aliases and a loss that reads the module all act as in the user's own loop."""

    compiles = side_by_side = False
    keeps_float64 = True

    def __init__(
        self, model: Model, module: Any, inputs: Sequence[RowSpec] | None, seed: int, device: Device | None
    ) -> None:
        self._net = net = TorchNet(model, module, inputs, seed, device)
        self.model, self.parameters, self.device = model, net.parameters, net.hardware.device
        self.initial_weights, self._hardware, self._inputs = net.initial_weights, net.hardware, inputs
        self.labels = tuple(map(self._guarded, net.losses.labels(module)))
        self._cache, self._may_map = BoundedCache(), True
        self._place = Placer(net.placed)
        self.predicts_next = is_causal(module)

    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        def run() -> tuple[tuple[int, ...], ...]:
            self._inputs = self._inputs or inputs
            with self._inferring(self.initial_weights, 0) as module:
                self._net.choose_casts(module, inputs)
                outputs = self._net.call_on_filler(module, inputs)
            return tuple(tuple(output.shape[1:]) for output in outputs)

        return self._cache.get(inputs, run) if self.model.heads else ()

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        return super().train(jobs, optimizer, 1)

    def train_summed(
        self, jobs: Iterable[J], optimizer: Optimizer, workers: int, total: Sum
    ) -> Iterator[tuple[J, bool]]:
        """A sum can take in a buffer that only some clients change."""
        for job in jobs:
            change = self.change(job, self._train(*self._tried(job), optimizer))
            if finite := change.is_finite():
                sums = total.change.buffers if total.change else change.buffers
                sums |= {name: np.zeros_like(x) for name, x in change.buffers.items() if name not in sums}
                total.add(change, job.weight)
            yield job, finite

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        job, trial = self._tried(job)
        end = self._train(job, trial, optimizer)
        # Every client has to send the same names, and noise must not be added to a constant.
        if late := [name for name in end if name not in self.parameters and name not in trial.writes]:
            raise ModelError(
                f"{where(job)}: the buffer {quoted(late[0])} changed, though it did not on the first batch, and "
                "this algorithm has to know beforehand. Write to it in every training call, if only by add_(0)."
            )
        return end

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        self.output_shapes(row_specs(rows.inputs))
        try:
            return self._scores(weights, rows, seed, twice=False)
        except ModelError:
            if len(rows.inputs[0]) > 1:
                raise
            return self._scores(weights, rows, seed, twice=True)

    def apply(self, function: Callable[..., Any], weights: Tree, rows: Feed, seed: int) -> Any:
        self.output_shapes(row_specs(rows.inputs))
        job = Job("", weights, {}, seed, [], lambda *_: None, objective=function)
        with self._holding(weights, seed, training=False), torch.enable_grad():
            on = self._instance(job, _Trial((), takes_one_row=False))
            net = TorchNetwork(on, self._net.tensors(rows), training=False)
            found = called(function, net, as_local(on, local_data(on, [job], self._place(weights))))
            return tree_map_only(torch.Tensor, _own_array, found)

    @contextmanager
    def clipping(self, job: Job, rows: Feed) -> Iterator[ClippedSum]:
        trial = self._tried(replace(job, batches=[Batches.of(rows.map(lambda column: column[:2]))]))[1]
        for name in trial.writes:
            raise refusal_of_buffer(name)
        with self._holding(job.weights, job.seed, training=True) as module:
            for name, part in module.named_modules():
                if isinstance(part, _BatchNorm) and (part.training or part.running_mean is None):
                    raise refusal_of_buffer(name)
            on, start = self._instance(job, trial), self._place(job.weights)
            data, own = local_data(on, [job], start), self._net.parameters_of(module)

            def clipped_sum(
                parameters: Tree, rows: Feed, norm: float, seed: int
            ) -> tuple[Tree, list[Scores]]:
                for name, array in parameters.items():
                    own[name].data.copy_(viewed(array, self._hardware.place))
                on.draws.seed([seed])
                for generator in self._hardware.global_generators():
                    generator.manual_seed(seed)
                return self._clipped(on, data, rows, norm)

            yield clipped_sum
            for name in self._read(start, ()).keys() - own.keys():
                raise refusal_of_buffer(name)

    def _clipped(self, on: Instance, data: Nest, rows: Feed, norm: float) -> tuple[Tree, list[Scores]]:
        if on.objective is None and on.takes_one_row and self._may_map:
            before = Snapshot(self._net.roots, skipped=all_tensors(on.module).values())
            try:
                return mapped(on, rows, norm)
            except (ModelError, RuntimeError):
                self._may_map = False  # Row by row, a true error shows again.
            finally:
                before.restore()
        return one_by_one(on, data, rows, norm)

    def head_weights(self) -> tuple[str, ...]:
        def find() -> tuple[str, ...]:
            if self._inputs is None:
                raise ModelError("The model's head is found by calling it, so the simulation needs clients.")
            self.output_shapes(tuple(self._inputs))
            with self._holding(self.initial_weights, 0, training=False) as module:
                cut = Cut(module, self.model.head)
                self._net.call_on_filler(lambda *inputs, **named: cut(*inputs, **named)[1], self._inputs)
            return cut.head.weights

        return self._cache.get("head", find)

    def export(self, weights: Tree) -> Any:
        with self._hardware.in_use(), self._net.holding(self._place(weights), 0, runs=False):
            _derive_weights(self._net.module)
            twin = duplicate(self._net.module, self._net.home)
        # Moving it nowhere has recurrent layers gather their weights, as cuDNN wants them.
        twin.to(self._net.home)
        return twin

    def _scores(self, weights: Tree, rows: Feed, seed: int, *, twice: bool) -> list[Scores]:
        with self._inferring(weights, seed) as module:
            # Copies, since a module may write to its inputs, and may return a view of a weight.
            given = self._net.tensors(rows.map(np.copy))
            outputs = [output.clone() for output in self._net.call(module, given.inputs, twice=twice)]
            return self._net.losses.scores(outputs, given)

    def _guarded(self, labels: Labels) -> Labels:
        """A loss that is tried on made-up rows must not remember them."""
        if (call := labels.call) is None:
            return labels

        def guarded(*arguments: Any) -> float:
            with self._net.holding({}, 0, runs=False):
                return call(*arguments)

        return labels._replace(call=guarded)

    @contextmanager
    def _holding(self, weights: Tree, seed: int, *, training: bool) -> Iterator[Any]:
        net = self._net
        with net.hardware.in_use(), net.holding(self._place(weights), seed), torch.set_grad_enabled(training):
            net.set_mode(net.module, training=training)
            yield net.module

    def _inferring(self, weights: Tree, seed: int) -> AbstractContextManager[Any]:
        return self._holding(weights, seed, training=False)

    def _instance(self, job: Job, trial: _Trial) -> Instance:
        net, draws = self._net, Draws(self._hardware, [job.seed])
        buffers = {name for name, _ in net.module.named_buffers()}
        moving = [name for name in self.initial_weights if name in buffers or name in trial.writes]
        return Instance(net, net.module, draws, trial.takes_one_row, moving, job.objective, self.labels)

    def _train(self, job: Job, trial: _Trial, optimizer: Optimizer) -> Tree:
        steps, paused, end = None, None, Tree()
        # Batches that are still to be made run the user's code, which must find the module as the user left it.
        ready = isinstance(job.batches, list)
        numbered = enumerate(job.batches)
        for blocks in [numbered] if ready else ([block] for block in numbered):
            with naming(where(job)), self._holding(job.weights, job.seed, training=True) as module:
                start, parameters = self._place(job.weights), self._net.parameters_of(module)
                on = self._instance(job, trial)
                steps = steps or Steps(on, job, optimizer, start, parameters, Products())
                if paused:
                    paused.restore()
                for number, batches in blocks:
                    with self._hardware.seeded(seeds.integer(job.seed, "torch", number)):
                        steps.train(batches)
                paused = None if ready else Snapshot(self._net.roots)
                end = self._read(start, trial.writes)
        return end

    def _read(self, start: Tree, always: Sequence[str]) -> Tree:
        """The parameters, and the other weights that changed or are named in `always`."""
        module, end = self._net.module, {}
        # A `train()` of the module's own may move weights, as LoRA's does, and is undone.
        if not self._net.was_training:
            module.eval()
        found = all_tensors(module)
        if made := [name for name, _ in module.named_parameters() if name not in start]:
            raise ModelError(
                f"the model made the parameter {quoted(made[0])} as it ran, too late for it to be trained. "
                "Make it in __init__, or call the model once on a batch."
            )
        for name, first in start.items():
            now = found.get(name)
            if now is None or _form(now) != _form(first):
                _require_cache(module, name)
                now = first
            if name in self.parameters or name in always or not same(now, first):
                end[name] = as_array(now.data.to(first.dtype, copy=True))
        return end

    def _tried(self, job: J) -> tuple[J, _Trial]:
        """Each objective is tried on the first batch that it meets. The job has that batch put back."""

        def make() -> _Trial:
            nonlocal job
            job, batch = first_batch(job)
            with naming(where(job)):
                writes = self._try(job, batch)
                if endless := [n for n in writes if not np.isfinite(self.initial_weights[n]).all()]:
                    raise ModelError(
                        f"the buffer {quoted(endless[0])} starts at infinity or NaN, so its changes cannot be "
                        "averaged. Give it a finite start, or call the model once on a batch."
                    )
            return _Trial(writes, works(lambda: self._try(job, batch.map(lambda column: column[:1]))))

        trial = self._cache.get(Same(job.objective), make)
        return job, trial

    def _try(self, job: Job, batch: Feed) -> tuple[str, ...]:
        """The buffers and frozen weights that two steps write to."""
        net, job = self._net, replace(job, weights=self.initial_weights)
        with self._holding(job.weights, 0, training=True) as module:
            start, found = self._place(job.weights), all_tensors(module)
            others = {name: found[name] for name in start if name not in self.parameters}
            versions = each(lambda tensor: tensor._version, others)
            on = self._instance(job, _Trial(tuple(others), True))
            for _ in range(2 if others else 1):
                value, _ = forward(on, net.tensors(batch.map(np.copy)), local_data(on, [job], start))
                gradients(on, value, net.parameters_of(module))
                # An average that follows the weights, and starts equal to them, moves only once they do.
                for name in self.parameters:
                    found[name].data.add_(1e-3)
            # These change whenever their layer is called, which a branch may put off.
            written = {
                name
                for path, part in module.named_modules()
                if isinstance(part, _NormBase) and part.training and part.track_running_stats
                for name, _ in part.named_buffers(path)
            }
            after, changed = all_tensors(module), self._read(start, ())
            written |= {*changed, *(name for name, tensor in others.items() if after.get(name) is not tensor)}
            written |= {name for name, tensor in others.items() if tensor._version != versions[name]}
        return tuple(name for name in others if name in written)


def first_batch(job: J) -> tuple[J, Feed]:
    """The job, still whole, and its first batch, with at least two rows."""
    rest = iter(job.batches)
    first = next(rest)
    if not isinstance(job.batches, list):
        job = replace(job, batches=chain([first], rest))
    picks = np.resize(first.order, max(2, first.lengths[0]))
    return job, first.rows.map(lambda column: column[picks])


def _own_array(tensor: Any) -> Any:
    """A copy, since it may be a view of a weight. NumPy has no bfloat16."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return as_array(tensor.data.to(dtype, copy=True))


def _form(tensor: Any) -> object:
    return tensor.shape, tensor.is_floating_point()


def _derive_weights(module: nn.Module) -> None:
    """These hooks work out a layer's `weight` when it is called, and until then it would show the old one."""
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                setattr(part, hook.name, hook.compute_weight(part, do_power_iteration=False))
            elif isinstance(hook, WeightNorm | BasePruningMethod):
                hook(part, ())


def _require_cache(module: nn.Module, name: str) -> None:
    """A buffer outside `state_dict` may take any form, and then stays with its client."""
    path, _, key = name.rpartition(".")
    if key not in getattr(dict(module.named_modules()).get(path), "_non_persistent_buffers_set", ()):
        raise ModelError(
            f"the model gave {quoted(name)} another shape or type as it ran, so it cannot be averaged. Register "
            "it with the shape and type that it will have or, if it is a cache, with persistent=False."
        )
