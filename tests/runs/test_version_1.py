import json
import shutil

import numpy as np
import pytest

from fedloom.simulation.folder import RunFolder
from tests.runs import version_1
from tests.runs.small import Seen


@pytest.mark.filterwarnings("error::fedloom.FedloomWarning", "ignore:.*goes on with")
def test_a_version_1_folder_resumes(tmp_path):
    folder, seen = shutil.copytree(version_1.FIXTURE / "run", tmp_path / "run"), Seen()
    before = RunFolder(folder).history()
    resumed, whole = version_1.run(7, out=folder, callbacks=[seen]), version_1.run(7)
    assert seen == [5, 6, 7]
    assert resumed.history[:3] == before[:3]
    assert "validation_loss" in before[3] and "validation_loss" not in resumed.history[3]
    # Another machine made the fixture, so the two agree only to rounding.
    for name, weight in whole.state.weights.items():
        np.testing.assert_allclose(resumed.state.weights[name], weight, atol=1e-5)
    assert resumed.best.round == whole.best.round


def test_built_in_settings_are_described_as_in_version_1():
    assert version_1.built_ins() == json.loads((version_1.FIXTURE / "built_ins.json").read_bytes())
