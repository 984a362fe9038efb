import json
import re
import tomllib
from pathlib import Path

import pytest

import fedloom as fl
from fedloom.extras import require

ROOT = Path(__file__).parents[2]


def test_a_library_that_is_there_is_given():
    assert require("json.decoder", "any") is json.decoder


def test_a_missing_library_is_named_with_its_extra():
    with pytest.raises(fl.FedloomError, match=r'`pip install ".\[privacy\]"`') as error:
        require("no_such_library.part", "privacy")
    assert isinstance(error.value, ImportError) and "needs no-such-library," in str(error.value)


def test_a_broken_library_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_bytes(b"import its_missing_part")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_missing_part"):
        require("half_installed", "any")


def test_every_extra_that_a_message_names_exists():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    named = set(re.findall(r'\brequire\("[\w.]+", "(\w+)"\)', source))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert {"privacy"} <= named <= set(project["optional-dependencies"])
