"""A client's steps, queued on the device without waiting for them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedloom.engines.engine import Batches, Job, Scores, join_scores
from fedloom.engines.jax.staging import Stage
from fedloom.engines.jax.steps import Carry
from fedloom.engines.padding import Span
from fedloom.trees import Nest, Tree

_MOST_QUEUED = 3


@dataclass
class Loop:
    """The compiled steps for one kind of rows at one width, and the stages that are free for them."""

    room: int
    """How many steps one call can take."""
    program: Callable[..., tuple[Carry, list[Scores]]]
    idle: list[Stage] = field(default_factory=list)


class _Call(NamedTuple):
    loop: Loop
    stage: Stage
    span: Span
    scores: list[Scores]


class Launch:
    def __init__(self, job: Job, carry: Carry, frozen: Tree, extras: Nest) -> None:
        self._job, self.carry, self.frozen, self.extras = job, carry, frozen, extras
        self._queued: deque[_Call | Batches] = deque()
        self._scores: list[list[Scores]] = []

    def run(self, loop: Loop, batches: Batches, span: Span) -> None:
        for start in range(0, len(span.lengths), loop.room):
            self._settle(_MOST_QUEUED)
            piece = Span(span.rows[start : start + loop.room], span.lengths[start : start + loop.room])
            try:
                stage = loop.idle.pop()
            except IndexError:
                stage = Stage(batches.rows, loop.room, span.rows.shape[1])
            steps = stage.load(batches.rows, piece)
            self.carry, scores = loop.program(self.carry, self.frozen, self.extras, steps)
            self._queued.append(_Call(loop, stage, piece, scores))

    def record(self, batches: Batches) -> None:
        """Hand the job these batches' scores, once all that is queued has run."""
        self._queued.append(batches)

    def end(self) -> Tree:
        self._settle(0)
        moved: dict[str, Any] = self.carry.parameters | self.carry.buffers
        return {name: np.asarray(array) for name, array in moved.items()}

    def _settle(self, keep: int) -> None:
        while len(self._queued) > keep:
            oldest = self._queued.popleft()
            if isinstance(oldest, _Call):
                self._scores.append([head.map(oldest.span.unpadded) for head in oldest.scores])
                oldest.loop.idle.append(oldest.stage)
            else:
                self._job.record(oldest, join_scores(self._scores))
                self._scores = []
