"""The errors and warnings that a user can act on."""

import inspect
import json
import numbers
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PureWindowsPath


class FedloomError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class DataError(FedloomError, ValueError):
    """A client, file or column cannot be used as it is."""


class SettingError(FedloomError, ValueError):
    """An argument, or a combination of arguments, is not valid."""


class ModelError(FedloomError, ValueError):
    """The model, its loss and the data do not fit together."""


class UnknownClientError(FedloomError, KeyError):
    """A federation has no client of this id."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return str(self.args[0])


class UserCodeError(FedloomError):
    """The user's own function raised an exception, which is this one's `__cause__`."""


class FedloomWarning(UserWarning):
    """The run goes on, but perhaps not as the user meant."""


def warn(message: str) -> None:
    """A `FedloomWarning` that points at the user's own line, however deep in fedloom it arises."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "fedloom":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FedloomWarning, stacklevel=level)


def quoted(text: object) -> str:
    """Text in double quotes, with control characters escaped so that it is safe in a terminal."""
    if type(text) is str and text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    # A Windows path cannot hold a quote, and has to be shown as the user would type it.
    escaped = f'"{text}"' if isinstance(text, PureWindowsPath) else json.dumps(str(text), ensure_ascii=False)
    if escaped.isprintable():
        return escaped
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in escaped)


def name_of(function: object) -> str:
    """What to call a user's function or callable object in a message."""
    return str(getattr(function, "__name__", type(function).__name__))


@contextmanager
def user_code(where: str, *, or_ours: bool = False) -> Iterator[None]:
    """Turn an exception from the user's code into a `UserCodeError` that begins with `where`.

    With `or_ours` the code may be fedloom's own, so a `FedloomError` keeps its kind.
    """
    try:
        yield
    except UserCodeError:
        raise
    except Exception as error:
        if or_ours and isinstance(error, FedloomError):
            raise type(error)(f"{where}: {error}") from error.__cause__
        raise UserCodeError(f"{where} raised {type(error).__name__}: {error}") from error


def whole_number(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """`value` as an int, or a `SettingError` that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise SettingError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise SettingError(f"{name} is {int(value):,}, and the limit is {maximum:,}.")
    return int(value)


def real_number(
    name: str, value: object, low: float = 0.0, high: float = float("inf"), *, ends: str = "[)"
) -> float:
    """`value` as a float in the interval from `low` to `high`, whose brackets are `ends`."""
    if not isinstance(value, bool) and isinstance(value, numbers.Real):
        number = float(value)
        above = number >= low if ends[0] == "[" else number > low
        below = number <= high if ends[1] == "]" else number < high
        if above and below:
            return number
    raise SettingError(f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}.")
