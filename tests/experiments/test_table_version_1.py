"""What release 0.1.0 made of a table with gaps and words opens whole."""

import json
import shutil

import numpy as np
import pytest

import fedloom as fl
from fedloom.experiments import Predictor, read_outcome
from tests.experiments.table_version_1 import FIXTURE, experiment

pytestmark = pytest.mark.filterwarnings("ignore:Missing values", "ignore:.*goes on with")

PROBABILITIES = json.loads((FIXTURE / "probabilities.json").read_bytes())
AGES = [20 + n * n % 53 for n in range(40) if n % 7]


def test_the_store_has_its_rows_and_reads_new_ones_alike():
    store, mean = fl.load(FIXTURE / "store"), np.mean(AGES)
    assert (store.sizes(), store.classes) == ({"a": 20, "b": 20}, ("ill", "well"))
    # The table's rows 0, 2 and 4: no age and "yes"; 24 and "no"; 36 and no word.
    np.testing.assert_allclose(store["a"]["x"][:3], [[mean, 0, 1], [24, 1, 0], [36, 0, 0]])
    assert store.pooled()["x"][:, 0].sum() == pytest.approx(40 * mean)
    new = fl.from_table(FIXTURE / "new.csv", label=None, like=store)
    np.testing.assert_allclose(new["all"]["x"], [[29, 0, 1], [mean, 1, 0], [70, 0, 0]])


@pytest.mark.slow
def test_the_exported_model_gives_the_probabilities_that_it_gave():
    model = Predictor(FIXTURE / "model")
    np.testing.assert_allclose(model.probabilities(FIXTURE / "new.csv"), PROBABILITIES, atol=1e-6)
    assert list(model.classes) == ["ill", "well"]


@pytest.mark.slow
def test_the_experiment_resumes_only_on_the_rows_that_it_began_with(tmp_path, contents):
    out = shutil.copytree(FIXTURE / "experiment", tmp_path / "experiment")
    before, loss = fl.RunFolder(out / "training").history(), read_outcome(out).test["loss"]
    # Its gaps held the mean over all rows, the test rows too. Today they hold the training rows' mean.
    longer, files = experiment(FIXTURE, 3), contents(out)
    with pytest.raises(fl.FedloomError, match=r"clients\.values"):
        longer.run(out)
    assert contents(out) == files

    table = longer.train
    resumed = longer.changed(train=fl.from_clients(dict(table), classes=table.classes)).run(out)
    history = fl.RunFolder(out / "training").history()
    assert (len(history), history[:2]) == (3, before)
    assert resumed.test["loss"] < loss
