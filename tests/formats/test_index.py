import pickle

import pytest

from fedloom.formats.store import index

IDS = ["7", "007", "", "NA", "é"]


def test_ids_whose_hashes_collide_keep_their_positions(monkeypatch):
    monkeypatch.setattr(index, "hash", lambda text: len(text) // 2, raising=False)
    ids = index.NumberedIds(IDS)
    assert [ids.position(client_id) for client_id in IDS] == [0, 1, 2, 3, 4]
    assert not any(stranger in ids for stranger in ("8", "008", "longer", 7))
    with pytest.raises(KeyError):
        ids.position("8")


def test_ids_are_found_in_a_process_that_hashes_differently(monkeypatch):
    sent = pickle.dumps(index.NumberedIds(IDS))
    monkeypatch.setattr(index, "hash", len, raising=False)
    assert pickle.loads(sent).position("NA") == 3
