"""A table with a `type` is a call: the type names a constructor, and the other keys are its arguments."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any

from fedloom.augment import Share
from fedloom.errors import FedloomError, SettingError, name_of, quoted, user_code
from fedloom.experiments.file import hints
from fedloom.experiments.file.catalogue import ROOMS, catalogue, is_code, path_in, run_code
from fedloom.experiments.file.text import Table
from fedloom.experiments.names import unknown
from fedloom.experiments.pool import Pool

_GAN = "ConditionalGAN"


@contextmanager
def at(place: str) -> Iterator[None]:
    """Begin the message of any error with where it is."""
    try:
        yield
    except FedloomError as error:
        error.args = (f"{place}: {error}" if place else str(error),)
        raise


@dataclass(frozen=True)
class Builder:
    """Paths start from `folder`. A `key` is a dotted path through the file, for messages."""

    folder: Path
    pool: Pool | None = None
    may_run_code: bool = True

    def make(self, table: Any, key: str, rooms: Sequence[str]) -> Any:
        """The object that a table describes. A bare name is a table with only a type."""
        if is_code(table):
            return self.code(table, key)
        table = self.typed(table, key)
        if table["type"] == _GAN and self.pool is not None:
            return self._gan(table, key, self.pool)
        maker = self.maker(table["type"], key, rooms)
        given = {name: value for name, value in table.items() if name != "type"}
        parameters = dict(inspect.signature(maker).parameters)
        supplied = {}
        if maker is Share and self.pool is not None:
            del parameters["pool"]
            with at(key):
                supplied["pool"] = self.pool.examples
        arguments = self.arguments(given, parameters, key, rooms)
        with at(key):
            return call(maker, arguments | supplied)

    def typed(self, table: Any, key: str) -> Table:
        table = {"type": table} if isinstance(table, str) else table
        if not isinstance(table, dict) or not isinstance(table.get("type"), str):
            raise SettingError(f'{key}: it must be a table with a type, as in type = "Name", not {table!r}.')
        return table

    def maker(self, name: str, key: str, rooms: Sequence[str]) -> Callable[..., Any]:
        if is_code(name):
            if not callable(found := self.code(name, f"{key}.type")):
                raise SettingError(f"{key}.type: {quoted(name)} is not a function or a class.")
            return found  # type: ignore[no-any-return]
        if name not in (known := catalogue(rooms)):
            raise SettingError(f'{key}.type: {unknown("type", name, known)} Your own is "file.py:name".')
        return known[name]

    def code(self, reference: str, key: str) -> Any:
        with at(key):
            if not self.may_run_code:
                raise SettingError(
                    f"{quoted(reference)} is code, which a folder may not run. Name the file instead."
                )
            return run_code(reference, self.folder)

    def arguments(
        self, given: Any, parameters: Mapping[str, Parameter], key: str, rooms: Sequence[str] = ()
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
            name: self.value(value, named[name].annotation if name in named else Any, f"{key}.{name}", rooms)
            for name, value in given.items()
        }

    def value(self, value: Any, hint: Any, key: str, rooms: Sequence[str] = ()) -> Any:
        """`rooms` are those of the enclosing call, where a type is looked for first if `hint` names none."""
        own = hints.rooms_in(hint, ROOMS)
        if hints.means_none(value, hint):
            return None
        if key.endswith(".generator") and isinstance(value, str) and not is_code(value) and value != _GAN:
            return self._saved_generator(value, key)
        if is_code(value) or (isinstance(value, dict) and "type" in value):
            return self.make(value, key, own or [*rooms, *ROOMS])
        if isinstance(value, dict | str) and (value == _GAN or (own and str not in hints.choices(hint))):
            return self.make(value, key, own)
        with at(key):
            hints.check(value, hint)
        if isinstance(value, list):
            return [
                self.value(each, hints.item_of(hint), f"{key}.{i}", rooms) for i, each in enumerate(value)
            ]
        return value

    def _gan(self, table: Table, key: str, pool: Pool) -> Any:
        from fedloom.generative import ConditionalGAN

        parameters = dict(inspect.signature(ConditionalGAN.train).parameters)
        del parameters["pool"], parameters["progress"]
        settings = self.arguments(
            {name: each for name, each in table.items() if name != "type"}, parameters, key
        )
        with at(key):
            return pool.gan(**settings)

    def _saved_generator(self, text: str, key: str) -> Any:
        from fedloom.generative import ConditionalGAN

        with at(key):
            if not (path := path_in(self.folder, text)).is_file():
                raise SettingError(
                    f'there is no file {quoted(path)}. To train one on the pool, write "{_GAN}".'
                )
            return ConditionalGAN.load(path)


def call(maker: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Whatever goes wrong in it becomes a `FedloomError`, since the values came from the user."""
    try:
        return maker(**arguments)
    except FedloomError:
        raise
    except Exception:
        with user_code(name_of(maker)):
            raise
