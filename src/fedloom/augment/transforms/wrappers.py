"""Anyone's code as a transform, drawing from the run's seed."""

import random
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

import numpy as np

from fedloom.augment.steps import Context, check_takes_context
from fedloom.augment.transforms.base import column_name
from fedloom.augment.transforms.keras_layer import KerasLayer
from fedloom.augment.transforms.layout import (
    check_layout,
    from_channels_last,
    layout_of_batch,
    to_channels_last,
)
from fedloom.data.examples import SYNTHETIC, Array, Examples, count_rows
from fedloom.errors import DataError, SettingError, quoted
from fedloom.global_generators import SEEDING, seeded_python

_FOR_PREPROCESS = {"Normalize", "PILToTensor", "ToTensor"}


@dataclass(frozen=True)
class EachExample:
    """Calls `function(example, context) -> example` on each row, a dict of that row's values."""

    function: Callable[[dict[str, Any], Context], Mapping[str, Any]]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise SettingError(f"EachExample needs a function (example, context), not {self.function!r}.")
        check_takes_context(self.function, "(example, context)")

    def __call__(self, batch: Examples, context: Context) -> Examples:
        results = []
        for row in range(count_rows(batch)):
            result = self.function({name: column[row] for name, column in batch.items()}, context)
            if not isinstance(result, Mapping):
                raise DataError(
                    f"it has to return the example, a dict, but returned {type(result).__name__}."
                )
            results.append({name: value for name, value in result.items() if name != SYNTHETIC})
            if results[-1].keys() != results[0].keys():
                raise DataError("it returned other columns for one example than for another.")
        return {name: _stack([each[name] for each in results], name, batch) for name in results[0]}


@dataclass(frozen=True)
class Albumentations:
    """Runs a pipeline of Albumentations 2 on each image, and on its mask if `mask` names that column."""

    pipeline: Any
    _: KW_ONLY
    column: str | None = None
    mask: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", check_layout(self.layout))
        if not hasattr(self.pipeline, "set_random_state"):
            raise SettingError(
                "Albumentations needs a transform or a Compose of Albumentations 2.0 or later."
            )

    def __call__(self, batch: Examples, context: Context) -> Examples:
        name = column_name(batch, self.column, context)
        masks = None if self.mask is None else batch[column_name(batch, self.mask, context)]
        changed_masks: list[Array] = []

        def change(image: Array) -> Array:
            extra = {} if masks is None else {"mask": masks[len(changed_masks)]}
            result = self.pipeline(image=image, **extra)
            changed_masks.append(result.get("mask"))
            return np.atleast_3d(result["image"])

        with SEEDING:
            own = [(part, part.random_generator, part.py_random) for part in _nested(self.pipeline)]
            self.pipeline.set_random_state(context.rng, random.Random(context.rng.bytes(8)))
            try:
                batch = batch | {name: _each_image(batch, name, self.layout, change)}
            finally:
                for part, *generators in own:
                    part.set_random_state(*generators)
        return batch if self.mask is None else batch | {self.mask: _stack(changed_masks, self.mask, batch)}


@dataclass(frozen=True)
class Torchvision:
    """Runs a torchvision transform on each image, as a tensor of (channels, height, width).

    The tensor has the column's own type, so leave `ToTensor` and `Normalize` to `Model(preprocess=...)`.
    """

    transform: Any
    _: KW_ONLY
    column: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", check_layout(self.layout))
        if fixed := {type(part).__name__ for part in _nested(self.transform)} & _FOR_PREPROCESS:
            raise SettingError(
                f"Take {' and '.join(sorted(fixed))} out of the torchvision transform. It is given tensors, and "
                "evaluation is never augmented, so convert and normalise in fl.Model(preprocess=...)."
            )

    def __call__(self, batch: Examples, context: Context) -> Examples:
        import torch

        def change(image: Array) -> Array:
            result = self.transform(torch.from_numpy(image.transpose(2, 0, 1).copy()))
            if not isinstance(result, torch.Tensor) or result.ndim != 3:
                raise DataError(f"it has to return one image as a tensor, not {type(result).__name__}.")
            return np.asarray(result.numpy(force=True)).transpose(1, 2, 0)

        name = column_name(batch, self.column, context)
        generator = torch.Generator().manual_seed(int(context.rng.integers(2**63)))
        # The first API's RandomChoice and RandomOrder draw from Python's generator.
        with SEEDING, seeded_python(context.rng.bytes(8)), _own_generator_mode()(generator):
            return batch | {name: _each_image(batch, name, self.layout, change)}


def wrap(step: Any) -> Any:
    """A Keras, Albumentations or torchvision object in its wrapper; anything else as it is."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(step).__mro__}
    if "keras" in libraries:
        return KerasLayer(step)
    if "albumentations" in libraries:
        return Albumentations(step)
    return Torchvision(step) if libraries & {"torchvision", "torch"} else step


def _nested(pipeline: Any) -> list[Any]:
    """A pipeline and all that it holds, outermost first."""
    return [pipeline, *(part for inner in getattr(pipeline, "transforms", ()) for part in _nested(inner))]


def _each_image(batch: Examples, name: str, layout: str | None, change: Callable[[Array], Array]) -> Array:
    """The column after `change`, which takes and gives (height, width, channels)."""
    results = []
    for row in batch[name]:
        image = np.asarray(row)[None]
        axes = layout_of_batch(image.shape, layout)
        result = change(np.ascontiguousarray(to_channels_last(image, axes)[0]))[None]
        # A grey image that came back in colour keeps its channels, to be refused for its shape.
        results.append(from_channels_last(result, axes if axes != "HW" or result.shape[3] == 1 else "HWC")[0])
    return _stack(results, name, batch)


def _stack(rows: list[Any], name: str, batch: Examples) -> Array:
    if name in batch and batch[name].dtype == object:
        return np.fromiter(rows, object, len(rows))
    shapes = {np.shape(row) for row in rows}
    if len(shapes) > 1:
        raise DataError(
            f"it returned {quoted(name)} in several shapes, such as {min(shapes)} and {max(shapes)}. A "
            "transform keeps the shape. Resize in fl.Model(preprocess=...), so that evaluation gets it too."
        )
    return np.stack(rows)


@cache
def _own_generator_mode() -> Any:
    """torchvision takes no generator. This hands one to torch's random functions, in this thread alone."""
    import torch

    functions = {"bernoulli", "multinomial", "normal", "poisson", "rand", "randint", "randn", "randperm"}
    in_place = {"bernoulli_", "exponential_", "normal_", "random_", "uniform_"}

    class OwnGenerator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, generator: Any) -> None:
            super().__init__()
            self.generator = generator

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if name in ("rand_like", "randn_like"):
                empty = torch.empty_like(*args, **kwargs)
                return (empty.uniform_ if name == "rand_like" else empty.normal_)(generator=self.generator)
            if (name in functions or name in in_place) and kwargs.get("generator") is None:
                kwargs = kwargs | {"generator": self.generator}
            return function(*args, **kwargs)

    return OwnGenerator
