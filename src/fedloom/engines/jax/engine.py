"""Train and evaluate a Keras network on JAX."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import jax
import numpy as np

from fedloom.engines.device import Device, require_present
from fedloom.engines.engine import Change, ClippedSum, Feed, J, Job, Scores, Sum, row_specs
from fedloom.engines.jax.clipping import clipped_sum
from fedloom.engines.jax.in_turn import InTurn
from fedloom.engines.jax.programs import compiled
from fedloom.engines.jax.stacked import Stacked
from fedloom.engines.jax.steps import Planner
from fedloom.engines.keras.engine import Function, KerasEngine
from fedloom.engines.keras.net import KerasNet
from fedloom.engines.keras.rows import fixed_for
from fedloom.engines.keras.step import signature
from fedloom.engines.padding import MOST_OUTPUT_BYTES, output_bytes, padded_width
from fedloom.engines.threads import ordered_map
from fedloom.optim import Optimizer
from fedloom.trees import Tree, each

R = TypeVar("R")

_FIX = 'For an NVIDIA GPU, install JAX with its CUDA support: pip install "jax[cuda13]".'


class JaxEngine(KerasEngine):
    """One compiled program serves every client: it takes the number of steps and their lengths as data."""

    _IN_TURN: tuple[str, ...] = ("cpu",)
    """The kinds of device on which stacking clients does not pay."""

    def __init__(self, net: KerasNet, device: Device | None = None) -> None:
        self.device, handle = _find_device(device)
        super().__init__(net, partial(jax.device_put, device=handle))
        shapes = each(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), self.initial_weights)
        self._planner = Planner(net, shapes, handle, self._cache, self._place)
        self._in_turn = InTurn(self._planner)
        self._stacked = (
            Stacked(self._planner) if net.is_known and self.device.kind not in self._IN_TURN else None
        )

    def train_client(self, job: Job, optimizer: Optimizer) -> Tree:
        return self._in_turn.ends([job], optimizer)[0]

    def train(self, jobs: Iterable[J], optimizer: Optimizer, workers: int) -> Iterator[tuple[J, Change]]:
        def train_group(group: list[J]) -> list[tuple[J, Change]]:
            ends = self._way(group).ends(group, optimizer)
            return [(job, self.change(job, end)) for job, end in zip(group, ends, strict=True)]

        return chain.from_iterable(self._side_by_side(train_group, jobs, workers))

    def train_summed(
        self, jobs: Iterable[J], optimizer: Optimizer, workers: int, total: Sum
    ) -> Iterator[tuple[J, bool]]:
        # Counters and flags need float64 to be exact, which JAX leaves switched off.
        if any(weight.dtype.kind in "biu" for weight in self.initial_weights.values()):
            yield from super().train_summed(jobs, optimizer, workers, total)
            return

        def train_group(group: list[J]) -> tuple[list[J], list[Tree], list[bool]]:
            return group, *self._way(group).sums(group, optimizer)

        for group, sums, finite in self._side_by_side(train_group, jobs, workers):
            for part in sums:
                total.add(Change({name: part.pop(name) for name in self.parameters}, part))
            yield from zip(group, finite, strict=True)

    def evaluate(self, weights: Tree, rows: Feed, seed: int) -> list[Scores]:
        count, specs = len(rows.inputs[0]), row_specs(rows.inputs)
        width = padded_width(count, None)
        if (
            width * output_bytes([*self.output_shapes(specs), *(shape for shape, _ in specs)])
            > MOST_OUTPUT_BYTES
        ):
            width = 1 << (count - 1).bit_length()
        may_pad = partial(self._planner.may_pad, rows, training=False)
        if width > count and self._cache.get(("may pad", signature(rows)), may_pad):
            rows = rows.map(lambda column: column[np.minimum(np.arange(width), count - 1)])
        return [head.map(lambda score: score[:count]) for head in super().evaluate(weights, rows, seed)]

    def clipping(self, job: Job, rows: Feed) -> AbstractContextManager[ClippedSum]:
        start = fixed_for(self._net, job, self._place(job.weights))
        return nullcontext(partial(clipped_sum, self._planner, job, start))

    def _run(self, key: Hashable, function: Function, weights: Tree, seed: int, rows: Feed) -> Any:
        arguments = self._place(weights), self._seeds(key, seed), rows
        program = self._cache.get(
            (key, signature(rows), len(rows.inputs[0])), partial(compiled, function, *arguments)
        )
        return jax.tree.map(np.asarray, program(*arguments))

    def _tried(self, rows: Feed) -> Any:
        return jax.eval_shape(self._net.infer, self._planner.shapes, self._net.seed_states(0), rows)

    def _side_by_side(self, train: Callable[[list[J]], R], jobs: Iterable[J], workers: int) -> Iterator[R]:
        if self._stacked:
            # One group is made ready while another has the device.
            return ordered_map(train, self._stacked.groups(jobs), min(workers, 2))
        groups = self._in_turn.groups(jobs)
        first = next(groups, None)
        if first is None:
            return iter(())
        # Among quick clients some thread is always waiting for the GIL, and a spare one keeps its core busy.
        spare = workers > 1 and len(first) > 1
        return ordered_map(train, chain([first], groups), workers + spare)

    def _way(self, group: list[J]) -> InTurn | Stacked:
        return self._stacked if self._stacked and self._stacked.takes(group[0]) else self._in_turn


def _find_device(wanted: Device | None) -> tuple[Device, Any]:
    """The device that is asked for, or else JAX's own choice, with JAX's handle for it."""
    present: dict[Device, Any] = {}
    for kind in ("cpu", "gpu", "tpu"):
        with suppress(RuntimeError):
            present |= {
                Device(kind, number): each for number, each in enumerate(jax.local_devices(backend=kind))
            }
    if wanted is None:
        (usual,) = jax.device_put(0).devices()
        return next(
            (device for device, each in present.items() if each == usual), Device(usual.platform)
        ), usual
    require_present(wanted, list(present), "JAX", _FIX)
    return wanted, present[wanted]
