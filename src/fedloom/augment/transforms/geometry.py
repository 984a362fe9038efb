"""Transforms that move pixels. Consecutive ones multiply their matrices, and sample the image once."""

import numbers
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fedloom.augment.images import to_channels_last
from fedloom.augment.steps import Context
from fedloom.augment.transforms.base import BuiltIn, Fill, Lengths, check_factors, column_name, image_parts
from fedloom.augment.transforms.kernels import fill_colours, places, run_kernel, warp, working_type
from fedloom.augment.transforms.masks import border_label, followers, has_shades, nearest, void_of
from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, SettingError, real_number, whole_number

_IDENTITY = np.eye(3)[None]
_USUAL_PADDING = 4


@dataclass(frozen=True, kw_only=True)
class Geometric(BuiltIn):
    """A step that is a matrix from a pixel's place in the result to its place in the original."""

    layout: str | None = None

    def run(self, rows: Examples, lengths: Lengths, context: Context) -> None:
        move([self], rows, [context])

    @abstractmethod
    def draw(self, matrices: Array, height: int, width: int, rng: np.random.Generator) -> None:
        """Write a draw into each identity matrix. They act on (x, y, 1), measured from the image's centre."""


@dataclass(frozen=True, kw_only=True)
class Uncovering(Geometric):
    """A step that can bring in pixels from beyond the image, which take the value `fill`."""

    fill: Fill = "background"


@dataclass(frozen=True)
class Flip(Geometric):
    """Mirrors half of the images, exactly. `direction` is "horizontal" (left for right) or "vertical"."""

    direction: str = "horizontal"
    _: KW_ONLY
    p: float = 0.5

    def _check(self) -> None:
        if self.direction not in ("horizontal", "vertical"):
            raise SettingError(
                f'Flip: direction must be "horizontal" or "vertical", not {self.direction!r}. '
                "For a probability, pass p=."
            )

    def draw(self, matrices: Array, height: int, width: int, rng: np.random.Generator) -> None:
        axis = int(self.direction == "vertical")
        matrices[:, axis, axis] = -1


@dataclass(frozen=True)
class Rotate(Uncovering):
    """Turns about the centre by up to `degrees` either way, or by (low, high) degrees anticlockwise."""

    degrees: float | tuple[float, float]

    def _check(self) -> None:
        _interval("Rotate: degrees", self.degrees, 360)

    def draw(self, matrices: Array, height: int, width: int, rng: np.random.Generator) -> None:
        angles = np.radians(rng.uniform(*_ends(self.degrees), len(matrices)))
        # Rounded, so that quarter turns are exact.
        cos, sin = np.rint(np.array([np.cos(angles), np.sin(angles)]) * 2.0**48) / 2.0**48
        matrices[:, 0, 0] = matrices[:, 1, 1] = cos
        matrices[:, 0, 1], matrices[:, 1, 0] = -sin, sin


@dataclass(frozen=True)
class Shift(Uncovering):
    """Moves by up to `fraction` of the width and of the height, or by (low, high) to the right and down."""

    fraction: float | tuple[float, float]

    def _check(self) -> None:
        _interval("Shift: fraction", self.fraction, 1)

    def draw(self, matrices: Array, height: int, width: int, rng: np.random.Generator) -> None:
        matrices[:, :2, 2] = rng.uniform(*_ends(self.fraction), (len(matrices), 2)) * (-width, -height)


@dataclass(frozen=True)
class Zoom(Uncovering):
    """Magnifies about the centre by a factor from `low` to `high`. Under 1, the image shrinks."""

    low: float
    high: float

    def _check(self) -> None:
        check_factors(self, ends="()")

    def draw(self, matrices: Array, height: int, width: int, rng: np.random.Generator) -> None:
        matrices[:, 0, 0] = matrices[:, 1, 1] = 1 / rng.uniform(self.low, self.high, len(matrices))


@dataclass(frozen=True)
class Crop(Uncovering):
    """Pads each side with `padding` pixels, and cuts out a window of the original size at random."""

    padding: int

    def _check(self) -> None:
        whole_number("Crop: padding", self.padding, 0)

    def draw(self, matrices: Array, height: int, width: int, rng: np.random.Generator) -> None:
        if self.padding > max(_USUAL_PADDING, min(height, width) // 2):
            raise DataError(
                f"padding={self.padding} would leave little or nothing of an image of {height} by {width}. It "
                "is the pixels added to each side, such as 4, and not the size of the window."
            )
        matrices[:, :2, 2] = rng.integers(-self.padding, self.padding + 1, (len(matrices), 2))


def fuses(steps: Sequence[object]) -> bool:
    """Whether these can be one warp."""
    moves = [step for step in steps if isinstance(step, Geometric)]
    fills = {step.fill for step in moves if isinstance(step, Uncovering)}
    return len(moves) == len(steps) and len({(s.column, s.layout) for s in moves}) == 1 and len(fills) <= 1


def move(steps: Sequence[Geometric], rows: Examples, contexts: Sequence[Context]) -> None:
    """Apply steps that fuse, in place, to the images and their masks. Each draws from its own context."""
    fill = next((step.fill for step in steps if isinstance(step, Uncovering)), None)
    name = column_name(rows, steps[0].column, contexts[0])
    for part, layout in image_parts(rows, name, steps[0].layout):
        images = to_channels_last(part[name], layout)
        count, height, width, _ = images.shape
        beside = followers(part, name, layout, contexts[0], named=steps[0].column is not None)
        total, moved = _IDENTITY, np.zeros(count, bool)
        for step, context in zip(steps, contexts, strict=True):
            chosen = None if step.p == 1 else step.choose(count, context.rng)
            matrices = _IDENTITY.repeat(count, axis=0)
            step.draw(matrices, height, width, context.rng)
            if chosen is not None:
                matrices, moved = np.where(chosen[:, None, None], matrices, _IDENTITY), moved | chosen
            total = matrices if total is _IDENTITY else total @ matrices
        masks = {other: to_channels_last(part[other], axes) for other, axes in beside.items()}
        if fill is None:
            for each in images, *masks.values():
                _mirror(each, total)
            continue
        # Images of uneven size would each need compiling.
        compiles = contexts[0]._compiles and part is rows
        at = slice(None) if any(step.p == 1 for step in steps) else moved
        if len(total[at]):
            for other, mask in masks.items():
                mask[at] = _warp_mask(other, mask[at], images[at], total[at], fill, compiles, contexts[0])
            images[at] = _warp(images[at], total[at], fill, compiles)


def _mirror(images: Array, matrices: Array) -> None:
    for axis, mirrored in ((2, matrices[:, 0, 0] < 0), (1, matrices[:, 1, 1] < 0)):
        # Several times quicker than a reversed slice, which copies one channel at a time.
        images[mirrored] = images[mirrored].take(np.arange(images.shape[axis])[::-1], axis)


def _warp(images: Array, matrices: Array, fill: Fill, compiled: bool) -> Array:
    from_corner = _from_corner(matrices, images).astype(working_type(images.dtype))
    colours = [] if fill == "edge" else [fill_colours(images, fill)]
    return run_kernel(warp, compiled, images, from_corner, *colours)


def _warp_mask(
    name: str, masks: Array, images: Array, matrices: Array, fill: Fill, compiled: bool, context: Context
) -> Array:
    """Labels are never blended. Uncovered pixels get the ignored one, or else one that the mask has."""
    matrices = matrices.copy()
    matrices[:, :2, 2] *= masks.shape[1] / images.shape[1]
    shaded, is_colour = has_shades(name, masks, images, context), not isinstance(fill, str)
    result = np.empty_like(masks)
    if shaded.any():
        alike = (masks.shape[3], masks.dtype) == (images.shape[3], images.dtype)
        own_fill = "background" if is_colour and not alike else fill
        result[shaded] = _warp(masks[shaded], matrices[shaded], own_fill, compiled)
    if not shaded.all():
        labels, from_corner = masks[~shaded], _from_corner(matrices[~shaded], masks).astype(np.float32)
        outside = None if fill == "edge" else border_label(labels, lowest=is_colour)
        if outside is not None and (void := void_of(name, masks, context)) is not None:
            outside = np.full_like(outside, void)
        result[~shaded] = nearest(labels, *places(np, from_corner, *masks.shape[1:3]), outside)
    return result


def _from_corner(matrices: Array, images: Array) -> Array:
    centre = np.array([images.shape[2] - 1, images.shape[1] - 1]) / 2
    moved = matrices[:, :2].copy()
    moved[:, :, 2] += centre - matrices[:, :2, :2] @ centre
    return moved


def _ends(setting: Any) -> tuple[float, float]:
    return setting if isinstance(setting, tuple | list) else (-setting, setting)  # type: ignore[return-value]


def _interval(name: str, setting: object, limit: float) -> None:
    if isinstance(setting, numbers.Real):
        real_number(name, setting, 0, limit, ends="[]")
    elif isinstance(setting, tuple | list) and len(setting) == 2:
        low = real_number(name, setting[0], -limit, limit, ends="[]")
        real_number(f"{name}'s upper end", setting[1], low, limit, ends="[]")
    else:
        raise SettingError(f"{name} must be a number or a pair (low, high), not {setting!r}.")
