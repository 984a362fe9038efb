"""A factory as one of fedloom's aggregators, and such an aggregator as a factory."""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedloom.aggregate import (
    DPFTRL,
    Aggregate,
    Aggregator,
    Channel,
    Clip,
    Cohort,
    DifferentialPrivacy,
    Quantize,
    Reply,
    Turn,
    Zero,
)
from fedloom.aggregate.wrapper import layers_of
from fedloom.errors import SettingError
from fedloom.tff import types
from fedloom.tff.core.computations import at_server, federated_computation
from fedloom.tff.core.values import Value, to_python, within, zeros_of, zipped
from fedloom.tff.structure import by_path, flatten, from_paths, map_structure, pack_sequence_as
from fedloom.tff.templates import AggregationProcess, MeasuredProcessOutput
from fedloom.trees import Nest, Tree

_UPDATE, _MEASUREMENTS = "update", "measurements"


class Layout(NamedTuple):
    """The type of what is aggregated, and the names of its leaves in a reply."""

    value_type: Any
    names: Sequence[str]


@dataclass(frozen=True)
class Recipe:
    """How to make a factory's aggregator."""

    build: Callable[[Layout], Aggregator]
    weighted: bool
    """Whether the factory takes weights."""
    uniform: bool = False
    """Whether clients count alike all the same."""
    clients_per_round: int | None = None
    is_open: bool = True
    """Whether it is known to hide nothing from the server."""
    wrappers: tuple[type, ...] = ()


class AggregationFactory(ABC):  # noqa: B024
    """Makes an `AggregationProcess` for a type. The builders take one as `model_aggregator`."""

    recipe: Recipe | None = None
    _is_open = False


class UnweightedAggregationFactory(AggregationFactory):
    """Subclass it, and write `create`."""

    @abstractmethod
    def create(self, value_type: Any) -> AggregationProcess:
        """A process with `next(state, values)`."""


class WeightedAggregationFactory(AggregationFactory):
    """Subclass it, and write `create`."""

    @abstractmethod
    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        """A process with `next(state, values, weights)`."""


def recipe_of(factory: Any) -> Recipe:
    if not isinstance(factory, AggregationFactory):
        raise SettingError(
            f"Expected an aggregation factory, such as tff.aggregators.MeanFactory(), not {factory!r}."
        )
    # A subclass of one of ours may create something else.
    is_ours = type(factory).__module__.startswith("fedloom.")
    if factory.recipe and is_ours:
        return factory.recipe
    weighted = isinstance(factory, WeightedAggregationFactory)
    return Recipe(
        lambda layout: _OfFactory(factory, layout),
        weighted,
        not weighted,
        is_open=is_ours and factory._is_open,
    )


def factory_of(recipe: Recipe) -> Any:
    factory = _Weighted() if recipe.weighted else _Unweighted()
    factory.recipe = recipe
    return factory


def aggregation_process(
    first: Callable[[], Any], step: Callable[..., Any], *kinds: Any
) -> AggregationProcess:
    """`step` gives the state, the result and the measurements, each at the server or a structure of such."""

    def placed(value: Any) -> Value:
        return zipped(value, "An aggregation", types.SERVER)

    def unweighted(state: Any, value: Any) -> Any:
        return MeasuredProcessOutput(*map(placed, step(state, value)))

    def weighted(state: Any, value: Any, weight: Any) -> Any:
        return MeasuredProcessOutput(*map(placed, step(state, value, weight)))

    initialize = federated_computation(lambda: placed(first()))
    declared = initialize.type_signature.result, *map(types.at_clients, kinds)
    return AggregationProcess(
        initialize, federated_computation(weighted if kinds[1:] else unweighted, *declared)
    )


def measurements(aggregator: Aggregator, state: Nest, metrics: dict[str, Any], uniform: bool) -> Any:
    """The aggregator's flat `metrics` in TFF's nesting. Those that TFF has a place for are popped."""
    if isinstance(aggregator, Zero | Clip):
        inner = measurements(aggregator.inner, state["inner"], metrics, uniform)
        step, norm, count = _NAMES[type(aggregator)]
        found = np.float32(metrics.pop(norm, np.nan)), np.int32(metrics.pop(count, 0))
        return OrderedDict({step: inner, f"{step}_norm": found[0], f"{count}_count": found[1]})
    if isinstance(aggregator, DifferentialPrivacy):
        clip = {"clip": np.float32(state["estimate"])} if "estimate" in state else {}
        for name in ("noise_multiplier", "clip_norm", "clipped"):  # No noise covers the last.
            metrics.pop(name, None)
        return OrderedDict(dp_query_metrics=OrderedDict(clip), dp=())
    plain = OrderedDict({"mean_value": (), "mean_count" if uniform else "mean_weight": ()})
    return metrics.pop(_MEASUREMENTS, plain)


_NAMES = {Zero: ("zeroing", "zero_norm", "zeroed"), Clip: ("clipping", "clip_norm", "clipped")}


@dataclass(frozen=True)
class QuantizeLarge(Quantize):
    threshold: int = 20_000

    def _compress(self, value: Tree, rng: np.random.Generator) -> tuple[Tree, int]:
        large = {name: array for name, array in value.items() if array.size > self.threshold}
        decoded, size = super()._compress(large, rng)
        return value | decoded, size

    def conclude(self, counts: Counter[str], turn: Turn) -> tuple[Nest, dict[str, Any]]:
        return {}, {}  # TFF counts no bytes.


class _OfFactory(Aggregator):
    """It holds every update, since a process takes a list of them."""

    def __init__(self, factory: Any, layout: Layout) -> None:
        self._weighted = isinstance(factory, WeightedAggregationFactory)
        self._names, self._like = layout.names, zeros_of(layout.value_type, 1)
        with within(None):
            self._process = factory.create(
                layout.value_type, *[types.TensorType(np.float32)] * self._weighted
            )
            self._first = self._process.initialize()

    def init(self) -> Nest:
        return by_path(self._first)

    def reduce(self, total: Any, message: Reply) -> list[Channel]:
        total = total or []
        total.append(message[_UPDATE])
        return total  # type: ignore[no-any-return]

    def finish(self, total: list[Channel], turn: Turn) -> Aggregate:
        values = [pack_sequence_as(self._like, map(value.get, self._names)) for value, _ in total]
        weights = [[weight for _, weight in total]] * self._weighted
        with within(None):
            output = self._process.next(from_paths(self._first, turn.state), values, *weights)
        result = dict(zip(self._names, flatten(output.result), strict=True))
        return Aggregate({_UPDATE: result}, by_path(output.state), {_MEASUREMENTS: output.measurements})


class _OfRecipe(AggregationFactory):
    def create(self, value_type: Any, weight_type: Any = None) -> AggregationProcess:
        recipe, like = recipe_of(self), zeros_of(value_type := types.to_type(value_type), 1)
        aggregator = recipe.build(Layout(value_type, list(by_path(like))))

        def step(state: Value, value: Value, weight: Value | None = None) -> Any:
            members = to_python(value.each())
            weights = [1.0] * len(members) if weight is None or recipe.uniform else to_python(weight.each())
            cohort = Cohort(len(members), recipe.clients_per_round, None, None)
            blank, before = Channel(by_path(to_python(like)), 1.0), to_python(state)
            turn, total = Turn(int(before["round"]), 0, before["own"], cohort, lambda: {_UPDATE: blank}), None
            for client, (member, share) in enumerate(zip(members, weights, strict=True)):
                message, _ = aggregator.encode(
                    {_UPDATE: Channel(by_path(member), share)}, {}, str(client), turn
                )
                total = aggregator.reduce(total, message)
            if (done := aggregator.finish(total, turn) if members else aggregator.idle(turn)) is None:
                raise types.mismatch("An aggregation needs at least one client.")
            measured = measurements(aggregator, done.state, dict(done.metrics), recipe.uniform)
            result = map_structure(
                lambda zero, leaf: tf.cast(leaf, zero.dtype), like, from_paths(like, done.channels[_UPDATE])
            )
            return map(
                at_server,
                ({"round": before["round"] + 1, "own": _without_ledger(done.state)}, result, measured),
            )

        own = with_buffers(aggregator, aggregator.init(), by_path(to_python(like)))
        first = {"round": 0, "own": _without_ledger(own)}
        kinds = [value_type] if weight_type is None else [value_type, weight_type]
        return aggregation_process(lambda: at_server(first), step, *kinds)


class _Weighted(_OfRecipe, WeightedAggregationFactory):
    pass


class _Unweighted(_OfRecipe, UnweightedAggregationFactory):
    pass


def with_buffers(aggregator: Aggregator, state: Nest, update: Tree) -> Nest:
    """A first state in the form of all later ones, as its type and a checkpoint need."""
    if not isinstance(private := layers_of(aggregator)[-1], DPFTRL):
        return state
    if "inner" in state:
        return state | {"inner": with_buffers(private, state["inner"], update)}
    return state | {"buffers": private.first_buffers({_UPDATE: update})}


def _without_ledger(state: Nest) -> Nest:
    """No epsilon is reported from it, and it grows, which a state with a type cannot."""
    inner = {"inner": _without_ledger(state["inner"])} if "inner" in state else {}
    return {name: part for name, part in state.items() if name != "ledger"} | inner


@dataclass(frozen=True)
class UpdatesOnly(Aggregator):
    """As in TFF, `inner` sees the trainable update alone. With `others`, that aggregates the model's statistics."""

    inner: Aggregator
    others: Aggregator | None

    @property
    def parts(self) -> tuple[Aggregator, ...]:
        return (self.inner,)

    @property
    def needs_equal_votes(self) -> bool:
        return self.inner.needs_equal_votes

    def check(self, cohort: Cohort) -> None:
        self.inner.check(cohort)

    def init(self) -> Nest:
        return self.inner.init()

    def encode(self, reply: Reply, memory: Nest, client_id: str, turn: Turn) -> tuple[Any, Nest]:
        message, memory = self.inner.encode({_UPDATE: reply[_UPDATE]}, memory, client_id, turn)
        is_zeroed = isinstance(self.inner, Zero) and message[0]["over"]
        return (
            message,
            {name: part for name, part in reply.items() if name != _UPDATE and not is_zeroed},
        ), memory

    def reduce(self, total: Any, message: Any) -> Any:
        updates, rest = total or (None, None)
        rest = self.others.reduce(rest, message[1]) if self.others and message[1] else rest
        return self.inner.reduce(updates, message[0]), rest

    def finish(self, total: Any, turn: Turn) -> Aggregate | None:
        done = self.inner.finish(total[0], turn)
        rest = self.others.finish(total[1], turn) if self.others and total[1] else None
        return replace(done, channels=done.channels | rest.channels) if done and rest else done

    def idle(self, turn: Turn) -> Aggregate | None:
        return self.inner.idle(turn._replace(blank=lambda: {_UPDATE: turn.blank()[_UPDATE]}))
