"""A Keras preprocessing layer as a transform."""

from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any

import numpy as np

from fedloom.augment.images import (
    CHANNELS,
    from_channels_last,
    is_flat_image,
    layout_of_batch,
    to_channels_last,
)
from fedloom.augment.libraries.base import Effects, coordinates, follow, own_name, refuse_fixed, tracked
from fedloom.augment.ranges import SLACK, cast, extremes
from fedloom.augment.steps import Context, targets_of
from fedloom.augment.transforms.base import OnColumn, column_name
from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, SettingError, quoted
from fedloom.global_generators import keras_generator
from fedloom.processes import is_forked

_MOVING = {
    *("CenterCrop", "Cropping2D", "RandomCrop", "RandomFlip", "RandomPerspective", "RandomRotation"),
    *("RandomShear", "RandomTranslation", "RandomZoom", "Resizing", "ZeroPadding2D"),
}
_IN_PLACE = {
    *("AutoContrast", "Equalization", "RandomBrightness", "RandomColorDegeneration", "RandomColorJitter"),
    *("RandomContrast", "RandomErasing", "RandomGaussianBlur", "RandomGrayscale", "RandomHue", "Rescaling"),
    *("RandomInvert", "RandomPosterization", "RandomSaturation", "RandomSharpness", "Solarization"),
    *("Dropout", "GaussianDropout", "GaussianNoise", "SpatialDropout2D"),
    *("Identity", "InputLayer", "Pipeline", "Sequential"),
}


@dataclass(frozen=True)
class KerasLayer(OnColumn):
    """Runs a Keras preprocessing layer, or a model made of them, with `training=True`.

    The layer gets images in its own channel order, and masks and other images of their size move with them.
    Its `value_range` has to be the column's.
    """

    layer: Any
    _: KW_ONLY
    column: str | None = None
    layout: str | None = None

    def _check(self) -> None:
        if not hasattr(self.layer, "variables"):
            raise SettingError(f"KerasLayer needs a Keras layer, not {self.layer!r}.")
        parts = _parts(self.layer)
        names = {type(part).__name__ for part in parts}
        for name in names & {"MixUp", "CutMix", "Mosaic"}:
            ours = "MixUp" if name == "MixUp" else "CutMix"
            raise SettingError(f"Keras's {name} would mix images but not labels. Use fl.augment.{ours}.")
        ends = reduce(_rescaled, parts, np.array([[0.0], [1.0]]))
        if np.allclose(ends, [[0], [1]], atol=1e-4):
            names.discard("Rescaling")  # A later one has undone it.
        refuse_fixed(names & {"Normalization", "Rescaling"}, "the Keras layers")

    def __call__(self, batch: Examples, context: Context) -> Examples:
        if is_forked():
            raise SettingError(
                "Keras can hang in a forked process. Start the workers with spawn, as in "
                'DataLoader(..., multiprocessing_context="spawn"), or use threads.'
            )
        name = column_name(batch, self.column, context)
        given, parts = batch[name], _parts(self.layer)
        if given.dtype.kind not in "biuf":
            raise DataError(f"{quoted(name)} must hold numbers, in rows of one shape, for a Keras layer.")
        _check_range(parts, given)
        formats = {part.data_format for part in parts if hasattr(part, "data_format")}
        if len(formats) > 1:
            raise SettingError("Its layers differ in data_format. Give all of them the same.")
        own = "CHW" if formats == {"channels_first"} else "HWC"
        layout = self._layout_of(given, own)
        movers = [part for part in parts if _kind(part) in _MOVING]
        untracked = [type(part).__name__ for part in parts if _kind(part) not in _MOVING | _IN_PLACE]
        if (movers or untracked) and (self.column is None or context.masks):
            _refuse_stray_targets(batch, name, context, are_images=layout is not None)
        if layout is None:
            return batch | {name: _like(given, _run(self.layer, [self.layer], given, context.rng))}

        masks = tracked(batch, name, layout, self, Effects(bool(movers), False, untracked), context)
        images, draws = to_channels_last(given, layout), deepcopy(context.rng)
        # Keras would take a batch of grey images without a channel axis for one image.
        sent = from_channels_last(images, own) if formats else given
        result = _run(self.layer, [self.layer], sent, context.rng)
        if result.shape != sent.shape:
            return batch | {name: result}  # To be refused for its shape.
        result = from_channels_last(to_channels_last(result, own), layout) if formats else result
        changed = {name: _like(given, result)}
        if masks:
            start = from_channels_last(coordinates(*images.shape[1:3])[None].repeat(len(images), 0), own)
            moved = to_channels_last(_run(self.layer, movers, start, draws), own)
            for other, axes in masks.items():
                followed = follow(other, to_channels_last(batch[other], axes), images, moved, context)
                changed[other] = from_channels_last(followed, axes)
        return batch | changed

    def _layout_of(self, given: Array, own: str) -> str | None:
        """None if these are no images. Where the shape does not tell, the layer's own order stands."""
        row = given.shape[1:]
        if self.layout is None and len(row) not in (2, 3) and not is_flat_image(row):
            return None
        if self.layout is None and len(row) == 3 and (row[0] in CHANNELS) == (row[2] in CHANNELS):
            return own if (row[0] == row[1]) == (row[1] == row[2]) else "HWC" if row[0] == row[1] else "CHW"
        return layout_of_batch(given.shape, self.layout)


def _run(whole: Any, layers: list[Any], values: Array, rng: np.random.Generator) -> Array:
    """Some layers of `whole`, in turn. With the same `rng`, each draws the same whichever others run."""
    import keras

    result = values.astype(np.float32)
    if not whole.built:
        whole(keras.KerasTensor((None, *values.shape[1:]), "float32"))
    states = [variable for variable in whole.variables if variable.name == "seed_generator_state"]
    seeds = [(state, rng.integers(2**31, size=2).astype(state.dtype)) for state in states]
    # Code that passes no seed draws from this generator, which would stand still inside the scope.
    unseeded = keras.random.SeedGenerator(int(rng.integers(2**31)), name="global_seed_generator")
    # The layers read our seeds, and what they write is thrown away. Other threads see none of this.
    with keras_generator(unseeded), keras.StatelessScope(seeds):
        for layer in layers:
            result = layer(result, training=True)
        return np.array(keras.ops.convert_to_numpy(result))


def _parts(layer: Any) -> list[Any]:
    return [layer, *(part for inner in getattr(layer, "layers", ()) for part in _parts(inner))]


def _kind(part: Any) -> str | None:
    """The name of one of Keras's own classes, unless it computes too coarsely to move coordinates."""
    name = own_name(part, "keras")
    return None if name in _MOVING and "16" in part.compute_dtype else name


def _refuse_stray_targets(batch: Examples, name: str, context: Context, *, are_images: bool) -> None:
    """Nothing can follow a volume or a video, which has no layout here, and rows of uneven shape follow nothing."""
    for target in (each for each in (*targets_of(context), *context.masks) if each != name and each in batch):
        is_placed = batch[name].ndim > 2 or are_images
        if is_placed and np.ndim(batch[target][0]) > 1 and (batch[target].ndim == 1 or not are_images):
            raise DataError(
                f"{quoted(target)} would stay behind if {quoted(name)} moves. Move both in a function (batch, "
                f"context), or give KerasLayer column={quoted(name)} to change that alone."
            )


def _rescaled(ends: Array, part: Any) -> Array:
    return ends * np.ravel(part.scale) + np.ravel(part.offset) if _kind(part) == "Rescaling" else ends


def _check_range(parts: list[Any], given: Array) -> None:
    """Each layer's range against the values that reach it."""
    least, most = extremes(given)
    for part in parts:
        least, most = extremes(_rescaled(np.array([[least], [most]]), part))
        if len(claimed := tuple(getattr(part, "value_range", None) or ())) == 2:
            low, high = claimed
            # Standardised values lie within a few hundredths of 0..255.
            slack = SLACK * min(high - low, max(abs(least), abs(most)))
            too_small = high >= 255 and given.dtype.kind == "f" and 0 < most <= 1 + SLACK
            if too_small or least < low - slack or most > high + slack:
                raise DataError(
                    f"{type(part).__name__} expects {low:g}..{high:g}, but the values run from {least:.3g} to "
                    f"{most:.3g}. Give the layer their range, such as value_range=(0, 1)."
                )


def _like(given: Array, result: Array) -> Array:
    """Keras answers in floats. Where it rescaled, they stay floats, and are refused for their type."""
    if given.dtype.kind == "f" or not np.isfinite(result).all():
        return result
    rescaled = given.max() > 100 and np.abs(result).max() < 5 and (result != np.rint(result)).any()
    return result if rescaled else cast(result, given.dtype)
