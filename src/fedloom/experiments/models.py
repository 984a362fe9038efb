"""The built-in networks, and a model that is made to suit the data."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedloom.backend import is_keras
from fedloom.data.examples import Examples
from fedloom.data.standardize import Standardize
from fedloom.data.windows import windows_in
from fedloom.engines.global_seeds import seeded_alone
from fedloom.engines.model import Model
from fedloom.errors import ModelError, SettingError, name_of, quoted, real_number, user_code, whole_number
from fedloom.experiments.data import Task
from fedloom.experiments.messages import unknown
from fedloom.readers.masks import IGNORED

_WIDEST, _DEEPEST = 16_384, 100


class BuiltIn(ABC):
    def __call__(self, input_shape: tuple[int, ...], outputs: int, *last: Any) -> Any:
        """The Keras model, with the layers `last` after its outputs."""
        import keras

        body = self._body(input_shape, keras.layers)
        return keras.Sequential([keras.Input(input_shape), *body, keras.layers.Dense(outputs), *last])

    @abstractmethod
    def _body(self, input_shape: tuple[int, ...], layers: Any) -> list[Any]: ...

    def _check_widths(self, name: str) -> None:
        widths = getattr(self, name)
        if not isinstance(widths, list | tuple):
            raise SettingError(f"{name} must be a list of widths, such as [64, 32], not {widths!r}.")
        whole_number(f"The number of layers in {name}", len(widths), 0, _DEEPEST)
        widths = tuple(whole_number(f"One of {name}", each, 1, _WIDEST) for each in widths)
        object.__setattr__(self, name, widths)


@dataclass(frozen=True)
class Linear(BuiltIn):
    """Logistic or linear regression on the flattened row."""

    def _body(self, input_shape: tuple[int, ...], layers: Any) -> list[Any]:
        return [layers.Flatten()]


@dataclass(frozen=True)
class MLP(BuiltIn):
    """Dense ReLU layers of the `hidden` widths on the flattened row, each followed by `dropout`."""

    hidden: Sequence[int] = (64,)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self._check_widths("hidden")
        real_number("dropout", self.dropout, 0, 1)

    def _body(self, input_shape: tuple[int, ...], layers: Any) -> list[Any]:
        body = [layers.Flatten()]
        for width in self.hidden:
            body += [layers.Dense(width, "relu"), *([layers.Dropout(self.dropout)] if self.dropout else [])]
        return body


@dataclass(frozen=True)
class CNN(BuiltIn):
    """For images with channels last: a 3x3 convolution and 2x2 pooling for each of `channels`, then an MLP."""

    channels: Sequence[int] = (16, 32)
    hidden: Sequence[int] = (64,)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self._check_widths("channels")
        self._check_widths("hidden")
        real_number("dropout", self.dropout, 0, 1)

    def _body(self, input_shape: tuple[int, ...], layers: Any) -> list[Any]:
        if len(input_shape) not in (2, 3):
            raise ModelError(f"CNN needs images, but a row has shape {input_shape}. Use MLP.")
        body = [layers.Reshape((*input_shape, 1))] if len(input_shape) == 2 else []
        for width in self.channels:
            body.append(layers.Conv2D(width, 3, padding="same", activation="relu"))
            body.append(layers.MaxPooling2D(padding="same"))
        return body + MLP(self.hidden, self.dropout)._body(input_shape, layers)


@dataclass(frozen=True)
class AutoModel:
    """A model from `x` to `y` whose size, loss and metrics follow from the data.

    Args:
        net: `Linear()`, `MLP()`, `CNN()`, or a function that builds a network, which is given `input_shape`
            and `outputs` if it has parameters of those names. By default a CNN for images, or else an MLP.
        loss: By default, cross-entropy on one logit a class; for a quantity, the squared error.
        metrics: By default accuracy and macro F1; for a quantity, MAE and RMSE; for a table's several
            labels, macro F1 and macro ROC AUC; for masks, Dice and IoU.
        standardize: Whether to scale `x` by the training rows' statistics. Ids for an embedding never are.
        preprocess: A function `batch -> batch`, in place of that scaling.
        class_weight: What a class's loss is multiplied by, by the class's name.
        scale_target: Whether a network of your own learns a quantity in standard deviations, as a built-in one
            always does. Metrics and predictions stay in its own units.
    """

    net: Callable[..., Any] | None = None
    loss: Any = None
    metrics: Sequence[Any] | None = None
    standardize: bool = True
    preprocess: Callable[[Examples], Examples] | None = None
    class_weight: Mapping[str, float] | None = None
    scale_target: bool = False

    def __post_init__(self) -> None:
        if is_network(self.net):
            raise SettingError(
                "net must be a function that builds the network, so that a seed fixes its weights."
            )

    def __call__(self, task: Task) -> Model:
        if embedded := list((task.rows.encoding or {}).get("embed", ())):
            raise SettingError(
                f"embed needs a network that takes {quoted(embedded[0])} as an input. Give your own fl.Model, or "
                "list the column in categorical."
            )
        values = (task.rows.encoding or {}).get("masks", {}).get("values", {}).values()
        if values and isinstance(self.net, BuiltIn | None):
            raise SettingError(
                "No built-in network predicts a mask. Give a function that builds one, such as a U-Net: in a file, "
                'type = "model.py:build".'
            )
        are_images = len(task.input_shape) in (2, 3) and windows_in(task.rows.source) is None
        net = self.net or (CNN() if are_images else MLP())
        is_multi_label = bool(task.labels) and next(task._column("y")).dtype.kind != "f"
        is_quantity = task.classes is None and not is_multi_label
        weights = unit = head = scale = None
        if is_quantity and (task.labels if isinstance(net, BuiltIn) else self.scale_target):
            scale = task._scaling("y", -1 if task.labels else None)
        elif is_quantity and isinstance(net, BuiltIn):
            # The network works in standard deviations, so one learning rate suits any unit.
            unit = task._scaling("y", None)
            weights = None if self.loss else [unit.std[0] ** -2]
            # The last layer only restores the unit, so the features end before the one beneath it.
            head = f"dense_{len(hidden)}" if (hidden := getattr(net, "hidden", ())) else "dense"
        sizes: dict[str, Any] = {"input_shape": task.input_shape, "outputs": task.outputs}

        def build() -> Any:
            if unit is not None:
                return net(*sizes.values(), _unscaling(unit, task.outputs))
            return net(**{name: sizes[name] for name in inspect.signature(net).parameters if name in sizes})

        named = getattr(net, "func", net)
        build.__name__ = build.__qualname__ = name_of(named)
        build.__module__ = named.__module__
        is_torch = embeds = False
        if not isinstance(net, BuiltIn):
            with seeded_alone(0), user_code(f"The model function {name_of(build)}"):
                built = build()
            is_torch, embeds = not is_keras(built), _embeds(built)
        metrics = ["mae", "rmse"] if is_quantity else ["accuracy", "f1_macro"]
        metrics = ["f1_macro", "roc_auc_macro"] if is_multi_label else metrics
        metrics = ["dice", "iou"] if values else metrics
        # An embedding may also be of positions, beside inputs that are quantities.
        has_ids = embeds and len(task.input_shape) < 2 and not (next(task._column("x")) % 1).any()
        return Model(
            build,
            self.loss or ("mse" if is_quantity else _cross_entropy(is_torch, is_multi_label)),
            metrics if self.metrics is None else self.metrics,
            preprocess=self.preprocess or (task.scaling if self.standardize and not has_ids else None),
            class_weight=self._class_weight(task.classes or ()),
            loss_weights=weights,
            head=head,
            target_scale=scale,
            masks=["y"] if values else (),
            ignore=IGNORED if IGNORED in values else None,
        )

    def _class_weight(self, classes: Sequence[str]) -> dict[int, float] | None:
        if self.class_weight is None:
            return None
        for name in self.class_weight:
            if str(name) not in classes:
                raise SettingError(f"class_weight: {unknown('class', name, classes)}")
        return {classes.index(str(name)): weight for name, weight in self.class_weight.items()}


def is_network(net: object) -> bool:
    """Whether it is a built network, and not a function or a class that builds one."""
    return not isinstance(net, type) and (is_keras(net) or hasattr(net, "state_dict"))


def _embeds(layer: Any) -> bool:
    inside = getattr(layer, "layers", ()) if is_keras(layer) else getattr(layer, "children", tuple)()
    return type(layer).__name__ in ("Embedding", "EmbeddingBag") or any(map(_embeds, inside))


def _cross_entropy(is_torch: bool, is_multi_label: bool) -> Any:
    if is_torch:
        return "binary_cross_entropy_with_logits" if is_multi_label else "cross_entropy"
    from keras import losses

    loss = losses.binary_crossentropy if is_multi_label else losses.sparse_categorical_crossentropy
    return partial(loss, from_logits=True)


def _unscaling(unit: Standardize, outputs: int) -> Any:
    """A frozen layer from standard deviations back to the target's own unit."""
    from keras import initializers, layers

    scale, offset = initializers.Identity(unit.std[0]), initializers.Constant(unit.mean[0])
    return layers.Dense(outputs, kernel_initializer=scale, bias_initializer=offset, trainable=False)
