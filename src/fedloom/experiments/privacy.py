"""What a private experiment may learn from its clients before training: nothing exact, and nothing for free."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.aggregate import Aggregator, Cohort, DifferentialPrivacy
from fedloom.aggregate.privacy import noise_in, planned_budget, seeded_secret
from fedloom.algorithms import Algorithm
from fedloom.data.examples import Array, Examples, take
from fedloom.data.federation import Federation
from fedloom.data.standardize import Standardize
from fedloom.errors import SettingError, quoted, warn, whole_number
from fedloom.experiments.data import Data, filled, has_open_gaps, rows_by_client, with_means
from fedloom.experiments.private_scaling import noised_moments
from fedloom.privacy import accountant
from fedloom.privacy.dpsgd import DPSGD, with_noise
from fedloom.results.outcome import has_begun
from fedloom.runs.documents import read_json, write_json
from fedloom.secret import Gaussian
from fedloom.training.schedule import Schedules

NAME = "scaling.json"
_SHARE = 1 / 3
"""Of the training's epsilon, what one column's scaling would cost alone. Beside the training it adds far less."""


def is_protected(algorithm: Algorithm, training: Mapping[str, Any], folder: Path) -> bool:
    """Whether the run in this folder is scaled privately. One that began with exact statistics goes on with them."""
    is_exact = has_begun(folder) and not (folder / NAME).exists()
    return bool(noise_in(algorithm.aggregator) or with_noise(training.get("privacy"))) and not is_exact


class PrivateScaling:
    """A run's scaling: the pool's, or else a noised one, which the folder keeps since it cannot be drawn again."""

    def __init__(
        self,
        clients: Federation,
        pool: Examples | None,
        algorithm: Algorithm,
        training: Mapping[str, Any],
        rounds: int,
        seed: int,
        folder: Path,
    ) -> None:
        self._by_row = with_noise(training.get("privacy"))
        privacy = self._by_row or noise_in(algorithm.aggregator)
        assert privacy is not None
        self._clients, self._pool, self._algorithm, self._privacy = clients, pool, algorithm, privacy
        self._training, self._rounds, self._seed, self._path = training, rounds, seed, folder / NAME
        self._released: dict[str, Any] = {}
        self._given: list[Standardize] = []
        self._is_charged = False
        if has_begun(folder):
            self._released = read_json(self._path, "scaling", ["columns"])["columns"]

    def __call__(self, column: str, axis: Any) -> Standardize:
        """In the place of `Standardize.fit`."""
        if self._pool is not None:
            scaling = Standardize.fit(self._pool, column, axis=axis)
        else:
            if column not in self._released:
                if self._is_charged:
                    raise SettingError(
                        "Under privacy, read task.scaling while the model is made, so that it is charged."
                    )
                self._released[column] = self._release(column, axis)
            scaling = Standardize.from_dict(self._released[column]["scaling"])
        self._given.append(scaling)
        return scaling

    def fill(self, *held_out: Data | None) -> list[Any]:
        """The clients and the held-out parts, with the noised means in a table's gaps if there are any."""
        parts = [self._clients, *held_out]
        inputs = (rows["x"] for part in parts for rows in rows_by_client(part, real=True) if "x" in rows)
        if not (
            has_open_gaps(self._clients) and any(x.dtype.kind == "f" and np.isnan(x).any() for x in inputs)
        ):
            return parts
        means = np.array(self("x", "auto").mean)
        return filled(parts, means, with_means(self._clients.encoding or {}, means))

    def charged(self) -> tuple[Algorithm, Mapping[str, Any]]:
        """The algorithm and the training's settings, whose epsilon also counts what has been released here."""
        self._is_charged = True
        noises = [self._privacy.prior_noise, *(each["noise_multiplier"] for each in self._released.values())]
        if not (precision := sum(noise**-2 for noise in noises if noise)):
            return self._algorithm, self._training
        if self._by_row:
            return self._algorithm, {
                **self._training,
                "privacy": replace(self._by_row, prior_noise=precision**-0.5),
            }

        def swapped(aggregator: Any) -> Aggregator:
            if isinstance(aggregator, DifferentialPrivacy):
                return replace(aggregator, prior_noise=precision**-0.5)
            return replace(aggregator, inner=swapped(aggregator.inner))  # type: ignore[no-any-return]

        return replace(self._algorithm, aggregator=swapped(self._algorithm.aggregator)), self._training

    def check(self, name: str, preprocess: object, *protected: Any) -> None:
        """Refuse a `Standardize` that the user fitted to the very rows that are to be protected."""
        if not isinstance(preprocess, Standardize) or preprocess in self._given:
            return
        for rows in *protected, self._clients:
            if preprocess.is_fitted_to(rows):
                raise SettingError(
                    f"{name} holds the clients' exact means and deviations, which no epsilon covers. Under "
                    "privacy, fit it to public rows, or let the model be a function of the task and use task.scaling."
                )

    def keep(self) -> None:
        write_json(self._path, "scaling", {"columns": self._released})

    def _release(self, column: str, axis: Any) -> dict[str, Any]:
        first = take(next(rows_by_client(self._clients, real=True)), slice(1))
        form = Standardize.fit(first, column, axis=axis)
        mean, std, noise = np.zeros(len(form.mean)), np.ones(len(form.mean)), None
        places = self._numeric(column, len(mean))
        if first[column].dtype == np.uint8 and first[column].ndim > 2:
            mean[:], std[:] = 127.5, 64.0  # An image's type says enough.
        elif places:

            def values() -> Iterator[Array]:
                for rows in rows_by_client(self._clients, real=True):
                    part = rows[column] if form.axis is None else np.moveaxis(rows[column], form.axis, -1)
                    units = len(part) if self._by_row else 1
                    if part.size:
                        yield part.reshape(units, -1, len(mean))[..., list(places)].astype(np.float64)

            noise, seed = self._noise(), self._privacy.noise_seed
            secret = None if seed is None else seeded_secret(seed, self._seed)
            gaussian = Gaussian(secret, f"scaling of {column} {noise}")
            count, unit, total = len(self._clients), "clients", noise
            if self._by_row:
                # Rows are protected from the server too, so each client adds the whole noise to its own sums.
                count, unit, total = sum(self._clients.sizes().values()), "rows", noise * math.sqrt(count)
            means, sizes = noised_moments(values, count, len(places), total, gaussian)
            mean[list(places)], std[list(places)] = np.nan_to_num(means), np.nan_to_num(sizes, nan=1.0)
            if hidden := list(compress(places.values(), np.isnan(sizes))):
                warn(
                    f"With {count:,} {unit}, privacy's noise hides the size of {', '.join(hidden[:5])}"
                    f"{' and more' * (len(hidden) > 5)}, which will not be scaled. Set aside a public pool, or give "
                    "the model a Standardize of your own."
                )
        scaling = replace(form, mean=tuple(mean), std=tuple(std))
        return {"scaling": scaling.to_dict(), "noise_multiplier": noise}

    def _numeric(self, column: str, width: int) -> dict[int, str]:
        """The names of the features to scale, by place. A category's zeros and ones need no scaling."""
        names: list[str | None] = []
        for each in (self._clients.encoding or {}).get("features", ()) if column == "x" else ():
            names += [None] * len(each["categories"]) if "categories" in each else [quoted(each["name"])]
        if len(names) != width:
            names = [f"{quoted(column)}[{place}]" if width > 1 else quoted(column) for place in range(width)]
        return {place: name for place, name in enumerate(names) if name}

    def _noise(self) -> float:
        population, privacy = len(self._clients), self._privacy
        count = min(
            whole_number("clients_per_round", self._training.get("clients_per_round") or population),
            population,
        )
        if isinstance(privacy, DPSGD):
            budget = self._least_by_row(privacy, math.ceil(self._rounds * count / population))
        else:
            cohort = Cohort(count, count, population, count / population, separation=population // count)
            if (found := planned_budget(privacy, cohort, self._rounds)) is None:
                return privacy.noise_multiplier or 0.0
            budget = found
        return accountant.noise_for(_SHARE * budget[0], budget[1], 1.0, 1)

    def _least_by_row(self, privacy: DPSGD, rounds: int) -> tuple[float, float]:
        """The epsilon and delta of the largest client."""
        if noise_in(self._algorithm.aggregator):
            raise SettingError(
                "No one noised scaling serves both privacy for clients and DP-SGD. Set aside a public pool, or give "
                "the model a Standardize of your own and the table a constant fill."
            )
        client_id, rows = max(self._clients.sizes().items(), key=lambda item: item[1])
        delta, given = privacy.delta_for(rows), self._training
        lengths = given.get("batch_size", 32), given.get("epochs"), given.get("steps")
        schedule = Schedules(*lengths, 1.0, True, True, self._algorithm.full_batch).of(client_id)
        _, chance, noise, steps = privacy.plan(rows, schedule.batch_size, len(schedule.lengths(rows, rows)))
        return privacy.epsilon or accountant.epsilon_of([(chance, noise, steps * rounds)], delta), delta
