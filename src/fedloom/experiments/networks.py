"""The built-in networks. Each is called with the shape of a row and the number of outputs, and gives logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedloom.errors import ModelError, SettingError, real_number, whole_number


@dataclass(frozen=True)
class Linear:
    """Logistic or linear regression on the flattened row."""

    def __call__(self, input_shape: tuple[int, ...], outputs: int) -> Any:
        return MLP(hidden=())(input_shape, outputs)


@dataclass(frozen=True)
class MLP:
    """Dense ReLU layers of the `hidden` widths on the flattened row, each followed by `dropout`."""

    hidden: Sequence[int] = (64,)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        _check(self, "hidden")

    def __call__(self, input_shape: tuple[int, ...], outputs: int) -> Any:
        import keras

        return keras.Sequential([keras.Input(input_shape), *_dense(self.hidden, self.dropout, outputs)])


@dataclass(frozen=True)
class CNN:
    """For images with channels last: a 3x3 convolution and 2x2 pooling for each of `channels`, then an MLP."""

    channels: Sequence[int] = (16, 32)
    hidden: Sequence[int] = (64,)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        _check(self, "channels", "hidden")

    def __call__(self, input_shape: tuple[int, ...], outputs: int) -> Any:
        import keras

        if len(input_shape) not in (2, 3):
            raise ModelError(f"CNN needs images, but a row has shape {input_shape}. Use MLP.")
        layers = [keras.Input(input_shape)]
        if len(input_shape) == 2:
            layers.append(keras.layers.Reshape((*input_shape, 1)))
        for width in self.channels:
            layers.append(keras.layers.Conv2D(width, 3, padding="same", activation="relu"))
            layers.append(keras.layers.MaxPooling2D(padding="same"))
        return keras.Sequential([*layers, *_dense(self.hidden, self.dropout, outputs)])


NETWORKS = (Linear, MLP, CNN)


def _dense(hidden: Sequence[int], dropout: float, outputs: int) -> list[Any]:
    from keras import layers

    stack = [layers.Flatten()]
    for width in hidden:
        stack += [layers.Dense(width, "relu"), *([layers.Dropout(dropout)] if dropout else [])]
    return [*stack, layers.Dense(outputs)]


def _check(network: MLP | CNN, *names: str) -> None:
    real_number("dropout", network.dropout, 0, 1)
    for name in names:
        widths = getattr(network, name)
        if not isinstance(widths, list | tuple):
            raise SettingError(f"{name} must be a list of widths, such as [64, 32], not {widths!r}.")
        object.__setattr__(network, name, tuple(whole_number(f"Each of {name}", each) for each in widths))
