"""Training on small parts of large images."""

from collections import defaultdict
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fedloom.augment.images import from_channels_last, to_channels_last
from fedloom.augment.steps import Context
from fedloom.augment.transforms.base import BuiltIn, Lengths, column_name, image_parts
from fedloom.augment.transforms.masks import followers
from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, SettingError, quoted, whole_number


@dataclass(frozen=True)
class Patch(BuiltIn):
    """Cuts a patch of `size`, a side or (height, width), from a random place in each image and in its masks.

    It is the one transform that changes a row's shape. Evaluation gets whole images, so the network has to take
    both sizes, as one made of convolutions does.
    """

    size: int | tuple[int, int]
    _: KW_ONLY
    layout: str | None = None

    def _check(self) -> None:
        sides = self.size if isinstance(self.size, list | tuple) and len(self.size) == 2 else (self.size,) * 2
        object.__setattr__(self, "size", tuple(whole_number("Patch: size", side) for side in sides))
        if self.p != 1:
            raise SettingError("Patch takes no p: the rows of a batch need one size.")

    def run(self, rows: Examples, lengths: Lengths, context: Context) -> None:
        assert isinstance(self.size, tuple)
        name, (height, width) = column_name(rows, self.column, context), self.size
        patches = defaultdict[str, list[Array]](list)
        for part, layout in image_parts(rows, name, self.layout):
            count, *whole, _ = to_channels_last(part[name], layout).shape
            if whole[0] < height or whole[1] < width:
                raise DataError(
                    f"a patch of {height} by {width} does not fit an image of {whole[0]} by {whole[1]}."
                )
            corners = context.rng.integers(0, np.subtract(whole, self.size) + 1, (count, 2))
            beside = followers(part, name, layout, context, named=self.column is not None)
            for key, axes in (beside | {name: layout}).items():
                images = to_channels_last(part[key], axes)
                if list(images.shape[1:3]) != whole:
                    raise DataError(
                        f"{quoted(key)} has another resolution than {quoted(name)}. Give them one."
                    )
                cut = [images[row, y : y + height, x : x + width] for row, (y, x) in enumerate(corners)]
                patches[key].append(from_channels_last(np.stack(cut), axes))
        rows |= {key: np.concatenate(parts) for key, parts in patches.items()}
