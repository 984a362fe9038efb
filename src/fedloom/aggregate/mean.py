"""The weighted mean, as a running sum."""

from dataclasses import dataclass

from fedloom.aggregate.aggregator import Aggregate, Aggregator, Channel, Reply, Turn
from fedloom.trees import Tree, each


@dataclass(frozen=True)
class Mean(Aggregator):
    """Each channel's weighted mean. It holds one running sum, however large the cohort."""

    @property
    def is_mean(self) -> bool:
        return True

    def reduce(self, total: Reply | None, message: Reply) -> Reply:
        if total is None:
            return {name: _weighted(channel) for name, channel in message.items()}
        for name, (value, weight) in message.items():
            sums, weights = total[name]
            for key, array in value.items():
                sums[key] += array if weight == 1 else float(weight) * array
            total[name] = Channel(sums, weights + weight)
        return total

    def merge(self, total: Reply, other: Reply) -> Reply:
        return each(_joined, total, other)

    def finish(self, total: Reply, turn: Turn) -> Aggregate:
        return Aggregate({name: _mean(channel) for name, channel in total.items()}, turn.state)


MEAN = Mean()


def _weighted(channel: Channel) -> Channel:
    return Channel(each(lambda array: float(channel.weight) * array, channel.value), channel.weight)


def _joined(one: Channel, other: Channel) -> Channel:
    # An engine leaves a buffer out of a group's sums if none of its clients changed it.
    both = {name: one.value[name] + array for name, array in other.value.items() if name in one.value}
    return Channel(one.value | other.value | both, one.weight + other.weight)


def _mean(sums: Channel) -> Tree:
    return each(lambda array: array / (sums.weight or 1.0), sums.value)
