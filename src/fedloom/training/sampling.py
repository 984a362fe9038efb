"""Samplers: which clients take part in a round. Pass one as `Simulation(sampler=...)`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from fedloom import seeds
from fedloom.data.federation import Federation
from fedloom.data.source import Ids
from fedloom.errors import DataError, SettingError, name_of, quoted, real_number, user_code
from fedloom.training.schedule import ByClient, lookup

__all__ = ["Cyclic", "Poisson", "Sampler", "Uniform", "Weighted"]

Draw: TypeAlias = Callable[[int, np.random.Generator], Sequence[str]]
"""`(round, rng) -> ids`."""

Choose: TypeAlias = Callable[[Sequence[str], int, int, np.random.Generator], Iterable[Any]]
"""A sampler as a plain function: `(ids, count, round, rng) -> some of the ids`."""


class Sampler(ABC):
    """Draws each round's cohort."""

    @abstractmethod
    def over(self, clients: Federation, count: int) -> Draw:
        """The function that draws `count` of these clients. Any work on the whole population is done once."""

    def chance(self, count: int, population: int) -> float | None:
        """Each client's probability of being drawn, if clients are drawn independently. Privacy relies on it."""
        return None


@dataclass(frozen=True)
class Uniform(Sampler):
    """Exactly `clients_per_round` different clients, each as likely as any other. The default."""

    def over(self, clients: Federation, count: int) -> Draw:
        return lambda round, rng: _uniform(clients.client_ids, count, rng)

    def chance(self, count: int, population: int) -> float | None:
        return 1.0 if count == population else None


@dataclass(frozen=True)
class Poisson(Sampler):
    """Each client independently, `clients_per_round` of them on average. The default under privacy."""

    def over(self, clients: Federation, count: int) -> Draw:
        ids = clients.client_ids
        return lambda round, rng: _uniform(ids, int(rng.binomial(len(ids), count / len(ids))), rng)

    def chance(self, count: int, population: int) -> float:
        return count / population


@dataclass(frozen=True)
class Cyclic(Sampler):
    """Clients in turn, in one random order: none comes again before all have come. The default under DP-FTRL.

    The order follows `seed`, which by default is the simulation's.
    """

    seed: int | None = None

    def over(self, clients: Federation, count: int) -> Draw:
        ids = clients.client_ids
        order = seeds.rng(self.seed or 0, "turns").permutation(len(ids))
        return lambda round, rng: [
            ids[index] for index in sorted(order.take(round * count + np.arange(count), mode="wrap").tolist())
        ]


@dataclass(frozen=True)
class Weighted(Sampler):
    """Different clients, drawn one after another with probability in proportion to their weights.

    `weights` is `"rows"`, a mapping from id to weight, or a function of the id.
    """

    weights: Literal["rows"] | ByClient = "rows"

    def __post_init__(self) -> None:
        if not (isinstance(self.weights, Mapping) or callable(self.weights) or str(self.weights) == "rows"):
            raise SettingError(
                f'weights must be "rows", a mapping from id to weight or a function of the id, not {self.weights!r}.'
            )

    def over(self, clients: Federation, count: int) -> Draw:
        ids = clients.client_ids

        @cache
        def table() -> tuple[np.ndarray, np.ndarray]:
            weight_of = lookup(
                "weights", clients.sizes() if isinstance(self.weights, str) else self.weights, real_number
            )
            weights = np.fromiter(map(weight_of, ids), np.float64, len(ids))
            if (possible := np.count_nonzero(weights)) < count:
                raise SettingError(
                    f"A round needs {count} clients, but only {possible} have a weight above 0. "
                    "Lower clients_per_round."
                )
            return weights, weights.cumsum()

        def draw(round: int, rng: np.random.Generator) -> list[str]:
            weights, ends = table()
            # Skipping repeats is the same as drawing without replacement, and needs no pass over the population.
            tries = np.searchsorted(ends, ends[-1] * rng.random(4 * count), side="right")
            drawn = list(dict.fromkeys(tries.tolist()))[:count]
            if len(drawn) < count:
                left = weights.copy()
                left[drawn] = 0
                drawn += rng.choice(len(ids), count - len(drawn), replace=False, p=left / left.sum()).tolist()
            return [ids[index] for index in sorted(drawn)]

        return draw


@dataclass(frozen=True)
class _Function(Sampler):
    choose: Choose

    def over(self, clients: Federation, count: int) -> Draw:
        def draw(round: int, rng: np.random.Generator) -> Ids:
            where = f"round {round}: the sampler {name_of(self.choose)}"
            with user_code(where):
                chosen = self.choose(clients.client_ids, count, round, rng)
                if isinstance(chosen, Iterable) and not isinstance(chosen, str | bytes | set | frozenset):
                    chosen = list(chosen)
            try:
                ids = Ids(chosen)
            except DataError as error:
                raise SettingError(f"{where}: {error}") from None
            for client_id in ids:
                if client_id not in clients:
                    raise SettingError(
                        f"{where} chose {quoted(client_id)}, which is not a client. Return ids."
                    )
            return ids

        return draw


def as_sampler(sampler: object) -> Sampler:
    if isinstance(sampler, Sampler):
        return sampler
    if isinstance(sampler, type) or not callable(sampler):
        raise SettingError(
            f"sampler must be one such as sampling.Weighted(), or a function (ids, count, round, rng), not {sampler!r}."
        )
    return _Function(sampler)


def _uniform(ids: Sequence[str], count: int, rng: np.random.Generator) -> Sequence[str]:
    if count == len(ids):
        return ids
    return [ids[index] for index in sorted(rng.choice(len(ids), count, replace=False).tolist())]
