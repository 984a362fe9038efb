"""Precision-recall and calibration curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedloom.metrics.curves import RECALLS
from fedloom.report import page, words
from fedloom.report.page import Picture, Section
from fedloom.report.subject import Subject
from fedloom.results.outcome import Outcome


def probabilities(subject: Subject) -> Section | None:
    arms = {
        cell.arm: found
        for cell in subject.conditions.get(subject.focus, [])
        if (found := [each for each in cell.outcomes if each.curves and each.curves["precision"]])
    }
    if not arms:
        return None
    first = next(iter(arms.values()))[0]
    names, is_binary = list((first.curves or {})["precision"]), len(first.classes or ()) == 2
    text = f"Both are of the test rows, with {words.named(names[0])} as the positive class."
    if not is_binary:
        text = "Both are of the test rows, with each class against the rest."
    if subject.study:
        text += " Precision is the mean over the seeds" + " and the classes" * (not is_binary) + "."
    if subject.under(subject.focus):
        text += f" These are under {words.named(subject.focus)}."
    text += " On the diagonal, a probability means what it says. Larger dots have more rows."
    pictures = [
        Picture("precision-recall", _precision_recall(subject, arms), "Precision against recall"),
        Picture(
            "calibration", _calibration(subject, arms), "How often a class came, against its probability"
        ),
    ]
    return Section("Precision, recall and calibration", text, pictures)


def _square(across: str, up: str) -> tuple[Figure, Axes]:
    figure, axes = page.chart("", across, up, "")
    axes.set(ylabel=up, xlim=(0, 1.02), ylim=(0, 1.02))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    return figure, axes


def _precision_recall(subject: Subject, arms: dict[str, list[Outcome]]) -> Figure:
    figure, axes = _square("Recall", "Precision")
    first = next(iter(arms.values()))[0]
    curves: dict[str, tuple[Sequence[Any], dict[str, Any]]] = {
        name: ([values], page.style(place))
        for place, (name, values) in enumerate((first.curves or {})["precision"].items())
    }
    if subject.study:
        curves = {
            arm: (
                [each for run in runs for each in (run.curves or {})["precision"].values()],
                page.arm_style(subject, arm),
            )
            for arm, runs in arms.items()
        }
    lines = {
        name: axes.plot(RECALLS, np.mean(values, 0), **style)[0] for name, (values, style) in curves.items()
    }
    if not subject.study and len(first.classes or ()) == 2 and first.confusion_matrix:
        (rejected, false), (missed, hits) = first.confusion_matrix
        chance = (missed + hits) / (rejected + false + missed + hits)
        lines["by chance"] = axes.axhline(chance, color="0.6", linewidth=1, linestyle="--")
        if hits:
            label = f"threshold {first.threshold['value'] if first.threshold else 0.5:.3g}"
            (lines[label],) = axes.plot(hits / (hits + missed), hits / (hits + false), "o", color="0.15")
    page.legend(figure, lines)
    return figure


def _calibration(subject: Subject, arms: dict[str, list[Outcome]]) -> Figure:
    figure, axes = _square("Predicted probability", "Share that had the class")
    lines = {"calibrated": axes.plot([0, 1], [0, 1], color="0.6", linewidth=1, linestyle="--")[0]}
    for arm, runs in arms.items():
        bins = np.sum([(run.curves or {})["calibration"] for run in runs], 0)
        style = page.arm_style(subject, arm)
        rows, said, came = bins[bins[:, 0] > 0].T
        (lines[arm or "model"],) = axes.plot(said / rows, came / rows, linewidth=1, **style)
        axes.scatter(
            said / rows, came / rows, 8 + 70 * np.sqrt(rows / rows.max()), style["color"], clip_on=False
        )
    page.legend(figure, lines)
    return figure
