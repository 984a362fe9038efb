import os
import random
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest

import fedloom as fl
from fedloom.engines.threads import ordered_map
from tests.training.small import LOGITS, clients, dense, one_round, rows, same, simulation

SCRIPT = """
import hashlib
import fedloom as fl
import keras
import numpy as np

rng = np.random.default_rng(0)
data = {"x": rng.normal(size=(200, 5)), "y": rng.integers(0, 3, 200)}
clients = fl.from_arrays(data, partition=fl.partition.Dirichlet(10, 1.0))
build = lambda: keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")])
model = fl.Model(build, "sparse_categorical_crossentropy")
run = fl.Simulation(model, clients, fl.algorithms.fedavg(fl.optim.SGD(0.1)), clients_per_round=4, seed=7).run(3)
print("digest", hashlib.sha256(b"".join(w.tobytes() for w in run.state.weights.values())).hexdigest())
"""


def with_dropout():
    return dense(keras.layers.Dense(8), keras.layers.Dropout(0.5))


def test_the_seed_fixes_the_weights_whatever_the_workers():
    def final(**settings):
        sim = simulation(
            with_dropout, clients(3, 50, 9, 1, 20, 33), clients_per_round=4, batch_size=8, **settings
        )
        return sim.run(3).state

    first = final(seed=1, workers=1)
    assert same(first, final(seed=1, workers=3))
    assert not same(first, final(seed=2, workers=1))


@pytest.mark.slow
def test_a_script_with_no_main_guard_gives_the_same_bits_in_each_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    outputs = [
        subprocess.check_output(
            [sys.executable, tmp_path / "script.py"], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    ]
    assert outputs[0] == outputs[1]
    assert outputs[0].count("digest") == 1


@pytest.mark.slow
def test_it_runs_in_a_jupyter_kernel():
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    notebook = new_notebook(cells=[new_code_cell(SCRIPT)])
    NotebookClient(notebook, timeout=300).execute()
    text = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert "digest" in text
    assert "round 3/3" in text


def test_global_random_state_is_untouched():
    def states():
        return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]  # noqa: NPY002

    before = states()
    sim = simulation(with_dropout, clients(5, 9, 4), clients_per_round=2)
    sim.export(sim.run(2, test=rows(5)).state)
    assert states() == before


def test_an_old_state_stays_usable_and_a_client_does_not_depend_on_its_place():
    sim = simulation(with_dropout, clients(9, 20, 0), batch_size=4)
    start = sim.init()
    first, _ = sim.step(start, clients=["c1"])
    sim.step(first)
    assert same(first, sim.step(start, clients=["c2", "c1"])[0])
    assert (start.round, first.round) == (0, 1)


def test_cohorts_are_distinct_clients_drawn_evenly():
    sim = simulation(dense(), fl.from_function(range(10), rows), clients_per_round=3)
    cohorts = [sim.cohort(round) for round in range(1000)]
    assert all(len(set(cohort)) == 3 for cohort in cohorts)
    _, counts = np.unique(cohorts, return_counts=True)
    # Binomial(1000, 0.3) has a deviation of 14.5.
    assert len(counts) == 10
    assert np.abs(counts - 300).max() < 4 * 14.5


def test_only_sampled_clients_are_read_and_on_the_calling_thread():
    read = []

    def load(client_id):
        read.append((client_id, threading.current_thread()))
        return rows(6)

    sim = simulation(dense(), fl.from_function(map(str, range(100)), load), clients_per_round=5, workers=2)
    one_round(sim)
    assert set(read) == {(client_id, threading.current_thread()) for client_id in sim.cohort(0)}


def test_later_clients_are_read_while_earlier_ones_train():
    later_read, waited = threading.Event(), []

    def clients_in_order():
        yield from range(3)
        later_read.set()

    def train(number):
        waited.append(later_read.wait(60))
        return number

    assert list(ordered_map(train, clients_in_order(), 2)) == [0, 1, 2]
    assert waited == [True] * 3


def test_a_schedule_gets_the_global_round():
    net, federation = dense(), clients(9)
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(lambda round: [0.0, 0.3][round]))
    scheduled = fl.Simulation(fl.Model(net, LOGITS), federation, algorithm, shuffle=False).run(2)
    assert same(scheduled.state, one_round(simulation(net, federation, rate=0.3, shuffle=False))[0])


@pytest.mark.parametrize(("chosen", "expected"), [(None, "jax"), ("torch", "torch")])
def test_importing_fedloom_defaults_keras_to_jax_and_loads_no_framework(chosen, expected):
    env = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    code = "import fedloom, os, sys; print(os.environ['KERAS_BACKEND'], {'jax', 'keras', 'torch'} & set(sys.modules))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=env | ({"KERAS_BACKEND": chosen} if chosen else {}), text=True
    )
    assert output.split() == [expected, "set()"]


def test_the_device_in_use_is_reported():
    assert simulation(dense(), clients(4), device="CPU").device == "cpu"


@pytest.mark.parametrize(("device", "words"), [("gpu:7", "only cpu"), ("fast", "must be")])
def test_a_device_that_is_not_there_is_an_error(device, words):
    with pytest.raises(fl.FedloomError, match=words):
        simulation(dense(), clients(4), device=device).init()


def test_a_simulation_shows_its_clients_and_seed():
    sim = simulation(dense(), clients(4, 4, 4), clients_per_round=2, seed=7)
    assert repr(sim) == "Simulation(3 clients, 2 a round, seed 7)"


@pytest.mark.slow
def test_starting_weights_do_not_depend_on_which_framework_is_loaded():
    program = """
import numpy as np, fedloom as fl

def in_torch():
    from torch import nn
    return nn.Linear(2, 1)

def in_keras():
    import keras
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])

clients = fl.from_clients({"a": (np.ones((2, 2)), np.ones(2))})
for build in in_torch, in_keras:
    sims = [fl.Simulation(fl.Model(build, "mse"), clients, fl.algorithms.fedavg(fl.optim.SGD(1))) for _ in range(2)]
    np.testing.assert_equal(*(sim.init().weights for sim in sims))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
