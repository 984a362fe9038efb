"""The interface of an engine, and what passes through it. All arrays here are NumPy's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.device import CPU, Device
from fedloom.engines.model import Model
from fedloom.engines.threads import ordered_map
from fedloom.errors import ModelError, quoted
from fedloom.metrics.metric import Kind
from fedloom.optim import SGD, Optimizer
from fedloom.trees import Nest, Tree, each, is_finite

RowSpec: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and type of one row of a column."""


def row_specs(columns: Iterable[Array]) -> tuple[RowSpec, ...]:
    return tuple((column.shape[1:], column.dtype) for column in columns)


class Feed(NamedTuple):
    """Rows as the network and its losses take them: checked and cast."""

    inputs: tuple[Array, ...]
    targets: tuple[Array, ...]
    """One for each head, or none for prediction."""
    weights: Array | None
    """What each row's loss is multiplied by."""
    real: Array | None = None
    """(rows, positions): which are not padding, where sequences of uneven length have an output a position."""
    others: Tree = {}  # noqa: RUF012
    """For an objective: the other numeric columns, sorted by name."""

    def map(self, function: Callable[[Array], Any]) -> "Feed":
        weights, real = (None if part is None else function(part) for part in (self.weights, self.real))
        inputs, targets = tuple(map(function, self.inputs)), tuple(map(function, self.targets))
        return Feed(inputs, targets, weights, real, self.others and each(function, self.others))

    def columns(self) -> list[Array]:
        optional = (part for part in (self.weights, self.real) if part is not None)
        return [*self.inputs, *self.targets, *optional, *self.others.values()]


class Batches(NamedTuple):
    """Consecutive batches: the first `lengths[0]` rows that `order` names, then the next `lengths[1]`, ..."""

    rows: Feed
    order: Array
    lengths: Array
    batch_size: int | None
    """The length that most batches of the run have, if there is one."""
    labels: tuple[Array, ...] = ()
    """Each head's column as the user gave it, for the metrics. `order` names its rows too."""

    @classmethod
    def of(cls, rows: Feed) -> "Batches":
        """All the rows as one batch."""
        return cls(rows, np.arange(count := len(rows.inputs[0])), np.array([count]), None)


class Scores(NamedTuple):
    """What one head made of some rows, row by row. Its loss is `sum(losses) / sum(counts)`."""

    losses: Array | None
    """Each row's weighted loss, summed over its positions. None in prediction."""
    outputs: Array | None
    """As the network gave them. None in training when no metric needs them."""
    mask: Array | None
    """Which positions count, where some are padding or ignored."""
    counts: Array | None = None
    own_loss: Array | None = None
    """On the first of several heads: for each row, the model's own `compute_loss`, which is reported for their sum."""
    likelihoods: Array | None = None
    """`losses` again, where they are known to be the labels' negative log-likelihoods and nothing else."""

    def map(self, function: Callable[[Any], Array]) -> "Scores":
        return Scores(*(None if score is None else function(score) for score in self))


def join_scores(parts: Sequence[Sequence[Scores]]) -> list[Scores]:
    """Each head's scores for the rows of all parts, end to end."""
    if len(parts) == 1:
        return list(parts[0])
    return [
        Scores(*(None if kind[0] is None else np.concatenate(kind) for kind in zip(*head, strict=True)))
        for head in zip(*parts, strict=True)
    ]


ClassAxis: TypeAlias = Literal["second", "last", "none"]
"""Where outputs have their classes: straight after the rows, at the end, or nowhere, as in a plain mask."""


class Labels(NamedTuple):
    """What a head's loss and last layer say about its labels and outputs. None is "cannot tell"."""

    kind: Kind | None
    logits: bool | None
    ignored: int | None = None
    """The class id that marks a position as padding."""
    activation: str | None = None
    """What the network's last layer surely applies: "linear", "sigmoid" or "softmax"."""
    as_given: bool = False
    """Whether the loss gets labels in the user's shape and kind of type, as the user's own code does."""
    class_axis: ClassAxis | None = None
    """It decides where the shapes of labels and outputs do not."""
    states_axis: bool = False
    """Whether the loss itself fixes `class_axis`, which is otherwise only the framework's habit at first."""
    read_as: Kind | None = None
    """What the user's own loss has been found to take a label for each output for."""
    log_probabilities: bool = False
    """Whether the loss is right only for logits that are already normalised."""
    call: Callable[[Array, Array], float] | None = None
    """A loss of the user's own as `(labels, outputs) -> mean`, to find out what it takes its arguments for."""
    whole: Literal["sum", "mean", "masked_mean"] | None = None
    """What the user's one value for a batch has been found to be, over the class ids that are not ignored.

    The last is a mean over the quantities or flags that are neither NaN nor ignored.
    """
    class_weights: Array | None = None
    """What a position of each class adds to the divisor of that mean, if not 1."""
    masks_nan: bool = False
    """Whether the loss has been seen to leave out labels that are NaN."""
    threshold: float | None = None
    """The probability from which metrics take the second of two classes to be predicted."""


@dataclass(frozen=True)
class Job:
    """One client's training. The engine hands `record` each `Batches` with its scores, one for each head.

    Under an objective one more follows, whose `losses` have for each row the value that its step minimised.
    """

    client_id: str
    weights: Tree
    extras: Nest
    seed: int
    batches: Iterable[Batches]
    record: Callable[[Batches, Sequence[Scores]], None]
    _: KW_ONLY
    weight: float = 1.0
    """What its change is multiplied by in a `Sum`."""
    objective: Callable[..., Any] | None = None
    """Is minimised in place of the model's loss. The jobs of one call all have the same."""
    round: int = 0


class Change(NamedTuple):
    """Start minus end, for the parameters and for the buffers."""

    update: Tree
    buffers: Tree

    def is_finite(self) -> bool:
        return is_finite(self.update) and is_finite(self.buffers)


class Sum:
    """Changes added up, in arrays of its own."""

    def __init__(self) -> None:
        self.change: Change | None = None

    def add(self, change: Change, weight: float = 1.0) -> None:
        if self.change is None:
            self.change = Change(*(each(lambda array: np.asarray(weight * array), part) for part in change))
            return
        for sums, part in zip(self.change, change, strict=True):
            for name, array in part.items():
                sums[name] += array if weight == 1 else weight * array


ClippedSum: TypeAlias = Callable[[Tree, Feed, float, int], tuple[Tree, list[Scores]]]
"""`(parameters, rows, norm, seed)` to the sum of the rows' gradients, each clipped to that norm; and their scores."""


def refusal_of_buffer(name: str) -> ModelError:
    return ModelError(
        f"the model keeps statistics of its rows in {quoted(name)}, as BatchNorm does, and DP-SGD's noise covers only "
        "gradients. Use GroupNorm or LayerNorm, or freeze that layer."
    )


J = TypeVar("J", bound=Job)


class Engine(ABC):
    """Runs one network. Its methods are safe to call from several threads, and never change the network."""

    model: Model
    initial_weights: Tree
    """Parameters, buffers and frozen weights, in the network's order, named by its structure."""
    parameters: tuple[str, ...]
    """The names of the weights that the optimizers move."""
    labels: tuple[Labels, ...]
    """One for each head."""
    device: Device = CPU
    compiles = True
    """Whether each new shape of row costs a compilation."""
    side_by_side = True
    """Whether it may run on other threads while the user's code runs on the calling one."""
    keeps_float64 = False
    """Whether columns of 64 bits are fed whole even to a network whose weights are narrower."""
    may_mask = False
    """Whether the network itself may hide positions from the loss, as under a Keras mask."""
    predicts_next = False
    """Whether the network is known to be a causal language model."""

    @cached_property
    def float_type(self) -> type[np.floating[Any]]:
        """What columns of floats are cast to, bar those that are kept."""
        wide = any(weight.dtype == np.float64 for weight in self.initial_weights.values())
        return np.float64 if wide else np.float32

    def keeps_rows_apart(self, rows: Feed) -> bool:
        """Whether `evaluate` surely scores each such row by itself and draws no random number.

        Only then may several clients share a batch.
        """
        return False

    def penalties(self, weights: Tree, rows: Feed) -> list[float]:
        """What training adds to the loss that `evaluate` gives, wherever that may depend on the rows."""
        return []

    @abstractmethod
    def output_shapes(self, inputs: tuple[RowSpec, ...]) -> tuple[tuple[int, ...], ...]:
        """The shape of a row of each head's output, or a `ModelError` if the inputs do not fit."""

    @abstractmethod
    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        """The parameters and buffers after a client's steps, which start from a fresh optimizer state."""

    @abstractmethod
    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        """Each head's scores in inference mode, for one or more rows."""

    def apply(self, function: Callable[..., Any], weights: Tree, rows: Feed, seed: int) -> Any:
        """`function(net, batch, local)` outside training, for exactly these rows: its arrays, in any nesting.

        It is called as an objective is, but that `net` is in inference mode, and `local` has no extras.
        """
        raise NotImplementedError

    @abstractmethod
    def clipping(self, job: Job, rows: Feed) -> AbstractContextManager[ClippedSum]:
        """For DP-SGD's steps on batches of these rows. Each row is a batch by itself."""

    def constrained(self, parameters: Tree) -> Tree:
        """The parameters as the network's own constraints leave them after a step."""
        return parameters

    def head_weights(self) -> tuple[str, ...]:
        """The names of the weights that come after the network's features."""
        raise NotImplementedError

    @abstractmethod
    def export(self, weights: Tree) -> Any:
        """A network of the user's own kind that holds these weights, and shares nothing with theirs."""

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        """Train a group of clients side by side, and yield them in order. Only a few are held at a time."""
        return ordered_map(
            lambda job: (job, self.change(job, self.train_client(job, optimizer))), jobs, workers
        )

    def train_summed(
        self, jobs: Iterable[J], optimizer: Optimizer, workers: int, total: Sum
    ) -> Iterator[tuple[J, bool]]:
        """As `train`, for clients that start from the same weights, when only the sum of their changes matters.

        Each job comes with whether its change is finite. By the end, each such change is in `total`, times its
        weight. An engine may add them up in groups, if those never depend on timing.
        """
        for job, change in self.train(jobs, optimizer, workers):
            if finite := change.is_finite():
                total.add(change, job.weight)
            yield job, finite

    def trial_steps(self, weights: Tree, rows: Feed, rate: float, steps: int = 1, seed: int = 0) -> Tree:
        """The parameters and buffers after steps of SGD on one batch, for a check to look at."""
        count, optimizer = len(rows.inputs[0]), SGD(rate)
        batches = Batches(rows, np.tile(np.arange(count), steps), np.full(steps, count), None)
        return self.train_client(
            Job("", weights, optimizer.extras(0), seed, [batches], lambda *_: None), optimizer
        )

    def change(self, job: Job, end: Tree) -> Change:
        with np.errstate(invalid="ignore", over="ignore"):
            change = {name: _difference(job.weights[name], array) for name, array in end.items()}
        return Change({name: change.pop(name) for name in self.parameters}, change)


def _difference(start: Array, end: Array) -> Array:
    # Counters and flags go through float64, in which they are exact and cannot wrap.
    dtype = np.float64 if start.dtype.kind in "biu" or start.dtype == np.float64 else np.float32
    return np.asarray(np.subtract(start, end, dtype=dtype))
