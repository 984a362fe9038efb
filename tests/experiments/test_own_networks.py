import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fedloom as fl
from fedloom.experiments import MLP, AutoModel, Experiment, Predictor, Study, Task

FEDAVG, TWO = fl.algorithms.fedavg(fl.optim.SGD(0.5)), fl.partition.IID(2)
X = np.random.default_rng(0).normal(size=(120, 3))
ROWS = {"x": X, "y": (X[:, 0] > 0).astype(int)}


class Stacked(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(input_shape[0], outputs))

    def forward(self, x):
        return self.layers(x)


def test_a_torch_network_gets_a_torch_loss_and_is_exported(tmp_path):
    experiment = Experiment(ROWS, AutoModel(Stacked), FEDAVG, 5, partition=TWO)
    assert experiment.run(tmp_path / "run").test["accuracy"] > 0.85
    experiment.export(tmp_path / "run", tmp_path / "model")
    predicted = Predictor(tmp_path / "model", net=Stacked((3,), 2)).predict(X)
    assert np.mean(predicted.astype(int) == ROWS["y"]) > 0.85


def test_ids_for_an_embedding_are_not_scaled():
    task = Task(fl.from_clients({"a": {"x": np.arange(24).reshape(6, 4), "y": np.arange(6) % 2}}))
    before = torch.get_rng_state()
    assert AutoModel(lambda: nn.Sequential(nn.EmbeddingBag(24, 2)))(task).preprocess is None
    assert AutoModel(Stacked)(task).preprocess.mean == (10, 11, 12, 13)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_of_a_mapped_table_does_not_read_raw_tables(tmp_path):
    (tmp_path / "t.csv").write_text("dose,ill\n" + "".join(f"{i + 0.5},{i % 2}\n" for i in range(20)))
    logged = fl.from_table(tmp_path / "t.csv", label="ill").map(lambda rows: rows | {"x": np.log(rows["x"])})
    experiment = Experiment(logged, AutoModel(Stacked), FEDAVG, 1, partition=TWO)
    experiment.run(tmp_path / "run")
    experiment.export(tmp_path / "run", tmp_path / "model")
    with pytest.raises(fl.FedloomError, match=r"by any map\(\) or windows\(\) too"):
        Predictor(tmp_path / "model", net=Stacked((1,), 2)).predict(tmp_path / "t.csv")


@pytest.mark.parametrize("seeds", [10**9, 5001, itertools.count()])
def test_an_absurd_number_of_runs_is_refused(seeds):
    with pytest.raises(fl.FedloomError, match="at most 10,000 runs"):
        Study.vary(Experiment(ROWS, AutoModel(), FEDAVG, 1), {"a": {}, "b": {}}, seeds=seeds)


@pytest.mark.parametrize("hidden", [[10**9], [1] * 101])
def test_an_absurd_network_is_refused(hidden):
    with pytest.raises(fl.FedloomError, match=r"hidden.*limit"):
        MLP(hidden)
