"""Holding data out: whole clients, or some of every client's rows."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, count_real_rows, count_rows, take
from fedloom.data.labels import classes_of, groups_of
from fedloom.data.source import Source
from fedloom.data.views import View
from fedloom.errors import DataError, SettingError, quoted, real_number, whole_number
from fedloom.seeds import rng

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ROWS_READ_TWICE = 32
_ROWS_COMPARED = 10_000


def counts_or_fractions(sizes: object) -> tuple[int, ...] | tuple[float, ...]:
    """The user's `sizes`, checked: ints if all of them are ints, and floats otherwise."""
    given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else []
    if not given:
        raise SettingError(
            f"sizes must list counts or fractions, such as [80, 20] or [0.8, 0.2], not {sizes!r}."
        )
    if all(isinstance(size, numbers.Integral) for size in given):
        return tuple(whole_number("Each of sizes", size, 0) for size in given)
    return tuple(real_number("Each of sizes", size) for size in given)


def apportion(total: int, weights: Array) -> Array:
    """Counts that add up to `total`, in proportion to `weights`. The largest remainders are rounded up."""
    exact = weights / weights.sum() * total
    counts: Array = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def disjoint_parts(total: int, sizes: object, seed: int) -> list[Array]:
    """Positions below `total`, drawn at random into one part for each of `sizes`."""
    counts = asked = np.array(counts_or_fractions(sizes))
    if asked.dtype.kind == "f":
        if (rest := 1 - math.fsum(asked)) < -1e-6:
            raise SettingError(
                f"The fractions in sizes add up to {1 - rest:g}, which is more than 1. "
                "Give either fractions or counts, and write counts as ints."
            )
        counts = apportion(total, np.append(asked, rest if rest > 1e-6 else 0))[:-1]
        if (lost := asked[(counts == 0) & (asked > 0)]).size:
            raise SettingError(
                f"{lost[0]:g} of {total:,} clients rounds to none. Give sizes as counts instead."
            )
    if counts.sum() > total:
        raise SettingError(
            f"sizes asks for {counts.sum():,} clients, but there are {total:,}. Ask for fewer."
        )
    return np.split(rng(seed, "split clients").permutation(total), np.cumsum(counts))[:-1]


@dataclass(frozen=True)
class RowSplit:
    """Holds out rows at random, each client by itself."""

    fraction: float
    seed: int
    stratify: str | None

    def strata(self, examples: Examples, client_id: str) -> Array:
        """Each row's class. With nothing to stratify by, all are of one."""
        if self.stratify is None:
            return np.zeros(count_rows(examples), np.intp)
        return classes_of(examples, self.stratify, f"client {quoted(client_id)}", "stratify")[1]

    def held_out(self, examples: Examples, client_id: str) -> Array:
        """A mask of the client's test rows."""
        draws = rng(self.seed, "split examples", client_id=client_id)
        order = draws.permutation(count_rows(examples))
        order = order[np.argsort(self.strata(examples, client_id)[order], kind="stable")]
        # Evenly spaced picks from a random start give every class its share, rounded up or down without bias.
        picked = np.diff(np.floor(np.arange(len(order) + 1) * self.fraction + draws.random())) > 0
        test = np.zeros(len(order), bool)
        test[order[picked]] = True
        return test


class GroupSplit:
    """Holds out whole groups. Reads every client once, because a group may have rows in several."""

    def __init__(self, source: Source, settings: RowSplit, group: str) -> None:
        self._group = group
        self._held_out: dict[Any, bool] = {}
        ids = sorted(source.ids)  # So that the split does not depend on the order of the clients.
        for turn, position in enumerate(rng(settings.seed, "split groups").permutation(len(ids))):
            examples = all_real(source, ids[position])
            if count_rows(examples):
                # The first client rounds to the nearest group; the rest up or down, so that errors cancel.
                self._place_groups(examples, ids[position], settings, (0.5 + turn * _GOLDEN_RATIO) % 1)
        if len(set(self._held_out.values())) < 2:
            raise DataError(
                f"Keeping each {quoted(group)} whole leaves one side with no rows: there are "
                f"{len(self._held_out):,} groups in {len(source.ids):,} clients. Choose a finer group or "
                "another test_fraction, or hold out whole clients with split_clients."
            )

    def held_out(self, examples: Examples, client_id: str) -> Array:
        """A mask of the client's test rows."""
        groups, codes = groups_of(examples, self._group, f"client {quoted(client_id)}", "group")
        return np.array([self._held_out.get(group, False) for group in groups], bool)[codes]

    def _place_groups(self, examples: Examples, client_id: str, settings: RowSplit, rounding: float) -> None:
        groups, codes = groups_of(examples, self._group, f"client {quoted(client_id)}", "group")
        strata = settings.strata(examples, client_id)
        # Each group's share of each class that it has, so that a rare class weighs as much as a common one.
        sizes = np.bincount(strata)
        pairs, counts = np.unique(codes * len(sizes) + strata, return_counts=True)
        owners, classes = np.divmod(pairs, len(sizes))
        shares, starts = counts / sizes[classes], np.searchsorted(owners, np.arange(len(groups) + 1))
        is_held_out = np.array([self._held_out.get(group, False) for group in groups], bool)[owners]
        lacking = settings.fraction - np.bincount(classes, shares * is_held_out, len(sizes))
        for code in rng(settings.seed, "split groups", client_id=client_id).permutation(len(groups)):
            if groups[code] not in self._held_out:
                own = slice(starts[code], starts[code + 1])
                share, among = shares[own], classes[own]
                fits = lacking[among] @ share > rounding * (share @ share)
                self._held_out[groups[code]] = bool(fits)
                lacking[among] -= fits * share


def all_real(source: Source, client_id: str) -> Examples:
    examples = source.read(client_id)
    if count_real_rows(examples) < count_rows(examples):
        raise DataError(
            f"client {quoted(client_id)} has synthetic rows, which may be made from rows that would be held out. "
            "Split first, and then augment the training side."
        )
    return examples


class Side(View):
    """The training or the test rows of every client."""

    def __init__(self, parent: Source, split: RowSplit | GroupSplit, *, test: bool) -> None:
        super().__init__(parent)
        self._split, self._test = split, test
        self.has_holes = isinstance(split, RowSplit)
        # Groups go by their values, and rows by their places.
        self._rows_to_check = _ROWS_READ_TWICE if isinstance(split, RowSplit) else 0

    def read(self, client_id: str) -> Examples:
        examples = all_real(self.parent, client_id)
        if count_rows(examples) == 0:
            return examples
        if self._rows_to_check > 0:
            _refuse_moving_rows(examples, self.parent.read(client_id), client_id)
            self._rows_to_check -= count_rows(examples)
        return take(examples, self._split.held_out(examples, client_id) == self._test)


def _refuse_moving_rows(first: Examples, second: Examples, client_id: str) -> None:
    """Each side reads the client for itself, so both would get a row that changes its place."""
    before, after = _row_hashes(first), _row_hashes(second)
    known = set(before)
    if any(new != old and new in known for old, new in zip(before, after, strict=False)):
        raise DataError(
            f"client {quoted(client_id)} has its rows in another order at each read, so test rows would be "
            "training rows too. Take the shuffle out of the loader or map, give it a seed, or call .cache() "
            "before split_examples."
        )


def _row_hashes(examples: Examples) -> list[int]:
    def key(value: Any) -> object:
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype != object
        return value.tobytes() if is_array else repr(value)

    rows = zip(*(column[:_ROWS_COMPARED] for column in examples.values()), strict=True)
    return [hash(tuple(map(key, row))) for row in rows]
