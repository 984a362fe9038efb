"""The workloads, for fedloom and its peers alike. It imports only NumPy, so every environment can load it."""

import json
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

LEARNING_RATE = 0.02
CLIP_NORM, NOISE_MULTIPLIER = 0.02, 0.5
"""For DP-FedAvg. At first, every client of `mlp` is clipped."""
TIMED_ROUNDS = 7
SAMPLE = Path(__file__).parents[1] / "src/fedloom/datasets/fashion_mnist_sample.npz"


@dataclass(frozen=True)
class Workload:
    """FedAvg with client SGD and cross-entropy on logits. Every client trains in every round."""

    sizes: tuple[int, ...]
    row_shape: tuple[int, ...]
    units: tuple[int, ...]
    """The dense layers; the last gives the logits."""
    filters: tuple[int, ...] = ()
    """Before them, a 5x5 convolution with "same" padding and a 2x2 max-pooling for each."""
    dropout: float = 0.0
    epochs: int = 1
    batch_size: int = 20

    peers = ("tff", "flower", "pfl", "fedjax")

    def clients(self):
        """One `(x, y)` a client."""
        x, y = self.rows(np.random.default_rng(0), sum(self.sizes))
        ends = np.cumsum(self.sizes)[:-1]
        return list(zip(np.split(x, ends), np.split(y.astype(np.int32), ends), strict=True))

    def rows(self, rng, count):
        """Fashion-MNIST images in 0..1, or normal random features."""
        if np.prod(self.row_shape) == 28 * 28:
            with np.load(SAMPLE) as sample:
                x, y = (np.concatenate([sample[f"train_{c}"], sample[f"test_{c}"]]) for c in "xy")
            rows = rng.permutation(len(y))[:count]
            x, y = x[rows].reshape(count, *self.row_shape) / 255, y[rows]
        else:
            x = rng.normal(size=(count, *self.row_shape))
            y = x.reshape(count, -1)[:, : self.units[-1]].argmax(1) if self.filters else x[:, 0] > 0
        return x.astype(np.float32), y

    def keras_net(self, keras):
        """The network, for Keras 2 or 3."""
        layers = [keras.Input(self.row_shape)]
        for filters in self.filters:
            layers += [
                keras.layers.Conv2D(filters, 5, padding="same", activation="relu"),
                keras.layers.MaxPooling2D(),
            ]
        layers += [keras.layers.Flatten()] if self.filters else []
        for units in self.units[:-1]:
            layers += [keras.layers.Dense(units, activation="relu")]
            layers += [keras.layers.Dropout(self.dropout)] if self.dropout else []
        return keras.Sequential([*layers, keras.layers.Dense(self.units[-1])])

    def torch_net(self, nn):
        """The network, for rows from `torch_clients`."""
        layers, width = [], self.row_shape[-1]
        for filters in self.filters:
            layers += [nn.Conv2d(width, filters, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
            width = filters
        if self.filters:
            layers += [nn.Flatten()]
            width *= (self.row_shape[0] >> len(self.filters)) * (self.row_shape[1] >> len(self.filters))
        for units in self.units[:-1]:
            layers += [
                nn.Linear(width, units),
                nn.ReLU(),
                *([nn.Dropout(self.dropout)] if self.dropout else []),
            ]
            width = units
        return nn.Sequential(*layers, nn.Linear(width, self.units[-1]))

    def torch_clients(self):
        """As `clients`, with channels first and int64 labels."""
        return [(np.ascontiguousarray(np.moveaxis(x, -1, 1)), y.astype(np.int64)) for x, y in self.clients()]


class ResNet(Workload):
    """A 3x3 convolution, a basic block for each of `filters`, and average pooling; GroupNorm with two groups."""

    peers = ("pfl",)

    def keras_net(self, keras):
        def normed(x, filters, size, stride):
            x = keras.layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
            return keras.layers.GroupNormalization(2)(x)

        images = keras.Input(self.row_shape)
        x = keras.layers.ReLU()(normed(images, self.filters[0], 3, 1))
        for filters in self.filters:
            stride = filters // x.shape[-1]
            y = normed(keras.layers.ReLU()(normed(x, filters, 3, stride)), filters, 3, 1)
            x = keras.layers.ReLU()(y + (x if stride == 1 else normed(x, filters, 1, stride)))
        pooled = keras.layers.GlobalAveragePooling2D()(x)
        return keras.Model(images, keras.layers.Dense(self.units[-1])(pooled))

    def torch_net(self, nn):
        def normed(width, filters, size, stride):
            convolution = nn.Conv2d(width, filters, size, stride, size // 2, bias=False)
            return nn.Sequential(convolution, nn.GroupNorm(2, filters))

        class Block(nn.Module):
            def __init__(self, width, filters):
                super().__init__()
                stride = filters // width
                self.first, self.second = normed(width, filters, 3, stride), normed(filters, filters, 3, 1)
                self.shortcut = nn.Identity() if stride == 1 else normed(width, filters, 1, stride)

            def forward(self, x):
                return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

        stem = normed(self.row_shape[-1], self.filters[0], 3, 1), nn.ReLU()
        blocks = map(Block, (self.filters[0], *self.filters), self.filters)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.filters[-1], self.units[-1])
        return nn.Sequential(*stem, *blocks, *head)


class CharacterLSTM(Workload):
    """Predicts the character after a run of them. `units` are the embedding, each LSTM, and the alphabet."""

    peers = ("pfl",)

    def rows(self, rng, count):
        text = rng.integers(self.units[-1], size=(count, self.row_shape[0] + 1), dtype=np.int32)
        return text[:, :-1], text[:, -1]

    def keras_net(self, keras):
        embedding, *hidden, alphabet = self.units
        layers = [keras.Input(self.row_shape, dtype="int32"), keras.layers.Embedding(alphabet, embedding)]
        layers += [keras.layers.LSTM(units, return_sequences=True) for units in hidden[:-1]]
        return keras.Sequential([*layers, keras.layers.LSTM(hidden[-1]), keras.layers.Dense(alphabet)])

    def torch_net(self, nn):
        embedding, *hidden, alphabet = self.units

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embedding = nn.Embedding(alphabet, embedding)
                self.lstm = nn.LSTM(embedding, hidden[0], len(hidden), batch_first=True)
                self.head = nn.Linear(hidden[0], alphabet)

            def forward(self, x):
                return self.head(self.lstm(self.embedding(x.long()))[0][:, -1])

        return Net()


WORKLOADS = {
    "linear": Workload((100,) * 100, (784,), (10,), epochs=5),
    "mlp": Workload((100,) * 50, (784,), (200, 200, 10)),
    "uneven": Workload(tuple(np.geomspace(5, 500, 50).round().astype(int).tolist()), (784,), (200, 200, 10)),
    "cnn": Workload((100,) * 10, (28, 28, 1), (512, 10), filters=(32, 64)),
    "fraud": Workload((8192,) * 4, (29,), (256, 256, 256, 2), dropout=0.5, epochs=2, batch_size=2048),
    "resnet": ResNet((100,) * 10, (32, 32, 3), (10,), filters=(16, 32, 64)),
    "lstm": CharacterLSTM((40,) * 6, (80,), (8, 256, 256, 80)),
}


def report(marks, loss):
    """Print the result line from the clock before the first round and after each one."""
    rounds = np.diff(marks).tolist()
    assert len(rounds) == 1 + TIMED_ROUNDS, rounds
    result = {"ms": 1000 * statistics.median(rounds[1:]), "first_ms": 1000 * rounds[0], "loss": float(loss)}
    print("RESULT", json.dumps(result), flush=True)


def time_rounds(one_round):
    """Time a function that runs a round to its end, and returns the round's training loss."""
    marks = [time.perf_counter()]
    for _ in range(1 + TIMED_ROUNDS):
        loss = float(one_round())
        marks.append(time.perf_counter())
    report(marks, loss)


def in_turns(rounds, count):
    """For each function that runs a round: its milliseconds, their ratio to the first function's, and its last loss.

    They take turns, so that a slow spell of the machine hits them all. Two rounds of each are not counted.
    """
    seconds, losses = {name: [] for name in rounds}, {}
    for _ in range(2 + count):
        for name, one_round in rounds.items():
            start = time.perf_counter()
            losses[name] = one_round()
            seconds[name].append(time.perf_counter() - start)
    first = np.array(next(iter(seconds.values()))[2:])
    return {
        name: (1000 * np.median(x[2:]), np.median(x[2:] / first), losses[name]) for name, x in seconds.items()
    }
