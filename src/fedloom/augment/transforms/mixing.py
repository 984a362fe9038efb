"""Transforms that hide part of an image, or blend two rows and their labels."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from fedloom.augment.images import is_flat_image, to_channels_last
from fedloom.augment.steps import Context, targets_of
from fedloom.augment.transforms.base import BuiltIn, Fill, Lengths, PerImage, column_name, image_parts
from fedloom.augment.transforms.kernels import fill_colours, rounded, working_type
from fedloom.augment.transforms.masks import followers, images_beside
from fedloom.data.examples import Array, Examples
from fedloom.data.limits import MAX_CLASSES
from fedloom.errors import DataError, quoted, real_number, whole_number


@dataclass(frozen=True)
class Cutout(PerImage):
    """Covers a box, `fraction` of the height by `fraction` of the width, with `fill`.

    Its centre is anywhere in the image, so it may overhang (DeVries and Taylor, 2017).
    """

    fraction: float
    _: KW_ONLY
    fill: Fill = "background"
    _fills = ("background",)

    def _check(self) -> None:
        real_number("Cutout: fraction", self.fraction, 0, 1, ends="[]")

    def change(self, images: Array, rng: np.random.Generator, compiled: bool) -> Array:
        boxes = _boxes(images, np.full(len(images), self.fraction), rng)
        return np.where(boxes, fill_colours(images, self.fill)[:, None, None], images)


@dataclass(frozen=True)
class MixUp(BuiltIn):
    """Blends each row with another of its batch, in a ratio from Beta(alpha, alpha) (Zhang et al., 2018).

    Every input, target and sample weight is blended alike: class ids become float32 rows of one share a class.
    It works on tables too.

    A row of weight 0 is mixed with no other. Integer inputs that are not images are refused, since ids cannot be
    averaged.
    """

    alpha: float = 0.2

    def _check(self) -> None:
        real_number("MixUp: alpha", self.alpha, ends="()")

    def run(self, rows: Examples, lengths: Lengths, context: Context) -> None:
        name = _even_column(rows, self.column, context)
        chosen, partners = self.choose(len(rows[name]), context.rng), _partners(lengths, context.rng)
        shares = context.rng.beta(self.alpha, self.alpha, len(partners)) * chosen
        shares *= _have_weight(rows, partners, context)
        mixed = _mixed_columns(rows, name, context)
        if context.masks:
            raise DataError(f"a blend of two images has no mask {quoted(context.masks[0])}. Use CutMix.")
        _blend_columns(rows, mixed, name, partners, shares, context)


@dataclass(frozen=True)
class CutMix(BuiltIn):
    """Pastes in a box from another image of the batch, of an area from Beta(alpha, alpha) (Yun et al., 2019).

    Masks get the same box. Other labels are blended as in `MixUp`, by the area that was really pasted.
    """

    alpha: float = 1.0
    _: KW_ONLY
    layout: str | None = None

    def _check(self) -> None:
        real_number("CutMix: alpha", self.alpha, ends="()")

    def run(self, rows: Examples, lengths: Lengths, context: Context) -> None:
        name = _even_column(rows, self.column, context)
        _, layout = next(image_parts(rows, name, self.layout))
        images = to_channels_last(rows[name], layout)
        chosen, partners = self.choose(len(images), context.rng), _partners(lengths, context.rng)
        sides = np.sqrt(context.rng.beta(self.alpha, self.alpha, len(images))) * chosen
        boxes = _boxes(images, sides * _have_weight(rows, partners, context), context.rng)
        mixed = _mixed_columns(rows, name, context)
        pasted = followers(rows, name, layout, context, named=self.column is not None) | {name: layout}
        beside = images_beside(rows, name, layout, context)
        pasted |= {key: axes for key, axes in beside.items() if key in mixed}
        blended = [key for key in mixed if key not in pasted]
        _blend_columns(rows, blended, name, partners, boxes.mean(axis=(1, 2, 3)), context)
        for key, axes in pasted.items():
            view = to_channels_last(rows[key], axes)
            np.copyto(view, view[partners], where=_resized(boxes, view))


def _boxes(images: Array, fractions: Array, rng: np.random.Generator) -> Array:
    """(rows, height, width, 1): true inside each image's box."""

    def span(size: int) -> Array:
        length = np.rint(fractions * size)[:, None]
        offset = np.arange(size) - (rng.integers(size, size=(len(images), 1)) - length // 2)
        return np.asarray((offset >= 0) & (offset < length))

    return np.asarray(span(images.shape[1])[:, :, None, None] & span(images.shape[2])[:, None, :, None])


def _resized(boxes: Array, images: Array) -> Array:
    for axis in 1, 2:
        if (size := images.shape[axis]) != boxes.shape[axis]:
            boxes = boxes.take((2 * np.arange(size) + 1) * boxes.shape[axis] // (2 * size), axis)
    return boxes


def _partners(lengths: Lengths, rng: np.random.Generator) -> Array:
    """For each row, another of the same batch: the next in a random ring. A lone row gets itself."""
    sizes = np.asarray(lengths)
    ends = np.cumsum(sizes)
    ring = np.lexsort((rng.random(ends[-1]), np.repeat(ends, sizes)))
    following = np.arange(1, len(ring) + 1)
    following[ends[sizes > 0] - 1] -= sizes[sizes > 0]
    partners = np.empty_like(ring)
    partners[ring] = ring[following]
    return partners


def _blend(values: Array, partners: Array, shares: Array) -> Array:
    own = values.astype(working_type(values.dtype), copy=False)
    share = shares.astype(own.dtype).reshape(-1, *[1] * (own.ndim - 1))
    return np.where(share == 0, own, own + (own[partners] - own) * share)


def _even_column(rows: Examples, column: str | None, context: Context) -> str:
    name = column_name(rows, column, context)
    if rows[name].dtype.kind not in "biuf":
        raise DataError(f"{quoted(name)} must hold numbers, in rows of one shape, for rows to be mixed.")
    return name


def _mixed_columns(rows: Examples, name: str, context: Context) -> list[str]:
    labels = [*targets_of(context), *filter(None, [context.sample_weight])]
    for label in labels:
        if label not in rows or rows[label].dtype.kind not in "biuf":
            raise DataError(
                f"mixing rows mixes their labels, so it needs numbers, in rows of one shape, in a column "
                f"{quoted(label)}. If preprocess makes it, make it with clients.map instead."
            )
    # Where preprocess makes the one input, it is the named column's.
    inputs = context.inputs if name in context.inputs or len(context.inputs) > 1 else ()
    for other in inputs:
        if other not in rows:
            raise DataError(
                f"every input has to be mixed, but there is no column {quoted(other)}. If preprocess makes it, "
                "make it with clients.map instead."
            )
    return list(dict.fromkeys([name, *(_even_column(rows, other, context) for other in inputs), *labels]))


def _have_weight(rows: Examples, partners: Array, context: Context) -> Array | bool:
    """For each row, whether it and its partner both count. A row of weight 0 must not lend its label."""
    weights = rows.get(context.sample_weight or "")
    if weights is None or weights.dtype.kind not in "biuf":
        return True
    counts = np.asarray(weights.reshape(len(weights), -1).any(axis=1))
    return np.asarray(counts & counts[partners])


def _blend_columns(
    rows: Examples, names: list[str], image: str, partners: Array, shares: Array, context: Context
) -> None:
    blends = {}
    for name in names:
        values = rows[name]
        # An autoencoder's target may be a copy of its input.
        is_alike = values.ndim > 2 and values.dtype == rows[image].dtype
        if name == image or name in context.inputs or (is_alike and np.array_equal(values, rows[image])):
            _check_quantities(values, name)
            blends[name] = rounded(np, _blend(values, partners, shares), values.dtype)
        else:
            values = values if name == context.sample_weight else _soft_labels(values, name, context)
            blends[name] = _blend(values, partners, shares)
    rows |= blends


def _check_quantities(values: Array, name: str) -> None:
    is_image = values.ndim > 2 or (values.dtype == np.uint8 and is_flat_image(values.shape[1:]))
    if values.dtype.kind != "f" and not is_image:
        raise DataError(
            f"{quoted(name)} holds whole numbers that may be tokens or codes, and a blend of two ids is a third "
            "that means something else. If they are quantities, make them floats with clients.map."
        )


def _soft_labels(labels: Array, name: str, context: Context) -> Array:
    """The labels in a form that can be blended."""
    told = context._classes.get(name)
    classes = told or (context.num_classes if name == context.label else None)
    if context.ignore is not None and (labels == context.ignore).any():
        raise DataError(f"{quoted(name)} has the ignored label {context.ignore}, which cannot be blended.")
    is_float, are_shares = labels.dtype.kind == "f", bool(((labels >= 0) & (labels <= 1)).all())
    if labels.shape[1:] not in ((), (1,)):
        are_ids = told is not None and not any(np.allclose(labels.sum(a), 1, atol=1e-3) for a in (1, -1))
        if are_ids or not (is_float or are_shares):
            raise DataError(
                f"{quoted(name)} holds several class ids a row, and a blend of two ids is another class. Make "
                "them one-hot, or floats if they are quantities. For masks, use CutMix."
            )
        return labels if is_float else labels.astype(np.float32)
    # With three classes or more, a single float can only be a class id.
    if is_float and told is None and (classes or 0) <= 2:
        return labels
    if classes is None and are_shares and name in context._classes:
        return labels.astype(np.float32)
    if classes is None:
        raise DataError(
            f"{quoted(name)} holds class ids, but the number of classes is not known. Pass num_classes=, or "
            "make the labels one-hot. If they are quantities, make them floats."
        )
    soft = labels.reshape(-1, 1) == np.arange(whole_number("The number of classes", classes, 1, MAX_CLASSES))
    unknown = labels[~soft.any(axis=1)]
    if unknown.size:
        raise DataError(f"{quoted(name)} holds {unknown.flat[0]}, but the classes are 0 to {classes - 1}.")
    return np.asarray(soft, np.float32)
