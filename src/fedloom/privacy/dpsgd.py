"""DP-SGD's settings, and its ledger: what each client's rows have spent."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from fedloom.errors import SettingError, quoted, real_number, whole_number
from fedloom.privacy import accountant
from fedloom.trees import Nest

_USUAL_DELTA = 1e-5


class Spending(NamedTuple):
    """One client's steps in one round."""

    rows: int
    chance: float
    noise: float
    steps: int


@dataclass(frozen=True)
class DPSGD:
    """DP-SGD (Abadi et al., 2016) inside every client. It protects each row, from the server too.

    A step takes each row with probability `batch_size / rows`, clips each one's gradient, adds noise of deviation
    `z * clip_norm` to their sum, and divides by `batch_size`. Clients' sizes count as public. The metrics gain
    `row_epsilon`, the most that any client has spent so far, and `row_delta`, `row_guarantee` and
    `row_noise_multiplier`, the least in the round.

    Nothing is claimed for sampling clients. A client is known by its id, so the same rows under another id begin a
    new count. The guarantee is for the rows as the simulation gets them, so prepare each one by itself: a `map`, a
    loss or a `preprocess` is only tried on a few rows for that. Transforms get one row at a time. Methods that read
    rows outside their steps, such as `qffl`, `fedlc` and `mimelite`, are refused.

    Args:
        clip_norm: The bound on the L2 norm of a row's gradient.
        noise_multiplier: `z`. Give either it, or `epsilon` and `rounds`.
        epsilon: Each client uses the least noise that keeps its own `rounds` rounds within this.
        rounds: The most that a client takes part in. A run that would need more is refused.
        delta: By default 1e-5, and for a client of over 10,000 rows a tenth of one over their number.
        noise_seed: Makes a run repeatable, and its guarantee "simulated". With None, batches and noise come from
            a fresh secret.
        prior_noise: The noise multiplier of one Gaussian release that each client made of its rows before
            training, and is charged too. An experiment sets it for its scaling.
    """

    clip_norm: float
    noise_multiplier: float | None = None
    _: KW_ONLY
    epsilon: float | None = None
    rounds: int | None = None
    delta: float | None = None
    noise_seed: int | None = None
    prior_noise: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "clip_norm", real_number("clip_norm", self.clip_norm, ends="()"))
        if self.delta is not None:
            real_number("delta", self.delta, 0, 1, ends="()")
        accountant.check_noise(self, takes_rounds=False)
        if self.noise_multiplier != 0:
            accountant.library()

    def delta_for(self, rows: int) -> float:
        """The delta of a client with so many rows."""
        return self.delta or min(_USUAL_DELTA, 0.1 / rows)

    def plan(self, rows: int, batch_size: int | None, steps: int) -> Spending:
        """What a client spends in a round of so many steps."""
        chance = min(batch_size or rows, rows) / rows
        if self.noise_multiplier is not None:
            return Spending(rows, chance, float(self.noise_multiplier), steps)
        assert self.epsilon is not None and self.rounds is not None
        prior = ((1.0, self.prior_noise, 1),) if self.prior_noise else ()
        noise = accountant.noise_for(self.epsilon, self.delta_for(rows), chance, steps * self.rounds, prior)
        return Spending(rows, chance, noise, steps)


def with_noise(privacy: object) -> DPSGD | None:
    """These settings, if they are DP-SGD's and add noise."""
    return privacy if isinstance(privacy, DPSGD) and privacy.noise_multiplier != 0 else None


class RowLedger:
    """A state's ledger, which is copied before it is added to.

    It has how many `rounds` it covers, any `prior_noise`, the `worst` epsilon and delta so far, and for each of its
    `clients` the `rows`, the `rounds` that it took part in, and its `releases`.
    """

    def __init__(self, privacy: DPSGD, kept: Nest, done: int) -> None:
        """`done` is the rounds of the state. Those that the ledger lacks had no noise."""
        self._privacy = privacy
        self._clients, self._rounds = dict(kept.get("clients", {})), kept.get("rounds", 0)
        noises = [float(each) for each in (privacy.prior_noise, kept.get("prior_noise")) if each]
        self._prior = min(noises, default=None)
        self._worst = {"epsilon": 0.0, "delta": 0.0, "secret": True} | kept.get("worst", {})
        if done > self._rounds:
            self._worst["epsilon"], self._rounds = np.inf, done
        self._is_void = self._worst["epsilon"] == np.inf

    def check(self, client_id: str, more: int) -> None:
        """Refuse a client so many more rounds, if that would break the budget."""
        if (epsilon := self._privacy.epsilon) is None:
            return
        if self._is_void:
            raise SettingError(
                f"The state has had rounds without DP-SGD, so no noise keeps a row within epsilon {epsilon:g}. Start "
                "from sim.init(). Weights from public data can go in by sim.init().with_weights(...)."
            )
        total = more + self._clients.get(client_id, {}).get("rounds", 0)
        if total > whole_number("rounds", self._privacy.rounds):
            raise SettingError(
                f"client {quoted(client_id)} would take part in {total:,} rounds, and its budget of epsilon "
                f"{epsilon:g} is for {self._privacy.rounds:,}. Ask for fewer, or give DPSGD all the rounds from "
                "the start."
            )

    def add_round(self, spending: dict[str, Spending]) -> Nest:
        """The ledger to keep, after a round in which these clients took these steps."""
        is_secret, budget = self._privacy.noise_seed is None, self._privacy.epsilon
        for client_id, (rows, chance, noise, steps) in spending.items():
            own = self._clients.get(client_id, {"rounds": 0, "releases": np.zeros((0, 4))})
            releases = accountant.recorded(own["releases"], chance, noise, steps, secret=is_secret)
            self._clients[client_id] = {"rows": rows, "rounds": own["rounds"] + 1, "releases": releases}
            epsilon, delta = self._spent(client_id)
            if budget is not None and epsilon > budget * (1 + 1e-9):
                raise SettingError(
                    f"client {quoted(client_id)} would spend epsilon {epsilon:.4g} of {budget:g}, with the rounds "
                    "that the state had under other settings. The round is not kept."
                )
            worst = self._worst
            self._worst = {"epsilon": max(worst["epsilon"], epsilon), "delta": max(worst["delta"], delta)}
            self._worst["secret"] = worst["secret"] and is_secret
        self._rounds += 1
        prior = {"prior_noise": self._prior} if self._prior else {}
        return {"rounds": self._rounds, "worst": self._worst, "clients": self._clients} | prior

    def total(self) -> dict[str, Any]:
        """The `epsilon`, `delta` and `guarantee` of any one row. Clients share no row, so they do not add up."""
        epsilon, delta, is_secret = self._worst.values()
        delta = delta or self._privacy.delta_for(1)
        if self._prior and not self._clients:
            epsilon = max(epsilon, accountant.epsilon_of([(1.0, self._prior, 1)], delta))
        return {"epsilon": epsilon, "delta": delta, "guarantee": accountant.worth(epsilon, is_secret)}

    def by_client(self) -> dict[str, float]:
        """The epsilon of each client that has trained."""
        return {client_id: self._spent(client_id)[0] for client_id in self._clients}

    def _spent(self, client_id: str) -> tuple[float, float]:
        own = self._clients[client_id]
        releases = own["releases"][:, :3].tolist() + ([[1.0, self._prior, 1]] if self._prior else [])
        delta = self._privacy.delta_for(own["rows"])
        return np.inf if self._is_void else accountant.epsilon_of(releases, delta), delta
