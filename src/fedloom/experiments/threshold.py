"""A decision threshold, chosen on validation data."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, TypeAlias

import numpy as np

from fedloom.data.federation import Federation
from fedloom.errors import DataError, SettingError, real_number
from fedloom.evaluation.models import Models
from fedloom.evaluation.pooled import curves_of
from fedloom.experiments.data import Data, Part
from fedloom.simulation import Simulation

Threshold: TypeAlias = float | Literal["f1", "balanced_accuracy"] | Mapping[str, float] | None


def declared(given: Threshold) -> float | str | dict[str, float] | None:
    """The rule, checked, as JSON."""
    if isinstance(given, numbers.Real):
        return real_number("threshold", given, 0, 1, ends="[]")
    if isinstance(given, Mapping) and list(given) in (["recall"], ["precision"]):
        return {key: real_number(f"threshold: {key}", least, 0, 1, ends="(]") for key, least in given.items()}
    if given is None or (isinstance(given, str) and given in ("f1", "balanced_accuracy")):
        return given
    raise SettingError(
        'threshold must be a probability, "f1", "balanced_accuracy", or the least recall or precision that will '
        f"do, as in {{ recall = 0.9 }}; not {given!r}."
    )


def check(given: Threshold, simulation: Simulation, validation: Data | None) -> None:
    """Raise now what `choose` would raise after the training, where that can be known."""
    if given is None:
        return
    if simulation.binding.num_classes != 2 or len(simulation.model.heads) != 1:
        raise SettingError(
            "threshold is for two classes. For a table with more, say which count with positive=."
        )
    if isinstance(given, numbers.Real):
        return
    if validation is None:
        raise SettingError(
            "threshold is chosen on validation data, and never on the test rows. Hold some out: validation = 0.2."
        )
    for curve in curves_of(Models.of(simulation, simulation.init()), validation):
        if curve.positives.sum() in (0, curve.rows.sum()):
            raise DataError(
                "The validation rows are all of one class, so they choose no threshold. Hold out more."
            )


def check_private(given: Threshold, simulation: Simulation, validation: Part) -> None:
    """`validation` is as the experiment was given it. Rows that are no client's count as public."""
    is_theirs = isinstance(validation, numbers.Real) or (
        isinstance(validation, Federation) and len(validation) > 1
    )
    if simulation.is_private and is_theirs and not isinstance(given, numbers.Real | None):
        raise SettingError(
            "A threshold that is chosen on the clients' rows is an exact statistic of them, which no epsilon covers. "
            "Under privacy give threshold a number, or give public rows as validation."
        )


def choose(given: Threshold, models: Models, validation: Data | None) -> float | None:
    """None if there is no rule, or the model has diverged."""
    if (rule := declared(given)) is None or isinstance(rule, float):
        return rule
    assert validation is not None
    if not (curves := curves_of(models, validation)):
        return None
    scores = curves[0].scores()
    if isinstance(rule, str):
        return curves[0].threshold(int(scores[rule].argmax()))
    ((name, least),) = rule.items()
    if not (is_enough := scores[name] >= least - 1e-12).any():
        raise DataError(
            f"No threshold reaches a {name} of {least:g} on the validation rows: the best is {scores[name].max():.3g}. "
            "Ask for less and run again, which trains no round anew."
        )
    other = scores["precision" if name == "recall" else "recall"]
    return curves[0].threshold(int(np.where(is_enough, other, -1).argmax()))


@contextmanager
def deciding_at(simulation: Simulation, threshold: float | None) -> Iterator[None]:
    """The named metrics predict the second class from this probability up."""
    engine = simulation.binding.engine
    before = engine.labels
    engine.labels = tuple(labels._replace(threshold=threshold) for labels in before)
    try:
        yield
    finally:
        engine.labels = before
