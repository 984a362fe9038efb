"""A generator for tables that is one Gaussian copula for each class."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedloom import seeds
from fedloom.augment.ranges import Range, checked_range
from fedloom.data.examples import Array, Examples
from fedloom.data.federation import Federation
from fedloom.errors import DataError, SettingError, quoted, warn
from fedloom.generative.bins import Bins
from fedloom.generative.dependence import Dependence, Marginals
from fedloom.generative.generator import Generator, Stored
from fedloom.generative.rows import ClientRows, Form, read_pool
from fedloom.generative.sums import Sums
from fedloom.readers.memory import from_clients
from fedloom.trees import Tree

_MOST_NUMBERS, _USUAL_BINS = 2**23, 256
_HISTOGRAMS_SHARE, _MOST_NOISE = 0.5, 0.25


@dataclass(frozen=True, eq=False)
class Copula(Generator):
    """Draws a table's rows from each class's histograms, joined by a Gaussian copula.

    Whole numbers, codes, constants and point masses stay what they are, and numbers stay within their range.
    Each one-hot group is one category, drawn given the rest of the row.
    """

    bins: Bins = field(repr=False)
    classes: tuple[Dependence, ...] = field(repr=False)

    @classmethod
    def train(
        cls,
        pool: Examples,
        *,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        progress: bool | None = None,
    ) -> Self:
        """Fit a pool of public rows, with a table in `column`, and class ids or one-hot rows in `label`."""
        form, sums = _pooled(pool, column, label, "Copula's pool", progress)
        bins = Bins.find(sums, len(form.labels), math.prod(form.row_shape))
        return cls(*form[:3], bins, _fitted(sums, form.labels, bins, seed), trained_on="pool")

    @classmethod
    def train_federated(
        cls,
        clients: Federation,
        *,
        labels: Iterable[int] | None = None,
        value_range: Range | None = None,
        like: Examples | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        noise_seed: int | None = None,
        seed: int = 0,
        column: str = "x",
        label: str = "y",
        progress: bool | None = None,
    ) -> Self:
        """Fit the clients' rows from two rounds of sums. Without privacy the result is that of their pooled rows.

        The other arguments are those of `Generator.train_federated`.

        Args:
            like: Public examples to take the bins from, and with them each column's range, codes and
                categories. By default they are found from the clients' counts, in up to about 16 more rounds.
            value_range: In place of `like`, for a table of plain numbers that all lie in this range.
        """
        rows = ClientRows(clients, column, label)
        form = rows.settle(labels, value_range, like, None, private=epsilon is not None, fit=False)
        _check(form, column)
        sums = Sums(
            Federation(rows),
            epsilon=epsilon,
            delta=delta,
            noise_seed=noise_seed,
            seed=seed,
            progress=progress,
        )
        width = math.prod(form.row_shape)
        if like is not None:
            public, counts = _pooled(like, column, label, "like", False)
            bins = Bins.find(counts, len(public.labels), width)
        elif value_range is None:
            bins = Bins.find(sums, len(form.labels), width)
        else:
            bins = Bins.even(checked_range(value_range), width, whole=form.dtype.kind != "f")
        return cls(*form[:3], bins, _fitted(sums, form.labels, bins, seed), **sums.record())

    def _make(self, classes: Array, rng: np.random.Generator) -> Array:
        rows = np.empty((len(classes), len(self.bins.groups)))
        for place in np.unique(classes):
            wanted = classes == place
            rows[wanted] = self.bins.decode(*self.classes[place].draw(self.bins, int(wanted.sum()), rng))
        return rows

    def _stored(self) -> Stored:
        classes = {str(place): each._asdict() for place, each in enumerate(self.classes)}
        return {}, {"bins": {name: getattr(self.bins, name) for name in Bins.__annotations__}} | classes

    @classmethod
    def _restored(cls, settings: dict[str, Any], groups: dict[str, Tree]) -> dict[str, Any]:
        classes = tuple(Dependence(**groups[str(place)]) for place in range(len(settings["labels"])))
        return {"bins": Bins(**groups["bins"]), "classes": classes}


def _pooled(pool: Examples, column: str, label: str, where: str, progress: bool | None) -> tuple[Form, Sums]:
    # No scaling is used, and an image's is the cheapest to fit.
    form, rows, classes = read_pool(pool, column, label, "image", where)
    _check(form, column)
    return form, Sums(from_clients({where: {"x": rows, "y": classes}}), progress=progress)


def _check(form: Form, column: str) -> None:
    if len(form.row_shape) > 1:
        raise DataError(
            f"A Copula is for tables, but {quoted(column)} has rows of shape {form.row_shape}. For images use "
            "ClassGaussian, ConditionalVAE or ConditionalGAN."
        )
    width = math.prod(form.row_shape)
    if (numbers := len(form.labels) * width * (width + _USUAL_BINS)) > _MOST_NUMBERS:
        raise SettingError(
            f"A Copula of {len(form.labels):,} classes and {width:,} columns would be {numbers:,} numbers, and "
            f"the limit is {_MOST_NUMBERS:,}. Use fewer, or a ConditionalVAE."
        )


def _fitted(sums: Sums, labels: tuple[int, ...], bins: Bins, seed: int) -> tuple[Dependence, ...]:
    """Under privacy a client sends the means over each of its classes, scaled to a norm of about 1 in all."""
    marginals, variables = _histograms(sums, labels, bins), len(bins.spans)
    size = len(marginals[0].covariance)
    upper, share = np.triu_indices(size), 1 - _HISTOGRAMS_SHARE

    def moments(rows: Examples, _: str) -> Tree:
        sent = {}
        for place, own, weight in _by_class(rows, bins, sums.is_private):
            if sums.is_private:
                weight /= math.sqrt((variables + 4) ** 2 / (2 * len(own)) + 3 * variables)
            scores = marginals[place].scored(own)
            sent[str(place)] = weight * (scores.T @ scores)[upper]
        return sent

    shapes = {str(place): upper[0].shape for place in range(len(labels))}
    broadcast = {name: each.scores for name, each in zip(shapes, marginals, strict=True)}
    total, classes = sums.add(moments, shapes, share=share, broadcast=broadcast), []
    for name, each in zip(shapes, marginals, strict=True):
        products = np.empty((size, size))
        products[upper] = products.T[upper] = total[name]
        classes.append(
            Dependence.fit(each, products, sums.noise_multiplier(share), seeds.rng(seed, "copula"))
        )
    return tuple(classes)


def _histograms(sums: Sums, labels: tuple[int, ...], bins: Bins) -> list[Marginals]:
    deviation, variables = sums.noise_multiplier(_HISTOGRAMS_SHARE), len(bins.spans)
    wide = _wide_bins(bins, deviation * math.sqrt(variables * len(labels)) / sums.num_clients)
    size = int(wide[-1]) + 1

    def count(rows: Examples, _: str) -> Tree:
        scale = variables**-0.5 if sums.is_private else 1.0
        return {
            str(place): scale * weight * np.bincount(wide[own.ravel()], minlength=size)
            for place, own, weight in _by_class(rows, bins, sums.is_private)
        }

    shapes = {str(place): (size,) for place in range(len(labels))}
    broadcast = {"lows": bins.lows, "highs": bins.highs}
    total, marginals = sums.add(count, shapes, share=_HISTOGRAMS_SHARE, broadcast=broadcast), []
    # A wide bin is shared out as the public rows are. A group gets no empty rows unless those have some.
    within = bins.shares / np.maximum(np.bincount(wide, bins.shares), 1e-300)[wide]
    for label, name in zip(labels, shapes, strict=True):
        if not (rows := max(total[name].sum() / variables, deviation)):
            raise SettingError(f"labels= asks for {label}, but no client has that class.")
        if deviation > _MOST_NOISE * rows:
            warn(f"Class {label} is mostly noise: too few clients hold it for this epsilon.")
        shares = np.zeros(len(wide))
        for span in bins.spans:
            own, places = np.unique(wide[span][allowed := within[span] > 0], return_inverse=True)
            shares[span][allowed] = _nearest_shares(total[name][own] / rows)[places] * within[span][allowed]
        marginals.append(Marginals(bins, shares))
    return marginals


def _by_class(rows: Examples, bins: Bins, private: bool) -> Iterator[tuple[int, Array, float]]:
    """Each class that a client holds, its rows' bins, and the weight of one row."""
    places, held = bins.encode(rows["x"]), np.unique(rows["y"])
    for place in held.tolist():
        own = places[rows["y"] == place]
        yield place, own, 1 / (len(own) * math.sqrt(len(held))) if private else 1.0


def _wide_bins(bins: Bins, noise: float) -> Array:
    """Which bins are counted together. Each count gets noise, so the more there is on a share, the fewer."""
    is_first = np.ones(len(bins.shares), bool)
    for span in bins.spans[: bins.numbers] if noise else ():
        middles = np.cumsum(bins.shares[span]) - bins.shares[span] / 2
        is_first[span][1:] = np.diff(np.floor(middles * max(2, math.ceil(2 * noise**-0.4)))) > 0
    return np.asarray(np.cumsum(is_first) - 1)


def _nearest_shares(noisy: Array) -> Array:
    """The projection on the simplex. Merely dropping negative counts would leave noise in every empty bin."""
    excess = (np.cumsum(np.sort(noisy)[::-1]) - 1) / np.arange(1, len(noisy) + 1)
    shares = noisy - excess.max()
    return np.asarray(np.where(shares > 1e-12, shares, 0))
