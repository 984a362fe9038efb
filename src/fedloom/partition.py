"""Ways to partition one data set among clients. Each gives every row to exactly one.

`Shards`, `Classes` and `Dirichlet` go by each row's class. With several labels a row, that is the rarest that it has.
A quantity is cut into `bins` ranges of equally many rows: by default 10, unless it has whole numbers or few values.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fedloom.data.examples import Array, Examples, count_rows, real_rows
from fedloom.data.labels import classes_of, groups_of, rows_by_code, strata_of
from fedloom.data.limits import client_count
from fedloom.data.source import as_id
from fedloom.data.splits import apportion, counts_or_fractions
from fedloom.errors import DataError, SettingError, quoted, real_number, whole_number
from fedloom.seeds import rng

__all__ = ["IID", "ByColumn", "Classes", "Contiguous", "Dirichlet", "Like", "Partitioner", "Shards", "Sizes"]


@runtime_checkable
class Partitioner(Protocol):
    """Anything with this `split` method can be given as `partition=`."""

    def split(self, examples: Examples, seed: int) -> dict[str, Array]:
        """Each client's id, and the numbers of its rows."""
        ...


@dataclass(frozen=True)
class IID:
    """Rows at random. The clients' sizes differ by one at most."""

    num_clients: int

    def __post_init__(self) -> None:
        client_count(self.num_clients)

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        order = rng(seed, "partition").permutation(_enough_rows(examples, self.num_clients, self))
        return _numbered(np.array_split(order, self.num_clients))


@dataclass(frozen=True)
class Contiguous:
    """Consecutive slices, in the data's own order. The clients' sizes differ by one at most."""

    num_clients: int

    def __post_init__(self) -> None:
        client_count(self.num_clients)

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        order = np.arange(_enough_rows(examples, self.num_clients, self))
        return _numbered(np.array_split(order, self.num_clients))


@dataclass(frozen=True)
class Sizes:
    """Rows at random, to clients of the sizes given.

    Ints are counts, and must add up to the data's rows. Floats are shares, in proportion to their sum.
    """

    sizes: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", counts_or_fractions(self.sizes))
        if not 0 < sum(self.sizes) < float("inf"):
            raise SettingError(f"sizes must add up to a number above 0, not {sum(self.sizes)}.")

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        rows, counts = count_rows(examples), np.array(self.sizes)
        if counts.dtype.kind == "f":
            counts = apportion(rows, counts)
        elif counts.sum() != rows:
            raise SettingError(
                f"sizes adds up to {counts.sum():,}, but the data has {rows:,} rows. "
                "Make the counts add up, or write them as floats to have them taken as shares."
            )
        return _numbered(np.split(rng(seed, "partition").permutation(rows), np.cumsum(counts)[:-1]))


@dataclass(frozen=True)
class ByColumn:
    """One client for each value of a column, which is its id. Clients and rows keep the data's order."""

    name: str

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        values, codes = groups_of(examples, self.name, "ByColumn", "name")
        try:
            ids = [str(value) if isinstance(value, bool) else as_id(value) for value in values]
        except DataError as error:
            raise DataError(f"ByColumn: {quoted(self.name)}: {error}") from None
        if "" in ids:
            raise DataError(
                f"ByColumn: {quoted(self.name)} has empty values. Drop those rows, or fill them in."
            )
        clients = zip(ids, rows_by_code(codes, len(ids)), strict=True)
        return dict(sorted(clients, key=lambda client: client[1][0]))


@dataclass(frozen=True)
class Shards:
    """Sort by label, cut into equal shards, and give each client some at random (McMahan et al., 2017).

    A shard may straddle two classes. `Classes` fixes the number of classes instead.
    """

    num_clients: int
    shards_per_client: int
    _: KW_ONLY
    label: str = "y"
    bins: int | None = None

    def __post_init__(self) -> None:
        client_count(self.num_clients)
        whole_number("shards_per_client", self.shards_per_client)

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        shards = self.num_clients * self.shards_per_client
        rows, draws = _enough_rows(examples, shards, self), rng(seed, "partition")
        _, codes = strata_of(examples, self.label, "Shards", self.bins)
        owner_of_shard = draws.permutation(shards) // self.shards_per_client
        owners = np.empty(rows, np.intp)
        owners[np.lexsort((draws.random(rows), codes))] = owner_of_shard[np.arange(rows) * shards // rows]
        return _numbered(rows_by_code(owners, self.num_clients, draws.permutation(rows)))


@dataclass(frozen=True)
class Classes:
    """Each client holds exactly `classes_per_client` classes. A class is shared evenly by its holders."""

    num_clients: int
    classes_per_client: int
    _: KW_ONLY
    label: str = "y"
    bins: int | None = None

    def __post_init__(self) -> None:
        client_count(self.num_clients)
        whole_number("classes_per_client", self.classes_per_client)

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        rows, draws = count_rows(examples), rng(seed, "partition")
        values, codes = strata_of(examples, self.label, "Classes", self.bins)
        places = self._places(np.bincount(codes), draws)
        holders: list[list[int]] = [[] for _ in values]
        for client in draws.permutation(self.num_clients):
            # Taking the classes with the most places left never strands a later client.
            chosen = np.argsort(draws.random(len(values)) - places)[: self.classes_per_client]
            places[chosen] -= 1
            for code in chosen:
                holders[code].append(client)
        owners = np.empty(rows, np.intp)
        of_class = rows_by_code(codes, len(values), draws.permutation(rows))
        for members, clients in zip(of_class, holders, strict=True):
            owners[members] = np.resize(clients, len(members))
        return _numbered(rows_by_code(owners, self.num_clients, draws.permutation(rows)))

    def _places(self, class_sizes: Array, draws: np.random.Generator) -> Array:
        """How many clients hold each class: as even as can be, and at least one row for each holder."""
        wanted, limits = self.num_clients * self.classes_per_client, np.minimum(class_sizes, self.num_clients)
        if wanted < len(limits):
            raise SettingError(
                f"{self!r} has room for {wanted} classes, but the data has {len(limits)}. "
                "Raise num_clients or classes_per_client."
            )
        if wanted > limits.sum():
            raise SettingError(
                f"{self!r} cannot be met by {class_sizes.sum():,} rows in {len(limits)} classes. "
                "Lower classes_per_client or num_clients."
            )
        # Offer every class its first place, then its second, and so on.
        codes = np.repeat(np.arange(len(limits)), limits)
        ranks = np.concatenate([np.arange(limit) for limit in limits])
        taken = np.argsort(ranks + draws.random(len(ranks)))[:wanted]
        return np.bincount(codes[taken], minlength=len(limits))


@dataclass(frozen=True)
class Like:
    """Share each class among the clients of another federation, in the proportions in which they hold it.

    This gives every client a test set like its training set. A class that no client holds is shared in
    proportion to the clients' sizes. Synthetic rows in `clients` are not counted.
    """

    clients: Mapping[str, Examples]
    _: KW_ONLY
    label: str = "y"

    def __post_init__(self) -> None:
        if not isinstance(self.clients, Mapping):
            raise SettingError(f"Like takes the federation to imitate, not {type(self.clients).__name__}.")

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        rows, draws = count_rows(examples), rng(seed, "partition")
        values, codes = classes_of(examples, self.label, "Like")
        holdings = self._holdings()
        if not holdings.keys() & set(values):
            raise DataError(
                f"Like: no label in {quoted(self.label)} is one that the clients hold. "
                "Write the labels of both data sets in the same way."
            )
        everything = [holding for held in holdings.values() for holding in held]
        owners = np.empty(rows, np.intp)
        of_class = rows_by_code(codes, len(values), draws.permutation(rows))
        for value, members in zip(values, of_class, strict=True):
            clients, counts = np.array(holdings.get(value, everything)).T
            owners[members] = clients[_owners(len(members), counts, draws)]
        parts = rows_by_code(owners, len(self.clients), draws.permutation(rows))
        return dict(zip(self.clients, parts, strict=True))

    def _holdings(self) -> dict[Any, list[tuple[int, int]]]:
        """For each label, the position of every client that has it, with its count."""
        holdings = defaultdict(list)
        for position, (client_id, examples) in enumerate(self.clients.items()):
            if not count_rows(examples):
                continue  # It may have no columns either.
            values, codes = classes_of(real_rows(examples), self.label, f"Like: client {quoted(client_id)}")
            for value, count in zip(values, np.bincount(codes).tolist(), strict=True):
                holdings[value].append((position, count))
        return holdings


@dataclass(frozen=True)
class Dirichlet:
    """Share each class among the clients in proportions drawn from Dirichlet(alpha, ..., alpha).

    A small `alpha` leaves a client few classes, and a large one comes close to IID. Sizes vary too: a client
    left with fewer than `min_size` rows is topped up from those with rows to spare, without drawing again.

    With `equal_sizes`, each client instead draws its own mix of classes and takes an equal share of the rows
    in that mix. `alpha` is then the concentration of a class of average size.
    """

    num_clients: int
    alpha: float
    _: KW_ONLY
    min_size: int = 1
    equal_sizes: bool = False
    label: str = "y"
    bins: int | None = None

    def __post_init__(self) -> None:
        client_count(self.num_clients)
        real_number("alpha", self.alpha, ends="()")
        whole_number("min_size", self.min_size, 0)

    def split(self, examples: Examples, seed: int = 0) -> dict[str, Array]:
        rows, draws = _enough_rows(examples, self.num_clients * self.min_size, self), rng(seed, "partition")
        values, codes = strata_of(examples, self.label, "Dirichlet", self.bins)
        of_class = rows_by_code(codes, len(values), draws.permutation(rows))
        # Past these bounds the draws no longer change, and the arithmetic would overflow.
        alpha = min(max(float(self.alpha), 1e-100), 1e100)
        owners = np.empty(rows, np.intp)
        if self.equal_sizes:
            _fill_clients(owners, of_class, self.num_clients, alpha, draws)
        else:
            for members in of_class:
                shares = _proportions(_log_gamma(np.full(self.num_clients, alpha), draws))
                owners[members] = _owners(len(members), shares, draws)
            _top_up(owners, codes, self.num_clients, self.min_size, draws)
        return _numbered(rows_by_code(owners, self.num_clients, draws.permutation(rows)))


def _log_gamma(shapes: Array, draws: np.random.Generator) -> Array:
    """Logarithms of Gamma draws, which for a small shape would themselves all round to zero."""
    # Gamma(a) is distributed as Gamma(a + 1) * Uniform ** (1 / a).
    return np.asarray(np.log(draws.gamma(shapes + 1)) - draws.exponential(size=len(shapes)) / shapes)


def _proportions(logarithms: Array) -> Array:
    weights = np.exp(logarithms - logarithms.max())
    return np.asarray(weights / weights.sum())


def _top_up(owners: Array, codes: Array, clients: int, min_size: int, draws: np.random.Generator) -> None:
    lacking = np.maximum(min_size - np.bincount(owners, minlength=clients), 0)
    if not lacking.any():
        return
    held = rows_by_code(owners, clients, draws.permutation(len(owners)))
    moved = draws.choice(np.concatenate([rows[min_size:] for rows in held]), lacking.sum(), replace=False)
    # In order of class, so that a client that is topped up gets few classes, like the others.
    receivers = draws.permutation(clients)
    owners[moved[np.argsort(codes[moved], kind="stable")]] = np.repeat(receivers, lacking[receivers])


def _fill_clients(
    owners: Array, of_class: list[Array], clients: int, alpha: float, draws: np.random.Generator
) -> None:
    left = np.array([len(members) for members in of_class])
    for client in draws.permutation(clients):
        wanted = len(owners) // clients + int(client < len(owners) % clients)
        if not wanted:
            continue
        # Centring the mix on what is left keeps the last clients from being stuck with the remains.
        log_mix = _log_gamma(alpha * len(left) * np.maximum(left, 1) / left.sum(), draws)
        while wanted:  # Each pass fills the client or empties a class.
            available = np.flatnonzero(left)
            counts = np.minimum(draws.multinomial(wanted, _proportions(log_mix[available])), left[available])
            for code, count in zip(available[counts > 0], counts[counts > 0], strict=True):
                owners[of_class[code][left[code] - count : left[code]]] = client
            left[available] -= counts
            wanted -= counts.sum()


def _owners(total: int, weights: Array, draws: np.random.Generator) -> Array:
    """An owner for each of `total` things. Shares are rounded up or down at random, without bias."""
    ends = np.cumsum(weights, dtype=np.float64)
    points = (np.arange(total) + draws.random()) / max(total, 1) * ends[-1]
    owners: Array = np.searchsorted(ends, np.minimum(points, np.nextafter(ends[-1], 0)), side="right")
    return owners


def _enough_rows(examples: Examples, needed: int, partitioner: object) -> int:
    """The number of rows, which must be at least `needed`."""
    rows = count_rows(examples)
    if rows < needed:
        raise SettingError(
            f"{partitioner!r} needs at least {needed:,} rows, but the data has {rows:,}. "
            "Ask for fewer clients."
        )
    return rows


def _numbered(parts: Iterable[Array]) -> dict[str, Array]:
    """The parts as clients "0", "1" and so on."""
    return {str(number): rows for number, rows in enumerate(parts)}
