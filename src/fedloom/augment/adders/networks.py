"""Calling a user's generator or labeler, without changing it or anyone's random state."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from fedloom.backend import is_keras, is_torch
from fedloom.data.examples import Array
from fedloom.errors import DataError, SettingError, name_of, user_code, whole_number
from fedloom.global_generators import SEEDING, seeded_torch

# Batches are padded to one of these sizes, so a network is compiled three times at most.
BATCH_SIZES = (16, 64, 256)
_MOST_NOISE = 1_000_000
_SEED_STATE = "seed_generator_state"

Conditioning: TypeAlias = Literal["ids", "one_hot", "joined", "none"]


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


def _as_rows(output: Any, count: int, what: str) -> Array:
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
    def _forward(self) -> Callable[..., Any]:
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
            parts.append(_as_rows(output, len(padded), what)[: len(rows)].copy())
        return np.concatenate(parts)


def _keras_forward(model: Any) -> Callable[..., Any]:
    import keras

    def call(values: list[Any], inputs: list[Any]) -> Any:
        # What the model writes inside the scope is thrown away with it.
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            if len(required_parameters(model)) == len(inputs):
                return model(*inputs, training=False)
            if getattr(model, "inputs", None):
                inputs = keras.tree.pack_sequence_as(model.input, inputs)
            return model(inputs, training=False)

    compiled, backend = call, keras.backend.backend()
    if backend == "jax":
        compiled = sys.modules[backend].jit(call)
    elif backend == "tensorflow":
        compiled = sys.modules[backend].function(call, autograph=False)
    elif backend == "torch":  # torch.compile needs a C++ compiler, and takes longer than a whole run's calls.
        compiled = sys.modules[backend].no_grad()(call)

    def forward(inputs: list[Array], rng: np.random.Generator) -> Any:
        # A layer that draws even at inference follows the run's seed, not its own.
        values = [
            rng.integers(2**31, size=v.shape).astype(v.dtype) if v.name.startswith(_SEED_STATE) else v.value
            for v in model.variables
        ]
        return compiled(values, inputs)

    return forward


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


class Sampler:
    """A function `(labels, rng) -> rows` that draws its own noise, such as a `generative.Generator`."""

    conditional = True

    def __init__(self, function: Any, num_classes: int | None) -> None:
        self._function = function
        self.classes: Sequence[int] | None = getattr(function, "labels", None)
        if self.classes is None and num_classes:
            self.classes = range(num_classes)

    def __call__(self, labels: Array, num_classes: int | None, rng: np.random.Generator) -> Array:
        what = f"The generator {name_of(self._function)}"
        with user_code(what):
            output = self._function(labels.copy(), rng=rng)
        return _as_rows(output, len(labels), what)


class NoiseNetwork:
    """A network from normal noise, and perhaps labels, to rows."""

    def __init__(
        self,
        network: Any,
        conditioning: Conditioning | None,
        noise_shape: int | Sequence[int] | None,
        num_classes: int | None,
    ) -> None:
        if conditioning not in (None, *get_args(Conditioning)):
            raise SettingError(f"conditioning must be one of {get_args(Conditioning)}, not {conditioning!r}.")
        if is_keras(network) and not network.built:
            raise SettingError("The generator is not built, so it has no weights. Load or train it first.")
        self._network = Network(network, "generator")
        self._conditioning: Conditioning = "ids" if len(required_parameters(network)) == 2 else "none"
        self._shape: tuple[int, ...] = ()
        self._id_shape: tuple[int, ...] = ()
        self._labels_first = False
        self._width = num_classes
        self._input_width: int | None = None

        if is_keras(network) and getattr(network, "inputs", None):
            self._read_inputs(network, conditioning)
        self._conditioning = conditioning or self._conditioning
        if noise_shape is not None:
            sizes = noise_shape if isinstance(noise_shape, Sequence) else [noise_shape]
            self._shape = tuple(whole_number("noise_shape", size) for size in sizes)
            whole_number("The size of noise_shape", math.prod(self._shape), 1, _MOST_NOISE)
            if self._input_width:
                self._width = self._width or self._input_width - self._shape[0]
                self._input_width = None
        if not self._shape or None in self._shape:
            raise SettingError(
                f"Say what noise the generator {name_of(network)} takes, as in noise_shape=100. "
                "A function that draws its own noise must take (labels, rng)."
            )
        self.conditional = self._conditioning != "none"
        known = num_classes or self._width or (self._conditioning == "ids" and _embedded_ids(network))
        self.classes: Sequence[int] | None = range(known) if known else None

    def _read_inputs(self, model: Any, conditioning: Conditioning | None) -> None:
        """Learn from a Keras model's inputs which is the noise, and what form the labels take."""
        inputs = model.inputs
        if len(inputs) > 2 or (conditioning and (conditioning in ("ids", "one_hot")) != (len(inputs) == 2)):
            raise SettingError(
                f'The generator has {len(inputs)} inputs. Noise alone or conditioning="joined" needs one; '
                '"ids" or "one_hot" needs two. Otherwise, wrap it in a function (labels, rng) -> rows.'
            )
        if len(inputs) == 2:
            names = sorted(model.input) if isinstance(model.input, dict) else [each.name for each in inputs]
            self._labels_first = _label_signs(inputs[0], names[0]) > _label_signs(inputs[1], names[1])
        noise, *labels = reversed(inputs) if self._labels_first else inputs
        self._shape = tuple(noise.shape[1:])
        if conditioning == "joined":
            self._input_width = self._shape[0]
        elif labels and math.prod(size or 1 for size in labels[0].shape[1:]) == 1:
            self._conditioning, self._id_shape = "ids", (1,) * (len(labels[0].shape) - 1)
        elif labels:
            self._conditioning, self._width = "one_hot", labels[0].shape[-1]

    def __call__(self, labels: Array, num_classes: int | None, rng: np.random.Generator) -> Array:
        count, shape = len(labels), self._shape
        if self._conditioning in ("none", "ids"):
            label_inputs = [labels.reshape(count, *self._id_shape)] if self.conditional else []
        else:
            width = self._width or num_classes
            if width is None:
                raise SettingError("Say how wide the generator's one-hot labels are, with num_classes=.")
            label_inputs = [np.asarray(labels[:, None] == np.arange(width), np.float32)]
            if self._input_width:
                shape = (self._input_width - width, *shape[1:])
        inputs = [rng.standard_normal((count, *shape), np.float32), *label_inputs]
        if self._conditioning == "joined":
            one_hot = label_inputs[0].reshape(count, -1, *(1,) * (len(shape) - 1))
            inputs = [np.concatenate([inputs[0], one_hot], axis=1)]
        return self._network(inputs[::-1] if self._labels_first else inputs, rng)


def _embedded_ids(network: Any) -> int | None:
    """How many class ids the network can look up, where one of its layers is their embedding."""
    if is_keras(network):
        parts = getattr(network, "layers", [])
        sizes = [part.input_dim for part in parts if type(part).__name__ == "Embedding"]
    else:
        parts = network.modules() if is_torch(network) else []
        sizes = [part.num_embeddings for part in parts if hasattr(part, "num_embeddings")]
    return int(sizes[0]) if len(sizes) == 1 else None


def _label_signs(tensor: Any, name: str) -> tuple[bool, bool, bool]:
    """What marks a Keras input as the labels, the surest sign first."""
    return (
        "int" in str(tensor.dtype) or tensor.shape[1:] in ((), (1,)),
        bool(re.search("label|class|cond|hot|^y$", name.lower())),
        not re.search("noise|latent|^z$", name.lower()),
    )
