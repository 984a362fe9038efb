"""Transforms that hide part of an image, or blend two rows and their labels."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from fedloom.augment.steps import Context
from fedloom.augment.transforms.base import BuiltIn, ImageStep, Lengths, PerImage, column_name
from fedloom.augment.transforms.kernels import rounded
from fedloom.augment.transforms.values import Fill, check_fill, fill_colours, working_type
from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, quoted, real_number


@dataclass(frozen=True)
class Cutout(PerImage):
    """Covers a box, `fraction` of the height by `fraction` of the width, with `fill`.

    Its centre is anywhere in the image, so it may overhang (DeVries and Taylor, 2017).
    """

    fraction: float
    _: KW_ONLY
    fill: Fill = "background"

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("Cutout: fraction", self.fraction, 0, 1, ends="[]")
        object.__setattr__(self, "fill", check_fill(self.fill, ("background",)))

    def change(self, images: Array, rng: np.random.Generator, compiled: bool) -> Array:
        boxes = _boxes(images, np.full(len(images), self.fraction), rng)
        return np.where(boxes, fill_colours(images, self.fill)[:, None, None], images)


@dataclass(frozen=True)
class MixUp(BuiltIn):
    """Blends each row with another of its batch, in a ratio from Beta(alpha, alpha) (Zhang et al., 2018).

    The labels are blended alike: class ids become float32 rows of one share a class. It works on tables too.
    """

    alpha: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("MixUp: alpha", self.alpha, ends="()")

    def run(self, rows: Examples, lengths: Lengths, context: Context, compiled: bool) -> None:
        values = _even_column(rows, self.column, context)
        chosen, partners = self.choose(len(values), context.rng), _partners(lengths, context.rng)
        shares = context.rng.beta(self.alpha, self.alpha, len(values)) * chosen
        rows[context.label] = _blend(_soft_labels(rows, context), partners, shares)
        values[chosen] = rounded(np, _blend(values, partners, shares)[chosen], values.dtype)


@dataclass(frozen=True)
class CutMix(ImageStep):
    """Pastes in a box from another image of the batch, of an area from Beta(alpha, alpha) (Yun et al., 2019).

    The labels are blended as in `MixUp`, by the area that was really pasted.
    """

    alpha: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("CutMix: alpha", self.alpha, ends="()")

    def run(self, rows: Examples, lengths: Lengths, context: Context, compiled: bool) -> None:
        def change(images: Array, compiled: bool) -> None:
            chosen, partners = self.choose(len(images), context.rng), _partners(lengths, context.rng)
            sides = np.sqrt(context.rng.beta(self.alpha, self.alpha, len(images))) * chosen
            boxes = _boxes(images, sides, context.rng)
            rows[context.label] = _blend(_soft_labels(rows, context), partners, boxes.mean(axis=(1, 2, 3)))
            np.copyto(images, images[partners], where=boxes)

        _even_column(rows, self.column, context)
        self.visit(rows, context, compiled, change)


def _boxes(images: Array, fractions: Array, rng: np.random.Generator) -> Array:
    """(rows, height, width, 1): true inside each image's box."""

    def span(size: int) -> Array:
        length = np.rint(fractions * size)[:, None]
        offset = np.arange(size) - (rng.integers(size, size=(len(images), 1)) - length // 2)
        return np.asarray((offset >= 0) & (offset < length))

    return np.asarray(span(images.shape[1])[:, :, None, None] & span(images.shape[2])[:, None, :, None])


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


def _even_column(rows: Examples, column: str | None, context: Context) -> Array:
    name = column_name(rows, column, context)
    if rows[name].dtype.kind not in "biuf":
        raise DataError(f"{quoted(name)} must hold numbers, in rows of one shape, for rows to be mixed.")
    return rows[name]


def _soft_labels(rows: Examples, context: Context) -> Array:
    name, classes = context.label, context.num_classes
    labels = rows.get(name)
    if labels is None or labels.dtype.kind not in "biuf":
        raise DataError(f"mixing rows mixes their labels, so it needs numbers in a column {quoted(name)}.")
    is_float = labels.dtype.kind == "f"
    if labels.shape[1:] not in ((), (1,)):
        return labels if is_float else labels.astype(np.float32)
    # With three classes or more, a single float can only be a class id.
    if is_float and (classes or 0) <= 2:
        return labels
    if classes is None:
        raise DataError(
            f"{quoted(name)} holds class ids, but the number of classes is not known. Pass num_classes=, or "
            "make the labels one-hot. If they are quantities, make them floats."
        )
    soft = labels.reshape(-1, 1) == np.arange(classes)
    unknown = labels[~soft.any(axis=1)]
    if unknown.size:
        raise DataError(f"{quoted(name)} holds {unknown.flat[0]}, but the classes are 0 to {classes - 1}.")
    return np.asarray(soft, np.float32)
