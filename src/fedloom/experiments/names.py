"""Refuse a wrong name with the nearest right one."""

from collections.abc import Iterable
from difflib import get_close_matches

from fedloom.errors import SettingError, quoted


def unknown(what: str, name: object, known: Iterable[str]) -> SettingError:
    by_lower = {each.lower(): each for each in known}
    nearest = get_close_matches(str(name).lower(), by_lower, 1, cutoff=0.5)
    listed = ", ".join(each if each.isidentifier() else quoted(each) for each in by_lower.values())
    return SettingError(
        f"there is no {what} {quoted(name)}. "
        + (f"Did you mean {quoted(by_lower[nearest[0]])}? " if nearest else "")
        + (f"The choices are {listed}." if by_lower else "Leave it out.")
    )
