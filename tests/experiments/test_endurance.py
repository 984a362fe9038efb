"""A study survives being killed, and its runs leave nothing behind in memory."""

import ast
import gc
import json
import os
import random
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest

import fedloom as fl
from fedloom.experiments import AutoModel, Experiment, Linear, Study, read_study

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Missing values")]

KILLS = int(os.environ.get("FEDLOOM_TEST_KILLS", "2"))
# Enough that one step of the allocator, of about 4 MB, does not look like a leak.
RUNS = int(os.environ.get("FEDLOOM_TEST_RUNS", "30"))
STUDY = """
clients_per_round = 2
checkpoint_every = 1

[study]
seeds = 2
arms.none = {}
arms.more.augment = [{ type = "Share", count = 0.5 }, { type = "Noise", stddev = 0.1 }]
"""


def written(folder):
    """The rounds that have reached the disk, over all runs."""
    return sum(path.read_bytes().count(b"\n") for path in folder.glob("runs/*/*/training/*.jsonl"))


def test_a_killed_study_ends_bit_for_bit_like_another(file, command, contents, tmp_path):
    file.write_text(file.read_text() + STUDY)
    rounds = 4 * KILLS
    arguments = [
        "study",
        file,
        f"--set=rounds={rounds}",
        "--set=data.pool=20",
        "--set=algorithm.type=scaffold",
    ]
    straight = command(*arguments, "--out", tmp_path / "straight", "--json")
    assert json.loads(straight.stdout)["gains"][1]["pairs"] == 2

    folder, draws = tmp_path / "killed", random.Random(0)
    for moment in sorted(draws.sample(range(1, 3 * rounds), KILLS)):
        line = [sys.executable, "-m", "fedloom", *map(str, arguments), "--out", str(folder)]
        with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
            while written(folder) < moment and process.poll() is None:
                time.sleep(0.001)
            time.sleep(draws.uniform(0, 0.02))
            assert process.poll() is None
            process.kill()
    assert "have not finished" in str(read_study(folder))
    assert command(*arguments, "--out", folder).exit_code == 0

    def kept(folder):
        # Matplotlib salts an SVG's ids, and a manifest lists the libraries that its process had loaded.
        files = contents(folder).items()
        return {
            name: data for name, data in files if not name.endswith((".svg", ".partial", "manifest.json"))
        }

    assert kept(folder) == kept(tmp_path / "straight")


def measure_runs(folder):
    """After each run: the resident bytes, the live arrays, and the compilations so far."""
    compilations, seen = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: name.endswith("backend_compile_duration") and compilations.append(name)
    )

    def note(*_):
        gc.collect()
        seen.append((psutil.Process().memory_info().rss, len(jax.live_arrays()), len(compilations)))

    draws = np.random.default_rng(0)
    rows = {"x": draws.normal(size=(1000, 1000)).astype(np.float32), "y": np.arange(1000) % 2}
    base = Experiment(
        rows,
        AutoModel(Linear()),
        fl.algorithms.fedavg(fl.optim.SGD(0.01)),
        1,
        partition=fl.partition.IID(4),
        training={"callbacks": [note]},
    )
    arms = {"none": {}, "more": {"augment": [fl.augment.Oversample()]}}
    assert not Study.vary(base, arms, seeds=RUNS // 2).run(folder).failed
    return seen


def test_memory_is_flat_and_nothing_is_compiled_again(tmp_path):
    # In a process of its own, where no other test's leavings are freed meanwhile.
    code = f"import runpy; print(runpy.run_path({__file__!r})['measure_runs']({str(tmp_path)!r}))"
    seen = np.array(ast.literal_eval(subprocess.check_output([sys.executable, "-c", code], text=True)))
    print(seen[:: max(1, RUNS // 20)].tolist())
    resident, arrays, compilations = seen[4:].T
    assert len(seen) == RUNS and compilations[0] == compilations[-1] > 0
    assert arrays[-1] <= arrays[:2].max()
    # A run that left its data behind would leave 4 MB.
    first, second = np.array_split(resident, 2)
    assert (second.min() - first.min()) / len(first) < 1e6
