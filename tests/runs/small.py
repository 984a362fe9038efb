"""A small simulation with every kind of state, and ways to compare runs and folders."""

import keras
import numpy as np

import fedloom as fl

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(axis=1).astype(np.int32)}


def clients(count=6):
    return fl.from_clients({f"c{i}": rows(8, seed=i) for i in range(count)})


def network():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])


def blank_network():
    """The same on every machine, and quick to build."""
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, kernel_initializer="zeros")])


def simulation(net=network, federation=None, algorithm=None, model=None, **settings):
    return fl.Simulation(
        fl.Model(net, **{"loss": LOGITS, "metrics": ["accuracy"]} | (model or {})),
        federation or clients(),
        algorithm or fl.algorithms.fedavg(fl.optim.SGD(0.1), fl.optim.Adam(0.05)),
        **{"clients_per_round": 2, "batch_size": 4, "workers": 1} | settings,
    )


def bits(value):
    """All of a state or a nest, in a form that is equal only where every bit and type is."""
    if isinstance(value, fl.State):
        return list(value.weights), bits(vars(value) | {"memory": dict(value.memory)})
    if isinstance(value, dict):
        return {key: bits(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return repr(value)


def outcome(run):
    return bits(run.state), run.history, bits(run.best)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def saved_rounds(folder):
    return sorted(int(path.stem.removeprefix("round-")) for path in folder.glob("checkpoints/*.json"))


def at_round(round, error):
    """A callback that raises `error` after this round."""

    def callback(state, metrics):
        if state.round == round:
            raise error

    return callback


class Seen(list):
    """A callback that lists the rounds that were trained."""

    def __call__(self, state, metrics):
        self.append(metrics["round"])
