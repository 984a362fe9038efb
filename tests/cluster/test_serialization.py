"""What is sent to workers, packed and opened in this process."""

import sys
import types

import numpy as np
import pytest

import fedloom as fl
from fedloom.training.cluster import failures, serialization

ROWS = {"x": np.arange(8_000, dtype=np.float32).reshape(-1, 4), "y": np.zeros(2_000, np.int32)}


def test_clients_in_memory_are_shared_and_a_users_own_array_stays_writable():
    packed = serialization.pack((fl.from_clients({"a": ROWS}), ROWS["x"]), share=True)
    clients, own = packed.open()
    assert any(np.shares_memory(clients.peek("a")["x"], array) for array in packed.shared)
    assert own.flags.writeable
    np.testing.assert_array_equal(clients["a"]["x"], ROWS["x"])


def test_a_store_travels_as_its_path(tmp_path):
    fl.from_clients({"a": ROWS}).save(tmp_path)
    packed = serialization.pack(fl.load(tmp_path), share=True)
    assert not packed.shared and packed.pickled.nbytes < 1_000
    np.testing.assert_array_equal(packed.open()["a"]["x"], ROWS["x"])


def test_an_exception_that_pickle_cannot_make_again_keeps_its_words():
    class PickyError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    error = fl.FedloomError("outer")
    error.__cause__ = PickyError(1, 2)
    found = failures.Failure.of(error).error()
    assert (type(found), str(found), str(found.__cause__)) == (
        fl.FedloomError,
        "outer",
        "PickyError: 1 and 2",
    )


def test_a_torch_module_keeps_its_hooks_its_shared_memory_and_the_code_that_names_it(monkeypatch):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    net[1].weight = torch.nn.Parameter(net[0].weight.data.T)
    net[0].bias.register_hook(lambda gradient: 0 * gradient + 7)
    net.flat = net[0].bias.view(-1, 1)
    torch.nn.utils.parametrizations.weight_norm(net[2])
    monkeypatch.setitem(sys.modules, "users_models", models := types.ModuleType("users_models"))
    exec("def current(): return net", vars(models))
    models.net = net
    with serialization.tied_to(net):
        found, current = serialization.pack((net, models.current), share=True).open()

    assert current() is found is not net
    assert found(torch.ones(2)).equal(net(torch.ones(2)))
    found.flat.sum().backward()
    assert found[0].bias.grad.tolist() == [7, 7]
    found[0].weight.data[0, 1] = 5
    assert found[1].weight[1, 0] == 5 != net[1].weight[1, 0]


def test_a_hook_on_all_torch_modules_is_refused():
    nn = pytest.importorskip("torch").nn
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(fl.FedloomError, match="hook for all modules"), serialization.tied_to(nn.ReLU()):
        pass


def test_a_function_keeps_the_name_of_its_file():
    assert serialization.pack(lambda: None).open().__code__.co_filename == __file__
