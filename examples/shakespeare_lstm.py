"""A character LSTM that predicts the next letter, with one client for each role in Shakespeare's plays.

python examples/shakespeare_lstm.py                               # on speeches that it makes up
python examples/shakespeare_lstm.py --data shakespeare_train.h5   # TFF's file, or any source of text
"""

import argparse
import sys

import fedloom as fl  # isort: skip  (before Keras, so that Keras starts on JAX)

import keras
import numpy as np

LONGEST = 64
SYMBOLS = 129  # 0 is padding, and the rest are ASCII.


def made_up_roles():
    rng = np.random.default_rng(0)
    words = np.array(["thou", "art", "my", "good", "lord", "speak", "sweet", "night", "what", "news"])
    speeches = ([" ".join(rng.choice(words, rng.integers(2, 12))) for _ in range(32)] for _ in range(20))
    return fl.from_clients({f"role {n}": {"snippets": lines} for n, lines in enumerate(speeches)})


def next_letters(role):
    """Rows of uneven length, with a label for each position. fedloom pads them."""
    (speeches,) = role.values()
    pieces = []
    for speech in speeches:
        text = speech.encode() if isinstance(speech, str) else speech
        ids = np.minimum(np.frombuffer(text, np.uint8), SYMBOLS - 2).astype(np.int32) + 1
        pieces += [ids[start : start + LONGEST + 1] for start in range(0, len(ids) - 1, LONGEST)]
    return {
        "x": np.fromiter((piece[:-1] for piece in pieces), object),
        "y": np.fromiter((piece[1:] for piece in pieces), object),
    }


def network():
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(SYMBOLS, 16),  # Read one way, padding at the end needs no mask.
            keras.layers.LSTM(64, return_sequences=True),
            keras.layers.Dense(SYMBOLS),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="anything that fl.load opens, with one column of text")
    parser.add_argument("--split", help="which split of it, if it has several")
    parser.add_argument("--rounds", type=int, default=20, help="default: %(default)s")
    arguments = parser.parse_args()

    roles = fl.load(arguments.data, arguments.split) if arguments.data else made_up_roles()
    train, test = roles.map(next_letters).split_clients([0.9, 0.1])
    model = fl.Model(network, keras.losses.SparseCategoricalCrossentropy(from_logits=True), ["accuracy"])
    algorithm = fl.algorithms.fedavg(fl.optim.Adam(0.02))
    sim = fl.Simulation(model, train, algorithm, clients_per_round=min(5, len(train)), batch_size=8)
    run = sim.run(arguments.rounds)
    print(f"Next-letter accuracy on roles it never met: {sim.evaluate(run.state, test)['accuracy']:.3f}")


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
