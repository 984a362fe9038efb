"""A worker's errors and warnings, raised again in the user's process."""

import traceback
import warnings
from itertools import pairwise
from typing import Any, NamedTuple

from fedloom.errors import FedloomWarning, warn
from fedloom.training.cluster.serialization import Packed, pack

_shown: dict[Any, Any] = {}
"""Python's record of which warnings it has shown, as each module has one."""


class Failure(NamedTuple):
    """An exception and its causes, which pickle would drop."""

    chain: list[tuple[Packed | None, str]]
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        chain = [error]
        while (cause := chain[-1].__cause__) is not None and cause not in chain:
            chain.append(cause)
        trace = "".join(traceback.format_exception(error))
        return cls([(_packed(each), f"{type(each).__name__}: {each}") for each in chain], trace)

    def error(self) -> BaseException:
        """One whose class cannot be made again here becomes a `RuntimeError` with its name and text."""
        errors: list[BaseException] = [_opened(packed, RuntimeError(text)) for packed, text in self.chain]
        for error, cause in pairwise(errors):
            error.__cause__ = cause
        errors[-1].add_note(f"It happened on a Ray worker:\n{self.trace}")
        return errors[0]


class SentWarning(NamedTuple):
    text: str
    category: Packed | None
    filename: str
    line: int

    @classmethod
    def distinct(cls, caught: list[warnings.WarningMessage]) -> list["SentWarning"]:
        found = dict.fromkeys((str(x.message), x.category, x.filename, x.lineno) for x in caught)
        return [cls(text, _packed(category), file, line) for text, category, file, line in found]

    def repeat(self) -> None:
        if (category := _opened(self.category, UserWarning)) is FedloomWarning:
            warn(self.text)
        else:
            warnings.warn_explicit(self.text, category, self.filename, self.line, registry=_shown)


def _packed(value: object) -> Packed | None:
    try:
        return pack(value)
    except Exception:
        return None


def _opened(packed: Packed | None, otherwise: Any) -> Any:
    try:
        return otherwise if packed is None else packed.open()
    except Exception:
        return otherwise
