"""What a round's clients hand back, and its summary for the metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedloom.aggregate import Reply
from fedloom.engines.engine import Batches, Engine, Scores
from fedloom.engines.tally import Measures, Tally, append_measures, measure
from fedloom.errors import warn
from fedloom.privacy.dpsgd import Spending
from fedloom.training.cohorts import Sample
from fedloom.training.memory import Memory, Stored
from fedloom.training.traffic import saved_by_compression
from fedloom.trees import Nest


class ClientMetrics:
    """What is measured and counted as one client trains."""

    def __init__(self) -> None:
        self.measures: list[Measures] = []
        self.processed = self.synthetic = self.steps = self.bytes_up = 0

    def record(self, engine: Engine, batches: Batches, scores: Sequence[Scores]) -> None:
        labels = batches.labels or batches.rows.targets
        append_measures(
            engine, self.measures, measure(engine, labels, batches.order, batches.lengths, scores)
        )


class ClientOutput(NamedTuple):
    client_id: str
    weight: float
    metrics: ClientMetrics | None
    """None if the client is rejected, since its update or reply is not finite."""
    reply: Reply | None = None
    """None also if it is a part of a `Subtotal`."""
    memory: Nest = {}  # noqa: RUF012
    """What the client keeps for its rule and for the aggregator. Empty leaves its memory as it is."""
    spending: Spending | None = None
    """Under DP-SGD. It counts whether or not the reply does."""


class Subtotal(NamedTuple):
    """The aggregator's total for some clients, made where they trained: in an engine, or on a cluster's worker."""

    total: Any
    bytes_up: int = 0
    """The size of its clients' replies, where their own metrics could not count it."""


class Summary:
    """Pools the clients' outputs, bar their replies."""

    def __init__(self, engine: Engine, memory: Memory, sample: Sample) -> None:
        self.client_weights: list[float] = []
        """The aggregation weights that are not zero."""
        self.memories: dict[str, Stored] = {}
        self.spending: dict[str, Spending] = {}
        self._tally = Tally(engine)
        self._memory, self._sample = memory, sample
        self._counts, self._rejected = ClientMetrics(), list[str]()

    def add(self, output: ClientOutput | Subtotal) -> None:
        if isinstance(output, Subtotal):
            self._counts.bytes_up += output.bytes_up
            return
        client_id, weight, metrics, _, memory, spending = output
        if spending and spending.steps:
            self.spending[client_id] = spending
        if metrics is None:
            self._rejected.append(client_id)
            return
        if weight:
            self.client_weights.append(weight)
        if any(memory.values()) or (memory and client_id in self._memory):
            self.memories[client_id] = self._memory.store(memory)
        for measures in metrics.measures:
            self._tally.add(measures)
        counts = self._counts
        counts.processed += metrics.processed
        counts.synthetic += metrics.synthetic
        counts.steps += metrics.steps
        counts.bytes_up += metrics.bytes_up

    def metrics(self, aggregator_metrics: dict[str, Any], bytes_each: int) -> dict[str, Any]:
        """`bytes_each` is the size of what each client was sent."""
        counts, found = self._counts, self._tally.result()
        found |= {"processed": counts.processed, "synthetic": counts.synthetic, "steps": counts.steps}
        found |= {"clients": len(self._sample.present), "rejected": self._rejected}
        found["bytes_up"] = counts.bytes_up - saved_by_compression(aggregator_metrics)
        found |= {
            "bytes_down": (len(self._sample.present) + self._sample.late) * bytes_each
        } | aggregator_metrics
        return found if self._sample.dropped is None else found | {"dropped": self._sample.dropped}

    def warn_if_empty(self, round: int, *, noised: bool) -> None:
        if self.client_weights or (noised and not self._rejected):
            return
        outcome = "added only noise to the model" if noised else "left the model as it was"
        cause = (
            "Every client was empty or had a non-finite update: lower the learning rate, or scale the inputs"
        )
        absent = (
            "Every client was late: look at the clock's deadline"
            if self._sample.late
            else "No client took part"
        )
        warn(f"Round {round} {outcome}. {cause if self._sample.present else absent}.")
