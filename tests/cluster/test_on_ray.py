"""Runs check_two_nodes.py in a process of its own, with loopback as its only network where that is allowed."""

import os
import secrets
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.environments import run_offline

# That is the stream which run_offline shows on failure.
PYTEST_ON_STDERR = "import os, pytest; os.dup2(2, 1); raise SystemExit(pytest.main())"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
@pytest.mark.skipif(os.name == "nt", reason="Ray has no clusters of several nodes on Windows")
def test_on_a_cluster_of_two_nodes(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # Short, since the paths of Ray's sockets begin with it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        # Or Ray would leave one in the home folder.
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        checks = Path(__file__).with_name("check_two_nodes.py")
        done = run_offline(
            [sys.executable, "-c", PYTEST_ON_STDERR, "-q", "--tb=short", "-p", "no:cacheprovider", checks]
        )
    assert " passed" in done.stderr
