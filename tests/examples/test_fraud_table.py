import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, precision_recall_fscore_support

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fraud_table.py")
NAMES = ("precision", "recall", "f1")


def scikit_learn(labels, predictions):
    chances = np.ravel(predictions)
    scores = precision_recall_fscore_support(labels, chances > 0.5, average="binary", zero_division=0)
    return {"loss": log_loss(labels, chances), **dict(zip(NAMES, scores[:3], strict=True))}


def last_scores(output):
    words = output.splitlines()[-1].split()[1:]
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--tf-data"]])
def test_it_runs_on_a_table_that_it_makes(run_example, options):
    if options:
        pytest.importorskip("tensorflow")
    output = run_example("fraud_table.py", "--rounds", 3, *options)
    losses = [float(line.split()[4]) for line in output.splitlines() if "validation" in line]
    assert losses[0] > losses[1] > losses[2]
    assert set(last_scores(output)) == {"loss", *NAMES}


@pytest.mark.slow
def test_metrics_equal_scikit_learns_though_slices_have_no_fraud(tmp_path, capsys):
    example = runpy.run_path(EXAMPLE)
    table = example["make_up_table"](tmp_path / "mine.csv", rows=500)
    sim, state, test = example["train"](table, num_clients=20, rounds=1)
    assert not all(rows["y"].any() for rows in sim.clients.values())

    rows = test.pooled()
    trained = scikit_learn(rows["y"], sim.predict(state, rows))
    assert last_scores(capsys.readouterr().out) == pytest.approx(trained, abs=1e-4)

    # After one round it raises no alarm. Untrained, and with every other row a fraud, no score is 0 or 1.
    mixed = sim.clients.map(lambda rows: {"x": rows["x"], "y": np.arange(len(rows["y"])) % 2})
    untrained = scikit_learn(mixed.pooled()["y"], sim.predict(sim.init(), mixed.pooled()))
    assert 0 < untrained["f1"] < 1
    scores = sim.evaluate(sim.init(), mixed)
    assert {name: scores[name] for name in untrained} == pytest.approx(untrained, abs=1e-4)


@pytest.mark.slow
def test_a_pipeline_takes_five_epochs_too(tmp_path):
    pytest.importorskip("tensorflow")
    example = runpy.run_path(EXAMPLE)
    sim, state, _ = example["train"](
        example["make_up_table"](tmp_path / "mine.csv", 200), num_clients=2, rounds=0
    )
    assert sim.step(state, example["as_pipelines"](sim.clients))[1]["steps"] == 2 * 5
