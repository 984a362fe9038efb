"""What an arm's steps are made from: a seed's public rows, and generators that are trained once and kept."""

import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from filelock import FileLock

from fedloom import seeds
from fedloom.aggregate.function import as_aggregator
from fedloom.aggregate.privacy import noise_in
from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.engines.global_seeds import seeded_globals
from fedloom.errors import SettingError, name_of
from fedloom.experiments.messages import call
from fedloom.runs.fingerprints import digest, digest_of
from fedloom.runs.keeping import kept_by
from fedloom.runs.settings import describe, has_foreign_code

if TYPE_CHECKING:
    from fedloom.generative import ConditionalGAN

Protected: TypeAlias = Callable[[], tuple[Federation, Examples | None]]
"""Gives a table's clients and pool, with gaps that hold nothing of the clients' own."""

_NO_BEARING = ("progress", "workers")


class Pool:
    """A seed's public rows, if any, the same for every arm and condition.

    Attributes:
        seed: The run's, for a generator's `seed=`.
    """

    def __init__(self, examples: Examples | None, seed: int, folder: Path | None) -> None:
        self._examples, self.seed, self._folder = examples, seed, folder
        self._unsaved: dict[str, Any] = {}
        self._is_shared = False
        self._sources: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    @property
    def examples(self) -> Examples:
        """The rows, for `Share` or a generator's `train`."""
        if self._examples is None:
            raise SettingError("A step needs a pool. Set some rows aside, as in pool = 1000.")
        return self._examples

    def gan(self, **settings: Any) -> "ConditionalGAN":
        """`ConditionalGAN.train(examples, seed=seed, **settings)`."""
        from fedloom.generative import ConditionalGAN

        settings = {"seed": self.seed} | settings
        name = f"seed-{self.seed}-{digest([self.examples, settings])}.safetensors"  # As 0.1 stored it.
        if self._folder is not None and (self._folder / name).is_file():
            return replace(ConditionalGAN.load(self._folder / name), trained_on="pool")
        if self._folder is not None and any(self._folder.glob("seed-*.safetensors")):
            # The folder's GANs from 0.1 are dense, and an arm's mean must not mix two kinds of network.
            settings = {"networks": "dense"} | settings
        return ConditionalGAN.train(self.examples, **settings)

    def rows_of(self, generator: Any) -> Any:
        """What an arm's function trained it on, or None if it came from elsewhere."""
        return self._sources.get(generator)

    def keep(self) -> None:
        """Save the generators so far. Until then nothing is written, since the folder may yet be refused."""
        while self._folder is not None and self._unsaved:
            name, generator = next(iter(self._unsaved.items()))
            if not (self._folder / name).is_file():
                generator.save(self._folder / name)
            del self._unsaved[name]

    def _trained(self, train: Callable[..., Any], kind: Any, rows: Any, settings: dict[str, Any]) -> Any:
        declared = describe([kind, *sorted(each for each in settings.items() if each[0] not in _NO_BEARING)])
        if has_foreign_code(declared):  # A kept generator would hide an edit to it.
            return train(kind, rows, **settings)
        key = digest([train.__name__, digest_of(rows), json.dumps(declared)])
        name = f"{kind.__name__}-seed-{self.seed}-{key}.safetensors"
        if self._folder is not None and self._is_shared:
            # One process trains it for all: a private one would differ each time, and spend its epsilon again.
            self._folder.mkdir(exist_ok=True)
            with FileLock(self._folder / f".{key}.lock"):
                if not (self._folder / name).is_file():
                    train(kind, rows, **settings).save(self._folder / name)
        if self._folder is not None and (self._folder / name).is_file():
            return kind.load(self._folder / name)
        if name not in self._unsaved:
            # Through a file, so that the run has to the last bit what a resume will load.
            with TemporaryDirectory() as scratch:
                train(kind, rows, **settings).save(Path(scratch, name))
                self._unsaved[name] = kind.load(Path(scratch, name))
        return self._unsaved[name]


def steps_from(
    function: Callable[..., Any], pool: Pool, clients: Federation, protected: Protected | None
) -> Any:
    """Call an arm's function, as each resume and export will again."""

    def keeper(train: Callable[..., Any], kind: Any, rows: Any, settings: dict[str, Any]) -> Any:
        if protected is not None and is_private(settings):
            # With no privacy in the run, the clients' exact means fill a table's gaps, in the pool too.
            safe, public = protected()
            if rows is not clients and digest_of(safe) != digest_of(clients):
                raise SettingError(
                    "The table's gaps hold exact means over all clients, which no epsilon covers. Train the "
                    "generator on the clients as they came, or give from_table a constant fill=."
                )
            rows = safe if rows is clients else rows
            if public is not None and settings.get("like") is pool.examples:
                settings = settings | {"like": public}
        generator = pool._trained(train, kind, rows, settings)
        pool._sources[generator] = rows
        return generator

    given = {"pool": pool, "clients": clients} if takes_clients(function) else {"pool": pool}
    where = f"augment: {name_of(function)}({', '.join(given)})"
    # What it draws from a global generator must repeat, and must not move what a later arm draws.
    with kept_by(keeper), seeded_globals(seeds.integer(pool.seed, "augment/make")):
        steps = call(where, function, *given.values())
        return call(where, list, steps) if isinstance(steps, Iterator) else steps


def takes_clients(function: Callable[..., Any]) -> bool:
    """A parameter with a default, as in `lambda pool, count=count`, is the function's own."""
    signature = inspect.signature(function)
    for given in ["pool"], ["pool", "clients"]:
        try:
            signature.bind(*given)
        except TypeError:
            continue
        return len(given) == 2
    raise SettingError(
        "augment must be a list of steps, or a function of (pool) or (pool, clients) that gives one. "
        f"{name_of(function)} takes {signature}."
    )


def is_private(settings: dict[str, Any]) -> bool:
    """Of a generator's settings."""
    aggregator = settings.get("aggregator")
    is_noised = aggregator is not None and noise_in(as_aggregator("aggregator", aggregator)) is not None
    return is_noised or settings.get("epsilon") is not None
