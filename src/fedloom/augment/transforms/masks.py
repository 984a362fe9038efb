"""The columns that have to move with an image: masks, weights of pixels, and other images."""

import math

import numpy as np

from fedloom.augment.images import to_channels_last
from fedloom.augment.steps import Context, columns_read, targets_of
from fedloom.augment.transforms.kernels import border_of
from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, quoted

_MOST_SCALE = 8
"""A coarser grid is more likely a detector's, whose cells hold coordinates."""
_BOX = 4
_EDGE = 1.25
"""Coordinates may lie a little outside the image."""
_MOST_IDS = 32
_JUDGED_ROWS = 256
_MOST_COORDINATES = 1024


def followers(rows: Examples, name: str, layout: str, context: Context, *, named: bool) -> dict[str, str]:
    """The layout of each column that moves with `name`. A target that may have to move, but cannot, is refused.

    A column that the user `named` moves alone, unless there is a mask.
    """
    others = [other for other, column in rows.items() if column.ndim > 1 and other != name]
    if not (others or context.masks):
        return {}
    found = images_beside(rows, name, layout, context)
    _require_masks(rows, name, found, context)
    targets = targets_of(context)
    read = [other for other in columns_read(rows, context) if other in others]
    labels = [other for other in read if other in targets or other not in context.inputs]
    if named:
        if name in targets and name not in context.inputs and found.keys() & set(context.inputs):
            raise DataError(
                f"{quoted(name)} is a target, and moves with the inputs. Leave column= out, and one step moves all."
            )
        return found if found.keys() & {*labels, *context.masks} else {}
    size = to_channels_last(rows[name], layout).shape[1:3]
    for other in (each for each in read if each not in found):
        column, first = rows[other], context._first.get(other)
        if other in labels:
            sample = first if first is not None and first.shape[1:] == column.shape[1:] else column
            held = _places_in(sample, size, layout, context._classes.get(other))
        else:
            held = "an image of another size" if _is_picture(column.shape[1:], size) else None
        if held:
            raise DataError(
                f"{quoted(other)} has rows of shape {column.shape[1:]}, which look like {held}, and would stay "
                f"behind as {quoted(name)} moves. Move both in a function (batch, context). If {quoted(other)} "
                f"does not depend on where things are in the image, give the step column={quoted(name)}."
            )
    return found


def _require_masks(rows: Examples, name: str, found: dict[str, str], context: Context) -> None:
    for mask in context.masks:
        if mask == name:
            raise DataError(
                f"{quoted(mask)} is a mask, which moves with the image. Name the image in column=."
            )
        if mask not in rows:
            raise DataError(
                f"masks= names {quoted(mask)}, but the columns are {', '.join(map(quoted, rows))}. Transforms run "
                "before preprocess, so name the column that it is made from."
            )
        if mask not in found:
            raise DataError(
                f"the mask {quoted(mask)} has rows of shape {rows[mask].shape[1:]}, which do not fit images of shape "
                f"{rows[name].shape[1:]}. Give it their height and width."
            )


def void_of(name: str, masks: Array, context: Context) -> int | None:
    """The label for what a step uncovers in this column: the one that the model ignores, where that fits."""
    label = context.ignore if name in targets_of(context) and masks.shape[3] == 1 else None
    return label if label is not None and np.array(label).astype(masks.dtype) == label else None


def remember_targets(rows: Examples, context: Context) -> None:
    """So that neither an odd batch in a late round nor a blend of labels is taken for coordinates."""
    for name in targets_of(context):
        if name in rows and name not in context._first and rows[name].ndim > 1:
            first = rows[name][:_JUDGED_ROWS]
            # Rows of zeros may be images without a box.
            if first[0].size <= _MOST_COORDINATES and first.dtype.kind in "biuf" and first.any():
                context._first[name] = first.copy()


def images_beside(rows: Examples, name: str, layout: str, context: Context) -> dict[str, str]:
    """The layout of each other column that has the image's height and width, or both at another scale."""
    found = {}
    size = to_channels_last(rows[name], layout).shape[1:3]
    for other, column in rows.items():
        if other == name or column.dtype.kind not in "biuf":
            continue
        if layout == "flat" and column.shape == rows[name].shape:
            if other in context.masks or other != context.label or column.shape[1] != context.num_classes:
                found[other] = "flat"
        elif axes := _layout_at(column.shape[1:], size, layout):
            found[other] = axes
    return found


def has_shades(name: str, masks: Array, images: Array, context: Context) -> Array:
    """For each row, whether its values may be blended. Those of a column that the model calls a mask never are.

    That takes two of three signs: it has fractions, it has many values, it is a copy of the image.
    """
    if name in context.masks:
        return np.zeros(len(masks), bool)
    flat = masks.reshape(len(masks), -1)
    signs = np.zeros(len(masks), int)
    if masks.dtype.kind == "f":
        signs += (np.abs(flat - np.rint(flat)) > 0).any(axis=1)
    if masks.shape == images.shape and masks.dtype == images.dtype:
        signs += (masks == images).all(axis=(1, 2, 3))
    for row in np.flatnonzero(signs == 1):
        signs[row] += len(np.unique(flat[row])) > _MOST_IDS
    return signs > 1


def nearest(masks: Array, x: Array, y: Array, fill: Array | None) -> Array:
    """The pixels nearest to these places. Outside lies `fill`, (rows, channels), or without it the edge."""
    count, height, width, _ = masks.shape
    across, down = (np.floor(place + 0.5).astype(np.intp) for place in (x, y))
    left, top = across.clip(0, width - 1), down.clip(0, height - 1)
    picked = masks[np.arange(count)[:, None, None], top, left]
    inside = ((left == across) & (top == down))[..., None]
    return np.asarray(picked if fill is None else np.where(inside, picked, fill[:, None, None]))


def border_label(masks: Array, *, lowest: bool) -> Array:
    """(rows, channels): the lowest or the median label on each mask's border. A one-hot pixel is kept whole."""
    border = border_of(masks)
    order = np.argsort(border @ np.arange(1.0, border.shape[2] + 1), axis=1)
    return np.asarray(border[np.arange(len(masks)), order[:, 0 if lowest else order.shape[1] // 2]])


def _layout_at(row: tuple[int, ...], size: tuple[int, ...], layout: str) -> str | None:
    sizes = {"HW": row} if len(row) == 2 else {"HWC": row[:2], "CHW": row[1:]} if len(row) == 3 else {}
    fitting = [axes for axes, own in sizes.items() if own == size] or [
        axes for axes, own in sizes.items() if _is_scaled(*sorted((own, size)))
    ]
    return layout if layout in fitting else next(iter(fitting), None)


def _is_scaled(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    scales = range(2, _MOST_SCALE + 1)
    return min(small) > _BOX and any(large == (small[0] * scale, small[1] * scale) for scale in scales)


def _is_picture(row: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether these rows have the image's proportions."""
    sides = (row[:2], row[-2:]) if len(row) in (2, 3) else ()
    return any(min(height, width) > _BOX and height * size[1] == width * size[0] for height, width in sides)


def _places_in(labels: Array, size: tuple[int, ...], layout: str, classes: int | None) -> str | None:
    """What these labels seem to be, if that depends on where things are in an image of this size."""
    row = [length for length in labels.shape[1:] if length != 1]
    if not row or labels.dtype.kind not in "biuf" or not labels.size:
        return None
    values = np.nan_to_num(labels.reshape(len(labels), *row).astype(np.float64))
    in_unit = values.min() >= 0 and values.max() <= 1
    if len(row) <= 2 and in_unit and np.abs(values.sum(axis=-1) - 1).max() < 1e-3:
        return None
    if len(row) > 1:
        return "boxes, keypoints or a mask of another size"
    if row[0] in (math.prod(size), 3 * math.prod(size)):
        return "a flattened image"
    if layout == "HW" and row[0] in size:
        return "a label for each position"
    # Several labels a row that were smoothed or mixed are all equally far from 0 or 1.
    doubt = np.minimum(values, 1 - values)
    if classes or (in_unit and (np.minimum(doubt, doubt.max(axis=1, keepdims=True) - doubt) < 1e-4).all()):
        return None
    whole = (values == np.rint(values)).all(axis=0)
    paired = row[0] % 2 == 0 or (row[0] == _BOX + 1 and whole[[0, -1]].any())  # A box may have its class.
    pixels = values[:, ~whole] if row[0] % 2 and not whole.all() else values
    in_shares = pixels.max() <= _EDGE and not whole.all()
    in_pixels = min(size) / 4 < pixels.max() <= _EDGE * max(size)
    return "coordinates" if paired and values.min() >= -_EDGE and (in_shares or in_pixels) else None
