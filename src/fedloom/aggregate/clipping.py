"""Bounds on the size of a reply: fixed, or following a quantile of the clients' norms."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedloom.aggregate.aggregator import Aggregator, Reply, Turn, arrays_of, map_arrays
from fedloom.aggregate.mean import MEAN
from fedloom.aggregate.wrapper import Changed, Wrapper
from fedloom.errors import real_number
from fedloom.trees import Nest

_RUN, _TINY = 512, 1e-20


@dataclass(frozen=True)
class Adaptive:
    """A bound that follows a quantile of the clients' norms (Andrew et al., 2021).

    After a round in which a share `b` of the norms were at most the estimate,
    `estimate *= exp(-learning_rate * (b - quantile))`. The bound is `multiplier * estimate + increment`.
    """

    initial: float = 0.1
    quantile: float = 0.5
    learning_rate: float = 0.2
    multiplier: float = 1.0
    increment: float = 0.0

    def __post_init__(self) -> None:
        for name in ("initial", "learning_rate", "multiplier"):
            object.__setattr__(self, name, real_number(name, getattr(self, name), ends="()"))
        object.__setattr__(self, "quantile", real_number("quantile", self.quantile, 0, 1, ends="[]"))
        object.__setattr__(self, "increment", real_number("increment", self.increment))

    def moved(self, estimate: float, share: float) -> float:
        """The estimate after a round in which this share of the norms were at most `estimate`."""
        return estimate * math.exp(-self.learning_rate * (share - self.quantile))


def checked_bound(name: str, bound: float | Adaptive) -> float | Adaptive:
    return bound if isinstance(bound, Adaptive) else real_number(name, bound, ends="(]")


def first_estimate(bound: float | Adaptive) -> Nest:
    return {"estimate": bound.initial} if isinstance(bound, Adaptive) else {}


def estimate(bound: float | Adaptive, state: Nest) -> float:
    return float(state.get("estimate", bound.initial)) if isinstance(bound, Adaptive) else bound


def current(bound: float | Adaptive, state: Nest) -> float:
    return (
        bound.multiplier * estimate(bound, state) + bound.increment if isinstance(bound, Adaptive) else bound
    )


def clipped(reply: Reply, bound: float | Adaptive, state: Nest) -> tuple[Reply, dict[str, int]]:
    """The reply within the bound, in the L2 norm of all its channels together, and what to count of it."""
    norm = math.sqrt(sum(map(_sum_of_squares, arrays_of(reply))))
    limit = current(bound, state)
    if not math.isfinite(norm):
        reply, norm = map_arrays(np.zeros_like, reply), math.inf
    elif norm > limit:
        reply = map_arrays(partial(_scaled, limit / norm), reply)
    return reply, _counted(norm, bound, state)


def _sum_of_squares(array: Any) -> float:
    """Short runs of float32 are added up as they are, which is several times as fast, and right to seven digits."""
    flat, total = np.ravel(array), 0.0
    if flat.dtype == np.float32 and (whole := flat.size - flat.size % _RUN):
        runs = flat[:whole].reshape(-1, _RUN)
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            quick = float(np.vecdot(runs, runs).sum(dtype=np.float64))
        if _TINY < quick < math.inf:
            flat, total = flat[whole:], quick
    return total + float(np.einsum("i,i", flat, flat, dtype=np.float64))


def _scaled(factor: float, array: Any) -> Any:
    # The factor for a huge update is too small for float32.
    dtype = np.result_type(array, np.float32)
    return np.multiply(array, factor, dtype=dtype if factor > _TINY else np.float64).astype(dtype, copy=False)


def _counted(norm: float, bound: float | Adaptive, state: Nest) -> dict[str, int]:
    return {
        "clients": 1,
        "over": int(norm > current(bound, state)),
        "below": int(norm <= estimate(bound, state)),
    }


@dataclass(frozen=True)
class _Bounded(Wrapper):
    norm: float | Adaptive
    inner: Aggregator = MEAN

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", checked_bound("norm", self.norm))
        super().__post_init__()

    def leak(self) -> str | None:
        if not isinstance(self.norm, Adaptive):
            return None
        return (
            "its adaptive bound is learned from the clients without noise, so one client can move every other's "
            "update. Use a fixed norm here; DifferentialPrivacy(clip_norm=Adaptive()) adapts privately."
        )

    def init(self) -> Nest:
        return super().init() | first_estimate(self.norm)

    def _next(self, counts: Counter[str], state: Nest) -> Nest:
        if not (isinstance(self.norm, Adaptive) and counts["clients"]):
            return state
        return {"estimate": self.norm.moved(estimate(self.norm, state), counts["below"] / counts["clients"])}


@dataclass(frozen=True)
class Clip(_Bounded):
    """Scales each reply by `min(1, norm / its L2 norm)`, taken over all its channels together.

    The metrics gain `clipped`, a number of clients, and `clip_norm`.
    """

    def change(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> Changed:
        reply, counts = clipped(reply, self.norm, turn.state)
        return Changed(reply, memory, counts)

    def conclude(self, counts: Counter[str], turn: Turn) -> tuple[Nest, dict[str, Any]]:
        metrics = {"clipped": counts["over"], "clip_norm": current(self.norm, turn.state)}
        return self._next(counts, turn.state), metrics


@dataclass(frozen=True)
class Zero(_Bounded):
    """Replaces a reply by zeros if its largest absolute value is over `norm`. The client keeps its weight.

    The metrics gain `zeroed`, a number of clients, and `zero_norm`.
    """

    def change(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> Changed:
        norm = max((float(np.abs(array).max(initial=0)) for array in arrays_of(reply)), default=0.0)
        counts = _counted(norm, self.norm, turn.state)
        return Changed(map_arrays(np.zeros_like, reply) if counts["over"] else reply, memory, counts)

    def conclude(self, counts: Counter[str], turn: Turn) -> tuple[Nest, dict[str, Any]]:
        metrics = {"zeroed": counts["over"], "zero_norm": current(self.norm, turn.state)}
        return self._next(counts, turn.state), metrics
