"""Learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedloom.report import page
from fedloom.report.page import Section
from fedloom.report.subject import PARTS, Record, Subject

_MOST_METRICS = 6
_MOST_MARKED = 25
_MOST_POINTS = 2000


def curves(subject: Subject) -> Section | None:
    if subject.study:
        drawn, text = _of_study(subject), "Each line is an arm's result on the test data."
        if any(len(cell.records) > 1 for cell in subject.cells):
            text = (
                "Each line is an arm's mean over its seeds, and its band runs from the lowest seed to the highest. "
                "Bands are not paired, so they can overlap where the difference is clear."
            )
        if any(cell.records and not cell.outcomes for cell in subject.cells):
            text += " An arm with no finished run is drawn as far as it got."
    else:
        drawn = _of_run(subject.records[0])
        text = "Training figures come from the clients' batches as they train, after any augmentation."
    if by_time := _by_time(subject):
        drawn += by_time
        text += " Against simulated time, a line keeps each result until the next evaluation."
    if subject.is_private:
        text += " These curves are the simulator's own view: they are exact, and epsilon does not cover them."
        # A figure is also a file, which may be passed on without the page.
        for figure, _ in drawn:
            figure.suptitle("The simulator's own view: not private", x=0.99, ha="right", size=9, color="0.4")
    return Section("Learning curves", text, page.numbered("curves", drawn)) if drawn else None


def _of_study(subject: Subject) -> list[tuple[Figure, str]]:
    drawn = []
    # A lone condition leaves room for the loss.
    for metric in dict.fromkeys([subject.metric, *["loss"] * (len(subject.conditions) == 1)]):
        figures = []
        for name, cells in subject.conditions.items():
            figure, axes = page.chart(subject.under(name), "Round", "Test", metric)
            lines = {
                cell.arm: line
                for cell in cells
                if (line := _draw(axes, cell.records, f"test_{metric}", page.arm_style(subject, cell.arm)))
            }
            if lines:
                page.legend(figure, lines)
                figures.append(figure)
                drawn.append((figure, f"Test {metric} by round {subject.under(name)}"))
        page.share_scale(figures)
    return drawn


def _by_time(subject: Subject) -> list[tuple[Figure, str]]:
    """Only for runs with a clock."""
    drawn, metric = [], subject.metric
    part = next(
        (part for part in PARTS if any(each.curve(PARTS[part] + metric) for each in subject.records)), "test"
    )
    for name, cells in subject.conditions.items():
        timed = {
            cell.arm: found for cell in cells if (found := _at_times(cell.records, PARTS[part] + metric))
        }
        if not timed:
            continue
        figure, axes = page.chart(subject.under(name), "Simulated seconds", part.capitalize(), metric)
        lines = {}
        for arm, (times, values) in timed.items():
            style = page.arm_style(subject, arm)
            if len(values) > 1:
                band = {"color": style["color"], "alpha": 0.14, "linewidth": 0}
                axes.fill_between(times, values.min(0), values.max(0), step="post", **band)
            dots = "o" * (len(times) == 1)
            (lines[arm or part],) = axes.step(times, values.mean(0), where="post", marker=dots, **style)
        page.legend(figure, lines)
        drawn.append((figure, f"{part.capitalize()} {metric} by simulated time {subject.under(name)}"))
    page.share_scale([figure for figure, _ in drawn])
    return drawn


def _at_times(records: Sequence[Record], key: str) -> tuple[Any, Any] | None:
    """The times that all the runs span, and each run's latest value at each."""
    curves = [
        np.array([(each["time"], each[key]) for each in r.history if {"time", key} <= each.keys()])
        for r in records
    ]
    if not all(map(len, curves)):
        return None
    first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    times = np.unique(np.concatenate([curve[:, 0] for curve in curves]).clip(first, max(first, last)))
    times = times[:: -(1 + len(times) // _MOST_POINTS)][::-1]
    values = np.array([curve[curve[:, 0].searchsorted(times, "right") - 1, 1] for curve in curves])
    return times, np.where(np.isfinite(values), values, np.nan)


def _of_run(record: Record) -> list[tuple[Figure, str]]:
    drawn = []
    styles = page.style(0), page.style(1), {"color": "0.6", "linewidth": 1, "zorder": 1.5}
    for metric in list(dict.fromkeys(name for part in PARTS for name in record.latest(part)))[:_MOST_METRICS]:
        figure, axes = page.chart("", "Round", "", metric)
        lines = {
            part: line
            for (part, prefix), style in zip(PARTS.items(), styles, strict=True)
            if (line := _draw(axes, [record], prefix + metric, style))
        }
        if lines:
            page.legend(figure, lines)
            drawn.append((figure, f"{metric} by round"))
    return drawn


def _draw(axes: Axes, records: Sequence[Record], key: str, style: dict[str, Any]) -> Line2D | None:
    """Only the rounds that every run has: a mean over fewer and fewer seeds would look like a trend."""
    each = [curve for record in records if (curve := record.curve(key))]
    rounds = sorted(set.intersection(*map(set, each))) if each else []
    rounds = rounds[:: -(1 + len(rounds) // _MOST_POINTS)][::-1]
    values = np.array([[curve[round] for round in rounds] for curve in each], float)
    values[~np.isfinite(values)] = np.nan
    if not rounds or not np.isfinite(values).all(axis=0).any():
        return None
    if len(each) > 1:
        axes.fill_between(rounds, values.min(0), values.max(0), color=style["color"], alpha=0.14, linewidth=0)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    dots = "o" * (len(rounds) <= _MOST_MARKED)
    return axes.plot(rounds, values.mean(0), marker=dots, markersize=3, **style)[0]
