import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedloom as fl
from fedloom.errors import DataError, UserCodeError
from fedloom.formats.store import read


def holding(value):
    return fl.from_clients({"a": {"x": np.full(3, value)}})


def value_in(folder):
    return fl.load(folder)["a"]["x"][0]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def stems(folder):
    return [name.split("-")[0] for name in names(folder) if name[0] != "."]


def test_a_store_can_be_saved_over_itself(tmp_path):
    holding(1).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    first = fl.load(tmp_path)
    first.map(lambda rows: {"x": rows["x"] + 1}).save(tmp_path)
    assert (first["a"]["x"][0], value_in(tmp_path)) == (1, 2)
    del first
    holding(3).save(tmp_path)
    assert stems(tmp_path) == ["index", "manifest.json", "notes.txt", "rows0"]


def test_files_that_cannot_be_removed_yet_are_left_for_the_next_save(tmp_path, monkeypatch):
    def mapped(path, missing_ok=False):
        raise PermissionError(errno.EACCES, "in use")

    holding(1).save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", mapped)
        holding(2).save(tmp_path)
    assert (value_in(tmp_path), stems(tmp_path).count("rows0")) == (2, 2)
    holding(3).save(tmp_path)
    assert stems(tmp_path) == ["index", "manifest.json", "rows0"]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "rows0-0123456789abcdef.arrow", ".git"])
def test_someone_elses_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"name": "mine"}')
    with pytest.raises(DataError, match="not a fedloom store"):
        holding(1).save(tmp_path)
    with pytest.raises(DataError, match="is a file"):
        holding(1).save(tmp_path / name)
    assert names(tmp_path) == [name]
    assert (tmp_path / name).read_text() == '{"name": "mine"}'


def test_a_failing_client_leaves_the_earlier_save(tmp_path):
    holding(1).save(tmp_path)
    before = names(tmp_path)
    with pytest.raises(UserCodeError, match='client "0"'):
        fl.from_function([1, 0], lambda n: {"x": np.full(2**20, 1 // n)}).save(tmp_path)
    assert (names(tmp_path), value_in(tmp_path)) == (before, 1)


@pytest.mark.parametrize("failing", range(3))
def test_a_full_disk_leaves_the_earlier_save(tmp_path, monkeypatch, failing):
    holding(1).save(tmp_path)
    before, calls = names(tmp_path), iter(range(99))

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(DataError, match=r"No space left.*earlier save"):
        holding(2).save(tmp_path)
    assert (names(tmp_path), value_in(tmp_path)) == (before, 1)


SAVE_IN_A_PROCESS = """
import os, pathlib, sys
import numpy as np, fedloom as fl
die = lambda *_: os._exit(9)
fail_on = None
{trouble}
load = lambda key: die() if key == fail_on else {{"x": np.full(2**20, 2)}}
fl.from_function(["a", "b"], load).save(sys.argv[1])
"""


def save_in_a_process(folder, trouble):
    command = [sys.executable, "-c", SAVE_IN_A_PROCESS.format(trouble=trouble), folder]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "earlier", "left"),
    [
        ("fail_on = 'b'", False, None),
        ("fail_on = 'b'", True, 1),
        ("pathlib.Path.replace = die", True, 1),
        ("pathlib.Path.unlink = die", True, 2),
    ],
)
def test_a_killed_save_leaves_a_whole_store_and_no_obstacle(tmp_path, trouble, earlier, left):
    if earlier:
        holding(1).save(tmp_path)
    assert save_in_a_process(tmp_path, trouble).returncode == 9
    if left is None:
        with pytest.raises(DataError, match="never saved whole"):
            fl.load(tmp_path)
    else:
        assert value_in(tmp_path) == left
    holding(3).save(tmp_path)
    assert (value_in(tmp_path), stems(tmp_path)) == (3, ["index", "manifest.json", "rows0"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_write_that_fails_half_way_leaves_the_earlier_save(tmp_path):
    holding(1).save(tmp_path)
    before = names(tmp_path)
    result = save_in_a_process(tmp_path, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (10**6, 10**6))")
    assert "DataError: Could not save" in result.stderr.splitlines()[-1]
    assert (names(tmp_path), value_in(tmp_path)) == (before, 1)


def test_a_second_save_at_once_is_refused(tmp_path):
    def load(_):
        with pytest.raises(DataError, match="Another save is writing"):
            holding(2).save(tmp_path)
        return {"x": [1]}

    fl.from_function(["a"], load).save(tmp_path)
    assert value_in(tmp_path) == 1


def test_a_load_that_a_save_overtakes_gets_the_new_clients(tmp_path, monkeypatch):
    holding(1).save(tmp_path)

    def overtaken(*arguments):
        monkeypatch.undo()
        holding(2).save(tmp_path)
        return read.Store(*arguments)

    monkeypatch.setattr(read, "Store", overtaken)
    assert value_in(tmp_path) == 2
