"""What all generators share: how they are called, what they say of their training, and how they are saved."""

import hashlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from fedloom import seeds
from fedloom.augment.ranges import Range, cast
from fedloom.data.examples import Array, Examples
from fedloom.data.federation import Federation
from fedloom.errors import DataError, SettingError, quoted
from fedloom.generative import storage
from fedloom.runs.keeping import keepable
from fedloom.trees import Tree

Release: TypeAlias = tuple[float, float, int]
Stored: TypeAlias = tuple[dict[str, Any], dict[str, Tree]]
"""Settings as JSON values, and groups of named arrays."""

_TYPES: dict[str, type["Generator"]] = {}


@dataclass(frozen=True, eq=False)
class Generator(ABC):
    """Makes rows of a chosen class, in the shape, type and range of those that it was trained on.

    It is the base of `ClassGaussian`, `Copula`, `ConditionalVAE` and `ConditionalGAN`. Get one from their `train`
    or `train_federated`, or from `load`, and give it to `augment.Generate`.

    Its training rows may have no missing values. Without privacy, clients may also report their class counts, their
    extreme values and their quantiles, and a table's file holds quantiles. An epsilon does not cover what was fitted
    to the clients beforehand, such as `from_table`'s codes. Never train a generator on test data.
    """

    labels: tuple[int, ...]
    """The classes that it can make."""
    row_shape: tuple[int, ...]
    """The shape of each row that it makes."""
    dtype: np.dtype[Any]
    """Their type."""
    _: KW_ONLY
    epsilon: float = math.inf
    """With `delta`, the privacy guarantee for each client, however many rows are made. Infinite if it has none."""
    delta: float = 0.0
    guarantee: str = "none"
    """Whether `epsilon` is "real"; "simulated", because the noise came from a known seed; or "none"."""
    trained_on: Literal["pool", "clients"] | None = None
    """None if it came from a file that does not say."""
    releases: tuple[Release, ...] = field(default=(), repr=False)
    """The Gaussian releases that `epsilon` comes from, each as (a client's chance, noise multiplier, times)."""
    population: str | None = field(default=None, repr=False)
    """A digest of the ids of the clients that it was trained on."""
    bytes_up: int = field(default=0, repr=False)
    """What the clients sent in training. Under privacy, what they were expected to send."""
    bytes_down: int = field(default=0, repr=False)
    """What they were sent."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("fedloom."):
            _TYPES[cls.__name__] = cls
            for name in vars(cls).keys() & {"train", "train_federated"}:
                setattr(cls, name, classmethod(keepable(vars(cls)[name].__func__)))

    @classmethod
    @abstractmethod
    def train(
        cls,
        pool: Examples,
        *,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        progress: bool | None = None,
    ) -> Self:
        """Train on a pool of public rows, with numbers in `column` and class ids or one-hot rows in `label`."""

    @classmethod
    @abstractmethod
    def train_federated(
        cls,
        clients: Federation,
        *,
        labels: Iterable[int] | None = None,
        value_range: Range | None = None,
        like: Examples | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        noise_seed: int | None = None,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        progress: bool | None = None,
    ) -> Self:
        """Train on the clients' real rows, without pooling them.

        Args:
            labels: The class ids to learn; rows of other classes are left out. By default, all that clients hold.
            value_range: The range of an image's values, such as (0, 255). By default, the clients' extremes.
            like: Public examples to take the scaling from, for a table. By default, the clients' quantiles.
            epsilon: Covers all that reaches the server, for each client's whole data. `labels` and one of
                `value_range` and `like` must then be given, so that they are not read from clients.
            delta: By default 1e-5, or a tenth of one over the number of clients if that is less.
            noise_seed: Makes the noise repeatable, and the guarantee "simulated". `seed` never fixes the noise.
        """

    def sample(self, labels: Sequence[int] | Array, seed: int = 0) -> Array:
        """One new row for each label."""
        # A saved generator's samples depend on this name.
        return self(labels, seeds.rng(seed, "gan/sample"))

    def __call__(self, labels: Sequence[int] | Array, rng: np.random.Generator) -> Array:
        """`sample`, drawing from `rng`. This is how `Generate` calls it."""
        wanted = np.asarray(labels)
        if wanted.ndim == 0 or wanted.size != len(wanted):
            raise SettingError(f"labels must list one class id a row, but has shape {wanted.shape}.")
        if not len(wanted):
            return np.empty((0, *self.row_shape), self.dtype)
        wanted = wanted.ravel()
        if not (known := np.isin(wanted, self.labels) & (wanted.dtype.kind in "biuf")).all():
            raise SettingError(
                f"The {type(self).__name__} cannot make class {wanted[~known].item(0)!r}: it knows only "
                f"{list(self.labels)}."
            )
        rows = self._make(np.searchsorted(self.labels, wanted), rng)
        return cast(rows, self.dtype).reshape(len(rows), *self.row_shape)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An earlier file is replaced only once the new one is whole."""
        settings, groups = self._stored()
        shared = {part.name: getattr(self, part.name) for part in fields(Generator)}
        shared |= {"dtype": self.dtype.name, "epsilon": self.epsilon if self.epsilon < math.inf else None}
        name = next(kind.__name__ for kind in type(self).__mro__ if kind in _TYPES.values())
        storage.write(Path(path), settings | shared | {"type": name}, groups)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, in this version of fedloom or an earlier one. No code is run.

        `Generator.load` reads any generator, and a subclass's `load` only its own.
        """
        settings, groups = storage.read(Path(path))
        if (saved := _TYPES.get(name := settings.get("type", "ConditionalGAN"))) is None:
            raise DataError(f"{quoted(path)} holds a {name}, which this fedloom lacks. Upgrade fedloom.")
        kind: Any = cls if issubclass(cls, saved) else saved
        if not issubclass(kind, cls):
            raise DataError(
                f"{quoted(path)} holds a {name}, not a {cls.__name__}. Use fl.generative.Generator.load."
            )
        shared = {part.name: settings[part.name] for part in fields(Generator) if part.name in settings}
        shared |= {key: tuple(settings[key]) for key in ("labels", "row_shape")}
        shared |= {
            "dtype": np.dtype(settings["dtype"]),
            "releases": tuple(map(tuple, shared.get("releases", ()))),
        }
        if shared.get("epsilon") is None:
            shared["epsilon"] = math.inf
        else:
            # A file with no word on it had noise from the run's seed.
            shared.setdefault("guarantee", "simulated")
        return kind(**shared, **kind._restored(settings, groups))  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        # What is cached may hold a second copy of the weights, on this process's device.
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @abstractmethod
    def _make(self, classes: Array, rng: np.random.Generator) -> Array:
        """A row, flat or not, for each place in `labels`. The caller casts and reshapes them."""

    @abstractmethod
    def _stored(self) -> Stored:
        """What to save of the subclass's own fields."""

    @classmethod
    @abstractmethod
    def _restored(cls, settings: dict[str, Any], groups: dict[str, Tree]) -> dict[str, Any]:
        """The subclass's own fields, from what `_stored` gave."""


def population_of(client_ids: Iterable[str]) -> str:
    """The same for the same clients, in any order."""
    return hashlib.sha256(json.dumps(sorted(client_ids)).encode()).hexdigest()[:16]
