"""SCAFFOLD: control variates against client drift."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedloom.aggregate import Aggregator, Channel, Cohort, Reply
from fedloom.aggregate.aggregator import CONTROL
from fedloom.aggregate.wrapper import layers_of
from fedloom.algorithms.algorithm import Algorithm, Weighting
from fedloom.algorithms.averaging import AnyAggregator, fedavg
from fedloom.algorithms.client import ClientResult, ClientStart
from fedloom.algorithms.rules import PLAIN, ClientRule, ServerRule, Turnout
from fedloom.data.examples import Array
from fedloom.errors import SettingError, name_of
from fedloom.optim import SGD, Optimizer, Wrapper
from fedloom.trees import Nest, Tree, each


def scaffold(
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = PLAIN,
    *,
    aggregator: AnyAggregator = None,
    weighting: Weighting = "examples",
) -> Algorithm:
    """SCAFFOLD (Karimireddy et al., 2020, option II), for plain SGD on the clients.

    A client steps along `g + c - c_i`, and after `K` steps keeps `c_i += update / (K * rate) - c`. The
    server's `c` is the weighted mean of `c_i` over the whole population, in which `c_i` starts at zero.

    With `weighting="uniform"` it is the paper's algorithm, and with "examples" it converges to the optimum of the
    pooled rows. It needs the exact mean, so it allows compression but no clipping, noise or robust aggregator.
    """
    base = fedavg(client_optimizer, server_optimizer, aggregator=aggregator, weighting=weighting)
    return replace(
        base,
        client_optimizer=Corrected(client_optimizer),
        client=ScaffoldClient(),
        server=ScaffoldServer(server_optimizer),
    )


@dataclass(frozen=True)
class Corrected(Wrapper):
    def change(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> Tree:
        # Personal layers and fine-tuning have no correction.
        return gradients | each(lambda c, g: g + c, extras.get("correction", {}), gradients)


@dataclass(frozen=True)
class ScaffoldClient(ClientRule):
    def check(self, algorithm: Algorithm) -> None:
        optimizer = algorithm.client_optimizer
        if not isinstance(optimizer, Corrected):
            raise SettingError(
                "SCAFFOLD's client optimizer cannot be swapped. Build it again with scaffold(...)."
            )
        if type(optimizer.optimizer) is not SGD or optimizer.optimizer.momentum:
            raise SettingError(
                f"SCAFFOLD cannot use {optimizer.optimizer}: it reads a client's mean gradient off its update, "
                "which holds for plain SGD alone. Use fl.optim.SGD(rate); the server's optimizer can be any."
            )

    def reply_bytes(self, update_bytes: int) -> int:
        return 2 * update_bytes

    def begin(self, broadcast: Nest, memory: Nest) -> ClientStart:
        correction = (
            each(np.subtract, broadcast["control"], memory["control"]) if memory else broadcast["control"]
        )
        return ClientStart(broadcast["weights"], {"correction": correction})

    def end(self, result: ClientResult) -> tuple[Reply, Nest]:
        extras, memory = result.start.extras, result.memory
        old = memory["control"] if memory else each(np.zeros_like, result.update)
        length = result.steps * extras["learning_rate"]
        new = each(partial(_variate, length), result.update, extras["correction"]) if length else old
        # The server's sum holds the old variate at the old weight.
        held = memory.get("weight", 0.0) / (result.weight or 1.0)
        change = Channel(each(lambda n, o: n - (o if held == 1 else held * o), new, old), result.weight)
        return super().end(result)[0] | {CONTROL: change}, {"control": new, "weight": result.weight}


def _variate(length: float, update: Array, correction: Array) -> Array:
    """One new array, and read-only, so that the client's memory takes it with no copy."""
    variate = np.asarray(update / length)
    variate -= correction
    variate.flags.writeable = False
    return variate


@dataclass(frozen=True)
class ScaffoldServer(ServerRule):
    def check(self, cohort: Cohort) -> None:
        if cohort.population is None:
            raise SettingError(
                "SCAFFOLD's control variate is a mean over the whole population, so Simulation needs its clients."
            )

    def check_aggregator(self, aggregator: Aggregator) -> None:
        if not aggregator.is_mean:
            culprit = [each for each in layers_of(aggregator) if not each.is_mean][-1]
            raise SettingError(
                f"SCAFFOLD cannot use {name_of(culprit)}: the server's control variate has to stay the exact mean "
                "of the clients', or training settles in the wrong place. Use Mean, with compression if you like; "
                "for clipping, noise or a robust aggregator, use fedprox or fedavg."
            )

    def init(self, parameters: Tree) -> Nest:
        control = each(lambda w: np.zeros(w.shape, np.promote_types(w.dtype, np.float32)), parameters)
        return super().init(parameters) | {"control": control, "replies": 0, "mean_weight": 0.0}

    def broadcast(self, weights: Tree, state: Nest) -> Nest:
        return {"weights": weights, "control": state["control"]}

    def apply(
        self, weights: Tree, state: Nest, channels: dict[str, Tree], turnout: Turnout
    ) -> tuple[Tree, Nest]:
        assert turnout.population is not None, "check() refuses it"
        # The population's weight is taken to be its size times the mean weight so far, so that no client is read
        # just for its size. The point that training converges to does not depend on it.
        replies = state["replies"] + turnout.clients
        mean = (state["mean_weight"] * state["replies"] + turnout.weight) / replies
        kept, added = state["mean_weight"] / mean, turnout.weight / (turnout.population * mean)
        control = each(lambda c, change: kept * c + added * change, state["control"], channels[CONTROL])
        state = state | {"control": control, "replies": replies, "mean_weight": mean}
        return super().apply(weights, state, channels, turnout)
