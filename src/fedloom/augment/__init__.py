"""Change and add examples.

A transform, `(batch, context) -> batch`, is drawn afresh each time a row is trained on. An adder,
`(examples, context) -> extra rows`, runs once for a client in a round, before the transforms.

The built-in transforms keep each row's type and range, and all but `Patch` its shape. They share these arguments:

- `p`: the probability that a row is changed.
- `column`: the column to change. By default, the model's first input. Masks move with it.
- `layout`: the axes of one image, "HW", "HWC" or "CHW". By default, the shape tells.
- `fill`: what uncovered pixels become: "background" (the median of the image's border), a number, one number
  a channel, or, except in `Cutout`, "edge" (the nearest pixel).
- `value_range`: black and white. By default, 0..1 for floats, 0..255 for uint8 and 0..65535 for uint16.

When a step moves pixels, every other column with the image's height and width moves too. A column that the model
lists in `masks`, or that has integers or at most 32 values, takes the nearest pixel. A target that looks like boxes
or keypoints is refused: move it in a function of your own, or pass `column=` to say that it does not depend on
position. Values are never changed, so a target that a flip would negate, such as a steering angle, needs your own
function too. Consecutive geometric steps become one bilinear warp.

Your own transform gets a copy of the batch, and returns every column with the same shape and type. It may add numeric
columns only if the algorithm has an objective. Resizing and normalizing belong in `Model(preprocess=...)`.
"""

from fedloom.augment.adders.copies import Oversample, Share, Undersample
from fedloom.augment.adders.generate import Generate
from fedloom.augment.adders.smote import Smote
from fedloom.augment.augmenter import Augmenter
from fedloom.augment.functions import Add, EachExample
from fedloom.augment.libraries.albumentations import Albumentations
from fedloom.augment.libraries.keras import KerasLayer
from fedloom.augment.libraries.torchvision import Torchvision
from fedloom.augment.steps import Adder, Context, Once, Only, Step, Transform
from fedloom.augment.transforms.colour import Brightness, Contrast, Hue, Noise, Saturation
from fedloom.augment.transforms.geometry import Crop, Flip, Rotate, Shift, Zoom
from fedloom.augment.transforms.mixing import CutMix, Cutout, MixUp
from fedloom.augment.transforms.patches import Patch
from fedloom.augment.view import apply, plot

__all__ = [
    "Add",
    "Adder",
    "Albumentations",
    "Augmenter",
    "Brightness",
    "Context",
    "Contrast",
    "Crop",
    "CutMix",
    "Cutout",
    "EachExample",
    "Flip",
    "Generate",
    "Hue",
    "KerasLayer",
    "MixUp",
    "Noise",
    "Once",
    "Only",
    "Oversample",
    "Patch",
    "Rotate",
    "Saturation",
    "Share",
    "Shift",
    "Smote",
    "Step",
    "Torchvision",
    "Transform",
    "Undersample",
    "Zoom",
    "apply",
    "plot",
]
