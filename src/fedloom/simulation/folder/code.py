"""Notices that a function of the user's has been edited, though its name is the same.

That is a warning and no refusal, because mending the function that crashed is how a run goes on.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from fedloom.simulation.folder.fingerprints import digest

KEY = "<code>"
_METHODS = ("__call__", "call", "forward")


def note_on(thing: Any) -> dict[str, str]:
    """An entry for the description of a function or class, unless it is a library's."""
    candidates = [getattr(thing, name, None) for name in _METHODS] if isinstance(thing, type) else [thing]
    functions = (inspect.unwrap(getattr(each, "__func__", each)) for each in candidates if each is not None)
    facts = [list(_facts(each)) for each in functions if isinstance(each, FunctionType) and _is_users(each)]
    # Each version of Python compiles to other bytes.
    return {KEY: f"{sys.implementation.cache_tag} {digest(facts)}"} if facts else {}


def edited(kept: Any, asked: Any) -> list[str]:
    """The names of what has other code, in two descriptions that are otherwise the same."""
    if isinstance(kept, list) and isinstance(asked, list):
        return [name for pair in zip(kept, asked, strict=False) for name in edited(*pair)]
    if not (isinstance(kept, dict) and isinstance(asked, dict)):
        return []
    before, now = kept.get(KEY, "").split(), asked.get(KEY, "").split()
    own = [kept["kind"]] if before[:1] == now[:1] and before != now else []
    return own + [name for key in kept for name in edited(kept[key], asked.get(key))]


def _is_users(function: FunctionType) -> bool:
    return "-packages" not in function.__code__.co_filename and not f"{function.__module__}".startswith(
        "fedloom."
    )


def _facts(function: FunctionType) -> Iterator[Any]:
    """Its instructions, and the numbers and text that it takes from its defaults, its closure and its module."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    blocks = [function.__code__]
    for block in blocks:
        yield block.co_code, block.co_names
        blocks += [constant for constant in block.co_consts if isinstance(constant, CodeType)]
        values += [*block.co_consts, *map(function.__globals__.get, block.co_names)]
    yield [repr(value) for value in values if _is_plain(value)]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
