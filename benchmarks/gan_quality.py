"""How good the conditional GAN's rows are, judged by scikit-learn classifiers on rows that it never saw.

python benchmarks/gan_quality.py [--creditcard creditcard.csv] [--seeds 3]
"""

import argparse
import time

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import balanced_accuracy_score

import fedloom as fl
from fedloom.data.examples import take


def classifier(x, y):
    forest = ExtraTreesClassifier(100, class_weight="balanced", random_state=0)
    return forest.fit(x.reshape(len(x), -1), y)


def score(forest, x, y):
    return balanced_accuracy_score(y, forest.predict(x.reshape(len(x), -1)))


def spread(x, y):
    """The mean deviation within a class, for each feature."""
    return np.mean([x[y == label].std(axis=0).ravel() for label in np.unique(y)], axis=0)


def report(name, examples, pool_rows, seeds):
    """The pool trains the GAN; half of the rest trains the judge, and the other half is the test."""
    order = np.random.default_rng(0).permutation(len(examples["y"]))
    pool, other, test = (
        take(examples, rows) for rows in (order[:pool_rows], *np.array_split(order[pool_rows:], 2))
    )
    judge = classifier(other["x"], other["y"])
    print(
        f"{name}, real rows: recognised {score(judge, test['x'], test['y']):.1%}, "
        f"trained on the pool {score(classifier(pool['x'], pool['y']), test['x'], test['y']):.1%}"
    )
    real = spread(pool["x"], pool["y"])
    for seed in range(seeds):
        start = time.perf_counter()
        gan = fl.generative.ConditionalGAN.train(pool, seed=seed)
        seconds = time.perf_counter() - start
        y = np.resize(gan.labels, 2000)
        x = gan.sample(y)
        print(
            f"{name}, seed {seed}: recognised {score(judge, x, y):.1%}, "
            f"trained on samples {score(classifier(x, y), test['x'], test['y']):.1%}, "
            f"spread {np.median(spread(x, y)[real > 0] / real[real > 0]):.2f} of real, {seconds:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--creditcard", help="the ULB credit-card table, as CSV")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("Figures are balanced accuracy.")
    report("Fashion-MNIST", fl.datasets.fashion_mnist_sample()[0], 1000, options.seeds)
    if options.creditcard:
        table = np.loadtxt(options.creditcard, delimiter=",", skiprows=1, quotechar='"')
        report("credit cards", {"x": table[:, 1:-1], "y": table[:, -1].astype(int)}, 1500, options.seeds)


if __name__ == "__main__":
    main()
