"""Anyone's function as an adder."""

from collections.abc import Callable
from dataclasses import dataclass

from fedloom.augment.steps import Adder, Context, check_takes_context
from fedloom.data.examples import Examples
from fedloom.errors import SettingError, name_of


@dataclass(frozen=True, repr=False)
class Add(Adder):
    """Add the rows that `function(examples, context)` returns: the extra ones alone, in the client's columns.

    Draw from `context.rng`, and the run's seed fixes the result.
    """

    function: Callable[[Examples, Context], Examples]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise SettingError(
                f"Add takes a function (examples, context) -> rows, not {type(self.function).__name__}. "
                "To add rows that you already have, use Share(rows)."
            )
        check_takes_context(self.function, "(examples, context)")

    def __call__(self, examples: Examples, context: Context) -> Examples:
        return self.function(examples, context)

    def __repr__(self) -> str:
        return f"Add({name_of(self.function)})"
