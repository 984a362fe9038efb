"""A conditional GAN for images and tables."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import jax
import numpy as np

from fedloom import seeds
from fedloom.augment.adders.columns import features_of, row_classes
from fedloom.augment.adders.inference import Network
from fedloom.augment.adders.ranges import cast, usual_range
from fedloom.data.examples import Array, Examples, as_examples, count_rows
from fedloom.data.federation import Federation
from fedloom.errors import DataError, ModelError, SettingError, quoted, whole_number
from fedloom.generative import storage
from fedloom.generative.networks import generate, keras_image_generator
from fedloom.generative.scaling import SCALINGS, ImageScaling, Scaling
from fedloom.generative.training import train_on_pool
from fedloom.progress import progress as progress_bar
from fedloom.trees import Tree

_FLAT_IMAGE_PIXELS = 256
_generate = jax.jit(generate, static_argnums=3)


@dataclass(frozen=True, eq=False)
class ConditionalGAN:
    """Makes rows of a chosen class, in the shape, type and range of the pool that it was trained on.

    Get one from `train` or `load`, and give it to `augment.Generate`. The design is Mirza and Osindero's
    (2014), with dense layers, so it suits tables and small images.
    """

    labels: tuple[int, ...]
    """The classes that it can make: those that the pool had."""
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scaling: Scaling = field(repr=False)
    weights: Tree = field(repr=False)
    """The generator's weights. The discriminator is not kept."""

    @classmethod
    def train(
        cls,
        pool: Examples,
        *,
        steps: int = 2000,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        kind: Literal["image", "table"] | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Train on a pool of labelled rows. Every class gets equal attention, however rare.

        A GAN can repeat what it has seen, so the pool must be public, and apart from the test data.

        Args:
            pool: Examples with numbers in `column`, and class ids or one-hot rows in `label`.
            steps: How many batches of 64 rows each network trains on.
            kind: "image" puts all values on one scale; "table" gives each feature its own. By default, rows
                with several axes are images, and so are long flat rows in 0..1, -1..1 or 0..255.
            progress: Whether to show a bar. By default, on a terminal and in a notebook.
        """
        steps, rng = whole_number("steps", steps), seeds.rng(seed, "gan/train")
        if kind not in (None, *SCALINGS):
            raise SettingError(f'kind must be "image" or "table", not {kind!r}.')
        rows, row_labels = _read_pool(pool, column, label)
        labels, classes = np.unique(row_labels, return_inverse=True)
        flat = rows.reshape(len(rows), -1)
        scaling = SCALINGS[kind or _kind_of(rows)].fit(flat, classes)
        with progress_bar("Training the GAN", steps, show=progress) as advance:
            weights = train_on_pool(scaling.encode(flat, rng), classes, scaling.bounded, steps, rng, advance)
        if not all(np.isfinite(weight).all() for weight in weights.values()):
            raise ModelError(f"The GAN's weights are not finite. Look for huge values in {quoted(column)}.")
        return cls(tuple(labels.tolist()), rows.shape[1:], rows.dtype, scaling, weights)

    def sample(self, labels: Sequence[int] | Array, seed: int = 0) -> Array:
        """One new row for each label."""
        return self(labels, seeds.rng(seed, "gan/sample"))

    def __call__(self, labels: Sequence[int] | Array, rng: np.random.Generator) -> Array:
        """`sample`, drawing from `rng`. This is how `Generate` calls it."""
        wanted = np.asarray(labels)
        if wanted.ndim == 0 or wanted.size != len(wanted):
            raise SettingError(f"labels must list one class id a row, but has shape {wanted.shape}.")
        if not len(wanted):
            return np.empty((0, *self.row_shape), self.dtype)
        one_hot = wanted.reshape(-1, 1) == np.array(self.labels)
        if not (known := one_hot.any(axis=1)).all():
            raise SettingError(
                f"The GAN cannot make class {wanted[~known].item(0)!r}: it knows only {list(self.labels)}."
            )
        size = len(self.weights["0/kernel"]) - len(self.labels)
        noise = rng.standard_normal((len(wanted), size), np.float32)
        rows = self.scaling.decode(self._network([noise, one_hot.astype(np.float32)], rng))
        return cast(rows, self.dtype).reshape(len(rows), *self.row_shape)

    @cached_property
    def _network(self) -> Network:
        weights, bounded = jax.device_put(self.weights), self.scaling.bounded
        return Network(lambda noise, one_hot: _generate(weights, noise, one_hot, bounded), "GAN")

    def to_keras(self) -> Any:
        """An image generator as a Keras model: `[normal noise, one-hot labels]` to floats in the pool's range."""
        if not isinstance(self.scaling, ImageScaling) or self.labels != tuple(range(len(self.labels))):
            raise SettingError(
                "Only a GAN of images, whose classes count from 0 without a gap, has a Keras form. "
                "Give the GAN itself to Generate, or call its sample method."
            )
        return keras_image_generator(
            self.weights, len(self.labels), self.scaling.ends.tolist(), self.row_shape
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An earlier file is replaced only once the new one is whole."""
        settings = {
            "labels": self.labels,
            "row_shape": self.row_shape,
            "dtype": self.dtype.name,
            "kind": self.scaling.kind,
        }
        scaling = {part.name: getattr(self.scaling, part.name) for part in fields(self.scaling)}
        storage.write(Path(path), settings, {"generator": self.weights, "scaling": scaling})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, in this version of fedloom or an earlier one. No code is run."""
        settings, arrays = storage.read(Path(path))
        scaling = SCALINGS[settings["kind"]](**arrays["scaling"])
        labels, row_shape = tuple(settings["labels"]), tuple(settings["row_shape"])
        return cls(labels, row_shape, np.dtype(settings["dtype"]), scaling, arrays["generator"])


def _read_pool(pool: object, column: str, label: str) -> tuple[Array, Array]:
    where = "The GAN's pool"
    if isinstance(pool, Federation):
        raise DataError(
            f"{where} must be examples, not a federation. If its rows are public, pass .pooled()."
        )
    examples = as_examples(pool, where)
    rows = features_of(examples, column, where)
    if count_rows(examples) < 2 or not rows.size:
        raise DataError(f"{where}: {quoted(column)} has shape {rows.shape}, too little to learn from.")
    if not (finite := np.isfinite(rows)).all():
        row, feature = divmod(int(finite.argmin()), math.prod(rows.shape[1:]))
        raise DataError(
            f"{where}: {quoted(column)} is missing or infinite in row {row}, feature {feature}. "
            "Fill them in, or drop those rows."
        )
    labels = row_classes(examples, label, where)
    if labels.dtype.kind != "i":
        raise DataError(f"{where}: {quoted(label)} holds text. Give it the class ids that the clients use.")
    return rows, labels


def _kind_of(rows: Array) -> str:
    if rows.ndim > 2:
        return "image"
    # A wide table of flags is in 0..1 too, but an image has shades.
    is_image = rows[0].size >= _FLAT_IMAGE_PIXELS and usual_range(rows) and len(np.unique(rows[:64])) > 2
    return "image" if is_image else "table"
