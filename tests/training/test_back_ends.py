"""The Keras tests again, on the back ends that this process cannot switch to."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CONTRACT = [
    "recordings",
    "equals_fit",
    "variables",
    "real_models",
    "reproducible",
    "keras_bfloat16",
    "keras_dpsgd",
    "keras_objective",
    "keras_own_code",
    "keras_plain_loop",
    "keras_tasks",
]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_the_contract_holds(backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    files = [HERE / f"test_{name}.py" for name in CONTRACT]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    done = subprocess.run(
        [*command, "-k", "(test_keras_ or not slow) and not torch_module and not importing_fedloom"],
        env=os.environ | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
