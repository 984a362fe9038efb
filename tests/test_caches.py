import os

import pytest

from fedloom.caches import offer_jax_a_cache, offered_to_jax


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def offered(home):
    os.environ["FEDLOOM_CACHE"] = str(home)
    offer_jax_a_cache()
    return os.environ.get("JAX_COMPILATION_CACHE_DIR")


def test_an_inherited_default_follows_the_cache_folder_and_nothing_is_made_yet(tmp_path):
    assert offered(tmp_path / "parent") == str(tmp_path / "parent" / "compiled")
    assert offered(tmp_path / "child") == str(tmp_path / "child" / "compiled")
    assert list(tmp_path.iterdir()) == []


def test_the_user_s_folder_is_kept_and_is_not_ours_to_prune(tmp_path):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
    assert offered(tmp_path) == "mine"
    assert offered_to_jax() is None


def test_a_folder_that_cannot_be_made_is_not_offered(tmp_path):
    (tmp_path / "file").touch()
    assert offered(tmp_path / "file") is None
