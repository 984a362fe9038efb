"""Train and evaluate a torch module."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch

from fedloom import seeds
from fedloom.engines.bounded import BoundedCache
from fedloom.engines.device import CPU, Device, require_present
from fedloom.engines.engine import Batches, Change, Engine, Feed, J, Job, RowSpec, Scores, row_specs
from fedloom.engines.feed import naming
from fedloom.engines.global_seeds import seeded_alone
from fedloom.engines.model import Model
from fedloom.engines.placing import Placer
from fedloom.engines.threads import ordered_map
from fedloom.engines.torch.net import TorchNet
from fedloom.engines.torch.plan import Plan, global_draws, laid_out, make_plan, same
from fedloom.engines.torch.replica import Replica
from fedloom.engines.torch.steps import Descent, run_stacked, run_steps
from fedloom.engines.torch.tensors import as_array, cloned, copied
from fedloom.errors import ModelError, quoted
from fedloom.optim import Optimizer
from fedloom.trees import Tree, leaves

_FEWEST_STACKED = 4


class TorchEngine(Engine):
    """Each thread trains a copy of the module. All copies share the weights that training leaves alone."""

    compiles = False

    def __init__(
        self,
        model: Model,
        module: Any,
        inputs: Sequence[RowSpec] | None,
        seed: int,
        device: Device | None = None,
    ) -> None:
        require_present(device or CPU, [CPU], "torch", "Leave out device.")
        self._net = net = TorchNet(model, module, inputs, seed)
        self.model, self.parameters = model, net.parameters
        self.initial_weights = net.values()
        self.labels = net.labels()
        self._cache = BoundedCache()
        self._place = Placer(copied)
        self._idle: dict[bool, list[Replica]] = {True: [], False: []}
        self._plan: Plan | None = None
        self._planning = threading.Lock()
        self._draws_in_inference = False

    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        def run() -> tuple[tuple[int, ...], ...]:
            with self._inferring(self.initial_weights) as module, seeded_alone(0):
                before = global_draws()
                outputs = self._net.call_on_filler(module, inputs)
                self._draws_in_inference |= global_draws() != before
            heads = zip(self._net.losses, outputs, strict=True)
            return tuple(tuple(loss.facing(output).shape[1:]) for loss, output in heads)

        return self._cache.get(inputs, run)

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        rest = iter(jobs)
        first = list(islice(rest, workers))
        if not first:
            return
        first[0], plan = self._planned(first[0])
        workers, threads = 1 if plan.draws_globally else len(first), torch.get_num_threads()

        def train_group(group: list[J]) -> list[tuple[J, Change]]:
            # Clients side by side make better use of the cores than one client spread over them.
            if torch.get_num_threads() != (share := max(1, threads // workers)):
                torch.set_num_threads(share)
            ends = self._train_group(group, optimizer, plan)
            return [(job, self._change(job, end)) for job, end in zip(group, ends, strict=True)]

        try:
            groups = self._groups(chain(first, rest), plan, optimizer)
            yield from chain.from_iterable(ordered_map(train_group, groups, workers))
        finally:
            # A worker's setting is its own, but it is also the default for threads that start later.
            if workers > 1:
                torch.set_num_threads(threads)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        job, plan = self._planned(job)
        weights = self._place(job.weights)
        weights = laid_out(weights) if plan.channels_last else weights
        moving = (*self.parameters, *plan.buffers)
        with self._replica(plan) as replica, torch.enable_grad():
            replica.load(
                weights | {name: cloned(weights[name]) for name in (*self.parameters, *self._net.buffers)}
            )
            replica.masks.seed(job.seed)
            descent = Descent(optimizer, {name: replica[name] for name in self.parameters}, job.extras)
            for number, batches in enumerate(job.batches):
                seed = seeds.integer(job.seed, "torch", number)
                with naming(_where(job)), seeded_alone(seed) if plan.draws_globally else nullcontext():
                    kept = run_steps(self._net, replica.module, descent, batches, plan.takes_one_row)
                job.record(batches, self._net.training_scores(batches, kept))
            for name in self._net.buffers:
                if name not in plan.buffers and not same(replica[name], weights[name]):
                    raise ModelError(
                        f"{_where(job)}: the buffer {quoted(name)} changed, though it did not on the first batch. "
                        "Assign to it in every training call, even if the value stays the same."
                    )
            return {name: as_array(replica[name]) for name in moving}

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        self.output_shapes(row_specs(rows.inputs))
        call = self._net.call if len(rows.inputs[0]) > 1 else self._net.call_twice
        # Copies, since a module may write to its inputs.
        inputs = [self._net.tensor(column.copy()) for column in rows.inputs]
        with self._inferring(weights) as module, torch.no_grad():
            with seeded_alone(seed) if self._draws_in_inference else nullcontext():
                outputs = call(module, inputs)
            return self._net.scores(outputs, rows)

    def export(self, weights: Tree) -> Any:
        return self._net.export(weights)

    def _planned(self, job: J) -> tuple[J, Plan]:
        """The plan, which is made on the first batch that the engine meets, and the job with that batch put back."""
        with self._planning:
            if self._plan is None:
                rest = iter(job.batches)
                first = next(rest)
                if not isinstance(job.batches, list):
                    job = replace(job, batches=chain([first], rest))
                picks = np.resize(first.order, max(2, first.lengths[0]))
                batch = first.rows.map(lambda column: self._net.tensor(column[picks]))
                with naming(_where(job)), seeded_alone(0):
                    self._plan = make_plan(self._net, self._place(job.weights), batch)
            return job, self._plan

    def _groups(self, jobs: Iterator[J], plan: Plan, optimizer: Optimizer) -> Iterator[list[J]]:
        """The jobs in order: alone, or in stacks of neighbours that are alike."""
        if plan.stack == 1 or not optimizer.elementwise:
            yield from ([job] for job in jobs)
            return
        for _, alike in groupby(jobs, key=lambda job: self._likeness(job, plan)):
            while group := list(islice(alike, plan.stack)):
                yield from [group] if len(group) >= _FEWEST_STACKED else ([job] for job in group)

    def _likeness(self, job: Job, plan: Plan) -> Hashable:
        """Equal for clients that can step together. Arrays that are not stacked have to be the very same."""
        if not isinstance(job.batches, list) or len(job.batches) != 1:
            return object()
        batches: Batches = job.batches[0]
        if not plan.takes_one_row and (batches.lengths == 1).any():
            return object()
        shared = [id(array) for name, array in job.weights.items() if name not in self.parameters]
        extras = [id(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves(job.extras)]
        return batches.lengths.tobytes(), row_specs(batches.rows.columns()), tuple(shared), tuple(extras)

    def _train_group(self, jobs: Sequence[Job], optimizer: Optimizer, plan: Plan) -> list[Tree]:
        if len(jobs) > 1:
            try:
                with self._replica(plan) as replica, torch.enable_grad():
                    replica.load(self._place(jobs[0].weights))
                    return run_stacked(self._net, replica, optimizer, jobs)
            except (ModelError, RuntimeError):
                # What vmap took on the first batch it may refuse on another. Alone, a true error names its client.
                pass
        return [self.train_client(job, optimizer) for job in jobs]

    @contextmanager
    def _inferring(self, weights: Tree) -> Iterator[Any]:
        with self._replica(None) as replica:
            placed = self._place(weights)
            replica.load(placed | {name: placed[name].clone() for name in self._net.buffers})
            yield replica.module

    @contextmanager
    def _replica(self, plan: Plan | None) -> Iterator[Replica]:
        """One for training under this plan, or with no plan for inference. One that failed is not used again."""
        idle = self._idle[plan is not None]
        try:
            replica = idle.pop()
        except IndexError:
            own_dropout = plan is not None and not plan.draws_globally
            replica = Replica(self._net.module, training=plan is not None, own_dropout=own_dropout)
        yield replica
        idle.append(replica)


def _where(job: Job) -> str:
    return f"client {quoted(job.client_id)}"
