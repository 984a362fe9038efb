"""FedDyn: each client's loss is tilted, so that its minimum moves to that of all."""

from dataclasses import dataclass, replace

import numpy as np

from fedloom.aggregate import Aggregator, Cohort, Reply
from fedloom.algorithms.algorithm import Algorithm
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import ClientResult, ClientStart
from fedloom.algorithms.rules import ClientRule, ServerRule, Turnout
from fedloom.errors import SettingError, real_number
from fedloom.optim import Optimizer, Wrapper
from fedloom.trees import Nest, Tree


def feddyn(
    client_optimizer: Optimizer, *, alpha: float = 0.01, aggregator: AnyAggregator = None
) -> Algorithm:
    """FedDyn (Acar et al., 2021): the gradient gains `alpha * (w - w_server + s)`, and then `s -= update`.

    A client's `s` starts at zero. The new model is the cohort's plain mean, plus the mean of `s` over all clients.

    Clients count equally. It needs the exact mean, so it allows no clipping, and compression only with error
    feedback.
    """
    optimizer = DynOptimizer(client_optimizer, real_number("alpha", alpha, ends="()"))
    base = fedavg(optimizer, aggregator=aggregator, weighting="uniform")
    return replace(base, client=DynClient(), server=DynServer())


@dataclass(frozen=True)
class DynOptimizer(Wrapper):
    alpha: float

    def change(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> Tree:
        # Personal layers and fine-tuning have no anchor.
        anchor = extras.get("anchor", {})
        return gradients | {
            name: gradients[name] + self.alpha * (parameters[name] - anchor[name]) for name in anchor
        }


@dataclass(frozen=True)
class DynClient(ClientRule):
    def check(self, algorithm: Algorithm) -> None:
        if not isinstance(algorithm.client_optimizer, DynOptimizer) or algorithm.weighting != "uniform":
            raise SettingError(
                "FedDyn's client optimizer and weighting cannot be swapped. Call feddyn(...) again."
            )

    def begin(self, broadcast: Nest, memory: Nest) -> ClientStart:
        anchor = {name: w - memory.get(name, 0) for name, w in broadcast["shared"].items()}
        return ClientStart(broadcast["weights"], {"anchor": anchor})

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        return super().end(result)[0], {
            name: result.memory.get(name, 0) - d for name, d in result.update.items()
        }


@dataclass(frozen=True)
class DynServer(ServerRule):
    def check(self, cohort: Cohort) -> None:
        if cohort.population is None:
            raise SettingError(
                "FedDyn takes a mean over the whole population, so Simulation needs its clients."
            )

    def check_aggregator(self, aggregator: Aggregator) -> None:
        for part in aggregator.parts:
            self.check_aggregator(part)
        if not (aggregator.is_mean and getattr(aggregator, "error_feedback", True)):
            raise SettingError(
                f"FedDyn cannot use {type(aggregator).__name__}: the server's sum of the updates has to stay that "
                "of the clients, or training settles in the wrong place. Use Mean, or compression with "
                "error_feedback=True; for clipping, noise or a robust aggregator, use fedprox."
            )

    def init(self, parameters: Tree) -> Nest:
        return super().init(parameters) | {"mean": {name: np.zeros_like(w) for name, w in parameters.items()}}

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        return {"weights": weights, "shared": {name: weights[name] for name in state["mean"]}}

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        assert turnout.population is not None, "check() refuses it"
        share, update = turnout.clients / turnout.population, channels["update"]
        mean = {name: s - share * update[name] for name, s in state["mean"].items()}
        update = {name: update[name] - s for name, s in mean.items()}
        return super().apply(weights, state | {"mean": mean}, channels | {"update": update}, turnout)
