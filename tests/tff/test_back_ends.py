"""Keras keeps one back end for a process, and this one's is JAX. The checks on TensorFlow get their own."""

import importlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import pytest

from fedloom import backend

ROOT = Path(__file__).parents[2]
needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="TensorFlow is not installed")


def run(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.endswith("_BACKEND")} | variables
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=env,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        pytest.fail(f"{done.stdout}\n{done.stderr[-3000:]}", pytrace=False)
    return done.stdout


@pytest.mark.slow
@needs_tensorflow
def test_every_check_on_tensorflow():
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "-o", "python_files=check_*.py"
    assert " passed" in run("-m", "pytest", "tests/tff/on_tensorflow", *options, KERAS_BACKEND="tensorflow")


def test_a_child_process_knows_that_it_inherited_only_a_default():
    child = "import os, fedloom.backend as b; b.prefer_tensorflow(); print(os.environ['KERAS_BACKEND'])"
    parent = f"import subprocess, sys, fedloom; subprocess.run([sys.executable, '-c', {child!r}])"
    assert run("-c", parent).split() == ["tensorflow"]
    assert run("-c", parent, KERAS_BACKEND="jax").split() == ["jax"]


@pytest.mark.parametrize(
    ("users", "loaded", "expected"),
    [("", False, "tensorflow"), ("jax", False, "jax"), ("torch", False, "torch"), ("", True, "jax")],
)
def test_only_our_own_default_gives_way(monkeypatch, users, loaded, expected):
    monkeypatch.setenv("FEDLOOM_DEFAULT_BACKEND", "")
    monkeypatch.setenv("KERAS_BACKEND", users)
    monkeypatch.delitem(sys.modules, "keras")
    backend.prefer_jax()
    if loaded:
        monkeypatch.setitem(sys.modules, "keras", keras)
    backend.prefer_tensorflow()
    assert os.environ["KERAS_BACKEND"] == expected


@pytest.mark.slow
@needs_tensorflow
def test_the_layer_works_on_jax_too():
    recordings = importlib.import_module("tests.tff.on_tensorflow.check_recordings")
    assert keras.backend.backend() == "jax"
    recordings.test_the_old_spelling_with_keras_optimizers("binary_client_adam")
    recordings.test_the_new_spelling("server_yogi")


@needs_tensorflow
def test_client_data_works_on_jax_too():
    importlib.import_module(
        "tests.tff.on_tensorflow.check_client_data"
    ).test_batches_are_not_taken_for_examples()
