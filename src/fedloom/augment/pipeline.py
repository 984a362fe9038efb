"""A list of steps, and how it is run: a client's adders, then its batches' transforms."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy as shallow_copy
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from fedloom import seeds
from fedloom.augment.adders.copies import Undersample
from fedloom.augment.adders.generate import Generate, for_clients
from fedloom.augment.checks import check_added, check_not_normalised, check_transformed
from fedloom.augment.functions import as_step
from fedloom.augment.steps import Adder, Context, Once, Only
from fedloom.augment.transforms.base import BuiltIn, Lengths
from fedloom.augment.transforms.geometry import fuses, move
from fedloom.augment.transforms.masks import remember_targets
from fedloom.augment.transforms.patches import Patch
from fedloom.data.examples import SYNTHETIC, Examples, concatenate, copy, count_rows, take
from fedloom.data.federation import Federation
from fedloom.errors import DataError, SettingError, name_of, quoted, user_code, whole_number


@dataclass(frozen=True)
class Scheduled:
    """A step without its `Only` and `Once`, beside what they said."""

    step: Any
    name: str
    stream: str
    limits: tuple[Only, ...]
    once: bool

    def runs(self, client_id: str, round: int) -> bool:
        return all(limit.allows(client_id, round) for limit in self.limits)


def schedule(steps: object) -> list[Scheduled]:
    """Check a list of steps, and give each a stream by its name, so that other steps do not shift it."""
    scheduled = []
    seen: Counter[str] = Counter()
    for step in steps if isinstance(steps, Iterable) and not callable(steps) else [steps]:
        wrappers = []
        while isinstance(step, Only | Once):
            wrappers.append(step)
            step = step.step
        step, limits = as_step(step), tuple(each for each in wrappers if isinstance(each, Only))
        identity = _describe(step, _identify)
        stream = f"augment/{identity}/{seen[identity]}"
        scheduled.append(Scheduled(step, _describe(step), stream, limits, len(limits) < len(wrappers)))
        seen[identity] += 1
    return scheduled


class Pipeline:
    """Runs steps for a client in a round. `roles` are the fields of `Context` that name columns."""

    def __init__(
        self, steps: Iterable[object], seed: int, num_classes: int | None = None, **roles: Any
    ) -> None:
        self.steps = schedule(steps)
        self.seed = whole_number("seed", seed, 0)
        self.num_classes = num_classes
        self.classes: dict[str, int | None] = {}
        """Each target's number of classes, or None if its loss takes no class ids."""
        self._common = Context("", 0, np.random.default_rng(0), **roles)
        self._adders = [each for each in self.steps if isinstance(each.step, Adder)]
        transforms = [each for each in self.steps if not isinstance(each.step, Adder)]
        self._fixed = [each for each in transforms if each.once]
        self._fresh = [each for each in transforms if not each.once]
        # A fixed change for some clients or rounds is a shift of their data, not a normalisation.
        self._untried = {each.stream for each in transforms if not each.limits}
        self.adds, self.transforms = bool(self._adders or self._fixed), bool(self._fresh)
        """Whether `add` and `transform` have anything to do."""
        self.is_by_row = False
        self.cuts_patches = any(isinstance(each.step, Patch) for each in self._fresh)

    @classmethod
    def of(cls, model: Any, steps: Iterable[object], seed: int) -> Self:
        """The steps, for the columns of an `fl.Model`."""
        target = model.target or "y"  # With no loss there are no heads, but there may still be labels.
        target = list(target.values()) if isinstance(target, Mapping) else target
        label, *others = [target] if isinstance(target, str) else target
        roles = {"inputs": model.input_columns, "sample_weight": model.sample_weight}
        roles |= {"masks": model.masks, "ignore": model.ignore}
        return cls(steps, seed, label=label, other_targets=tuple(others), **roles)

    def under(self, broadcast: Mapping[str, Any]) -> Self:
        """The pipeline for one round, whose steps read `broadcast`. It copies no array, and cannot be pickled."""
        if not (self.steps and broadcast):
            return self
        pipeline = shallow_copy(self)
        pipeline._common = replace(self._common, broadcast=_read_only(broadcast))
        return pipeline

    def by_row(self, seed: int) -> Self:
        """The pipeline with other draws, whose steps get one row at a time, so that none can change another."""
        pipeline = shallow_copy(self)
        pipeline.seed, pipeline.is_by_row = seed, True
        return pipeline

    def check_clients(self, clients: Federation) -> None:
        """Refuse an `Only` that names a client who does not exist, and settle what depends on all clients."""
        for place, each in enumerate(self._adders):
            if isinstance(each.step, Generate):
                self._adders[place] = replace(each, step=for_clients(each.step, clients, self._common.inputs))
        for each in self.steps:
            for limit in each.limits:
                for client_id in limit.clients if isinstance(limit.clients, tuple) else ():
                    if client_id not in clients:
                        raise SettingError(f"Only({each.name}): there is no client {quoted(client_id)}.")

    def add(self, examples: Examples, client_id: str, round: int) -> Examples:
        """The client's rows, then the added ones, with the `synthetic` column. `examples` is left alone."""
        marks = examples.get(SYNTHETIC, np.zeros(count_rows(examples), bool))
        if marks.dtype != bool or marks.ndim != 1:
            raise DataError(
                f"client {quoted(client_id)}: the column {quoted(SYNTHETIC)} is kept for marking added rows, "
                f"one bool a row, but holds {marks.dtype}. Rename it with clients.map."
            )
        rows = examples | {SYNTHETIC: marks}
        if not len(marks):
            return rows  # A client with no rows of its own takes no part.
        for each in self._adders:
            if each.runs(client_id, round):
                context = self._context(client_id, round, 0, each)
                where = f"client {quoted(client_id)}, round {round}: step {each.name}"
                with user_code(where, or_ours=True):
                    if isinstance(each.step, Undersample):
                        rows = take(rows, each.step.kept(rows, context))
                        continue
                    extra = each.step(copy(rows), context)
                rows = concatenate([rows, check_added(extra, rows, context, where)])
        if self._fixed:
            rows = self.transform(copy(rows), [count_rows(rows)], client_id, round, steps=self._fixed)
        return rows

    def transform(
        self,
        rows: Examples,
        lengths: Lengths,
        client_id: str,
        round: int,
        first_step: int = 0,
        *,
        new_columns: bool = False,
        steps: Sequence[Scheduled] = (),
    ) -> Examples:
        """Transform batches that lie end to end, `lengths[i]` rows in batch i. It may write to `rows`.

        `new_columns` lets the steps add some, for an objective. By default they are those that draw afresh.
        """
        running = [each for each in steps or self._fresh if each.runs(client_id, round)]
        chain = Chain(running, untried=self._untried, new_columns=new_columns)
        context_of = partial(self._context, client_id, round, first_step)
        lengths = np.ones(count_rows(rows), np.int64) if self.is_by_row else lengths
        return chain.run(rows, lengths, context_of, f"client {quoted(client_id)}, round {round}")

    def _context(self, client_id: str, round: int, first_step: int, each: Scheduled) -> Context:
        round = 0 if each.once else round
        rng = seeds.rng(self.seed, f"{each.stream}/{first_step}", round, client_id)
        classes: dict[str, Any] = {"num_classes": self.num_classes, "_classes": self.classes}
        return replace(self._common, client_id=client_id, round=round, rng=rng, **classes)


@dataclass
class Chain:
    """Transforms in order: built-in ones on all the rows at once, and others batch by batch."""

    steps: Sequence[Scheduled]
    lock: AbstractContextManager[Any] | None = None
    """Is held around a user's code."""
    untried: set[str] | None = None
    """A step whose stream is here is struck off, and has its first batch looked at closely."""
    new_columns: bool = False

    def __post_init__(self) -> None:
        self._groups: list[list[Scheduled]] = []
        for each in self.steps:
            if self._groups and fuses([member.step for member in (*self._groups[-1], each)]):
                self._groups[-1].append(each)
            else:
                self._groups.append([each])

    def run(
        self, rows: Examples, lengths: Lengths, context_of: Callable[[Scheduled], Context], place: str
    ) -> Examples:
        """Transform batches laid end to end. `rows` is written to, and `place` begins any message."""
        if not count_rows(rows):
            return rows
        rows = {name: column if column.flags.writeable else column.copy() for name, column in rows.items()}
        for group in self._groups:
            first, where = group[0], f"{place}: step {' + '.join(each.name for each in group)}"
            contexts = [context_of(each) for each in group]
            remember_targets(rows, contexts[0])
            if isinstance(first.step, BuiltIn):
                with user_code(where, or_ours=True):
                    if len(group) > 1:
                        move([each.step for each in group], rows, contexts)
                    else:
                        first.step.run(rows, lengths, contexts[0])
                continue
            before, rows = rows, self._each_batch(first.step, rows, lengths, where, contexts[0])
            if self.untried and first.stream in self.untried:
                old, new = (take(each, slice(lengths[0])) for each in (before, rows))
                again = partial(self._each_batch, first.step, old, lengths[:1], where)
                check_not_normalised(old, new, again, contexts[0], where)
                self.untried.remove(first.stream)
        return rows

    def _each_batch(
        self, step: Any, rows: Examples, lengths: Lengths, where: str, context: Context
    ) -> Examples:
        done = []
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            if length:
                batch = take(rows, slice(end - length, end))
                with self.lock or nullcontext():
                    with user_code(where, or_ours=True):
                        result = step(copy(batch), context)
                    # Copied, because a step may answer in a buffer that it uses again.
                    done.append(copy(check_transformed(result, batch, context, where, self.new_columns)))
        if len({batch[context.label].shape[1:] for batch in done if context.label in batch}) > 1:
            raise DataError(f"{where} returned soft labels for some batches only. Return them for all.")
        if len({frozenset((name, c.shape[1:]) for name, c in batch.items()) for batch in done}) > 1:
            raise DataError(f"{where} added other columns or shapes to one batch than to another.")
        return done[0] if len(done) == 1 else concatenate(done)


def _describe(step: object, name: Callable[[object], str] = name_of) -> str:
    """The step's name, with that of the code that it wraps: `Add(mirror)`."""
    settings = fields(step) if is_dataclass(step) else ()
    wrapped = getattr(step, settings[0].name) if settings else None
    return f"{name(step)}({name(wrapped)})" if callable(wrapped) else name(step)


def _identify(code: object) -> str:
    # Lambdas share one name, so their instructions tell them apart.
    body = getattr(code, "__code__", None)
    return f"{body.co_code.hex()}{body.co_names}" if body and body.co_name == "<lambda>" else name_of(code)


def _read_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return MappingProxyType({name: _read_only(each) for name, each in value.items()})
    return np.broadcast_to(value, value.shape) if isinstance(value, np.ndarray) else value
