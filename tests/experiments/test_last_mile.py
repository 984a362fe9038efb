"""From one table a hospital to scored new rows, with scikit-learn as the judge."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from scipy.special import softmax
from sklearn import calibration, metrics
from torch import nn
from typer.testing import CliRunner

import fedloom as fl
from fedloom.cli import app
from fedloom.experiments import AutoModel, Experiment, Linear, Predictor, Study, load_experiment
from fedloom.metrics.curves import RECALLS
from fedloom.report.clients import spread
from fedloom.report.subject import read_subject

pytestmark = pytest.mark.slow
FILE = """
rounds = 30
baselines = ["local", "central"]
threshold = { recall = 0.9 }

[data]
type = "from_table"
source = "train"
label = "grade"
positive = [1, 2]
drop = ["id", "patient", "seen"]
test = "test"
validation = "validation"

[model]
type = "Linear"
metrics = ["accuracy", "recall", "roc_auc"]

[algorithm]
type = "fedavg"
client_optimizer = { type = "SGD", learning_rate = 0.5 }

[training]
batch_size = 8
patience = 4
"""
FEDAVG = fl.algorithms.fedavg(fl.optim.SGD(0.1))


def fedloom(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_hospitals(folder, rows, seed):
    """In the west, the dose works the other way round, so it does better alone."""
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for site, sign in ("east", 1), ("north", 1), ("west", -1):
        age, dose = rng.normal(size=(2, rows))
        grade = (age + 2 * sign * dose + rng.normal(size=rows) > 0.5) * rng.integers(1, 3, rows)
        days = np.datetime64("2024-01-13") + rng.permutation(rows)
        lines = [
            f"00{n},{site}{n // 4},{days[n].item():%d/%m/%Y},{50 + 9 * age[n]:.2f},{dose[n]:.3f},{grade[n]}\n"
            for n in range(rows)
        ]
        (folder / f"{site}.csv").write_text("id,patient,seen,age,dose,grade\n" + "".join(lines))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospitals")
    for seed, name in enumerate(["train", "validation", "test"]):
        write_hospitals(folder / name, 120, seed)
    (folder / "e.toml").write_text(FILE)
    (folder / "said.txt").write_text(fedloom("run", folder / "e.toml"))
    fedloom("export", folder / "runs/e", folder / "model")
    return folder


def scored(home, part, model="model"):
    fedloom("predict", home / model, home / part, "--out", home / "out.csv", "--keep", "grade")
    rows = read(home / "out.csv")
    true, said = ([row[key] not in ("0", "negative") for row in rows] for key in ("grade", "prediction"))
    return np.array(true), np.array(said), np.array([float(row["probability_positive"]) for row in rows])


def test_the_result_and_the_export_are_the_best_rounds_at_the_chosen_threshold(home):
    outcome = fl.experiments.read_outcome(home / "runs/e")
    losses = [record["validation_loss"] for record in outcome.training().history()]
    assert outcome.best_round == 1 + np.argmin(losses) == len(losses) - 4

    true, said, chances = scored(home, "validation")
    precisions, recalls, _ = metrics.precision_recall_curve(true, chances)
    assert metrics.log_loss(true, chances) == pytest.approx(min(losses), rel=1e-5)
    assert metrics.recall_score(true, said) >= 0.9
    assert metrics.precision_score(true, said) == pytest.approx(precisions[recalls >= 0.9].max())

    true, said, chances = scored(home, "test")
    assert np.array_equal(said, chances >= outcome.threshold["value"]) and outcome.threshold["value"] < 0.45
    expected = (
        metrics.accuracy_score(true, said),
        metrics.recall_score(true, said),
        metrics.roc_auc_score(true, chances),
    )
    assert [outcome.test[name] for name in ("accuracy", "recall", "roc_auc")] == pytest.approx(expected)
    assert outcome.confusion_matrix == metrics.confusion_matrix(true, said).tolist()

    precisions, recalls, _ = metrics.precision_recall_curve(true, chances)
    expected = [precisions[recalls >= recall - 1e-9][-1] for recall in RECALLS]
    np.testing.assert_allclose(outcome.curves["precision"]["positive"], expected, atol=1e-4)
    rows, sums, positives = np.array([each for each in outcome.curves["calibration"] if each[0]]).T
    np.testing.assert_allclose(
        [positives / rows, sums / rows], calibration.calibration_curve(true, chances, n_bins=10), atol=1e-4
    )


def test_each_site_learns_whether_it_gains(home):
    kept = fl.experiments.read_outcome(home / "runs/e").clients()["baselines"]
    true, _, chances = (each[240:] for each in scored(home, "test"))
    assert kept["federated"]["west"]["accuracy"] == pytest.approx(metrics.accuracy_score(true, chances > 0.5))
    low, high = kept["intervals"]["west"]["accuracy"]
    assert low < kept["federated"]["west"]["accuracy"] - kept["local"]["west"]["accuracy"] < high < 0
    assert {kept[kind]["west"]["examples"] for kind in ("federated", "local", "central")} == {120}
    assert "Gains by joining: no." in next(
        line for line in (home / "said.txt").read_text().splitlines() if "west" in line
    )
    page = fl.experiments.write_report(home / "runs/e").read_text()
    assert all(
        words in page for words in ("Does each client gain", "precision-recall.png", "calibration.png")
    )


def test_another_threshold_trains_no_round_again(home):
    import shutil

    shutil.copytree(home / "runs/e", home / "again")
    changes = "--set", "threshold=f1", "--set", "baselines=[]", "--out", home / "again"
    assert "another threshold" in fedloom("export", home / "e.toml", home / "m", *changes, code=1)
    before = {path: path.stat().st_mtime_ns for path in (home / "again").rglob("*.safetensors")}
    found = json.loads(fedloom("run", home / "e.toml", *changes, "--json").splitlines()[-1])
    assert before == {path: path.stat().st_mtime_ns for path in (home / "again").rglob("*.safetensors")}
    true, _, chances = scored(home, "validation")
    best = max(metrics.f1_score(true, chances >= each) for each in chances)
    assert metrics.f1_score(true, chances >= found["threshold"]["value"]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("data.validation=none", "chosen on validation data"),
        ("threshold=best", 'threshold must be a probability, "f1"'),
        ('baselines=["alone"]', 'baselines must list "local"'),
        ("group=patient", "belongs in the table [data]"),
        ('augment=["Flp"]', "Once, Only, Oversample"),
    ],
)
def test_a_mistake_comes_before_any_training(home, tmp_path, change, words):
    assert words in fedloom("run", home / "e.toml", "--set", change, "--out", tmp_path / "run", code=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "offered", "others"),
    [
        ("algorithm.type=x", "fedavg", ["ClientRule", "ServerRule"]),
        ("algorithm.aggregator=x", "Median", ["SGD", "fedavg"]),
        ('augment=["x"]', "Flip", ["apply", "plot", "Augmenter", "Context"]),
        ('model.loss={type="x"}', "Huber", ["Dirichlet", "SGD", "Flip"]),
    ],
)
def test_a_wrong_type_is_offered_only_what_fits(home, change, offered, others):
    said = fedloom("run", home / "e.toml", "--set", change, code=1)
    assert offered in said and not any(name in said for name in others)


def test_a_file_splits_by_patient_or_by_time(home):
    from fedloom.experiments.data import SplitCache
    from fedloom.experiments.experiment import Trial

    def sides(change, column):
        experiment = load_experiment(home / "e.toml", ["data.test=0.2", "data.validation=0.1", *change])
        split = Trial(experiment, 0, home / "unused", SplitCache(None)).split
        return [part["east"][column] for part in (split.task.rows, split.validation, split.test)]

    groups = list(map(set, sides(["data.group=patient"], "patient")))
    assert sum(map(len, groups)) == len(set.union(*groups)) == 30 and all(groups)
    train, validation, test = sides(["data.order=seen", "data.gap=5"], "time")
    assert (
        test.min() - validation.max() == validation.min() - train.max() == np.timedelta64(6, "D")
        and len(test) == 24
    )


def test_ids_come_back_as_they_were_written(home, tmp_path):
    ids = ["007", "=1+1", "12345678901234567890", "-5", "Zoë, B"]
    lines = [f'"{each}";{n},50;6{n}' for n, each in enumerate(ids)]
    (tmp_path / "new.csv").write_bytes("\r\n".join(["id;dose;age", *lines]).encode("cp1252"))
    for name in "csv", "xlsx", "parquet":
        fedloom(
            "predict",
            home / "model",
            tmp_path / "new.csv",
            "--out",
            tmp_path / f"s.{name}",
            "--charset",
            "cp1252",
        )
    assert [row["id"] for row in read(tmp_path / "s.csv")] == ["007", "'=1+1", *ids[2:]]
    cells = openpyxl.load_workbook(tmp_path / "s.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(each, "s") for each in ids]
    assert parquet.read_table(tmp_path / "s.parquet")["id"].to_pylist() == ids
    assert "would be lost" in fedloom(
        "predict", home / "model", tmp_path / "new.csv", "--out", tmp_path / "new.csv", code=1
    )


def test_a_simulations_folder_predicts_as_it_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.shops, self.line = nn.Embedding(4, 2), nn.Linear(1, 2)\n"
        "    def forward(self, x, shop):\n"
        "        return {'sales': self.shops(shop) + self.line(x), 'other': x}\n"
    )
    rows = [f"{n},{'abc'[n % 3]},{n * 7 % 11}00,{5000 + 90 * n},{n / 100}\n" for n in range(30)]
    Path("t.csv").write_text("id,shop,price,sold,share\n" + "".join(rows))
    clients = fl.from_table(
        "t.csv", ["sold", "share"], drop=["id"], embed=["shop"], partition=fl.partition.Contiguous(2)
    )
    scales = {"preprocess": fl.Standardize.fit(clients), "target_scale": fl.Standardize.fit(clients, "y")}
    net = fl.experiments.file.catalogue.run_code("nets.py:Net", tmp_path)
    sim = fl.Simulation(fl.Model(net, "mse", inputs=["x", "shop"], output="sales", **scales), clients, FEDAVG)
    sim.save_model(state := sim.run(2).state, "model")
    fedloom("predict", "model", "t.csv", "--net", "nets.py:Net")
    found = read("scored.csv")
    assert list(found[0]) == ["id", "shop", "prediction_sold", "prediction_share"]
    said = [[float(row["prediction_sold"]), float(row["prediction_share"])] for row in found]
    np.testing.assert_allclose(said, sim.predict(state, clients), rtol=1e-6)


def test_a_folder_of_images_is_scored_by_file(tmp_path):
    for number in range(6):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 40 * number).save(folder / f"{number}.png")
    clients, net = fl.from_image_folder(tmp_path / "pictures"), nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    sim = fl.Simulation(
        fl.Model(net, "cross_entropy", preprocess=fl.Standardize.fit(clients)), clients, FEDAVG
    )
    sim.save_model(state := sim.run(1).state, tmp_path / "model")
    assert Predictor(tmp_path / "model", net=net).write(tmp_path / "pictures", tmp_path / "s.csv") == 6
    found = read(tmp_path / "s.csv")
    assert [row["file"] for row in found] == [
        "a/0.png",
        "a/2.png",
        "a/4.png",
        "b/1.png",
        "b/3.png",
        "b/5.png",
    ]
    expected = softmax(sim.predict(state, clients), 1)[:, 1]
    np.testing.assert_allclose([float(row["probability_b"]) for row in found], expected, rtol=1e-5)


def test_several_labels_from_a_table(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 200))
    table = pa.table({"a": x[0], "b": x[1], "cough": x[0] > 0, "fever": x.sum(0) > 1})
    rows = fl.from_table(table, ["cough", "fever"])
    experiment = Experiment(
        rows, AutoModel(Linear()), FEDAVG, 100, test=rows, partition=fl.partition.Dirichlet(3, 5)
    )
    outcome = experiment.run(tmp_path / "run")
    experiment.export(tmp_path / "run", tmp_path / "model")
    Predictor(tmp_path / "model").write(table, tmp_path / "s.csv")
    said = [[int(row["prediction_cough"]), int(row["prediction_fever"])] for row in read(tmp_path / "s.csv")]
    assert outcome.test["f1_macro"] == pytest.approx(
        metrics.f1_score(rows["all"]["y"], said, average="macro")
    )
    assert outcome.test["roc_auc_macro"] > 0.95


def test_a_file_forecasts_windows(home, tmp_path):
    changes = [
        'data={label="dose", order="seen", drop=["id", "patient"], windows={length=4, horizon=2, past_labels=true}}'
    ]
    (home / "w.toml").write_text(
        "\n".join(
            line for line in FILE.splitlines() if not line.startswith(("positive", "threshold", "metrics"))
        )
    )
    changes += [
        "data.test=0.2",
        "data.validation=0.2",
        "rounds=2",
        "algorithm.client_optimizer.learning_rate=0.01",
    ]
    outcome = load_experiment(home / "w.toml", changes).run(tmp_path)
    assert outcome.data["test_rows"] == 3 * 23 and np.isfinite(outcome.baselines["pooled"]["local"]["mae"])


def test_a_study_reports_baselines_over_its_seeds(home, tmp_path):
    base = load_experiment(home / "e.toml", ["rounds=2"])
    Study.vary(base, {"plain": {}, "thinned": {"augment": [fl.augment.Undersample()]}}, seeds=2).run(tmp_path)
    assert "An interval is 95%, over the seeds." in fl.experiments.write_report(tmp_path).read_text()


def test_no_table_of_a_folder_is_overwritten_by_its_scores(home):
    before = (table := home / "test/east.csv").read_bytes()
    assert "would be lost" in " ".join(
        fedloom("predict", home / "model", home / "test", "--out", table, code=1).split()
    )
    assert table.read_bytes() == before


def test_under_ditto_the_exported_threshold_is_the_exported_model_s(home, tmp_path):
    experiment = load_experiment(home / "e.toml").changed(baselines=(), rounds=5)
    experiment = experiment.changed(algorithm=fl.algorithms.ditto(fl.optim.SGD(0.5), mu=0.01))
    experiment.run(tmp_path / "run")
    with pytest.warns(UserWarning, match="server's model"):
        experiment.export(tmp_path / "run", home / "ditto")
    true, said, chances = scored(home, "validation", "ditto")
    precisions, recalls, _ = metrics.precision_recall_curve(true, chances)
    assert metrics.precision_score(true, said) == pytest.approx(precisions[recalls >= 0.9].max())


def test_a_few_test_rows_give_no_verdict(home, tmp_path):
    experiment = load_experiment(home / "e.toml").changed(rounds=1, test=0.05)
    assert experiment.run(tmp_path).clients()["baselines"]["intervals"] == {}


def test_a_file_forecasts_several_series_from_their_own_past(tmp_path):
    lines = [f"{shop},{day},{np.sin(day / 3) + len(shop):.3f}\n" for day in range(80) for shop in ("p", "qq")]
    (tmp_path / "t.csv").write_text("shop,day,sold\n" + "".join(lines))
    data = 'source = "t.csv", label = "sold", order = "day", drop = ["shop"]'
    (tmp_path / "e.toml").write_text(f"""rounds = 40
    data = {{ type = "from_table", {data}, windows = {{ length = 4, past_labels = true, group = "shop" }} }}
    model = {{ type = "Linear", metrics = ["r2"] }}
    algorithm = {{ type = "fedavg", client_optimizer = {{ type = "SGD", learning_rate = 0.1 }} }}""")
    assert load_experiment(tmp_path / "e.toml").run(tmp_path / "run").test["r2"] > 0.9


@pytest.mark.slow
def test_a_report_ranks_clients_by_the_metrics_own_direction_and_not_its_name(tmp_path):
    def lost_accuracy(labels, outputs):
        return float(np.mean(labels))

    lost_accuracy.higher_is_better = False
    data = fl.from_clients({name: (np.ones((4, 1)), np.full(4, y)) for name, y in (("a", 0.25), ("b", 0.75))})
    model = fl.Model(lambda: nn.Linear(1, 1), "mse", [lost_accuracy])
    base = fl.experiments.Experiment(data, model, fl.algorithms.fedavg(fl.optim.SGD(0.1)), 1, test=0.5)
    fl.experiments.Study.vary(base, {"one": {}, "two": {}}, seeds=1).run(tmp_path)
    table = spread(read_subject(tmp_path)).tables[0]
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert "75" in row["Worst"] and "25" in row["Best"]
