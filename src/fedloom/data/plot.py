"""The picture of a federation: each client's size, above its mix of classes."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from fedloom.data.describe import Description, most_common, short_name
from fedloom.data.examples import Array
from fedloom.errors import DataError

_MOST_CLIENTS = 400  # About two pixels each.
_MOST_CLASSES = 100
_MOST_NAMED = 40


class NotebookFigure(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        # A notebook knows how to show a plain Figure only once pyplot has been used.
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot(description: Description) -> Figure:
    """Draw the clients, or only their sizes if they have no classes."""
    if not description.rows:
        raise DataError("There is nothing to plot: the clients have no real rows.")
    sizes = np.fromiter(description.sizes.values(), np.int64)
    shown, arrangement = _clients_to_show(description, sizes)
    classes = len(description.labels)
    mix_height = min(0.9 + 0.2 * classes, 7.0) if classes else 0.0
    figure = NotebookFigure(figsize=(10, 3 + mix_height), layout="constrained")
    if classes:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[1.5, mix_height])
        _draw_mixes(figure, bottom, description, shown, sizes)
    else:
        top = bottom = figure.subplots()
    _draw_sizes(top, sizes[shown])
    skew = "" if description.skew is None else f", label skew {description.skew:.2f}"
    top.set_title(f"{description.clients:,} clients, {description.rows:,} rows{skew}", loc="left")
    bottom.set_xlabel(arrangement)
    _name_ticks(bottom.xaxis, list(description.sizes) if len(sizes) <= _MOST_NAMED else [], turn=True)
    return figure


def _clients_to_show(description: Description, sizes: Array) -> tuple[Array, str]:
    if len(sizes) <= _MOST_NAMED:
        return np.arange(len(sizes)), "client"
    order, rule = np.argsort(-sizes, kind="stable"), "size"
    if description.labels:
        client, label, count = description.holdings.T
        by_count = np.lexsort((-count, client))
        largest = by_count[np.unique(client[by_count], return_index=True)[1]]
        main, share = np.full(len(sizes), len(description.labels)), np.zeros(len(sizes))
        main[client[largest]], share[client[largest]] = (
            label[largest],
            count[largest] / sizes[client[largest]],
        )
        order, rule = np.lexsort((-share, main)), "their largest class"
    if len(order) <= _MOST_CLIENTS:
        return order, f"clients, in order of {rule}"
    # Averaging neighbours would hide the very skew that the picture is for.
    evenly = np.linspace(0, len(order) - 1, _MOST_CLIENTS).round().astype(np.intp)
    return order[evenly], f"{_MOST_CLIENTS} clients, evenly spaced among all in order of {rule}"


def _draw_sizes(axes: Axes, sizes: Array) -> None:
    axes.bar(np.arange(len(sizes)), sizes, width=0.8 if len(sizes) <= _MOST_NAMED else 1, color="0.55")
    axes.set(ylabel="rows", xlim=(-0.5, len(sizes) - 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    if sizes.max() > 50 * max(np.median(sizes), 1):
        axes.set_yscale("log")
    else:
        axes.locator_params("y", integer=True, nbins=4)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _draw_mixes(figure: Figure, axes: Axes, description: Description, shown: Array, sizes: Array) -> None:
    classes = most_common(np.array(list(description.label_counts.values())), _MOST_CLASSES)
    column, row = np.full(len(sizes), -1), np.full(len(description.labels), -1)
    column[shown], row[classes] = np.arange(len(shown)), np.arange(len(classes))
    client, label, count = description.holdings.T
    drawn = (column[client] >= 0) & (row[label] >= 0)
    # A class that a client lacks stays blank, unlike one of which it has a little.
    shares = np.full((len(classes), len(shown)), np.nan)
    shares[row[label[drawn]], column[client[drawn]]] = count[drawn] / sizes[client[drawn]]
    image = axes.imshow(shares, cmap="viridis_r", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(image, ax=axes, label="share of the client's rows", format=PercentFormatter(1), pad=0.015)
    axes.set_ylabel(
        "class" if len(classes) == len(row) else f"the {len(classes)} largest of {len(row):,} classes"
    )
    _name_ticks(axes.yaxis, [description.class_names[label] for label in classes])


def _name_ticks(axis: Axis, names: Sequence[str], *, turn: bool = False) -> None:
    ticks = range(0, len(names), 1 + len(names) // (_MOST_NAMED + 1))
    labels = [short_name(names[tick]) for tick in ticks]
    crowded = turn and len(labels) * (1 + max(map(len, labels), default=0)) > 90
    axis.set_ticks(ticks, labels, parse_math=False, usetex=False, fontsize=9, rotation=90 * crowded)
