"""DP-SGD over the four hospitals of UCI Heart Disease, against each one training alone with no noise.

python benchmarks/dp_hospitals.py FOLDER [--seeds N]
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats
from torch import nn

import fedloom as fl

COLUMNS = ["age", "sex", "pain", "pressure", "cholesterol", "sugar", "ecg", "pulse", "angina", "depression"]
# Round figures from clinical practice, and not from the rows, so they cost no privacy.
USUAL, SPREAD = np.array(
    [[55, 0.5, 3, 130, 220, 0, 0.5, 140, 0.5, 1], [10, 0.5, 1, 20, 100, 0.5, 1, 25, 0.5, 1]]
)
ROUNDS, BATCH, RATES, EPSILONS = 10, 32, (0.03, 0.1, 0.3, 1.0), (1, 3, 10)
MODEL = fl.Model(lambda: nn.Linear(len(COLUMNS), 2), "cross_entropy", ["accuracy"])


def read(folder):
    files = {path.name.split(".")[1]: path for path in sorted(Path(folder).glob("processed.*.data"))}
    header = [*COLUMNS, "slope", "vessels", "thal", "grade"]
    table = fl.from_table(files, "grade", features=COLUMNS, header=header, positive=[1, 2, 3, 4], fill=np.nan)
    return table.map(lambda rows: rows | {"x": np.nan_to_num((rows["x"] - USUAL) / SPREAD)}).cache()


def tuned(clients, privacy, validation, seed):
    """What scores a model on some rows, for the rate with the least validation loss."""
    found = []
    for rate in RATES:
        algorithm = fl.algorithms.fedavg(fl.optim.SGD(rate))
        sim = fl.Simulation(
            MODEL, clients, algorithm, batch_size=BATCH, privacy=privacy, seed=seed, workers=1
        )
        found.append((sim, sim.run(ROUNDS, progress=False).state))
    sim, state = min(found, key=lambda pair: pair[0].evaluate(pair[1], validation)["loss"])
    return lambda rows: 100 * sim.evaluate(state, rows)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    hospitals, results = read(given.folder), {}
    arms = {"no privacy": None}
    arms |= {
        f"epsilon {each}": fl.privacy.DPSGD(1.0, epsilon=each, rounds=ROUNDS, noise_seed=0)
        for each in EPSILONS
    }
    for seed in range(given.seeds):
        rest, test = hospitals.split_examples(0.25, seed, stratify=True)
        train, validation = rest.split_examples(0.2, seed, stratify=True)
        alone = [tuned(train.select([name]), None, validation[name], seed)(test[name]) for name in test]
        results.setdefault("alone", []).append(alone)
        for arm, privacy in arms.items():
            results.setdefault(arm, []).append(
                list(map(tuned(train, privacy, validation, seed), test.values()))
            )

    sizes = list(test.sizes().values())
    results = {arm: np.column_stack([own, np.average(own, 1, sizes)]) for arm, own in results.items()}
    print(" | ".join(["", *test, "all"]), dict(train.sizes()))
    print(" | ".join(["alone", *(f"{mean:.1f}%" for mean in results["alone"].mean(0))]))
    for arm in arms:
        gains = results[arm] - results["alone"]
        reaches = stats.t.ppf(0.975, given.seeds - 1) * stats.sem(gains)
        print(
            " | ".join([arm, *(f"{a:+.1f} ± {b:.1f}" for a, b in zip(gains.mean(0), reaches, strict=True))])
        )


if __name__ == "__main__":
    main()
