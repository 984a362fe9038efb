import re

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

import fedloom as fl
from fedloom.cli import demo_study
from fedloom.cli.demo import demo


def test_clients_pool_and_test_set_share_no_image():
    study = demo_study.Study()
    parts = [
        {row.tobytes() for row in rows["x"]} for rows in (study.clients.pooled(), study.pool, study.test)
    ]
    assert [len(part) for part in parts] == [7000, 1000, 2000]
    assert len(set.union(*parts)) == 10_000
    assert len(study.clients) == 100
    largest_class = [np.bincount(rows["y"]).max() / len(rows["y"]) for rows in study.clients.values()]
    assert np.median(largest_class) > 0.5


@pytest.mark.slow
def test_plain_fedavg_comes_first_and_reaches_75_percent():
    first = next(demo_study.Study().results())
    assert first.name == "No augmentation"
    assert first.accuracy >= 0.75


@pytest.mark.slow
def test_the_command_reports_four_runs_of_equal_steps_and_saves_a_chart(monkeypatch, tmp_path):
    monkeypatch.setattr(demo_study, "ROUNDS", 5)
    monkeypatch.setattr(demo_study, "GAN_STEPS", 10)
    app = typer.Typer()
    app.command()(demo)
    result = CliRunner().invoke(app, ["--out", str(tmp_path / "new" / "folder")], catch_exceptions=False)

    runs = re.findall(r"([\d.]+)% held-out accuracy after (\d+) steps", result.output)
    accuracies, steps = zip(*runs, strict=True)
    assert (len(set(accuracies)), len(set(steps))) == (4, 1)
    assert "one seed" in result.output
    with Image.open(tmp_path / "new" / "folder" / "augmentation.png") as chart:
        assert chart.width > chart.height > 500


def test_an_unusable_folder_is_named_before_training(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(fl.FedloomError, match=r"--out.*taken"):
        demo(tmp_path / "taken")
