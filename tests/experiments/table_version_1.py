"""The table, store, experiment, exported model and predictions in tests/fixtures/table_v1.

Release 0.1.0 wrote them, by running this file. Every release must read them. Never make them again.
"""

import json
from pathlib import Path

import fedloom as fl
from fedloom.experiments import AutoModel, Experiment, Linear, Predictor

FIXTURE = Path(__file__).parents[1] / "fixtures" / "table_v1"
NEW_ROWS = "smoker,age\nyes,29\nno,\n,70\n"


def table():
    """Both features have gaps."""
    rows = (
        f"{'ab'[n % 2]},{20 + n * n % 53 if n % 7 else ''},{('yes', 'no', 'no', 'yes', '')[n % 5]},"
        f"{'ill' if n * n % 53 > 25 else 'well'}\n"
        for n in range(40)
    )
    return "site,age,smoker,state\n" + "".join(rows)


def clients(folder):
    return fl.from_table(folder / "patients.csv", label="state", client="site")


def experiment(folder, rounds):
    fedavg = fl.algorithms.fedavg(fl.optim.SGD(0.5))
    return Experiment(clients(folder), AutoModel(Linear()), fedavg, rounds)


if __name__ == "__main__":
    FIXTURE.mkdir()
    (FIXTURE / "patients.csv").write_bytes(table().encode())
    (FIXTURE / "new.csv").write_bytes(NEW_ROWS.encode())
    clients(FIXTURE).save(FIXTURE / "store")
    experiment(FIXTURE, 2).run(FIXTURE / "experiment")
    experiment(FIXTURE, 2).export(FIXTURE / "experiment", FIXTURE / "model")
    probabilities = Predictor(FIXTURE / "model").probabilities(FIXTURE / "new.csv")
    (FIXTURE / "probabilities.json").write_bytes(json.dumps(probabilities.tolist()).encode() + b"\n")
    for path in FIXTURE.rglob(".*.lock"):
        path.unlink()
