"""Which rows a client trains on, as a transform sees them."""

import numpy as np
import pytest

import fedloom as fl
from tests.training.small import assert_close, clients, dense, one_round, rows, simulation


def batches_seen(count, adders=(), **settings):
    seen = []

    def watch(batch, context):
        seen.append(batch["x"][:, 0].astype(int).tolist())
        return batch

    data = rows(count)
    data["x"][:, 0] = np.arange(count)
    _, metrics = one_round(
        simulation(dense(), fl.from_clients({"a": data}), augment=[*adders, watch], batch_size=4, **settings)
    )
    assert (metrics["steps"], metrics["processed"]) == (len(seen), sum(map(len, seen)))
    return seen, metrics


def test_each_epoch_takes_every_row_once_in_a_new_order():
    seen, _ = batches_seen(10, epochs=2)
    first, second = np.concatenate(seen[:3]).tolist(), np.concatenate(seen[3:]).tolist()
    assert list(map(len, seen)) == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_steps_go_on_into_the_next_epoch():
    assert batches_seen(6, steps=3, shuffle=False)[0] == [[0, 1, 2, 3], [4, 5], [0, 1, 2, 3]]


@pytest.mark.parametrize(("match_steps", "lengths", "synthetic"), [(True, [4, 2], 3), (False, [4, 4, 4], 6)])
def test_added_rows_are_drawn_even_without_shuffling(match_steps, lengths, synthetic):
    adder = fl.augment.Add(lambda examples, context: examples)
    seen, metrics = batches_seen(6, [adder], shuffle=False, match_steps=match_steps)
    assert (list(map(len, seen)), metrics["synthetic"]) == (lengths, synthetic)


def test_ready_made_batches_train_as_the_same_rows_would():
    net, federation = dense(), clients(10, 3)

    def batches(client_id):
        x, y = federation[client_id].values()
        return ((x[i : i + 4], y[i : i + 4]) for i in range(0, len(y), 4))

    expected, metrics = one_round(simulation(net, federation, batch_size=4, epochs=2, shuffle=False))
    sim = simulation(net, None, epochs=2)
    state, found = sim.step(sim.init(), clients={"c0": batches("c0"), "c1": batches("c1")})
    assert_close(state, expected.weights.values(), atol=1e-6)
    assert found == metrics | {"loss": pytest.approx(metrics["loss"])}


def test_weighting_by_processed_rows_and_by_examples():
    net, federation = dense(), clients(2, 8)
    alone = [simulation(net, federation, steps=1, batch_size=4, shuffle=False) for _ in "ab"]
    ends = [
        sim.step(sim.init(), clients=[id])[0].weights.values()
        for sim, id in zip(alone, federation, strict=True)
    ]
    for weighting, share in (("examples", 2 / 10), ("processed", 2 / 6)):
        algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), weighting=weighting)
        state, _ = one_round(
            fl.Simulation(alone[0].model, federation, algorithm, steps=1, batch_size=4, shuffle=False)
        )
        assert_close(state, [share * a + (1 - share) * b for a, b in zip(*ends, strict=True)], atol=1e-6)
