"""Sums over all clients, for generators that need no model. Under privacy each is clipped by client and noised."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.aggregate import Channel, Cohort, DifferentialPrivacy, Mean, Reply, Turn
from fedloom.aggregate.privacy import planned_budget
from fedloom.data.examples import Examples, count_rows, real_rows
from fedloom.data.federation import Federation
from fedloom.data.fills import filling_of
from fedloom.errors import DataError, SettingError, quoted
from fedloom.generative.generator import population_of
from fedloom.privacy import accountant
from fedloom.progress import progress as progress_bar
from fedloom.trees import Nest, Tree, count_bytes, each, is_finite


class Sums:
    """Rounds in which every client sends arrays, and the server learns only their sum. It holds one running sum.

    The precisions (1 / noise_multiplier**2) of Gaussian releases add up. So the accountant finds the noise for one
    release that spends the whole budget, and each round takes a share of that precision.
    """

    def __init__(
        self,
        clients: Federation,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        noise_seed: int | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        self._clients, self._progress = clients, progress
        # Under one noise_seed, a model's noise is another.
        self._seed = seeds.integer(seed, "generator/sums")
        self._cohort = Cohort(len(clients), len(clients), len(clients), 1.0)
        self._round, self._shares, self._bytes_up, self._bytes_down = 0, 0.0, 0, 0
        self._state: Nest = {}
        self._spent: dict[str, Any] = {}
        self._privacy: DifferentialPrivacy | None = None
        if epsilon is None:
            if delta is not None:
                raise SettingError("delta alone gives no privacy. Give epsilon too.")
            return
        if (filled := filling_of(clients.source)) and filled.own:
            raise SettingError(
                "The table's gaps hold exact means over all clients, so one client's rows are in the others' and "
                "no epsilon covers that. Under privacy give from_table a constant fill=."
            )
        asked = DifferentialPrivacy(1.0, epsilon=epsilon, rounds=1)
        budget = planned_budget(asked if delta is None else replace(asked, delta=delta), self._cohort, 1)
        assert budget is not None
        noise = accountant.noise_for(*budget, 1.0, 1)
        self._privacy = DifferentialPrivacy(1.0, noise, delta=budget[1], noise_seed=noise_seed)

    @property
    def num_clients(self) -> int:
        return len(self._clients)

    @property
    def is_private(self) -> bool:
        return self._privacy is not None

    def noise_multiplier(self, share: float = 1.0) -> float:
        """The deviation of the noise on each number of a sum with this share. 0 without privacy."""
        return (self._privacy.noise_multiplier or 0.0) / math.sqrt(share) if self._privacy else 0.0

    def add(
        self,
        contribution: Callable[[Examples, str], Tree],
        shapes: Mapping[str, tuple[int, ...]],
        *,
        share: float = 1.0,
        broadcast: Tree | None = None,
    ) -> Tree:
        """One round: the sum of `contribution(real rows, client id)` over the clients that have rows, in float64.

        Under privacy each client's arrays are clipped, all together, to an L2 norm of 1.

        Args:
            shapes: Of every array of the sum. A client may leave out those to which it adds nothing.
            share: Under privacy, this round's part of the budget. All rounds' add up to at most 1.
            broadcast: What the clients need from the server for this round, to count its bytes.
        """
        blank: Reply = {"sums": Channel({name: np.zeros(shape) for name, shape in shapes.items()}, 1.0)}
        turn = Turn(self._seed, self._round, self._state, self._cohort, lambda: blank)
        aggregator = self._aggregator(share)

        def folded(total: Any, reply: Reply, client_id: str) -> Any:
            return aggregator.reduce(total, aggregator.encode(reply, {}, client_id, turn)[0])

        total, sent, count = folded(None, blank, ""), 0, len(self._clients)
        with progress_bar(f"Summing, round {self._round + 1}", count, show=self._progress) as advance:
            for client_id in self._clients:
                if count_rows(rows := real_rows(self._clients.peek(client_id))):
                    arrays = each(lambda array: np.asarray(array, np.float64), contribution(rows, client_id))
                    # Under privacy the aggregator zeroes such a client.
                    if not (self.is_private or is_finite(arrays)):
                        raise DataError(
                            f"client {quoted(client_id)}: its sums overflow. Look for huge values."
                        )
                    total = folded(total, {"sums": Channel(arrays, 1.0)}, client_id)
                    sent += count_bytes(arrays)
                advance()
        self._round += 1
        self._bytes_down += count * count_bytes(broadcast or {})
        # What a client leaves out would show what it holds, so under privacy all send everything.
        self._bytes_up += count * count_bytes(blank["sums"].value) if self.is_private else sent
        if not self.is_private:
            return dict(total["sums"].value)
        noised = aggregator.finish(total, turn)
        self._state = noised.state
        self._spent = {key: noised.metrics[key] for key in ("epsilon", "delta", "guarantee")}
        return each(lambda mean: mean * count, noised.channels["sums"])

    def record(self) -> dict[str, Any]:
        """The fields of a `Generator` that say how it was trained, after the rounds so far."""
        ledger = self._state["ledger"].tolist() if self._state else []
        return self._spent | {
            "trained_on": "clients",
            "releases": tuple((chance, noise, int(times)) for chance, noise, times, _ in ledger),
            "population": population_of(self._clients),
            "bytes_up": self._bytes_up,
            "bytes_down": self._bytes_down,
        }

    def _aggregator(self, share: float) -> Mean | DifferentialPrivacy:
        if self._privacy is None:
            return Mean()
        self._shares += share
        if self._shares > 1 + 1e-9:
            raise SettingError(f"These rounds would spend {self._shares:.3g} times the privacy budget.")
        return replace(self._privacy, noise_multiplier=self.noise_multiplier(share))
