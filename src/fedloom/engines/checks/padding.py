"""Refuse a network or an objective that sees the padding of sequences of uneven length."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedloom import ops
from fedloom.data.examples import Array, Examples, take
from fedloom.engines.engine import Batches, Engine, Feed, Job
from fedloom.engines.feed import make_feed, with_others
from fedloom.engines.objective import Batch, Local, Network
from fedloom.engines.sequences import bucket, longest, uneven_columns
from fedloom.errors import ModelError, name_of
from fedloom.optim import SGD
from fedloom.trees import Tree, map_leaves

_SEEDS, _STANDARD_ERRORS = 24, 6


def check_padding(engine: Engine, rows: Examples) -> None:
    """The loss on the shortest row must be the same with no padding, and so must penalties and buffers."""
    feeds = _bare_and_padded(engine, rows)
    weights = _trial_weights(engine, lambda weights: engine.trial_steps(weights, feeds[1], 0.01))
    bare, padded = (engine.evaluate(weights, feed, 0) for feed in feeds)
    if not all(_close(a.losses, b.losses) for a, b in zip(bare, padded, strict=True)):
        uneven, heads = (
            uneven_columns(engine.model, rows),
            zip(engine.model.heads, engine.labels, strict=True),
        )
        is_own = any(labels.kind is None and head.target in uneven for head, labels in heads)
        raise ModelError(
            "the model's loss changes when a sequence is padded with zeros at its end. In Keras, begin with "
            "Embedding(..., mask_zero=True) or Masking(). In torch, leave the zeros out of any pooling or "
            "attention, and read a recurrent layer at each row's last real position. A Hugging Face model "
            "needs an attention_mask among its inputs, and a classifier among them a pad_token_id of 0 or rows that "
            "you pad yourself."
            + (" Have your loss return a value for each position, and not their mean." if is_own else "")
        )
    if not np.allclose(engine.penalties(weights, feeds[0]), engine.penalties(weights, feeds[1]), 1e-3, 0):
        raise ModelError(
            "a penalty of the model, such as an activity_regularizer, takes in the padding of sequences. Move it "
            "to a layer after the pooling, or call add_loss on the unmasked positions alone."
        )
    _check_buffers(engine, feeds, lambda rows, seed: engine.trial_steps(weights, rows, 0.0, seed=seed))


def check_objective_padding(engine: Engine, rows: Examples, job: Job) -> None:
    """Likewise for the value of the job's objective."""
    objective, optimizer, feeds = job.objective, SGD(0.01), _bare_and_padded(engine, rows, all_columns=True)
    assert objective is not None

    def step(weights: Tree, rows: Feed, seed: int) -> Tree:
        trial = replace(job, weights=weights, seed=seed, batches=[Batches.of(rows)], record=lambda *_: None)
        return engine.train_client(trial, optimizer)

    without_noise = steady(job)
    # A mistake in the objective is reported by this step, at its own line.
    step(job.weights, feeds[1], 0)
    weights = _trial_weights(engine, lambda weights: step(weights, feeds[1], 0))
    if _differ(feeds, lambda rows, seed: [engine.apply(without_noise, weights, rows, seed)]):
        raise ModelError(
            f"the objective {name_of(objective)} changes when a sequence is padded with zeros at its end. Leave "
            'the padded positions out of its sums and means, with a mask such as batch["x"] != 0.'
        )
    if not engine.model.heads:
        _check_buffers(engine, feeds, partial(step, weights))


def steady(job: Job) -> Callable[[Network, Batch, Local], Any]:
    """Its objective for `apply`. Draws would hide a small term, and so would a start that equals the weights."""

    def objective(net: Network, batch: Batch, local: Local) -> Any:
        assert job.objective is not None
        start = local.start | {name: 0.5 * local.start[name] for name in net.weights}
        extras = map_leaves(lambda leaf: _beside(leaf, local.round), job.extras)
        fixed = Local(start, local.round + job.round, extras, lambda *form: 0 * local._draw(*form) + 0.5)
        return job.objective(net, batch, fixed)

    return objective


def perturbed(engine: Engine, deviation: float, rng: np.random.Generator) -> Tree:
    weights = dict(engine.initial_weights)
    for name in engine.parameters:
        noise = rng.standard_normal(weights[name].shape, np.float32)
        weights[name] = np.asarray(weights[name] + deviation * noise, weights[name].dtype)
    return weights


def _bare_and_padded(engine: Engine, rows: Examples, *, all_columns: bool = False) -> list[Feed]:
    """Two copies of the shortest row that is not empty, with no padding and with some."""
    lengths = uneven_columns(engine.model, rows)
    sizes = np.max(list(lengths.values()), axis=0)
    shortest = int(np.where(sizes > 0, sizes, sizes.max() + 1).argmin())
    row, length = take(rows, np.array([shortest, shortest])), max(1, int(sizes[shortest]))
    width = bucket(length + 1) if engine.compiles else max(longest(lengths), length + 1)
    feeds = [make_feed(engine, row, width=each) for each in (length, width)]
    return [with_others(engine, feed, row) for feed in feeds] if all_columns else feeds


def _trial_weights(engine: Engine, step: Callable[[Tree], Tree]) -> Tree:
    """Starting weights hide faults: with biases of zero, padding adds nothing to a sum."""
    weights, start = perturbed(engine, 0.05, np.random.default_rng(0)), engine.initial_weights
    # But a row of zeros that training leaves alone, as it does torch's padding_idx, is there to stay.
    tables = {name: ~start[name].any(1) for name in engine.parameters if start[name].ndim == 2}
    if tables := {name: blank for name, blank in tables.items() if blank.any() and not blank.all()}:
        moved = step(
            weights | {name: np.where(rows[:, None], 0, weights[name]) for name, rows in tables.items()}
        )
        weights |= {name: np.where(moved[name].any(1)[:, None], weights[name], 0) for name in tables}
    return weights


def _check_buffers(engine: Engine, feeds: list[Feed], step: Callable[[Feed, int], Tree]) -> None:
    def buffers(rows: Feed, seed: int) -> list[Array]:
        return [array for name, array in step(rows, seed).items() if name not in engine.parameters]

    if len(engine.initial_weights) > len(engine.parameters) and _differ(feeds, buffers):
        raise ModelError(
            "the model's running statistics take in the padding of sequences, as those of BatchNorm do. "
            "Use LayerNorm, or normalise after pooling."
        )


def _differ(feeds: list[Feed], arrays: Callable[[Feed, int], list[Array]]) -> bool:
    """Whether `arrays(feed, seed)` depends on the feed, by more than dropout explains."""
    if all(map(_close, *(arrays(rows, 0) for rows in feeds))):
        return False
    samples = (zip(*(arrays(rows, seed) for seed in range(_SEEDS)), strict=True) for rows in feeds)
    for pair in zip(*samples, strict=True):
        bare, padded = np.array(pair, np.float64)
        means, variance = (bare.mean(0), padded.mean(0)), np.sum(bare.var(0) + padded.var(0)) / _SEEDS
        if not _close(*means) and np.sum(np.square(means[0] - means[1])) > _STANDARD_ERRORS**2 * variance:
            return True
    return False


def _beside(value: Any, like: Any) -> Any:
    """An extra as the engine's own array."""
    return ops.floats(value, like) if np.asarray(value).dtype.kind == "f" else ops._array(value, like)


def _close(first: Any, second: Any) -> bool:
    return bool(np.allclose(first, second, rtol=2e-5, atol=2e-6, equal_nan=True))
