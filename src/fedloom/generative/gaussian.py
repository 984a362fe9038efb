"""A generator that is one Gaussian for each class, or a few."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedloom import seeds
from fedloom.augment.ranges import Range
from fedloom.data.examples import Array, Examples
from fedloom.data.federation import Federation
from fedloom.errors import whole_number
from fedloom.generative import moments
from fedloom.generative.cosines import Cosines
from fedloom.generative.generator import Generator, Stored
from fedloom.generative.rows import ClientRows, Form, Kind, read_pool
from fedloom.generative.scaling import SCALINGS, Scaling
from fedloom.generative.sums import Sums
from fedloom.readers.memory import from_clients
from fedloom.trees import Tree


@dataclass(frozen=True, eq=False)
class ClassGaussian(Generator):
    """Draws each class from Gaussians with its rows' means and covariances. It needs only sums, so it survives noise.

    Images are modelled by their smoothest cosines, and tables by each feature's normal scores.

    Under privacy, clients count equally, a class has one Gaussian by default, and the part of each covariance that
    noise alone would give is removed. A warning names a class that is lost in the noise.
    """

    scaling: Scaling = field(repr=False)
    mixture: moments.Mixture = field(repr=False)

    @classmethod
    def train(
        cls,
        pool: Examples,
        *,
        components: int | None = None,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        kind: Kind | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Fit a pool of public rows.

        Args:
            pool: Examples with numbers in `column`, and class ids or one-hot rows in `label`.
            components: How many Gaussians a class has, found by k-means. By default one for each 200 of
                its rows, up to 8.
            kind: "image" puts all values on one scale; "table" gives each feature its own. By default, rows
                with several axes are images, and so are long flat rows in 0..1, -1..1 or 0..255.
        """
        form, rows, classes = read_pool(pool, column, label, kind, "ClassGaussian's pool")
        sums = Sums(from_clients({"pool": {"x": rows, "y": classes}}), progress=progress)
        return cls(*form, _fitted(sums, form, components, seed), trained_on="pool")

    @classmethod
    def train_federated(
        cls,
        clients: Federation,
        *,
        components: int | None = None,
        labels: Iterable[int] | None = None,
        value_range: Range | None = None,
        like: Examples | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        noise_seed: int | None = None,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        kind: Kind | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Fit the clients' rows from two rounds of sums, and a few more for several `components`.

        The arguments are those of `train` and of `Generator.train_federated`.
        """
        rows = ClientRows(clients, column, label)
        form = rows.settle(labels, value_range, like, kind, private=epsilon is not None)
        sums = Sums(
            Federation(rows),
            epsilon=epsilon,
            delta=delta,
            noise_seed=noise_seed,
            seed=seed,
            progress=progress,
        )
        return cls(*form, _fitted(sums, form, components, seed), **rows.with_bytes(sums.record()))

    @cached_property
    def _basis(self) -> Cosines:
        return Cosines(self.row_shape, self.scaling.kind == "image")

    def _make(self, classes: Array, rng: np.random.Generator) -> Array:
        _, shares, means, factors = self.mixture
        # Class c's shares fill the interval from c to c + 1.
        places = np.searchsorted(np.cumsum(shares), classes + rng.uniform(1e-9, 1 - 1e-9, len(classes)))
        rows, noise = means[places], rng.standard_normal((len(classes), factors.shape[1]), np.float32)
        for place in np.unique(places):
            rows[places == place, : factors.shape[2]] += noise[places == place] @ factors[place]
        return self.scaling.decode(self._basis.decode(rows))

    def _stored(self) -> Stored:
        return {"kind": self.scaling.kind}, {"scaling": vars(self.scaling), "mixture": self.mixture._asdict()}

    @classmethod
    def _restored(cls, settings: dict[str, Any], groups: dict[str, Tree]) -> dict[str, Any]:
        scaling = SCALINGS[settings["kind"]](**groups["scaling"])
        return {"scaling": scaling, "mixture": moments.Mixture(**groups["mixture"])}


def _fitted(sums: Sums, form: Form, components: int | None, seed: int) -> moments.Mixture:
    components = None if components is None else whole_number("components", components)
    basis = Cosines(form.row_shape, form.scaling.kind == "image")

    def encode(rows: Array, client_id: str) -> Array:
        return basis.encode(form.scaling.encode(rows, seeds.rng(seed, "gaussian/scaling", 0, client_id)))

    return moments.fit(sums, encode, basis, form.labels, components, seeds.rng(seed, "gaussian/centres"))
