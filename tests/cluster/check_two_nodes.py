"""Each result on Ray against the same program's without it. test_on_ray.py runs this file.

The first node is the one that fedloom starts by default. The second joins it as in Ray's own tests.
"""

import gc
import ipaddress
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import psutil
import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

import fedloom as fl
from fedloom.aggregate import Adaptive, Clip, DifferentialPrivacy, Mean, TopK, Watch
from fedloom.algorithms import fedavg, personalize, scaffold
from fedloom.errors import SettingError, UnknownClientError, UserCodeError
from fedloom.optim import SGD
from fedloom.training.cluster import connection, executor, pool
from fedloom.training.conditions import DropOut, FlipLabels, ScaleUpdates, Stragglers
from fedloom.trees import leaves

TWO = fl.Ray(2)
SIZES = (7, 16, 0, 3, 12, 5, 9, 8)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def wait_until(is_so):
    deadline = time.monotonic() + 300
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kill(node):
    """As a power cut would: every process at once, the actors too."""
    tops = [psutil.Process(each.process.pid) for kind in node.all_processes.values() for each in kind]
    for process in [*tops, *(child for top in tops for child in top.children(recursive=True))]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(scope="module")
def nodes():
    """A head and a worker, as `ray start` would leave them. This process has not joined them."""
    shared = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0)
    shared |= {"object_store_memory": 10**8, "include_log_monitor": False, "include_dashboard": False}
    start = partial(Node, shutdown_at_exit=False, spawn_reaper=False)
    with connection.private_start():
        head = start(RayParams(num_cpus=2, **shared), head=True)
        second = start(RayParams(gcs_address=head.gcs_address, num_cpus=1, **shared), head=False)
    yield head, second
    ray.shutdown()
    for node in second, head:
        node.kill_all_processes(check_alive=False, allow_graceful=False)


@pytest.fixture(scope="module")
def second_node(nodes):
    """All tests but the first run on a cluster that a simulation joined by its address."""
    assert not ray.is_initialized()
    fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), workers=fl.Ray(address=nodes[0].gcs_address)).settings()
    wait_until(lambda: ray.cluster_resources()["CPU"] == 3)
    return nodes[1]


@pytest.fixture(scope="module")
def holder(second_node):
    """While it is open, the tests share its two actors, and so pay for their imports once."""
    sim = fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), batch_size=None, workers=TWO)
    sim.step(sim.init())
    wait_until(lambda: sim.step(sim.init()) and not sim.cluster._pool._unproven)
    return sim


def rows(sizes=SIZES):
    rng = np.random.default_rng(0)
    return fl.from_clients(
        {
            f"c{i}": (rng.normal(i / 4, 1, (n, 5)).astype(np.float32), rng.integers(0, 3, n))
            for i, n in enumerate(sizes)
        }
    )


def linear():
    def build():
        return keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, name="head")])

    return fl.Model(build, LOSS, ["accuracy"])


def both(model, clients, algorithm, **settings):
    settings = {"batch_size": 8} | settings
    return [fl.Simulation(model, clients, algorithm, workers=workers, **settings) for workers in (TWO, 1)]


def assert_same_state(state, expected):
    assert list(state.memory) == list(expected.memory)
    nests = [
        {"weights": each.weights, "server": each.server, "aggregator": each.aggregator, **each.memory}
        for each in (state, expected)
    ]
    for found, wanted in zip(*map(leaves, nests), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)


def assert_same_metrics(metrics, expected):
    assert list(metrics) == list(expected)
    for name, value in expected.items():
        assert metrics[name] == (pytest.approx(value, abs=1e-5) if isinstance(value, float) else value), name


def assert_same_run(run, expected):
    assert_same_state(run.state, expected.state)
    for pair in zip(run.history, expected.history, strict=True):
        assert_same_metrics(*pair)


def test_the_cluster_that_we_start_keeps_to_itself(request):
    request.addfinalizer(ray.shutdown)
    connection.join(None)
    started = psutil.Process().children(recursive=True)
    listening = [each for process in started for each in process.net_connections() if each.status == "LISTEN"]
    hosts = {ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in listening}
    assert hosts and all(host.is_loopback for host in hosts), listening
    assert not [each for each in started if any(part.endswith("dashboard.py") for part in each.cmdline())]
    raylets = [each for each in started if each.name() == "raylet"]
    assert [each.environ()["RAY_USAGE_STATS_ENABLED"] for each in raylets] == ["0"]


def test_what_the_cluster_cannot_give_is_refused(second_node):
    port = second_node.gcs_address.rpartition(":")[2]
    assert connection.join(f"localhost:{port}") == connection.connection()
    for workers, device, words in (
        (fl.Ray(4), None, "room for 3 actors of 1 CPU each, not 4"),
        (fl.Ray(2, cores=2), None, "room for 1 actors of 2 CPUs each, not 2"),
        (fl.Ray(), "gpu", "room for 0 actors of 1 CPU and a GPU"),
        (fl.Ray(address="localhost:1"), None, "has joined the Ray cluster at"),
        (fl.Ray(address=f"127.0.0.2:{port}"), None, "has joined the Ray cluster at"),
    ):
        with pytest.raises(SettingError, match=words):
            fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), workers=workers, device=device).settings()
    assert fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), workers=fl.Ray()).settings()[
        "workers"
    ] == fl.Ray(3)


def test_a_store_with_closures_a_generator_and_a_keras_model_of_the_users(holder, tmp_path):
    class Scaled(keras.layers.Layer):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.inner = factor, [keras.layers.Dense(4), keras.layers.BatchNormalization()]

        def call(self, x):
            return self.factor * self.inner[1](self.inner[0](x))

    def mean_output(labels, outputs):
        return outputs.mean(-1)

    x, shift = keras.Input((5,)), 0.25
    net = keras.Model(
        x,
        keras.layers.Dense(3)(
            keras.layers.Dropout(0.2)(Scaled(0.5)(keras.layers.Rescaling(2)(x))) + x[:, :4]
        ),
    )
    net.compile("adam", "mse")
    generator = keras.Sequential([keras.Input((2,)), keras.layers.Dense(5)])
    rows((16, 8, 0, 8, 24)).save(tmp_path / "store")
    pair = both(
        fl.Model(net, LOSS, ["accuracy", mean_output, keras.metrics.SparseTopKCategoricalAccuracy(2)]),
        fl.load(tmp_path / "store").map(lambda own: own | {"x": own["x"] + shift}),
        fedavg(SGD(lambda round: 0.1 / (1 + round)), fl.optim.Adam(0.01, epsilon=0.01)),
        augment=[
            fl.augment.Generate(generator, labels=1, count=4),
            lambda batch, context: batch | {"x": batch["x"] * context.rng.uniform(1, 1 + shift)},
        ],
    )
    run, expected = (sim.run(2) for sim in pair)
    assert run.history[0]["synthetic"]
    assert_same_run(run, expected)
    for name, array in pair[0].run(2).state.weights.items():
        np.testing.assert_array_equal(array, run.state.weights[name])


def test_an_objective_and_methods_whose_clients_keep_models_or_read_their_rows(holder):
    def halved(net, batch, local):
        return share * net.loss(net(batch["x"]), batch["y"])

    def build():
        return keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(3)])

    share, model, clients = 0.5, fl.Model(build, LOSS, ["accuracy"]), rows((8, 16, 0, 8))
    by_channel = fl.aggregate.ByChannel({"update": Clip(0.1)})
    for algorithm in (
        fedavg(SGD(0.1), objective=halved, aggregator=by_channel),
        fl.algorithms.moon(SGD(0.1), aggregator=fl.aggregate.Median()),
        fl.algorithms.fedproto(SGD(0.1)),
        fl.algorithms.fedmix(SGD(0.1)),
        fl.algorithms.fedgen(SGD(0.1)),
    ):
        run, expected = (sim.run(2) for sim in both(model, clients, algorithm))
        assert "objective" in run.history[0]
        assert_same_run(run, expected)


def test_the_federated_gan(holder):
    clients = fl.from_clients(
        {i: (np.random.default_rng(i).random((5, 4, 4)), np.full(5, i % 2)) for i in range(4)}
    )
    here, there = (
        fl.generative.ConditionalGAN.train_federated(clients, rounds=2, workers=w) for w in (1, TWO)
    )
    np.testing.assert_allclose(there.sample([0, 1]), here.sample([0, 1]), atol=2e-3)


def test_client_memory_conditions_and_resuming_elsewhere(holder, tmp_path):
    aggregator = TopK(0.5)
    conditions = [DropOut(0.2), Stragglers(0.5), FlipLabels(["c1"]), ScaleUpdates(-2, clients=["c4"])]
    algorithm = personalize(scaffold(SGD(0.1), aggregator=aggregator), "*/bias")
    there, here = both(linear(), rows(), algorithm, clients_per_round=6, conditions=conditions)
    there.run(2, out=tmp_path)
    with pytest.warns(fl.FedloomWarning, match=r"workers 1 in place of .*Ray"):
        here.run(3, out=tmp_path)
    with pytest.warns(fl.FedloomWarning, match=r"Ray.* in place of 1"):
        run = there.run(4, out=tmp_path)
    assert (
        set(run.state.memory["c1"]["client"]) == {"personal", "rule"} and run.state.memory["c1"]["aggregator"]
    )
    assert_same_run(run, here.run(4))


def test_privacy_even_in_a_round_that_nobody_joins(holder):
    pytest.importorskip("dp_accounting")
    privacy = DifferentialPrivacy(Adaptive(0.2), noise_multiplier=1.0, noise_seed=0)
    there, here = both(
        linear(), rows(), fedavg(SGD(0.1), aggregator=privacy, weighting="uniform"), clients_per_round=5
    )
    run = there.run(2)
    assert_same_run(run, here.run(2))
    assert_same_state(there.step(run.state, [])[0], here.step(run.state, [])[0])


def test_dp_sgd_beneath_a_secure_sum_with_clients_in_flight(holder):
    algorithm = fl.algorithms.fedbuff(SGD(0.1), buffer=3, aggregator=fl.aggregate.SecureSum(4.0))
    privacy, clock = fl.privacy.DPSGD(1.0, 1.0, noise_seed=0), fl.Clock(fl.conditions.LogNormal(1.0))
    pair = both(
        linear(), rows((7, 16, 3, 12, 5, 9)), algorithm, clients_per_round=5, privacy=privacy, clock=clock
    )
    assert_same_run(*(sim.run(4) for sim in pair))


def test_hooks_and_the_users_aggregator_run_here_in_the_cohorts_order(holder, monkeypatch):
    @dataclass(frozen=True)
    class Fading(Mean):
        def reduce(self, total, message):
            total = total and {name: part._replace(weight=2 * part.weight) for name, part in total.items()}
            return super().reduce(total, message)

    def watch(client):
        with lock:
            seen.append((client.round, client.client_id))

    monkeypatch.setattr(executor, "_WAVE_BYTES", 3 * 72)
    seen, lock = [], threading.Lock()
    overflow = [ScaleUpdates(1e300, clients=["c0", "c3"])]
    algorithm = fedavg(SGD(0.1), aggregator=TopK(0.5, Watch(watch, Fading())))
    pair = both(linear(), rows(), algorithm, conditions=overflow)
    run, expected = (sim.run(2) for sim in pair)
    assert run.history[0]["rejected"] == ["c0", "c3"]
    assert_same_run(run, expected)
    assert seen == 2 * [(round, f"c{i}") for round in (0, 1) for i in (1, 4, 5, 6, 7)]


def test_clients_that_are_given_to_step(holder):
    here = fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), batch_size=None, workers=1)
    state, others = here.init(), rows((7, 3, 16))
    for given in (
        lambda: ["c4", "c0"],
        lambda: others,
        lambda: {number: (each for each in [own, own]) for number, own in enumerate(others.values())},
    ):
        found, expected = (sim.step(state, given()) for sim in (holder, here))
        assert_same_state(found[0], expected[0])
        assert_same_metrics(found[1], expected[1])
    with pytest.raises(UnknownClientError, match='no client "nobody"'):
        holder.step(state, ["c0", "nobody"])


def test_a_torch_module(holder):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(5, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 3)
            )

        def forward(self, x):
            return self.layers(x)

    def loss(outputs, labels):
        return torch.nn.functional.cross_entropy(outputs, labels) + net.layers[0].weight.square().sum()

    net = Net()
    net.layers[2].weight.register_hook(lambda gradient: gradient / 2)
    pair = both(
        fl.Model(net, loss, ["accuracy"]), rows(), fedavg(SGD(0.1, 0.5), aggregator=Clip(Adaptive(0.5)))
    )
    assert_same_run(*(sim.run(2) for sim in pair))


def test_errors_and_warnings_come_home(holder, request):
    class Refusal(Exception):
        pass

    def step(batch, context):
        if context.client_id == "c3":
            raise Refusal(f"epsilon is {keras.config.epsilon()}")
        if context.client_id == "c4":
            fl.errors.warn("Look at this one.")
            np.float32(1) / 0
        return batch

    # The two messages are equal only if Keras's settings have travelled.
    request.addfinalizer(partial(keras.config.set_epsilon, keras.config.epsilon()))
    keras.config.set_epsilon(1e-3)
    there, here = both(linear(), rows(), fedavg(SGD(0.1)), augment=[step])
    state = here.init()
    with pytest.raises(UserCodeError) as expected:
        here.step(state, ["c3"])
    with pytest.raises(UserCodeError) as found:
        there.step(state, ["c3"])
    assert str(found.value) == str(expected.value) and isinstance(found.value.__cause__, Refusal)
    assert "raise Refusal(" in found.value.__cause__.__notes__[0]
    with pytest.warns(fl.FedloomWarning, match="Look at this"), pytest.warns(RuntimeWarning, match="divide"):
        there.step(state, ["c4"])


def test_what_cannot_travel_is_named(holder, monkeypatch):
    lock, plain = threading.Lock(), rows()

    def load(client_id):
        with lock:
            return plain[client_id]

    def run_on(load):
        fl.Simulation(linear(), fl.from_function(plain, load), fedavg(SGD(0.1)), workers=TWO).run(1)

    with pytest.raises(SettingError, match=r'The clients cannot be sent.*the function load uses "lock"'):
        run_on(load)
    module = types.ModuleType("only_here")
    module.rows = plain
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(SettingError, match=r"cannot open the simulation.*No module named 'only_here'"):
        run_on(lambda client_id: module.rows[client_id])


def test_a_node_that_is_killed_in_mid_round_changes_nothing(holder, second_node, tmp_path):
    plain, signal, reads = rows((8,) * 8), tmp_path / "halfway", []
    doomed = second_node.node_id

    def load(client_id):
        if ray.get_runtime_context().get_node_id() == doomed:
            reads.append(client_id)
            # It has done a whole round, and two clients of this one are in its sum.
            if len(reads) == 4 + 3:
                signal.touch()
                time.sleep(600)
        return plain[client_id]

    there, here = both(linear(), fl.from_function(plain, load), scaffold(SGD(0.1)))
    with ThreadPoolExecutor(1) as threads:
        killed = threads.submit(lambda: (wait_until(signal.exists), kill(second_node)))
        with pytest.warns(fl.FedloomWarning, match="worker was lost with round 1 of clients"):
            run = there.run(2)
        killed.result()
    assert_same_run(run, here.run(2))


def test_actors_last_until_every_simulation_is_closed_or_dropped(holder, monkeypatch):
    def free():
        return sum(ray._private.state.available_resources_per_node()[node].get("CPU", 0) for node in head)

    head = [ray.get_runtime_context().get_node_id()]
    other = fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), workers=TWO)
    other.cluster._opened()
    gc.collect()
    wait_until(lambda: free() == 0)
    holder.close()

    with (
        monkeypatch.context() as patch,
        pytest.raises(fl.FedloomError, match="No Ray actor could start in 1 s"),
    ):
        patch.setattr(pool, "SECONDS_FOR_ROOM", 1)
        with fl.Simulation(linear(), rows(), fedavg(SGD(0.1)), workers=fl.Ray(1)) as late:
            late.step(holder.init())
    del other
    wait_until(lambda: free() == 2)


def test_a_study_has_the_same_results(second_node, tmp_path):
    def note(state, metrics):
        (tmp_path / f"pid-{os.getpid()}").touch()

    base = fl.experiments.Experiment(rows(), linear(), fedavg(SGD(0.1)), 2, training={"callbacks": [note]})
    arms = {"FedAvg": {}, "SCAFFOLD": {"algorithm": scaffold(SGD(0.1))}}
    there = fl.experiments.Study.vary(base, arms, seeds=2, workers=fl.Ray(1)).run(tmp_path / "there")
    assert not there.failed and not (tmp_path / f"pid-{os.getpid()}").exists()
    here = fl.experiments.Study.vary(base, arms, seeds=2, metric="loss").run(tmp_path / "here")
    for run in here.runs:
        ours, theirs = (fl.runs.RunFolder(each.folder / run.folder / "training") for each in (here, there))
        assert theirs.history() == ours.history()


def test_a_task_that_kills_every_worker_ends_in_an_error(second_node):
    actors = pool.Pool(1, 1, 0)
    tasks = [lambda actor: actor.__ray_call__.remote(lambda _: os._exit(1))]
    with (
        pytest.warns(fl.FedloomWarning),
        pytest.raises(fl.FedloomError, match=r"3 Ray workers in a row.*with them"),
    ):
        list(actors.map(tasks, lambda _: "them"))
    actors.close()
