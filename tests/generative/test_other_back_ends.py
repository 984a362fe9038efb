"""Keras fixes its back end once, so each of the others gets one process for all that depends on it."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import fedloom as fl
from fedloom.generative import ConditionalGAN

GENERATE_TESTS = Path(__file__).parents[1] / "augment" / "test_generate_keras.py"
PROGRAM = """
import fedloom as fl, keras, pytest, sys
backend, clients, gan, tests = sys.argv[1:]
assert keras.backend.backend() == backend
fl.generative.ConditionalGAN.train_federated(fl.load(clients), rounds=3).save(gan)
sys.exit(pytest.main([tests, "-q", "-p", "no:cacheprovider"]))
"""


@pytest.fixture(scope="module")
def clients():
    rng = np.random.default_rng(0)
    return fl.from_clients({i: (rng.random((5, 4, 4), np.float32), np.full(5, i % 2)) for i in range(4)})


@pytest.fixture(scope="module")
def samples_on_jax(clients):
    return ConditionalGAN.train_federated(clients, rounds=3).sample([0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_generate_works_and_the_federated_gan_is_the_same(backend, clients, samples_on_jax, tmp_path):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    clients.save(tmp_path / "clients")
    command = [sys.executable, "-c", PROGRAM, backend, tmp_path / "clients", tmp_path / "gan", GENERATE_TESTS]
    done = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    made = ConditionalGAN.load(tmp_path / "gan").sample([0, 1])
    np.testing.assert_allclose(made, samples_on_jax, atol=2e-3)
