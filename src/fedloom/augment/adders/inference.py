"""Calling a user's network in batches, without changing it or anyone's random state."""

import inspect
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import DataError, name_of, user_code
from fedloom.global_generators import SEEDING, seeded_torch

# Batches are padded to one of these sizes, so a network is compiled three times at most.
BATCH_SIZES = (16, 64, 256)

Forward: TypeAlias = Callable[[list[Array], np.random.Generator], Any]
Invoke: TypeAlias = Callable[..., Any]


def is_keras(network: object) -> bool:
    return "keras" in sys.modules and isinstance(network, sys.modules["keras"].Layer)


def is_torch(network: object) -> bool:
    # On its torch back end, a Keras model is a torch module too.
    loaded = "torch" in sys.modules
    return loaded and isinstance(network, sys.modules["torch"].nn.Module) and not is_keras(network)


def required_parameters(network: Any) -> list[str]:
    """The names of the arguments that a call must be given, and `rng` if it takes that."""
    function = network.call if is_keras(network) else network.forward if is_torch(network) else network
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        p.name
        for p in parameters
        if p.name == "rng"
        or (p.default is p.empty and p.name != "training" and p.kind <= p.POSITIONAL_OR_KEYWORD)
    ]


def as_rows(output: Any, count: int, what: str) -> Array:
    """What a network returned, from any framework, as a NumPy array of `count` rows."""
    if isinstance(output, tuple | list) and len(output) == 1 and count != 1:
        output = output[0]
    if hasattr(output, "detach"):
        output = output.detach().cpu()
        output = output.float() if output.is_floating_point() and output.element_size() < 4 else output
    several = isinstance(output, tuple | dict) or (isinstance(output, list) and len(output) != count)
    rows = np.empty(0, object) if several else np.asarray(output)
    if rows.dtype.name in ("bfloat16", "float16"):
        rows = rows.astype(np.float32)
    if rows.dtype.kind not in "biuf":
        raise DataError(f"{what} must return one array of numbers, not this {type(output).__name__}.")
    if rows.shape[:1] != (count,):
        raise DataError(f"{what} was asked for {count} rows, but returned shape {rows.shape}.")
    if not np.isfinite(rows).all():
        raise DataError(f"{what} returned values that are not finite. Check its weights, and the labels.")
    return rows


class Network:
    """A Keras model, a torch module or a function, called on NumPy arrays in inference mode."""

    def __init__(self, network: Any, role: str) -> None:
        self._network, self._role = network, role

    def __reduce__(self) -> tuple[Any, ...]:
        # A compiled function stays behind, and is made again on the first call.
        return Network, (self._network, self._role)

    @cached_property
    def _forward(self) -> Forward:
        if is_keras(self._network):
            return _keras_forward(self._network)
        if is_torch(self._network):
            return partial(_call_torch, self._network)
        return lambda inputs, rng: self._network(*inputs)

    def __call__(self, inputs: list[Array], rng: np.random.Generator) -> Array:
        total, parts, what = len(inputs[0]), [], f"The {self._role} {name_of(self._network)}"
        for start in range(0, total, BATCH_SIZES[-1]):
            rows = np.arange(start, min(start + BATCH_SIZES[-1], total))
            padded = np.resize(rows, next(size for size in BATCH_SIZES if size >= len(rows)))
            with user_code(what):
                output = self._forward([values[padded] for values in inputs], rng)
            parts.append(as_rows(output, len(padded), what)[: len(rows)].copy())
        return np.concatenate(parts)


def _keras_forward(model: Any) -> Forward:
    import keras

    def is_seed(variable: Any) -> bool:
        return bool(variable.name.startswith("seed_generator_state"))

    def call(values: list[Any], inputs: list[Any]) -> Any:
        # What the model writes inside the scope is thrown away with it.
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            if len(required_parameters(model)) == len(inputs):
                return model(*inputs, training=False)
            if getattr(model, "inputs", None):
                inputs = keras.tree.pack_sequence_as(model.input, inputs)
            return model(inputs, training=False)

    compiled = _compile(call, keras.backend.backend())

    def forward(inputs: list[Array], rng: np.random.Generator) -> Any:
        # A layer that draws even at inference follows the run's seed, not its own.
        values = [
            rng.integers(2**31, size=v.shape).astype(v.dtype) if is_seed(v) else v.value
            for v in model.variables
        ]
        return compiled(values, inputs)

    return forward


def _compile(function: Invoke, backend: str) -> Invoke:
    if backend == "jax":
        import jax

        return jax.jit(function)
    if backend == "tensorflow":
        import tensorflow as tf

        compiled: Invoke = tf.function(function, autograph=False)
        return compiled
    if backend == "torch":
        import torch

        # torch.compile needs a C++ compiler, and takes longer than a whole run's calls.
        eager: Invoke = torch.no_grad()(function)
        return eager
    return function


def _call_torch(module: Any, inputs: list[Array], rng: np.random.Generator) -> Any:
    import torch

    weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    tensors = [torch.as_tensor(values, device=weight.device) for values in inputs]
    tensors = [tensor if tensor.dtype == torch.int64 else tensor.to(weight.dtype) for tensor in tensors]
    flags = [(part, part.training) for part in module.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    gpus = [weight.device.index] if weight.is_cuda else []
    with SEEDING, torch.no_grad(), seeded_torch(int(rng.integers(2**31)), gpus):
        try:
            return module.eval()(*tensors)
        finally:
            for part, training in flags:
                part.training = training
            for buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)
