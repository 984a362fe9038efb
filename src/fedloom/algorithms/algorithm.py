"""The parts of an algorithm, put together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from fedloom.aggregate import Aggregator, Cohort, Mean
from fedloom.aggregate.function import as_aggregator
from fedloom.aggregate.privacy import noise_in
from fedloom.algorithms.rules import ClientRule, ServerRule
from fedloom.errors import SettingError, real_number, whole_number
from fedloom.optim import Optimizer
from fedloom.optim.optimizer import check_optimizer
from fedloom.trees import Nest, Tree, count_bytes

Weighting: TypeAlias = Literal["examples", "processed", "uniform"]


@dataclass(frozen=True)
class Algorithm:
    """A federated algorithm, for any model on any engine. Its defaults are FedAvg's.

    `weighting` is a client's weight: `"examples"` is its real rows, `"processed"` the rows that it trained
    on over all epochs, and `"uniform"` one each. With `full_batch` a client takes one step, on all its rows.
    `objective(net, batch, local)` gives the number that a step minimises, in place of the model's loss.
    With a `buffer` it is asynchronous, and `staleness` is as in `fedbuff`.
    """

    client_optimizer: Optimizer
    client: ClientRule = field(default_factory=ClientRule)
    aggregator: Aggregator = field(default_factory=Mean)
    server: ServerRule = field(default_factory=ServerRule)
    weighting: Weighting = "examples"
    full_batch: bool = False
    objective: Callable[..., Any] | None = None
    buffer: int | None = None
    staleness: float | Callable[[int], float] = 0.5

    def __post_init__(self) -> None:
        check_optimizer("client_optimizer", self.client_optimizer)
        object.__setattr__(self, "aggregator", as_aggregator("aggregator", self.aggregator))
        for name, kind in (("client", ClientRule), ("server", ServerRule)):
            if not isinstance(rule := getattr(self, name), kind):
                raise SettingError(
                    f"{name} must be an instance of fl.algorithms.{kind.__name__}, not {rule!r}."
                )
        if isinstance(self.objective, type) or not (self.objective is None or callable(self.objective)):
            raise SettingError(f"objective must be a function (net, batch, local), not {self.objective!r}.")
        if self.buffer is not None:
            whole_number("buffer", self.buffer)
        if not callable(self.staleness):
            real_number("staleness", self.staleness)
        if self.weighting not in get_args(Weighting):
            raise SettingError(f"weighting must be one of {get_args(Weighting)}, not {self.weighting!r}.")
        if self.aggregator.needs_equal_votes and self.weighting != "uniform":
            raise SettingError(
                f'Differential privacy does not go with weighting="{self.weighting}": a large client could move '
                'the model by more than the noise hides. Pass weighting="uniform".'
            )
        self.client.check(self)
        if self.client.has_statistics and noise_in(self.aggregator):
            raise SettingError(
                "This method has each client send statistics of its own rows before the first round, and no noise "
                "covers those. Under privacy use fedavg, and augment with a generator that is trained with epsilon=."
            )

    @property
    def is_personal(self) -> bool:
        """Whether a client's own weights can differ from the server's."""
        return self.client.is_personal

    @property
    def is_plain(self) -> bool:
        """Whether the server needs only the weighted sum of the clients' changes, as in FedAvg."""
        return type(self.client) is ClientRule and type(self.aggregator) is Mean

    def weights_for(self, weights: Tree, memory: Nest) -> Tree:
        """The weights that a client would use itself. `memory` is `state.memory.get(client_id, {})`."""
        return self.client.weights_for(weights, memory.get("client", {}))

    def weight(self, examples: int, lengths: np.ndarray) -> float:
        """The weight of a client with so many real rows, whose batches have these lengths."""
        if self.weighting == "processed":
            return float(lengths.sum())
        return float(examples) if self.weighting == "examples" else 1.0

    def check(self, cohort: Cohort, parameters: Tree | None = None) -> None:
        """Raise a `SettingError` if some part cannot serve such a cohort, which trains these shared parameters."""
        if parameters is not None:
            cohort = cohort._replace(reply_bytes=self.client.reply_bytes(count_bytes(parameters)))
        self.server.check_aggregator(self.aggregator)
        self.aggregator.check(cohort)
        self.server.check(cohort)

    def shared(self, weights: Tree, parameters: Sequence[str]) -> Tree:
        """The parameters that the server looks after."""
        shared = self.client.shared(weights)
        found = {name: shared[name] for name in parameters if name in shared}
        # A rule with its own `update` may send other things alone, as FedProto does.
        if not found and self.client.trains_once:
            raise SettingError(
                "Every parameter is personal, so the clients have nothing to share. Name fewer layers."
            )
        return found
