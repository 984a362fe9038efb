"""What a partitioner is, and the steps that the built-in ones share."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from fedloom.data.examples import Array, Examples, count_rows
from fedloom.errors import SettingError


@runtime_checkable
class Partitioner(Protocol):
    """Anything with this `split` method can be given as `partition=`."""

    def split(self, examples: Examples, seed: int) -> dict[str, Array]:
        """Each client's id, and the numbers of its rows."""
        ...


def enough_rows(examples: Examples, needed: int, partitioner: object) -> int:
    """The number of rows, which must be at least `needed`."""
    rows = count_rows(examples)
    if rows < needed:
        raise SettingError(
            f"{partitioner!r} needs at least {needed:,} rows, but the data has {rows:,}. "
            "Ask for fewer clients."
        )
    return rows


def numbered(parts: Iterable[Array]) -> dict[str, Array]:
    """The parts as clients "0", "1" and so on."""
    return {str(number): rows for number, rows in enumerate(parts)}
