"""The picture of one client before and after augmentation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from fedloom.augment.images import check_layout, is_flat_image, layout_of_batch, to_channels_last
from fedloom.data.describe import most_common, short_name
from fedloom.data.examples import SYNTHETIC, Array, Examples, column_of, count_real_rows, count_rows
from fedloom.data.labels import classes_of
from fedloom.data.plot import NotebookFigure
from fedloom.errors import DataError, quoted

_IMAGES = 10
_MOST_CLASSES = 64
_BEFORE, _REAL, _MADE = "#999999", "#0072b2", "#e69f00"


def draw(
    client_id: str,
    before: Examples,
    after: Examples,
    column: str,
    label: str,
    names: Sequence[str] | None,
    layout: str | None,
) -> Figure:
    """Images above class counts, or whichever of the two the client has."""
    where = f"client {quoted(client_id)}"
    values, made = column_of(after, column, where, "inputs"), after[SYNTHETIC]
    try:
        classes = classes_of(before, label, where), classes_of(after, label, where)
    except DataError:
        classes = None
    has_images = len(values) > 0 and (
        np.ndim(values[0]) in (2, 3) or is_flat_image(np.shape(values[0]), layout)
    )
    if not len(values) or not (has_images or classes):
        raise DataError(f"{where} has no images in {quoted(column)}, and no classes in {quoted(label)}.")

    heights = [1.2 * (2 + bool(made.any()))] * has_images + [2.6] * bool(classes)
    figure = NotebookFigure(figsize=(10, 0.4 + sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    dropped = count_real_rows(before) - count_real_rows(after)
    added = count_rows(after) - count_rows(before) + dropped
    title = f"Client {short_name(client_id)}: {count_rows(before):,} rows, and {added:,} added"
    title += f", {dropped:,} left out" * bool(dropped)
    figure.suptitle(title, x=0.01, ha="left", parse_math=False, usetex=False)
    old, new = (
        [class_name(kinds[code], names) for code in codes] for kinds, codes in classes or [([], [])] * 2
    )
    if has_images:
        order = np.argsort(classes[1][1], kind="stable") if classes else np.arange(len(made))
        real, extra = spread_rows(order[~made[order]]), spread_rows(order[made[order]])
        strips = [("before", before[column], real, old), ("after", values, real, new)]
        draw_images(panels[0], strips + [("synthetic", values, extra, new)] * bool(len(extra)), layout)
    if classes:
        kinds = {*classes[0][0], *classes[1][0]}
        if names and kinds <= set(range(len(names))):
            kinds = set(range(len(names)))
        _draw_counts(panels[-1].subplots(), sorted(kinds), *classes, made, names)
    return figure


def class_name(value: Any, names: Sequence[str] | None) -> str:
    named = names is not None and isinstance(value, int) and 0 <= value < len(names)
    return short_name(names[value] if names and named else str(value))


def spread_rows(rows: Array) -> Array:
    """A few of the rows, evenly spaced among them."""
    return rows.take(np.linspace(0, len(rows) - 1, min(len(rows), _IMAGES)).round().astype(int))


def draw_images(
    panel: SubFigure, strips: list[tuple[str, Array, Array, list[str]]], layout: str | None
) -> None:
    images = [[displayable(values[row], layout) for row in rows] for _, values, rows, _ in strips]
    # One scale for all, or a change of brightness would be scaled away.
    pixels = np.concatenate([image.ravel() for strip in images for image in strip])
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    grid = panel.subplots(len(strips), _IMAGES, squeeze=False)
    for cells, (title, _, rows, labels), strip in zip(grid, strips, images, strict=True):
        cells[0].set_ylabel(title, color=_MADE if title == "synthetic" else "black")
        for cell in cells[len(rows) :]:
            cell.set_axis_off()
        for cell, row, image in zip(cells, rows, strip, strict=False):
            cell.imshow((image - low) / (high - low), cmap="gray", vmin=0, vmax=1)
            cell.set(xticks=[], yticks=[])
            cell.set_title(
                labels[row][:14] if labels else "", fontsize=8, pad=3, parse_math=False, usetex=False
            )
            if title == "synthetic":
                cell.spines[:].set(color=_MADE, linewidth=2.5)


def displayable(row: Array, layout: str | None) -> Array:
    batch = np.nan_to_num(np.asarray(row, np.float32), posinf=0, neginf=0)[None]
    image = to_channels_last(batch, layout_of_batch(batch.shape, check_layout(layout)))[0]
    return np.asarray(image[..., :3] if image.shape[2] >= 3 else image[..., 0])


def _draw_counts(
    axes: Axes,
    kinds: list[Any],
    before: tuple[list[Any], Array],
    after: tuple[list[Any], Array],
    made: Array,
    names: Sequence[str] | None,
) -> None:
    def count(values: list[Any], codes: Array) -> Array:
        found = dict(zip(values, np.bincount(codes, minlength=len(values)), strict=True))
        return np.array([found.get(kind, 0) for kind in kinds])

    counts = np.array([count(*before), count(after[0], after[1][~made]), count(after[0], after[1][made])])
    shown = most_common(counts.sum(axis=0), _MOST_CLASSES)
    (old, real, extra), places = counts[:, shown], np.arange(len(shown))
    axes.bar(places - 0.2, old, 0.4, color=_BEFORE, label="before")
    axes.bar(places + 0.2, real, 0.4, color=_REAL, label="after: real")
    hatched: dict[str, Any] = {"color": _MADE, "hatch": "//", "edgecolor": "white", "linewidth": 0}
    axes.bar(places + 0.2, extra, 0.4, real, label="after: synthetic", **hatched)
    ticks = [class_name(kinds[index], names) for index in shown]
    crowded = len(ticks) * (1 + max(map(len, ticks))) > 130
    axes.set_xticks(places, ticks, fontsize=9, rotation=90 * crowded, parse_math=False, usetex=False)
    caption = "class" if len(shown) == len(kinds) else f"the {len(shown)} largest of {len(kinds):,} classes"
    axes.set(xlabel=caption, ylabel="rows", ylim=(0, 1.05 * max(*old, *(real + extra))))
    axes.locator_params("y", integer=True, nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=3, frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
