"""A Keras preprocessing layer as a transform."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fedloom.augment.steps import Context
from fedloom.augment.transforms.base import column_name
from fedloom.augment.transforms.layout import is_flat_image, to_channels_last
from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, SettingError
from fedloom.global_generators import keras_generator
from fedloom.processes import is_forked


@dataclass(frozen=True)
class KerasLayer:
    """Runs a Keras preprocessing layer, or a model made of them, with `training=True`.

    The layer gets the column as it is, so its `data_format` and `value_range` have to match.
    """

    layer: Any
    _: KW_ONLY
    column: str | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.layer, "variables"):
            raise SettingError(f"KerasLayer needs a Keras layer, not {self.layer!r}.")
        for name in {type(part).__name__ for part in _parts(self.layer)} & {"MixUp", "CutMix"}:
            raise SettingError(
                f"Keras's {name} would mix the images but not the labels. Use fl.augment.{name}."
            )

    def __call__(self, batch: Examples, context: Context) -> Examples:
        if is_forked():
            raise SettingError(
                "Keras can hang in a forked process. Start the workers with spawn, as in "
                'DataLoader(..., multiprocessing_context="spawn"), or use threads.'
            )
        import keras

        name = column_name(batch, self.column, context)
        given, parts = batch[name], _parts(self.layer)
        values = given.astype(np.float32)
        # Keras would take a batch of grey images without a channel axis for one image.
        formats = [part.data_format for part in parts if hasattr(part, "data_format")]
        if formats and is_flat_image(given.shape[1:]):
            values = to_channels_last(values, "flat")[..., 0]
        if formats and values.ndim == 3:
            values = np.expand_dims(values, 1 if formats[0] == "channels_first" else 3)
        _check_range(parts, given)
        if not self.layer.built:
            self.layer(keras.KerasTensor((None, *values.shape[1:]), "float32"))
        with _seeded(self.layer, context.rng):
            result = keras.ops.convert_to_numpy(self.layer(values, training=True))
        result = result.reshape(given.shape) if result.shape == values.shape else result
        return batch | {name: _as_integers(result, given) if given.dtype.kind in "iu" else result}


@contextmanager
def _seeded(layer: Any, rng: np.random.Generator) -> Iterator[None]:
    """The layer reads our seeds, and what it writes is thrown away. Other threads see none of this."""
    import keras

    states = [variable for variable in layer.variables if variable.name == "seed_generator_state"]
    seeds = [(state, rng.integers(2**31, size=2).astype(state.dtype)) for state in states]
    # Code that passes no seed draws from this generator, which would stand still inside the scope.
    unseeded = keras.random.SeedGenerator(int(rng.integers(2**31)), name="global_seed_generator")
    with keras_generator(unseeded), keras.StatelessScope(seeds):
        yield


def _parts(layer: Any) -> list[Any]:
    return [layer, *(part for inner in getattr(layer, "layers", ()) for part in _parts(inner))]


def _check_range(parts: list[Any], given: Array) -> None:
    for part in parts:
        if type(part).__name__ == "Rescaling":
            return
        expects_bytes = tuple(getattr(part, "value_range", None) or ()) == (0, 255)
        if expects_bytes and given.dtype.kind == "f" and 0 < given.max() <= 1:
            raise DataError(
                f"{type(part).__name__} expects 0..255, but the values reach only {given.max():.3g}. "
                "Give the layer their range, such as value_range=(0, 1)."
            )


def _as_integers(result: Array, given: Array) -> Array:
    """Keras answers in floats. Where it rescaled, they stay floats, and are refused for their type."""
    limits = np.iinfo(given.dtype)
    rescaled = given.max() > 100 and np.abs(result).max() < 5 and (result != np.rint(result)).any()
    if rescaled or not np.isfinite(result).all():
        return result
    return np.asarray(np.clip(np.rint(result), limits.min, limits.max), given.dtype)
