"""Transforms by themselves, with no simulation around them."""

import multiprocessing
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.augment.images import check_layout, is_one_image
from fedloom.augment.pipeline import Chain, schedule
from fedloom.augment.steps import Adder, Context, Step
from fedloom.augment.transforms.base import OnColumn
from fedloom.data.examples import Array, as_examples
from fedloom.errors import DataError, SettingError, user_code, whole_number
from fedloom.processes import ProcessLock, loader_seed

_COMPILED_SHAPES = 4
"""Images of any further shape go through NumPy, so a stream of odd sizes costs no compiling and no memory."""


class Augmenter:
    """Transforms one image or a batch. Build it once, and call it from any thread or DataLoader worker.

    Every call draws afresh, and the n-th call's draws follow from `seed`. `layout` names the axes of one
    image where the shape does not tell. `num_classes` is for `MixUp` and `CutMix`. Your own functions run
    in one thread at a time, unless you say that they are `thread_safe`.

    It takes arrays, Pillow images and torch tensors. In `DataLoader` workers, draws differ by worker and epoch, and
    repeat with `seed` and `torch.manual_seed`. In any other process they do not repeat. It compiles for the first
    four image shapes; further shapes, and worker processes, use NumPy. JAX's warning about a fork is harmless, since
    workers do not use JAX. A Keras layer needs threads or spawned workers.

    >>> augment = Augmenter([Flip(), Saturation(0.5, 1.5)])
    >>> augment(np.zeros((96, 96, 3), np.uint8)).shape
    (96, 96, 3)
    """

    def __init__(
        self,
        steps: Iterable[Step],
        seed: int = 0,
        *,
        layout: str | None = None,
        num_classes: int | None = None,
        thread_safe: bool = False,
    ) -> None:
        scheduled = schedule(steps)
        for each in scheduled:
            if isinstance(each.step, Adder) or each.limits or each.once:
                raise SettingError(
                    f"{each.name}: with no clients or rounds, an Augmenter takes no adder, Only or Once. "
                    "Use fl.augment.apply."
                )
        # A user's callable may use these names for something else.
        ours = {place: each.step for place, each in enumerate(scheduled) if isinstance(each.step, OnColumn)}
        layouts = {check_layout(layout), *(getattr(step, "layout", None) for step in ours.values())} - {None}
        columns = {step.column for step in ours.values() if step.column is not None}
        if len(layouts) > 1 or len(columns) > 1:
            raise SettingError("An Augmenter takes one array, so its steps must agree on layout and column.")
        self.seed = whole_number("seed", seed, 0)
        self.layout: str | None = next(iter(layouts), None)
        self.num_classes = None if num_classes is None else whole_number("num_classes", num_classes)
        self._column: str = next(iter(columns), "x")
        for place, step in ours.items():
            if hasattr(step, "layout") and is_dataclass(step):
                scheduled[place] = replace(scheduled[place], step=replace(step, layout=self.layout))
        self._chain = Chain(scheduled, None if thread_safe else ProcessLock())
        self._home, self._calls = os.getpid(), 0
        self._shapes: set[tuple[int, ...]] = set()
        self._first: dict[str, Array] = {}
        self._counting = ProcessLock()

    def __repr__(self) -> str:
        names = ", ".join(each.name for each in self._chain.steps)
        return f"<Augmenter of {names or 'no steps'}, with seed {self.seed}>"

    def __call__(self, images: Any, labels: Any = None) -> Any:
        """New images of the same shape and type: a tensor for a torch tensor, and otherwise an array.

        With `labels`, it returns the pair `(images, labels)`.
        """
        with user_code("Augmenter", or_ours=True):
            values = np.array(_to_array(images), order="C")
            single = values.dtype != object and is_one_image(values.shape, self.layout)
        rows = {self._column: values} | ({} if labels is None else {"y": np.array(_to_array(labels))})
        rows = {name: a[None] for name, a in rows.items()} if single else rows
        rows = rows if labels is None else as_examples(rows, "Augmenter")
        batch = rows[self._column]
        rng, compiles = self._begin(batch.shape[1:])
        inputs = (self._column,)
        context = Context("", 0, rng, "y", self.num_classes, inputs, _first=self._first, _compiles=compiles)
        rows = self._chain.run(rows, [len(batch)], lambda _: context, "Augmenter")
        at = 0 if single else slice(None)
        changed = _like(rows[self._column][at], images)
        return changed if labels is None else (changed, _like(rows["y"][at], labels))

    def _begin(self, shape: tuple[int, ...]) -> tuple[np.random.Generator, bool]:
        """This call's generator, and whether it may compile."""
        with self._counting:
            self._calls += 1
            call = self._calls
            if len(self._shapes) < _COMPILED_SHAPES:
                self._shapes.add(shape)
        worker = loader_seed()
        if worker is not None:
            # A worker lasts an epoch and has one core: JAX would only cost it time, and memory on a GPU.
            return seeds.rng(self.seed, "augmenter", call, f"loader {worker}"), False
        if os.getpid() != self._home:
            # Every copy arrives with the same count, perhaps once a task, and has nothing else of its own.
            return np.random.default_rng(), False
        rng = seeds.rng(self.seed, "augmenter", call, multiprocessing.current_process().name)
        return rng, shape in self._shapes


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _to_array(value: Any) -> Array:
    if isinstance(value, Mapping):
        raise DataError("it takes images, not a dict of columns. In augment=, list its steps themselves.")
    if getattr(value, "mode", None) == "P":
        raise DataError('this picture holds places in a palette, not colours. Call its convert("RGB") first.')
    try:
        return np.asarray(value.numpy(force=True) if _is_tensor(value) else value)
    except ValueError:
        raise DataError("the images differ in shape. Pass them one at a time.") from None


def _like(result: Array, given: Any) -> Any:
    return sys.modules["torch"].as_tensor(result, device=given.device) if _is_tensor(given) else result
