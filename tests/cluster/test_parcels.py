"""What is sent to workers, packed and opened in this process."""

import numpy as np
import pytest

import fedloom as fl

parcels = pytest.importorskip("fedloom.simulation.cluster.parcels", exc_type=ImportError)
mishaps = pytest.importorskip("fedloom.simulation.cluster.mishaps", exc_type=ImportError)

ROWS = {"x": np.arange(8_000, dtype=np.float32).reshape(-1, 4), "y": np.zeros(2_000, np.int32)}


def test_clients_in_memory_are_shared_and_a_users_own_array_stays_writable():
    parcel = parcels.pack((fl.from_clients({"a": ROWS}), ROWS["x"]), share=True)
    clients, own = parcel.open()
    assert any(np.shares_memory(clients.peek("a")["x"], array) for array in parcel.shared)
    assert own.flags.writeable
    np.testing.assert_array_equal(clients["a"]["x"], ROWS["x"])


def test_a_store_travels_as_its_path(tmp_path):
    fl.from_clients({"a": ROWS}).save(tmp_path)
    parcel = parcels.pack(fl.load(tmp_path), share=True)
    assert not parcel.shared and parcel.pickled.nbytes < 1_000
    np.testing.assert_array_equal(parcel.open()["a"]["x"], ROWS["x"])


def test_an_exception_that_pickle_cannot_make_again_keeps_its_words():
    class PickyError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    error = fl.FedloomError("outer")
    error.__cause__ = PickyError(1, 2)
    found = mishaps.Failure.of(error).error()
    assert (type(found), str(found), str(found.__cause__)) == (
        fl.FedloomError,
        "outer",
        "PickyError: 1 and 2",
    )
