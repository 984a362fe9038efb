from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fedloom.cli import app

FILE = """
rounds = 3

[data]
type = "from_table"
source = "patients.csv"
label = "sick"

[partition]
type = "IID"
num_clients = 4

[model]
type = "Linear"

[algorithm]
type = "fedavg"
client_optimizer = { type = "SGD", learning_rate = 0.3 }

[training]
batch_size = 10
"""


@pytest.fixture
def patients():
    """200 rows. The sick are those over 50, and a weight is missing in every tenth row."""
    draws = np.random.default_rng(0)
    age = np.concatenate([draws.uniform(20, 45, 100), draws.uniform(55, 80, 100)]).round(3)
    return [
        (
            years,
            "" if i % 10 == 0 else round(draws.normal(70_000, 9_000)),
            "ny"[i % 2],
            "=ill" if i >= 100 else "well",
        )
        for i, years in enumerate(age)
    ]


@pytest.fixture
def file(tmp_path, patients):
    """An experiment file beside its table, in a folder that is not the working one."""
    lines = ["age,grams,smoker,sick", *(",".join(map(str, row)) for row in patients)]
    (tmp_path / "patients.csv").write_text("\n".join(lines))
    (tmp_path / "trial.toml").write_text(FILE)
    return tmp_path / "trial.toml"


@pytest.fixture
def command():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def contents():
    """Every file in a folder, with its bytes."""
    return lambda folder: {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
