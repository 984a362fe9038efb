"""The two kinds of augmentation step, what each is told, and how to limit one."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array, Examples
from fedloom.errors import SettingError, whole_number

USE_PREPROCESS = (
    "If it resizes, casts or normalises, use fl.Model(preprocess=...), which evaluation gets too."
)


@dataclass(frozen=True)
class Context:
    """Where a step is running. Draw from `rng` alone, and the run's seed fixes the result."""

    client_id: str
    """Whose rows these are. It is empty in an `Augmenter`."""
    round: int
    """The global round, from 0."""
    rng: np.random.Generator
    """A stream of this step's own, for this client in this round."""
    label: str = "y"
    """The column that holds the labels."""
    num_classes: int | None = None
    """How many classes there are in all, where that is known. A client may have fewer."""
    inputs: tuple[str, ...] = ("x",)
    """The columns that the model reads. The first is the one that a built-in step works on by default."""
    other_targets: tuple[str, ...] = ()
    """The model's targets besides `label`."""
    sample_weight: str | None = None
    """The column that the loss is weighted by."""
    broadcast: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False, kw_only=True)
    """What the server sent in this round, read-only. It is empty outside a round."""
    masks: tuple[str, ...] = field(default=(), kw_only=True)
    """The columns that the model calls masks. A step that moves pixels moves these too, by nearest neighbour."""
    ignore: int | None = field(default=None, kw_only=True)
    """The label that the model ignores. Pixels that a step uncovers in a target get it."""
    _classes: Mapping[str, int | None] = field(default_factory=dict, repr=False, compare=False)
    """Each target's number of classes, or None if its loss takes no class ids. Empty where there is no model."""
    _first: dict[str, Array] = field(default_factory=dict, repr=False, compare=False)
    """The first rows of short targets, before any step. A target is judged by them for the whole run."""
    _compiles: bool = field(default=True, repr=False, compare=False)
    """Whether a built-in step may use JAX."""


def targets_of(context: Context) -> tuple[str, ...]:
    return context.label, *context.other_targets


def columns_read(rows: Examples, context: Context) -> list[str]:
    """The columns that training depends on. Where `preprocess` makes one of the model's, that may be any."""
    named = [*context.inputs, *targets_of(context), *filter(None, [context.sample_weight])]
    return [name for name in rows if name in named or not rows.keys() >= set(named)]


Transform: TypeAlias = Callable[[Examples, Context], Examples]
"""`(batch, context) -> batch`, drawn afresh each time a row is trained on."""


class Adder(ABC):
    """Makes extra rows, once for a client in a round, before the transforms."""

    @abstractmethod
    def __call__(self, examples: Examples, context: Context) -> Examples:
        """The extra rows alone, with the client's columns. `examples` is the adder's own copy."""


@dataclass(frozen=True)
class Only:
    """Limits a step to some clients, some rounds, or both.

    `clients` is a collection of ids or a test of an id. `rounds` is a collection of round numbers, which
    count from 0, or a test of one: `Only(Flip(), rounds=range(20))`.
    """

    step: "Step"
    _: KW_ONLY
    clients: Iterable[str] | Callable[[str], bool] | None = None
    rounds: Iterable[int] | Callable[[int], bool] | None = None

    def __post_init__(self) -> None:
        clients, rounds = self.clients, self.rounds
        if clients is None and rounds is None:
            raise SettingError("Only needs clients=, rounds= or both.")
        if clients is not None and not callable(clients):
            ids = [clients] if isinstance(clients, str) or not isinstance(clients, Iterable) else [*clients]
            if not all(isinstance(client_id, str) for client_id in ids):
                raise SettingError('Only: clients must list client ids, which are text, such as ["0", "1"].')
            object.__setattr__(self, "clients", tuple(sorted(set(ids))))
        if rounds is not None and not callable(rounds) and not isinstance(rounds, range):
            if not isinstance(rounds, Iterable):
                raise SettingError(f"Only: rounds must be a list, such as range(10) or [10], not {rounds!r}.")
            numbers = {whole_number("Only: each of rounds", number, 0) for number in rounds}
            object.__setattr__(self, "rounds", tuple(sorted(numbers)))

    def allows(self, client_id: str, round: int) -> bool:
        """Whether the step runs for this client in this round."""
        return _admits(self.clients, client_id) and _admits(self.rounds, round)


@dataclass(frozen=True)
class Once:
    """Draws a step once for each client, so that every round sees the same result.

    An adder adds the same rows in every round. A transform changes each row in the same way in every
    epoch and round; it runs after the adders, and before the transforms that are drawn afresh.
    Nothing is stored: the step runs again with the random stream, and the `context.round`, of round 0.
    """

    step: "Step"


Step: TypeAlias = Transform | Adder | Only | Once | Callable[[Any], Any]
"""All that `augment=` may list. The last is a Keras layer, or an Albumentations or torchvision transform."""


def _admits(rule: Any, value: str | int) -> bool:
    if isinstance(rule, tuple):  # Sorted, and perhaps as long as the population.
        return rule[(place := bisect_left(rule, value)) : place + 1] == (value,)
    return rule is None or bool(rule(value) if callable(rule) else value in rule)
