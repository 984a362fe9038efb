"""The sections that show clients' rows, ids or exact counts. Under privacy, all are left out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedloom.augment.images import layout_of_batch, to_channels_last
from fedloom.augment.picture import class_name, draw_images, spread_rows
from fedloom.data.describe import Description, most_common, short_name
from fedloom.data.examples import SYNTHETIC, Array
from fedloom.data.plot import plot
from fedloom.errors import DataError
from fedloom.report import page, words
from fedloom.report.page import Picture, Section, Table
from fedloom.report.subject import Cell, Record, Subject
from fedloom.results.outcome import Outcome

_MOST_IN_A_PANEL = 20
_MOST_CLASSES, _MOST_NUMBERED = 25, 14
_ROWS_LISTED = 5
_LEAST_SIDE = 8
"""Anything narrower is more likely a few readings over time than an image."""
_PLACES = np.linspace(0, 1, 401)
_TESTED_ON = {
    "own": "Each client is tested on its own held-out rows.",
    "like": "Each client is tested on a share of the test set that matches its mix of classes.",
}


def holdings(subject: Subject) -> Section | None:
    baseline = subject.study.baseline if subject.study else ""
    firsts = {
        name: min(finished, key=lambda cell: cell.arm != baseline).outcomes[0]
        for name, cells in subject.conditions.items()
        if (finished := [cell for cell in cells if cell.outcomes])
    }
    drawn = []
    for name, outcome in firsts.items():
        description = _description(outcome)
        figure = plot(description)
        if len(firsts) > 1 and len(description.labels) <= _MOST_IN_A_PANEL:
            figure.set_size_inches(page.WIDTH, 0.8 * figure.get_figheight())
            figure.axes[0].set_title(figure.axes[0].get_title("left"), loc="left", fontsize=10)
        if len(firsts) > 1 and description.labels:
            # On scales of their own, an even mix would look as dark as a skewed one.
            figure.axes[1].images[0].set_clim(0, 1)
        if title := subject.under(name):
            page.head(figure, title)
        drawn.append((figure, f"Clients' rows {title}"))
    text = "Each column is a client, with its real rows only."
    if any(outcome.classes for outcome in firsts.values()):
        text += " Blank means that it has none of a class."
        text += " Label skew is 0 when every client has the same mix."
    if subject.study and len(subject.study.seeds) > 1:
        text += " Each picture is of one seed."
    return Section("What the clients hold", text, page.numbered("clients", drawn)) if drawn else None


def _description(outcome: Outcome) -> Description:
    clients = outcome.clients()
    held = np.array(clients["label_counts"], np.int64).reshape(-1, 3)
    names = tuple(outcome.classes or ()) if len(held) else ()
    sizes = dict(zip(clients["ids"], clients["sizes"], strict=True))
    # A label outside the classes marks rows that the loss ignores.
    held = held[(held[:, 1] >= 0) & (held[:, 1] < len(names))]
    return Description(sizes, 0, {}, tuple(range(len(names))), names, held)


def spread(subject: Subject) -> Section | None:
    metric, figures, rows = subject.metric, [], []
    sign = subject.sign or 1
    first, last = ("Worst", "Best") if subject.sign else ("Lowest", "Highest")
    order = f"from {first} to {last}".lower()
    for name, cells in subject.conditions.items():
        figure, axes = page.chart(subject.under(name), f"Clients, {order}", "Client's", metric)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        lines = {}
        for cell in cells:
            if values := [
                value for run in cell.outcomes for value in _results(run.clients(), metric).values()
            ]:
                # Every point is some client's result, with none made up between two.
                ranked = sign * np.quantile(sign * np.array(values), _PLACES, method="inverted_cdf")
                (lines[cell.arm],) = axes.plot(_PLACES, ranked, **page.arm_style(subject, cell.arm))
                marks = (words.value(np.interp(at, _PLACES, ranked), metric) for at in (0, 0.1, 0.5, 0.9, 1))
                rows.append([*subject.names_of(cell).values(), f"{len(values):,}", *marks])
        if lines and subject.study:
            page.legend(figure, lines)
        if lines:
            figures.append(figure)
    if not figures:
        return None
    page.share_scale(figures)
    if len(figures) == 1:
        figures[0].set_figwidth(page.WIDEST)
    names, caption = list(subject.names_of(subject.cells[0])), f"Clients' {metric}, {order}"
    header = [*names, "Results", first, f"{first} tenth", "Median", f"{last} tenth", last]
    tables = [Table(header, rows, caption, len(names), len(rows) > 8)]
    if not subject.study:
        tables.append(_worst(subject.outcomes[0].clients(), metric, sign, first.lower()))
    kinds = dict.fromkeys(outcome.data["client_tests"] for outcome in subject.outcomes)
    text = " ".join(_TESTED_ON[kind] for kind in kinds if kind)
    text += " Those with few test rows land at the ends by chance. A tenth is given by its boundary."
    text += " A line pools the clients of all seeds." * any(len(cell.outcomes) > 1 for cell in subject.cells)
    pictures = page.numbered("client-results", [(figure, caption) for figure in figures])
    return Section("Results client by client", text, pictures, tables)


def _results(clients: dict[str, Any], metric: str) -> dict[str, float]:
    return {who: row[metric] for who, row in clients["results"].items() if row.get(metric) is not None}


def _worst(clients: dict[str, Any], metric: str, sign: int, word: str) -> Table:
    values, rows = _results(clients, metric), []
    sizes = dict(zip(clients["ids"], clients["sizes"], strict=True))
    for who in sorted(values, key=lambda who: sign * values[who])[:_ROWS_LISTED]:
        trained, tested = sizes.get(who, 0), clients["results"][who]["examples"]
        rows.append([who, f"{trained:,}", f"{tested:,}", words.value(values[who], metric)])
    return Table(["Client", "Training rows", "Test rows", metric], rows, f"The {word} results")


def confusion(subject: Subject) -> Section | None:
    found = [(cell, *total) for cell in subject.conditions.get(subject.focus, []) if (total := _total(cell))]
    if not found:
        return None
    _, classes, first = found[0]
    # The same classes for every arm, so that the pictures can be compared.
    shown = most_common(first.sum(axis=1) - first.diagonal(), _MOST_CLASSES)
    alike = {cell.arm: matrix for cell, names, matrix in found if names == classes}
    drawn = [(_matrix(arm, classes, alike[arm], shown), f"Confusion matrix {arm}") for arm in alike]
    text = "Each row shows where a class's test rows went, in percent."
    if any(len(cell.outcomes) > 1 for cell, _, _ in found):
        text += " All seeds are counted together."
    if subject.under(subject.focus):
        text += f" These are under {words.named(subject.focus)}."
    if len(shown) < len(classes):
        text += f" Of {len(classes):,} classes, the {len(shown)} with the most errors are drawn."
    tables = [] if subject.study or first.sum() == first.trace() else [_mistakes(classes, first)]
    return Section("Confusion between classes", text, page.numbered("confusion", drawn), tables)


def _total(cell: Cell) -> tuple[list[str], Array] | None:
    outcomes = [each for each in cell.outcomes if each.confusion_matrix and each.classes]
    if not outcomes:
        return None if cell.outcomes else _measured(cell.records[0])
    classes = outcomes[0].classes or []
    matrices = [each.confusion_matrix or [] for each in outcomes if each.classes == classes]
    return classes, np.sum(matrices, axis=0)


def _measured(record: Record) -> tuple[list[str], Array] | None:
    """A bare run has a matrix only if it was among the model's metrics, and has no names for the classes."""
    for metrics in reversed(record.training.history() if record.training else []):
        if np.ndim(matrix := metrics.get("test_confusion_matrix", ())) == 2:
            counts = np.array(matrix, float)
            is_defined = np.isfinite(counts).all()
            return (list(map(str, range(len(matrix)))), counts.astype(np.int64)) if is_defined else None
    return None


def _matrix(title: str, classes: Sequence[str], matrix: Array, shown: Array) -> Figure:
    figure, axes = page.panel(title, 3.4 if len(shown) < 5 else 4.7)
    shares = (100 * matrix[shown] / np.maximum(matrix[shown].sum(axis=1, keepdims=True), 1))[:, shown]
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    names, is_small = [short_name(classes[label]) for label in shown], len(shown) <= _MOST_NUMBERED
    text: dict[str, Any] = {"fontsize": 9 if is_small else 7, "parse_math": False}
    axes.set_yticks(range(len(names)), names, **text)
    if len(names) * (1 + max(map(len, names))) > 40:
        text.update(rotation=45 if is_small else 90, ha="right", va="center", rotation_mode="anchor")
    axes.set_xticks(range(len(names)), names, **text)
    axes.set(xlabel="Predicted", ylabel="True")
    axes.tick_params(length=0, pad=5)
    axes.spines[:].set_visible(False)
    if not is_small:
        figure.colorbar(image, shrink=0.7, format="{x:.0f}%")
        return figure
    for (y, x), share in np.ndenumerate(shares):
        if share > 0.5:
            colour = "white" if share > 55 else "0.15"
            axes.text(x, y, f"{share:.0f}", ha="center", va="center", size=8, color=colour, in_layout=False)
    return figure


def _mistakes(classes: Sequence[str], matrix: Array) -> Table:
    wrong = matrix - np.diag(matrix.diagonal())
    places = np.argsort(-wrong, axis=None, kind="stable")[: min(_ROWS_LISTED, np.count_nonzero(wrong))]
    rows = []
    for true, said in zip(*np.unravel_index(places, wrong.shape), strict=True):
        count = wrong[true, said]
        rows.append([classes[true], classes[said], f"{count:,}", f"{count / matrix[true].sum():.1%}"])
    return Table(["True", "Predicted", "Test rows", "Of the class"], rows, "The commonest mistakes", words=2)


def samples(subject: Subject) -> Section | None:
    sheets = {
        cell.arm: strips
        for cell in subject.conditions.get(subject.focus, [])
        if cell.outcomes and (strips := _strips(cell.outcomes[0]))
    }
    # An arm that changed nothing has only its "before".
    if not (changed := {arm: strips for arm, strips in sheets.items() if len(strips) > 1}):
        return None
    for strips in list(changed.values())[1:]:
        if strips[1][0] == "synthetic":
            del strips[0]
    heights = [1.15 * len(strips) + 0.3 * bool(arm) for arm, strips in changed.items()]
    figure = Figure((10, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for part, (arm, strips) in zip(parts, changed.items(), strict=True):
        draw_images(part, strips, None)
        if arm:
            page.head(part, arm)
    where = f" under {words.named(subject.focus)}" if subject.under(subject.focus) else ""
    text = f"Rows of the largest client{where}, drawn at random. Rows that were added to it have an orange frame."
    picture = Picture("samples", figure, "Images before and after augmentation")
    return Section("Augmented samples", text, [picture])


def _strips(outcome: Outcome) -> list[tuple[str, Array, Array, list[str]]]:
    stored = outcome.samples()
    if not stored or not are_images(stored["x"]):
        return []
    before, after, made = stored["x"], stored["augmented_x"], stored[SYNTHETIC].astype(bool)
    old, new = (_labels(stored[key], outcome.classes) for key in ("y", "augmented_y"))
    by_label = np.argsort(new, kind="stable") if new else np.arange(len(made))
    own, added = spread_rows(by_label[~made[by_label]]), spread_rows(by_label[made[by_label]])
    strips = [("before", before, own, old)]
    if not np.array_equal(before[own], after[own]):
        strips.append(("after", after, own, new))
    return strips + [("synthetic", after, added, new)] * bool(len(added))


def are_images(rows: Array) -> bool:
    try:
        images = to_channels_last(rows, layout_of_batch(rows.shape, None))
    except DataError:
        return False
    return len(images) > 0 and bool(min(images.shape[1:3]) >= _LEAST_SIDE)


def _labels(column: Array, classes: Sequence[str] | None) -> list[str]:
    """A mixed label is named for its largest part."""
    if classes and column.shape[1:] == (len(classes),):
        column = column.argmax(axis=1)
    if not classes or column.size != len(column):
        return []
    return [class_name(round(label), classes) for label in column.ravel().tolist()]
