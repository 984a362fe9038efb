"""A lazy, immutable mapping from client id to examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from fedloom.data import fills
from fedloom.data.describe import Description, as_html, describe
from fedloom.data.examples import Array, Examples, copy, count_rows, join
from fedloom.data.labels import as_classes
from fedloom.data.source import Ids, SchemaCheck, Source, as_id
from fedloom.data.splits import GroupSplit, RowSplit, Side, disjoint_parts
from fedloom.data.times import TIME, Period
from fedloom.data.views import Cached, Mapped, Selected, check_function, lock_of, with_source
from fedloom.data.windows import Windows, windows_in
from fedloom.errors import (
    DataError,
    SettingError,
    UnknownClientError,
    name_of,
    quoted,
    real_number,
    user_code,
    whole_number,
)
from fedloom.seeds import rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Federation(Mapping[str, Examples]):
    """Clients by id. A client is read when it is asked for, and what comes back is the caller's own copy.

    It is an immutable mapping, made by `from_arrays`, `from_table`, `load` and their like. It equals only
    itself: comparing by value would read every client.

    Attributes:
        encoding: How a table or an image folder became columns, as JSON values, for `like=`. Views and
            saved copies keep it.
    """

    def __init__(
        self,
        source: Source,
        *,
        classes: Sequence[str] | None = None,
        encoding: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(classes, str | Mapping | set):
            raise SettingError("classes must be a list of names, in the order of their numbers in y.")
        self.source = source
        self.encoding = encoding
        self._classes = None if classes is None else tuple(map(str, classes))
        self._maps: tuple[Mapped, ...] = ()  # Those that may have changed the labels since they were named.

    @cached_property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the values of `y`, if any. Views and saved copies keep them, unless `map` changes `y`."""
        names = self._classes
        return names if names and all(each.keeps_labels(len(names)) for each in self._maps) else None

    @property
    def client_ids(self) -> Sequence[str]:
        """The ids, in order."""
        return self.source.ids

    def peek(self, client_id: str) -> Examples:
        """A client's examples without the copy. Do not write to them."""
        return self.source.read(self._known(client_id))

    def __getitem__(self, client_id: str) -> Examples:
        return copy(self.peek(client_id))

    def __contains__(self, client_id: object) -> bool:
        try:
            return as_id(client_id) in self.source.ids
        except DataError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.ids)

    def __len__(self) -> int:
        return len(self.source.ids)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        first = ", ".join(map(quoted, self.source.ids[:3])) + (", ..." if len(self) > 3 else "")
        return f"<Federation of {len(self):,} client{'s' * (len(self) != 1)}: {first or 'none'}>"

    def _repr_html_(self) -> str:
        return as_html(self.source, self.classes)

    def describe(self, label: str | None = None) -> Description:
        """Sizes, label counts and label skew, of the real rows. Reads every client once.

        `label` names the column of classes. By default that is `y`, if it holds classes.
        """
        return describe(self.source, label, self.classes)

    def plot(self, label: str | None = None) -> "Figure":
        """A figure of each client's size and mix of classes, to show in a notebook or to `savefig`."""
        from fedloom.data.plot import plot

        return plot(self.describe(label))

    def sizes(self) -> dict[str, int]:
        """Each client's rows, synthetic ones too. Reads the clients whose size the source does not know."""
        known = ((client_id, self.source.size(client_id)) for client_id in self)
        return {key: count_rows(self.source.read(key)) if size is None else size for key, size in known}

    def map(self, fn: Callable[[Examples], object], *, classes: Sequence[str] | None = None) -> "Federation":
        """A view whose clients are `fn(examples)`, computed at each read. `fn` may write to its argument.

        `fn` returns every column that is wanted, as in `lambda rows: rows | {"y": rows["y"] > 0}`. A client
        with no rows stays empty if `fn` fails on it. If `fn` changes the labels, their old names are dropped;
        `classes` names the new ones.
        """
        check_function("fn", fn)
        mapped = Mapped(self.source, fn)
        if classes is not None:
            return Federation(mapped, classes=as_classes(classes), encoding=self.encoding)
        view = self._over(mapped, self.encoding)
        view._maps += (mapped,)
        return view

    def filter(self, fn: Callable[[Examples], object]) -> "Federation":
        """The clients for which `fn(examples)` is true. Reads every client once, now."""
        check_function("fn", fn)
        return self.select(client_id for client_id in self if self._passes(fn, client_id))

    def select(self, ids: Iterable[object]) -> "Federation":
        """A view of these clients, in this order. A table's gaps get these clients' means."""
        chosen = Ids(ids)
        for client_id in chosen:
            self._known(client_id)
        return self._subset(chosen)

    def cache(self) -> "Federation":
        """A view that keeps each client in memory once it has been read."""
        return self._over(Cached(self.source), self.encoding)

    def pooled(self) -> Examples:
        """Every client's rows as one data set, in the order of the ids."""
        check = SchemaCheck()
        return join([check(client_id, self.source.read(client_id)) for client_id in self])

    def sample(self, n: int, seed: int = 0) -> "Federation":
        """A cohort of `n` distinct clients, drawn at random."""
        if whole_number("n", n, 0) > len(self):
            raise SettingError(f"Cannot draw {n:,} distinct clients from {len(self):,}. Ask for fewer.")
        return self._at(rng(seed, "sample").choice(len(self), n, replace=False))

    def split_clients(self, sizes: Sequence[float], seed: int = 0) -> tuple["Federation", ...]:
        """Disjoint cohorts, drawn at random: one for each of `sizes`, which are counts or fractions."""
        return tuple(map(self._at, disjoint_parts(len(self), sizes, seed)))

    def split_examples(
        self,
        test_fraction: float,
        seed: int = 0,
        stratify: str | bool | None = None,
        group: str | None = None,
        *,
        order: str | None = None,
        gap: int = 0,
    ) -> tuple["Federation", "Federation"]:
        """`(train, test)`, both with every client. The test side has `test_fraction` of each one's rows.

        `stratify` names a column, or is True for `y`, whose classes each give up that fraction. `group` names
        a column, such as a patient's id, whose rows stay on one side, even where several clients have some;
        with it every client is read once, now. Split before you augment: synthetic rows are refused.

        `order` names a column of times, and holds out each client's latest rows, and `gap` rows before them are
        left out. With no such column, "time" takes the rows as they come. Overlapping windows are split only so or
        by `group`, and no two on different sides share a row.
        """
        for name, column in ("stratify", stratify), ("group", group), ("order", order):
            if not isinstance(column, str | bool | None):
                raise SettingError(f"{name} takes the name of a column, not {type(column).__name__}.")
        rows = RowSplit(
            real_number("test_fraction", test_fraction, 0, 1, ends="()"),
            whole_number("seed", seed, 0),
            "y" if stratify is True else stratify or None,
        )

        if order is None and gap:
            raise SettingError('gap is for a split by time. Pass order="time" too.')
        if order is not None and (stratify or group):
            raise SettingError("order holds out the latest rows, so it goes with neither stratify nor group.")
        if (
            order is not None
            and order.casefold() in fills.features_in(self.encoding)
            and not self._has_column(order)
        ):
            raise SettingError(
                f"{quoted(order)} is a part of x. To split by it, read the table with time={quoted(order)}, and "
                'pass order="time".'
            )
        windows = windows_in(self.source)
        if windows and windows.stride < windows.span and not (order or group):
            raise SettingError(
                'These windows overlap, so a random split would train on the test rows\' values. Pass order="time".'
            )
        if windows and group and group != windows.group:
            raise SettingError(
                f"A window may span several {quoted(group)}. Pass group={quoted(group)} to windows too."
            )
        series, again = series_of(self) if order or group else (self, lambda side: side)

        def split(source: Source) -> tuple[Source, Source]:
            if order is not None:
                span, apart = (windows.span, windows.group) if windows else (1, None)
                settings = order, rows.fraction, whole_number("gap", gap, 0), span, apart
                return Period(source, *settings, test=False), Period(source, *settings, test=True)
            rule = rows if group is None else GroupSplit(source, rows, group)
            return Side(source, rule, test=False), Side(source, rule, test=True)

        train, test = fills.sides(series.source, self.encoding, split)
        return again(series._over(*train)), again(series._over(*test))

    def windows(
        self,
        length: int,
        horizon: int = 1,
        *,
        stride: int = 1,
        past_labels: bool = False,
        order: str = TIME,
        group: str | None = None,
        regular: bool = True,
        inputs: str | Sequence[str] = "x",
        label: str = "y",
    ) -> "Federation":
        """A view of each client's series as windows, which are cut as it is read.

        A row's `x` is `length` rows of the series, and its `y` the `horizon` labels that follow them; with a
        `horizon` of 0, the label of its last row. Other columns are those of its last row. A window whose labels
        are NaN is left out.

        Args:
            stride: Rows from one window's start to the next.
            past_labels: Add each row's label to `x`, as its last feature, as a forecast usually needs.
            order: The column of times to sort by. With no column "time", the rows are taken as they come.
            group: A column that tells a client's several series apart. No window spans two.
            regular: Whether the rows come at even steps. A window that spans a longer step is then left out.
            inputs: The columns to cut, in place of `x`. `label` stands for `y`.
        """
        if past_labels and not horizon:
            raise SettingError("With horizon=0, past_labels would put each window's own label into its x.")
        sizes = (
            whole_number("length", length),
            whole_number("horizon", horizon, 0),
            whole_number("stride", stride),
        )
        columns = [inputs] if isinstance(inputs, str) else list(inputs)
        source = Windows(self.source, *sizes, columns, label, past_labels, order, group, regular)
        return self._over(source, self.encoding)

    def save(self, path: str | PathLike[str], *, reference: bool = False) -> None:
        """Write the clients to a folder that `fedloom.load` opens.

        With `reference=True` only the ids are written, with a reference to the stored or file-backed source.
        """
        from fedloom.formats.store.write import (
            save,  # The one place where this package knows of a file format.
        )

        save(self.source, self.classes, self.encoding, path, reference=reference)

    def _over(self, source: Source, encoding: Mapping[str, Any] | None) -> "Federation":
        """A view, which reads no client to learn its class names until they are asked for."""
        is_known = "classes" in vars(self)
        view = Federation(source, encoding=encoding)
        view._classes, view._maps = (self.classes, ()) if is_known else (self._classes, self._maps)
        return view

    def _at(self, positions: Array) -> "Federation":
        ids = self.source.ids
        return self._subset(Ids(ids[position] for position in positions.tolist()))

    def _subset(self, ids: Ids) -> "Federation":
        return self._over(*fills.subset(self.source, self.encoding, ids))

    def _has_column(self, name: str) -> bool:
        return name in next(filter(count_rows, map(self.source.read, self)), {})

    def _known(self, client_id: object) -> str:
        if client_id not in self:
            raise UnknownClientError(f"There is no client {quoted(client_id)} in {self!r}.")
        return as_id(client_id)

    def _passes(self, fn: Callable[[Examples], object], client_id: str) -> bool:
        examples, where = self[client_id], f"client {quoted(client_id)}: {name_of(fn)}"
        with lock_of(fn), user_code(where):
            verdict: Any = fn(examples)
        if verdict is None or isinstance(verdict, Mapping) or np.ndim(verdict):
            raise DataError(
                f"{where} must give True or False, not {type(verdict).__name__}. "
                "filter keeps or drops whole clients; to drop rows, use map."
            )
        return bool(verdict)


def series_of(clients: Federation) -> tuple[Federation, Callable[[Federation], Federation]]:
    """The rows beneath any windows, and what makes the same windows of a part of those rows."""
    if (windows := windows_in(clients.source)) is None:
        return clients, lambda part: part
    rows = windows.parent if len(windows.ids) == len(clients) else Selected(windows.parent, Ids(clients))

    def again(part: Federation) -> Federation:
        return clients._over(with_source(clients.source, windows.parent, part.source), part.encoding)

    return Federation(rows, classes=clients.classes, encoding=clients.encoding), again
