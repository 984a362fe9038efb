"""TFF's aggregation factories. Clipping, zeroing, noise and rounding are `fedloom.aggregate`'s."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from fedloom.aggregate import DPFTRL, Adaptive, Aggregator, Clip, DifferentialPrivacy, Mean, Zero
from fedloom.aggregate.secure import from_levels, in_levels
from fedloom.errors import SettingError, real_number, whole_number
from fedloom.tff.core.computations import federated_computation
from fedloom.tff.core.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_mean,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedloom.tff.core.values import Value
from fedloom.tff.factories import (
    AggregationFactory,
    Layout,
    QuantizeLarge,
    Recipe,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    aggregation_process,
    factory_of,
    recipe_of,
)
from fedloom.tff.missing import explain_missing, not_offered
from fedloom.tff.structure import flatten, map_structure
from fedloom.tff.templates import AggregationProcess, EstimationProcess
from fedloom.tff.types import CLIENTS, SERVER, TensorType, at_clients, at_server

_LEVELS = 2**32 - 1
__all__ = [
    "AggregationFactory",
    "DifferentiallyPrivateFactory",
    "EncodedSumFactory",
    "MeanFactory",
    "PrivateQuantileEstimationProcess",
    "SecureSumFactory",
    "SumFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "WeightedAggregationFactory",
    "add_measurements",
    "as_weighted_aggregator",
    "clipping_factory",
    "zeroing_factory",
]
__getattr__ = explain_missing(__name__)


class SumFactory(UnweightedAggregationFactory):
    """The sum over the clients."""

    _is_open = True

    def create(self, value_type: Any) -> AggregationProcess:
        return aggregation_process(
            lambda: (), lambda state, value: (state, federated_sum(value), _nothing()), value_type
        )


class MeanFactory(WeightedAggregationFactory):
    """The weighted mean, from two sums."""

    def __init__(
        self, value_sum_factory: Any = None, weight_sum_factory: Any = None, no_nan_division: bool = False
    ):
        self._sums = value_sum_factory or SumFactory(), weight_sum_factory or SumFactory()
        self._is_open = all(recipe_of(each).is_open for each in self._sums)
        self._divide = tf.math.divide_no_nan if no_nan_division else tf.divide
        if value_sum_factory is weight_sum_factory is None:
            self.recipe = Recipe(lambda _: Mean(), weighted=True)

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        values, weights = self._sums[0].create(value_type), self._sums[1].create(weight_type)

        def first() -> Any:
            return OrderedDict(value_sum_process=values.initialize(), weight_sum_process=weights.initialize())

        def next_fn(state: Any, value: Any, weight: Any) -> Any:
            total = values.next(state[0], _scaled(tf.multiply, value, weight))
            count = weights.next(state[1], weight)
            state = OrderedDict(value_sum_process=total.state, weight_sum_process=count.state)
            measured = OrderedDict(mean_value=total.measurements, mean_weight=count.measurements)
            return state, _scaled(self._divide, total.result, count.result), measured

        return aggregation_process(first, next_fn, value_type, weight_type)


class UnweightedMeanFactory(UnweightedAggregationFactory):
    """The mean in which all clients count alike."""

    def __init__(self, value_sum_factory: Any = None, count_sum_factory: Any = None) -> None:
        self._mean = MeanFactory(value_sum_factory, count_sum_factory)
        self._is_open = self._mean._is_open
        if self._mean.recipe:
            self.recipe = replace(self._mean.recipe, weighted=False, uniform=True)

    def create(self, value_type: Any) -> AggregationProcess:
        mean = self._mean.create(value_type, TensorType(np.int32))

        def next_fn(state: Any, value: Any) -> Any:
            state, result, measured = mean.next(state, value, federated_value(1, CLIENTS))
            return state, result, OrderedDict(mean_value=measured[0], mean_count=measured[1])

        return aggregation_process(mean.initialize, next_fn, value_type)


class PrivateQuantileEstimationProcess(EstimationProcess):
    """A bound that follows a quantile of the clients' values: a `fedloom.aggregate.Adaptive`. Use `no_noise`."""

    def __init__(self, bound: Any, *_: Any, **__: Any) -> None:
        if not isinstance(bound, Adaptive):
            raise not_offered("tff.aggregators", "PrivateQuantileEstimationProcess with a query")
        self.bound, estimate = bound, at_server(np.float32)

        def next_fn(state: Any, value: Any) -> Any:
            below = federated_map(
                lambda own, at: tf.cast(own <= at, tf.float32), (value, federated_broadcast(state))
            )
            return federated_map(
                lambda at, share: bound.moved(at, float(share)), (state, federated_mean(below))
            )

        super().__init__(
            federated_computation(lambda: federated_value(bound.initial, SERVER)),
            federated_computation(next_fn, estimate, at_clients(np.float32)),
            federated_computation(
                lambda state: federated_map(lambda at: bound.multiplier * at + bound.increment, state),
                estimate,
            ),
        )

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> "PrivateQuantileEstimationProcess":
        """It reports `multiplier * estimate + increment`."""
        return cls(Adaptive(initial_estimate, target_quantile, learning_rate, multiplier, increment))


def clipping_factory(
    clipping_norm: Any, inner_agg_factory: Any, clipped_count_sum_factory: Any = None
) -> Any:
    """`fedloom.aggregate.Clip`, around any factory. The count of clipped clients is exact."""
    return _around(Clip, clipping_norm, inner_agg_factory)


def zeroing_factory(
    zeroing_norm: Any,
    inner_agg_factory: Any,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: Any = None,
) -> Any:
    """`fedloom.aggregate.Zero`, around any factory. The norm is the largest absolute value."""
    if norm_order != math.inf:
        raise not_offered("tff.aggregators", f"zeroing_factory with norm_order={norm_order}")
    return _around(Zero, zeroing_norm, inner_agg_factory)


def as_weighted_aggregator(unweighted_aggregator: Any) -> Any:
    """A factory that takes weights, and ignores them."""
    return factory_of(replace(recipe_of(unweighted_aggregator), weighted=True))


class DifferentiallyPrivateFactory:
    """`fedloom.aggregate.DifferentialPrivacy`. The noise is secret, unless `noise_seed` makes it repeat.

    It reports no epsilon, as it does not know how clients are drawn.
    """

    def __init__(self, *_: Any, **__: Any) -> None:
        raise not_offered("tff.aggregators", "DifferentiallyPrivateFactory with a query")

    @staticmethod
    def gaussian_fixed(
        noise_multiplier: float, clients_per_round: float, clip: Any, *, noise_seed: int | None = None
    ) -> Any:
        """`(sum of clipped values + N(0, (noise_multiplier * clip)**2)) / clients_per_round`."""
        return _noised(
            DifferentialPrivacy(clip, noise_multiplier, delta=None, noise_seed=noise_seed), clients_per_round
        )

    @staticmethod
    def tree_aggregation(
        noise_multiplier: float,
        clients_per_round: float,
        l2_norm_clip: float,
        record_specs: Any = None,
        noise_seed: int | None = None,
        use_efficient: bool = True,
    ) -> Any:
        """`fedloom.aggregate.DPFTRL`, whose noise is BLT's and not a tree's."""
        return _noised(
            DPFTRL(l2_norm_clip, noise_multiplier, delta=None, noise_seed=noise_seed), clients_per_round
        )

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        noise_seed: int | None = None,
    ) -> Any:
        """The same, with a clip that adapts from a noised count. `noise_multiplier` is for the two together."""
        used = max(clients_per_round / 20, noise_multiplier) if noise_multiplier else 0
        if clipped_count_stddev not in (None, used):
            raise SettingError(
                f"clipped_count_stddev can only be {used:g} here, which suits any cohort. Leave it out: the "
                "guarantee is that of noise_multiplier either way."
            )
        clip = Adaptive(initial_l2_norm_clip, target_unclipped_quantile, learning_rate)
        return cls.gaussian_fixed(noise_multiplier, clients_per_round, clip, noise_seed=noise_seed)


def _noised(private: DifferentialPrivacy, clients_per_round: float) -> Any:
    expected = int(clients_per_round) if float(clients_per_round).is_integer() else clients_per_round
    count = whole_number("clients_per_round", expected)
    return factory_of(
        Recipe(
            lambda _: private, False, uniform=True, clients_per_round=count, is_open=False, wrappers=(Clip,)
        )
    )


class EncodedSumFactory:
    """A sum of values that `fedloom.aggregate.Quantize` has rounded. Use `quantize_above_threshold`."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise not_offered("tff.aggregators", "EncodedSumFactory with an encoder")

    @staticmethod
    def quantize_above_threshold(quantization_bits: int = 8, threshold: int = 20_000) -> Any:
        """Each array of more than `threshold` numbers is sent in so many bits."""
        plain = recipe_of(SumFactory())

        def build(layout: Layout) -> Aggregator:
            return QuantizeLarge(quantization_bits, plain.build(layout), threshold=threshold)

        return factory_of(replace(plain, build=build))


class SecureSumFactory(UnweightedAggregationFactory):
    """The sum of values that are held within two bounds: numbers, or estimation processes. It has no cryptography.

    With one bound, the lower is its negative, or 0 for whole numbers. Others are rounded to 32 bits between the two.
    """

    def __init__(self, upper_bound_threshold: Any, lower_bound_threshold: Any = None) -> None:
        self._upper, self._lower = upper_bound_threshold, lower_bound_threshold
        if isinstance(self._lower, EstimationProcess):
            raise not_offered("tff.aggregators", "SecureSumFactory with a lower bound that adapts")

    def create(self, value_type: Any) -> AggregationProcess:
        upper, adapts = self._upper, isinstance(self._upper, EstimationProcess)

        def next_fn(state: Any, value: Any) -> Any:
            high = float(upper.report(state).members[0]) if adapts else upper
            is_whole = all(leaf.dtype.is_integer for leaf in flatten(value.members))
            low = (0 if is_whole else -high) if self._lower is None else self._lower
            ends = np.array(
                [[end(list(map(end, flatten(own)))) for end in (np.min, np.max)] for own in value.each()]
            )
            if adapts:
                state = upper.next(state, Value(list(np.abs(ends).max(axis=1).astype(np.float32)), CLIENTS))

            def summed(*leaves: Any) -> Any:
                if leaves[0].dtype.is_integer:
                    return tf.cast(np.clip(leaves, low, high).sum(axis=0), leaves[0].dtype)
                total = in_levels(leaves, low, high, _LEVELS, 0.5).sum(axis=0)
                return tf.cast(from_levels(len(leaves), low, high, _LEVELS, total), leaves[0].dtype)

            measured = OrderedDict(
                secure_upper_clipped_count=int((ends[:, 1] > high).sum()),
                secure_lower_clipped_count=int((ends[:, 0] < low).sum()),
                secure_upper_threshold=high,
                secure_lower_threshold=low,
            )
            total = map_structure(summed, *value.each())
            return state, federated_value(total, SERVER), federated_value(measured, SERVER)

        return aggregation_process(upper.initialize if adapts else lambda: (), next_fn, value_type)


def add_measurements(
    inner_agg_factory: Any, *, client_measurement_fn: Any = None, server_measurement_fn: Any = None
) -> Any:
    """The factory, with the measurements of a federated function of the clients' values, or of the result."""
    is_weighted = isinstance(inner_agg_factory, WeightedAggregationFactory)

    def create(_: Any, *types: Any) -> AggregationProcess:
        inner = inner_agg_factory.create(*types)

        def next_fn(state: Any, *given: Any) -> Any:
            state, result, measured = inner.next(state, *given)
            found = OrderedDict(measured.members[0])
            for function, arguments in (client_measurement_fn, given), (server_measurement_fn, [result]):
                found |= federated_zip(function(*arguments)).members[0] if function else {}
            return state, result, federated_value(found, SERVER)

        return aggregation_process(inner.initialize, next_fn, *types)

    base = WeightedAggregationFactory if is_weighted else UnweightedAggregationFactory
    return type(
        "MeasuredFactory",
        (base,),
        {"create": create, "__module__": __name__, "_is_open": recipe_of(inner_agg_factory).is_open},
    )()


def _around(kind: type[Clip] | type[Zero], norm: Any, factory: Any) -> Any:
    inner = recipe_of(factory)
    if kind in inner.wrappers:
        raise SettingError(f"This factory has a {kind.__name__} already, and measurements for only one.")
    bound = (
        norm.bound
        if isinstance(norm, PrivateQuantileEstimationProcess)
        else real_number("The norm", norm, ends="(]")
    )
    wrappers = (*inner.wrappers, kind)
    return factory_of(
        replace(inner, build=lambda layout: kind(bound, inner.build(layout)), wrappers=wrappers)
    )


def _scaled(operation: Callable[[Any, Any], Any], value: Any, by: Any) -> Value:
    def scale(own: Any, factor: Any) -> Any:
        return map_structure(lambda x: operation(x, tf.cast(factor, x.dtype)), own)

    return federated_map(scale, (value, by))


def _nothing() -> Value:
    return federated_value((), SERVER)
