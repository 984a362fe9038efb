"""Refuse code that couples a batch's rows. DP-SGD takes each row by itself, which would give it another meaning."""

from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, copy, count_rows, take
from fedloom.engines.checks.padding import steady
from fedloom.engines.engine import Engine, Feed, Job
from fedloom.engines.feed import preprocessed
from fedloom.engines.model import Model
from fedloom.errors import ModelError, name_of


def check_preprocess(model: Model, rows: Examples, where: str) -> None:
    together = preprocessed(model, copy(rows), where)
    for at in range(count_rows(rows) if model.preprocess else 0):
        for name, alone in preprocessed(model, copy(take(rows, slice(at, at + 1))), where).items():
            if not are_alike(np.asarray(alone[0]), np.asarray(together[name][at])):
                raise ModelError(
                    f"{where}: preprocess gives a row other values in a batch than by itself, so under DP-SGD one row "
                    "could move the others' gradients. Use fixed numbers in it, and move random changes to augment=."
                )


def are_alike(first: Array, second: Array) -> bool:
    """To rounding. Only numbers are compared."""
    is_number = first.dtype.kind in "biuf" and first.size
    return not is_number or (first.shape == second.shape and _close(first, second))


def check_minimised(engine: Engine, job: Job, rows: Feed) -> None:
    """Its value for a batch has to be the mean or the sum of the rows' own."""
    # A mean over the positions that count weighs rows unequally, and couples nothing.
    masks = rows.real is not None or any(
        ((target != target) | (target == labels.ignored)).any()
        for target, labels in zip(rows.targets, engine.labels, strict=True)
    )
    if masks or (
        rows.targets and engine.may_mask and engine.evaluate(job.weights, rows, 0)[0].mask is not None
    ):
        return
    function = steady(job) if job.objective else _loss
    # Away from the start, where many a penalty is zero.
    rng, weights = np.random.default_rng(0), dict(job.weights)
    for name in engine.parameters:
        weights[name] = (weights[name] * rng.uniform(0.5, 1.5, weights[name].shape)).astype(
            weights[name].dtype
        )
    whole = float(engine.apply(function, weights, rows, 0))
    singly = [
        float(engine.apply(function, weights, rows.map(lambda column, at=at: column[at : at + 1]), 0))  # type: ignore[misc]
        for at in range(len(rows.inputs[0]))
    ]
    if np.isfinite(whole) and not (_close(whole, np.mean(singly)) or _close(whole, np.sum(singly))):
        what = f"the objective {name_of(job.objective)}" if job.objective else "the loss"
        raise ModelError(
            f"{what} couples the rows of a batch: its value is neither the mean nor the sum of theirs alone, and "
            "DP-SGD clips each row's own gradient."
            + " For class weights, give fl.Model class_weight=, and not the loss."
            * (job.objective is None)
        )


def _loss(net: Any, batch: Any, local: object) -> Any:
    return net.loss(net(*batch.inputs), batch.labels)


def _close(first: Any, second: Any) -> bool:
    return bool(np.allclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True))
