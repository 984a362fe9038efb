import numpy as np
import pytest

import fedloom as fl
from fedloom.augment import (
    Add,
    Brightness,
    Crop,
    EachExample,
    Flip,
    MixUp,
    Noise,
    Once,
    Only,
    Rotate,
    apply,
    plot,
)
from fedloom.augment.pipeline import Pipeline
from fedloom.augment.transforms import kernels


def client(rows=6):
    return {
        "x": np.random.default_rng(0).random((rows, 6, 8), np.float32),
        "y": np.arange(rows, dtype="i4") % 3,
    }


CLIENTS = fl.from_clients({"a": client(), "b": client()})


def invent(examples, context):
    return {"x": context.rng.random((2, 6, 8)), "y": np.array([0, 2])}


def jitter(batch, context):
    batch["x"] += context.rng.random(batch["x"].shape) / 100
    return batch


def pixels(steps, client_id="a", **settings):
    return apply(CLIENTS, steps, **settings)[client_id]["x"].tobytes()


def test_added_rows_follow_the_clients_own_marked_and_in_its_types():
    seen = []

    def spy(examples, context):
        seen.append(examples["synthetic"].tolist())
        return {name: column[:1] for name, column in examples.items()}

    rows = apply(CLIENTS, [Add(invent), Add(spy)])["a"]
    assert seen == [[False] * 6 + [True] * 2]
    assert rows["synthetic"].tolist() == [False] * 6 + [True] * 3
    assert (rows["x"].dtype, rows["y"].dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(rows["x"][:6], client()["x"])


def test_a_transform_cannot_pass_added_rows_off_as_real():
    steps = [Add(invent), lambda batch, _: batch | {"synthetic": ~batch["synthetic"]}]
    again = apply(apply(CLIENTS, steps), [lambda batch, _: (batch["x"], batch["y"])])
    assert again["a"]["synthetic"].tolist() == [False] * 6 + [True] * 2


@pytest.mark.parametrize("step", [Add(invent), jitter, Noise(0.1)])
def test_draws_differ_by_client_round_and_seed_unless_drawn_once(step):
    draws = [pixels([step]), pixels([step], "b"), pixels([step], round=1), pixels([step], seed=1)]
    assert len(set(draws)) == 4 and pixels([step]) == draws[0]
    once = [Once(step)]
    assert pixels(once, round=3) == pixels(once) != pixels(once, "b")


@pytest.mark.parametrize("step", [Add(invent), jitter, Flip(p=1)])
def test_only_limits_any_kind_of_step_and_leaves_its_draws(step):
    for limited in (
        Only(step, clients=["a"], rounds=range(1, 3)),
        Only(Only(step, clients=lambda name: name < "b"), rounds=[1, 2]),
    ):
        assert pixels([limited], round=2) == pixels([step], round=2) != pixels([])
        assert pixels([limited], round=0) == pixels([limited], "b", round=2) == pixels([])


def test_an_unrelated_step_does_not_shift_the_draws():
    def shake(batch, context):
        return jitter(batch, context)

    steps = [Add(invent), Flip(), lambda batch, context: jitter(batch, context), shake]
    idle = [Add(lambda examples, _: {}), Brightness(0.5, 1, p=0), lambda batch, _: batch]
    assert pixels([*idle, *steps]) == pixels(steps)


def test_two_steps_of_one_kind_and_two_calls_for_one_client_draw_apart():
    assert pixels([Flip(), Flip()]) != pixels([])
    pipeline = Pipeline([jitter], 0)
    early, late = (pipeline.transform(client(), [6], "a", 0, first_step)["x"] for first_step in (0, 1))
    assert (early != late).any()


def test_a_function_gets_one_batch_at_a_time_and_may_reuse_a_buffer():
    sizes, buffer = [], np.zeros((4, 6, 8), np.float32)

    def reuse(batch, context):
        sizes.append(len(batch["x"]))
        buffer[: sizes[-1]] = batch["x"]
        return batch | {"x": buffer[: sizes[-1]]}

    rows = Pipeline([reuse], 0).transform(client(), [4, 2], "a", 0)
    assert sizes == [4, 2] and (rows["x"] == client()["x"]).all()


@pytest.mark.slow
def test_compilations_are_bounded_however_the_sizes_vary(monkeypatch):
    monkeypatch.setattr(kernels, "_SMALL_IMAGE", 0)
    pipeline = Pipeline([Flip(), Rotate(10)], 0)
    kernels._compile.cache_clear()
    for rows in range(1, 300, 7):
        pipeline.transform(client(rows), [rows], "a", 0)
    assert kernels._compile.cache_info().misses == 4


def test_apply_counts_the_classes_of_all_clients_and_reads_no_more_than_it_must():
    read = []

    def load(name):
        read.append(name)
        return client(2 if name == "a" else 3)

    clients = fl.from_function(["a", "b"], load)
    assert apply(clients, [Flip()])["a"]["y"].shape == (2,) and read == ["a"]
    assert apply(clients, [MixUp()])["a"]["y"].shape == (2, 3)


@pytest.mark.parametrize("wrap", [lambda step: step, Add], ids=["transform", "adder"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"x": b["x"]}, 'returned the columns "x" but was given "x", "y"'),
        (lambda b: b | {"z": b["y"]}, 'returned the columns "x", "y", "z"'),
        (lambda b: b["x"], "expected a dict of columns"),
        (lambda b: b | {"y": b["y"][1:]}, '"x" has 6 rows but "y" has 5'),
        (lambda b: b | {"x": b["x"][:, ::2]}, r"shape \(3, 8\), not \(6, 8\).*preprocess"),
        (lambda b: b | {"x": b["x"].astype("u1")}, "as uint8, but was given float32.*preprocess"),
        (lambda b: b | {"x": b["x"] * np.nan}, '"x" with NaN'),
        (lambda b: b | {"x": b["x"].astype(float) * 1e300}, '"x" with infinite values'),
        (lambda b: b | {"y": b["y"] + 1}, "unknown label 3.*0 to 2"),
        (lambda b: b | {"y": b["y"] + 0.5}, '"y" as float64'),
        (lambda b: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_step_is_named_with_the_client_and_the_round(wrap, change, message):
    def faulty(rows, context):
        return change(rows)

    with pytest.raises(fl.FedloomError, match=f'^client "b", round 7: step .*faulty.*{message}'):
        pixels([wrap(faulty)], "b", round=7)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda batch, _: None, "`return` missing"),
        (lambda batch, _: {name: column[:2] for name, column in batch.items()}, "2 rows for a batch of 6"),
        (EachExample(lambda row, _: row["x"]), "has to return the example"),
        (EachExample(lambda row, _: row | {"x": row["x"][row["y"] :]}), "several shapes.*preprocess"),
        (Flip(column="pixels"), 'step Flip: there is no column "pixels"'),
        (lambda image: image, r"<lambda> takes \(image\), but it has to take \(batch, context\)"),
        (fl.Standardize((0,), (1,)), r"Standardize takes \(batch\).*preprocess="),
        (Crop(6), "padding=6 .* 6 by 8.*not the size of the window"),
        (Flip, r"Flip\(...\)"),
        ("flip", "not an augmentation step"),
        (Only(Flip(), clients="c"), 'no client "c"'),
    ],
)
def test_other_mistakes(step, message):
    with pytest.raises(fl.FedloomError, match=message):
        pixels([step])


@pytest.mark.parametrize("wrapper", [Add, EachExample])
def test_a_wrapped_function_has_to_take_a_context(wrapper):
    with pytest.raises(fl.FedloomError, match=r"takes \(rows\), but .* context"):
        wrapper(lambda rows: rows)


@pytest.mark.parametrize("normalise", [lambda x: x / 255, lambda x: (x - 0.5) / 0.5, lambda x: x - 0.5])
def test_normalising_floats_points_to_preprocess(normalise):
    with pytest.raises(fl.FedloomError, match="preprocess"):
        pixels([lambda batch, _: batch | {"x": normalise(batch["x"])}])


def test_a_random_gain_or_one_clients_shift_is_no_normalisation():
    def stretch(batch, context):
        return batch | {"x": (batch["x"] - 0.5) * context.rng.uniform(2, 3)}

    assert pixels([stretch]) != pixels([])
    shift = Only(lambda batch, _: batch | {"x": batch["x"] - 0.5}, clients=["a"])
    assert pixels([shift]) == (client()["x"] - 0.5).tobytes()


@pytest.mark.parametrize(
    "shift",
    [
        lambda context: {"a": 0.5, "b": 0.2}[context.client_id],
        lambda context: 0.5 * (context.client_id == "a"),
        lambda context: 0.5 / (1 + context.round),
        lambda context: 0.5 * (context.rng.random() < 0.95),
    ],
)
def test_a_shift_that_goes_by_client_round_or_coin_is_no_normalisation(shift):
    shifted = pixels([lambda batch, context: batch | {"x": batch["x"] - shift(context)}])
    assert shifted == (client()["x"] - 0.5).tobytes()


def test_gaps_that_came_with_a_table_may_pass_but_not_spread():
    table = fl.from_clients({"a": {"x": np.array([[1.0, np.nan], [2, 3]]), "y": np.array([0, 1])}})
    assert np.isnan(apply(table, [jitter])["a"]["x"]).sum() == 1
    with pytest.raises(fl.FedloomError, match="NaN"):
        apply(table, [lambda batch, _: batch | {"x": batch["x"][:, ::-1]}])["a"]


@pytest.mark.slow
def test_the_picture_shows_the_images_and_counts_real_and_synthetic_rows_apart(tmp_path):
    figure = plot(fl.from_clients({r"$\a$": client()}), [Add(invent), Flip(p=1)])
    figure.savefig(tmp_path / "client.png", dpi=20)
    bars = {bars.get_label(): bars.datavalues.tolist() for bars in figure.axes[-1].containers}
    assert bars == {"before": [2, 2, 2], "after: real": [2, 2, 2], "after: synthetic": [1, 0, 1]}
    shown = [axes.images[0].get_array() for axes in figure.axes if axes.images]
    assert len(shown) == 6 + 6 + 2
    np.testing.assert_array_equal(shown[6], shown[0][:, ::-1])


def test_a_table_is_pictured_by_its_counts_alone():
    table = fl.from_clients({"a": {"x": np.zeros((3, 2)), "y": np.array([0, 0, 1])}})
    (axes,) = plot(table, [fl.augment.Oversample()]).axes
    assert axes.containers[2].datavalues.tolist() == [0, 1]


def linear_simulation(algorithm, steps):
    import keras

    net = keras.Sequential([keras.Input((6, 8)), keras.layers.Flatten(), keras.layers.Dense(3, name="out")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.set_weights([np.zeros((48, 3)), np.zeros(3)])
    return fl.Simulation(fl.Model(net, loss), CLIENTS, algorithm, augment=steps)


@pytest.mark.slow
def test_a_step_reads_what_the_server_sent_in_this_round_and_cannot_change_it():
    class Counting(fl.algorithms.ServerRule):
        def broadcast(self, weights, state):
            return {"weights": weights, "note": {"bias": weights["out/bias"] + 1}}

    seen = []

    def read(rows, context):
        seen.append(context.broadcast)
        return rows

    algorithm = fl.algorithms.Algorithm(fl.optim.SGD(0.1), server=Counting())
    sim = linear_simulation(algorithm, [Add(read), read])
    state, _ = sim.step(sim.init())
    seen.clear()
    sim.step(state)
    assert len(seen) == 4 and state.weights["out/bias"].any()
    for broadcast in seen:
        np.testing.assert_array_equal(broadcast["note"]["bias"], state.weights["out/bias"] + 1)
    with pytest.raises(ValueError, match="read-only"):
        seen[0]["note"]["bias"][0] = 0
    with pytest.raises(TypeError):
        seen[0]["note"]["bias"] = 0
    sim.fine_tune(state, "a", client())
    assert seen[-1] == {}


@pytest.mark.slow
def test_a_transform_may_add_a_column_for_an_objective():
    def objective(net, batch, local):
        return fl.ops.mean(net.weights["out/bias"] * batch["pull"])

    steps = [lambda batch, _: batch | {"pull": np.tile([3.0, 6, 9], (len(batch["y"]), 1))}]
    sim = linear_simulation(fl.algorithms.fedavg(fl.optim.SGD(1.0), objective=objective), steps)
    np.testing.assert_allclose(sim.step(sim.init())[0].weights["out/bias"], [-1, -2, -3], rtol=1e-6)
    with pytest.raises(fl.FedloomError, match="objective may add one"):
        linear_simulation(fl.algorithms.fedavg(fl.optim.SGD(1.0)), steps).run(1)


@pytest.mark.parametrize(("target", "label"), [(None, "y"), ("x", "x"), ({"a": "y", "b": "x"}, "y")])
def test_a_model_with_no_loss_still_names_the_labels(target, label):
    seen = []
    steps = [lambda batch, context: seen.append((context.label, context.broadcast)) or batch]
    Pipeline.of(fl.Model(len, None, target=target), steps, 0).transform(client(), [6], "a", 0)
    assert seen == [(label, {})]


def test_classes_are_counted_past_a_client_that_has_no_columns():
    rows = {"x": np.ones((2, 3), np.float32), "y": np.array([0, 4])}
    clients = fl.from_function(["none", "some"], lambda name: rows if name == "some" else {})
    assert fl.augment.apply(clients, [fl.augment.MixUp()])["some"]["y"].shape == (2, 5)
