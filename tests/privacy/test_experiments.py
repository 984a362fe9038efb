"""Privacy and the clock from a file, to the report."""

import csv
import json
import math

import dp_accounting as dp
import numpy as np
import pytest

import fedloom as fl
from fedloom.errors import SettingError
from fedloom.experiments import load_experiment, load_study, write_report

pytestmark = pytest.mark.slow

FILE = """
rounds = 6
[data]
type = "from_table"
source = "people.csv"
label = "sick"
client = "site"
[model]
type = "Linear"
[algorithm]
type = "fedavg"
client_optimizer = { type = "SGD", learning_rate = 0.5 }
weighting = "uniform"
[training]
batch_size = 100
"""
ROWS = 'privacy = { type = "DPSGD", clip_norm = 1.0, %s }\n'


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    people = zip(rng.normal(5e4, 9e3, 1500).round(), rng.uniform(20, 80, 1500).round(1), strict=True)
    lines = [f"site{i % 3},{pay if i % 7 else ''},{age},{age > 50}" for i, (pay, age) in enumerate(people)]
    (tmp_path / "people.csv").write_text("\n".join(["site,pay,age,sick", *lines]))

    def written(more):
        (tmp_path / "file.toml").write_text(FILE + more)
        return tmp_path / "file.toml"

    return written


def page_of(folder):
    write_report(folder)
    return " ".join((folder / "report" / "report.html").read_text().split())


@pytest.mark.parametrize("noise", ["epsilon = 3.0, rounds = 6", "noise_multiplier = 2.0"])
def test_a_row_s_epsilon_includes_the_scaling_and_nothing_exact_is_kept(file, tmp_path, noise):
    experiment = load_experiment(file(ROWS % noise))
    outcome = experiment.run(out := tmp_path / "run")
    assert outcome.test["accuracy"] > 0.8
    released = json.loads((out / "scaling.json").read_bytes())["columns"]["x"]
    assert released["scaling"]["mean"] == pytest.approx([5e4, 50], rel=0.3)
    z, rows = outcome.training().history()[-1]["row_noise_multiplier"], max(outcome.clients()["sizes"])
    accountant = dp.rdp.RdpAccountant().compose(dp.GaussianDpEvent(released["noise_multiplier"]))
    accountant.compose(dp.PoissonSampledDpEvent(100 / rows, dp.GaussianDpEvent(z)), 6 * math.ceil(rows / 100))
    with (out / "clients.csv").open(encoding="utf-8-sig") as table:
        spent = {int(row["training_rows"]): float(row["row_epsilon"]) for row in csv.DictReader(table)}
    assert spent[rows] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.02)
    assert outcome.costs["row_epsilon"] == pytest.approx(max(spent.values()))
    assert outcome.samples() == {}

    page = page_of(out)
    assert f"Each row is protected at epsilon {outcome.costs['row_epsilon']:.4g} and delta 1e-05" in page
    assert "site0" not in page
    experiment.export(out, tmp_path / "model")
    assert (
        json.loads((tmp_path / "model/model.json").read_bytes())["scaling"]["mean"]
        == released["scaling"]["mean"]
    )
    assert load_experiment(tmp_path / "file.toml").run(out).costs == outcome.costs


def test_dp_ftrl_is_charged_for_its_scaling_too(file, tmp_path):
    change = 'algorithm.aggregator = { type = "DPFTRL", clip_norm = 1.0, noise_multiplier = 9.0 }'
    with pytest.warns(UserWarning, match="noise hides"):
        outcome = load_experiment(file(""), [change]).run(tmp_path / "run")
    assert "Each client, with all its rows, is protected at epsilon" in page_of(outcome.folder)
    alone = fl.aggregate.DPFTRL(1.0, 9.0).sensitivity(6, fl.aggregate.Cohort(3, 3, 3, None, separation=1))
    assert outcome.costs["epsilon"] > dp.rdp.RdpAccountant().compose(
        dp.GaussianDpEvent(9 / alone)
    ).get_epsilon(1e-5)
    with pytest.raises(SettingError, match="No one noised scaling"):
        load_experiment(file(ROWS % "noise_multiplier = 1.0"), [change]).run(tmp_path / "both")


def test_a_study_of_fedbuff_has_curves_and_a_target_in_time(file, tmp_path):
    (tmp_path / "sites.csv").write_text("client,speed\nsite0,400\nsite1,300\nsite2,4\n")
    more = """clock = { type = "Clock", table = "sites.csv" }
    [study]
    seeds = 2
    target = 0.9
    [study.arms.waiting]
    [study.arms.buffered]
    algorithm = { type = "fedbuff", buffer = 2, client_optimizer = { type = "SGD", learning_rate = 0.5 } }
    """
    result = load_study(file(more)).run(tmp_path / "study")
    waiting, buffered = result.gains
    assert waiting.time_to_target == pytest.approx(100 * waiting.rounds_to_target, rel=0.1)
    assert buffered.time_to_target == pytest.approx(4 / 3 * buffered.rounds_to_target, rel=0.2)
    assert "cohorts" in buffered.differs
    page = page_of(tmp_path / "study")
    assert "accuracy by simulated time" in page
    assert "Seconds to it" in page


def test_no_threshold_is_chosen_on_protected_rows(file, tmp_path):
    experiment = load_experiment(file(ROWS % "noise_multiplier = 2.0")).changed(
        validation=0.2, threshold="f1"
    )
    with pytest.raises(SettingError, match="exact statistic"):
        experiment.run(tmp_path / "run")
