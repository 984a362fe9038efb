"""Differential privacy for whole clients."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from fedloom import seeds
from fedloom.aggregate.aggregator import (
    COUNTS,
    Aggregate,
    Aggregator,
    Channel,
    Cohort,
    Reply,
    Turn,
    arrays_of,
    map_arrays,
)
from fedloom.aggregate.clipping import Adaptive, checked_bound, clipped, current, estimate, first_estimate
from fedloom.aggregate.mean import MEAN
from fedloom.aggregate.secure import SecureSum
from fedloom.aggregate.wrapper import inmost_state, layers_of
from fedloom.errors import SettingError, name_of, real_number
from fedloom.privacy import accountant
from fedloom.secret import Gaussian
from fedloom.trees import Nest, Tree, map_leaves


class _DefaultDelta(float):
    """1e-5, or less in a large population. It is a number, so a run's settings record it as they do 1e-5."""

    def __repr__(self) -> str:
        return "min(1e-5, 0.1 / population)"


_DELTA = _DefaultDelta(1e-5)
_MOST_FOR_GENERATORS = 0.99
"""Of a target epsilon. A generator that was given the same target has spent a hair less than all of it."""


@dataclass(frozen=True)
class DifferentialPrivacy(Aggregator):
    """DP-FedAvg (McMahan et al., 2018): `(sum of clipped replies + N(0, (z * clip_norm)**2)) / clients_per_round`.

    A reply is clipped over all its channels together, and all of them get noise. The divisor is fixed,
    however many clients came. The metrics gain `epsilon` (spent so far), `delta`, `guarantee` ("real",
    "simulated" or "none"), `noise_multiplier`, `clip_norm` and `clipped`. Epsilon includes what the simulation's
    generators spent on the clients.

    A round with no clients still adds noise and spends epsilon. Clients that you pass to `step` are accounted with no
    gain from sampling. Integer buffers are withheld, and a running variance that noise takes below zero becomes zero.
    With an `Adaptive` norm, the count gets noise of deviation `s = max(clients_per_round / 20, z)`, and the updates'
    multiplier rises to `(z**-2 - (2 * s)**-2)**-0.5`. A `Wrapper` of your own may go around it only if its `leak()`
    returns None.

    Args:
        clip_norm: The bound on a reply's L2 norm. An `Adaptive` one learns from a noised count, which is paid
            for out of the same `noise_multiplier` (Andrew et al., 2021).
        noise_multiplier: `z`. Give either it, or `epsilon` and `rounds`.
        epsilon: Use the least noise that keeps `rounds` rounds within this. A round that would spend more is refused.
        delta: The guarantee's delta. None adds the noise but claims and reports no guarantee.
        inner: `Mean()`, or a `SecureSum` with `threshold=1`. Put other aggregators around this one.
        noise_seed: Makes a run repeatable, and its guarantee "simulated", since whoever has the seed can
            subtract the noise. With None, noise and cohorts come from fresh secrets.
        prior_noise: The noise multiplier of one Gaussian release about all clients that was made before
            training, and is charged too. An experiment sets it for its scaling.
    """

    clip_norm: float | Adaptive
    noise_multiplier: float | None = None
    _: KW_ONLY
    epsilon: float | None = None
    rounds: int | None = None
    delta: float | None = _DELTA
    inner: Aggregator = MEAN
    noise_seed: int | None = None
    prior_noise: float | None = None
    takes_turns: ClassVar[bool] = False
    """Whether its guarantee rests on clients coming in turn, and not on sampling."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "clip_norm", checked_bound("clip_norm", self.clip_norm))
        if self.delta is not None:
            real_number("delta", self.delta, 0, 1, ends="()")
        accountant.check_noise(self, takes_rounds=self.takes_turns)
        if self.epsilon is not None and self.delta is None:
            raise SettingError(f"{type(self).__name__} needs a delta to go with its epsilon.")
        if self.noise_multiplier != 0 and self.clip_norm == math.inf:
            raise SettingError("The noise is noise_multiplier * clip_norm, so clip_norm must be finite.")
        if type(self.inner) is SecureSum:
            if self.inner.threshold != 1 or isinstance(self.inner.threshold, float):
                raise SettingError(
                    "A secure sum that gives up tells that too few clients came, which no noise covers. Under "
                    "privacy, give it threshold=1."
                )
        elif self.inner != MEAN:
            raise SettingError(
                f"{name_of(self.inner)} cannot go inside DifferentialPrivacy: the noise covers a plain sum of "
                "clipped updates, which one client moves by at most clip_norm. Compression and fixed bounds can "
                "go around it, as in Quantize(8, inner=DifferentialPrivacy(...))."
            )
        if self.is_private and self.noise_multiplier != 0:
            accountant.library()

    @property
    def needs_equal_votes(self) -> bool:
        return True

    @property
    def is_private(self) -> bool:
        return self.delta is not None

    def check(self, cohort: Cohort) -> None:
        if cohort.expected is None:
            raise SettingError(
                "DifferentialPrivacy divides by a fixed number of clients, as the true one is private. "
                "Give Simulation clients_per_round."
            )
        self.inner.check(cohort._replace(size=cohort.expected))
        if self.is_private:
            self._check_sampling(cohort)

    def _check_sampling(self, cohort: Cohort) -> None:
        if cohort.chance is None:
            raise SettingError(
                "The privacy accountant describes Poisson sampling, in which each client is drawn independently, "
                "and not this sampler. Leave out sampler=, and Poisson sampling is used."
            )

    def init(self) -> Nest:
        return {"ledger": np.zeros((0, 4))} | first_estimate(self.clip_norm)

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Any, Nest]:
        reply, counts = clipped(_released(reply), self.clip_norm, turn.state)
        if isinstance(self.inner, SecureSum):
            # Rounding may lengthen a reply, which has to stay within the norm.
            slack = self.inner.step * math.sqrt(sum(array.size for array in arrays_of(reply)))
            if (room := current(self.clip_norm, turn.state) - slack) <= 0:
                raise SettingError(
                    "The secure sum's rounding alone could exceed clip_norm. Give it more levels."
                )
            reply = clipped(reply, room, {})[0]
        return (self.inner.encode(reply, {}, client_id, turn)[0], counts), memory

    def reduce(self, total: Any, message: Any) -> tuple[Any, Counter[str]]:
        sums, counts = total or (None, Counter())
        counts.update(message[1])
        return self.inner.reduce(sums, message[0]), counts

    def merge(self, total: Any, other: Any) -> tuple[Any, Counter[str]]:
        return self.inner.merge(total[0], other[0]), total[1] + other[1]

    def upload_share(self, cohort: Cohort) -> float:
        return self.inner.upload_share(cohort)

    def idle(self, turn: Turn) -> Aggregate:
        # A model that stood still would tell that nobody came.
        return self.finish((map_arrays(np.zeros_like, _released(turn.blank())), Counter()), turn)

    def finish(self, total: tuple[Any, Counter[str]], turn: Turn) -> Aggregate:
        (sums, counts), expected, metrics = total, turn.cohort.expected, dict[str, Any]()
        if isinstance(self.inner, SecureSum) and counts["clients"]:
            sums, metrics = self.inner.decoded(sums)
        assert expected is not None, "check() refuses it"
        state = self._ledger_after(turn.state, turn.cohort, turn.round, 1) | self._prior(turn.state)
        secret = turn.secrets.noise if turn.secrets else None
        if secret is None and self.noise_seed is not None:
            secret = seeded_secret(self.noise_seed, turn.seed)
        gaussian = Gaussian(secret, f"round {turn.round}")
        noise = on_updates = self._noise(turn.state, turn.cohort)
        if isinstance(self.clip_norm, Adaptive):
            # Each client adds 1/2 or -1/2 to the count. The paper's deviation is too little for a small cohort.
            on_count = max(expected / 20, noise) if noise else 0.0
            on_updates = (noise**-2 - (2 * on_count) ** -2) ** -0.5 if noise else 0.0
            count = counts["below"] - counts["clients"] / 2 + on_count * float(gaussian())
            state["estimate"] = self.clip_norm.moved(
                estimate(self.clip_norm, turn.state), count / expected + 0.5
            )
        norm = current(self.clip_norm, turn.state)
        deviation = on_updates * norm if noise else 0.0
        channels = map_leaves(
            lambda x: x / expected, self._noised(sums, deviation, gaussian, turn.state, state)
        )
        metrics |= self._spent(state, turn.cohort) | {"noise_multiplier": noise, "clip_norm": norm}
        return Aggregate(channels, state, metrics | {"clipped": counts["over"]}, expected)

    def _noised(
        self, sums: Reply, deviation: float, gaussian: Gaussian, before: Nest, after: Nest
    ) -> dict[str, Tree]:
        """It may add to the state `after` the round."""
        noised = map_arrays(lambda x: x + deviation * gaussian(x.shape, x.dtype), sums)
        return {name: channel.value for name, channel in noised.items()}

    def _delta(self, cohort: Cohort) -> float | None:
        if not isinstance(self.delta, _DefaultDelta):
            return self.delta
        return min(float(self.delta), 0.1 / (cohort.population or cohort.expected or 1))

    def _noise(self, state: Nest, cohort: Cohort) -> float:
        if self.noise_multiplier is not None:
            return float(self.noise_multiplier)
        delta, generators = self._delta(cohort), state.get("generators", {}).values()
        assert self.epsilon is not None and delta is not None
        spent = guarantee_of(generators, delta)["epsilon"] if generators else 0.0
        if spent == math.inf:
            raise SettingError(
                f"A generator may have learned from the clients without privacy, so no noise keeps the run within "
                f"epsilon {self.epsilon:g}. Train it with epsilon= too, or on a public pool. If it is from an older "
                'file, and you know that it was a pool\'s, use dataclasses.replace(generator, trained_on="pool").'
            )
        if spent > _MOST_FOR_GENERATORS * self.epsilon:
            raise SettingError(
                f"The generator has spent epsilon {spent:.4g}, which leaves nothing of {self.epsilon:g} for training: "
                "DifferentialPrivacy's epsilon is for the two together. Raise it, or lower the generator's."
            )
        prior = [(1.0, self.prior_noise, 1)] if self.prior_noise else []
        prior += sorted(tuple(release) for ledger in generators for release in ledger[:, :3].tolist())
        return self._calibrated(delta, cohort, tuple(prior))

    def _calibrated(self, delta: float, cohort: Cohort, prior: tuple[tuple[float, ...], ...]) -> float:
        return accountant.noise_for(self.epsilon, delta, cohort.chance or 1.0, self.rounds, prior)

    def _releases(self, cohort: Cohort, noise: float, rounds: int) -> tuple[float, float, int]:
        """So many rounds, as the accountant takes them."""
        return cohort.chance or 1.0, noise, rounds

    def _recorded(self, state: Nest, ledger: np.ndarray, cohort: Cohort, noise: float, more: int) -> Nest:
        release = self._releases(cohort, noise, more)
        return {"ledger": accountant.recorded(ledger, *release, secret=self.noise_seed is None)}

    def _ledger_after(self, state: Nest, cohort: Cohort, done: int, more: int) -> Nest:
        """The state's ledger after `more` rounds that follow `done`, or an error if they would break the budget."""
        ledger = _up_to(state, done)
        # With no delta, nothing checks that the rest of the algorithm keeps a guarantee.
        noise = self._noise(state, cohort) if self.is_private else 0.0
        after = self._recorded(state, ledger, cohort, noise, more)
        if self.epsilon is None:
            return after
        spent = self._spent(after | self._prior(state), cohort)["epsilon"]
        if spent <= self.epsilon * (1 + 1e-9):
            return after
        if spent == math.inf:
            raise SettingError(
                f"The state has had rounds without privacy, so no noise keeps it within epsilon {self.epsilon:g}. "
                "Start from sim.init(). Weights from public data can go in by sim.init().with_weights(...)."
            )
        raise SettingError(
            f"{done + more:,} rounds would spend epsilon {spent:.4g}, and the privacy budget is {self.epsilon:g} "
            f"over {self.rounds:,} rounds. Ask for fewer, or give {type(self).__name__} all the rounds from the start."
        )

    def _prior(self, state: Nest) -> Nest:
        """A state keeps the charge for what was released before its rounds, whatever it goes on under."""
        noises = [float(each) for each in (self.prior_noise, state.get("prior_noise")) if each]
        generators = {"generators": state["generators"]} if "generators" in state else {}
        return generators | ({"prior_noise": min(noises)} if noises else {})

    def _spent(self, state: Nest, cohort: Cohort) -> dict[str, Any]:
        if (delta := self._delta(cohort)) is None:
            return {}
        prior = [np.array([[1.0, state["prior_noise"], 1, True]])] if "prior_noise" in state else []
        return guarantee_of([*prior, *state.get("generators", {}).values(), state["ledger"]], delta)


def guarantee_of(ledgers: Iterable[np.ndarray], delta: float) -> dict[str, Any]:
    """The `epsilon`, `delta` and `guarantee` of all their releases together."""
    ledger = np.vstack(list(ledgers))
    spent = accountant.epsilon_of(ledger[:, :3].tolist(), delta)
    return {"epsilon": spent, "delta": delta, "guarantee": accountant.worth(spent, bool(ledger[:, 3].all()))}


def charged(aggregator: Aggregator, state: Nest, generators: dict[str, np.ndarray]) -> Nest:
    """The aggregator's state, with these generators' ledgers if it counts privacy. A key is counted once."""
    if not isinstance(layers_of(aggregator)[-1], DifferentialPrivacy):
        return state
    if aggregator.parts:
        return state | {"inner": charged(aggregator.parts[-1], state.get("inner", {}), generators)}
    return state | {"generators": generators | state.get("generators", {})}


def _released(reply: Reply) -> Reply:
    """In floats, since noise is drawn in an array's own type."""
    # Counts are withheld: they give away a client's size, and would crowd its update out of the norm.
    sent = {name: Channel(channel.value, 1.0) for name, channel in reply.items() if name != COUNTS}
    return map_arrays(lambda array: np.asarray(array, np.result_type(array, np.float32)), sent)


def noise_in(aggregator: Aggregator) -> DifferentialPrivacy | None:
    """The part of an aggregator that adds noise, if there is one."""
    inmost = layers_of(aggregator)[-1]
    return inmost if isinstance(inmost, DifferentialPrivacy) and inmost.noise_multiplier != 0 else None


def needs_secrets(aggregator: Aggregator) -> bool:
    privacy = noise_in(aggregator)
    return privacy is not None and privacy.noise_seed is None


def seeded_secret(noise_seed: int, seed: int, name: str = "") -> int:
    """What stands in for a secret under `noise_seed`. Each seed of a study, and each arm, has its own."""
    return int.from_bytes(seeds.digest(noise_seed, "privacy", seed, name))


def check_budget(aggregator: Aggregator, state: Nest, cohort: Cohort, done: int, more: int) -> None:
    """Refuse rounds that would overspend, before they are trained."""
    if (privacy := noise_in(aggregator)) is not None and more > 0:
        privacy._ledger_after(inmost_state(aggregator, state), cohort, done, more)


def spent_so_far(aggregator: Aggregator, state: Nest, cohort: Cohort, done: int) -> dict[str, Any]:
    """The `epsilon`, `delta` and `guarantee` of a state. Empty unless the aggregator claims any."""
    if not isinstance(privacy := layers_of(aggregator)[-1], DifferentialPrivacy):
        return {}
    state = inmost_state(aggregator, state)
    return privacy._spent(state | {"ledger": _up_to(state, done)} | privacy._prior(state), cohort)


def _up_to(state: Nest, done: int) -> np.ndarray:
    """The ledger, in which the rounds that it lacks had no noise."""
    ledger: np.ndarray = state.get("ledger", np.zeros((0, 4)))
    if (unprotected := done - int(ledger[:, 2].sum())) > 0:
        return accountant.recorded(ledger, 1.0, 0.0, unprotected, secret=False)
    return np.pad(ledger, ((0, 0), (0, 4 - ledger.shape[1])))


def planned_budget(privacy: DifferentialPrivacy, cohort: Cohort, rounds: int) -> tuple[float, float] | None:
    """The epsilon and delta that are asked for, or that so many rounds come to. None if it claims none."""
    if (delta := privacy._delta(cohort)) is None:
        return None
    training = privacy._releases(cohort, privacy.noise_multiplier or 0.0, rounds)
    return privacy.epsilon or accountant.epsilon_of([training], delta), delta
