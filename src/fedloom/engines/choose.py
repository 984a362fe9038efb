"""Build a model's network, and give it the engine of its framework."""

import sys
from collections.abc import Sequence

from fedloom import seeds
from fedloom.engines.engine import Engine, RowSpec
from fedloom.engines.global_seeds import seeded_globals
from fedloom.engines.model import Model
from fedloom.errors import ModelError, name_of, user_code


def engine_for(model: Model, seed: int, inputs: Sequence[RowSpec] | None) -> Engine:
    """`inputs` describes real rows, for a network that makes its weights when it first sees some."""
    net = model.net
    if not _is_keras(net):
        with seeded_globals(seeds.integer(seed, "weights")), user_code(f"The model function {name_of(net)}"):
            net = net()
    if not _is_keras(net):
        raise ModelError(f"The model function {name_of(model.net)} must return a Keras 3 model, not {net!r}.")

    backend = sys.modules["keras"].backend.backend()
    if backend != "jax":
        raise ModelError(
            f'Keras is running on its "{backend}" back end, and fedloom trains on "jax". Import fedloom '
            "before keras and tensorflow, or set the environment variable KERAS_BACKEND=jax."
        )
    from fedloom.engines.jax.engine import JaxEngine
    from fedloom.engines.keras.net import KerasNet

    return JaxEngine(KerasNet(model, net, inputs, seeds.integer(seed, "lazy weights")))


def _is_keras(net: object) -> bool:
    return "keras" in sys.modules and isinstance(net, sys.modules["keras"].Layer)
