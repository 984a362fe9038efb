from functools import partial

import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def run(run_example):
    return partial(run_example, "one_file_a_client.py")


def test_it_learns_from_files_that_it_makes(run):
    assert float(run().split()[-1]) > 0.6  # Chance is 0.25.


def test_only_sampled_and_held_out_files_are_read(run, tmp_path, monkeypatch):
    for number in range(100):
        np.save(tmp_path / f"room_{number}_{'ab'[number % 2]}.npy", np.ones((3, 2, 2)))
    read, load = set(), np.load
    monkeypatch.setattr(np, "load", lambda path: read.add(path) or load(path))
    run("--folder", tmp_path, "--rounds", 1)
    # The round's 8, the 20 held out, and the one that gives the model its shape.
    assert 28 <= len(read) <= 29


def test_a_broken_file_is_named(run, tmp_path):
    for number in range(5):
        np.save(tmp_path / f"room{number}_{number % 2}.npy", np.ones((3, 2)))
    (tmp_path / "room3_1.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(SystemExit, match=r"room3_1\.npy"):
        run("--folder", tmp_path, "--rounds", 1)
