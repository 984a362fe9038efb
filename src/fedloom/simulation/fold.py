"""A client on its way through a round, and what the clients come to together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fedloom.engines.engine import Batches, Engine, Job, Scores
from fedloom.simulation.local import Work
from fedloom.simulation.tally import Measures, Tally, measure
from fedloom.trees import Nest


@dataclass(frozen=True)
class Recorder:
    """Measures a client's batches as the engine trains on them."""

    engine: Engine
    measures: list[Measures] = field(default_factory=list)

    def __call__(self, batches: Batches, scores: Sequence[Scores]) -> None:
        rows = batches.rows
        self.measures.append(measure(self.engine, rows.targets, batches.order, batches.lengths, scores))


@dataclass(frozen=True)
class Client(Job):
    record: Recorder
    work: Work
    memory: Nest


@dataclass
class Fold:
    tally: Tally
    total: Any = None
    """The aggregator's."""
    votes: list[float] = field(default_factory=list)
    """Those that are not zero."""
    memories: dict[str, Any] = field(default_factory=dict)
    rejected: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(
        default_factory=lambda: {"processed": 0, "synthetic": 0, "steps": 0, "clients": 0}
    )

    def accept(self, client: Client) -> None:
        if client.vote:
            self.votes.append(client.vote)
        for measures in client.record.measures:
            self.tally.add(measures)
        for name in ("processed", "synthetic", "steps"):
            self.counts[name] += getattr(client.work, name)

    def metrics(self) -> dict[str, Any]:
        return self.tally.result() | self.counts | {"rejected": self.rejected}
