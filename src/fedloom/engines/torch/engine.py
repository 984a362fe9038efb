"""Train and evaluate a torch module: on copies, side by side or stacked, where all of it is known."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch

from fedloom import seeds
from fedloom.engines.cache import Placer
from fedloom.engines.device import Device
from fedloom.engines.engine import Batches, Change, ClippedSum, Feed, J, Job, RowSpec, Scores, Sum, row_specs
from fedloom.engines.feed import naming
from fedloom.engines.model import Model
from fedloom.engines.threads import ordered_map
from fedloom.engines.torch.clipping import by_layer
from fedloom.engines.torch.draws import GlobalGenerators
from fedloom.engines.torch.known import is_known, keeps_rows_apart, settings_of
from fedloom.engines.torch.network import Instance
from fedloom.engines.torch.plain import PlainEngine, first_batch
from fedloom.engines.torch.plan import Plan, make_plan
from fedloom.engines.torch.replica import Replica, Role
from fedloom.engines.torch.stacked import summed_change, train_stacked
from fedloom.engines.torch.step import Steps, where
from fedloom.engines.torch.tensors import as_array, cloned, copied, laid_out, viewed
from fedloom.engines.torch.weights import duplicate
from fedloom.global_generators import SEEDING
from fedloom.optim import Optimizer
from fedloom.trees import Tree, each

R = TypeVar("R")


class TorchEngine(PlainEngine):
    """Each thread trains a copy of a known module. All copies share the weights that training leaves alone."""

    def __init__(
        self, model: Model, module: Any, inputs: Sequence[RowSpec] | None, seed: int, device: Device | None
    ) -> None:
        super().__init__(model, module, inputs, seed, device)
        place, self._losses = self._hardware.place, [head.loss for head in model.heads]
        self._template: Any = None
        with self._net.holding({}, 0, runs=False):
            # With no loss, nothing says how it is called.
            if model.heads and is_known(module, self._losses):
                self._template, self._settings = duplicate(module, place, views=True), settings_of(module)
                self._net.set_mode(self._template, training=True)
        self.side_by_side = self._template is not None
        self.keeps_float64 = not self.side_by_side
        if self.side_by_side:  # Threads share these, and a copy on writing is not safe for that.
            self._place = Placer(lambda array: copied(array, place))
        self._lay_out = Placer(lambda array: laid_out(copied(array, place)))
        self._idle: defaultdict[Role, list[Replica]] = defaultdict(list)
        self._plan: Plan | None = None
        self._planning, self._too_many = threading.Lock(), float("inf")

    def keeps_rows_apart(self, rows: Feed) -> bool:
        return self._is_known() and keeps_rows_apart(self._template)

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        if not self._is_known():
            return super().train(jobs, optimizer, workers)

        def changes(stack: list[J], ends: Tree, _: Plan) -> list[tuple[J, Change]]:
            arrays = each(as_array, ends)
            own = ({name: array[index, ...] for name, array in arrays.items()} for index in range(len(stack)))
            return [(job, self.change(job, end)) for job, end in zip(stack, own, strict=True)]

        return _in_order(
            jobs, lambda jobs: chain.from_iterable(self._each_stack(jobs, optimizer, workers, changes))
        )

    def train_summed(
        self, jobs: Iterable[J], optimizer: Optimizer, workers: int, total: Sum
    ) -> Iterator[tuple[J, bool]]:
        if not self._is_known():
            yield from super().train_summed(jobs, optimizer, workers, total)
            return

        def summed(stack: list[J], ends: Tree, plan: Plan) -> tuple[list[J], Tree, list[bool]]:
            start = self._placed(stack[0], plan)
            return stack, *summed_change(start, ends, [job.weight for job in stack])

        def add_to_total(sums: Tree) -> None:
            arrays = each(as_array, sums)
            total.add(Change({name: arrays.pop(name) for name in self.parameters}, arrays))

        def train(jobs: Iterable[J]) -> Iterator[tuple[J, bool]]:
            for stack, sums, finite in self._each_stack(jobs, optimizer, workers, summed):
                if any(finite) and self._hardware.accelerated:
                    on_device.update(each(torch.Tensor.add_, on_device, sums) or sums)
                elif any(finite):
                    add_to_total(sums)
                yield from zip(stack, finite, strict=True)

        on_device: Tree = {}
        yield from _in_order(jobs, train)
        if on_device:
            add_to_total(on_device)

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        if not self._is_known():
            return super().train_client(job, optimizer)
        job, plan = self._planned(job)
        return each(as_array, self._train_alone(job, optimizer, plan))

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        if not self._is_known():
            return super().evaluate(weights, rows, seed)
        with self._copy_holding(weights) as module:
            # Copies, since a layer may write to its inputs.
            given = self._net.tensors(rows._replace(inputs=tuple(map(np.copy, rows.inputs))))
            outputs = self._net.call(module, given.inputs, twice=len(rows.inputs[0]) == 1)
            return self._net.losses.scores(outputs, given)

    @contextmanager
    def clipping(self, job: Job, rows: Feed) -> Iterator[ClippedSum]:
        has_buffers = self._template is not None and any(True for _ in self._template.buffers())
        with self._hardware.in_use():
            autocasts = self._hardware.autocasts
        if job.objective or has_buffers or autocasts or not self.keeps_rows_apart(rows):
            with super().clipping(job, rows) as plain:
                yield plain
            return
        with self._replica("trial") as replica, torch.enable_grad():
            replica.load(
                self._place({name: x for name, x in job.weights.items() if name not in self.parameters})
            )
            on = Instance(self._net, replica.module, replica.draws)

            def clipped_sum(
                parameters: Tree, rows: Feed, norm: float, seed: int
            ) -> tuple[Tree, list[Scores]]:
                replica.load(each(lambda x: viewed(x, self._hardware.place).requires_grad_(), parameters))
                replica.draws.seed([seed])
                return by_layer(on, rows, norm)

            yield clipped_sum

    def _is_known(self) -> bool:
        """Asked at each call, since the user may have added a hook or changed a setting."""
        if self._template is None:
            return False
        module = self._net.module
        with SEEDING:
            if self._net.is_lazy:
                return True
            return is_known(module, self._losses) and settings_of(module) == self._settings

    def _kept_bytes(self, batches: Batches) -> int:
        if not any(head.metrics for head in self.model.heads):
            return 0
        shapes = self.output_shapes(row_specs(batches.rows.inputs))
        # They are joined, and put in each client's order, so each number is held three times.
        return 3 * 4 * sum(map(prod, shapes)) * len(batches.order)

    def _each_stack(
        self,
        jobs: Iterable[J],
        optimizer: Optimizer,
        workers: int,
        finish: Callable[[list[J], Tree, Plan], R],
    ) -> Iterator[R]:
        """`finish` of each stack of jobs, with their stacked weights. A client alone is a stack of one."""
        rest = iter(jobs)
        first = list(islice(rest, workers))
        if not first:
            return
        first[0], plan = self._planned(first[0])
        workers = 1 if self._hardware.accelerated else len(first)
        threads = torch.get_num_threads()

        def train_group(group: list[J]) -> list[R]:
            # Clients side by side make better use of the cores than one client spread over them.
            if torch.get_num_threads() != (share := max(1, threads // workers)):
                torch.set_num_threads(share)
            with self._hardware.in_use():
                return [
                    finish(stack, ends, plan) for stack, ends in self._train_group(group, optimizer, plan)
                ]

        groups = plan.groups(chain(first, rest), {*self.parameters, *plan.buffers}, self._kept_bytes)
        try:
            if first[0].objective is None:
                yield from chain.from_iterable(ordered_map(train_group, groups, workers))
            # Objectives take turns with the global generators, which the code that makes jobs must not disturb.
            while wave := list(islice(groups, 4 * workers)):
                yield from chain(*ordered_map(train_group, wave, workers))
        finally:
            # A worker's setting is its own, but it is also the default for threads that start later.
            if workers > 1:
                torch.set_num_threads(threads)

    def _train_group(self, jobs: list[J], optimizer: Optimizer, plan: Plan) -> Iterator[tuple[list[J], Tree]]:
        """As one stack; or in halves, if it is too large for the GPU; or one by one, if it fails otherwise."""
        if 1 < len(jobs) < self._too_many and (ends := self._train_stack(jobs, optimizer, plan)):
            yield jobs, ends
        elif len(jobs) >= self._too_many:
            yield from self._train_group(jobs[: len(jobs) // 2], optimizer, plan)
            yield from self._train_group(jobs[len(jobs) // 2 :], optimizer, plan)
        else:
            for job in jobs:
                yield [job], each(lambda end: end[None], self._train_alone(job, optimizer, plan))

    def _train_stack(self, jobs: Sequence[Job], optimizer: Optimizer, plan: Plan) -> Tree | None:
        try:
            role: Role = "dense" if plan.is_dense and jobs[0].objective is None else "stacked"
            with self._replica(role) as replica, torch.enable_grad():
                on = self._on(replica, plan, jobs)
                ends, scores = train_stacked(on, replica, optimizer, self._placed(jobs[0], plan), jobs)
        except Exception as error:
            # vmap may refuse a later batch, or an objective. Alone, a true error names its client.
            if any(isinstance(each, torch.cuda.OutOfMemoryError) for each in (error, error.__cause__)):
                self._too_many = (len(jobs) + 1) // 2 + 1
            return None
        blocks = ((job, batches) for job in jobs for batches in job.batches)
        for (job, batches), own in zip(blocks, scores, strict=True):
            job.record(batches, own)
        return ends

    def _train_alone(self, job: Job, optimizer: Optimizer, plan: Plan) -> Tree:
        """The weights that can move, for the caller to keep."""
        with naming(where(job)), self._replica("alone") as replica, torch.enable_grad():
            on, start = self._on(replica, plan, [job]), self._placed(job, plan)
            parameters = {name: cloned(start[name]).requires_grad_() for name in self.parameters}
            replica.load(start | parameters | {name: cloned(start[name]) for name in plan.buffers})
            steps = Steps(on, job, optimizer, start, parameters, replica.products)
            for batches in job.batches:
                steps.train(batches)
            return steps.values | {name: replica[name] for name in plan.buffers}

    def _on(self, replica: Replica, plan: Plan, jobs: Sequence[Job]) -> Instance:
        replica.draws.seed([job.seed for job in jobs])
        on = Instance(self._net, replica.module, replica.draws, plan.takes_one_row, plan.buffers)
        if objective := jobs[0].objective:
            on.objective, on.labels, on.channels_last = objective, self.labels, plan.channels_last
            on.generators = GlobalGenerators(self._hardware, seeds.integer(jobs[0].seed, "torch"))
        return on

    def _planned(self, job: J) -> tuple[J, Plan]:
        """The plan, which is made on the first batch that the engine meets, and the job with that batch put back."""
        with self._planning:
            if self._plan is None:
                job, batch = first_batch(job)
                with naming(where(job)), self._hardware.in_use():
                    weights, batch = self._place(job.weights), self._net.tensors(batch)
                    self._plan = make_plan(self._net, self._template, weights, batch)
            return job, self._plan

    def _placed(self, job: Job, plan: Plan) -> Tree:
        """The weights on the device, laid out for training. They are shared, so nothing may write to them."""
        weights, lays_out = job.weights, plan.channels_last and job.objective is None
        kernels = {name: array for name, array in weights.items() if lays_out and array.ndim == 4}
        others = {name: array for name, array in weights.items() if name not in kernels}
        return self._place(others) | self._lay_out(kernels)

    def _inferring(self, weights: Tree, seed: int) -> AbstractContextManager[Any]:
        return self._copy_holding(weights) if self._is_known() else super()._inferring(weights, seed)

    @contextmanager
    def _copy_holding(self, weights: Tree) -> Iterator[Any]:
        with self._replica("inference") as replica, torch.no_grad():
            replica.load(self._place(weights))
            yield replica.module

    @contextmanager
    def _replica(self, role: Role) -> Iterator[Replica]:
        """One that failed is not used again."""
        idle = self._idle[role]
        try:
            replica = idle.pop()
        except IndexError:
            replica = Replica(self._net, self._template, role)
        with self._hardware.in_use():
            yield replica
        idle.append(replica)


def _in_order(
    jobs: Iterable[J], train: Callable[[Iterable[J]], Iterable[tuple[J, R]]]
) -> Iterator[tuple[J, R]]:
    """`train(jobs)` in the order of the jobs. One may come back as a copy, so they are known by their `record`."""
    due, done = deque[object](), dict[object, tuple[J, R]]()

    def noted() -> Iterator[J]:
        for job in jobs:
            due.append(job.record)
            yield job

    for job, result in train(noted()):
        done[job.record] = job, result
        while due and due[0] in done:
            yield done.pop(due.popleft())
