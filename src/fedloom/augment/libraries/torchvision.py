"""A torchvision transform, of either API, as a transform."""

from contextlib import ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

import numpy as np

from fedloom.augment.libraries.base import Effects, each_image, own_name, refuse_fixed
from fedloom.augment.ranges import Range
from fedloom.augment.steps import Context
from fedloom.augment.transforms.base import OnColumn
from fedloom.data.examples import Examples
from fedloom.errors import DataError, SettingError
from fedloom.global_generators import SEEDING, seeded_numpy, seeded_python, seeded_torch

_FIXED = {"Normalize", "PILToTensor", "ToTensor"}
_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder", "Sequential"}
_MOVING = {
    *("CenterCrop", "ElasticTransform", "Pad", "RandomAffine", "RandomCrop", "RandomHorizontalFlip"),
    *("RandomPerspective", "RandomResize", "RandomResizedCrop", "RandomRotation", "RandomShortestSize"),
    *("RandomVerticalFlip", "RandomZoomOut", "Resize", "ScaleJitter"),
}
_COLOURING = {
    *("ColorJitter", "ConvertImageDtype", "GaussianNoise", "JPEG", "RandomAdjustSharpness", "ToDtype"),
    *("RandomAutocontrast", "RandomEqualize", "RandomInvert", "RandomPhotometricDistort", "RandomPosterize"),
    *("RandomSolarize", "ToPILImage"),
}
_FOR_ANY_RANGE = {
    *("GaussianBlur", "Grayscale", "Identity", "RGB", "RandomChannelPermutation", "RandomErasing"),
    *("RandomGrayscale", "ToImage", "ToPureTensor"),
}
_POLICIES = {"AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"}
"""These both move and colour."""
_TRACKED = _CONTAINERS | _MOVING | _COLOURING | _FOR_ANY_RANGE


@dataclass(frozen=True)
class Torchvision(OnColumn):
    """Runs a torchvision transform on each image, as a tensor of (channels, height, width).

    Masks and other images of its size move with it. With a `value_range`, the transform gets floats in 0..1,
    and its result is mapped back. Leave `ToTensor` and `Normalize` to `Model(preprocess=...)`.

    While it runs, Python's `random` is seeded, so another thread that draws from that would disturb the result.
    """

    transform: Any
    _: KW_ONLY
    column: str | None = None
    layout: str | None = None
    value_range: Range | None = None

    def _check(self) -> None:
        names = {type(part).__name__ for part in _nested(self.transform)}
        refuse_fixed(names & _FIXED, "the torchvision transform, which is given tensors")
        for name in set(map(_kind, _nested(self.transform))) & {"MixUp", "CutMix"}:
            raise SettingError(f"torchvision's {name} would not get the labels. Use fl.augment.{name}.")

    def __call__(self, batch: Examples, context: Context) -> Examples:
        import torch

        parts = _nested(self.transform)
        movers = {id(part): part for part in parts if _kind(part) in _MOVING}.values()
        # The second API may have a fill for each type of tensor.
        fills = [part.fill for part in movers if isinstance(getattr(part, "fill", None), dict)]
        types = {getattr(kind, "__name__", ""): (kind, fill[kind]) for fill in fills for kind in fill}
        as_image = types["Image"][0] if "Image" in types else torch.as_tensor
        untracked = [type(part).__name__ for part in parts if _kind(part) not in _TRACKED]
        needs_range = any(_kind(part) in _COLOURING or _kind(part) in _POLICIES for part in parts)
        effects = Effects(bool(movers), needs_range, untracked, types["Mask"][1] if "Mask" in types else 0)

        def change(given: Examples) -> Examples:
            def move_coordinates(mover: Any, _: Any) -> None:
                state = generator.get_state()  # The image, which comes next, gets the same draws.
                tensors["coordinates"] = mover.forward(tensors["coordinates"])
                generator.set_state(state)

            tensors = {key: as_image(a.transpose(2, 0, 1).copy()) for key, a in given.items()}
            with ExitStack() as hooks:
                for mover in movers if "coordinates" in given else ():
                    hooks.enter_context(mover.register_forward_pre_hook(move_coordinates))
                tensors["image"] = result = self.transform(tensors["image"])
            if not isinstance(result, torch.Tensor) or result.ndim != 3:
                raise DataError(f"it has to return one image as a tensor, not {type(result).__name__}.")
            return {key: np.asarray(t.numpy(force=True)).transpose(1, 2, 0) for key, t in tensors.items()}

        generator = torch.Generator().manual_seed(int(context.rng.integers(2**63)))
        seed = context.rng.bytes(8)
        own_parts = seeded_numpy(int.from_bytes(seed[:4])) if untracked else nullcontext()
        # The first API's RandomChoice and RandomOrder draw from Python's generator.
        with SEEDING, seeded_python(seed), own_parts, _own_generator_mode()(generator):
            return each_image(batch, context, self, effects, change)


def _nested(transform: Any) -> list[Any]:
    """A transform and all that it holds, outermost first."""
    inner = getattr(transform, "transforms", None)
    if not hasattr(inner, "__iter__"):
        inner = transform.children() if hasattr(transform, "children") else ()
    return [transform, *(part for each in inner or () for part in _nested(each))]


def _kind(part: Any) -> str | None:
    return own_name(part, "torchvision", "torch")


@cache
def _own_generator_mode() -> Any:
    """torchvision takes no generator. This gives one to torch's random functions, in this thread alone."""
    import torch

    functions = {"bernoulli", "multinomial", "normal", "poisson", "rand", "randint", "randn", "randperm"}
    functions |= {"binomial", "_sample_dirichlet", "_standard_gamma"}
    in_place = {"bernoulli_", "exponential_", "normal_", "random_", "uniform_"}

    @dataclass(eq=False)
    class OwnGenerator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        generator: Any

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if "dropout" in name:  # It takes no generator.
                with seeded_torch(int(torch.randint(2**31, (), generator=self.generator))):
                    return function(*args, **kwargs)
            if name in ("rand_like", "randn_like"):
                empty = torch.empty_like(*args, **kwargs)
                return (empty.uniform_ if name == "rand_like" else empty.normal_)(generator=self.generator)
            if (name in functions or name in in_place) and kwargs.get("generator") is None:
                kwargs = kwargs | {"generator": self.generator}
            return function(*args, **kwargs)

    return OwnGenerator
