"""The weighted mean, as a running sum."""

from dataclasses import dataclass

from fedloom.aggregate.aggregator import Aggregate, Aggregator, Channel, Reply, Turn
from fedloom.trees import each, zeros_like


@dataclass(frozen=True)
class Mean(Aggregator):
    """Each channel's weighted mean. It holds one running sum, however large the cohort."""

    def reduce(self, total: Reply | None, reply: Reply) -> Reply:
        if total is None:
            total = {name: Channel(zeros_like(channel.value), 0.0) for name, channel in reply.items()}
        for name, (value, weight) in reply.items():
            sums, weights = total[name]
            for key, array in value.items():
                sums[key] += weight * array
            total[name] = Channel(sums, weights + weight)
        return total

    def finish(self, total: Reply, turn: Turn) -> Aggregate:
        return Aggregate({name: _mean(channel) for name, channel in total.items()}, turn.state)


def _mean(sums: Channel) -> dict[str, object]:
    return each(lambda array: array / (sums.weight or 1.0), sums.value)
