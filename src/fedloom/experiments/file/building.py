"""A table with a `type` is a call: the type names a constructor, and the other keys are its arguments."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ForwardRef, Literal, Union, get_args, get_origin

from fedloom.errors import SettingError, name_of, quoted
from fedloom.experiments.file.catalogue import (
    NAMESPACES,
    catalogue,
    is_code,
    kinds_for,
    makes,
    path_in,
    public,
    run_code,
)
from fedloom.experiments.messages import at, call, unknown
from fedloom.training.clock import Clock

_KINDS: dict[Any, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    str | os.PathLike: ((str,), "text in quotes"),
    NoneType: ((), '"none"'),
    Mapping: ((dict,), "a table"),
    Iterable: ((list,), "a list"),
}
"""For an annotation's class, the TOML values that it takes and their name. The first that fits counts."""


def parameters_of(function: Callable[..., Any], *, but: Iterable[str] = ()) -> dict[str, Parameter]:
    return {name: each for name, each in inspect.signature(function).parameters.items() if name not in but}


@dataclass(frozen=True)
class Builder:
    """Paths start from `folder`. A `key` is a dotted path through the file, for messages."""

    folder: Path
    may_run_code: bool = True

    def make(
        self, table: Any, key: str, namespaces: Sequence[str], kinds: Sequence[type] | None = None
    ) -> Any:
        """The object that a table describes, of one of `kinds`. A bare name is a table with only a type."""
        if is_code(table):
            return self.code(table, key)
        kind, given = typed(table, key)
        maker = self.maker(kind, key, namespaces, kinds)
        supplied = self.supplied(maker, key)
        arguments = self.arguments(given, parameters_of(maker, but=supplied), key, namespaces)
        with at(key):
            if maker is Clock and isinstance(arguments.get("table"), str):
                arguments["table"] = path_in(self.folder, arguments["table"])
            return call(name_of(maker), maker, **arguments, **supplied)

    def supplied(self, maker: Callable[..., Any], key: str) -> dict[str, Any]:
        """The arguments that a file does not give."""
        return {}

    def maker(
        self, name: str, key: str, namespaces: Sequence[str], kinds: Sequence[type] | None = None
    ) -> Callable[..., Any]:
        if is_code(name):
            if not callable(found := self.code(name, f"{key}.type")):
                raise SettingError(f"{key}.type: {quoted(name)} is not a function or a class.")
            return found  # type: ignore[no-any-return]
        if name not in (known := catalogue(namespaces)):
            fitting = [each for each, maker in known.items() if kinds is None or makes(maker, kinds)]
            raise SettingError(f'{key}.type: {unknown("type", name, fitting)} Your own is "file.py:name".')
        return known[name]

    def code(self, reference: str, key: str) -> Any:
        with at(key):
            if not self.may_run_code:
                raise SettingError(
                    f"{quoted(reference)} is code, which a folder may not run. Name the file instead."
                )
            return run_code(reference, self.folder)

    def arguments(
        self, given: Any, parameters: Mapping[str, Parameter], key: str, namespaces: Sequence[str] = ()
    ) -> dict[str, Any]:
        """A table's values, checked against the parameters and built."""
        if not isinstance(given, dict):
            raise SettingError(f"{key}: it must be a table, not {given!r}.")
        named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        with at(key):
            for name in given:
                if name not in named and not takes_any:
                    raise unknown("key", name, named)
            for name, parameter in named.items():
                if name not in given and parameter.default is parameter.empty:
                    raise SettingError(f"the key {quoted(name)} is missing.")
        return {
            name: self.value(
                value, named[name].annotation if name in named else Any, f"{key}.{name}", namespaces
            )
            for name, value in given.items()
        }

    def value(self, value: Any, hint: Any, key: str, namespaces: Sequence[str] = ()) -> Any:
        """`namespaces` are those of the enclosing call, where a type is looked for first if `hint` names none."""
        choices, own = _choices(hint), _namespaces_of(hint)
        kinds = kinds_for(choices if own else [], key)
        # TOML has no null, so "none" stands for it where no other text could be meant.
        if value == "none" and NoneType in choices and not _fits(value, choices):
            return None
        if is_code(value) or (isinstance(value, dict) and "type" in value):
            return self.make(value, key, own or [*namespaces, *NAMESPACES], kinds)
        if isinstance(value, dict | str) and own and str not in choices:
            return self.make(value, key, own, kinds)
        with at(key):
            check(value, hint)
        match value, [get_args(each) for each in choices if type(value) in _kind(each)[0]]:
            case list(), hints:
                item = hints[0][0] if len(hints) == 1 == len(hints[0]) else Any
                return [self.value(each, item, f"{key}.{i}", namespaces) for i, each in enumerate(value)]
            case dict(), [(_, item)] if _namespaces_of(item):
                return {name: self.value(each, item, f"{key}.{name}") for name, each in value.items()}
        return value


def typed(table: Any, key: str) -> tuple[str, dict[str, Any]]:
    """A table's type, and its other keys."""
    if isinstance(table, str):
        return table, {}
    if not isinstance(table, dict) or not isinstance(table.get("type"), str):
        raise SettingError(f'{key}: it must be a table with a type, as in type = "Name", not {table!r}.')
    return table["type"], {name: value for name, value in table.items() if name != "type"}


def check(value: Any, hint: Any) -> None:
    """Refuse a plain value of the wrong kind. Python itself would take the text "false" for true."""
    if _fits(value, choices := _choices(hint)):
        return
    if (words := _literals(choices)) and isinstance(value, str):
        raise unknown("choice", value, map(str, words))
    kinds = dict.fromkeys(_kind(each)[1] for each in choices)
    raise SettingError(f"it must be {', or '.join(kinds)}, not {value!r}.")


def _choices(hint: Any) -> list[Any]:
    """The alternatives of a union."""
    if get_origin(hint) in (Union, UnionType):
        return [each for part in get_args(hint) for each in _choices(part)]
    return [Any if hint in (Parameter.empty, object) or isinstance(hint, str | ForwardRef) else hint]


def _namespaces_of(hint: Any) -> list[str]:
    """Those that make a class among the alternatives public."""
    classes = [each for each in _choices(hint) if inspect.isclass(each)]
    return [
        namespace for namespace in NAMESPACES if any(each in classes for each in public(namespace).values())
    ]


def _literals(choices: list[Any]) -> list[Any]:
    return [word for each in choices if get_origin(each) is Literal for word in get_args(each)]


def _fits(value: Any, choices: list[Any]) -> bool:
    return Any in choices or value in _literals(choices) or any(type(value) in _kind(c)[0] for c in choices)


def _kind(hint: Any) -> tuple[tuple[type, ...], str]:
    origin = get_origin(hint) or hint
    if origin is Literal:
        return (), ", or ".join(f'"{word}"' for word in get_args(hint))
    if origin is Callable:
        return (), '"file.py:function"'
    fitting = (kind for base, kind in _KINDS.items() if inspect.isclass(origin) and issubclass(origin, base))
    return next(fitting, ((), "a table with a type"))
