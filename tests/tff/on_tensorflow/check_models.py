"""Models of one's own, the oldest spellings, and what aggregators do with a model's statistics."""

import asyncio
from collections import OrderedDict

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import fedloom as fl
import fedloom.tff as tff
from fedloom.tff.learning import algorithms
from tests.tff.on_tensorflow.small import SPEC, START, dataset, descended, kernel, model_fn, net, rows, sgd

build_old = tff.learning.build_federated_averaging_process


class Linear(tff.learning.Model):
    """`small.model_fn`, with the old spelling of metrics."""

    input_spec = SPEC

    def __init__(self):
        self.w, self.rows = tf.Variable(START), tf.Variable(0.0, trainable=False)

    trainable_variables = property(lambda self: [self.w])

    def forward_pass(self, batch, training=True):
        self.rows.assign_add(len(batch[0]))
        return tff.learning.BatchOutput(
            tf.reduce_mean((batch[0] @ self.w - batch[1]) ** 2), batch[0] @ self.w
        )

    def report_local_outputs(self):
        return OrderedDict(rows=self.rows)

    @property
    def federated_output_computation(self):
        return tff.federated_computation(lambda sums: {"most": tff.federated_max(sums.rows)})


class Trainable(Linear, tff.learning.TrainableModel):
    def train_on_batch(self, batch):
        output = self.forward_pass(batch)
        tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(
            lambda: Linear.forward_pass(self, batch).loss, var_list=[self.w]
        )
        return output


def functional():
    return tff.learning.models.FunctionalModel(
        initial_weights=([START], []),
        predict_on_batch_fn=lambda weights, x, training: x @ weights[0][0],
        loss_fn=lambda output, label, sample_weight: tf.reduce_mean((output - label) ** 2),
        metrics_fns=tff.learning.metrics.create_functional_metric_fns(
            {"error": keras.metrics.MeanAbsoluteError}
        ),
        input_spec=SPEC,
    )


def compiled():
    model = net()
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return tff.learning.from_compiled_keras_model(model, rows(2))


@pytest.mark.parametrize(
    "build",
    [
        lambda: build_old(
            Linear, lambda: keras.optimizers.SGD(0.1, clipnorm=99), lambda: keras.optimizers.SGD(1.0, 0.5)
        ),
        lambda: build_old(Trainable),
        lambda: build_old(compiled),
        lambda: build_old(lambda: tff.learning.from_keras_model(net(), rows(2), "mse"), sgd(0.1)),
        lambda: build_old(lambda: tff.learning.from_keras_model(net(), rows(2), loss="mse"), sgd(0.1)),
        lambda: algorithms.build_weighted_fed_avg(functional(), sgd(0.1)),
    ],
)
def test_every_kind_of_model_trains_alike_and_a_diverging_client_is_left_out(build):
    process, (x, y) = build(), rows(4)
    state, _ = process.next(process.initialize(), [dataset(6), [(x, y * np.nan)], dataset(10), dataset(0)])
    assert_allclose(kernel(state), (6 * descended(dataset(6)) + 10 * descended(dataset(10))) / 16, atol=1e-6)


def test_old_metrics_are_each_clients_own_and_may_give_its_weight():
    process = build_old(Linear, sgd(0.1), client_weight_fn=lambda outputs: outputs["rows"] ** 2)
    state, metrics = process.next(process.initialize(), [dataset(3), dataset(4)])
    assert_allclose(kernel(state), (9 * descended(dataset(3)) + 16 * descended(dataset(4))) / 25, atol=1e-6)
    assert metrics.most == metrics.train.most == metrics["train"]["most"] == 4
    evaluate = tff.learning.build_federated_evaluation(Linear)
    assert evaluate(state.model, [dataset(7), dataset(2)]) == {"eval": {"most": 7}}
    assert str(evaluate.type_signature).endswith("-> <eval=<most=float32>>@SERVER)")


def test_a_functional_models_own_metrics_are_pooled():
    process = algorithms.build_fed_eval(functional())
    found = process.next(process.initialize(), [dataset(5), dataset(2)]).metrics["client_work"]["eval"]
    errors = np.concatenate([x @ START - y for x, y in map(rows, (5, 2))])
    assert found["current_round_metrics"] == pytest.approx({"error": abs(errors).mean()})


def test_the_old_state_takes_new_weights_and_gives_them_to_keras():
    process, model = tff.learning.build_federated_sgd_process(model_fn), net()
    state = tff.structure.update_struct(
        process.initialize(), model=tff.learning.ModelWeights([2 * START], [])
    )
    state, metrics = process.next(state, [dataset(4)])
    tff.learning.assign_weights_to_keras_model(model, state.model)
    assert_allclose(model.get_weights()[0], descended(dataset(4), w=2 * START), atol=1e-6)
    assert metrics["stat"] == {"num_examples": 4}
    assert "federated_dataset={<float32[?,3],float32[?,1]>*}@CLIENTS" in str(process.next.type_signature)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: algorithms.build_weighted_fed_prox(
            model, 2.0, sgd(0.1, 0.5), sgd(lambda round: 1 / (1 + round))
        ),
        lambda model: algorithms.build_weighted_fed_avg(
            model, sgd(lambda round: 0.1 ** (1 + round)), keras.optimizers.Adam
        ),
        lambda model: algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            model, lambda round: 0.1 / (1 + round), keras.optimizers.RMSprop
        ),
        lambda model: algorithms.build_weighted_fed_avg(
            model, sgd(0.1), model_aggregator=tff.learning.robust_aggregator()
        ),
        lambda model: algorithms.build_unweighted_fed_avg(
            model, sgd(0.1), model_aggregator=fl.aggregate.Median()
        ),
    ],
)
def test_a_composed_process_equals_the_engines_and_goes_on_from_a_file(build, tmp_path):
    cohort, found = [dataset(6), dataset(9), dataset(5)], []
    for model in model_fn, Linear:
        process = build(model)
        process.save_state(process.next(process.initialize(), cohort).state, tmp_path / "state")
        found.append(kernel(process.next(build(model).load_state(tmp_path / "state"), cohort).state))
    assert_allclose(*found, atol=1e-5)


def test_checkpoints_keep_the_first_and_the_latest(tmp_path):
    manager, state = (
        tff.simulation.FileCheckpointManager(tmp_path, keep_total=3),
        build_old(model_fn, sgd(0.1)).initialize(),
    )
    assert manager.load_latest_checkpoint(state) == (None, None)
    for round in range(12):
        manager.save_checkpoint(tff.learning.state_with_new_model_weights(state, [round * START], []), round)
    loaded, round = manager.load_latest_checkpoint(state)
    assert_array_equal(kernel(loaded), 11 * START)
    assert asyncio.run(tff.program.FileProgramStateManager(tmp_path, "ckpt_").get_versions()) == [
        0,
        10,
        round,
    ]
    (tmp_path / "ckpt_20").mkdir()
    with pytest.raises(fl.FedloomError, match="TFF's own"):
        manager.load_latest_checkpoint(state)


class Averaged(tff.aggregators.UnweightedMeanFactory):
    pass


@pytest.mark.parametrize(
    ("factory", "is_averaged"),
    [
        (tff.learning.robust_aggregator(weighted=False), True),
        (tff.learning.dp_aggregator(0.0, 2), False),
        (tff.learning.secure_aggregator(weighted=False), False),
        (Averaged(), False),
        (
            tff.aggregators.UnweightedMeanFactory(
                tff.aggregators.EncodedSumFactory.quantize_above_threshold()
            ),
            True,
        ),
    ],
)
def test_statistics_are_not_clipped_and_never_bypass_privacy(factory, is_averaged):
    def normalised():
        layers = [keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.0), net()]
        return tff.learning.from_keras_model(keras.Sequential(layers), "mse", SPEC)

    process = algorithms.build_unweighted_fed_avg(normalised, sgd(0.001), model_aggregator=factory)
    x, y = rows(8)
    state, metrics = process.next(process.initialize(), [[(100 * x[:4], y[:4])], [(100 * x[4:], y[4:])]])
    assert metrics["aggregator"].get("zeroed_count", 0) == 0
    assert_allclose(state.model.non_trainable[0], is_averaged * 100 * x.mean(0), rtol=1e-5)
    assert not np.allclose(state.model.trainable[2], START)


def test_private_noise_has_the_stated_deviation_and_is_fresh_in_each_round():
    process = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 4, 3.0).create(
        (np.float32, [20_000])
    )
    first, second = (process.next(process.initialize(), [np.zeros(20_000)]).result for _ in range(2))
    assert first.std() == pytest.approx(2 * 3 / 4, rel=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_only_large_arrays_are_quantized():
    factory = tff.aggregators.EncodedSumFactory.quantize_above_threshold(2, threshold=3)
    process, value = (
        factory.create([(np.float32, [3]), (np.float32, [4])]),
        [[0.3, 0.6, 1.0], [0.3, 0.6, 1.0, 0.0]],
    )
    small, large = process.next(process.initialize(), [value, value]).result
    assert_allclose(small, [0.6, 1.2, 2.0])
    assert set(large) <= {0, 1, 2} and large[2:].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("activation", "loss", "expected"),
    [
        ("sigmoid", "categorical_crossentropy", lambda p: -np.log(p[1] / p.sum())),
        ("softmax", "binary_crossentropy", lambda p: -np.log([1 - p[0], p[1]]).mean()),
    ],
)
def test_a_cross_entropy_is_of_the_outputs_under_another_activation(activation, loss, expected):
    model = keras.Sequential(
        [
            keras.Input((1,)),
            keras.layers.Dense(2, activation, bias_initializer=keras.initializers.Constant([3, 1])),
        ]
    )
    x, y = np.zeros((1, 1), "f"), np.float32([[0, 1]])
    wrapped = tff.learning.from_keras_model(model, loss, dummy_batch=(x, y))
    process, wanted = (
        build_old(lambda: wrapped, sgd(0.1)),
        pytest.approx(expected(model(x).numpy()[0]), rel=1e-5),
    )
    assert process.next(process.initialize(), [[(x, y)]]).metrics.loss == wanted
    assert float(wrapped.forward_pass((x, y)).loss) == wanted


def test_an_accuracy_that_adds_a_last_axis_is_right_on_the_engine():
    class Flat(keras.metrics.SparseCategoricalAccuracy):
        def update_state(self, y_true, y_pred, sample_weight=None):
            return super().update_state(tf.reshape(y_true, (-1, 1)), tf.reshape(y_pred, (-1, 3, 1)))

    batch = np.eye(3, dtype="f")[[[1, 2], [2, 0]]], np.int32([[1, 2], [2, 1]])
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.Dense(3, kernel_initializer="identity")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = build_old(
        lambda: tff.learning.from_keras_model(model, loss, dummy_batch=batch, metrics=[Flat("hits")]),
        sgd(0.1),
    )
    assert process.next(process.initialize(), [[batch]]).metrics.hits == 0.75


def test_a_summed_loss_is_reported_as_the_mean_over_rows():
    process = build_old(
        lambda: tff.learning.from_keras_model(net(), keras.losses.MeanSquaredError("sum"), SPEC), sgd(0.01)
    )
    (x, y), (state, metrics) = rows(4), process.next(process.initialize(), [dataset(4)])
    assert metrics.loss == pytest.approx(((x @ START - y) ** 2).mean())
    assert_allclose(kernel(state), descended(dataset(4), 0.04), atol=1e-6)


@pytest.mark.parametrize("model", [model_fn, Linear])
@pytest.mark.parametrize("make", [tff.learning.robust_aggregator, tff.learning.secure_aggregator])
def test_adapting_bounds_come_back_from_a_checkpoint_in_their_own_places(model, make, tmp_path):
    process, manager = (
        build_old(model, sgd(0.1), model_update_aggregation_factory=make()),
        tff.simulation.FileCheckpointManager(tmp_path),
    )
    manager.save_checkpoint(state := process.next(process.initialize(), [dataset(4)]).state, 1)
    loaded = manager.load_checkpoint(process.initialize(), 1)
    assert process.next(loaded, [dataset(5)]).metrics == process.next(state, [dataset(5)]).metrics


def test_a_programs_own_loop_matches_outputs_and_labels_by_name():
    start, (x, y) = keras.Input((3,)), rows(4)
    model, batch = keras.Model(start, {"a": net()(start), "b": net()(start)}), (x, {"b": y + 9, "a": y})
    wrapped = tff.learning.from_keras_model(model, {"b": "mae", "a": "mse"}, dummy_batch=batch)
    loss = ((x @ START - y) ** 2).mean() + abs(x @ START - y - 9).mean()
    assert float(wrapped.forward_pass(batch).loss) == pytest.approx(loss)
    report = tff.federated_computation(
        lambda: wrapped.federated_output_computation(
            tff.Value([wrapped.report_local_outputs()] * 2, tff.CLIENTS)
        )
    )
    assert report() == pytest.approx({"loss": loss, "num_examples": 8, "num_batches": 2})


def test_what_a_programs_own_loop_would_get_wrong_is_refused():
    class Own(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean(y_pred)

    for model, metrics, message in (
        (Own([net()]), None, "compute_loss"),
        (net(), ["mae"], "must be a Keras one"),
    ):
        with pytest.raises(fl.FedloomError, match=message):
            tff.learning.from_keras_model(model, "mse", SPEC, metrics=metrics).forward_pass(rows(4))


def test_seeded_noise_repeats_and_differs_by_round():
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 1, 1.0, noise_seed=3)
    process = factory.create(np.float32)
    first, again = (process.next(process.initialize(), [0.0]) for _ in range(2))
    assert first.result == again.result != process.next(first.state, [0.0]).result


def test_one_bound_on_floats_is_for_both_signs():
    process = tff.aggregators.SecureSumFactory(1).create(np.float32)
    assert process.next(process.initialize(), [-3.0, 0.25]).result == -0.75


def test_private_settings_that_would_be_ignored_or_misreported_are_refused():
    private = tff.aggregators.DifferentiallyPrivateFactory
    with pytest.raises(fl.FedloomError, match="clipped_count_stddev can only be 5 "):
        private.gaussian_adaptive(1.0, 100, clipped_count_stddev=2.0)
    with pytest.raises(fl.FedloomError, match="has a Clip already"):
        tff.aggregators.clipping_factory(1.0, private.gaussian_adaptive(1.0, 100, clipped_count_stddev=5.0))


def test_a_secure_sum_rounds_to_32_bits_between_its_bounds():
    process = tff.aggregators.SecureSumFactory(2.0**32 - 1, 0.0).create(np.float64)
    assert process.next(process.initialize(), [0.4, 1.6, 2.7]).result == 5


def test_tree_aggregation_is_dp_ftrl_whose_noise_cancels_over_rounds():
    factory = tff.aggregators.DifferentiallyPrivateFactory.tree_aggregation(1.0, 1, 2.0, None, noise_seed=3)
    process, noise = factory.create(tff.TensorType(np.float32, [4000])), []
    state = process.initialize()
    for _ in range(2):
        state, result, _ = process.next(state, [np.zeros(4000, np.float32)])
        noise.append(result)
    share = sum(fl.aggregate.DPFTRL(1.0, 1.0).scale)
    assert_allclose(np.cov(noise) / 4, [[1, -share], [-share, 1 + share**2]], atol=0.08)

    training = algorithms.build_unweighted_fed_avg(model_fn, sgd(0.0), model_aggregator=factory)
    state = training.next(training.next(training.initialize(), [dataset(4)]).state, [dataset(4)]).state
    assert not np.allclose(kernel(state), START)
