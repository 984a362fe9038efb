"""Whatever is given as a metric: a name, a Keras metric, a function or a `Metric`."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from fedloom.errors import SettingError, name_of, quoted
from fedloom.metrics.areas import Area
from fedloom.metrics.counted import Accuracy, Average, ClassScore, ConfusionMatrix, MeanError, Overlap, TopK
from fedloom.metrics.determination import R2
from fedloom.metrics.foreign import automatic_stem, from_keras
from fedloom.metrics.functions import MeanOf
from fedloom.metrics.likelihood import Perplexity
from fedloom.metrics.metric import Metric

_ENDINGS: dict[str, Average] = {"": "binary", "_macro": "macro", "_per_class": "per_class"}
_MORE_ENDINGS: dict[str, Average] = {"_micro": "micro", "_weighted": "weighted"}
_METRICS: list[Metric] = [
    Accuracy("accuracy"),
    Accuracy("acc"),
    *(
        ClassScore(score + ending, score, average)
        for score in ("precision", "recall", "f1")
        for ending, average in (_ENDINGS | _MORE_ENDINGS).items()
    ),
    *(
        Area(curve + ending, curve, average)
        for curve in ("roc_auc", "pr_auc")
        for ending, average in _ENDINGS.items()
    ),
    *(
        ClassScore(name + ending, score, average) if ending else Overlap(name, score, "macro")
        for name, score in (("dice", "f1"), ("iou", "iou"))
        for ending, average in (_ENDINGS | _MORE_ENDINGS).items()
    ),
    ConfusionMatrix("confusion_matrix"),
    Perplexity("perplexity"),
    R2("r2"),
    MeanError("mae", 1),
    MeanError("mse", 2),
    MeanError("rmse", 2, root=True),
]
_NAMED = {metric.name: metric for metric in _METRICS}
# What other libraries call them.
_ELSEWHERE = {
    "auc": "roc_auc",
    "auroc": "roc_auc",
    "auprc": "pr_auc",
    "average_precision": "pr_auc",
    "balanced_accuracy": "recall_macro",
    "f1_score": "f1",
    "jaccard": "iou",
    "mean_absolute_error": "mae",
    "mean_iou": "iou_macro",
    "mean_squared_error": "mse",
    "miou": "iou_macro",
    "ppl": "perplexity",
    "r2_score": "r2",
    "root_mean_squared_error": "rmse",
    "sparse_categorical_accuracy": "accuracy",
    "top_5": "top_5_accuracy",
    "top_k_accuracy": "top_5_accuracy",
}


def as_metrics(given: Sequence[Any]) -> tuple[Metric, ...]:
    """Keras numbers automatic names across the process; here they count within the list, to stay the same."""
    metrics, uses = tuple(map(as_metric, given)), Counter[str]()
    for metric, source in zip(metrics, given, strict=True):
        if hasattr(source, "update_state") and (stem := automatic_stem(source)):
            metric.name = f"{stem}_{uses[stem]}" if uses[stem] else stem
            uses[stem] += 1
    return metrics


def as_metric(metric: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        top = re.fullmatch(r"top_([1-9][0-9]*)_accuracy", metric)
        return TopK(metric, int(top[1])) if top else _NAMED.get(metric) or _named_in_keras(metric)
    if isinstance(metric, type):
        raise SettingError(f"metrics: {metric.__name__} is a class. Pass {metric.__name__}().")
    if hasattr(metric, "update_state"):
        return from_keras(metric)
    if str(getattr(metric, "__module__", "")).startswith("keras.src.metrics.accuracy_metrics"):
        return _named_in_keras(metric.__name__)
    if callable(metric):
        return MeanOf(metric, name_of(metric).strip("<>"))
    raise SettingError(f"metrics: expected a name, a Keras metric or a function, not {metric!r}.")


def _named_in_keras(name: str) -> Metric:
    try:
        # Whoever means one of Keras's names has imported it, and others should not wait for it.
        found = sys.modules["keras"].metrics.get(name)
    except (KeyError, ValueError, TypeError):
        raise _unknown_name(name) from None
    metric = as_metric(found)
    metric.name = name
    return metric


def _unknown_name(name: str) -> SettingError:
    # With its words in order, "macro_f1" finds "f1_macro".
    def words(text: str) -> str:
        return "_".join(sorted(re.split(r"[\W_]+", text.lower())))

    meant = {words(each): each for each in _NAMED} | {words(each): ours for each, ours in _ELSEWHERE.items()}
    nearest = get_close_matches(words(name), meant, 1)
    return SettingError(
        f"metrics: there is no metric {quoted(name)}. "
        + (f"Did you mean {quoted(meant[nearest[0]])}? " if nearest else "")
        + "The names are accuracy, top_5_accuracy (for any 5), confusion_matrix, perplexity, mae, mse, rmse and r2; "
        "and precision, recall, f1, dice, iou, roc_auc and pr_auc, which may end in _macro or _per_class. "
        "Keras's names work once it is imported."
    )
