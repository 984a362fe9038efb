"""A group's steps, packed into calls that are queued without waiting for them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fedloom.engines.engine import Batches, Feed, Job, Scores, join_scores
from fedloom.engines.jax.serial import Progress, Seats
from fedloom.engines.jax.staging import Room, Stage
from fedloom.engines.jax.steps import Start
from fedloom.engines.padding import Span

_MOST_QUEUED = 2


@dataclass
class Loop:
    """The compiled steps for one kind of rows at one width, and the stages that are free for them."""

    room: Room
    program: Callable[..., tuple[Progress, list[Scores]]]
    idle: list[Stage] = field(default_factory=list)

    def stage(self, like: Feed) -> Stage:
        try:
            return self.idle.pop()
        except IndexError:
            return Stage(like, self.room)


@dataclass
class _Call:
    loop: Loop
    stage: Stage
    marks: list[int]
    """As `Steps.marks`."""
    then: list[Span | Callable[[list[Scores]], None]] = field(default_factory=list)
    """The spans that it runs, and after the last span of some batches, what takes their scores."""
    scores: list[Scores] = field(default_factory=list)


class Launch:
    """Takes the clients in the order of their seats: `run` and `record` for each, and then `close`."""

    def __init__(self, start: Start, seats: Seats, progress: Progress) -> None:
        self.start, self.seats, self.progress = start, seats, progress
        self._seat, self._begun = 0, False
        self._open: _Call | None = None
        self._sent: deque[_Call] = deque()
        self._scores: list[list[Scores]] = []

    def run(self, loop: Loop, rows: Feed, span: Span) -> None:
        seat = self._seat
        while len(span.lengths):
            call = self._open
            if not (call and call.loop is loop and (taken := call.stage.put(seat, rows, span))):
                self.send()
                call = self._open = _Call(loop, loop.stage(rows), [seat, seat + self._begun, seat, seat])
                taken = call.stage.put(seat, rows, span)
            call.marks[3], self._begun = seat + 1, True
            call.then.append(span.part(slice(taken)))
            span = span.part(slice(taken, None))

    def record(self, job: Job, batches: Batches) -> None:
        """Hand the job these batches' scores, once they have run."""
        assert self._open is not None
        self._open.then.append(partial(job.record, batches))

    def close(self) -> None:
        assert self._open is not None, "a job has at least one batch"
        self._seat, self._begun = self._seat + 1, False
        self._open.marks[2] = self._seat

    def send(self) -> None:
        if call := self._open:
            steps = call.stage.steps(call.marks)
            self.progress, call.scores = call.loop.program(self.start, self.seats, self.progress, steps)
            self._sent.append(call)
            self._open = None
            self._settle(_MOST_QUEUED)

    def end(self) -> Progress:
        self.send()
        self._settle(0)
        return self.progress

    def _settle(self, keep: int) -> None:
        while len(self._sent) > keep:
            call, step = self._sent.popleft(), 0
            scores = [head.map(np.asarray) for head in call.scores]
            call.stage.clear()
            call.loop.idle.append(call.stage)
            for item in call.then:
                if isinstance(item, Span):
                    self._scores.append([head.map(partial(item.unpadded, first=step)) for head in scores])
                    step += len(item.lengths)
                else:
                    item(join_scores(self._scores))
                    self._scores = []
