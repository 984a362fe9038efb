"""States as files: alone, and as the parts that checkpoints share."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import fedloom as fl
from fedloom.runs import load_state, save_state, states
from fedloom.training.memory import Memory
from tests.runs.small import bits

WEIGHTS = {
    "z/kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "a/count": np.array(3, np.int64),
    "half": np.array([1.5, np.nan], ml_dtypes.bfloat16),
    "flags": np.array([True, False]),
    "none": np.zeros((0, 2)),
}
SERVER = {"a": {"b": np.ones(1)}, "a/b": np.zeros(1), "step": np.float32(2), "empty": {}}
AGGREGATOR = {"epsilon": math.inf, "nan": math.nan, "whole": 2.0, "large": 2**70, "flag": True}
MEMORY = {name: {"c": np.full(2, i)} for i, name in enumerate(["", "../é", "\ud800", "__metadata__"])}
STATE = fl.State(7, WEIGHTS, SERVER, AGGREGATOR, MEMORY)


def test_a_state_comes_back_bit_for_bit(tmp_path):
    save_state(STATE, tmp_path / "new" / "state.safetensors")
    assert bits(load_state(tmp_path / "new" / "state.safetensors")) == bits(STATE)


def test_the_file_is_plain_safetensors(tmp_path):
    save_state(replace(STATE, weights={"w": np.arange(3.0)}), tmp_path / "state")
    assert safetensors.numpy.load_file(tmp_path / "state")["state/weights/w"].tolist() == [0, 1, 2]


def test_no_changed_byte_goes_unnoticed(tmp_path):
    state, path = fl.State(1, {"w": np.arange(3.0)}, {"t": 4}, {}, {}), tmp_path / "state"
    save_state(state, path)
    content = path.read_bytes()
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(fl.FedloomError, match="is damaged"):
            load_state(path)


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path):
    path = tmp_path / "state"
    save_state(STATE, path)
    with pytest.raises(fl.FedloomError, match='"state/server/odd" is a set'):
        save_state(replace(STATE, server={"odd": {1}}), path)
    assert load_state(path).round == 7
    with pytest.raises(fl.FedloomError, match="use RunFolder"):
        load_state(tmp_path)
    safetensors.numpy.save_file({"w": np.ones(1)}, path)
    with pytest.raises(fl.FedloomError, match="not written by save_state"):
        load_state(path)


def test_only_what_has_changed_is_written_and_old_files_are_let_go(tmp_path):
    size, rng = 80_000, np.random.default_rng(0)
    memory = Memory({str(i): {"c": rng.random(size // 8)} for i in range(10)}, budget=3 * size)
    state = fl.State(0, {"frozen": rng.random(size), "head": np.zeros(2)}, {}, {}, memory)
    earlier, written = (state, states.write_parts(tmp_path, state, None, ())), []
    for round in range(1, 9):
        memory = state.memory.updated({str(round): {"c": rng.random(size // 8)}})
        state = replace(state.with_weights({"head": [round, 0]}), round=round, memory=memory)
        earlier = state, states.write_parts(tmp_path, state, earlier, ())
        assert bits(states.read_parts(tmp_path, earlier[1])) == bits(state)
        written.append(sum(path.stat().st_size for path in tmp_path.glob(f"round-{round:06}-*")) // size)
    # In round 6 the first file is down to four of its ten clients, which move to a new one.
    assert written == [1, 1, 1, 1, 1, 5, 1, 1]
