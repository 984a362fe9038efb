"""Folders of the first release keep working, and those of a newer one are left alone."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss

import fedloom as fl
from fedloom.experiments import Pool, Predictor, read_study, write_report
from tests.experiments import version_1

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*goes on with")]


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(version_1.FIXTURE, tmp_path / "kept")


def test_a_study_is_read_reported_and_given_another_seed(kept, contents):
    before = read_study(kept / "study")
    base, longer = (before.outcomes["all", arm][0] for arm in ("none", "longer"))
    assert (base.costs["steps"], longer.costs["steps"], base.clients()["sizes"]) == (4, 8, [8, 8])
    assert before.gains[1].gain == longer.test["loss"] - base.test["loss"] < 0
    assert "differs in its local steps" in write_report(kept / "study").read_text("utf-8")

    finished = contents(base.folder / "training" / "checkpoints")
    after = version_1.study(seeds=2).run(kept / "study")
    assert (after.gains[1].pairs, contents(base.folder / "training" / "checkpoints")) == (2, finished)
    # The weights start at zero and a client is one batch, so every seed gives the same result.
    assert after.outcomes["all", "none"][1].test["loss"] == pytest.approx(base.test["loss"], abs=1e-5)


def test_an_exported_model_predicts(kept):
    model, test = Predictor(kept / "model"), version_1.rows(8, 33)
    expected = read_study(kept / "study").gains[0].mean
    assert log_loss(test["y"], model.probabilities(test)) == pytest.approx(expected, abs=1e-5)
    assert model.predict(np.array([[1.0, -1], [-1, 1]])).tolist() == ["left", "right"]
    with pytest.raises(fl.FedloomError, match=r"infinite at \[1, 0\]"):
        model.predict(np.array([[1.0, -1], [np.inf, np.inf]]))


@pytest.mark.parametrize(
    "name", ["study/study.json", "study/runs/*none*/seed-0/result.json", "model/model.json"]
)
@pytest.mark.parametrize(
    ("change", "words"), [({"version": 3}, "version 3 .* Upgrade"), ({"format": "layers"}, "not fedloom's")]
)
def test_a_newer_or_foreign_file_is_never_written_over(kept, contents, name, change, words):
    study, (path,) = version_1.study(seeds=1), kept.glob(name)
    folder = read_study(kept / "study").outcomes["all", "none"][0].folder
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    before = contents(path.parent)
    with pytest.raises(fl.FedloomError, match=words):
        study.run(kept / "study")
        study.experiments["all"]["none"].export(folder, kept / "model")
    assert {name: data for name, data in contents(path.parent).items() if name in before} == before


def test_damaged_summaries_are_made_again_from_the_checkpoints(kept):
    gains = read_study(kept / "study").gains
    for path in kept / "study" / "study.json", *kept.glob("study/runs/*/*/result.json"):
        path.write_text("{")
    with pytest.raises(fl.FedloomError, match="damaged"):
        read_study(kept / "study")
    assert version_1.study(seeds=1).run(kept / "study").gains == gains


def test_a_new_seed_gets_a_dense_gan_as_the_earlier_seeds_have(tmp_path):
    gan = version_1.FIXTURE.parents[1] / "generative" / "fixtures" / "image-v1.safetensors"
    shutil.copy(gan, tmp_path / "seed-0-96a99e0629e90a7a.safetensors")
    images = {"x": np.random.default_rng(0).random((8, 8, 8), np.float32), "y": np.arange(8) % 2}
    weights = Pool(images, 1, tmp_path).gan(steps=1).weights
    assert max(weight.ndim for weight in weights.values()) == 2  # A convolution's kernel has four axes.
