"""Switching augmentation on changes nothing else about a run."""

import keras
import numpy as np
import pytest

import fedloom as fl
from fedloom.augment import Add, CutMix, Flip, MixUp, Noise, Once, Only, Rotate

pytestmark = pytest.mark.slow

SIZES = {"a": 8, "b": 12, "c": 5, "d": 8}


def examples(rows, seed):
    rng = np.random.default_rng(seed)
    return {"x": rng.random((rows, 6, 6), np.float32), "y": rng.integers(3, size=rows)}


CLIENTS = fl.from_clients({name: examples(rows, seed) for seed, (name, rows) in enumerate(SIZES.items())})
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(dropout=0.5, outputs=3):
    layers = keras.layers
    return keras.Sequential(
        [keras.Input((6, 6)), layers.Flatten(), layers.Dropout(dropout), layers.Dense(outputs)]
    )


def simulation(augment=(), *, clients=CLIENTS, net=network, loss=SPARSE, weighting="examples", **settings):
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), weighting=weighting)
    model = fl.Model(net, loss, ["accuracy"])
    return fl.Simulation(model, clients, algorithm, augment=augment, **{"batch_size": 4} | settings)


def bits(state):
    return [weights.tobytes() for weights in state.weights.values()]


def double(rows, context):
    return rows


def test_drawing_numbers_and_changing_nothing_gives_bit_identical_weights():
    def idle(rows, context):
        context.rng.random(100)
        np.random.random(3)  # noqa: NPY002
        return rows

    steps = [Add(lambda rows, context: idle({}, context)), idle, Once(idle), Rotate(30, p=0), Noise(0)]
    plain, augmented = (simulation(augment, clients_per_round=2, epochs=2).run(3) for augment in ([], steps))
    assert bits(augmented.state) == bits(plain.state)
    assert augmented.history == plain.history


def test_cohorts_starting_weights_and_dropout_do_not_depend_on_the_augmentation():
    # Every row is the same and symmetrical, so only the cohorts, the start and the masks decide the result.
    alike = fl.from_clients(
        {name: (np.ones((rows, 6, 6), "f4"), np.ones(rows, int)) for name, rows in SIZES.items()}
    )
    trained = set()

    def note(batch, context):
        trained.add((context.round, context.client_id))
        return batch

    steps = [Add(double), Flip(), Rotate(30), note]
    plain, augmented = (simulation(augment, clients=alike, clients_per_round=2) for augment in ([], steps))
    assert bits(augmented.init()) == bits(plain.init())
    assert bits(augmented.run(3).state) == bits(plain.run(3).state)
    assert trained == {(round, name) for round in range(3) for name in plain.cohort(round)}


@pytest.mark.parametrize(("weighting", "share"), [("examples", 8 / 20), ("processed", 16 / 28)])
def test_added_rows_buy_no_larger_vote_unless_asked(weighting, share):
    sim = simulation([Only(Add(double), clients=["a"])], match_steps=False, weighting=weighting)
    start = sim.init()
    a, b, both = (sim.step(start, ids)[0].weights for ids in (["a"], ["b"], ["a", "b"]))
    for name, weights in both.items():
        np.testing.assert_allclose(weights, share * a[name] + (1 - share) * b[name], atol=1e-6)


def test_match_steps_holds_the_local_steps_equal_and_synthetic_rows_are_counted():
    marks = []

    def note(batch, context):
        marks.extend(batch["synthetic"])
        return batch

    matched = simulation([Add(double), note]).run(1).history[0]
    assert (matched["steps"], matched["processed"]) == (2 + 3 + 2 + 2, 33)
    assert 0 < matched["synthetic"] == sum(marks) < 33
    free = simulation([Add(double)], match_steps=False).run(1).history[0]
    assert (free["steps"], free["processed"], free["synthetic"]) == (4 + 6 + 3 + 4, 66, 33)


def test_draws_differ_by_epoch_round_and_client_and_repeat_with_the_seed():
    twins = fl.from_clients(dict.fromkeys("ab", examples(1, 0)))

    def draws(seed):
        seen = []

        def note(batch, context):
            seen.append(batch["x"].tobytes())
            return batch

        simulation([Rotate(30), note], clients=twins, epochs=3, seed=seed).run(2)
        return seen

    first = draws(0)
    assert len(set(first)) == 3 * 2 * 2
    assert draws(0) == first and not set(draws(1)) & set(first)


def test_evaluation_is_never_augmented_and_the_source_is_never_changed():
    source = {name: CLIENTS[name] for name in CLIENTS}

    def scribble(rows, context):
        rows["x"][:] = 0.5
        rows["y"][:] = 0
        return rows

    clients = fl.from_function(list(source), source.__getitem__)
    sim, plain = (
        simulation([Add(scribble), Once(Flip()), Noise(0.3), scribble], clients=clients),
        simulation(),
    )
    run = sim.run(2, test=clients)
    expected = plain.evaluate(run.state, CLIENTS)
    assert sim.evaluate(run.state, clients) == expected and run.history[-1]["test_loss"] == expected["loss"]
    np.testing.assert_array_equal(sim.predict(run.state, clients), plain.predict(run.state, CLIENTS))
    assert all(
        (rows[column] == CLIENTS[name][column]).all() for name, rows in source.items() for column in rows
    )


@pytest.mark.parametrize(("step", "outputs"), [(MixUp(1.0), 3), (CutMix(), 1)])
def test_soft_labels_are_trained_on_under_sparse_and_binary_losses(step, outputs):
    clients = CLIENTS if outputs == 3 else CLIENTS.map(lambda rows: rows | {"y": rows["y"] % 2})
    loss = SPARSE if outputs == 3 else keras.losses.BinaryCrossentropy(from_logits=True)
    seen = []

    def note(batch, context):
        seen.append(batch)
        return batch

    steps = [Only(step, clients=["a"]), note]
    sim = simulation(steps, clients=clients, net=lambda: network(0, outputs), loss=loss, batch_size=None)
    start = sim.init()
    _, metrics = sim.step(start, ["a", "d"])
    (kernel, bias), (mixed, plain) = start.weights.values(), seen
    logits = np.concatenate([mixed["x"], plain["x"]]).reshape(16, 36) @ kernel + bias
    logits = logits if outputs == 3 else np.hstack([0 * logits, logits])
    shares = np.concatenate([mixed["y"], np.eye(logits.shape[1])[plain["y"]]])
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert ((shares > 0) & (shares < 1)).any() and 0 <= metrics["accuracy"] <= 1
    assert metrics["loss"] == pytest.approx(-(shares * log_p).sum(axis=1).mean(), rel=1e-5)


def test_apply_shows_the_rows_that_training_adds_and_they_stay_synthetic_when_saved(tmp_path):
    trained = set()

    def invent(rows, context):
        return {"x": context.rng.random((3, 6, 6)), "y": context.rng.integers(context.num_classes, size=3)}

    def note(batch, context):
        trained.update(row.tobytes() for row in batch["x"])
        return batch

    sim = simulation([Add(invent), note], match_steps=False, seed=4)
    sim.step(sim.init(), ["c"])
    fl.augment.apply(CLIENTS, [Add(invent)], seed=4).save(tmp_path / "saved")
    saved = fl.load(tmp_path / "saved")
    assert {row.tobytes() for row in saved["c"]["x"]} == trained
    assert simulation(clients=saved).run(1).history[0]["processed"] == sum(SIZES.values())
