"""Training on the CPU: a worker takes a group of clients in turn, so that a client's weights stay in its cache."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.cache import Same
from fedloom.engines.engine import Batches, Feed, J, Job, Scores, join_scores
from fedloom.engines.jax.programs import compiled
from fedloom.engines.jax.steps import Plan, Planner, Stepper, blank_scores, change_of, filled, with_scores
from fedloom.engines.keras.step import Carry, Start, form_of, signature, start_of
from fedloom.engines.padding import Span, in_parts, spans
from fedloom.optim import Optimizer
from fedloom.optim.optimizer import LOCAL_STEPS
from fedloom.trees import Tree, each

_CALL_BYTES = 4 * 2**20
_MOST_STEPS = 256
_MOST_QUEUED = 2
_ALIGNMENT = 64
_LARGEST_GROUP = 12
# A group is about 10 ms of work, counted in multiplications so that it never depends on the clock.
_GROUP_COST = 90_000_000
_STEP_COST = 200_000
_LEAST_ROWS = 8


class InTurn:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def groups(self, jobs: Iterable[J]) -> Iterator[list[J]]:
        """Quick clients go a few at a time: Python is far slower when XLA has just emptied the CPU's caches."""
        group: list[J] = []
        cost = 0.0
        for job in jobs:
            group.append(job)
            cost += self._cost(job, job.batches) if isinstance(job.batches, list) else math.inf
            if cost >= _GROUP_COST or len(group) == _LARGEST_GROUP:
                yield group
                group, cost = [], 0.0
        if group:
            yield group

    def ends(self, group: Sequence[Job], optimizer: Optimizer) -> list[Tree]:
        """Each client's parameters and buffers after its steps."""
        queues = [self._queued([job], optimizer, summed=False) for job in group]
        carries = [queue.end().carry for queue in queues]
        return [each(np.asarray, carry.parameters | carry.buffers) for carry in carries]

    def sums(self, group: Sequence[Job], optimizer: Optimizer) -> tuple[list[Tree], list[bool]]:
        """Parts of the weighted sum of the finite changes; and whose are finite."""
        _, total, finite = self._queued(group, optimizer, summed=True).end()
        return [each(np.asarray, total)], np.asarray(finite)[: len(group)].tolist()

    def _cost(self, job: Job, blocks: list[Batches]) -> int:
        steps, rows = sum(len(block.lengths) for block in blocks), sum(len(block.order) for block in blocks)
        return (
            steps * _STEP_COST + max(rows, steps * _LEAST_ROWS) * self._planner.plan(job, blocks[0]).products
        )

    def _queued(self, jobs: Sequence[Job], optimizer: Optimizer, *, summed: bool) -> "_Queue":
        queue = None
        for client, job in enumerate(jobs):
            for batches in job.batches:
                plan = self._planner.plan(job, batches)
                queue = queue or _Queue(self._planner, jobs, optimizer, plan, summed)
                for part in in_parts(batches, plan.score_bytes):
                    queue.add(client, part, plan)
            assert queue is not None, "a job has at least one batch"
            queue.end_client()
        assert queue is not None
        queue.send()
        return queue


class _Clients(NamedTuple):
    """What differs between the clients of a group, along a first axis."""

    seeds: list[Any]
    extras: Any
    weights: Any


class _Progress(NamedTuple):
    """What one call hands to the next."""

    carry: Carry
    total: Tree
    """The sum of the finished clients' changes. If it is empty, none is kept."""
    finite: Any


class _Steps(NamedTuple):
    """One call's steps, in arrays of a fixed size that XLA reads in place. Space that is not used costs nothing."""

    rows: Feed
    picks: Any
    """(steps, width) row numbers."""
    lengths: Any
    bounds: Any
    """Client `i` takes the steps from `bounds[i]` up to `bounds[i + 1]`."""
    marks: Any
    """The first client that has steps here, the first that begins here, the first that does not end here,
    and the one after the last."""


class _Loop(NamedTuple):
    """The compiled steps for one kind of rows at one width, and arrays for them that no call is using."""

    program: Callable[..., tuple[_Progress, list[Scores]]]
    allocate: Callable[[], _Steps]
    idle: list[_Steps]


class _Call:
    """Fills the arrays of one call, which are not used again until it has run."""

    def __init__(self, loop: _Loop, client: int, has_begun: bool) -> None:
        try:
            self.steps = loop.idle.pop()
        except IndexError:
            self.steps = loop.allocate()
        self.steps.bounds[:], self.steps.marks[:] = 0, (client, client + has_begun, client, client)
        self.loop, self._used, self._filled = loop, 0, 0
        self.then: list[Span | Callable[[list[Scores]], None]] = []
        """The spans that it runs, and after the last span of some batches, what takes their scores."""

    def take(self, client: int, rows: Feed, span: Span) -> int:
        """Take on as many of these steps as there is space for, and say how many that is."""
        own, used, filled = self.steps, self._used, self._filled
        (most, width), free = own.picks.shape, len(own.rows.inputs[0]) - filled
        steps, pairs = (
            min(len(span.lengths), most - used),
            zip(own.rows.columns(), rows.columns(), strict=True),
        )
        if (count := len(rows.inputs[0])) <= min(free, steps * width):
            # A small client is copied once, however many epochs it trains for.
            picks = span.rows[:steps]
            for space, column in pairs:
                space[filled : filled + count] = column
        elif steps := min(steps, free // width):
            count, picks = steps * width, np.arange(steps * width).reshape(steps, width)
            for space, column in pairs:
                column.take(span.rows[:steps].ravel(), 0, space[filled : filled + count], "clip")
        else:
            return 0
        self._used, self._filled = used + steps, filled + count
        own.picks[used : self._used], own.lengths[used : self._used] = picks + filled, span.lengths[:steps]
        own.bounds[client + 1], own.marks[3] = self._used, client + 1
        self.then.append(span.part(slice(steps)))
        return steps


class _Queue:
    """A group's steps, client by client, packed into calls that are sent without waiting for them."""

    def __init__(
        self, planner: Planner, jobs: Sequence[Job], optimizer: Optimizer, plan: Plan, summed: bool
    ) -> None:
        net, job, count = planner.net, jobs[0], _LARGEST_GROUP if summed else 1
        self._planner, self._jobs, self._stepper = planner, jobs, partial(Stepper, net, optimizer, job)
        self._start = start_of(net, job, planner.place(job.weights), plan.buffers)
        own = [name for name in ("learning_rate", LOCAL_STEPS) if name in job.extras]
        self._clients = _Clients(
            planner.seeds(jobs, count),
            {name: filled([each.extras[name] for each in jobs], count, net.float_type) for name in own},
            filled([each.weight for each in jobs], count, net.float_type),
        )
        self._form = Same(optimizer), form_of(job), plan.buffers, summed

        def first(start: Start, seeds: list[Any]) -> _Progress:
            carry = self._stepper(plan).begin(start, [state[0] for state in seeds])
            return _Progress(carry, change_of(start, carry)[0] if summed else {}, np.ones(count, bool))

        def zeros() -> Any:
            shapes = jax.eval_shape(first, self._start, self._clients.seeds)
            return jax.tree.map(lambda x: planner.put(np.zeros(x.shape, x.dtype)), shapes)

        key = "zeros", Same(optimizer), job.objective is None, plan.buffers, summed
        self._progress: _Progress = planner.cache.get(key, zeros)
        self._open: _Call | None = None
        self._has_begun = False
        self._sent: deque[tuple[_Call, list[Scores]]] = deque()
        self._scores: list[list[Scores]] = []

    def add(self, client: int, batches: Batches, plan: Plan) -> None:
        """The client's job is handed their scores, once they have run."""
        rows, call = batches.rows, self._open
        for span in spans(batches, may_pad=plan.may_pad):
            key = "train", signature(rows), span.rows.shape[1], plan.loops, self._form
            loop = self._planner.cache.get(key, partial(self._loop, plan, rows, span.rows.shape[1]))
            while len(span.lengths):
                if not (call and call.loop is loop and (taken := call.take(client, rows, span))):
                    self.send()
                    call = self._open = _Call(loop, client, self._has_begun)
                    taken = call.take(client, rows, span)
                self._has_begun, span = True, span.part(slice(taken, None))
        assert call is not None
        call.then.append(partial(self._jobs[client].record, batches))

    def end_client(self) -> None:
        assert self._open is not None
        self._has_begun, self._open.steps.marks[2] = False, self._open.steps.marks[3]

    def send(self) -> None:
        if call := self._open:
            self._progress, scores = call.loop.program(self._start, self._clients, self._progress, call.steps)
            self._sent.append((call, scores))
            self._open = None
            self._wait(_MOST_QUEUED)

    def end(self) -> _Progress:
        self._wait(0)
        return self._progress

    def _wait(self, left: int) -> None:
        while len(self._sent) > left:
            (call, scores), step = self._sent.popleft(), 0
            scores = [head.map(np.asarray) for head in scores]
            call.loop.idle.append(call.steps)
            for item in call.then:
                if isinstance(item, Span):
                    self._scores.append([head.map(partial(item.unpadded, first=step)) for head in scores])
                    step += len(item.lengths)
                else:
                    item(join_scores(self._scores))
                    self._scores = []

    def _loop(self, plan: Plan, rows: Feed, width: int) -> _Loop:
        steps = min(max(_CALL_BYTES // (width * plan.score_bytes), 1), _MOST_STEPS) if plan.loops else 1
        held = min(
            max(_CALL_BYTES // sum(column[:1].nbytes for column in rows.columns()), width), steps * width
        )
        like, clients = rows.map(lambda column: column[:0].copy()), len(self._clients.weights)

        def allocate() -> _Steps:
            columns = like.map(lambda column: _aligned((held, *column.shape[1:]), column.dtype))
            return _Steps(columns, *map(_aligned, [(steps, width), (steps,), (clients + 1,), (4,)]))

        arguments = self._start, self._clients, self._progress, allocate()
        return _Loop(compiled(partial(_run_clients, self._stepper(plan)), *arguments), allocate, [])


def _aligned(shape: tuple[int, ...], dtype: Any = np.int32) -> Array:
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def _run_clients(
    stepper: Stepper, start: Start, clients: _Clients, progress: _Progress, steps: _Steps
) -> tuple[_Progress, list[Scores]]:
    """The program: the progress after these steps, and each head's scores, shaped (steps, width, ...)."""
    (first, first_new, first_unfinished, end), most = steps.marks, len(steps.lengths)

    # Under jit, the trace that gives the scores' shapes is the one that the loop uses.
    @jax.jit
    def step(carry: Carry, client: Any, at: Any) -> tuple[Carry, list[Scores]]:
        own, picks = (
            start._replace(extras=start.extras | each(lambda values: values[client], clients.extras)),
            steps.picks[at],
        )
        batch = steps.rows.map(lambda column: jnp.asarray(column).at[picks].get(mode="promise_in_bounds"))
        return stepper.step(own, carry, batch, steps.lengths[at])

    def train(offset: Any, state: tuple[_Progress, Any]) -> tuple[_Progress, Any]:
        client, ((carry, total, finite), kept) = first + offset, state

        def body(at: Any, state: tuple[Carry, Any]) -> tuple[Carry, Any]:
            carry, scores = step(state[0], client, jnp.int32(at))
            return carry, with_scores(state[1], scores, at)

        fresh = stepper.begin(start, [seeds[client] for seeds in clients.seeds])
        carry = jax.tree.map(lambda new, old: jnp.where(client >= first_new, new, old), fresh, carry)
        carry, kept = _repeat(
            body, steps.bounds[client], steps.bounds[client + 1], (carry, kept), once=most == 1
        )
        if total:
            change, is_finite = change_of(start, carry)
            counts, weight = is_finite & (client < first_unfinished), clients.weights[client]
            total = each(lambda sums, array: jnp.where(counts, sums + weight * array, sums), total, change)
            finite = finite.at[client].set(is_finite)
        return _Progress(carry, total, finite), kept

    kept = blank_scores(step.eval_shape(progress.carry, first, first)[1], most)
    alone = most == 1 or len(clients.weights) == 1
    done: tuple[_Progress, Any] = _repeat(train, jnp.int32(0), end - first, (progress, kept), once=alone)
    return done


def _repeat(body: Callable[[Any, Any], Any], first: Any, end: Any, state: Any, *, once: bool) -> Any:
    """A compiled loop, or with `once` just its body at 0."""
    return body(0, state) if once else jax.lax.fori_loop(first, end, body, state)
