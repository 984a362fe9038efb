import os
from pathlib import Path

import pytest

import fedloom  # noqa: F401  (chooses Keras's back end before any test imports Keras)


@pytest.fixture(scope="session")
def real_data():
    """The folder of other people's data, which is not in the repository."""
    folder = os.environ.get("FEDLOOM_TEST_DATA")
    if not folder:
        pytest.skip("FEDLOOM_TEST_DATA is not set")
    return Path(folder).resolve()
