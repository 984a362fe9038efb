"""A user's plain function as an aggregator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fedloom.aggregate.aggregator import COUNTS, Aggregate, Aggregator, Reply, Turn
from fedloom.aggregate.stack import Replies, Stack
from fedloom.errors import SettingError, name_of, quoted, user_code
from fedloom.trees import Tree

Combine: TypeAlias = Callable[[list[Tree], np.ndarray], Mapping[str, Any]]
"""`(updates, weights) -> update`: one dict of arrays and one weight for each client, to one such dict."""


def as_aggregator(name: str, value: object) -> Aggregator:
    if isinstance(value, Aggregator):
        return value
    if isinstance(value, type):
        raise SettingError(f"{name} is the class {value.__name__}. Call it: {value.__name__}(...).")
    if not callable(value):
        raise SettingError(
            f"{name} must be one such as fl.aggregate.Mean(), or a function (updates, weights), not {value!r}."
        )
    return Function(value)


def flattened(reply: Reply) -> Tree:
    """Read-only views of all that a client sends. An algorithm's own channel goes in front of its names."""
    views = {
        _flat_name(channel, name): np.asarray(array).view()
        for channel, (value, _) in reply.items()
        for name, array in value.items()
    }
    for view in views.values():
        view.flags.writeable = False
    return views


def weight_of(reply: Reply) -> float:
    return next(iter(reply.values())).weight


@dataclass(frozen=True)
class Function(Stack):
    function: Combine

    def finish(self, total: Replies, turn: Turn) -> Aggregate:
        where, replies = f"round {turn.round}: the aggregator {name_of(self.function)}", list(total.values())
        with user_code(where):
            result = self.function(list(map(flattened, replies)), np.array(list(map(weight_of, replies))))
        if not isinstance(result, Mapping):
            raise SettingError(
                f"{where} returned {type(result).__name__}. Return a dict of arrays, named as in each update."
            )
        channels = {
            channel: {
                name: _checked(result, _flat_name(channel, name), like, where) for name, like in value.items()
            }
            for channel, (value, _) in replies[0].items()
        }
        return Aggregate(channels, turn.state)


def _flat_name(channel: str, name: str) -> str:
    return name if channel in ("update", "buffers", COUNTS) else f"{channel}/{name}"


def _checked(result: Mapping[str, Any], name: str, like: Any, where: str) -> np.ndarray:
    if name not in result:
        raise SettingError(f"{where} returned nothing for {quoted(name)}. Return every name of an update.")
    with user_code(f"{where}: reading its {quoted(name)}"):
        array = np.array(result[name], np.result_type(like, np.float32))
    if array.shape != np.shape(like):
        raise SettingError(f"{where} returned shape {array.shape} for {quoted(name)}, not {np.shape(like)}.")
    if not np.isfinite(array).all():
        raise SettingError(f"{where} returned NaN or infinity for {quoted(name)}. Every update was finite.")
    return array
