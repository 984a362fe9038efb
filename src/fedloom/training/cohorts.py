"""Who takes part in a round."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fedloom import seeds
from fedloom.aggregate import Cohort
from fedloom.data.federation import Federation
from fedloom.data.source import Ids
from fedloom.errors import SettingError, quoted, whole_number
from fedloom.secret import Secrets
from fedloom.training.conditions import Condition, Visit, visits
from fedloom.training.sampling import Cyclic, Sampler
from fedloom.trees import Tree


class Participant(NamedTuple):
    key: Any
    """Its id, as the source spells it."""
    client_id: str
    visit: Visit
    stale: tuple[int, Tree, float] | None = None
    """Under FedBuff: the round whose weights it was sent, those weights, and what its update is multiplied by."""


class Sample(NamedTuple):
    """One round's clients."""

    source: Mapping[Any, Any]
    """A federation, or each client's ready-made batches."""
    present: list[Participant]
    dropped: list[str] | None
    """None where there are no conditions."""
    cohort: Cohort
    late: int = 0
    """Those that were sent the weights, and whose work the clock threw away."""


class CohortSampler:
    """A sampler over a population, with the conditions that befall its clients."""

    def __init__(
        self,
        clients: Federation | None,
        count: int | None,
        sampler: Sampler,
        conditions: Sequence[Condition],
        seed: int,
    ) -> None:
        self.seed, self._clients = seed, clients
        self.visit, self.has_conditions = visits(conditions, clients, seed), bool(conditions)
        self.sampler = sampler = Cyclic(seed) if sampler == Cyclic() else sampler
        self.count = count = None if count is None else whole_number("clients_per_round", count)
        self.usual = Cohort(count, count, None, 1.0)
        """What a round that is drawn here is like."""
        if clients is None:
            return
        if not (population := len(clients)):
            raise SettingError("The federation has no clients.")
        if (count := count or population) > population:
            raise SettingError(
                f"clients_per_round is {count}, but there are only {population} clients. "
                f"Use at most {population}, or None for all."
            )
        self._draw = sampler.over(clients, count)
        self.usual = Cohort(count, count, population, sampler.chance(count, population))
        if type(sampler) is Cyclic:
            order = seeds.integer(sampler.seed or 0, "\0".join(clients), count)
            self.usual = self.usual._replace(separation=population // count, order=order)

    def draw(self, round: int, secrets: Secrets | None = None) -> Sequence[str]:
        self._population()
        return self._draw(round, seeds.rng(secrets.cohorts if secrets else self.seed, "cohort", round))

    def sample(
        self, round: int, secrets: Secrets | None = None, given: Iterable[Any] | None = None
    ) -> Sample:
        """The clients that are drawn, or those that are `given` in their place."""
        if isinstance(given, str | bytes):
            raise SettingError(f"clients must be a list of ids, not the one id {quoted(given)}.")
        source = given if isinstance(given, Mapping) else self._population()
        chosen = self.draw(round, secrets) if given is None else given
        keys = sorted(chosen) if isinstance(chosen, set | frozenset) else list(chosen)
        called = [
            Participant(key, id, self.visit(id, round)) for key, id in zip(keys, Ids(keys), strict=True)
        ]
        dropped = [each.client_id for each in called if each.visit.dropped] if self.has_conditions else None
        # Nothing is known of how given clients were chosen, so privacy must assume that any of them could be.
        cohort = self.usual if given is None else self.usual._replace(chance=1.0, separation=None)
        cohort = cohort._replace(size=len(keys))
        return Sample(source, [each for each in called if not each.visit.dropped], dropped, cohort)

    def everyone(self, round: int) -> Sample:
        """The whole population, with none dropped."""
        source = self._population()
        return Sample(source, [Participant(id, id, self.visit(id, round)) for id in source], None, self.usual)

    def _population(self) -> Federation:
        if self._clients is None:
            raise SettingError("This simulation has no clients. Pass step(state, clients={id: batches}).")
        return self._clients
