"""Build a model's network, and give it the engine of its framework."""

import sys
from collections.abc import Sequence
from typing import Any

from fedloom import seeds
from fedloom.backend import is_keras, is_torch
from fedloom.engines.device import Device
from fedloom.engines.engine import Engine, RowSpec
from fedloom.engines.global_seeds import seeded_globals
from fedloom.engines.model import Model
from fedloom.errors import ModelError, name_of, user_code

_FRAMEWORKS = ("keras", "torch")


def engine_for(model: Model, seed: int, inputs: Sequence[RowSpec] | None, device: Device | None) -> Engine:
    """`inputs` describes real rows, for a network that makes its weights when it first sees some."""
    net, lazy_seed = model.net, seeds.integer(seed, "lazy weights")
    if not (is_keras(net) or is_torch(net)):
        net = _built(net, seeds.integer(seed, "weights"))
    if is_keras(net):
        return _keras_engine(model, net, inputs, lazy_seed, device)
    if is_torch(net):
        from fedloom.engines.torch.engine import TorchEngine

        return TorchEngine(model, net, inputs, lazy_seed, device)
    raise ModelError(
        f"The model function {name_of(model.net)} must return a Keras 3 model or a torch.nn.Module, not {net!r}."
    )


def _built(build: Any, seed: int) -> Any:
    """Twice, if it is the first to import a framework: that one was not seeded, and its import draws numbers too."""
    while True:
        loaded = sys.modules.keys() & _FRAMEWORKS
        with seeded_globals(seed), user_code(f"The model function {name_of(build)}"):
            net = build()
        if sys.modules.keys() & _FRAMEWORKS == loaded:
            return net


def _keras_engine(
    model: Model, net: Any, inputs: Sequence[RowSpec] | None, seed: int, device: Device | None
) -> Engine:
    from fedloom.engines.keras.net import KerasNet

    backend = sys.modules["keras"].backend.backend()
    if backend == "jax":
        from fedloom.engines.jax.engine import JaxEngine

        return JaxEngine(KerasNet(model, net, inputs, seed), device)
    if backend == "tensorflow":
        from fedloom.engines.tensorflow.engine import TensorFlowEngine
        from fedloom.engines.tensorflow.net import TensorFlowNet

        return TensorFlowEngine(TensorFlowNet(model, net, inputs, seed), device)
    if backend == "torch":
        from fedloom.engines.torch.keras_engine import KerasTorchEngine, KerasTorchNet

        return KerasTorchEngine(KerasTorchNet(model, net, inputs, seed), device)
    raise ModelError(
        f'Keras is running on its "{backend}" back end, which cannot train. Set the environment variable '
        "KERAS_BACKEND to jax, tensorflow or torch."
    )
