"""The two kinds of augmentation step, and what each is told."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fedloom.data.examples import Examples


@dataclass(frozen=True)
class Context:
    """Where a step is running. Draw from `rng` alone, and the run's seed fixes the result."""

    client_id: str
    round: int
    rng: np.random.Generator
    label: str = "y"
    """The column that holds the labels."""
    num_classes: int | None = None
    """How many classes there are in all, where that is known. A client may have fewer."""
    inputs: tuple[str, ...] = ("x",)
    """The columns that the model reads. The first is the one that a built-in step works on by default."""


Transform: TypeAlias = Callable[[Examples, Context], Examples]
"""`(batch, context) -> batch`, drawn afresh each time a row is trained on."""


class Adder(ABC):
    """Makes extra rows, once for a client in a round, before the transforms."""

    @abstractmethod
    def __call__(self, examples: Examples, context: Context) -> Examples:
        """The extra rows alone, with the client's columns. `examples` is the adder's own copy."""


Step: TypeAlias = Transform | Adder
