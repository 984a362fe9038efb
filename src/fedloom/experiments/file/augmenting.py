"""The `[[augment]]` tables, whose steps may need a seed's pool, or a generator of its pool or its clients."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

import fedloom as fl
from fedloom.augment import ranges
from fedloom.augment.pipeline import schedule
from fedloom.data.federation import Federation
from fedloom.errors import SettingError, quoted, real_number
from fedloom.experiments.data import as_federation, rows_by_client
from fedloom.experiments.file.building import Builder, parameters_of, typed
from fedloom.experiments.file.catalogue import catalogue, is_code, kinds_for, path_in
from fedloom.experiments.messages import at, call, unknown
from fedloom.experiments.pool import Pool, is_private

_SUPPLIED = ("pool", "clients", "like", "out", "progress")
_TEN_CLASSES = ("fashion_mnist", "fashion_mnist_sample", "mnist", "cifar10")
"""Data sets that come as plain examples, and so cannot name their classes."""


def augmentation(builder: Builder, tables: dict[str, Any], parts: dict[str, Any]) -> Any:
    """A file's steps; or a function from the pool and the clients to them, if one needs those."""
    listed = given if isinstance(given := tables.get("augment", []), list) else [given]
    count = 10 if typed(tables["data"], "data")[0] in _TEN_CLASSES else None
    trial = _Steps(builder.folder, builder.may_run_code, parts["train"], parts.get("pool") is not None, count)
    tried = trial.all(listed)

    def steps(pool: Pool, clients: Federation) -> list[Any]:
        return replace(trial, pool=pool, data=clients).all(listed)

    return steps if trial.put_off else tried


@dataclass(frozen=True)
class _Steps(Builder):
    """With no `pool` yet, placeholders stand in, so that every step's keys are checked before any training."""

    data: Any = None
    has_pool: bool = False
    num_classes: int | None = None
    pool: Pool | None = None
    put_off: set[str] = field(default_factory=set)
    """The keys that got a placeholder."""

    def all(self, tables: list[Any]) -> list[Any]:
        kinds = kinds_for(get_args(fl.augment.Step), "augment")
        made = [self.make(each, f"augment.{i}", ["augment"], kinds) for i, each in enumerate(tables)]
        with at("augment"):
            schedule(made)
        return made

    def supplied(self, maker: Any, key: str) -> dict[str, Any]:
        if maker is not fl.augment.Share:
            return {}
        self._need_pool(key)
        self.put_off.add(key)
        return {"pool": self.pool.examples if self.pool else {"x": np.zeros((1, 1)), "y": np.zeros(1, int)}}

    def value(self, value: Any, hint: Any, key: str, namespaces: Any = ()) -> Any:
        if not key.endswith(".generator") or not isinstance(value, str | dict):
            return super().value(value, hint, key, namespaces)
        name, given = typed(value, key)
        if is_code(name):
            return super().value(value, hint, key, namespaces)
        if name in (kinds := catalogue(["generators"])):
            return self._trained(kinds[name], given, key)
        with at(key):
            if isinstance(value, str) and (path := path_in(self.folder, value)).is_file():
                return fl.generative.Generator.load(path)
            if isinstance(value, str) and not value.isidentifier():
                raise SettingError(
                    f"there is no file {quoted(path)}. To train one, write {', '.join(kinds)}."
                )
            raise unknown("generator", name, kinds)

    def _trained(self, kind: Any, given: dict[str, Any], key: str) -> Any:
        builder = Builder(self.folder, self.may_run_code)
        on = builder.value(given.pop("on", "pool"), Literal["pool", "clients"], f"{key}.on")
        parameters = parameters_of(kind.train if on == "pool" else kind.train_federated, but=_SUPPLIED)
        for name in parameters_of(kind.train_federated, but=[*_SUPPLIED, *parameters]):
            if name in given:
                raise SettingError(
                    f'{key}: {quoted(name)} is for training on the clients. Add on = "clients".'
                )
        settings = builder.arguments(given, parameters, key)
        if on == "pool":
            # The clients' rows are never read unless the file says so.
            self._need_pool(key, ' Or train it on the clients\' own rows, with on = "clients".')
        with at(key):
            if is_private(settings):
                settings |= self._public(settings)
            if self.pool is not None:
                settings = {"seed": self.pool.seed} | settings
                if on == "clients":
                    return call(kind.__name__, kind.train_federated, self.data, **settings)
                if kind is fl.generative.ConditionalGAN:
                    return call(kind.__name__, self.pool.gan, **settings)
                return call(kind.__name__, kind.train, self.pool.examples, **settings)
        self.put_off.add(key)
        return lambda labels, rng: labels

    def _public(self, settings: dict[str, Any]) -> dict[str, Any]:
        """What a private generator may not read from the clients, where the file leaves it out."""
        clients, found = as_federation(self.data), dict[str, Any]()
        for name, most in ("epsilon", math.inf), ("delta", 1):
            if settings.get(name) is not None:
                real_number(name, settings[name], 0, most, ends="()")
        if settings.get("labels") is None:
            count = len(clients.classes or ()) or self.num_classes
            if not count or settings.get("label", "y") != "y":
                raise SettingError(
                    "the data does not name its classes, and under privacy they cannot be read from the clients. "
                    "List them, as in labels = [0, 1, 2]."
                )
            found["labels"] = range(count)
        if settings.get("value_range") is None:
            first = next(rows_by_client(clients), {}).get(settings.get("column", "x"))
            if first is not None and first.ndim > 2 and settings.get("kind") != "table":
                found["value_range"] = ranges.range_of(first, None)
            elif not self.has_pool:
                raise SettingError(
                    "under privacy the range of the values cannot be read from the clients. For a table, set some "
                    "public rows aside, as in pool = 1000. For flat images, give value_range = [0, 255]."
                )
            elif self.pool is not None:
                found["like"] = self.pool.examples
        return found

    def _need_pool(self, key: str, otherwise: str = "") -> None:
        if not self.has_pool:
            raise SettingError(
                f"{key}: it needs a pool. Set some rows aside in [data], as in pool = 1000.{otherwise}"
            )
