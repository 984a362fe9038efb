"""What the wrappers of image libraries share: values in the library's range, and masks that follow.

A library might blur or recolour a mask, or not take its type. So it moves an image of the pixels' own
coordinates instead, which then says where each pixel of the result came from.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedloom.augment.images import from_channels_last, to_channels_last
from fedloom.augment.ranges import Range, range_of
from fedloom.augment.steps import USE_PREPROCESS, Context, targets_of
from fedloom.augment.transforms.base import column_name, image_parts
from fedloom.augment.transforms.kernels import rounded, sample, working_type
from fedloom.augment.transforms.masks import (
    border_label,
    followers,
    has_shades,
    images_beside,
    nearest,
    void_of,
)
from fedloom.data.examples import Array, Examples, copy, objects
from fedloom.errors import DataError, SettingError, quoted

_UNIT = 2.0**30
"""Coordinates are scaled so that any fill colour is nothing beside them."""


class Effects(NamedTuple):
    """What a library's pipeline does, by the kinds of its parts."""

    moves: bool
    needs_range: bool
    untracked: Sequence[str]
    """The parts that may move pixels in a way that no mask can follow."""
    mask_fill: float = 0


def own_name(part: Any, *libraries: str) -> str | None:
    """The name of the part's class, if that is one of the libraries' own."""
    return type(part).__name__ if type(part).__module__.partition(".")[0] in libraries else None


def refuse_fixed(names: Iterable[str], what: str) -> None:
    if found := sorted(set(names)):
        raise SettingError(
            f"Take {' and '.join(found)} out of {what}. Evaluation is never augmented, so convert and "
            "normalise in fl.Model(preprocess=...)."
        )


def tracked(
    rows: Examples, name: str, layout: str, step: Any, effects: Effects, context: Context
) -> dict[str, str]:
    """The layout of each column that has to follow the library's moves."""
    if not (effects.moves or effects.untracked):
        return {}
    found = followers(rows, name, layout, context, named=step.column is not None)
    found.pop(getattr(step, "mask", None) or "", None)
    size = to_channels_last(rows[name], layout).shape[1:3]
    for other, axes in found.items():
        if effects.untracked:
            raise DataError(
                f"{effects.untracked[0]} may move the pixels of {quoted(name)}, and {quoted(other)} would stay behind. "
                "Use the library's single flips, turns, crops and colour steps, or a function (batch, context)."
            )
        if to_channels_last(rows[other], axes).shape[1:3] != size:
            raise DataError(
                f"{quoted(other)} has another resolution than {quoted(name)}, and would stay behind. Use built-in "
                "steps, such as fl.augment.Flip(), which move both."
            )
    return found


def coordinates(height: int, width: int) -> Array:
    """An image whose channels are x, y and 1."""
    down, across = np.indices((height, width), np.float32)
    return np.asarray(np.stack([across, down, np.ones_like(down)], axis=-1) * _UNIT)


def follow(name: str, masks: Array, images: Array, moved: Array, context: Context, fill: float = 0) -> Array:
    """`masks`, moved as the `coordinates` of their `images` were. All are batches with their channels last."""
    covered = moved[..., 2].astype(np.float64) / _UNIT
    x, y = (moved[..., axis] / _UNIT / np.maximum(covered, 0.01) for axis in (0, 1))
    x, y = x.clip(0, masks.shape[2] - 1), y.clip(0, masks.shape[1] - 1)
    outside = border_label(masks, lowest=True)
    if fill and masks.shape[3] == 1:
        outside = np.full_like(outside, np.array(fill).astype(masks.dtype))
        if (outside != fill).any():
            raise DataError(f"a mask of {masks.dtype} cannot hold the fill {fill:g}.")
    elif (void := void_of(name, masks, context)) is not None:
        outside = np.full_like(outside, void)
    result = nearest(masks, np.where(covered < 0.5, -1, x), y, outside)
    if (shaded := has_shades(name, masks, images, context)).any():
        blend = sample(np, masks[shaded], x[shaded], y[shaded]) * covered[shaded, ..., None].clip(0, 1)
        result[shaded] = rounded(np, blend, masks.dtype)
    return result


def each_image(
    batch: Examples, context: Context, step: Any, effects: Effects, change: Callable[[Examples], Examples]
) -> Examples:
    """The batch after `change`, which gets an "image", and any "coordinates" or "mask", with channels last."""
    name = column_name(batch, step.column, context)
    results: dict[str, list[Array]] = {}
    for rows, layout in image_parts(copy(batch), name, step.layout):
        layouts = tracked(rows, name, layout, step, effects, context)
        images = to_channels_last(rows[name], layout)
        if (mask := getattr(step, "mask", None)) is not None:
            layouts[mask] = _mask_layout(rows, column_name(rows, mask, context), name, layout, context)
        views = {other: to_channels_last(rows[other], axes) for other, axes in layouts.items()}
        if hasattr(step, "mask") and mask is None and context.label in views:
            mask = (
                None
                if has_shades(context.label, views[context.label], images, context).any()
                else context.label
            )
        # The libraries know bytes, and floats in 0..1.
        is_scaled = step.value_range or (effects.needs_range and images.dtype != np.uint8)
        scale = range_of(images, step.value_range) if is_scaled else None
        for row in range(len(images)):
            given = {"image": _for_library(images[row], scale, effects)}
            if mask is not None:
                given["mask"] = np.ascontiguousarray(views[mask][row], working_type(views[mask].dtype))
            if views.keys() - {mask}:
                given["coordinates"] = coordinates(*images.shape[1:3])
            made, at = {key: np.atleast_3d(a)[None] for key, a in change(given).items()}, slice(row, row + 1)
            done = {name: _from_library(made["image"], given["image"].dtype, images.dtype, scale)}
            for other, view in views.items():
                if other == mask:
                    # Whole numbers stay wide here, so that a fill which the column cannot hold is refused.
                    dtype = view.dtype if view.dtype.kind == "f" else np.dtype(np.int64)
                    done[other] = rounded(np, made["mask"], dtype)
                else:
                    fill = effects.mask_fill if other in targets_of(context) else 0
                    done[other] = follow(other, view[at], images[at], made["coordinates"], context, fill)
            for key, result in done.items():
                axes = layouts.get(key, layout)
                # A grey image that came back in colour keeps its channels, to be refused for its shape.
                axes = "HWC" if axes == "HW" and result.shape[3] != 1 else axes
                results.setdefault(key, []).append(from_channels_last(result, axes)[0])
    return batch | {key: stack_rows(made_rows, key, batch) for key, made_rows in results.items()}


def stack_rows(rows: list[Any], name: str, batch: Examples) -> Array:
    if name in batch and batch[name].dtype == object:
        return objects(rows)
    if len(shapes := {np.shape(row) for row in rows}) > 1:
        raise DataError(
            f"it returned {quoted(name)} in several shapes, such as {min(shapes)} and {max(shapes)}. A "
            f"transform keeps the shape. {USE_PREPROCESS}"
        )
    return np.stack(rows)


def _mask_layout(rows: Examples, mask: str, name: str, layout: str, context: Context) -> str:
    if (axes := images_beside(rows, name, layout, context).get(mask)) is None:
        raise DataError(
            f"the mask {quoted(mask)} has rows of shape {rows[mask].shape[1:]}, which do not fit images of shape "
            f"{rows[name].shape[1:]}. Give it their height and width."
        )
    return axes


def _for_library(image: Array, scale: Range | None, effects: Effects) -> Array:
    if scale is not None:
        shares = (image.astype(working_type(image.dtype)) - scale[0]) / (scale[1] - scale[0])
        return np.ascontiguousarray(shares, np.float32)
    as_it_is = effects.untracked or image.dtype == np.uint8
    return np.ascontiguousarray(image, image.dtype if as_it_is else working_type(image.dtype))


def _from_library(image: Array, sent: np.dtype[Any], own: np.dtype[Any], scale: Range | None) -> Array:
    """A result of another type than was sent is left so, to be refused for it."""
    if image.dtype != sent or (scale is None and sent == own):
        return image
    if scale is not None:
        image = image.astype(working_type(own)) * (scale[1] - scale[0]) + scale[0]
    if own.kind in "iu":
        image = image.clip(np.iinfo(own).min, np.iinfo(own).max)
    return np.asarray(rounded(np, image, own))
