"""An aggregator for each channel of a reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedloom.aggregate.aggregator import COUNTS, Aggregate, Aggregator, Cohort, Reply, Turn
from fedloom.aggregate.function import as_aggregator
from fedloom.aggregate.mean import MEAN
from fedloom.aggregate.privacy import noise_in
from fedloom.aggregate.secure import SecureSum
from fedloom.aggregate.stack import Collect
from fedloom.aggregate.wrapper import layers_of
from fedloom.errors import SettingError, quoted
from fedloom.trees import Nest

_DEFAULT = "default"


@dataclass(frozen=True)
class ByChannel(Aggregator):
    """Each named channel goes to its own aggregator, and the rest together to `default`.

    The model's buffers go with `"update"`, unless they are named. A metric of another channel's aggregator
    has that channel's name in front.
    """

    channels: Mapping[str, Aggregator]
    default: Aggregator = MEAN

    def __post_init__(self) -> None:
        if not isinstance(self.channels, Mapping) or _DEFAULT in self.channels:
            raise SettingError(
                'ByChannel takes a dict such as {"update": Median()}, and default= for the rest.'
            )
        parts = {name: as_aggregator(f"channels[{name!r}]", each) for name, each in self.channels.items()}
        object.__setattr__(self, "channels", parts)
        object.__setattr__(self, "default", as_aggregator("default", self.default))
        noised = [name for name, each in self._by_name.items() if each.is_private or noise_in(each)]
        is_secure = any(isinstance(layer, SecureSum) for part in self.parts for layer in layers_of(part))
        if is_secure and (single := [name for name, each in parts.items() if isinstance(each, Collect)]):
            raise SettingError(
                f"This method cannot use SecureSum: its server reads each client's own {single[0]}."
            )
        if noised and (collected := [name for name, each in parts.items() if isinstance(each, Collect)]):
            raise SettingError(
                f"This method cannot use DifferentialPrivacy: its server reads each client's own {collected[0]}, "
                "which noise on a sum does not cover. Use fedavg, and augment with a generator that is trained "
                "with epsilon=."
            )
        if noised:
            bare = [quoted(name) for name in parts if name not in noised] or ["that goes to default"]
            cause = (
                f"no noise covers the channel {bare[0]}" if len(noised) == 1 else "each has its own epsilon"
            )
            raise SettingError(
                f"DifferentialPrivacy cannot go inside ByChannel: {cause}. Give it the whole reply, and it clips "
                "and noises all channels together. The client rule can scale one to give it a larger share."
            )

    @property
    def _by_name(self) -> dict[str, Aggregator]:
        return {**self.channels, _DEFAULT: self.default}

    @property
    def parts(self) -> tuple[Aggregator, ...]:
        return tuple(self._by_name.values())

    @property
    def needs_equal_votes(self) -> bool:
        return any(part.needs_equal_votes for part in self.parts)

    @property
    def is_mean(self) -> bool:
        return all(part.is_mean for part in self.parts)

    @property
    def merges(self) -> bool:
        return super().merges and all(part.merges for part in self.parts)

    def upload_share(self, cohort: Cohort) -> float:
        return self.channels.get("update", self.default).upload_share(cohort)

    def check(self, cohort: Cohort) -> None:
        for part in self.parts:
            part.check(cohort)

    def init(self) -> Nest:
        return {name: part.init() for name, part in self._by_name.items()}

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Any, Nest]:
        if unknown := [name for name in self.channels if name not in reply]:
            raise SettingError(f"ByChannel names {quoted(unknown[0])}, but the channels are {list(reply)}.")
        groups: dict[str, Reply] = {}
        for name, channel in reply.items():
            group = "update" if name in ("buffers", COUNTS) and name not in self.channels else name
            groups.setdefault(group if group in self.channels else _DEFAULT, {})[name] = channel
        encoded = {
            name: self._by_name[name].encode(group, memory.get(name, {}), client_id, _turn_of(name, turn))
            for name, group in groups.items()
        }
        messages = {name: message for name, (message, _) in encoded.items()}
        return messages, {name: kept for name, (_, kept) in encoded.items() if kept}

    def reduce(self, total: Any, message: Any) -> Any:
        return {name: self._by_name[name].reduce((total or {}).get(name), message[name]) for name in message}

    def merge(self, total: Any, other: Any) -> Any:
        return {name: self._by_name[name].merge(total[name], other[name]) for name in total}

    def finish(self, total: Any, turn: Turn) -> Aggregate | None:
        channels, state, metrics = Nest(), dict(turn.state), Nest()
        for name in total:
            if (part := self._by_name[name].finish(total[name], _turn_of(name, turn))) is None:
                return None
            prefix = "" if name == ("update" if "update" in total else _DEFAULT) else f"{name}_"
            channels |= part.channels
            state[name] = part.state
            metrics |= {prefix + key: value for key, value in part.metrics.items()}
        return Aggregate(channels, state, metrics)


def _turn_of(name: str, turn: Turn) -> Turn:
    return turn._replace(state=turn.state.get(name, {}))
