"""A Keras network's loss or objective for one row, as DP-SGD clips it."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from fedloom.engines.engine import Feed, Job, Scores, refusal_of_buffer
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.keras.step import Carry, Differentiate, Start, Step, start_of
from fedloom.engines.private import clipped_one_by_one
from fedloom.errors import ModelError
from fedloom.optim import SGD
from fedloom.trees import Tree


def fixed_for(net: KerasNet, job: Job, placed: Tree) -> Start:
    """Only an objective reads where the training began, and the extras."""
    if net.scales_loss:
        raise ModelError("DP-SGD cannot scale a loss, as mixed_float16 needs. Use mixed_bfloat16 or float32.")
    start = start_of(net, job, placed)
    return start if job.objective else start._replace(parameters={}, extras={})


def seeds_for(net: KerasNet, job: Job, seed: int, count: int) -> list[Any]:
    """Each seed state, along a first axis of rows."""
    rng = np.random.default_rng(seed)
    return [
        rng.integers(2**30, size=(count, 2)).astype(each.dtype) for each in net.seed_states(0, job.objective)
    ]


def of_row(
    net: KerasNet,
    differentiate: Differentiate,
    objective: Any,
    start: Start,
    parameters: Tree,
    seeds: list[Any],
    row: Feed,
) -> tuple[Tree, Any]:
    """The gradient and the scores of a batch of one row."""
    step = Step(net, differentiate, SGD(0.0), objective)
    with net.left_unchanged():
        gradients, (_, assigned, _, scores) = step.gradients(start, Carry(parameters, {}, seeds, {}), row)
    if assigned:
        raise refusal_of_buffer(next(iter(assigned)))
    return gradients, scores


def one_by_one(
    net: KerasNet, job: Job, function: Callable[[list[Any], Feed], Any], rows: Feed, norm: float, seed: int
) -> tuple[Tree, list[Scores]]:
    """The clipped sum, given `of_row` as a function of the seeds and the row."""
    seeds = seeds_for(net, job, seed, count := len(rows.inputs[0]))
    found = (function([each[at] for each in seeds], rows.map(itemgetter([at]))) for at in range(count))
    return clipped_one_by_one(found, norm)
