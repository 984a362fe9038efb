"""A user's network, and how it meets the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

from fedloom.data.examples import Examples
from fedloom.data.standardize import Standardize
from fedloom.errors import SettingError, quoted, real_number, whole_number
from fedloom.metrics import Metric
from fedloom.metrics.named import as_metrics

Columns: TypeAlias = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True)
class Head:
    """One output of the network, with its column, loss and metrics."""

    key: str | int | None
    """Where it is among the network's outputs: a name, a position, or None for the only one."""
    target: str
    loss: Any
    loss_weight: float
    metrics: tuple[Metric, ...]
    scale: Standardize | None = None

    @property
    def prefix(self) -> str:
        """What its metrics' names begin with."""
        return "" if self.key is None else f"{self.key if isinstance(self.key, str) else self.target}_"


@dataclass(frozen=True, eq=False)
class Model:
    """A network with its loss and metrics. Training never changes `net`.

    Args:
        net: A Keras 3 model, a `torch.nn.Module`, or a function that builds one. A model starts from its own
            weights; a function is called under the run's seed.
        loss: A loss object, its name, or a function that gives a loss for each row, with its arguments in
            the framework's order: `(labels, outputs)` for Keras, and `(outputs, labels)` for torch. None is for a
            network that an algorithm's `objective` trains, such as a VAE.
        metrics: Names, Keras metric objects, or functions `(labels, outputs) -> values`.
        inputs: The column that the network is called on; or a list or dict of columns, for several inputs.
        target: The column of labels; or a list or dict of columns, one for each output. `loss`,
            `metrics` and `loss_weights` may then be lists or dicts of the same form.
        preprocess: A fixed function `batch -> batch` that treats each row by itself. It runs after the
            transforms, and in evaluation and prediction too.
        class_weight: What each class id's loss is multiplied by in training; 1 where it is left out.
            `"local"` balances each client's classes by its own counts.
        sample_weight: A column that each row's loss is multiplied by.
        loss_weights: What each output's loss is multiplied by.
        head: The name of the layer before which `net.features` cuts the network. None is its last with weights.
        output: The name or position of the one output to use, among several that the network returns. By
            default, a Hugging Face model's "logits".
        class_axis: The axis of the outputs that has the classes: 1, or -1 as in a language model. By default it
            is where the loss takes them.
        ignore: The label of positions that count in neither the loss nor the metrics, such as -100 or 255.
        masks: Columns of a class for each pixel. Every transform moves them with the image, by nearest neighbour.
        target_scale: `Standardize.fit(clients, "y")`, or a list of them for several targets. The network learns
            the scaled target. Metrics and predictions are in its own units, and the loss is not.
    """

    net: Any
    loss: Any
    metrics: Any = ()
    _: KW_ONLY
    inputs: Columns = "x"
    target: Columns | None = "y"
    preprocess: Callable[[Examples], Examples] | None = None
    class_weight: Mapping[int, float] | Literal["local"] | None = None
    sample_weight: str | None = None
    loss_weights: Sequence[float] | Mapping[str, float] | None = None
    head: str | None = None
    output: str | int | None = None
    class_axis: Literal[1, -1] | None = None
    ignore: int | None = None
    masks: Sequence[str] = ()
    target_scale: Standardize | Sequence[Standardize] | None = None
    heads: tuple[Head, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.net):
            raise SettingError(f"net must be a model, or a function that builds one, not {self.net!r}.")
        if self.preprocess is not None and not callable(self.preprocess):
            raise SettingError(f"preprocess must be a function from batch to batch, not {self.preprocess!r}.")
        if any(kind.__module__.startswith("torchvision.") for kind in type(self.preprocess).__mro__):
            # The second API would hand a dict of NumPy arrays back unchanged.
            raise SettingError(
                "preprocess gets a dict of NumPy columns, which torchvision does not change. Call it in a "
                'function: lambda batch: {"x": transform(torch.from_numpy(batch["x"]).permute(0, 3, 1, 2))}.'
            )
        if not isinstance(self.head, str | None):
            raise SettingError(f'head must be the name of a layer, such as "classifier", not {self.head!r}.')
        if self.loss is None and (
            self.metrics or self.class_weight or self.sample_weight or self.loss_weights
        ):
            raise SettingError("metrics and weights need a loss. Give one: an objective need not use it.")
        if self.loss is not None and self.target is None:
            raise SettingError('A loss needs a target. For an autoencoder, pass target="x".')
        targets = {} if self.loss is None else _keyed(self.target)
        self._check_labels(list(targets.values()))
        object.__setattr__(self, "heads", tuple(map(self._head, targets.items())))
        names = [head.prefix + metric.name for head in self.heads for metric in head.metrics]
        for name in names:
            if names.count(name) > 1 or name in _TAKEN:
                raise SettingError(f"metrics: the name {quoted(name)} is used twice. Give one another name.")
        if self.class_weight is not None:
            self._check_class_weight(self.class_weight)

    @property
    def input_columns(self) -> tuple[str, ...]:
        return tuple(_keyed(self.inputs).values())

    def arrange(self, inputs: Sequence[Any]) -> Any:
        """One value for each input column, in the structure that the network is called with."""
        return _arranged(self.inputs, inputs)

    def arrange_outputs(self, outputs: Sequence[Any]) -> Any:
        """One value for each head, in the structure of `target`."""
        return _arranged(self.target or (), outputs)

    def _head(self, item: tuple[str | int | None, str]) -> Head:
        key, column = item
        loss, metrics = self._share("loss", key), self.metrics or ()
        if isinstance(metrics, Mapping) or any(isinstance(each, list | tuple) for each in _listed(metrics)):
            metrics = self._share("metrics", key, default=())
        elif key is not None and any(hasattr(each, "update_state") for each in _listed(metrics)):
            raise SettingError(
                "metrics: with several outputs, give each output its own Keras metric objects."
            )
        weight = 1.0 if self.loss_weights is None else self._share("loss_weights", key, default=1.0)
        if not (isinstance(loss, str) or callable(loss)):
            raise SettingError(f"loss must be a loss object, a name or a function, not {loss!r}.")
        metrics = as_metrics(_listed(metrics))
        scale = next((each for each in _listed(self.target_scale or []) if each.column == column), None)
        return Head(key, column, loss, real_number("loss_weights", weight), metrics, scale)

    def _check_labels(self, targets: list[str]) -> None:
        if not isinstance(self.output, str | int | None) or (self.output is not None and len(targets) > 1):
            raise SettingError(
                f'output must name one of the network\'s outputs, such as "logits", for one target, not '
                f"{self.output!r}. For several, give target a dict with their names."
            )
        if self.class_axis not in (None, 1, -1):
            raise SettingError(f"class_axis must be 1 or -1, not {self.class_axis!r}.")
        if self.ignore is not None:
            object.__setattr__(self, "ignore", whole_number("ignore", self.ignore, -(2**31), 2**31 - 1))
        object.__setattr__(self, "masks", tuple(_listed(self.masks or [])))
        if not all(isinstance(name, str) for name in self.masks):
            raise SettingError(f'masks must list the names of columns, as in ["y"], not {self.masks!r}.')
        for scale in _listed(self.target_scale or []):
            if not isinstance(scale, Standardize) or scale.column not in targets:
                raise SettingError(
                    "target_scale must be a Standardize of a target's column, as in "
                    f"fl.Standardize.fit(clients, {quoted((targets or ['y'])[0])}), not {scale!r}."
                )

    def _share(self, argument: str, key: str | int | None, default: Any = None) -> Any:
        """One output's part of an argument that is either common to all or has the form of `target`."""
        value = getattr(self, argument)
        if not isinstance(value, Mapping | list | tuple):
            return value
        parts, keys = _keyed(value), _keyed(self.target).keys()
        if keys == {None} and parts.keys() == {0}:
            return parts[0]
        if parts.keys() == keys or (
            isinstance(value, Mapping) and default is not None and parts.keys() < keys
        ):
            return parts.get(key, default)
        raise SettingError(f"{argument} must have one entry for each of target={self.target!r}, in its form.")

    def _check_class_weight(self, weights: Mapping[int, float] | str) -> None:
        if len(self.heads) > 1:
            raise SettingError("class_weight needs a model with one output. Use sample_weight for several.")
        if isinstance(weights, str) and weights == "local":
            return
        if not isinstance(weights, Mapping):
            raise SettingError(
                f'class_weight must be a dict from class id to weight, or "local", not {weights!r}. '
                "To balance by all clients' counts, pass fl.pooled_class_weights(clients)."
            )
        for label, weight in weights.items():
            whole_number("Each key of class_weight", label, 0)
            real_number(f"class_weight[{label}]", weight)


class UncheckedModel(Model):
    """Its rows may hold NaN, as in TFF, where the client that has them is rejected."""


_TAKEN = frozenset(
    {
        "loss",
        "round",
        "processed",
        "steps",
        "clients",
        "rejected",
        "synthetic",
        "examples",
        "bytes_up",
        "bytes_down",
    }
)


def _keyed(value: Any) -> dict[Any, Any]:
    if isinstance(value, str):
        return {None: value}
    return dict(value) if isinstance(value, Mapping) else dict(enumerate(value))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _arranged(columns: Columns, values: Sequence[Any]) -> Any:
    if isinstance(columns, str):
        return values[0]
    return dict(zip(columns, values, strict=True)) if isinstance(columns, Mapping) else list(values)
