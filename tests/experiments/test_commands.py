import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import fedloom as fl
from fedloom.experiments import AutoModel, Experiment, Predictor, load_experiment, read_outcome
from fedloom.experiments.data import SplitCache
from fedloom.experiments.experiment import Trial

pytestmark = pytest.mark.filterwarnings("ignore:Missing values")


def test_help_loads_no_library_of_arrays():
    code = "import sys, fedloom.cli; print({'numpy', 'jax', 'keras', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
def test_a_table_trains_exports_and_predicts_with_no_python(file, command, tmp_path, patients):
    assert (
        command(
            "init", tmp_path / "new.toml", "--data", tmp_path / "patients.csv", "--label", "sick"
        ).exit_code
        == 0
    )
    done = command("run", tmp_path / "new.toml", "--json", "--set", "partition.num_clients=2")
    said, folder = json.loads(done.stdout), tmp_path / "runs" / "new"
    assert "round 20/20" in done.stderr and "\x1b" not in done.stderr
    assert said["classes"] == ["=ill", "well"] and said["confusion_matrix"] == [[20, 0], [0, 20]]
    assert (said["data"]["rows"], said["data"]["test_rows"], said["costs"]["steps"]) == (160, 40, 20 * 10)

    assert command("export", folder, tmp_path / "model").exit_code == 0
    (tmp_path / "new.csv").write_text("smoker,grams,age\nn,,75\ny,71000,25\n")
    assert Predictor(tmp_path / "model").predict(tmp_path / "new.csv").tolist() == ["=ill", "well"]

    # The exported model is the trained one, on rows that are coded and scaled as in training.
    trial = Trial(load_experiment(tmp_path / "new.toml"), 0, folder, SplitCache(None))
    test, predictor = trial.split.test, Predictor(tmp_path / "model")
    assert metrics.log_loss(test["y"], predictor.probabilities(test)) == pytest.approx(
        said["test"]["loss"], 1e-3
    )

    # Scaling and filling saw the training rows, and no others.
    ages = trial.simulation.clients.pooled()["x"][:, 0]
    grams = [row[1] for row in patients if row[0] in ages and row[1]]
    about = json.loads((tmp_path / "model" / "model.json").read_text())
    assert about["scaling"]["mean"][0] == pytest.approx(ages.mean())
    assert about["encoding"]["features"][1]["fill"] == pytest.approx(np.mean(grams))


@pytest.mark.slow
def test_a_quantity_in_large_units_is_learnt(file, command, tmp_path):
    area = np.random.default_rng(0).uniform(30, 200, 200)
    (tmp_path / "patients.csv").write_text(
        "area,price\n" + "".join(f"{a},{50_000 + 3000 * a}\n" for a in area)
    )
    changes = ["--set", "data.label=price", "--set", "rounds=10"]
    said = command("run", file, *changes, "--set", "training.device=cpu").stdout
    assert "to predict a quantity. Device: cpu." in said
    assert command("export", file, tmp_path / "model", *changes).exit_code == 0
    assert Predictor(tmp_path / "model").predict(np.array([[100.0]])) == pytest.approx([350_000], rel=1e-3)


@pytest.mark.slow
def test_images_train_and_predict_with_no_python(command, tmp_path):
    draws = np.random.default_rng(0)
    for i in range(41):
        name = f"pets/{'ab'[i % 2]}/{('dark', 'light')[i // 20]}" if i < 40 else "new"
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        pixels = draws.integers(0, 50, (9, 7 + i % 3, 3)) + 200 * (i >= 20)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name / f"{i}.png")
    command("init", tmp_path / "pets.toml", "--data", tmp_path / "pets")
    assert (
        command("run", tmp_path / "pets.toml", "--set", "data.size=8", "--set", "augment=['Flip']").exit_code
        == 0
    )
    outcome = read_outcome(tmp_path / "runs" / "pets")
    assert outcome.data["client_tests"] == "own" and list(outcome.clients()["results"]) == ["a", "b"]
    samples = outcome.samples()
    for before, after in zip(samples["x"], samples["augmented_x"], strict=True):
        assert (after == before).all() or (after == before[:, ::-1]).all()
    assert (samples["x"] != samples["augmented_x"]).any()
    command("export", outcome.folder, tmp_path / "model")
    assert Predictor(tmp_path / "model").predict(tmp_path / "new").tolist() == ["light"]


@pytest.mark.slow
def test_the_first_file_runs_as_it_is_and_is_never_overwritten(command, tmp_path):
    file = tmp_path / "experiment.toml"
    command("init", file)
    assert command("run", file, "--set", "rounds=2").exit_code == 0
    outcome = read_outcome(tmp_path / "runs" / "experiment")
    clients = outcome.clients()
    assert outcome.test["accuracy"] > 0.6
    assert np.trace(outcome.confusion_matrix) / 2000 == pytest.approx(outcome.test["accuracy"])
    _, label, rows = np.array(clients["label_counts"]).T
    assert np.bincount(label, rows).tolist() == [800] * 10
    right = sum(row["accuracy"] * row["examples"] for row in clients["results"].values())
    assert right / 2000 == pytest.approx(outcome.test["accuracy"])

    file.write_text("mine")
    assert command("init", file).exit_code == 1 and file.read_text() == "mine"


def test_init_names_an_option_as_it_is_typed(command, tmp_path):
    assert "--date-format is about" in command("init", tmp_path / "new.toml", "--date-format", "%Y").output


@pytest.mark.slow
def test_running_again_goes_on_or_is_refused(file, command, contents, tmp_path):
    folder = tmp_path / "runs" / "trial"
    command("run", file)
    before = contents(folder)
    assert command("run", file).exit_code == 0
    for change, words in ("training.batch_size=5", "batch_size: 10 there, 5 now"), ("rounds=2", "round 3"):
        refused = command("run", file, "--set", change)
        assert refused.exit_code == 1 and words in refused.stderr
    assert command("run", file, "--out", tmp_path).exit_code == 1
    assert contents(folder) == before

    command("run", file, "--set", "rounds=5")
    command("run", file, "--set", "rounds=5", "--out", tmp_path / "straight")
    assert (folder / "result.json").read_bytes() == (tmp_path / "straight" / "result.json").read_bytes()


@pytest.mark.slow
def test_own_code_prints_beside_the_json_and_ctrl_c_saves(file, command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(
        "import keras\n"
        "stops = [2]\n"
        "def build(input_shape, outputs, width):\n"
        "    print('building')\n"
        "    layers = [keras.layers.Dense(width), keras.layers.Dense(outputs)]\n"
        "    return keras.Sequential([keras.Input(input_shape), *layers])\n"
        "def stop(batch, context):\n"
        "    if context.round in stops:\n"
        "        stops.clear()\n"
        "        raise KeyboardInterrupt\n"
        "    return batch\n"
    )
    changes = [
        "--set",
        "model={type='mine.py:build', width=3}",
        "--set",
        "augment=['mine.py:stop']",
        "--json",
    ]
    stopped = command("run", file, *changes)
    assert (stopped.exit_code, stopped.stdout) == (130, "") and "Round 2 is saved" in stopped.stderr
    assert "Run the experiment first" in command("export", file, tmp_path / "model", *changes[:-1]).stderr
    done = command("run", file, *changes)
    assert json.loads(done.stdout)["rounds"] == 3 and "building" in done.stderr
    assert "may not run" in command("export", tmp_path / "runs" / "trial", tmp_path / "model").stderr


@pytest.mark.slow
def test_client_ids_stay_text_in_a_spreadsheet(tmp_path):
    rows = {"x": np.arange(20.0).reshape(10, 2), "y": np.arange(10) % 2}
    clients = fl.from_clients({"=1+1": rows, "007": rows})
    outcome = Experiment(clients, AutoModel(), fl.algorithms.fedavg(fl.optim.SGD(0.1)), 1).run(tmp_path)
    with (tmp_path / "clients.csv").open(newline="") as table:
        assert [row["client"] for row in csv.DictReader(table)] == ["'=1+1", "'007"]
    assert outcome.clients()["ids"] == ["=1+1", "007"]


@pytest.mark.slow
def test_what_would_predict_wrongly_is_refused(tmp_path):
    import keras

    def build():
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2, name="own")])

    def of_logits(labels, outputs):
        return keras.ops.sparse_categorical_crossentropy(labels, outputs, from_logits=True)

    def silent(labels, outputs):
        return keras.ops.mean((outputs - keras.ops.one_hot(keras.ops.cast(labels, "int32"), 2)) ** 2, -1) / 4

    rows, sgd = {"x": np.eye(2)[np.arange(20) % 2], "y": np.arange(20) % 2}, fl.optim.SGD(0.5)
    telling = Experiment(rows, fl.Model(build, of_logits), fl.algorithms.fedavg(sgd), 20)
    loss = telling.run(tmp_path / "telling").test["loss"]
    telling.export(tmp_path / "telling", tmp_path / "model")
    right = Predictor(tmp_path / "model").probabilities(np.eye(2)).diagonal()
    assert -np.log(right).mean() == pytest.approx(loss, rel=1e-4)

    experiment = Experiment(rows, fl.Model(build, silent), fl.algorithms.fedavg(sgd), 20)
    experiment.run(tmp_path / "run")
    experiment.export(tmp_path / "run", tmp_path / "model")
    assert Predictor(tmp_path / "model").predict(np.eye(2)).tolist() == ["0", "1"]
    with pytest.raises(fl.FedloomError, match="whether its outputs are logits"):
        Predictor(tmp_path / "model").probabilities(np.eye(2))

    clients = fl.from_clients({"a": rows, "b": rows | {"y": 1 - rows["y"]}})
    personal = telling.changed(algorithm=fl.algorithms.fedper(sgd, personal="own"), train=clients)
    # The two clients disagree on every row, so only their own layers can be right for both.
    assert personal.run(tmp_path / "personal").confusion_matrix == [[4, 0], [0, 4]]
    with pytest.raises(fl.FedloomError, match="layers of its own"):
        personal.export(tmp_path / "personal", tmp_path / "model")


@pytest.mark.slow
def test_a_torch_model_is_exported_as_weights(tmp_path):
    torch = pytest.importorskip("torch")
    x = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
    model = fl.Model(lambda: torch.nn.Linear(1, 1), torch.nn.BCEWithLogitsLoss(), ["accuracy"])
    rows = fl.from_clients({"a": (x, (x > 0).astype(np.float32))}, classes=["low", "high"])
    experiment = Experiment(rows, model, fl.algorithms.fedavg(fl.optim.SGD(2.0)), 10)
    experiment.run(tmp_path / "run")
    experiment.export(tmp_path / "run", tmp_path / "model")
    assert Predictor(tmp_path / "model", net=torch.nn.Linear(1, 1)).predict(x[[0, -1]]).tolist() == [
        "low",
        "high",
    ]
