"""An Albumentations pipeline as a transform."""

import random
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from fedloom.augment.libraries.base import Effects, each_image, own_name, refuse_fixed
from fedloom.augment.ranges import Range
from fedloom.augment.steps import Context
from fedloom.augment.transforms.base import OnColumn
from fedloom.augment.transforms.masks import void_of
from fedloom.data.examples import Examples
from fedloom.errors import DataError, SettingError
from fedloom.global_generators import SEEDING, seeded_numpy, seeded_python

_NEAREST = 0
_FIXED = {"Normalize", "ToTensorV2"}
_FOR_ANY_RANGE = {"Blur", "ChannelDropout", "ChannelShuffle", "NoOp"}
"""Besides the spatial transforms."""
_BY_VALUE = {"MaskDropout", "Morphological"}
_KNOWN_KINDS = "BaseCompose", "DualTransform", "ImageOnlyTransform"


@dataclass(frozen=True)
class Albumentations(OnColumn):
    """Runs a pipeline of Albumentations 2 on each image. Masks and other images of its size move with it.

    `mask` names the column that the pipeline gets as its own `mask`: by default the labels, if they are one.
    With a `value_range`, the pipeline gets floats in 0..1, and its result is mapped back.

    While steps of your own run in it, `random` and NumPy's global generator are seeded, so no other thread should
    draw from them.
    """

    pipeline: Any
    _: KW_ONLY
    column: str | None = None
    mask: str | None = None
    layout: str | None = None
    value_range: Range | None = None

    def _check(self) -> None:
        if not hasattr(self.pipeline, "set_random_state"):
            raise SettingError("Albumentations needs a transform or Compose of Albumentations 2.0 or later.")
        refuse_fixed({type(part).__name__ for part in _nested(self.pipeline)} & _FIXED, "the pipeline")

    def __call__(self, batch: Examples, context: Context) -> Examples:
        parts, seed = _nested(self.pipeline), context.rng.bytes(8)
        with SEEDING, ExitStack() as restore:
            if any(_is_a(part, "Lambda") or not own_name(part, "albumentations") for part in parts):
                # A user's own part draws from the global generators.
                restore.enter_context(seeded_python(seed[::-1]))
                restore.enter_context(seeded_numpy(int.from_bytes(seed[:4])))
            for part in reversed(parts):  # The outermost is put back first, since it sets those within.
                restore.callback(part.set_random_state, part.random_generator, part.py_random)
            for part in parts if context.masks else ():
                _set_for_now(restore, part, "mask_interpolation", _NEAREST)
                _set_for_now(restore, part, "fill_mask", _fill_of(part, batch, context))
            self.pipeline.set_random_state(context.rng, random.Random(seed))
            return each_image(batch, context, self, _effects(parts), partial(self._change, parts))

    def _change(self, parts: list[Any], given: Examples) -> Examples:
        arrays = {"image": given["image"]}
        if "mask" in given:
            arrays["mask"] = given["mask"][..., 0] if given["mask"].shape[2] == 1 else given["mask"]
        if "coordinates" not in given:
            result = self.pipeline(**arrays)
            return {key: result[key] for key in arrays}
        with ExitStack() as restore:
            for part in parts:
                if type(part).__name__ in _BY_VALUE:
                    raise DataError(
                        f"{type(part).__name__} goes by a mask's own values, so only one mask can follow it, and "
                        "no second image. Leave it out, or call it in a function (batch, context)."
                    )
                interpolates = hasattr(part, "interpolation") and hasattr(part, "mask_interpolation")
                if interpolates and "mask" not in given:
                    # The coordinates then fall between pixels, so a second image is sampled just as the first.
                    _set_for_now(restore, part, "mask_interpolation", part.interpolation)
            result = self.pipeline(**arrays, masks=given["coordinates"][None])
        return {key: result[key] for key in arrays} | {"coordinates": result["masks"][0]}


def _set_for_now(restore: ExitStack, part: Any, name: str, value: object) -> None:
    if hasattr(part, name):
        restore.callback(setattr, part, name, getattr(part, name))
        setattr(part, name, value)


def _fill_of(part: Any, batch: Examples, context: Context) -> object:
    """The label that the model ignores takes the place of the library's default, which is a class."""
    own, labels = getattr(part, "fill_mask", None), batch.get(context.label)
    if own != 0 or labels is None or context.label not in context.masks:
        return own
    return void_of(context.label, np.asarray(labels[0]).reshape(1, -1, 1, 1), context) or 0


def _nested(pipeline: Any) -> list[Any]:
    """A pipeline and all that it holds, outermost first."""
    held = pipeline.transforms if _is_a(pipeline, "BaseCompose") else ()
    return [pipeline, *(part for inner in held for part in _nested(inner))]


def _effects(parts: list[Any]) -> Effects:
    spatial = [part for part in parts if _is_a(part, "DualTransform") and not _is_a(part, "NoOp")]
    colours = {own_name(part, "albumentations") for part in parts if _is_a(part, "ImageOnlyTransform")}
    unknown = [part for part in parts if _is_a(part, "Lambda") or not _is_a(part, *_KNOWN_KINDS)]
    # ToFloat is told the range itself.
    needs_range = bool(colours - {None, *_FOR_ANY_RANGE}) and "ToFloat" not in colours
    fill = next(filter(None, (getattr(part, "fill_mask", 0) for part in spatial)), 0)
    return Effects(bool(spatial), needs_range, [type(part).__name__ for part in unknown], fill)


def _is_a(part: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(part).__mro__)
