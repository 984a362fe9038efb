"""What differs on Windows, in a form that runs anywhere."""

import errno
import os
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest

import fedloom as fl
from fedloom.errors import quoted
from fedloom.formats import cache
from fedloom.storage import atomic


def test_a_path_is_shown_as_it_is_typed():
    assert quoted(PureWindowsPath("C:/Users/é/new")) == r'"C:\Users\é\new"'
    assert quoted(PureWindowsPath("a\x1bb")) == r'"a\x1bb"'


@pytest.mark.slow
def test_the_command_takes_a_pattern_and_prints_any_name_to_a_pipe(tmp_path):
    for name in "a.csv", "b.csv":
        (tmp_path / name).write_bytes("x,y\n1,é日\n2,no\n".encode())
    command = [sys.executable, "-m", "fedloom", "inspect", tmp_path / "*.csv", "--label", "y"]
    assert b"\xe9\\u65e5" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


@pytest.fixture
def held(monkeypatch):
    """`held(n)` makes the next n renames fail, as they do while another program has the file open."""

    def hold(times):
        refusals, replace = iter(range(times)), Path.replace

        def refuse(new, old):
            if next(refusals, None) is not None:
                raise PermissionError(errno.EACCES, "Access is denied")
            return replace(new, old)

        monkeypatch.setattr(Path, "replace", refuse)

    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: None)
    return hold


def test_a_manifest_that_stays_held_leaves_the_earlier_save(tmp_path, held):
    fl.from_clients({"old": {"x": [1]}}).save(tmp_path)
    held(99)
    with pytest.raises(fl.FedloomError, match="Access is denied"):
        fl.from_clients({"new": {"x": [1]}}).save(tmp_path)
    assert list(fl.load(tmp_path)) == ["old"]


def test_a_download_waits_for_the_virus_scanner(tmp_path, held):
    held(2)
    with cache.writing(tmp_path / "data") as pending:
        pending.write_bytes(b"rows")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("data", b"rows")]
