"""DP-SGD's steps. An engine gives the sum of the rows' clipped gradients, and all the rest is here, in NumPy."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Engine, Job, Scores, join_scores
from fedloom.engines.feed import naming
from fedloom.errors import quoted
from fedloom.optim import Optimizer
from fedloom.secret import Gaussian
from fedloom.trees import Tree, each


class Noising(NamedTuple):
    """What makes one training private."""

    clip_norm: float
    noise_multiplier: float
    divisor: int
    """The batch size that is expected. That of a drawn batch depends on the rows."""
    lengths: Array
    """Of every step. The job's batches leave out those that are empty, which still get noise."""
    gaussian: Gaussian
    rng: np.random.Generator
    """For dropout. With known draws, a row that is added would shift those of the others in a known way."""


def train_privately(engine: Engine, job: Job, optimizer: Optimizer, noising: Noising) -> Tree:
    """The parameters after a client's steps."""
    start = {name: job.weights[name] for name in engine.parameters}
    wide = each(lambda array: np.asarray(array, np.promote_types(array.dtype, np.float32)), start)
    state, lengths = optimizer.init(wide), iter(noising.lengths.tolist())
    deviation = noising.noise_multiplier * noising.clip_norm / noising.divisor
    ends = np.cumsum([array.size for array in wide.values()])

    def step(sums: Tree) -> None:
        nonlocal wide, state
        noise = noising.gaussian.single(ends[-1]) if deviation else np.zeros(ends[-1], np.float32)
        noise *= deviation
        gradients = {}
        for (name, array), own in zip(wide.items(), np.split(noise, ends[:-1]), strict=True):
            gradients[name] = own.reshape(array.shape).astype(array.dtype, copy=False)
            gradients[name] += sums[name] / noising.divisor if name in sums else 0
        with np.errstate(all="ignore"):
            wide, state = optimizer.step(gradients, state, wide, job.extras)
        wide = engine.constrained(wide)

    def as_held() -> Tree:
        return each(lambda like, array: np.asarray(array, like.dtype), start, wide)

    for batches in job.batches:
        with naming(f"client {quoted(job.client_id)}"), engine.clipping(job, batches.rows) as clipped_sum:
            for picks in np.split(batches.order, batches.lengths.cumsum()[:-1]):
                while not next(lengths):
                    step({})
                seed = int(noising.rng.integers(2**63))
                sums, scores = clipped_sum(
                    as_held(), batches.rows.map(itemgetter(picks)), noising.clip_norm, seed
                )
                job.record(batches._replace(order=picks, lengths=np.ones_like(picks)), scores)
                step(sums)
    for _ in lengths:
        step({})
    return as_held()


def clipped_one_by_one(
    rows: Iterable[tuple[Tree, Sequence[Scores]]], norm: float
) -> tuple[Tree, list[Scores]]:
    """The plain path, from each row's gradient and scores. A gradient that is not finite counts as zero."""
    sums, kept = Tree(), []
    for gradients, scores in rows:
        kept.append(scores)
        size = math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in gradients.values()))
        for name, array in gradients.items() if math.isfinite(size) else ():
            sums[name] = sums.get(name, 0) + norm / max(size, norm) * array.astype(np.float64)
    return sums, join_scores(kept)


def added(parts: Iterable[tuple[Tree, Sequence[Scores]]]) -> tuple[Tree, list[Scores]]:
    """The sums and scores of some parts of a batch, as one."""
    sums, kept = Tree(), []
    for part, scores in parts:
        sums |= {name: sums[name] + array if name in sums else array for name, array in part.items()}
        kept.append(scores)
    return sums, join_scores(kept)
