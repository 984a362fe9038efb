"""A study's runs side by side, against the same study one run at a time. Ray's turn is in tests/cluster."""

import json
import os
import subprocess
import sys
import threading
import time
import warnings
from dataclasses import replace

import numpy as np
import psutil
import pytest
from torch import nn

import fedloom as fl
from fedloom.experiments import AutoModel, Experiment, Linear, Study, read_study
from fedloom.generative import ClassGaussian
from fedloom.runs.folder import read_secrets

SGD = fl.optim.SGD(0.1)


@pytest.fixture
def base():
    draws, y = np.random.default_rng(0), np.arange(200) % 2
    rows = {"x": draws.uniform(size=(200, 4, 4, 1)).astype(np.float32) / (1 + y[:, None, None, None]), "y": y}
    return Experiment(
        rows,
        AutoModel(Linear(), standardize=False),
        fl.algorithms.fedavg(SGD),
        2,
        test=40,
        validation=40,
        partition=fl.partition.IID(6),
        training={"clients_per_round": 3, "batch_size": 20},
    )


def trainings(result):
    return {run.folder: fl.runs.RunFolder(result.folder / run.folder / "training") for run in result.runs}


@pytest.mark.slow
def test_the_results_are_the_same_to_the_bit_whatever_becomes_of_a_worker(base, tmp_path, contents):
    parent, once, trained = os.getpid(), tmp_path / "once", tmp_path / "trained"
    trained.mkdir()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Dropout(), nn.Linear(8, 2))

        def forward(self, x):
            return self.layers(x)

    def die_once(state, metrics):
        if os.getpid() != parent and state.round == 1 and not once.exists():
            once.touch()
            os._exit(1)

    def complain(state, metrics):
        warnings.warn("said in a worker", fl.FedloomWarning, stacklevel=1)
        return 1 / 0

    def generated(pool, clients):
        generator = ClassGaussian.train_federated(clients, labels=[0, 1], value_range=(0, 1), epsilon=50)
        generator.save(trained / f"{pool.seed}-{os.getpid()}-{time.time_ns()}.safetensors")
        return [fl.augment.Generate(generator, count=4)]

    private = fl.algorithms.fedavg(
        SGD, aggregator=fl.aggregate.DifferentialPrivacy(1, 1), weighting="uniform"
    )
    repeatable = {
        "keras": {"augment": [fl.augment.Rotate(20, layout="HWC")], "callbacks": [die_once]},
        "torch": {"model": fl.Model(Net(), nn.CrossEntropyLoss(), ["accuracy"])},
    }
    secret = {name: {"algorithm": private} for name in ("dp", "dp too")}
    others = {"failing": {"callbacks": [complain]}, "a": {"augment": generated}, "b": {"augment": generated}}
    tune = {"arms": {"torch": {"epochs": [1, 2]}}}
    study = Study.vary(base, repeatable | others | secret, seeds=1, tune=tune, workers=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        there = study.run(tmp_path / "there")
    assert "said in a worker" in [str(each.message) for each in caught] and once.exists()
    assert [(run.arm, "ZeroDivisionError" in run.error) for run in there.failed] == [("failing", True)]
    assert read_study(there.folder).runs == there.runs

    here = Study.vary(base, repeatable, seeds=1, tune=tune).run(tmp_path / "here")
    assert here.tuning == there.tuning
    for name, ours in trainings(here).items():
        theirs = trainings(there)[name]
        assert theirs.history() == ours.history()
        np.testing.assert_equal(theirs.state().weights, ours.state().weights)

    # Private arms share their cohorts and never their noise, and a private generator is trained once.
    one, other = (read_secrets(there.folder / x.folder / "training") for x in there.runs if x.arm in secret)
    assert one.cohorts == other.cohorts != 0 and one.noise != other.noise
    samples = [ClassGaussian.load(path).sample([0, 1], seed=0) for path in trained.iterdir()]
    assert len(samples) == 2
    np.testing.assert_equal(*samples)

    # The user's process takes the workers' runs for its own, and finds nothing left to do.
    before, kept = contents(there.folder / "runs"), repeatable | {"a": others["a"], "dp": secret["dp"]}
    again = Study.vary(base, kept, seeds=1, tune=tune).run(there.folder)
    assert {run.status for run in again.runs} == {"finished"} and contents(there.folder / "runs") == before


@pytest.mark.slow
def test_the_command_takes_the_files_own_code_to_its_workers(file, command, capfd):
    (file.parent / "widths.py").write_text("HIDDEN = 3")
    (file.parent / "net.py").write_text(
        "import os, pathlib, widths\nfrom torch import nn\n"
        "def build(input_shape, outputs):\n"
        "    print('not JSON', flush=True)\n"
        "    pathlib.Path(__file__).with_name(f'pid-{os.getpid()}').touch()\n"
        "    return nn.Sequential(nn.Linear(*input_shape, widths.HIDDEN), nn.Linear(widths.HIDDEN, outputs))\n"
    )
    arms = "[study]\nseeds = 1\n[study.arms.plain]\n[study.arms.longer]\ntraining.epochs = 2\n"
    file.write_text(file.read_text().replace('"Linear"', '"net.py:build"') + arms)
    found = [
        json.loads(command("study", file, "--json", "--out", file.parent / n, "--workers", n).stdout)["gains"]
        for n in "12"
    ]
    assert found[0] == found[1] and found[0][0]["runs"] == 1
    assert not capfd.readouterr().out
    assert len(list(file.parent.glob("pid-*"))) == 3


@pytest.mark.slow
def test_workers_end_when_a_script_with_no_main_guard_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, time\nfrom fedloom.training.cluster.processes import Processes\n"
        "from fedloom.processes import is_forked\n"
        "(worker,) = Processes(4).started(1, gpus=0)\n"
        "print(*worker.result(worker.submit(lambda: (os.getpid(), is_forked()))), flush=True)\n"
        "worker.result(worker.submit(time.sleep, 600))\n"
    )
    with subprocess.Popen(
        [sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as user:
        pid, is_forked = user.stdout.readline().split()
        worker = psutil.Process(int(pid))
        user.kill()
    assert is_forked == b"False"
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.05)


def test_what_cannot_leave_the_process_is_named(base, tmp_path):
    lock = threading.Lock()

    def hold(state, metrics):
        return lock.locked()

    study = Study.vary(base, {"plain": {}, "locked": {"callbacks": [hold]}}, seeds=1, workers=2)
    with pytest.raises(fl.FedloomError, match=r'Arm "locked" under "all" cannot be sent.*hold uses "lock"'):
        study.run(tmp_path)


def test_a_hook_on_all_modules_is_refused_though_a_function_builds_the_network(base, tmp_path):
    model = fl.Model(lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), "cross_entropy")
    study = Study.vary(replace(base, model=model), {"a": {}, "b": {}}, seeds=1, workers=2)
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(fl.FedloomError, match="hook"),
    ):
        study.run(tmp_path)


@pytest.mark.parametrize(
    ("workers", "changes", "message"),
    [
        (0, {}, "at least 1"),
        (10**6, {}, "limit is 1,024"),
        (2, {"workers": fl.Ray()}, "cannot also spread"),
        (fl.Ray(), {"device": "gpu:1"}, "one GPU"),
    ],
)
def test_bad_workers_are_refused(base, workers, changes, message):
    with pytest.raises(fl.FedloomError, match=message):
        Study.vary(base, {"a": {}, "b": changes}, workers=workers)
