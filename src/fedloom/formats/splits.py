"""Choose one of a source's splits."""

from collections.abc import Collection
from pathlib import Path

from fedloom.errors import DataError, SettingError, quoted


def choose_split(path: Path, splits: Collection[str], split: str | None) -> str:
    """The split that was asked for. A sole split needs no name."""
    if not splits:
        raise DataError(f"{quoted(path)} holds no clients.")
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None or split not in splits:
        problem = "has several splits" if split is None else f"has no split {quoted(split)}"
        raise SettingError(f"{quoted(path)} {problem}. Set split to one of {', '.join(map(quoted, splits))}.")
    return split
